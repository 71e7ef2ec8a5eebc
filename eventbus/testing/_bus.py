"""A bus for the tests of programs that use one."""

from __future__ import annotations

import dataclasses
import time
from typing import TYPE_CHECKING, Any

import msgspec

from actors.values import Message
from eventbus._addresses import Exchange, Queue
from eventbus._bus import Bus
from eventbus._codecs import REFERENCE, resolve
from eventbus._errors import BusError
from eventbus._handling._intake import Decoding, Intake
from eventbus._handling._scope import in_handler
from eventbus._headers import freeze
from eventbus._subscribing._options import Retry

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from actors.messages import Raised
    from actors.values import Delivery, Flaw
    from eventbus._bus import Source
    from eventbus._event import Event
    from eventbus._handling._calls import Calls
    from eventbus._handling._scope import Scope
    from eventbus._publishing._receipt import Receipt
    from eventbus._subscribing._subscription import Subscription


class TestBus(Bus):
    """A bus in this process that records what is published, and retries without delay.

    `wait_idle` and `stop` raise the error of a handler that has failed its last attempt.
    It takes the options of `Bus`, and no broker.
    """

    __test__ = False  # Or pytest would collect it from every module that imports it.

    def __init__(self, *, name: str | None = "test", **options: Any) -> None:
        super().__init__(None, name=name, **options)
        self.published: list[Event[Any]] = []
        """Every event that `publish` accepted, in order, as a subscriber would decode it."""
        self._errors: list[BaseException] = []
        on_calls = self._subscriber.on_calls

        def watch(calls: Calls) -> None:
            on_calls(calls)
            _report_failures(calls, self._errors.append)

        self._subscriber.on_calls = watch

    def publish(
        self, address: str | Queue | Exchange, data: object = None, **options: Any
    ) -> Receipt:
        """See `Bus.publish`."""
        if options.get("id") is None:
            options["id"] = self._publisher.new_id()
        # It is recorded first, so that it stands before whatever its handlers publish.
        self.published.append(event := self._event(address, data, options))
        try:
            return super().publish(address, data, **options)
        except BaseException:
            self.published.remove(event)
            raise

    def subscribe(
        self, address: Source, handler: Callable[[Any], object], **options: Any
    ) -> Subscription:
        """See `Bus.subscribe`. Retries keep their attempts and lose their delays."""
        if isinstance(retry := options.get("retry"), Retry):
            options["retry"] = dataclasses.replace(retry, delay=0)
        return super().subscribe(address, handler, **options)

    def wait_idle(self, timeout: float | None = 30) -> None:
        """Until all is handled. Then raise the last error of a handler, once."""
        try:
            super().wait_idle(timeout)
        finally:
            self._raise_last_error()

    def stop(self, timeout: float | None = 25) -> None:
        """Deliver what was published, and stop. Then raise the last error of a handler, once."""
        try:
            super().stop(timeout)
        finally:
            self._raise_last_error()

    def _event(self, address: object, data: object, options: dict[str, Any]) -> Event[Any]:
        form = self._core.codec if options.get("codec") is None else resolve(options["codec"])
        body, kind = form.encode(data)
        message = Message(
            "published",
            body,
            kind if kind is REFERENCE else options.get("content_type") or kind,
            options["id"],
            time.time(),
            freeze(options.get("headers")),
            options.get("correlation_id"),
        )
        if isinstance(address, Queue | Exchange):
            address = address.name if isinstance(address, Queue) else address.key
        event = Intake(Decoding(known=(form,), lenient=True)).detached(message)
        return msgspec.structs.replace(event, topic=address)

    def _raise_last_error(self) -> None:
        __tracebackhide__ = True
        if in_handler() or not (count := len(self._errors)):
            return
        error = self._errors[count - 1]
        del self._errors[:count]
        if count > 1:
            error.add_note(f"{count} events failed in all. The log has the others.")
        raise error


def _report_failures(calls: Calls, report: Callable[[BaseException], None]) -> None:
    """Have `report` told why each event was given up, unless its handler chose that."""
    raised, gave_up = calls.raised, calls.gave_up
    errors: dict[tuple[str | None, str], BaseException] = {}

    def remember(events: Sequence[Event[Any]], error: BaseException, scope: Scope) -> Raised:
        outcome = raised(events, error, scope)
        errors.update(((event.id, outcome.flaw.error), error) for event in events)
        return outcome

    def tell(delivery: Delivery, flaw: Flaw) -> None:
        gave_up(delivery, flaw)
        message = delivery.message
        # Whoever made a request is given its error.
        if flaw.reason not in ("rejected", "overflow") and not message.reply_to:
            kind = TimeoutError if flaw.reason == "timeout" else BusError
            text = f"{calls.name!r} gave up on {message.topic!r} ({flaw.reason}): {flaw.error}"
            report(errors.pop((message.id, flaw.error), kind(text)))

    calls.raised = remember  # type: ignore[method-assign]
    calls.gave_up = tell  # type: ignore[method-assign]
