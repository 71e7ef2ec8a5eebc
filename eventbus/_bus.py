"""The bus: one small interface, on any transport."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from datetime import datetime, timedelta, tzinfo
from functools import cached_property, partial, wraps
from typing import (
    TYPE_CHECKING,
    Any,
    Literal,
    Never,
    Self,
    TypeVar,
    Unpack,
    cast,
    overload,
)

from actors.model import EMPTY, TOPIC, Overflow, Reason, undelayed
from actors.ports import QueueInfo
from actors.promise import Deadline
from eventbus import _lazy
from eventbus import _validation as checks
from eventbus._addresses import Group, Queue, SubscribeAddress, UntypedAddress
from eventbus._announcer import Announcer
from eventbus._broker import SCHEMES, Broker
from eventbus._codecs import Codec, resolve
from eventbus._context import BusBase, current, emitting, parent_process
from eventbus._dead_letters import OUTBOX, DeadLetters, dead_letter, letter_filter
from eventbus._definitions import definitions_of
from eventbus._errors import BusError, ConfigError, Unsent, raise_problems
from eventbus._event import DeadLetter, Event, Receipt
from eventbus._executors.decode import Decoding, EventDecoder
from eventbus._executors.handlers import on_dead_problems
from eventbus._executors.invoke import HandlerInvoker
from eventbus._options import (
    NO_OPTIONS,
    PUBLISH_OPTIONS,
    SUBSCRIBE_OPTIONS,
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
    SubscribeOptions,
    layers_of,
    middleware_problems,
    unknown_keywords,
    unknown_options,
)
from eventbus._requests import Requester, Responder
from eventbus._runtime import Core, host, lifecycle, waiting
from eventbus._runtime.brokers import BrokerRegistry, brokers_of
from eventbus._runtime.publish import NO_DATABASE, Publisher
from eventbus._runtime.queues import QueueRegistry, ResolvedQueue
from eventbus._runtime.runtime import Runtime
from eventbus._runtime.subscribe import HandlerDefaults, Subscriber
from eventbus._runtime.subscription import Subscription
from eventbus._schedule import Schedule
from eventbus._status import Status, status_of
from eventbus._streams import Stream
from eventbus._validation import counted
from eventbus.bridges import Connector, Forwarder
from eventbus.bridges._configure import Bridges
from eventbus.storage import Store
from eventbus.storage._sqlite import SqliteStorage
from eventbus.telemetry import Telemetry
from eventbus.telemetry._switch import install

if TYPE_CHECKING:
    from eventbus._emit import Emitter
    from eventbus._queues import QueueAdmin
    from eventbus._timing.assembly import Timing
    from eventbus._transactions.assembly import Transactions
    from eventbus.telemetry._depth import Depth

log = logging.getLogger("eventbus")

AnyContextManager = AbstractContextManager[object] | AbstractAsyncContextManager[object]
Handler = TypeVar("Handler", bound="Callable[..., object]")

Reply = TypeVar("Reply")
_Publish = TypeVar("_Publish", bound="Callable[..., Receipt]")

_HASTY_STOP = 1.0
"""The timeout of the stop when Ctrl-C ends a `with bus:` block."""


def _quick_without_options(general: _Publish) -> _Publish:
    """Spare a `publish` with no options the cost of filling in their many defaults."""

    @wraps(general)
    def publish(self: Bus, address: object, data: object = None, **options: Any) -> object:
        if options:
            return general(self, address, data, **options)
        return self._publisher.publish(address, data, NO_OPTIONS)

    return cast(_Publish, publish)


class Bus(BusBase):
    """Publishes and subscribes in this process, or through brokers. Safe from any thread.

    Making a bus starts no thread and opens nothing; `start`, `run` or `with bus:` does.
    """

    _publisher_class: type[Publisher] = Publisher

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
        layers = layers_of(middleware)
        problems = checks.caught(lambda: brokers_of(broker))
        problems += [] if name is None else checks.name("name", name)
        problems += checks.caught(lambda: _store_of(store)) + checks.caught(lambda: resolve(codec))
        if store is not None:
            problems += host.needs_unix("A store", "Use a broker without one, or run under WSL.")
        problems += checks.whole("max_pending", max_pending)
        problems += checks.choice("confirm", confirm, ("all", "any"))
        problems += middleware_problems(layers) + _lifespan_problems(lifespan)
        problems += on_dead_problems(on_dead)
        problems += checks.caught(lambda: _database_of(database))
        problems += checks.number("inbox_ttl", inbox_ttl)
        if telemetry is not None and not isinstance(telemetry, Telemetry):
            problems.append(f"telemetry must be a Telemetry(...), not {type(telemetry).__name__}.")
        if codec == "reference" and (broker, store, database) != (None, None, None):
            problems.append(
                "The reference codec hands over the object itself, so it works with no broker and "
                "no store or database. Use codec='json'."
            )
        raise_problems(problems)
        self.name = name
        self._settings: dict[str, Any] = {"codec": codec, "max_pending": max_pending}
        self._settings |= {"middleware": layers, "telemetry": telemetry}
        self._settings |= {"lifespan": lifespan, "on_dead": on_dead, "inbox_ttl": inbox_ttl}
        """The arguments that do not depend on the brokers, for making a similar bus."""
        self._owner: object = self
        """The object that the application holds: this bus, or the `AsyncBus` around it."""
        form, file = resolve(codec), _store_of(store)
        brokers: BrokerRegistry = BrokerRegistry(
            brokers_of(broker),
            name,
            max_pending,
            lambda *refused: dead_letter(brokers.local, *refused),
            stored=file is not None,
            codec=codec,
        )
        storage = None if file is None else lambda: SqliteStorage(file)
        self._runtime = runtime = Runtime(
            name, form, brokers, storage, confirm_all=confirm == "all"
        )
        registry = QueueRegistry()
        self._publisher: Publisher = self._publisher_class(runtime, registry, max_pending)
        self._publisher.copier = self._copier
        self._publisher.timers = lambda: self._timing
        defaults = HandlerDefaults(self, layers, on_dead)
        self._subscriber = Subscriber(runtime, registry, self._publisher, defaults)
        self._core = core = Core(runtime, self._publisher, self._subscriber)
        self._dead_letters = DeadLetters(core)
        self._responder = Responder(core)
        self._requester = Requester(core)
        self._subscriber.on_invoker.append(Announcer(runtime, self._publisher.new_id).follow)
        if lifespan is not None:
            from eventbus._lifespan import ContextLifespan

            function: Callable[[Any], object] = lifespan
            runtime.lifespan = ContextLifespan(lambda: function(self._owner), core)
        if file is not None and broker is not None:
            self._publisher.register_queue(ResolvedQueue((brokers.local,), OUTBOX))
        install(telemetry, core, self._depth)
        self._bridges = Bridges(core)
        self._transactions: Transactions | None = None
        if database is not None or any(one.transport.features.database for one in brokers.main):
            from eventbus._transactions import assembly

            self._transactions = assembly.Transactions(core, _database_of(database), inbox_ttl)
            self._dead_letters.outbox = self._transactions.outbox
        self._timers_file = None if file is None else f"{file._file}-timers"
        runtime.on_starting.append(self._resume_timers)
        Bus.configure(self, connectors=connectors, forwarders=forwarders)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """The bus that a TOML file describes, not yet started. Raises `ConfigError`."""
        from eventbus.bridges._file import build, load

        return build(cls, load(path))

    def start(self) -> None:
        """Enter any lifespan, and return at once, broker or no broker.

        Raises what the lifespan raises, or `StoreError` for an unusable store.
        """
        lifecycle.start(self._runtime)

    def wait_ready(self, timeout: float | None = None) -> None:
        """Wait until all connections and subscriptions are live. `NotReady` names the cause."""
        waiting.wait_ready(self._runtime, Deadline(checks.seconds(timeout)))

    def flush(self, timeout: float | None = None) -> None:
        """Wait until the brokers have confirmed all publishes so far, or raise `TimeoutError`."""
        waiting.flush(self._runtime, Deadline(checks.seconds(timeout)))

    def wait_idle(self, timeout: float | None = None) -> None:
        """Wait until nothing in this process is pending, running or waiting to retry."""
        waiting.wait_idle(self._runtime, Deadline(checks.seconds(timeout)))

    def stop(self, timeout: float | None = 25) -> None:
        """Stop intake, let running handlers finish, give back the rest, flush and close.

        In this process, it first delivers what was published. Raises `Unsent` if persistent events
        are left neither confirmed nor stored. In one of its own handlers, it does not wait.
        """
        wait = not self._runtime.in_own_handler()
        unsent = lifecycle.stop(self._runtime, checks.seconds(timeout), wait=wait)
        if unsent:
            if (context := current.get()) is not None:
                context.mark_reported(unsent)
            decoder = EventDecoder(Decoding(known=(self._runtime.codec,), lenient=True))
            raise Unsent(
                f"The bus stopped with {counted(len(unsent), 'event')} that no broker has "
                "confirmed. See this error's .events, or use Bus(store=...) to keep such events.",
                (
                    decoder.detached(one.message, has_topic=undelayed(one.target) is TOPIC)
                    for one in unsent
                ),
            )

    def run(self, stop_timeout: float = 25) -> None:
        """Start, block until SIGTERM or SIGINT, and stop. Raises `Closed` if the bus fails."""
        checks.seconds(stop_timeout)
        lifecycle.run(self._runtime, lambda: self.stop(stop_timeout))

    def status(self) -> Status:
        """Return a snapshot of the bus's health and counters. Never blocks."""
        timing = vars(self).get("_timing")
        return status_of(self._runtime, EMPTY if timing is None else timing.statuses())

    @_quick_without_options
    def publish(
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
    ) -> Receipt:
        """Encode `data` now, and send it in the background. The receipt says when it is safe.

        The address is a topic, a `Queue` or an `Exchange`; or an instance of a class with a
        `@topic`, which is the data too. With no room it waits, and raises `Full` after `timeout`.
        """
        if unknown:
            raise unknown_keywords("publish", unknown, PUBLISH_OPTIONS)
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
        return self._publisher.publish(address, data, options)

    def cancel(self, id: str, transaction: object = None) -> bool:
        """Remove the delayed events that have this id. If it returns True, they never come."""
        self._timing.before_cancel(id, transaction)
        writer = self._publisher.transactions
        found = None if writer is None else writer.cancel(id, transaction)
        return self._publisher.cancel(id) if found is None else found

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
        """Publish `data` at each tick of a `cron` expression, or `every` so many seconds.

        Replicas that share a database publish each tick once. `missed` is for the ticks at which
        none of them ran.
        """
        from eventbus._recurrence import ScheduleSpec

        return self._timing.schedule(ScheduleSpec.of(address, data, name, cron, every, tz, missed))

    def emit(self, address: object, data: object = None) -> list[Any]:
        """Call the inline subscriptions now, on this thread, and return what they return.

        If some raise, the rest still run, and it raises an `ExceptionGroup`. It needs no start.
        """
        return self._emitter.emit(address, data)

    @overload
    def subscribe(
        self,
        address: type[Data],
        handler: Callable[[Event[Data]], object],
        **options: Unpack[SubscribeKeywords],
    ) -> Subscription: ...

    @overload
    def subscribe(
        self, address: type[Data], handler: DataHandler[Data], **options: Unpack[SubscribeKeywords]
    ) -> Subscription: ...

    @overload
    def subscribe(
        self,
        address: UntypedAddress,
        handler: Callable[[Any], object],
        **options: Unpack[SubscribeKeywords],
    ) -> Subscription: ...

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
    ) -> Subscription:
        """Have `handler` called with each event, on a worker. Returning acks; raising fails.

        It works before `start` and while the broker is away, and reaches all later publishes.
        """
        if unknown:
            raise unknown_keywords("subscribe", unknown, SUBSCRIBE_OPTIONS)
        # fmt: off
        return self._subscribe(address, handler, SubscribeOptions(
            group, persist, workers, processes, key, retry, timeout, batch, rate, prefetch, settle,
            limit, overflow, codec, retained, max_crashes, initializer, layers_of(middleware),
            inline, once, weak, on_dead, breaker, transaction, partitions,
        ))
        # fmt: on

    def on(
        self, address: SubscribeAddress, **options: Unpack[SubscribeKeywords]
    ) -> Callable[[Handler], Handler]:
        """Subscribe the decorated function, and return it unchanged. See `subscribe`."""
        if callable(address) and not isinstance(address, type):
            raise ConfigError("@bus.on needs an address: write @bus.on('orders.#').")
        raise_problems(unknown_options("@bus.on", options))

        def decorate(handler: Handler) -> Handler:
            self.subscribe(cast(Any, address), handler, **options)
            return handler

        return decorate

    def include(self, router: Includable) -> list[Subscription]:
        """Make a `Router`'s subscriptions and schedules: all of them, or none if one is refused."""
        if not isinstance(router, Includable):
            raise ConfigError(f"include takes a Router, such as billing.router, not {router!r}.")
        subscriptions = router._subscriptions()
        if any(map(self._is_subscribed, subscriptions)):
            log.warning("%r is included again, so its handlers get each event twice.", router)
        with contextlib.ExitStack() as undo:
            made = [
                undo.enter_context(self.subscribe(address, handler, **options))
                for address, handler, options in subscriptions
            ]
            for spec in router._schedules():
                undo.callback(self._timing.schedule(spec).cancel)
            undo.pop_all()
        return made

    @overload
    def stream(self, address: type[Data], **options: Unpack[SubscribeKeywords]) -> Stream[Data]: ...

    @overload
    def stream(
        self, address: SubscribeAddress, **options: Unpack[SubscribeKeywords]
    ) -> Stream[Any]: ...

    def stream(self, address: SubscribeAddress, **options: Any) -> Stream[Any]:
        """A context manager and iterator of events, which come on the reader's own thread.

        An event is acked when the next is asked for, or the block ends cleanly.
        """
        return Stream(self._core, address, options)

    def observable(self, address: SubscribeAddress, **options: Any) -> _lazy.Observable[Event[Any]]:
        """A ReactiveX `Observable`. Each observer subscribes, and disposing unsubscribes."""
        from eventbus._observable import observable

        return observable(self._core, address, options)

    @overload
    def request(
        self,
        address: object,
        data: object = None,
        timeout: float = 30,
        headers: Mapping[str, Any] | None = None,
        *,
        reply_type: type[Reply],
    ) -> Reply: ...

    @overload
    def request(
        self,
        address: object,
        data: object = None,
        timeout: float = 30,
        headers: Mapping[str, Any] | None = None,
        reply_type: object = None,
    ) -> Any: ...

    def request(
        self,
        address: object,
        data: object = None,
        timeout: float = 30,
        headers: Mapping[str, Any] | None = None,
        reply_type: object = None,
    ) -> Any:
        """Send a request, and return the value that the first handler to answer returned.

        Raises `Unroutable`, `RemoteError` after the handler's last attempt, or `TimeoutError`.
        """
        return self._requester.request(address, data, timeout, headers, reply_type)

    def configure(
        self,
        *,
        connectors: Iterable[Connector] | None = None,
        forwarders: Iterable[Forwarder] | None = None,
    ) -> None:
        """Validate the new set, then change only what differs. What is left out stays as it is."""
        self._bridges.configure(connectors, forwarders)
        if self._transactions is not None:
            self._transactions.open_outbox()

    def migrate(self) -> None:
        """Make or upgrade the tables in the bus's database. Any number of replicas may at once.

        Raises `ConfigError` if they are of a newer release, and `NotReady` if the database is away.
        """
        if self._transactions is None:
            raise ConfigError(NO_DATABASE)
        self._transactions.migrate()

    def declare(self, *addresses: Queue | Group) -> None:
        """Have queues and groups collect events with no consumer attached."""
        self._subscriber.declare(addresses)()

    def delete(self, address: Queue | Group) -> None:
        """Remove a queue or a group, with its events, retries and dead letters."""
        self._dead_letters.delete(address)

    def asyncapi(self) -> dict[str, Any]:
        """An AsyncAPI 3 document of the events that this bus handles. It needs no start."""
        from eventbus._asyncapi import document_of

        return document_of(self._core)

    def topology(self, *, delays: bool = True) -> dict[str, Any]:
        """The RabbitMQ definitions and least permissions that `topology="assume"` needs.

        Without `delays`, it leaves out what delayed events, `Defer` and schedules need.
        """
        return definitions_of(self._core, delays=delays)

    def inspect(self, group: str | Queue | Group) -> QueueInfo:
        """Ask the broker what a group or a queue holds. Raises `LookupError` if it is unknown."""
        return self._queues.inspect(group)

    def queues(self) -> list[QueueInfo]:
        """Inspect every group and queue that this bus, its store or its database has, by name."""
        return self._queues.survey()

    def unbind(self, group: str | Group, pattern: str | type) -> None:
        """Stop a group collecting a pattern. The events that it has collected stay."""
        self._queues.unbind(group, pattern)

    def dead_letters(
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
        return list(
            self._dead_letters.list(group, limit, letter_filter(None, reason, error, since))
        )

    def replay(
        self,
        group: str | Queue | Group,
        ids: Iterable[str] | None = None,
        *,
        reason: Reason | None = None,
        error: str | None = None,
        since: datetime | None = None,
    ) -> int:
        """Redeliver the chosen dead letters to that group alone. Returns how many."""
        return self._dead_letters.move(group, letter_filter(ids, reason, error, since), "replay")

    def discard(
        self,
        group: str | Queue | Group,
        ids: Iterable[str] | None = None,
        *,
        reason: Reason | None = None,
        error: str | None = None,
        since: datetime | None = None,
    ) -> int:
        """Remove the dead letters that are chosen. Returns how many."""
        return self._dead_letters.move(group, letter_filter(ids, reason, error, since), "discard")

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and issubclass(kind, KeyboardInterrupt):
            with contextlib.suppress(Unsent):  # It is logged, and must not hide the Ctrl-C.
                self.stop(_HASTY_STOP)
        else:
            self.stop()

    @cached_property
    def _emitter(self) -> Emitter:
        from eventbus._emit import Emitter

        # Threads that race here must all get the same one.
        made: Emitter = vars(self).setdefault("_emitter", Emitter(self._core))
        return made

    @property
    def _queues(self) -> QueueAdmin:
        from eventbus._queues import QueueAdmin

        return QueueAdmin(self._core, self._dead_letters)

    @cached_property
    def _timing(self) -> Timing:
        with self._runtime.lock:  # Threads that race here must all get the same one.
            if "_timing" not in vars(self):
                vars(self)["_timing"] = self._make_timing()
            return self._timing

    def _make_timing(self) -> Timing:
        from eventbus._timing.assembly import Timing

        return Timing(self._core, self._dead_letters, self._transactions, self._timers_file)

    def _depth(self) -> Depth:
        from eventbus.telemetry._depth import Depth

        timed = "_timing" in vars(self) or self._transactions is not None
        return Depth(self._queues.survey(counts_only=True), self._timing.count() if timed else None)

    def _resume_timers(self) -> None:
        """At a start, take up the delayed events that an earlier process has left in the store."""
        if self._timers_file is not None and os.path.exists(self._timers_file):
            self._timing.in_store()

    def _subscribe(
        self, address: object, handler: Callable[[Any], object], options: SubscribeOptions
    ) -> Subscription:
        if options.inline:
            can_await = self._owner is not self
            return self._emitter.subscribe(address, handler, options, can_await=can_await)
        return self._subscriber.subscribe(address, handler, options, self._responder)

    def _is_subscribed(self, arguments: tuple[object, object, Mapping[str, Any]]) -> bool:
        """Whether this handler is subscribed to the address already, and would get events twice."""
        address, handler, options = arguments
        calls = [*self._subscriber.subscribed.values()]
        calls += self._emitter.subscribed.values() if options.get("inline") else ()
        shared = options.get("group") or isinstance(address, Queue | Group)
        return not shared and any(
            one.handler is handler and one.address == address for one in calls
        )

    def _copier(self) -> Callable[[], Bus]:
        brokers = self._runtime.brokers
        remote = [brokers.settings[one.name] for one in brokers.main if not one.in_process]
        database = None if self._transactions is None else self._transactions.broker
        return partial(
            _ParentsBus,
            [one if one is database else one._without_access() for one in remote] or None,
            name=self.name,
            codec=self._settings["codec"],
            connectors=self._bridges.without_access(),
            database=database,
        )

    def __repr__(self) -> str:
        where = self._runtime.brokers.labels()
        return f"<Bus {self.name or ''} on {', '.join(where) or 'this process'}>".replace("  ", " ")


class _ParentsBus(Bus):
    """The bus that `current_bus` gives in a worker process. The parent publishes for it."""

    def _refuse(self, *_: object, **__: object) -> Never:
        raise ConfigError(
            "In a worker process, current_bus() can only publish and cancel: the bus and its "
            "subscriptions are in the parent. Use threads for this handler, or publish."
        )

    start = stop = run = emit = stream = declare = configure = schedule = _subscribe = _refuse


def current_bus() -> Bus:
    """The `Bus` that runs this handler; for an `AsyncBus`, its `blocking`.

    Raises `BusError` outside a handler.
    """
    context, emitted = current.get(), emitting.get()
    if emitted is not None and emitted[1] is context:
        return cast(Bus, emitted[0])
    if (parent := parent_process()) is not None:
        return cast(Bus, parent.copy_bus())
    if context and context.control and isinstance(context.control.invoker, HandlerInvoker):
        return cast(Bus, context.control.invoker.bus)
    raise BusError(
        "current_bus() works in a handler that a bus is calling. To a thread that the handler "
        "starts, pass the bus on; in a test, include the handler's router in a TestBus."
    )


def _lifespan_problems(lifespan: object) -> list[str]:
    # What `contextmanager` gives can be called too, as a decorator.
    made = hasattr(type(lifespan), "__enter__") or hasattr(type(lifespan), "__aenter__")
    if lifespan is None or (callable(lifespan) and not made):
        return []
    return [
        "lifespan must be a function of the bus that gives a context manager, such as one "
        f"decorated with contextlib.contextmanager, and is {lifespan!r}. Do not call it yourself."
    ]


def _database_of(database: object) -> Broker | None:
    if database is None:
        return None
    found = Broker(database) if isinstance(database, str) else database
    if not isinstance(found, Broker) or not SCHEMES[found._scheme].has_transactions:
        shown = found._label if isinstance(found, Broker) else f"a {type(found).__name__}"
        raise ConfigError(f"database must be a postgresql:// or sqlite:// URL, not {shown}.")
    return found


def _store_of(store: object) -> Store | None:
    if store is None or isinstance(store, Store):
        return store
    if not isinstance(store, str | os.PathLike):
        raise ConfigError(f"store must be a path or a Store, not {type(store).__name__}.")
    return Store(store)
