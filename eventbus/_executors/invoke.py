"""Calls handlers: every executor begins and ends a call in the same way.

Threads, coroutines, worker processes, streams and forwarders all do

    call = invoker.begin(lease, context)    # Decodes the next events, and starts their spans.
    ...                                     # Their own way of making the call.
    call.returned(value)                    # Or `raised`, `failed` or `put_back`.

The ending tells the Subscription the outcome, and its delivery tracker decides what follows.
`Invoker.call_each` does this for a plain handler, `asyncio.py` for a coroutine, and `process/` for
a worker process. For the plainest events, `call_each_fast` and `process/slices.py` do the three
steps in line.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from contextvars import copy_context
from typing import Any, Literal, Protocol, TypeAlias

import msgspec

from actors.messages import Expired, Raised, Returned, Succeeded
from actors.model import Caught, DeadLetterCause, Delivery, Job, Message, Origin
from actors.promise import Promise
from actors.subscription.control import Executor, InvokerPort, Lease, SubscriptionControl
from actors.subscription.effects import Verdict
from actors.subscription.worker import NoRoom
from actors.supervision import Ref
from actors.supervision._clock import monotonic
from actors.supervision._threads import Lock
from eventbus._codecs._media import JSON, REFERENCE
from eventbus._context import HandlerContext, current, overfilled
from eventbus._errors import Closed, Full, NoTransaction, Reject
from eventbus._event import Defer, Event, Settler
from eventbus._executors.decode import EventDecoder
from eventbus._executors.middleware import Function
from eventbus._executors.tracebacks import formatted
from eventbus._options import SubscribeOptions

_BARE = frozenset({JSON, REFERENCE})
"""The content types whose messages need no id from an envelope, if they have their own."""
_DEFERRED = DeadLetterCause("failed", "The handler has deferred it.")

Decode: TypeAlias = Callable[[int, Delivery, Settler], Event[Any] | DeadLetterCause | None]
ExecutorFactory: TypeAlias = Callable[["Invoker", SubscriptionControl, Ref], Executor]


class Replier(Protocol):
    """Sends the replies to requests."""

    def reply(self, request: Delivery, value: object) -> None:
        """Reply with what the handler returned. Raises if that cannot be sent."""

    def reply_error(self, request: Delivery, text: str) -> None:
        """Reply with why the last attempt failed. Never raises."""


class CallObserver(Protocol):
    """Telemetry's view of one call, whose trace context is current until `end`."""

    def carrier(self) -> dict[str, str]:
        """The call's trace context as headers, for a worker process."""

    def end(self, error: BaseException | DeadLetterCause | None, ended: float = 0.0) -> None:
        """End the call: now, or at the time `ended`. Use the thread or task that began it."""


class SubscriptionObserver(Protocol):
    """Telemetry's view of one subscription. Nothing here blocks or raises."""

    @property
    def traces(self) -> bool:
        """Whether calls have spans. If not, a call may be reported when it is over."""

    def begin(self, jobs: Sequence[Job], began: float | None = None) -> CallObserver | None:
        """Observe a call for these jobs on this thread or task: from now, or since `began`."""

    def handled(self, origin: Origin, seconds: float) -> None:
        """Record a successful call that has no span. It is cheaper than `begin` and `end`."""

    def skipped(self, serial: int, cause: DeadLetterCause) -> None:
        """Record that one event of an observed call will never reach the handler."""

    def settled(self, verdicts: Sequence[Verdict], decided: float) -> None:
        """Record the verdicts of settled events. See `InvokerPort.settled`."""


