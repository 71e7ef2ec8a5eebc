"""A bus's status: as a value, and as a drawn tree."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

from pyrsistent import pmap

from actors.health import BrokerKeys, ComponentState, HealthRegistry, Readiness, all_ready
from actors.model import EMPTY
from actors.plan import SubscriptionSpec
from eventbus._runtime import waiting
from eventbus._runtime.runtime import BusState, Runtime
from eventbus._validation import printable

Components: TypeAlias = Mapping[str, ComponentState]

_SUBSCRIPTION_COUNTERS = ("received", "in_flight", "acked", "failed", "retried", "dead", "restarts")
_PUBLISH_COUNTERS = ("published", "confirmed", "failed")


class Pause(enum.Enum):
    """Why a subscription that is ready starts no calls."""

    PAUSED = enum.auto()
    BREAKER = enum.auto()


class Node(NamedTuple):
    """One line of a drawn tree, with the lines under it."""

    label: str
    message: str | None = None
    children: tuple[Node, ...] = ()
    counters: Mapping[str, float] = EMPTY
    state: Readiness | Pause | None = None
    """None for a line that only groups others, or adds a note."""

    @property
    def text(self) -> str:
        """The line, without its counters."""
        return self.label if self.message is None else f"{self.label}: {self.message}"


def draw(root: Node) -> str:
    """Draw a tree as text, with counters at 0 left out.

    Control characters are escaped, so that a broker's words cannot steer a terminal.
    """
    return "\n".join(_lines(root, "", ""))


def _lines(node: Node, first: str, rest: str) -> Iterator[str]:
    counters = ", ".join(f"{name} {n:,}" for name, n in sorted(node.counters.items()) if n)
    yield first + printable(node.text + (f" ({counters})" if counters else ""))
    for at, child in enumerate(node.children, 1):
        last = at == len(node.children)
        yield from _lines(
            child, rest + ("└─ " if last else "├─ "), rest + ("   " if last else "│  ")
        )


@dataclass(frozen=True)
class PartitionStatus:
    """Who holds which partitions of a group, as one of its members has last heard."""

    count: int
    member: str
    """This member's name: its host, its process id and some random digits."""
    members: Mapping[str, tuple[int, ...]]
    """The partitions of each member, this one included."""

    @property
    def held(self) -> tuple[int, ...]:
        """This member's partitions."""
        return self.members.get(self.member, ())

    def as_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""
        members = {name: list(held) for name, held in sorted(self.members.items())}
        own = {"member": self.member, "held": list(self.held)}
        return {"count": self.count, **own, "members": members}


@dataclass(frozen=True)
class PartStatus:
    """The status of one connection, subscription, connector or forwarder."""

    ready: bool
    message: str
    counters: Mapping[str, int] = EMPTY
    partitions: PartitionStatus | None = None
    """Who holds which partitions, for a connected member of a partitioned group."""

    def as_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""
        counters = dict(sorted(self.counters.items()))
        plain = {"ready": self.ready, "message": self.message, "counters": counters}
        return plain | ({"partitions": self.partitions.as_dict()} if self.partitions else {})


@dataclass(frozen=True)
class ScheduleStatus:
    """The status of one schedule. Its ticks are in UTC."""

    ready: bool
    message: str
    last: datetime | None
    """The last tick that this bus has published, or has left to a replica."""
    next: datetime | None

    def as_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""
        last, upcoming = (tick and tick.isoformat() for tick in (self.last, self.next))
        return {"ready": self.ready, "message": self.message, "last": last, "next": upcoming}


@dataclass(frozen=True)
class Status:
    """A snapshot of a bus's health and counters. `str` of it draws the actor tree."""

    ready: bool
    live: bool
    """False only when restarting the process is the cure."""
    message: str
    """The word "ready", or why the bus is not."""
    pending: int
    """How many accepted events a broker has yet to confirm."""
    connections: Mapping[str, PartStatus]
    subscriptions: Mapping[str, PartStatus]
    connectors: Mapping[str, PartStatus]
    forwarders: Mapping[str, PartStatus]
    schedules: Mapping[str, ScheduleStatus] = EMPTY
    _tree: tuple[Node, ...] = field(default=(), repr=False, compare=False)

    def as_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""
        result: dict[str, Any] = {
            name: getattr(self, name) for name in ("ready", "live", "message", "pending")
        }
        for section in ("connections", "subscriptions", "connectors", "forwarders", "schedules"):
            components = sorted(getattr(self, section).items())
            result[section] = {name: component.as_dict() for name, component in components}
        return result

    def __str__(self) -> str:
        return draw(Node("Bus", self.message, self._tree))


