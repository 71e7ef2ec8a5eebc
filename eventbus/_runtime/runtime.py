"""The runtime of one bus: its state, its Plan, and while it is started its supervisor."""

from __future__ import annotations

import atexit
import contextlib
import enum
import logging
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from actors import promise as promises
from actors.health import ComponentState, HealthRegistry, Readiness
from actors.log import defer_libraries
from actors.messages import Apply, Rebind, RemoveBroker, RemoveSubscriptions
from actors.model import Outgoing
from actors.plan import (
    BrokerSpec,
    ConsumerSpec,
    Plan,
    ServiceSpec,
    SubscriptionSpec,
    changed_consumers,
)
from actors.ports import UNBOUNDED, BrokerClient
from actors.promise import Failure, Promise
from actors.store import Storage, StoreActor, StoreClient
from actors.subscription.control import SubscriptionControl
from actors.supervision import Actor
from actors.supervision._fork import after_fork, check_fork
from actors.supervision._threads import uses_greenlets
from actors.supervisor import BusSupervisor, Resources, consumer_component, outbound_components
from eventbus._codecs import Format
from eventbus._context import ThisProcess, current, in_lifespan
from eventbus._errors import Closed, NotReady
from eventbus._event import NOT_STARTED, Receipt
from eventbus._runtime import host
from eventbus._runtime.brokers import BrokerRegistry
from eventbus._validation import counted

log = logging.getLogger("eventbus")

_FORCED_STOP = 3.0
_ENTERING = (
    "The bus starts only once its lifespan is entered, so that can subscribe and publish, but "
    "cannot wait for the bus. Wait after start() has returned."
)
_RUNTIMES: weakref.WeakSet[Runtime] = weakref.WeakSet()
"""Every runtime in this process, so that a forked child can tell each one of the fork."""


class BusState(enum.StrEnum):
    """Where a bus is in its life. A stopped bus can start again; a forked one belongs elsewhere."""

    NEW = enum.auto()
    RUNNING = enum.auto()
    STOPPING = enum.auto()
    STOPPED = enum.auto()
    FORKED = enum.auto()


class Lifespan(Protocol):
    """The application's context manager around each run of its bus."""

    def enter(self) -> None:
        """Enter the context manager, unless it is entered. Raises whatever that raises."""

    def abort(self) -> None:
        """From another thread: cancel an `enter` that is in progress, if it can be cancelled."""

    def leave(self, timeout: float) -> None:
        """Exit the context manager, if it is entered. An error is logged, not raised."""