class Call(msgspec.Struct, eq=False):
    """One call of a handler, from `Invoker.begin` until one of its methods ends it."""

    invoker: Invoker
    lease: Lease
    context: HandlerContext
    events: list[Event[Any]]
    argument: Event[Any] | list[Event[Any]]
    """What the handler is given: the one event, or its own copy of a batch."""
    observer: CallObserver | None = None

    def returned(self, value: object = None) -> None:
        """End a call whose handler returned. If the event is a request, `value` is the reply."""
        invoker, context, delivery = self.invoker, self.context, self.events[0]._delivery
        if delivery.message.reply_to and invoker.replier is not None and not invoker.batch:
            try:
                invoker.replier.reply(delivery, value)
            except Exception as error:
                outcome = invoker.failure(self, error)
                self._end(outcome, outcome.cause)
                return
        if context.receipts or invoker.batch:
            self._end(Returned(context.calling, context.pending_publishes()), None)
        elif self.observer is not None:
            self._end(Succeeded(context.calling[0]), None)
        else:  # As `_end` does, with one call less for the usual case.
            self.lease.running = None
            self.lease.control.mailbox.append(Succeeded(context.calling[0]))
            context.calling = ()

    def raised(self, error: BaseException, is_a: Callable[[Any], bool] | None = None) -> None:
        """End a call whose handler raised. `is_a` is `isinstance` for another process's error."""
        outcome = self.invoker.failure(self, error, is_a)
        self._end(outcome, None if outcome.then == "defer" else error)

    def failed(
        self,
        cause: DeadLetterCause,
        then: Literal["retry", "requeue"],
        error: BaseException | None = None,
    ) -> None:
        """End a call that was cut short: it was cancelled, or its process died."""
        counted = then == "retry" and self.invoker.counts_any_failure
        self._end(Raised(self.context.calling, cause, then, counted), error or cause)

    def put_back(self, start: int = 0) -> None:
        """Return the unhandled events, from `start` on, to the front of the lease.

        If that is all of them, the call is over.
        """
        unhandled = {event._serial for event in self.events[start:]}
        self.lease.jobs.extendleft(j for j in reversed(self.lease.granted) if j[0] in unhandled)
        del self.events[start:]
        self.context.calling = self.context.calling[:start]
        if not self.events:
            self._end(None, None)

    def _end(self, outcome: object, error: BaseException | DeadLetterCause | None) -> None:
        lease, context = self.lease, self.context
        lease.running = None
        if self.observer is not None:
            self.observer.end(error)
        if type(outcome) is Raised and outcome.counted:
            lease.cut_short()  # The breaker may open.
        if outcome is not None:
            # The end of the lease wakes the Subscription, once for all its outcomes.
            lease.control.mailbox.append(outcome)
        context.calling = ()
        context.receipts.clear()