class _ComponentStatus(NamedTuple):
    """A `PartStatus` with its `Readiness`, which the public class reduces to a bool."""

    state: Readiness
    message: str
    counters: Mapping[str, int]
    partitions: PartitionStatus | None = None
    pause: Pause | None = None

    @property
    def ready(self) -> bool:
        return self.state is Readiness.READY

    def node(self, label: str, children: tuple[Node, ...] = ()) -> Node:
        state = self.pause if self.ready and self.pause else self.state
        return Node(label, self.message, children, self.counters, state)


class Forwarding:
    """The attributes that `status_of` reads from a forwarder's `Invoker`."""

    name: str
    connector: str
    targets: tuple[str, ...]
    """The names of the brokers that the forwarder publishes to."""
    counters: dict[str, int]


def status_of(runtime: Runtime, schedules: Mapping[str, ScheduleStatus] = EMPTY) -> Status:
    """Read a bus's status. It takes no lock, so it works in a signal handler or a stuck bus."""
    components = waiting.components_of(runtime)
    health = None if runtime.state is BusState.FORKED else runtime.health
    specs = sorted(runtime.plan.subscriptions.values(), key=lambda one: (len(one.key), one.key))
    subscriptions = {
        spec.name: _subscription(runtime, spec, components)
        for spec in specs
        if spec.kind == "handler"
    }
    connectors, forwarders = bridge_states(runtime, components)
    connections = {
        waiting.shown(component.key): _connection(runtime, component, components)
        for component in components.values()
        if component.role == "Connection"
    }
    if health is not None and (troubles := _local_counters(runtime, health)):
        # With no subscription yet, the in-process broker has no Connection to show them on.
        name = waiting.shown(BrokerKeys.of(runtime.brokers.local.name).inbound)
        local = connections.get(name) or _component(runtime, None, "connected to this process", {})
        counters = {"reconnects": 0, **local.counters, **troubles}
        connections[name] = local._replace(counters=counters)
    ready, message = waiting.readiness(runtime, components)
    return Status(
        ready=ready,
        live=health is None or not (health.fatal or health.stuck),
        message=message,
        pending=runtime.pending,
        connections=_public(connections),
        subscriptions=_public(subscriptions),
        connectors=_public(connectors),
        forwarders=_public(forwarders),
        schedules=schedules,
        _tree=(
            *_tree(runtime, components, connections, subscriptions),
            *(one._replace(counters=EMPTY).node(f"Connector {n}") for n, one in connectors.items()),
            *(one.node(f"Forwarder {n}") for n, one in forwarders.items()),
            *(
                Node(f"Schedule {n}", f"{one.message} (last {one.last or 'none'}, next {one.next})")
                for n, one in sorted(schedules.items())
            ),
        ),
    )


def _local_counters(runtime: Runtime, health: HealthRegistry) -> dict[str, int]:
    """The failure counters of this process's queues and store, without those at 0."""
    producer, store = runtime.brokers.local.producer, runtime.store
    counters = {
        "failed": health.failed_publishes,
        "overflowed": producer.overflowed,
        "store_full": 0 if store is None else store.times_full,
    }
    return {name: count for name, count in counters.items() if count}


def _public(statuses: Mapping[str, _ComponentStatus]) -> Mapping[str, PartStatus]:
    return pmap(
        {
            k: PartStatus(v.ready, v.message, pmap(v.counters), v.partitions)
            for k, v in statuses.items()
        }
    )


def _component(
    runtime: Runtime, unready: ComponentState | None, message: str, counters: Mapping[str, int]
) -> _ComponentStatus:
    """A component's status: ready with `message`, unless `unready` or the bus is not running."""
    if why := waiting.not_running(runtime):
        return _ComponentStatus(Readiness.DOWN, why, counters)
    if unready is not None:
        return _ComponentStatus(unready.state, unready.message, counters)
    return _ComponentStatus(Readiness.READY, message, counters)


def _subscription(
    runtime: Runtime, spec: SubscriptionSpec, components: Components
) -> _ComponentStatus:
    counters, message = Counter(dict.fromkeys((*_SUBSCRIPTION_COUNTERS, "workers"), 0)), "running"
    partitions = pause = None
    if (control := runtime.resources.controls.get(spec.key)) is not None:
        counters.update(dict(control.counters), workers=control.workers)
        if (view := control.members) is not None:
            members = pmap({one.name: tuple(sorted(one.held)) for one in view.members})
            partitions = PartitionStatus(spec.consumers[0].queue.partitions or 0, view.me, members)
            message = f"running, with {len(partitions.held)} of {partitions.count} partitions"
            message = message if partitions.held else "stands by, with no partition of its own"
        if control.paused:
            pause, message = Pause.PAUSED, "paused"
        elif breaker := control.open_breaker:
            pause, message = Pause.BREAKER, str(breaker)
    unready = waiting.first_unready(waiting.subscription_keys(spec, components), components)
    return _component(runtime, unready, message, counters)._replace(
        partitions=partitions, pause=pause
    )


