"""A bus for the tests of programs that use one."""

import dataclasses
from collections.abc import Callable
from functools import partial
from time import time
from typing import Any

import msgspec

from actors.messages import Raised
from actors.model import DeadLetterCause, Delivery, Message
from eventbus._addresses import Exchange, Queue
from eventbus._bus import Bus, SubscribeAddress
from eventbus._codecs import REFERENCE, resolve
from eventbus._context import in_handler
from eventbus._errors import BusError
from eventbus._event import Event, Receipt
from eventbus._executors.decode import Decoding, EventDecoder
from eventbus._executors.invoke import Call, Invoker
from eventbus._headers import freeze
from eventbus._options import Retry
from eventbus._runtime.subscribe import Subscription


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
        self._subscriber.on_invoker.append(partial(_report_failures, self._errors.append))

    def publish(
        self, address: str | Queue | Exchange, data: object = None, **options: Any
    ) -> Receipt:
        """Publish as `Bus.publish` does, and record the event in `published`."""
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
        self, address: SubscribeAddress, handler: Callable[[Any], object], **options: Any
    ) -> Subscription:
        """Subscribe as `Bus.subscribe` does. Retries keep their attempts, but have no delay."""
        if isinstance(retry := options.get("retry"), Retry):
            options["retry"] = dataclasses.replace(retry, delay=0)
        return super().subscribe(address, handler, **options)

    def wait_idle(self, timeout: float | None = 30) -> None:
        """Wait until every event is handled. Then raise the last error of a handler, once."""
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
        form = self._runtime.codec if options.get("codec") is None else resolve(options["codec"])
        body, kind = form.encode(data)
        if kind is not REFERENCE:
            kind = options.get("content_type") or kind
        headers, correlation_id = freeze(options.get("headers")), options.get("correlation_id")
        message = Message("published", body, kind, options["id"], time(), headers, correlation_id)
        if isinstance(address, Queue | Exchange):
            address = address.name if isinstance(address, Queue) else address.key
        event = EventDecoder(Decoding(known=(form,), lenient=True)).detached(message)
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


def _report_failures(report: Callable[[BaseException], None], invoker: Invoker) -> None:
    """Call `report` with the error behind each dead letter, but for rejects and overflows."""
    failure, gave_up = invoker.failure, invoker.gave_up
    errors: dict[tuple[str | None, str], BaseException] = {}

    def remember(call: Call, error: BaseException, retryable: bool | None = None) -> Raised:
        outcome = failure(call, error, retryable)
        errors.update(((event.id, outcome.cause.error), error) for event in call.events)
        return outcome

    def report_error(delivery: Delivery, cause: DeadLetterCause) -> None:
        gave_up(delivery, cause)
        message = delivery.message
        # Whoever made a request is given its error.
        if cause.reason not in ("rejected", "overflow") and not message.reply_to:
            kind = TimeoutError if cause.reason == "timeout" else BusError
            text = f"{invoker.name!r} gave up on {message.topic!r} ({cause.reason}): {cause.error}"
            report(errors.pop((message.id, cause.error), kind(text)))

    invoker.failure = remember  # type: ignore[method-assign]
    invoker.gave_up = report_error  # type: ignore[method-assign]
