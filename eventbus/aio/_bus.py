"""`AsyncBus`: the calls of a `Bus`, awaited where they wait."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import weakref
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from contextvars import copy_context
from datetime import datetime, timedelta, tzinfo
from functools import partial
from typing import Any, Literal, Never, Self, TypeVar, Unpack, overload

from actors.log import WarningLimiter
from actors.model import Overflow, Reason
from actors.ports import QueueInfo
from actors.promise import Deadline, failure, outcome
from eventbus import _lazy
from eventbus._addresses import Group, Queue, SubscribeAddress, UntypedAddress
from eventbus._broker import Broker
from eventbus._bus import _HASTY_STOP, AnyContextManager, Bus
from eventbus._codecs import Codec
from eventbus._context import BusBase, current, in_handler
from eventbus._errors import BusError, Closed, Full, Unsent, error_for
from eventbus._event import DeadLetter, Event
from eventbus._executors.invoke import Invoker
from eventbus._options import (
    NO_OPTIONS,
    PUBLISH_OPTIONS,
    Batch,
    Begin,
    Breaker,
    Data,
    DataHandler,
    Includable,
    Middleware,
    OnDead,
    PublishOptions,
    Retry,
    SubscribeKeywords,
    unknown_keywords,
)
from eventbus._runtime import lifecycle, waiting
from eventbus._runtime.backpressure import HANDLER_TIMEOUT, Copy
from eventbus._runtime.hooks import Route
from eventbus._runtime.publish import Publisher
from eventbus._runtime.runtime import BusState
from eventbus._schedule import Schedule
from eventbus._status import Status
from eventbus._validation import seconds
from eventbus.aio import _unawaited
from eventbus.aio._handles import AsyncReceipt, AsyncStream, AsyncSubscription
from eventbus.aio._waits import OptionalWait, Waits, Wakeup
from eventbus.bridges import Connector, Forwarder
from eventbus.storage import Store
from eventbus.telemetry import Telemetry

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
        lifespan: Callable[[Self], AnyContextManager] | None = None,
        on_dead: OnDead | None = None,
        database: str | Broker | None = None,
        inbox_ttl: float = 7 * 86_400,
    ) -> None:
        given: Any = lifespan  # The lifespan is called with the `AsyncBus`, not the `Bus`.
        # fmt: off
        self._wrap(Bus(
            broker, name=name, store=store, codec=codec, max_pending=max_pending, confirm=confirm,
            middleware=middleware, telemetry=telemetry, connectors=connectors,
            forwarders=forwarders, lifespan=given, on_dead=on_dead, database=database,
            inbox_ttl=inbox_ttl,
        ))
        # fmt: on

    def _wrap(self, bus: Bus) -> None:
        self.name = bus.name
        self._bus, bus._owner = bus, self
        self._runtime = bus._runtime
        self._publisher: Publisher = bus._publisher
        self._loops = bus._subscriber.loops
        self._waits = Waits(self._runtime, self._loops)
        self._warnings = WarningLimiter()
        self._address_locks = weakref.WeakValueDictionary[object, asyncio.Lock]()

    @property
    def blocking(self) -> Bus:
        """The same bus as a `Bus`, for threads and plain handlers."""
        return self._bus

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """The bus that a TOML file describes, not yet started. Raises `ConfigError`."""
        made = cls.__new__(cls)
        made._wrap(Bus.from_file(path))
        return made

    def start(self) -> Awaitable[None]:
        """Start on the running loop, broker or no broker. Await it for a store or a lifespan."""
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
        blocks = self._runtime.brokers.stored or self._runtime.lifespan is not None
        if not blocks and self._runtime.state is not BusState.STOPPING:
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

        inside = self._runtime.in_own_handler()
        try:
            await self._waits.on_thread(stop)
        finally:
            if self._runtime.state is BusState.STOPPED and self._loops.lent and not inside:
                await self._loops.lent.wait_for_tasks()

    async def run(self, stop_timeout: float = 25) -> None:
        """Start, wait for SIGTERM or SIGINT, and stop. Raises `Closed` if the bus fails."""
        seconds(stop_timeout)
        lifecycle.check_main_thread()
        runtime, caller = self._runtime, self._waits.caller()
        wakeup = Wakeup(caller)

        def signalled(*_: object) -> None:
            self._abort_start()
            wakeup()

        try:
            with contextlib.ExitStack() as undo:
                for number in (signal.SIGTERM, signal.SIGINT):
                    undo.callback(signal.signal, number, signal.getsignal(number) or signal.SIG_DFL)
                    try:
                        caller.loop.add_signal_handler(number, signalled)
                        undo.callback(caller.loop.remove_signal_handler, number)
                    except NotImplementedError:  # On Windows.
                        signal.signal(number, signalled)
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
        self._waits.warn_if_loop_closed()
        return self._bus.status()

    async def publish(
        self,
        address: object,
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
        priority: int | None = None,
        type: str | None = None,
        transaction: object = None,
        delay: float | timedelta | None = None,
        at: datetime | None = None,
        replace: bool = False,
        key: str | int | None = None,
        **unknown: Never,
    ) -> AsyncReceipt:
        """Encode `data` now, and send it in the background. Await the receipt to know it is safe.

        When there is no room it waits, and raises `Full` after `timeout`. Cancelled in that wait,
        it sends nothing.
        """
        if unknown:
            raise unknown_keywords("publish", unknown, PUBLISH_OPTIONS)
        waits, publisher = self._waits, self._publisher
        if waits.starting is not None:
            await waits.started()
        options = NO_OPTIONS
        if not (
            persist
            and not (mandatory or retain or replace)
            and headers is None
            and id is None
            and correlation_id is None
            and codec is None
            and content_type is None
            and ttl is None
            and timeout is None
            and priority is None
            and type is None
            and transaction is None
            and delay is None
            and at is None
            and key is None
        ):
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
                priority=priority,
                type=type,
                transaction=transaction,
                delay=delay,
                at=at,
                replace=replace,
                key=key,
            )
        try:
            route, message, receipt = publisher.prepare(address, data, options)
            writer = publisher.transactions
            if writer and await writer.publish_async(route, message, receipt, options):
                return AsyncReceipt(receipt, waits)
            if not publisher.send_fast(route, message, receipt, options):
                with publisher.sending(route, message, receipt, options) as copies:
                    # No other call runs on the loop of a worker process, so there it may block.
                    if not publisher.relay(copies, timeout):
                        await self._send_when_room(route, publisher.route_delayed(copies), timeout)
        except (KeyboardInterrupt, SystemExit):
            publisher.recover()
            raise
        if waits.should_yield():
            await asyncio.sleep(0)
        return AsyncReceipt(receipt, waits)

    async def cancel(self, id: str, transaction: object = None) -> bool:
        """Remove the delayed events that have this id. If it returns True, they never come."""
        await self._call(self._bus._timing.before_cancel, id, transaction)
        writer = self._publisher.transactions
        found = None if writer is None else await writer.cancel_async(id, transaction)
        return await self._call(self._publisher.cancel, id) if found is None else found

    def schedule(
        self,
        address: object,
        data: object = None,
        *,
        name: str,
        cron: str | None = None,
        every: float | timedelta | None = None,
        tz: str | tzinfo = "UTC",
        missed: Literal["latest", "skip", "all"] = "latest",
    ) -> Schedule:
        """Publish `data` at each tick, as `Bus.schedule` does. Needs no await."""
        return self._bus.schedule(
            address, data, name=name, cron=cron, every=every, tz=tz, missed=missed
        )

    async def emit(self, address: object, data: object = None) -> list[Any]:
        """Call the inline subscriptions as `Bus.emit` does, and await their coroutines in turn."""
        return await self._bus._emitter.emit_async(address, data)

    @overload
    def subscribe(
        self,
        address: type[Data],
        handler: Callable[[Event[Data]], object],
        **options: Unpack[SubscribeKeywords],
    ) -> AsyncSubscription: ...

    @overload
    def subscribe(
        self, address: type[Data], handler: DataHandler[Data], **options: Unpack[SubscribeKeywords]
    ) -> AsyncSubscription: ...

    @overload
    def subscribe(
        self,
        address: UntypedAddress,
        handler: Callable[[Any], object],
        **options: Unpack[SubscribeKeywords],
    ) -> AsyncSubscription: ...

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
        max_crashes: int | None = 5,
        initializer: Callable[[], object] | None = None,
        middleware: Iterable[Middleware] = (),
        inline: bool = False,
        once: bool = False,
        weak: bool = False,
        on_dead: OnDead | None = None,
        breaker: Breaker | None = None,
        transaction: Begin | None = None,
        partitions: int | None = None,
        **unknown: Any,
    ) -> AsyncSubscription:
        """Have `handler` called with each event, on a thread if it is plain. Needs no await."""
        # fmt: off
        given: Any = address  # Either overload.
        subscription = self._bus.subscribe(
            given, handler, group=group, persist=persist, workers=workers, processes=processes,
            key=key, retry=retry, timeout=timeout, batch=batch, rate=rate, prefetch=prefetch,
            settle=settle, limit=limit, overflow=overflow, codec=codec, retained=retained,
            max_crashes=max_crashes, initializer=initializer, middleware=middleware, inline=inline,
            once=once, weak=weak, on_dead=on_dead, breaker=breaker, transaction=transaction,
            partitions=partitions, **unknown,
        )
        # fmt: on
        return AsyncSubscription(subscription, self._waits)

    def on(
        self, address: SubscribeAddress, **options: Unpack[SubscribeKeywords]
    ) -> Callable[[Handler], Handler]:
        """`subscribe` as a decorator, which returns the function."""
        return self._bus.on(address, **options)

    def include(self, router: Includable) -> list[AsyncSubscription]:
        """Make a `Router`'s subscriptions and schedules: all of them, or none if one is refused."""
        return [AsyncSubscription(one, self._waits) for one in self._bus.include(router)]

    @overload
    def stream(
        self, address: type[Data], **options: Unpack[SubscribeKeywords]
    ) -> AsyncStream[Data]: ...

    @overload
    def stream(
        self, address: SubscribeAddress, **options: Unpack[SubscribeKeywords]
    ) -> AsyncStream[Any]: ...

    def stream(self, address: SubscribeAddress, **options: Any) -> AsyncStream[Any]:
        """Subscribe, and give the events to `async for`. Each is acked at the next read."""
        return AsyncStream(self._bus._core, address, options, self._waits)

    def observable(self, address: SubscribeAddress, **options: Any) -> _lazy.Observable[Event[Any]]:
        """A ReactiveX `Observable` of events. Observers run on a thread, not on the loop."""
        return self._bus.observable(address, **options)

    @overload
    async def request(
        self,
        address: object,
        data: object = None,
        timeout: float = 30,
        headers: Mapping[str, Any] | None = None,
        *,
        reply_type: type[Reply],
    ) -> Reply: ...

    @overload
    async def request(
        self,
        address: object,
        data: object = None,
        timeout: float = 30,
        headers: Mapping[str, Any] | None = None,
        reply_type: object = None,
    ) -> Any: ...

    async def request(
        self,
        address: object,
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
            await self._waits.sleep(_SLOWEST_POLL)
            if not deadline.left():
                break
        pending.reply.add_done_callback(wakeup := Wakeup(self._waits.caller()))
        try:
            await wakeup.wait(deadline.left())
        finally:
            unanswered = pending.reply.cancel()
        if unanswered:
            raise requester.timed_out(address, data, deadline)
        return pending.result()

    async def configure(
        self,
        *,
        connectors: Iterable[Connector] | None = None,
        forwarders: Iterable[Forwarder] | None = None,
    ) -> None:
        """Replace the connectors or forwarders. It validates first, and changes what differs."""
        await self._call(self._bus.configure, connectors=connectors, forwarders=forwarders)

    async def migrate(self) -> None:
        """Make or upgrade the tables in the bus's database, as `Bus.migrate` does."""
        await self._waits.on_thread(self._bus.migrate)

    def declare(self, *addresses: Queue | Group) -> Awaitable[None]:
        """Have queues and groups collect events. Awaited, it waits for connected brokers."""
        return OptionalWait(partial(self._call, self._bus._subscriber.declare(addresses)))

    async def delete(self, address: Queue | Group) -> None:
        """Remove a queue or a group, with its events, retries and dead letters."""
        await self._call(self._bus.delete, address)

    def asyncapi(self) -> dict[str, Any]:
        """An AsyncAPI 3 document of the events that this bus handles. It needs no start."""
        return self._bus.asyncapi()

    def topology(self, *, delays: bool = True) -> dict[str, Any]:
        """The RabbitMQ definitions and least permissions that `topology="assume"` needs."""
        return self._bus.topology(delays=delays)

    async def inspect(self, group: str | Queue | Group) -> QueueInfo:
        """Ask the broker what a group or a queue holds. Raises `LookupError` if it is unknown."""
        return await self._call(self._bus.inspect, group)

    async def queues(self) -> list[QueueInfo]:
        """`inspect` for all that this bus knows, or that its store or database holds, by name."""
        return await self._call(self._bus.queues)

    async def unbind(self, group: str | Group, pattern: str | type) -> None:
        """Stop a group collecting a pattern. The events that it has collected stay."""
        await self._call(self._bus.unbind, group, pattern)

    async def dead_letters(
        self,
        group: str | Queue | Group,
        limit: int = 100,
        *,
        reason: Reason | None = None,
        error: str | None = None,
        since: datetime | None = None,
    ) -> list[DeadLetter]:
        """The oldest dead letters of a group, a queue or a transient subscription. They stay.

        The filters choose those with that `reason`, with the text `error` in their error, and
        given up `since` that time.
        """
        return await self._call(
            self._bus.dead_letters, group, limit, reason=reason, error=error, since=since
        )

    async def replay(
        self,
        group: str | Queue | Group,
        ids: Iterable[str] | None = None,
        *,
        reason: Reason | None = None,
        error: str | None = None,
        since: datetime | None = None,
    ) -> int:
        """Hand the dead letters that are chosen back to that group alone. Returns how many."""
        return await self._call(
            self._bus.replay, group, ids, reason=reason, error=error, since=since
        )

    async def discard(
        self,
        group: str | Queue | Group,
        ids: Iterable[str] | None = None,
        *,
        reason: Reason | None = None,
        error: str | None = None,
        since: datetime | None = None,
    ) -> int:
        """Remove the dead letters that are chosen. Returns how many."""
        return await self._call(
            self._bus.discard, group, ids, reason=reason, error=error, since=since
        )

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

    async def _send_when_room(self, to: Route, copies: list[Copy], timeout: float | None) -> None:
        """Hand over an event once there is room. If this raises, the event has gone nowhere."""
        backpressure = self._publisher.backpressure
        if backpressure.offer(copies) is None:
            return
        inside, pause = in_handler(), _FIRST_POLL
        limit = HANDLER_TIMEOUT if inside and timeout is None else timeout
        # Publishers to one address take turns, and only the first looks for room.
        lock = self._address_locks.setdefault(
            (to.brokers, to.target, to.topic, inside), asyncio.Lock()
        )
        with contextlib.suppress(TimeoutError):
            async with self._waits.timeout(limit), lock:
                with backpressure.monitor.waiting(seconds(limit)) as check_for_stall:
                    while (full := backpressure.offer(copies)) is not None:
                        check_for_stall(*full)
                        await self._waits.sleep(pause)
                        pause = min(2 * pause, _SLOWEST_POLL)
                return
        backpressure.send(copies, 0)

    def _abort_start(self) -> None:
        """Cancel a lifespan that is still being entered. Whoever awaits the start gets `Closed`."""
        if (lifespan := self._runtime.lifespan) is not None and self._waits.starting is not None:
            self._waits.starting.add_done_callback(asyncio.Future.exception)
            lifespan.abort()

    def _dropped(self, call: str) -> None:
        """Warn that the coroutine of a call such as `publish` was collected, and never awaited."""
        control = None if (context := current.get()) is None else context.control
        name = control.invoker.name if control and isinstance(control.invoker, Invoker) else None
        self._warnings.warn(
            f"{call} {name}",
            "AsyncBus.%s was called%s and never awaited, so nothing was sent. Await it; in a "
            "plain handler or a thread, call bus.blocking.%s.",
            *(call, "" if name is None else f" by the handler of {name!r}", call),
        )

    async def _stop_hastily(self) -> None:
        self._abort_start()
        with contextlib.suppress(Unsent):  # It is logged, and must not hide the cancellation.
            await self.stop(_HASTY_STOP)

    async def _call(self, blocking: Callable[..., Reply], *given: object, **named: object) -> Reply:
        await self._waits.started()
        return await self._waits.on_thread(partial(blocking, *given, **named))


_unawaited.watch(
    [AsyncBus.publish, AsyncBus.cancel, AsyncBus.request, AsyncBus.emit], AsyncBus._dropped
)
