"""A bus for the tests of programs that use one."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from actors.model import DeadLetterCause, Delivery, Message
from eventbus import _validation as checks
from eventbus._addresses import Exchange, Queue, addressed
from eventbus._bus import Bus
from eventbus._codecs import resolve
from eventbus._errors import BusError, ConfigError, raise_problems
from eventbus._event import Event, Receipt
from eventbus._executors.decode import Decoding, EventDecoder
from eventbus._executors.invoke import HandlerInvoker
from eventbus._options import PublishOptions, Retry, SubscribeOptions
from eventbus._runtime.backpressure import Copy
from eventbus._runtime.hooks import Route
from eventbus._runtime.publish import Publisher
from eventbus._runtime.subscription import Subscription
from eventbus._timing.assembly import Timing
from eventbus._timing.memory import MemoryTimers
from eventbus.testing._clock import SteppedClock
from eventbus.testing._transactions import MemoryTransactions


class _RecordingPublisher(Publisher):
    """Lists what the application publishes, whichever kind of bus it calls."""

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self.events: list[Event[Any]] = []
        self.clock = SteppedClock()
        self._prepared = WeakKeyDictionary[Receipt, Event[Any]]()

    def prepare(
        self, address: object, data: object, options: PublishOptions
    ) -> tuple[Route, Message, Receipt]:
        if isinstance(options.at, datetime):  # `at` is a time on the test's clock.
            options = options._replace(at=_earlier(options.at, self.clock.advanced))
        route, message, receipt = super().prepare(address, data, options)
        if options.reply_to is None:
            self._prepared[receipt] = self._event(address, data, message, options)
        return route, message, receipt

    def repeat(self, message: Message, first: Receipt, id: str) -> tuple[Message, Receipt]:
        message, receipt = super().repeat(message, first, id)
        event = self._prepared[first]
        inner = event._delivery.message._replace(id=id, time=message.time)
        delivery = event._delivery._replace(message=inner)
        self._prepared[receipt] = msgspec.structs.replace(event, _delivery=delivery)
        return message, receipt

    def send_fast(
        self, route: Route, message: Message, receipt: Receipt, options: PublishOptions
    ) -> bool:
        return False

    @contextlib.contextmanager
    def sending(
        self, route: Route, message: Message, receipt: Receipt, options: PublishOptions
    ) -> Iterator[list[Copy]]:
        # List the event before sending it, so that it precedes whatever its handlers publish.
        if (event := self._prepared.pop(receipt, None)) is not None:
            self.events.append(event)
        try:
            with super().sending(route, message, receipt, options) as copies:
                yield copies
        except BaseException:
            if event is not None:
                self.events.remove(event)
            raise

    def _event(
        self, given: object, data: object, message: Message, options: PublishOptions
    ) -> Event[Any]:
        address, _ = addressed(given, data)
        kind = None if address is given else given if isinstance(given, type) else type(given)
        if isinstance(address, Queue | Exchange):
            address = address.name if isinstance(address, Queue) else address.key
        form = self._codec if options.codec is None else resolve(options.codec)
        decoding = Decoding(known=(form,), lenient=True)
        try:
            decoder = EventDecoder(decoding._replace(data_type=kind))
        except ConfigError:  # Its codec can write that class, and none can read it.
            decoder = EventDecoder(decoding)
        return msgspec.structs.replace(decoder.detached(message), topic=address)


class TestBus(Bus):
    """A bus in this process that records what is published, and retries without delay.

    `wait_idle` and `stop` raise the error of a handler that has failed its last attempt.
    Its clock moves only in `advance`. It takes the options of `Bus`, and no broker.
    `transaction=` needs no `database`.
    """

    __test__ = False  # Or pytest would collect it from every module that imports it.
    _publisher_class = _RecordingPublisher
    _publisher: _RecordingPublisher

    def __init__(self, *, name: str | None = "test", **options: Any) -> None:
        Bus.__init__(self, None, name=name, **options)
        self._errors: list[BaseException] = []
        self._memory: MemoryTransactions | None = None
        if self._transactions is None:
            self._memory = MemoryTransactions(self._core, self._settings["inbox_ttl"], self._timers)
        self._timers_file = None
        self._runtime.on_stopped.append(self._publisher.clock.forget_calls)
        self._subscriber.on_invoker.append(self._use_test_clock)
        self._subscriber.on_invoker.append(partial(_report_failures, self._errors.append))

    @property
    def published(self) -> list[Event[Any]]:
        """Every event that `publish` accepted, in order, as a subscriber would decode it."""
        self._publish_committed()
        return self._publisher.events

    @published.setter
    def published(self, events: list[Event[Any]]) -> None:
        self._publisher.events = events

    def wait_idle(self, timeout: float | None = 30) -> None:
        """Wait until every event is handled. Then raise the last error of a handler, once."""
        try:
            self._publish_committed()
            super().wait_idle(timeout)
        finally:
            self._raise_last_error()

    def advance(self, seconds: float | timedelta) -> None:
        """Let time pass for delayed events, schedules and `Defer`, and handle all that falls due.

        It waits until the bus is idle at the start and at each due time, and raises as that does.
        """
        for _ in self._steps(seconds):
            self.wait_idle()

    def stop(self, timeout: float | None = 25) -> None:
        """Deliver what was published, and stop. Then raise the last error of a handler, once."""
        try:
            self._publish_committed()
            super().stop(timeout)
        finally:
            self._raise_last_error()

    def migrate(self) -> None:
        """Make the tables, if it was given a `database`."""
        if self._memory is None:
            super().migrate()

    def _steps(self, seconds: float | timedelta) -> Iterator[None]:
        wait = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        raise_problems(checks.number("seconds", wait, 0))
        return self._publisher.clock.steps(self._timing, wait)

    def _timers(self) -> MemoryTimers:
        return self._timing.in_memory()

    def _make_timing(self) -> Timing:
        clock = self._publisher.clock
        return Timing(self._core, self._dead_letters, self._transactions, None, clock)

    def _use_test_clock(self, invoker: HandlerInvoker) -> None:
        invoker.wait_on_test_clock = self._publisher.clock.call_later  # type: ignore[method-assign, assignment]

    def _publish_committed(self) -> None:
        if self._memory is not None:
            self._memory.publish_committed()

    def _subscribe(
        self, address: object, handler: Callable[[Any], object], options: SubscribeOptions
    ) -> Subscription:
        if isinstance(options.retry, Retry):
            options = dataclasses.replace(
                options, retry=dataclasses.replace(options.retry, delay=0)
            )
        return super()._subscribe(address, handler, options)

    def _raise_last_error(self) -> None:
        __tracebackhide__ = True
        if self._runtime.in_own_handler() or not (count := len(self._errors)):
            return
        error = self._errors[count - 1]
        del self._errors[:count]
        if count > 1:
            error.add_note(f"{count} events failed in all. The log has the others.")
        raise error


def _earlier(at: datetime, seconds: float) -> datetime:
    """`at` less `seconds`, in UTC. A naive time is returned as it is, for `publish` to refuse."""
    return at if at.utcoffset() is None else at.astimezone(UTC) - timedelta(seconds=seconds)


def _report_failures(report: Callable[[BaseException], None], invoker: HandlerInvoker) -> None:
    """Report the errors of `on_dead`, and of dead letters other than rejects and overflows."""
    invoker.on_dead_failed = report
    gave_up = invoker.gave_up

    def report_error(delivery: Delivery, cause: DeadLetterCause) -> None:
        gave_up(delivery, cause)
        message = delivery.message
        # Whoever made a request is given its error.
        if cause.reason in ("rejected", "overflow") or message.reply_to:
            return
        if cause.reason == "failed" and cause.error_type and cause.caught is not None:
            report(cause.caught.exception)
        else:
            kind = TimeoutError if cause.reason == "timeout" else BusError
            text = f"{invoker.name!r} gave up on {message.topic!r} ({cause.reason}): {cause.error}"
            report(kind(text))

    invoker.gave_up = report_error  # type: ignore[method-assign]