class Invoker(InvokerPort):
    """Makes the calls of one subscription, and says what a handler's exception means."""

    def __init__(
        self,
        name: str,
        decode: Decode,
        options: SubscribeOptions,
        make_executor: ExecutorFactory,
        replier: Replier | None = None,
    ) -> None:
        self.name = name
        self.decode = decode
        self.options = options
        self.batch = options.batch is not None
        self.must_begin = self.batch or options.once or options.transaction is not None
        """Whether each call must go through `begin`, even with no telemetry."""
        self.counts_any_failure = options.breaker is not None and options.breaker.on is Exception
        """Whether the breaker also counts a failure that has no exception, such as a crash."""
        self.replier = replier
        self.observer: Callable[[], SubscriptionObserver | None] = lambda: None
        """Gives telemetry's observer, or None while telemetry is off."""
        self._make_executor = make_executor

    def begin(self, lease: Lease, context: HandlerContext) -> Call | None:
        """Take the next events of a lease, on the thread or task that will handle them.

        Returns None if there are no more, or no call may start.
        """
        while jobs := lease.take(self.batch):
            observer = self.observer()
            observing = None if observer is None else observer.begin(jobs)
            events = []
            for serial, delivery in jobs:
                event = self.decode(serial, delivery, context)
                if isinstance(event, Event):
                    events.append(event)
                else:
                    self.skip(lease, serial, event)
            if events:
                context.calling = tuple(e._serial for e in events) if self.batch else (serial,)
                argument = events.copy() if self.batch else events[0]
                if self.options.timeout is not None:
                    lease.running = context.calling, (began := monotonic())
                    context.deadline = began + self.options.timeout
                return Call(self, lease, context, events, argument, observing)
            if observing is not None:
                observing.end(None)
        return None

    def call_each(
        self, lease: Lease, context: HandlerContext, handler: Function, awaited: Function
    ) -> None:
        """Call a handler on this thread for all of a lease. `awaited` completes what it returns."""
        while (call := self.begin(lease, context)) is not None:
            try:
                value = awaited(handler(call.argument))
            except NoRoom:
                call.put_back()
                raise
            except BaseException as error:
                call.raised(error)
            else:
                call.returned(value)

    def call_each_fast(
        self, lease: Lease, context: HandlerContext, handler: Function, awaited: Function
    ) -> None:
        """As `call_each`, for single events. It makes no `Call` for a plain ack."""
        control, take, decode = lease.control, lease.jobs.popleft, self.decode
        send, receipts = control.mailbox.append, context.receipts
        timed = self.options.timeout is not None
        partitioned = control.owns_until is not None  # Otherwise `may_call` is not worth a call.
        observer, observing, began = self.observer(), None, 0.0
        traces = observer is not None and observer.traces

        def observed() -> CallObserver | None:
            return observer.begin([(serial, delivery)], began) if observer and began else observing

        while control.may_call if partitioned else not (control.paused or control.closing):
            try:
                serial, delivery = take()
            except IndexError:
                return
            if observer is not None:
                if traces:
                    observing = observer.begin(((serial, delivery),))
                else:
                    began = monotonic()
            event = decode(serial, delivery, context)
            if not isinstance(event, Event):
                skipped = observed()
                self.skip(lease, serial, event)
                if skipped is not None:
                    skipped.end(None)
                continue
            context.calling = (serial,)
            if timed:
                lease.running = (serial,), monotonic()
            try:
                if (value := handler(event)) is not None:
                    value = awaited(value)
            except NoRoom:
                Call(self, lease, context, [event], event, observed()).put_back()
                raise
            except BaseException as error:
                Call(self, lease, context, [event], event, observed()).raised(error)
                continue
            if receipts or event._delivery.message.reply_to:
                Call(self, lease, context, [event], event, observed()).returned(value)
            else:
                lease.running, context.calling = None, ()
                if observing is not None:
                    observing.end(None)
                elif observer is not None and not traces:
                    observer.handled(delivery.origin, monotonic() - began)
                send(Succeeded(serial))

    def skip(self, lease: Lease, serial: int, cause: DeadLetterCause | None) -> None:
        """Report a job that gets no call: a dead letter, or with no `cause` an expired event."""
        if cause is not None and (observer := self.observer()) is not None:
            observer.skipped(serial, cause)
        lease.control.mailbox.put(Raised((serial,), cause, "give_up") if cause else Expired(serial))

    def failure(
        self, call: Call, error: BaseException, is_a: Callable[[Any], bool] | None = None
    ) -> Raised:
        """Say whether an exception lets its events be retried, and whether a breaker counts it."""
        serials, options = call.context.calling, self.options
        if isinstance(error, Defer):
            return Raised(serials, _DEFERRED, "defer", delay=error.seconds)
        if isinstance(error, Reject):
            cause = DeadLetterCause(
                "rejected", text_of(error), None, caught(error), formatted(error)
            )
            return Raised(serials, cause, "give_up")
        if isinstance(error, AttributeError) and isinstance(error.obj, Event):
            error.add_note("The handler was given an Event. Its data is in event.data.")
        # `sys.exit()` in a handler is a failure like any other, unless the filter is a narrow one.
        again, counted = (
            one is not None
            and (one.on is Exception or isinstance(error, one.on) or bool(is_a and is_a(one.on)))
            for one in (options.retry, options.breaker)
        )
        attempts = options.retry.attempts if again and options.retry else 1
        final = any(event.attempt >= attempts for event in call.events)
        kind, trace = type(error).__name__, formatted(error) if final else None
        cause = DeadLetterCause("failed", describe(error), kind, caught(error), trace)
        if isinstance(error, Full):
            return Raised(serials, cause, "no_room")
        if isinstance(error, Closed) and call.lease.control.closing:
            return Raised(serials, cause, "requeue")
        return Raised(serials, cause, "retry" if again else "give_up", counted)

    def executor(self, control: SubscriptionControl, parent: Ref) -> Executor:
        return self._make_executor(self, control, parent)

    def observed(self) -> bool:
        return self.observer() is not None

    def settled(self, verdicts: Sequence[Verdict], decided: float) -> None:
        if (observer := self.observer()) is not None:
            observer.settled(verdicts, decided)


