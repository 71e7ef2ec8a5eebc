"""Requests and their replies: sending one, answering one, and the queues that replies come by."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
from time import monotonic, time
from typing import TYPE_CHECKING, Any, NamedTuple

from actors import promise as promises
from actors.model import (
    EMPTY,
    DeadLetterCause,
    Failure,
    Message,
    ObjectMessage,
    Outgoing,
    QueueSpec,
    ToReply,
)
from actors.plan import ConsumerSpec, Policy, SubscriptionSpec
from actors.ports import UNBOUNDED
from actors.runtime import left
from actors.subscription.control import SubscriptionControl
from eventbus import _validation as checks
from eventbus._codecs import REFERENCE, resolve
from eventbus._context import current, in_handler
from eventbus._errors import Closed, ConfigError, Full, RemoteError, error_for, raise_problems
from eventbus._event import Event
from eventbus._executors.decode import Decoding, EventDecoder
from eventbus._headers import freeze
from eventbus._runtime.brokers import adapter
from eventbus._runtime.publish import Receipt, fitted

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from concurrent.futures import Future

    from actors.model import Delivery
    from actors.plan import BrokerClient
    from actors.runtime import Runtime
    from actors.subscription.control import Lease
    from actors.subscription.tracker import Verdict
    from actors.supervision import Ref
    from eventbus._core import Core

log = logging.getLogger("eventbus")

ERROR_HEADER = "eventbus-error"


class Answerer:
    """The `Answers` of one bus. Each goes back by the link that its request came by."""

    def __init__(self, core: Core) -> None:
        self.core = core
        self._engine = core.engine
        self.publisher = core.publisher

    def reply(self, request: Delivery, value: object) -> None:
        """See `Answers.reply`."""
        receipt = self._answer(request, value, EMPTY)
        if (handler_context := current.get()) is not None:
            # The request is acked once its answer is out. Nobody may be waiting for it by then.
            pending_publish = Receipt()
            promises.when_resolved(receipt, lambda: promises.resolve(pending_publish))
            handler_context.receipts.append(pending_publish)

    def reply_error(self, request: Delivery, text: str) -> None:
        """See `Answers.reply_error`."""
        line = "".join(c if c.isprintable() else " " for c in text[:1000])
        try:
            self._answer(request, line, freeze({ERROR_HEADER: line}))
        except Exception:
            log.exception("The error of request %r could not be sent back", request.message.id)

    def _origin(self, request: Delivery) -> BrokerClient:
        brokers, handle = self._engine.brokers, request.handle
        broker = self._engine.plan.brokers.get(handle.broker)
        if broker is not None and broker.buffer is not None:
            return broker
        # It may have come back from a retry in the store, where a connector's have its prefix.
        prefix, slash, _ = handle.queue.name.partition("/") if handle.queue else ("", "", "")
        remote = brokers.connectors.get(prefix) if slash else None
        if remote is not None:
            return remote.broker
        return broker if broker is not None and brokers.main[0].buffer is None else brokers.main[0]

    def _answer(self, request: Delivery, value: object, headers: Any) -> Receipt:
        asked, form, receipt = request.message, self.core.codec, Receipt()
        broker = self._origin(request)
        if headers is not EMPTY and form.wrap is None:
            form = resolve("json")
        body, kind = form.encode(value)
        receipt.id = self.publisher.new_id()
        correlation_id = asked.correlation_id or asked.id
        make = ObjectMessage if kind is REFERENCE else Message
        message = make("", body, kind, receipt.id, time(), headers, correlation_id, None, False)
        outgoing = Outgoing(ToReply(asked.reply_to or ""), message, receipt)
        broker.producer.put(
            fitted(self.core.name, broker, outgoing, form, explicit=False), UNBOUNDED
        )
        return receipt


_WINDOW = 1000


class ReplySource(NamedTuple):
    """Where the answers come on one link."""

    broker: str
    address: str
    key: str
    """Its key in the plan."""
    ended: promises.Promise


class Replies:
    """One source for each link, opened by its first request. Needs the engine's lock.

    They are in the Runtime's plan and not in the bus's. So they end with this run, and are not
    among the application's subscriptions.
    """

    def __init__(
        self,
        runtime: Runtime,
        token: str,
        answered: Callable[[Delivery], None],
        ended: Callable[[ReplySource], None],
    ) -> None:
        self.runtime = runtime
        self._token = token
        self._handler = _Answers(answered)
        self._numbers = itertools.count(1)
        self._ended = ended
        self._open: dict[str, ReplySource] = {}

    def source(self, broker: BrokerClient) -> ReplySource:
        """What is published on this link from now on waits until the source is bound."""
        address, known = adapter(broker).reply_address(self._token), self._open.get(broker.name)
        if known is not None and known.key in self.runtime.plan.subscriptions:
            if known.address == address:
                return known
            self.runtime.unlisten(known.key)  # The connector has moved to another protocol.
        source = QueueSpec("replies", address, prefetch=_WINDOW)
        raise_problems(adapter(broker).queue_problems(source))
        key = f"$replies{next(self._numbers)}"
        control = SubscriptionControl(
            key, "replies", Policy(prefetch=_WINDOW), self._handler, workers=1
        )
        self.runtime.listen(
            SubscriptionSpec(
                key, (ConsumerSpec(f"{key}/{broker.name}", broker.name, source),), control
            )
        )
        opened = self._open[broker.name] = ReplySource(broker.name, address, key, control.drained)
        promises.when_resolved(opened.ended, lambda: self._ended(opened))
        return opened


class _Answers:
    """A `Handler` that is its own `Executor`: handing an answer over is too quick to need a
    Worker.
    """

    def __init__(self, answered: Callable[[Delivery], None]) -> None:
        self._answered = answered

    def run(self, lease: Lease) -> None:
        began = monotonic()
        for serial, delivery in lease.take_all():
            self._answered(delivery)
            lease.control.items.append(serial)
        lease.finish(monotonic() - began)

    def gave_up(self, delivery: Delivery, cause: DeadLetterCause) -> None:
        self._answered(delivery._replace(cause=cause))

    def executor(self, control: SubscriptionControl, parent: Ref) -> _Answers:
        return self

    def key(self, delivery: Delivery) -> None:
        return None

    def identify(self, message: Message) -> None:
        return None

    def observed(self) -> bool:
        return False

    def abort(self, lease: Lease) -> bool:
        return False

    def settled(self, verdicts: Sequence[Verdict], decided: float) -> None: ...

    def finished(self, lease: Lease) -> None: ...

    def exited(self, ref: Ref) -> None: ...

    def drain(self) -> None: ...

    def close(self) -> None: ...


_SHORTEST = 1e-6
_LONGEST = 30 * 86_400
_CACHED = 256
_STOPPED = "The bus stopped before the request was answered."


class _Waiter(NamedTuple):
    future: Future[Any]
    decoder: EventDecoder
    sources: list[ReplySource]
    failures: dict[str, BaseException]
    """For each link that is known not to bring an answer, why."""


class Requester:
    """Safe from any thread."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._replies: Replies | None = None
        self._intakes: dict[object, EventDecoder] = {}
        self.waiting: dict[str, _Waiter] = {}
        """By correlation id."""
        core.engine.on_stopped.append(self._stopped)

    def request(
        self,
        address: object,
        data: object = None,
        timeout: float | None = 30,
        headers: Mapping[str, Any] | None = None,
        reply_type: object = None,
    ) -> Any:
        """See `Bus.request`."""
        began = monotonic()
        future = self._send(address, data, timeout, headers, reply_type, began, patient=True)
        try:
            return future.result(left(began + checks.seconds(timeout)))
        except TimeoutError:
            raise self.timed_out(address, timeout) from None
        finally:
            future.cancel()

    def begin(
        self,
        address: object,
        data: object = None,
        timeout: float | None = 30,
        headers: Mapping[str, Any] | None = None,
        reply_type: object = None,
    ) -> Future[Any]:
        """Send a request without blocking. The caller cancels the future when its time is up."""
        return self._send(address, data, timeout, headers, reply_type, monotonic(), patient=False)

    def timed_out(self, address: object, timeout: float | None) -> TimeoutError:
        """The error for a request that nobody answered, with the cause if one is known."""
        runtime = self._core.engine.runtime
        unready = list(runtime.health.unready.copy().values()) if runtime else []
        cause = next(
            (component.message for component in unready if component.message != "starting"), None
        )
        hint = f"The bus is not ready: {cause}" if cause else "Its handler is slow, busy or away."
        return TimeoutError(f"The request to {address!r} has no answer after {timeout:g} s. {hint}")

    def _send(
        self,
        address: object,
        data: object,
        timeout: float | None,
        headers: Mapping[str, Any] | None,
        reply_type: object,
        began: float,
        *,
        patient: bool,
    ) -> Future[Any]:
        from concurrent.futures import Future

        if timeout is not None:
            raise_problems(checks.number("timeout", timeout))
        publisher, runtime = self._core.publisher, self._runtime()
        route = publisher.routes.find(address)
        decoder, brokers = self._decoder(reply_type), route.brokers
        sources = self._sources(runtime, brokers)
        token = publisher.new_id()
        waiter = self.waiting[token] = _Waiter(Future(), decoder, sources, {})
        waiter.future.add_done_callback(lambda _: self.waiting.pop(token, None))
        alone = len(brokers) == 1
        try:
            # Each broker has its own reply address. The id tells handlers that it is one event.
            for broker, source in zip(brokers, sources, strict=True):
                if promises.outcome(source.ended) is not None:  # Before there was a waiter to tell.
                    self._source_ended(source)
                    continue
                # It must expire when its caller gives up, however long it took to get here.
                rest = None if timeout is None else max(left(began + timeout), _SHORTEST)
                try:
                    receipt = publisher.publish(
                        address if alone else route._replace(brokers=(broker,)),
                        data,
                        persist=False,
                        headers=headers,
                        id=token,
                        correlation_id=token,
                        mandatory=True,
                        ttl=None if rest is None or rest > _LONGEST else rest,
                        timeout=rest if patient and alone else 0,
                        reply_to=source.address,
                    )
                except Full as error:
                    self._failed_on_one(token, broker.name, error)
                else:
                    self._follow(token, broker.name, receipt)
        except BaseException:
            waiter.future.cancel()
            raise
        return waiter.future

    def _runtime(self) -> Runtime:
        engine, handler_context = self._core.engine, current.get()
        if handler_context is not None and handler_context.relay is not None and not engine.running:
            raise ConfigError(
                "A handler with processes=True cannot make a request through its parent's bus. "
                "Use threads, or start another Bus in the child."
            )
        if not in_handler():
            engine.check_open()
        return engine.started()

    def _sources(self, runtime: Runtime, brokers: Sequence[BrokerClient]) -> list[ReplySource]:
        engine = self._core.engine
        # Under the lock, or a source could be opened on a connector that `configure` is removing.
        with engine.lock:
            for broker in brokers:
                if broker.buffer is not None and broker.name not in engine.brokers.settings:
                    raise ConfigError(f"The connector {broker.name!r} was removed. Add it again.")
            if self._replies is None or self._replies.runtime is not runtime:
                # A token for each run, so that forks of one bus never share an address.
                token = os.urandom(16).hex()
                self._replies = Replies(runtime, token, self._answered, self._source_ended)
            return [self._replies.source(broker) for broker in brokers]

    def _decoder(self, reply_type: object) -> EventDecoder:
        with contextlib.suppress(KeyError, TypeError):
            return self._intakes[reply_type]
        decoder = EventDecoder(Decoding(known=(self._core.codec,), data_type=reply_type))
        if len(self._intakes) < _CACHED:
            with contextlib.suppress(TypeError):
                self._intakes[reply_type] = decoder
        return decoder

    def _follow(self, token: str, broker: str, receipt: Receipt) -> None:
        def resolved() -> None:
            outcome = promises.outcome(receipt)
            # One that was under way when the link broke may have arrived, and may be answered.
            if isinstance(outcome, Failure) and outcome.kind not in ("lost", "expired"):
                self._failed_on_one(token, broker, error_for(outcome))

        promises.when_resolved(receipt, resolved)

    def _failed_on_one(self, token: str, broker: str, error: BaseException) -> None:
        if (waiter := self.waiting.get(token)) is not None:
            waiter.failures.setdefault(broker, error)
            if len(waiter.failures) == len(waiter.sources):
                _finish(waiter, error=next(iter(waiter.failures.values())))

    def _source_ended(self, source: ReplySource) -> None:
        text = _STOPPED
        if self._core.engine.running:
            text = (
                f"The connector {source.broker!r} was removed, or moved to another protocol, "
                "before the request was answered."
            )
        for token, waiter in self.waiting.copy().items():
            if source in waiter.sources:
                self._failed_on_one(token, source.broker, Closed(text))

    def _answered(self, delivery: Delivery) -> None:
        """On the thread of the replies' Subscription. An answer that nobody awaits is dropped."""
        message = delivery.message
        if (waiter := self.waiting.get(message.correlation_id or "")) is None:
            return
        if (text := message.headers.get(ERROR_HEADER)) is not None:
            _finish(waiter, error=RemoteError(str(text)))
            return
        if message.expires is not None:
            delivery = delivery._replace(message=message._replace(expires=None))
        answer = delivery.cause or waiter.decoder.event(0, delivery, None)
        if isinstance(answer, Event):
            _finish(waiter, answer.data)
        elif isinstance(answer, DeadLetterCause):
            _finish(waiter, error=RemoteError(f"The answer cannot be read: {answer.error}"))

    def _stopped(self) -> None:
        self._replies = None
        for waiter in self.waiting.copy().values():
            _finish(waiter, error=Closed(_STOPPED))


def _finish(waiter: _Waiter, value: object = None, error: BaseException | None = None) -> None:
    from concurrent.futures import InvalidStateError

    try:
        if error is None:
            waiter.future.set_result(value)
        else:
            waiter.future.set_exception(error)
    except InvalidStateError:
        pass  # It was cancelled, or another answer came first.
