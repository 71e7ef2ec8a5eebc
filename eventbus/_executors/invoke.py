"""A subscription's handler, and what each way that its call can end means."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any, Protocol

from actors.messages import Expired, Raised, Returned
from actors.model import DeadLetterCause, Delivery, Message
from eventbus._errors import Closed, Full, Reject
from eventbus._event import Event

if TYPE_CHECKING:
    from collections.abc import Callable, Hashable, Sequence

    from actors.subscription.control import Executor, Job, SubscriptionControl
    from actors.subscription.tracker import Verdict
    from actors.supervision import Ref
    from eventbus._context import HandlerContext
    from eventbus._executors.decode import EventDecoder
    from eventbus._options import Options

log = logging.getLogger("eventbus")


class Answers(Protocol):
    """Sends the answers to requests."""

    def reply(self, request: Delivery, value: object) -> None:
        """With what the handler returned. Raises if that cannot be sent."""

    def reply_error(self, request: Delivery, text: str) -> None:
        """With why the last attempt failed. Never raises."""


class CallObserver(Protocol):
    """Telemetry's view of one call, whose context is current until `end`."""

    def carrier(self) -> dict[str, str]:
        """That context as headers, for a child process."""

    def end(self, error: BaseException | DeadLetterCause | None) -> None:
        """The call is over. On the thread or task that began the watch, before its outcome."""


class Observer(Protocol):
    """Telemetry's view of one subscription. Nothing here blocks or raises."""

    def watch(self, jobs: Sequence[Job]) -> CallObserver | None:
        """See `Invoker.watch`."""

    def skipped(self, serial: int, cause: DeadLetterCause) -> None:
        """One event of a watched call never reaches the handler."""

    def settled(self, verdicts: Sequence[Verdict], decided: float) -> None:
        """See `Handler.settled`."""


class Invoker:
    """The `Handler` that the Subscription sees. Executors of all kinds share these decisions."""

    def __init__(
        self,
        name: str,
        handler: Callable[[Any], object],
        options: Options,
        decoder: EventDecoder,
        middleware: Sequence[Callable[..., Any]],
        answers: Answers | None,
        make_executor: Callable[[Invoker, SubscriptionControl, Ref], Executor],
    ) -> None:
        self.name = name
        self.handler = handler
        self.options = options
        self.decoder = decoder
        self.middleware = middleware
        self.identify: Callable[[Message], Hashable | None] = decoder.identify
        self.observer: Callable[[], Observer | None] = lambda: None
        """Gives None while telemetry is off."""
        self.answers = answers
        self._make_executor = make_executor

    def executor(self, control: SubscriptionControl, parent: Ref) -> Executor:
        """See `Handler.executor`."""
        return self._make_executor(self, control, parent)

    def key(self, delivery: Delivery) -> Hashable | DeadLetterCause:
        """See `Handler.key`."""
        event = self.decoder.event(0, delivery, None)
        if not isinstance(event, Event) or self.options.key is None:
            return event
        try:
            key = self.options.key(event)
            hash(key)
        except BaseException as error:
            log.exception("The key function of %r failed on event %r", self.name, event.id)
            return DeadLetterCause("failed", f"The key function raised {describe(error)}")
        return key

    def gave_up(self, delivery: Delivery, cause: DeadLetterCause) -> None:
        """See `Handler.gave_up`."""
        message = delivery.message
        log.warning(
            "Event %r on %r is a dead letter of %r (%s): %r",
            *(message.id, message.topic, self.name, cause.reason, cause.error[:200]),
        )
        if self.answers is not None and cause.reason != "overflow":
            event = self.decoder.event(0, delivery, None)
            request = event._delivery if isinstance(event, Event) else delivery
            if request.message.reply_to:
                self.answers.reply_error(request, cause.error)

    def observed(self) -> bool:
        """See `Handler.observed`."""
        return self.observer() is not None

    def settled(self, verdicts: Sequence[Verdict], decided: float) -> None:
        """See `Handler.settled`."""
        if (observer := self.observer()) is not None:
            observer.settled(verdicts, decided)

    def watch(self, jobs: Sequence[Job]) -> CallObserver | None:
        """Call this on the thread or task that is about to decode and handle these."""
        observer = self.observer()
        return None if observer is None else observer.watch(jobs)

    def events(self, jobs: Sequence[Job], handler_context: HandlerContext) -> list[Event[Any]]:
        """The events for a call. The jobs that give none have their outcomes at once."""
        events = []
        for serial, delivery in jobs:
            event = self.decoder.event(serial, delivery, handler_context)
            if isinstance(event, Event):
                events.append(event)
            else:
                self.skip(serial, event, handler_context)
        return events

    def skip(
        self, serial: int, cause: DeadLetterCause | None, handler_context: HandlerContext
    ) -> None:
        """There is no call to make: the event is flawed, or has expired."""
        if cause is not None and (observer := self.observer()) is not None:
            observer.skipped(serial, cause)
        handler_context.control.post(
            Raised((serial,), cause, "give_up") if cause else Expired(serial)
        )

    def returned(
        self, events: Sequence[Event[Any]], value: object, handler_context: HandlerContext
    ) -> object:
        """The outcome of a call that returned."""
        if self.answers is not None and self.options.batch is None and events[0].reply_to:
            try:
                self.answers.reply(events[0]._delivery, value)
            except Exception as error:
                return self.raised(events, error, handler_context)
        pending_publishes = handler_context.pending_publishes()
        handler_context.receipts.clear()
        return Returned(tuple(event._serial for event in events), pending_publishes)

    def raised(
        self, events: Sequence[Event[Any]], error: BaseException, handler_context: HandlerContext
    ) -> Raised:
        """The outcome of a call that raised."""
        handler_context.receipts.clear()
        serials, first, retry = tuple(e._serial for e in events), events[0], self.options.retry
        if isinstance(error, Reject):
            return Raised(serials, DeadLetterCause("rejected", str(error)), "give_up")
        cause = DeadLetterCause("failed", describe(error))
        if isinstance(error, Full) or (
            isinstance(error, Closed) and handler_context.control.closing
        ):
            log.warning("Event %r of %r is put back: %s", first.id, self.name, error)
            return Raised(serials, cause, "requeue")
        log.error(
            "The handler of %r failed on event %r (%r, attempt %d)",
            *(self.name, first.id, first.topic, first.attempt),
            exc_info=error,
        )
        # `sys.exit()` in a handler is a failure like any other, unless the filter is a narrow one.
        again = retry is not None and (retry.on is Exception or isinstance(error, retry.on))
        return Raised(serials, cause, "retry" if again else "give_up")


def describe(error: BaseException) -> str:
    """An exception as one line of a dead letter."""
    try:
        text = str(error)
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