class HandlerInvoker(Invoker):
    """The `Invoker` of an application's handler, whose events are decoded and may have keys."""

    def __init__(
        self,
        name: str,
        decoder: EventDecoder,
        options: SubscribeOptions,
        make_executor: ExecutorFactory,
        replier: Replier | None,
        bus: object,
    ) -> None:
        super().__init__(name, decoder.event, options, make_executor, replier)
        self.decoder = decoder
        self.bus = bus
        """The bus that `current_bus` gives to the handler."""
        self.notify_dead: Callable[[SubscriptionControl, Message], Sequence[Promise]] | None = None
        self.on_dead_failed: Callable[[BaseException], None] = lambda _: None
        self.announce_breaker: Callable[[str, str, bool], None] = lambda *_: None
        """Called with the subscription's name, a message, and whether the breaker has opened."""
        decoder.name(name)

    def needs_classifying(self, deliveries: Sequence[Delivery]) -> bool:
        if self.options.key is not None:
            return True
        unusual = [d for d in deliveries if not (m := d.message).id or m.content_type not in _BARE]
        return any(map(_has_ids_in_envelope, unusual))

    def classify(self, delivery: Delivery) -> Delivery:
        if _has_ids_in_envelope(delivery):
            with contextlib.suppress(Exception):  # Decoding it for the handler says what is wrong.
                delivery = delivery._replace(unwrapped=self.decoder.opened(delivery.message))
        if self.options.key is None or (delivery.cause and not delivery.origin.holds_dead_letters):
            return delivery
        try:
            event = self.decoder.event(0, delivery, None)
        except BaseException as error:  # Such as `sys.exit()` in a validator.
            kind = type(error).__name__
            event = DeadLetterCause(
                "undecodable", describe(error), kind, caught(error), formatted(error)
            )
        if not isinstance(event, Event):  # None if it has expired, which its worker will find too.
            return delivery._replace(key=object(), key_failure=event)
        try:
            hash(key := self.options.key(event))
        except BaseException as error:
            text = f"The key function raised {describe(error)}"
            cause = DeadLetterCause("failed", text, None, caught(error), formatted(error))
            return delivery._replace(key=object(), key_failure=cause)
        return delivery._replace(key=key, key_failure=None)

    def gave_up(self, delivery: Delivery, cause: DeadLetterCause) -> None:
        request = delivery.unwrapped or delivery.message
        if request.reply_to and self.replier is not None and cause.reason != "overflow":
            self.replier.reply_error(delivery._replace(message=request), cause.error)

    def on_dead(self, control: SubscriptionControl, letter: Message) -> Sequence[Promise]:
        return () if self.notify_dead is None else self.notify_dead(control, letter)

    def breaker_changed(self, message: str, *, opened: bool) -> None:
        self.announce_breaker(self.name, message, opened)


class OnceInvoker(HandlerInvoker):
    """Unsubscribes as its first call begins, so that no other worker begins a second."""

    unsubscribe: Callable[[], object]

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self._lock = Lock()

    def begin(self, lease: Lease, context: HandlerContext) -> Call | None:
        with self._lock:
            if (call := super().begin(lease, context)) is not None:
                self.unsubscribe()
                lease.control.close()
            return call


def caught(error: BaseException) -> Caught:
    """Capture an exception with the current context, so that it is logged in the right trace."""
    variables = copy_context()
    for own in (current, overfilled):  # A log handler that publishes is no part of the call.
        variables.run(own.set, None)
    return Caught(error, variables)


def describe(error: BaseException) -> str:
    """An exception as one line of a dead letter."""
    name, text = type(error).__name__, text_of(error)
    if isinstance(error, NoTransaction):  # The class is private, so its name is not shown.
        return text
    return f"{name}: {text}" if text else name


def text_of(error: BaseException) -> str:
    """An exception's message, or nothing if its `__str__` raises."""
    try:
        return str(error)
    except Exception:
        return ""


def _has_ids_in_envelope(delivery: Delivery) -> bool:
    """Whether a delivery may be a CloudEvent whose id or reply address is only in its body.

    This looks for the names of those members, and decodes nothing.
    """
    message, body = delivery.message, delivery.message.body
    if type(body) is not bytes or b'"specversion"' not in body:
        return False
    return message.id is None or (not message.reply_to and b'"replyto"' in body)
