"""`AsyncBus`: the calls of a `Bus`, awaited where they wait."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import weakref
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from contextvars import copy_context
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, overload

from actors.model import Overflow
from actors.promise import Deadline, failure, outcome
from eventbus._addresses import Exchange, Group, Queue
from eventbus._broker import Broker
from eventbus._bus import _HASTY_STOP, Bus, SubscribeAddress
from eventbus._codecs import Codec
from eventbus._context import BusBase, in_handler
from eventbus._errors import BusError, Closed, Full, Unsent, error_for
from eventbus._event import DeadLetter, Event
from eventbus._options import NO_OPTIONS, Batch, PublishOptions, Retry
from eventbus._runtime import lifecycle, waiting
from eventbus._runtime.backpressure import HANDLER_TIMEOUT, Copy
from eventbus._runtime.publish import Publisher
from eventbus._runtime.runtime import BusState
from eventbus._status import Status
from eventbus._validation import seconds
from eventbus.aio._handles import AsyncReceipt, AsyncStream, AsyncSubscription
from eventbus.aio._waits import OptionalWait, Waits, Wakeup
from eventbus.bridges import Connector, Forwarder
from eventbus.storage import Store
from eventbus.telemetry import Telemetry

if TYPE_CHECKING:
    from reactivex import Observable

Handler = TypeVar("Handler", bound="Callable[..., object]")
Reply = TypeVar("Reply")

_FIRST_POLL, _SLOWEST_POLL = 0.001, 0.02


class AsyncBus(BusBase):
    """A `Bus` that never blocks the loop. Its `async def` handlers run on the loop that starts it.

    It can be made, and subscribed to, before any loop runs.
    """

    def __init__(
        self,
        broker: str | Broker | Sequence[str | Broker] | None = None,
        *,
        name: str | None = None,
        store: str | os.PathLike[str] | Store | None = None,
        codec: str | Codec = "json",
        max_pending: int = 10_000,
        confirm: Literal["all", "any"] = "all",
        middleware: Iterable[Callable[..., Any]] = (),
        telemetry: Telemetry | None = None,
        connectors: Iterable[Connector] = (),
        forwarders: Iterable[Forwarder] = (),
    ) -> None:
        # fmt: off
        self._wrap(Bus(
            broker, name=name, store=store, codec=codec, max_pending=max_pending, confirm=confirm,
            middleware=middleware, telemetry=telemetry, connectors=connectors,
            forwarders=forwarders,
        ))
        # fmt: on

    def _wrap(self, bus: Bus) -> None:
        self.name = bus.name
        self._bus = bus
        self._runtime = bus._runtime
        self._publisher: Publisher = bus._publisher
        self._loops = bus._subscriber.loops
        self._waits = Waits(self._loops)
        self._turns = weakref.WeakValueDictionary[object, asyncio.Lock]()

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """The bus that a TOML file describes, not yet started. Raises `ConfigError`."""
        made = cls.__new__(cls)
        made._wrap(Bus.from_file(path))
        return made

    def start(self) -> Awaitable[None]:
        """Start on the running loop, broker or no broker. Await it if there is a store to open."""
        try:
            caller = self._waits.caller()
        except RuntimeError:
            raise BusError(
                "An AsyncBus starts on a running loop. Call start() in a coroutine, or use Bus."
            ) from None
        if self._runtime.state is BusState.RUNNING:
            self._runtime.check_open()
            return OptionalWait()
        self._loops.lent, self._loops.context = caller, copy_context()
        self._waits.yielded()
        if not self._runtime.brokers.stored and self._runtime.state is not BusState.STOPPING:
            self._bus.start()
            return OptionalWait()
        self._waits.start(self._bus.start)
        return OptionalWait(self._waits.started)

    async def wait_ready(self, timeout: float | None = None) -> None:
        """Wait until all connections and subscriptions are live. `NotReady` names the cause."""
        await self._waits.until_deadline(partial(waiting.wait_ready, self._runtime), timeout)

    async def flush(self, timeout: float | None = None) -> None:
        """Wait until the brokers have confirmed all events so far. Raises `TimeoutError`."""
        await self._waits.started()
        runtime, deadline = self._runtime, Deadline(seconds(timeout))
        runtime.started()
        for promise in waiting.begin_flush(runtime):
            await self._waits.promise(promise, deadline.left())
            if outcome(promise) is None and any(one.producer.pending for one in runtime.clients()):
                raise waiting.unflushed(runtime, deadline)
            if failed := failure(promise):
                raise error_for(failed)

    async def wait_idle(self, timeout: float | None = None) -> None:
        """Wait until nothing in this process is pending, running or waiting to retry."""
        await self._waits.until_deadline(partial(waiting.wait_idle, self._runtime), timeout)

    async def stop(self, timeout: float | None = 25) -> None:
        """Let handlers finish, flush and close, as `Bus.stop` does. Cancelled, it still stops."""

        def stop() -> None:
            with self._waits.start_lock:
                self._waits.starting = None
            self._bus.stop(timeout)

        try:
            await self._waits.on_thread(stop)
        finally:
            if self._runtime.state is BusState.STOPPED and self._loops.lent and not in_handler():
                await self._loops.lent.wait_for_tasks()

    async def run(self, stop_timeout: float = 25) -> None:
        """Start, wait for SIGTERM or SIGINT, and stop. Raises `Closed` if the bus fails."""
        seconds(stop_timeout)
        lifecycle.check_main_thread()
        runtime, caller = self._runtime, self._waits.caller()
        wakeup = Wakeup(caller)
        try:
            with contextlib.ExitStack() as undo:
                for number in (signal.SIGTERM, signal.SIGINT):
                    undo.callback(signal.signal, number, signal.getsignal(number) or signal.SIG_DFL)
                    caller.loop.add_signal_handler(number, wakeup)
                    undo.callback(caller.loop.remove_signal_handler, number)
                for callbacks in (runtime.on_stopping, runtime.on_stopped):
                    callbacks.append(wakeup)
                    undo.callback(callbacks.remove, wakeup)
                await self.start()
                health = runtime.health
                await wakeup.wait()
        except asyncio.CancelledError:
            await self._stop_hastily()
            raise
        await self.stop(stop_timeout)
        if health is not None and health.fatal:
            raise Closed(health.fatal)

    def status(self) -> Status:
        """The state of the bus, its connections and its subscriptions. Never blocks."""
        return self._bus.status()

    async def publish(
        self,
        address: str | Queue | Exchange,
        data: object = None,
        *,
        persist: bool = True,
        headers: Mapping[str, Any] | None = None,
        id: str | None = None,
        correlation_id: str | None = None,
        codec: str | Codec | None = None,
        content_type: str | None = None,
        mandatory: bool = False,
        ttl: float | None = None,
        retain: bool = False,
        timeout: float | None = None,
    ) -> AsyncReceipt:
        """Encode `data` now, and send it in the background. Await the receipt to know it is safe.

        When there is no room it waits, and raises `Full` after `timeout`. Cancelled in that wait,
        it sends nothing.
        """
        waits, publisher = self._waits, self._publisher
        if waits.starting is not None:
            await waits.started()
        options = NO_OPTIONS
        plain = persist and not (mandatory or retain) and headers is None and ttl is timeout is None
        if not (plain and id is correlation_id is content_type is codec is None):
            options = PublishOptions(
                persist=persist,
                headers=headers,
                id=id,
                correlation_id=correlation_id,
                codec=codec,
                content_type=content_type,
                mandatory=mandatory,
                ttl=ttl,
                retain=retain,
                timeout=timeout,
            )
        route, message, receipt = publisher.prepare(address, data, options)
        if not publisher.send_fast(route, message, receipt, options):
            with publisher.sending(route, message, receipt, options) as copies:
                # No other call runs on the loop of a worker process, so there it may block.
                if not publisher.relay(copies, None):
                    await self._send_when_room(address, copies, timeout)
        if waits.should_yield():
            await asyncio.sleep(0)
        return AsyncReceipt(receipt, waits)

    def subscribe(
        self,
        address: SubscribeAddress,
        handler: Callable[[Any], object],
        *,
        group: str | None = None,
        persist: bool | None = None,
        workers: int = 1,
        processes: bool = False,
        key: Callable[[Event[Any]], Hashable] | None = None,
        retry: Retry | None = None,
        timeout: float | None = None,
        batch: Batch | None = None,
        rate: float | None = None,
        prefetch: int | None = None,
        settle: Literal["auto", "manual"] = "auto",
        limit: int | None = None,
        overflow: Overflow | None = None,
        codec: str | Codec | None = None,
        retained: bool = True,
    ) -> AsyncSubscription:
        """Have `handler` called with each event, on a thread if it is plain. Needs no await."""
        # fmt: off
        subscription = self._bus.subscribe(
            address, handler, group=group, persist=persist, workers=workers, processes=processes,
            key=key, retry=retry, timeout=timeout, batch=batch, rate=rate, prefetch=prefetch,
            settle=settle, limit=limit, overflow=overflow, codec=codec, retained=retained,
        )
        # fmt: on
        return AsyncSubscription(subscription, self._waits)

    def on(self, address: SubscribeAddress, **options: Any) -> Callable[[Handler], Handler]:
        """`subscribe` as a decorator, which returns the function."""
        return self._bus.on(address, **options)

    def stream(self, address: SubscribeAddress, **options: Any) -> AsyncStream:
        """Subscribe, and give the events to `async for`. Each is acked at the next read."""
        return AsyncStream(self._bus._core, address, options, self._waits)

    def observable(self, address: SubscribeAddress, **options: Any) -> Observable[Event[Any]]:
        """A ReactiveX `Observable` of events. Observers run on a thread, not on the loop."""
        return self._bus.observable(address, **options)

    @overload
    async def request(
        self,
        address: str | Queue | Exchange,
        data: object = None,
        timeout: float = 30,
        headers: Mapping[str, Any] | None = None,
        *,
        reply_type: type[Reply],
    ) -> Reply: ...

    @overload
    async def request(
        self,
        address: str | Queue | Exchange,
        data: object = None,
        timeout: float = 30,
        headers: Mapping[str, Any] | None = None,
        reply_type: object = None,
    ) -> Any: ...

    async def request(
        self,
        address: str | Queue | Exchange,
        data: object = None,
        timeout: float = 30,
        headers: Mapping[str, Any] | None = None,
        reply_type: object = None,
    ) -> Any:
        """Send a request, and return the first handler's answer. Raises as `Bus.request` does."""
        await self._waits.started()
        requester = self._bus._requester
        deadline = requester.deadline(timeout)
        send = partial(requester.send, address, data, deadline, headers, reply_type)
        while True:
            pending = send(wait_for_room=False)
            if not (pending.reply.done() and isinstance(pending.reply.exception(), Full)):
                break
            await asyncio.sleep(_SLOWEST_POLL)
            if not deadline.left():
                break
        pending.reply.add_done_callback(wakeup := Wakeup(self._waits.caller()))
        try:
            await wakeup.wait(deadline.left())
        finally:
            unanswered = pending.reply.cancel()
        if unanswered:
            raise requester.timed_out(address, deadline)
        return pending.result()

    async def configure(
        self,
        *,
        connectors: Iterable[Connector] | None = None,
        forwarders: Iterable[Forwarder] | None = None,
    ) -> None:
        """Replace the connectors or forwarders. It validates first, and changes what differs."""
        await self._call(self._bus.configure, connectors=connectors, forwarders=forwarders)

    def declare(self, *addresses: Queue | Group) -> Awaitable[None]:
        """Have queues and groups collect events. Awaited, it waits for connected brokers."""
        return OptionalWait(partial(self._call, self._bus._subscriber.declare(addresses)))

    async def delete(self, address: Queue | Group) -> None:
        """Remove a queue or a group, with its events, retries and dead letters."""
        await self._call(self._bus.delete, address)

    def topology(self) -> dict[str, Any]:
        """The RabbitMQ definitions and least permissions that `topology="assume"` needs."""
        return self._bus.topology()

    async def dead_letters(self, group: str | Queue | Group, limit: int = 100) -> list[DeadLetter]:
        """The oldest dead letters of a group, a queue or a transient subscription. They stay."""
        return await self._call(self._bus.dead_letters, group, limit)

    async def replay(self, group: str | Queue | Group, ids: Iterable[str] | None = None) -> int:
        """Hand dead letters back to that group alone. Returns how many."""
        return await self._call(self._bus.replay, group, ids)

    async def discard(self, group: str | Queue | Group, ids: Iterable[str] | None = None) -> int:
        """Remove dead letters. Returns how many."""
        return await self._call(self._bus.discard, group, ids)

    async def __aenter__(self) -> Self:
        try:
            await self.start()
        except asyncio.CancelledError:
            await self._stop_hastily()
            raise
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and issubclass(kind, KeyboardInterrupt | asyncio.CancelledError):
            await self._stop_hastily()
        else:
            await self.stop()

    def __repr__(self) -> str:
        return repr(self._bus).replace("<Bus", "<AsyncBus", 1)

    async def _send_when_room(self, to: object, copies: list[Copy], timeout: float | None) -> None:
        """Hand over an event once there is room. If this raises, the event has gone nowhere."""
        backpressure = self._publisher.backpressure
        if backpressure.offer(copies) is None:
            return
        inside, pause = in_handler(), _FIRST_POLL
        limit = HANDLER_TIMEOUT if inside and timeout is None else timeout
        # Publishers to one address take turns, and only the first looks for room.
        turn = self._turns.setdefault((to, inside), asyncio.Lock())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(limit), turn:
                while backpressure.offer(copies) is not None:
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, _SLOWEST_POLL)
                return
        backpressure.send(copies, 0)

    async def _stop_hastily(self) -> None:
        with contextlib.suppress(Unsent):  # It is logged, and must not hide the cancellation.
            await self.stop(_HASTY_STOP)

    async def _call(self, blocking: Callable[..., Reply], *given: object, **named: object) -> Reply:
        await self._waits.started()
        return await self._waits.on_thread(partial(blocking, *given, **named))