def _connection(
    runtime: Runtime, component: ComponentState, components: Components
) -> _ComponentStatus:
    counters, keys = Counter(dict(component.counters)), [component.key]
    counters["reconnects"] = max(counters.pop("connects", 0) - 1, 0)
    broker = runtime.client(component.broker or "")
    if broker is not None and component.outbound:
        own = BrokerKeys.of(broker.name)
        keys += [own.channel, own.publisher]
        counters.update(dict.fromkeys(_PUBLISH_COUNTERS, 0), pending=broker.producer.pending)
        if (publisher := components.get(own.publisher)) is not None:
            counters.update(dict(publisher.counters))
    return _component(runtime, waiting.first_unready(keys, components), component.message, counters)


def bridge_states(
    runtime: Runtime, components: Components
) -> tuple[dict[str, _ComponentStatus], dict[str, _ComponentStatus]]:
    """The states of the connectors and of the forwarders, each by name."""
    connectors = {
        name: _connector(runtime, name, components) for name in runtime.brokers.connectors
    }
    forwarders = {}
    for spec in runtime.plan.subscriptions.values() if connectors else ():
        control = runtime.resources.controls.get(spec.key)
        if (
            control
            and isinstance(forwarder := control.invoker, Forwarding)
            and forwarder.connector in connectors
        ):
            source = _subscription(runtime, spec, components)
            forwarders[forwarder.name] = _forwarder(
                runtime, forwarder, source, connectors[forwarder.connector], components
            )
    return connectors, dict(sorted(forwarders.items()))


def _connector(runtime: Runtime, name: str, components: Components) -> _ComponentStatus:
    """A connector is ready when all its connections are. Its counters are their sums."""
    counters = Counter(dict.fromkeys((*_PUBLISH_COUNTERS, "pending", "reconnects"), 0))
    own = [component for component in components.values() if component.broker == name]
    each = [_connection(runtime, one, components) for one in own if one.role == "Connection"]
    for status in each:
        counters.update(dict(status.counters))
    if all_ready(own):
        each = [status for status in each if status.state is not Readiness.STARTING]
    if not each:
        return _component(
            runtime, waiting.first_unready([BrokerKeys.of(name).outbound], {}), "", counters
        )
    worst = min(each, key=lambda one: (one.ready, one.state is Readiness.STARTING))
    return worst._replace(counters=counters)


def _forwarder(
    runtime: Runtime,
    forwarder: Forwarding,
    source: _ComponentStatus,
    connector: _ComponentStatus,
    components: Components,
) -> _ComponentStatus:
    """A forwarder is ready when its connector, its subscription and enough of its targets are."""
    counters = {
        name: source.counters[name] for name in ("in_flight", "retried")
    } | forwarder.counters
    if not (connector.ready or waiting.not_running(runtime)):
        message = f"connector {forwarder.connector}: {connector.message}"
        return _ComponentStatus(connector.state, message, counters)
    if not source.ready:
        return source._replace(counters=counters)
    targets = [components.get(BrokerKeys.of(name).outbound) for name in forwarder.targets]
    away = [target for target in targets if target is not None and not target.ready]
    cut_off = away and (runtime.confirm_all or len(away) == len(targets))
    return _component(runtime, away[0] if cut_off else None, "running", counters)


def _tree(
    runtime: Runtime,
    components: Components,
    connections: Mapping[str, _ComponentStatus],
    subscriptions: Mapping[str, _ComponentStatus],
) -> Iterator[Node]:
    names = waiting.subscription_names(runtime)
    channels: dict[str | None, list[Node]] = {}
    for component in components.values():
        if component.role == "Channel":
            use = names.get(
                component.key, "for replies" if component.optional else "for publishing"
            )
            node = Node(f"Channel {use}", component.message, state=component.state)
            channels.setdefault(component.parent, []).append(node)
    for key, component in components.items():
        if component.role in ("Store", "Tracer", "Timers", "Scheduler", "Publish"):
            yield Node(component.role, component.message, state=component.state)
        elif component.role == "Connection":
            name = waiting.shown(key)
            node = connections[name].node(f"Connection {name}", tuple(channels.get(key, ())))
            if component.outbound:
                node = Node(f"Outbox {waiting.shown(component.broker or '')}", children=(node,))
            yield node
    for name, status in subscriptions.items():
        workers = Node("Workers", f"up to {status.counters['workers']}")
        counters = {k: v for k, v in status.counters.items() if k != "workers"}
        children = workers, *(_members(status.partitions) if status.partitions else ())
        yield status._replace(counters=counters).node(f"Subscription {name!r}", children)


def _members(partitions: PartitionStatus) -> Iterator[Node]:
    for name, held in sorted(partitions.members.items()):
        runs = ([n for _, n in run] for _, run in groupby(enumerate(held), lambda x: x[1] - x[0]))
        text = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
        own = " (this one)" * (name == partitions.member)
        yield Node(f"Member {name}{own}", f"partitions {text}" if held else "stands by")
