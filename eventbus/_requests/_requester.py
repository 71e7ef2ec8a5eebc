"""Requests: each is published with a reply address, and waits for the first answer to it."""

from __future__ import annotations

import contextlib
import os
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

from actors import promise as promises
from actors.runtime import left
from actors.values import DeadLetterCause, Failure
from eventbus import _checks as checks
from eventbus._errors import Closed, ConfigError, Full, RemoteError, error_for, raise_problems
from eventbus._event import Event
from eventbus._handling._context import current, in_handler
from eventbus._handling._intake import Decoding, EventDecoder
from eventbus._requests._answerer import ERROR_HEADER
from eventbus._requests._replies import Replies, ReplySource

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from concurrent.futures import Future

    from actors.plan import BrokerClient
    from actors.runtime import Runtime
    from actors.values import Delivery
    from eventbus._core import Core
    from eventbus._publishing._receipt import Receipt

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
