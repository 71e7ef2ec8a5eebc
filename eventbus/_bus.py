"""The bus: one small interface, on any transport."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, TypeVar, overload

from actors.model import TOPIC, Overflow
from actors.promise import Deadline
from eventbus import _validation as checks
from eventbus._addresses import Exchange, Group, Queue
from eventbus._broker import Broker
from eventbus._codecs import Codec, resolve
from eventbus._context import BusBase, in_handler
from eventbus._dead_letters import OUTBOX, DeadLetters, dead_letter
from eventbus._errors import ConfigError, Unsent, raise_problems
from eventbus._event import DeadLetter, Event, Receipt
from eventbus._executors.decode import Decoding, EventDecoder
from eventbus._options import (
    NO_OPTIONS,
    Batch,
    PublishOptions,
    Retry,
    SubscribeOptions,
    unknown_options,
)
from eventbus._requests import Requester, Responder
from eventbus._runtime import Core, lifecycle, waiting
from eventbus._runtime.brokers import BrokerRegistry, brokers_of
from eventbus._runtime.publish import Publisher
from eventbus._runtime.queues import QueueRegistry, ResolvedQueue
from eventbus._runtime.runtime import Runtime
from eventbus._runtime.subscribe import Subscriber, Subscription
from eventbus._status import Announcer, Status, status_of
from eventbus._streams import Stream
from eventbus._validation import counted
from eventbus.bridges import Connector, Forwarder
from eventbus.bridges._configure import Bridges
from eventbus.storage import Store
from eventbus.storage._sqlite import SqliteStorage
from eventbus.telemetry import Telemetry
from eventbus.telemetry._switch import install

if TYPE_CHECKING:
    from reactivex import Observable

SubscribeAddress: TypeAlias = "str | Sequence[str] | Queue | Group | Exchange"
Handler = TypeVar("Handler", bound="Callable[..., object]")

Reply = TypeVar("Reply")

_HASTY_STOP = 1.0


class Bus(BusBase):
    """Publishes and subscribes in this process, or through brokers. Safe from any thread.

    Making a bus starts no thread and opens nothing; `start`, `run` or `with bus:` does.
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
        layers: tuple[Any, ...] = (
            tuple(middleware) if hasattr(middleware, "__iter__") else (middleware,)
        )
        problems = checks.caught(lambda: brokers_of(broker))
        problems += [] if name is None else checks.name("name", name)
        problems += checks.caught(lambda: _store_of(store)) + checks.caught(lambda: resolve(codec))
        problems += checks.whole("max_pending", max_pending)
        problems += checks.choice("confirm", confirm, ("all", "any"))
        if not all(map(callable, layers)):
            problems.append("middleware must be a list of functions of (event, call_next).")
        if telemetry is not None and not isinstance(telemetry, Telemetry):
            problems.append(f"telemetry must be a Telemetry(...), not {type(telemetry).__name__}.")
        if codec == "reference" and (broker is not None or store is not None):
            problems.append(
                "The reference codec hands over the object itself, so it works with no broker and "
                "no store. Use codec='json'."
            )
        raise_problems(problems)
        self.name = name
        form, file = resolve(codec), _store_of(store)
        brokers: BrokerRegistry = BrokerRegistry(
            brokers_of(broker),
            name,
            max_pending,
            lambda *refused: dead_letter(brokers.local, *refused),
            stored=file is not None,
        )
        storage = None if file is None else lambda: SqliteStorage(file)
        self._runtime = runtime = Runtime(
            name, form, brokers, storage, confirm_all=confirm == "all"
        )
        registry = QueueRegistry()
        self._publisher: Publisher = Publisher(runtime, registry, max_pending)
        self._subscriber = Subscriber(runtime, registry, self._publisher, layers)
        self._core = core = Core(runtime, self._publisher, self._subscriber)
        self._dead_letters = DeadLetters(core)
        self._responder = Responder(core)
        self._requester = Requester(core)
        Announcer(runtime, self._publisher.new_id)
        if file is not None and broker is not None:
            self._publisher.register_queue(ResolvedQueue((brokers.local,), OUTBOX))
        install(telemetry, core)
        self._bridges = Bridges(core)
        self._bridges.configure(connectors, forwarders)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """The bus that a TOML file describes, not yet started. Raises `ConfigError`."""
        from eventbus.bridges._file import build, load

        return build(cls, load(path))

    def start(self) -> None:
        """Return at once, broker or no broker. Raises `StoreError` for an unusable store."""
        lifecycle.start(self._runtime)

    def wait_ready(self, timeout: float | None = None) -> None:
        """Wait until every connection and subscription is live. Raises `NotReady`, naming the
        cause.
        """
        waiting.wait_ready(self._runtime, Deadline(checks.seconds(timeout)))

    def flush(self, timeout: float | None = None) -> None:
        """Wait until the brokers have confirmed all that was published so far, or
        `TimeoutError`.
        """
        waiting.flush(self._runtime, Deadline(checks.seconds(timeout)))

    def wait_idle(self, timeout: float | None = None) -> None:
        """Wait until nothing in this process is pending, running or waiting to retry."""
        waiting.wait_idle(self._runtime, Deadline(checks.seconds(timeout)))

    def stop(self, timeout: float | None = 25) -> None:
        """Stop intake, let running handlers finish, give back the rest, flush and close.

        In this process, it first delivers what was published. Raises `Unsent` if persistent events
        are left neither confirmed nor stored. In a handler, it does not wait.
        """
        unsent = lifecycle.stop(self._runtime, checks.seconds(timeout), wait=not in_handler())
        if unsent:
            decoder = EventDecoder(Decoding(known=(self._runtime.codec,), lenient=True))
            raise Unsent(
                f"The bus stopped with {counted(len(unsent), 'event')} that no broker has "
                "confirmed. See this error's .events, or use Bus(store=...) to keep such events.",
                (decoder.detached(one.message, has_topic=one.target is TOPIC) for one in unsent),
            )

    def run(self, stop_timeout: float = 25) -> None:
        """Start, block until SIGTERM or SIGINT, and stop. Raises `Closed` if the bus fails."""
        checks.seconds(stop_timeout)
        lifecycle.run(self._runtime, lambda: self.stop(stop_timeout))

    def status(self) -> Status:
        """How the bus is now. Never blocks."""
        return status_of(self._runtime)

    def publish(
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
    ) -> Receipt:
        """Encode `data` now, and send it in the background. The receipt says when it is safe.

        When there is no room it waits, and raises `Full` after `timeout`.
        """
        plain = persist and not (mandatory or retain) and headers is None and ttl is timeout is None
        if plain and id is correlation_id is content_type is codec is None:
            return self._publisher.publish(address, data, NO_OPTIONS)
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
        return self._publisher.publish(address, data, options)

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
    ) -> Subscription:
        """Have `handler` called with each event, on a worker. Returning acks; raising fails.

        It works before `start` and while the broker is away, and reaches all later publishes.
        """
        # fmt: off
        options = SubscribeOptions(
            group, persist, workers, processes, key, retry, timeout, batch, rate, prefetch, settle,
            limit, overflow, codec, retained,
        )
        # fmt: on
        return self._subscriber.subscribe(address, handler, options, self._responder)

    def on(self, address: SubscribeAddress, **options: Any) -> Callable[[Handler], Handler]:
        """`subscribe` as a decorator, which returns the function."""
        if callable(address):
            raise ConfigError("@bus.on needs an address: write @bus.on('orders.#').")
        raise_problems(unknown_options("@bus.on", options))

        def decorate(handler: Handler) -> Handler:
            self.subscribe(address, handler, **options)
            return handler

        return decorate

    def stream(self, address: SubscribeAddress, **options: Any) -> Stream:
        """A context manager and iterator of events, which come on the reader's own thread.

        An event is acked when the next is asked for, or the block ends cleanly.
        """
        return Stream(self._core, address, options)

    def observable(self, address: SubscribeAddress, **options: Any) -> Observable[Event[Any]]:
        """A ReactiveX `Observable`. Each observer subscribes, and disposing unsubscribes."""
        from eventbus._streams import observable

        return observable(self._core, address, options)

    @overload
    def request(
        self,
        address: str | Queue | Exchange,
        data: object = None,
        timeout: float = 30,
        headers: Mapping[str, Any] | None = None,
        *,
        reply_type: type[Reply],
    ) -> Reply: ...

    @overload
    def request(
        self,
        address: str | Queue | Exchange,
        data: object = None,
        timeout: float = 30,
        headers: Mapping[str, Any] | None = None,
        reply_type: object = None,
    ) -> Any: ...

    def request(
        self,
        address: str | Queue | Exchange,
        data: object = None,
        timeout: float = 30,
        headers: Mapping[str, Any] | None = None,
        reply_type: object = None,
    ) -> Any:
        """What the first handler to answer returned.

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

    def declare(self, *addresses: Queue | Group) -> None:
        """Have queues and groups collect events with no consumer attached."""
        self._subscriber.declare(addresses)()

    def delete(self, address: Queue | Group) -> None:
        """Remove a queue or a group, with its events, retries and dead letters."""
        self._dead_letters.delete(address)

    def topology(self) -> dict[str, Any]:
        """The RabbitMQ definitions and least permissions that `topology="assume"` needs."""
        return _topology(self._core)

    def dead_letters(self, group: str | Queue | Group, limit: int = 100) -> list[DeadLetter]:
        """The oldest dead letters of a group, a queue or a transient subscription. They stay."""
        return list(self._dead_letters.list(group, limit))

    def replay(self, group: str | Queue | Group, ids: Iterable[str] | None = None) -> int:
        """Hand dead letters back to that group alone. Returns how many."""
        return self._dead_letters.move(group, ids, "replay")

    def discard(self, group: str | Queue | Group, ids: Iterable[str] | None = None) -> int:
        """Remove dead letters. Returns how many."""
        return self._dead_letters.move(group, ids, "discard")

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and issubclass(kind, KeyboardInterrupt):
            with contextlib.suppress(Unsent):  # It is logged, and must not hide the Ctrl-C.
                self.stop(_HASTY_STOP)
        else:
            self.stop()

    def __repr__(self) -> str:
        where = self._runtime.brokers.labels()
        return f"<Bus {self.name or ''} on {', '.join(where) or 'this process'}>".replace("  ", " ")


def _store_of(store: object) -> Store | None:
    if store is None or isinstance(store, Store):
        return store
    if not isinstance(store, str | os.PathLike):
        raise ConfigError(f"store must be a path or a Store, not {type(store).__name__}.")
    return Store(store)


def _topology(core: Core) -> dict[str, Any]:
    """The definitions of all that a bus uses, from the first of its brokers that can give them."""
    runtime = core.runtime
    broker = next((b for b in runtime.brokers.main if hasattr(b.transport, "definitions")), None)
    if broker is None:
        raise ConfigError("topology() describes a RabbitMQ, and this bus has no amqp:// broker.")
    with runtime.lock:
        specs = [spec for spec in runtime.plan.subscriptions.values() if spec.kind != "replies"]
        queues = [
            one.queue for spec in specs for one in spec.consumers if one.broker == broker.name
        ]
        named = {queue.name for queue in queues}
        queues += [
            queue._replace(consume=False)
            for brokers, queue in core.subscriber.registry.known.values()
            if broker in brokers and queue.name not in named
        ]
    routes = [route for route in core.publisher.routes.copy().values() if broker in route.brokers]
    published = [(route.target, route.topic) for route in routes]
    requests = True  # Definitions are mostly drawn up before the first request.
    definitions: dict[str, Any] = broker.transport.definitions(queues, published, requests)  # type: ignore[attr-defined]
    return definitions