class Runtime:
    """Holds what a bus should be running, and sends each change of that to its supervisor.

    `lock` orders all changes to the Plan and the state. Nobody waits while holding it. A change
    returns a promise, which is resolved once the actors that it replaces have ended.
    """

    def __init__(
        self,
        name: str | None,
        codec: Format,
        brokers: BrokerRegistry,
        storage: Callable[[], Storage] | None,
        *,
        confirm_all: bool,
    ) -> None:
        check_fork()
        self.name = name
        self.codec = codec
        self.brokers = brokers
        self.confirm_all = confirm_all
        self.lock = threading.RLock()
        self._state = BusState.NEW
        self.running = False
        """Whether the bus is started and has not failed, so that anybody may publish."""
        self.plan = Plan()
        self.resources = Resources()
        self.health: HealthRegistry | None = None
        """The health registry of this run; None between runs."""
        self.store: StoreClient | None = None
        self.early: list[list[tuple[BrokerClient, Outgoing]]] = []
        """The events published before the first start, each as a copy for each broker."""
        self.stopped = Promise()
        self.unsent: Sequence[Outgoing] = ()
        """The events that the last stop left unsent, until a caller has been given them."""
        self.exit_hooks = contextlib.ExitStack()
        """The bus's hooks for the end of the program. Closing the stack unregisters them."""
        self.on_change: list[Callable[[ComponentState | None], None]] = []
        """Called with each component that changes, or with None when the whole bus does."""
        self.on_fork: list[Callable[[], None]] = []
        self.lifespan: Lifespan | None = None
        self.starting = threading.RLock()
        """The lock held through `start`. Unlike `lock`, it is held as the lifespan is entered."""
        self.on_starting: list[Callable[[], object]] = []
        """Called under the lock, before the tree is made from the Plan."""
        self.on_stopping: list[Callable[[], None]] = []
        """Called when `stop` begins, before it waits for anything."""
        self.on_stopped: list[Callable[[], None]] = []
        """Called when the bus has stopped or failed."""
        self._storage = storage
        self._on_greenlets = False
        self._why_failed: str | None = None
        self._supervisor: BusSupervisor | None = None
        self._supervised = False
        """Whether the supervisor still takes changes."""
        self._left_over: dict[str, Sequence[Outgoing]] = {}
        for broker in (*brokers.main, brokers.local, brokers.system):
            self.set_broker(broker)
        _RUNTIMES.add(self)

    @property
    def state(self) -> BusState:
        """Where the bus is in its life. Every call but a plain `publish` sees a fork here."""
        check_fork()
        return self._state

    @state.setter
    def state(self, state: BusState) -> None:
        self._state = state

    @property
    def fatal(self) -> str | None:
        """Why the bus has failed for good, if it has."""
        if (health := self.health) is not None and uses_greenlets() and not self._on_greenlets:
            health.fatal = host.PATCHED_LATE
        return None if health is None else health.fatal

    @property
    def pending(self) -> int:
        """How many accepted events no broker has confirmed."""
        if self.health is None or self.state is BusState.FORKED:
            return len(self.early)
        main = self.brokers.main
        own = (max if self.confirm_all else min)(broker.producer.pending for broker in main)
        return own + sum(other.producer.pending for other in self.clients() if other not in main)

    def client(self, name: str) -> BrokerClient | None:
        """The client of a broker or a connector that is in the Plan."""
        return self.resources.brokers.get(name) if name in self.plan.brokers else None

    def clients(self) -> list[BrokerClient]:
        """The clients of all brokers and connectors in the Plan."""
        return [client for name in self.plan.brokers if (client := self.client(name))]

    def check_open(self) -> None:
        """Raise `Closed` unless the bus is running, or has yet to start."""
        if self.state is BusState.FORKED:
            raise Closed(
                "This bus was started before the process forked, and belongs to the parent. "
                "Start the bus after the fork, or make a new one here."
            )
        if fatal := self.fatal:
            raise Closed(fatal)
        if self.state in (BusState.STOPPING, BusState.STOPPED):
            raise Closed(f"The bus is {self.state}. Call start() to use it again.")

    def started(self) -> HealthRegistry:
        """The health registry of this run, for a call that needs a started bus."""
        health = self.health
        if self.state is not BusState.STOPPING or health is None or health.fatal:
            self.check_open()
        if health is None:
            raise NotReady(_ENTERING if in_lifespan.get() is self else NOT_STARTED)
        return health

    def in_own_handler(self) -> bool:
        """Whether the caller is a handler of this bus, and so must not wait for its handlers."""
        context = current.get()
        control = context.control if context is not None and context.calling else None
        return control is not None and control.belongs_to(self.health)

    def keep_until_start(self, copies: list[tuple[BrokerClient, Outgoing]]) -> None:
        """Add an event to `early`. Hold the lock."""
        if not self.early and not ThisProcess.is_worker:
            self.exit_hooks.callback(atexit.unregister, atexit.register(self._never_started))
        _mark_unstarted(copies, True)
        self.early.append(copies)

    def add_service(self, spec: ServiceSpec, make: Callable[[], Actor]) -> None:
        """Add an actor that the whole bus shares. A running bus stays ready while that starts."""
        with self.lock:
            self.resources.services[spec.key] = make
            self.plan = self.plan.with_spec(spec)
            if self.health is not None and self._supervised:
                component = ComponentState(spec.key, spec.role)
                component.state = Readiness.READY
                self.health.add(component)
                self._send(Apply(spec, Promise()))

    def set_broker(self, broker: BrokerClient) -> Promise:
        """Add a broker, or give one a new transport. Its producer stays, with what is pending."""
        spec = BrokerSpec(broker.name, broker.transport.features)
        with self.lock:
            new = spec.name not in self.plan.brokers
            self.resources.brokers[spec.name] = broker
            self.plan = self.plan.with_spec(spec)
            if new and self.health is not None and self._supervised:
                self._open_broker(self.health, spec)
            return self._send(Apply(spec, Promise()))

    def remove_broker(self, name: str, timeout: float) -> None:
        """Remove a broker that no subscription uses, and wait. The caller closes its producer."""
        with self.lock:
            self.plan = self.plan.without_broker(name)
            removed = self._send(RemoveBroker(name, Promise()))
        if promises.wait(removed, timeout):
            self.resources.brokers.pop(name, None)

    def set_subscription(
        self, spec: SubscriptionSpec, control: SubscriptionControl | None = None
    ) -> Promise:
        """Add a subscription with its control, or a declaration; or change one's consumers."""
        with self.lock:
            old = self.plan.subscriptions.get(spec.key)
            if control is not None:
                self.resources.controls[spec.key] = control
            self.plan = self.plan.with_spec(spec)
            # Handlers that finish while the bus stops may still make requests.
            wanted = self.state is BusState.RUNNING or spec.kind == "replies"
            if self.health is None or not (wanted and self._supervised):
                return promises.resolved()
            self._expect(self.health, old, spec)
            return self._send(Apply(spec, Promise()))

    def rebind(self, key: str, patterns: tuple[str, ...]) -> Promise:
        """Change the patterns of a subscription whose queue rebinds. See `Rebind`."""
        with self.lock:
            spec = self.plan.subscriptions[key]._replace(patterns=patterns)
            self.plan = self.plan.with_spec(spec)
            if self.health is None or not self._supervised:
                return promises.resolved()
            self._expect(self.health, spec, spec)
            return self._send(Rebind(key, patterns, Promise()))

    def remove_subscription(self, key: str) -> Promise:
        """End a subscription, once its running calls have finished."""
        controls, gone = self.resources.controls, Promise()
        with self.lock:
            spec = self.plan.subscriptions.get(key)
            self.plan = self.plan.without_subscription(key)
            if self.health is None:
                controls.pop(key, None)
            if spec is None or not self._supervised:
                return promises.resolved()
            for consumer in spec.consumers:
                self._forget(consumer)
            drained = controls[key].close() if key in controls else promises.resolved()
        promises.when_resolved(gone, lambda: controls.pop(key, None))
        promises.when_resolved(drained, lambda: self._send(RemoveSubscriptions((key,), gone)))
        return gone

    def announce(self, component: ComponentState | None) -> None:
        """Call the `on_change` callbacks."""
        for callback in self.on_change:
            callback(component)

    def announce_stopped(self) -> None:
        """Call the `on_stopped` callbacks."""
        for callback in self.on_stopped.copy():
            callback()

    def open(self) -> None:
        """Begin a run: open the store and the producers, and make the supervisor. Hold the lock."""
        defer_libraries()
        health, plan = HealthRegistry(self.announce), self.plan
        self.store = store = None if self._storage is None else StoreClient(self._storage())
        self.resources.store = store
        if store is not None:
            plan = plan.with_spec(ServiceSpec("Store"))
            self.resources.services["store"] = partial(StoreActor, store, health)
        for service in plan.services:
            health.add(ComponentState(service.key, service.role))
        for subscription in plan.subscriptions.values():
            self._expect(health, None, subscription)
        for broker in plan.brokers.values():
            self._open_broker(health, broker)
        self.exit_hooks.close()
        self._on_greenlets = uses_greenlets()
        for copies in self.early:
            _mark_unstarted(copies, False)
            for client, outgoing in copies:
                client.producer.put(outgoing, UNBOUNDED)
        self.stopped, self.unsent = Promise(), ()
        self.early, self._left_over, self.health = [], {}, health
        self._supervisor = BusSupervisor(plan, self.resources, health, partial(self._ended, health))
        self.state, self.running, self._supervised = BusState.RUNNING, True, True

    def start_actors(self) -> None:
        """Start the tree. What was published since `open` has waited in the producers."""
        assert self._supervisor is not None
        self._supervisor.spawn()
        if self._why_failed is not None:
            self._supervisor.stop()

    def stop_actors(self, grace: float) -> dict[str, Sequence[Outgoing]]:
        """End every actor. Returns, for each broker, what is neither confirmed nor stored."""
        with self.lock:
            # All at once: the supervisor's own order would take them one by one.
            gone = self._send(RemoveSubscriptions(None, Promise()))
            self._supervised, supervisor = False, self._supervisor
        assert supervisor is not None
        deadline = promises.Deadline(grace)
        try:
            if not (promises.wait(gone, deadline) and supervisor.shutdown(deadline.left())):
                # Channels wait for a silent broker. This ends them without its answer.
                supervisor.stop()
                supervisor.join(_FORCED_STOP)
        finally:
            supervisor.stop()  # After Ctrl-C, too, no actor may be left running.
            self._close_producers("The bus was stopped before the event was safe.")
        return self._left_over

    def fail(self, why: str) -> None:
        """End a running bus for good, as when its supervisor gives up. From any thread."""
        with self.lock:
            if (supervisor := self._supervisor) is not None and self.running:
                self._why_failed = why
                supervisor.stop()
            elif self.state is BusState.NEW:  # It is starting, and `start_actors` will see this.
                self._why_failed = why

    def prepare_start(self) -> None:
        """Return to the state `NEW`, so that a lifespan can subscribe and publish."""
        with self.lock:
            self.state, self._why_failed = BusState.NEW, None

    def mark_stopped(self) -> None:
        """End a run: drop its reply queues, and the controls of subscriptions that were removed."""
        with self.lock:
            self.state, self.health, self._supervisor = BusState.STOPPED, None, None
            self._why_failed = None
            self.resources.services.pop("store", None)
            for spec in self.plan.subscriptions.values():
                if spec.kind == "replies":
                    self.plan = self.plan.without_subscription(spec.key)
            for key in self.resources.controls.keys() - self.plan.subscriptions.keys():
                self.resources.controls.pop(key, None)

    def _send(self, change: Apply | Rebind | RemoveBroker | RemoveSubscriptions) -> Promise:
        defer_libraries()  # A change may have imported a transport or telemetry.
        if self._supervised and (supervisor := self._supervisor) is not None:
            supervisor.ref.tell(change)
        else:
            promises.resolve(change.done)
        return change.done

    def _open_broker(self, health: HealthRegistry, spec: BrokerSpec) -> None:
        for component in outbound_components(spec):
            health.add(component)
        self.resources.brokers[spec.name].producer.open(self.store)

    def _expect(
        self, health: HealthRegistry, old: SubscriptionSpec | None, new: SubscriptionSpec
    ) -> None:
        """Register new consumers as not ready, and have later publishes wait for them.

        Both must hold before `subscribe` returns.
        """
        if old is None and (control := self.resources.controls.get(new.key)) is not None:
            control.begin(health)
            component = ComponentState(
                new.key, "Subscription", optional=new.kind == "replies", subscription=new.key
            )
            component.counters = control.counters
            health.add(component)
        ended, started = changed_consumers(old, new)
        for consumer in ended:
            self._forget(consumer)
        for consumer in started:
            health.add(consumer_component(new, consumer))
            self.resources.brokers[consumer.broker].producer.expect(consumer.key, consumer.queue)
        for consumer in new.consumers:
            if consumer.queue.rebinds:
                self.resources.brokers[consumer.broker].producer.rebind(consumer.key, new.patterns)

    def _forget(self, consumer: ConsumerSpec) -> None:
        if (broker := self.client(consumer.broker)) is not None:
            broker.producer.forget(consumer.key)

    def _ended(self, health: HealthRegistry, why: str) -> None:
        """Handle the end of a run's supervisor. Unless it was told to stop, the bus has failed."""
        # Without the lock: a stop from a signal handler may hold it while it waits for this.
        if health is not self.health or not self._supervised:
            return
        self._supervised = self.running = False
        why, self._why_failed = self._why_failed or why, None
        text = f"The bus has failed: {why}. Restart the process."
        health.fail(text)
        log.critical("%s", text)
        self._close_producers(text)
        for control in self.resources.controls.copy().values():
            promises.resolve(control.close())
        self.announce_stopped()  # Last, since it calls the application's observers.

    def _close_producers(self, why: str) -> None:
        with self.lock:
            brokers = [one for one in self.clients() if one.name not in self._left_over]
            self._left_over.update((broker.name, ()) for broker in brokers)
            store, self.store = self.store, None
        for broker in brokers:
            self._left_over[broker.name] = broker.producer.close(Failure("closed", why))
        if store is not None:
            store.storage.close()

    def _never_started(self) -> None:
        log.warning(
            "The program ends with %s unsent, as the bus was never started. "
            "Call start(), or use `with bus:`.",
            counted(len(self.early), "event"),
        )

    def _forked(self) -> None:
        self.lock, self.starting = threading.RLock(), threading.RLock()
        if self._state in (BusState.RUNNING, BusState.STOPPING):
            self.state, self.running, self._supervised = BusState.FORKED, False, False
        for callback in self.on_fork:
            callback()


def _mark_unstarted(copies: list[tuple[BrokerClient, Outgoing]], unstarted: bool) -> None:
    promise = copies[0][1].promise
    if isinstance(receipt := promise._combined or promise, Receipt):
        receipt._unstarted = unstarted


def _after_fork() -> None:
    for runtime in list(_RUNTIMES):
        runtime._forked()


after_fork.append(_after_fork)
