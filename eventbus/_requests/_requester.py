"""Requests: each is published with a reply address, and waits for the first answer to it."""

from __future__ import annotations

import contextlib
import os
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

from actors import ticket as tickets
from actors.runtime import left
from actors.values import Failure, Flaw
from eventbus import _checks as checks
from eventbus._errors import Closed, ConfigError, Full, RemoteError, error_for, raise_problems
from eventbus._event import Event
from eventbus._handling._intake import Decoding, Intake
from eventbus._handling._scope import current, in_handler
from eventbus._requests._answerer import ERROR_HEADER
from eventbus._requests._replies import Replies, ReplySource

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from concurrent.futures import Future

    from actors.plan import Link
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
    intake: Intake
    sources: list[ReplySource]
    failures: dict[str, BaseException]
    """For each link that is known not to bring an answer, why."""


class Requester:
    """Safe from any thread."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._replies: Replies | None = None
        self._intakes: dict[object, Intake] = {}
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
        unready = list(runtime.board.unready.copy().values()) if runtime else []
        cause = next((part.message for part in unready if part.message != "starting"), None)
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
        intake, links = self._intake(reply_type), route.links
        sources = self._sources(runtime, links)
        token = publisher.new_id()
        waiter = self.waiting[token] = _Waiter(Future(), intake, sources, {})
        waiter.future.add_done_callback(lambda _: self.waiting.pop(token, None))
        alone = len(links) == 1
        try:
            # Each broker has its own reply address. The id tells handlers that it is one event.
            for link, source in zip(links, sources, strict=True):
                if tickets.outcome(source.ended) is not None:  # Before there was a waiter to tell.
                    self._source_ended(source)
                    continue
                # It must expire when its caller gives up, however long it took to get here.
                rest = None if timeout is None else max(left(began + timeout), _SHORTEST)
                try:
                    receipt = publisher.publish(
                        address if alone else route._replace(links=(link,)),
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
                    self._failed_on_one(token, link.name, error)
                else:
                    self._follow(token, link.name, receipt)
        except BaseException:
            waiter.future.cancel()
            raise
        return waiter.future

    def _runtime(self) -> Runtime:
        engine, scope = self._core.engine, current.get()
        if scope is not None and scope.relay is not None and not engine.running:
            raise ConfigError(
                "A handler with processes=True cannot make a request through its parent's bus. "
                "Use threads, or start another Bus in the child."
            )
        if not in_handler():
            engine.check_open()
        return engine.started()

    def _sources(self, runtime: Runtime, links: Sequence[Link]) -> list[ReplySource]:
        engine = self._core.engine
        # Under the lock, or a source could be opened on a connector that `configure` is removing.
        with engine.lock:
            for link in links:
                if link.gate is not None and link.name not in engine.links.brokers:
                    raise ConfigError(f"The connector {link.name!r} was removed. Add it again.")
            if self._replies is None or self._replies.runtime is not runtime:
                # A token for each run, so that forks of one bus never share an address.
                token = os.urandom(16).hex()
                self._replies = Replies(runtime, token, self._answered, self._source_ended)
            return [self._replies.source(link) for link in links]

    def _intake(self, reply_type: object) -> Intake:
        with contextlib.suppress(KeyError, TypeError):
            return self._intakes[reply_type]
        intake = Intake(Decoding(known=(self._core.codec,), data_type=reply_type))
        if len(self._intakes) < _CACHED:
            with contextlib.suppress(TypeError):
                self._intakes[reply_type] = intake
        return intake

    def _follow(self, token: str, link: str, receipt: Receipt) -> None:
        def resolved() -> None:
            outcome = tickets.outcome(receipt)
            # One that was under way when the link broke may have arrived, and may be answered.
            if isinstance(outcome, Failure) and outcome.kind not in ("lost", "expired"):
                self._failed_on_one(token, link, error_for(outcome))

        tickets.when_resolved(receipt, resolved)

    def _failed_on_one(self, token: str, link: str, error: BaseException) -> None:
        if (waiter := self.waiting.get(token)) is not None:
            waiter.failures.setdefault(link, error)
            if len(waiter.failures) == len(waiter.sources):
                _finish(waiter, error=next(iter(waiter.failures.values())))

    def _source_ended(self, source: ReplySource) -> None:
        text = _STOPPED
        if self._core.engine.running:
            text = (
                f"The connector {source.link!r} was removed, or moved to another protocol, before "
                "the request was answered."
            )
        for token, waiter in self.waiting.copy().items():
            if source in waiter.sources:
                self._failed_on_one(token, source.link, Closed(text))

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
        answer = delivery.flaw or waiter.intake.event(0, delivery, None)
        if isinstance(answer, Event):
            _finish(waiter, answer.data)
        elif isinstance(answer, Flaw):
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
