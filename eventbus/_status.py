"""A bus's status: as a value, as a drawn tree, and as events on the topics `$bus.#`."""

from __future__ import annotations

import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from pyrsistent import pmap

from actors.model import EMPTY, TOPIC, Message, Outgoing
from actors.ports import UNBOUNDED
from actors.promise import Promise
from eventbus._codecs import resolve
from eventbus._validation import printable

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator, Mapping

    from actors.health import ComponentState
    from actors.plan import SubscriptionSpec
    from eventbus._runtime.lifecycle import Engine


class Node(NamedTuple):
    """One line, and those under it."""

    text: str
    children: tuple[Node, ...] = ()
    counters: Mapping[str, float] = EMPTY


def draw(root: Node) -> str:
    """The tree. Counters at 0 are left out, and a broker's words cannot steer a terminal."""
    return "\n".join(_lines(root, "", ""))


def _lines(node: Node, first: str, rest: str) -> Iterator[str]:
    counters = ", ".join(f"{name} {n:,}" for name, n in sorted(node.counters.items()) if n)
    yield first + printable(node.text + (f" ({counters})" if counters else ""))
    for at, child in enumerate(node.children, 1):
        last = at == len(node.children)
        yield from _lines(
            child, rest + ("└─ " if last else "├─ "), rest + ("   " if last else "│  ")
        )


_SUBSCRIPTION_COUNTERS = ("received", "in_flight", "acked", "failed", "retried", "dead", "restarts")
_OUTBOX_COUNTERS = ("published", "confirmed", "failed")
_NOT_RUNNING = {
    "new": "not started",
    "stopping": "stopping",
    "stopped": "stopped",
    "forked": "closed, as it belongs to the parent process",
}


@dataclass(frozen=True)
class PartStatus:
    """One connection, subscription, connector or forwarder."""

    ready: bool
    message: str
    counters: Mapping[str, int] = EMPTY

    def as_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""
        counters = dict(sorted(self.counters.items()))
        return {"ready": self.ready, "message": self.message, "counters": counters}


@dataclass(frozen=True)
class Status:
    """`str` of it draws the actor tree."""

    ready: bool
    live: bool
    """False only when restarting the process is the cure."""
    message: str
    """"ready", or why not."""
    pending: int
    """Events that were accepted and that a broker has not confirmed."""
    connections: Mapping[str, PartStatus]
    subscriptions: Mapping[str, PartStatus]
    connectors: Mapping[str, PartStatus]
    forwarders: Mapping[str, PartStatus]
    _tree: tuple[Node, ...] = field(default=(), repr=False, compare=False)

    def as_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""
        result: dict[str, Any] = {
            name: getattr(self, name) for name in ("ready", "live", "message", "pending")
        }
        for section in ("connections", "subscriptions", "connectors", "forwarders"):
            components = sorted(getattr(self, section).items())
            result[section] = {name: component.as_dict() for name, component in components}
        return result

    def __str__(self) -> str:
        return draw(Node(f"Bus: {self.message}", self._tree))


class Forwarding:
    """The base of a forwarder's `Handler`: what sets it apart from a subscription's."""

    def __init__(self, name: str, connector: str, targets: tuple[str, ...]) -> None:
        self.name = name
        self.connector = connector
        self.targets = targets
        """The links that it publishes on."""
        self.counters = dict.fromkeys(("forwarded", "failed", "looped"), 0)


def forwarding(one: SubscriptionSpec) -> Forwarding | None:
    """The forwarder that this is, if it is one."""
    handler: object = one.control and one.control.handler
    return handler if isinstance(handler, Forwarding) else None


def shown(key: str) -> str:
    """The name of a link or a connection. The `$` only keeps it apart from connectors' names."""
    return key.removeprefix("$")


def all_ready(components: Iterable[ComponentState]) -> bool:
    """Whether these are ready, but for the way that a first request is opening for its answers.

    A Connection that consumes need not be counted while it starts: its Channels are.
    """
    return all(
        component.ready
        or (
            component.message == "starting"
            and (
                component.key.startswith("$replies")
                or (component.role == "Connection" and component.key != f"{component.broker}/out")
            )
        )
        for component in components
    )


def status_of(engine: Engine) -> Status:
    """Takes no lock, so it is safe in a signal handler, and when the bus is in trouble."""
    runtime, plan = engine.runtime, engine.plan
    health = None if runtime is None or engine.state == "forked" else runtime.health
    components = {} if health is None else health.components.copy()
    fatal = health and (health.fatal or next(iter(health.wedged.copy().values()), None))
    idle = (health.fatal if health else None) or _NOT_RUNNING.get(engine.state)
    specs = sorted(plan.subscriptions.values(), key=lambda one: (len(one.key), one.key))
    subscriptions = {
        one.control.name: subscription_status(one, components, idle)
        for one in specs
        if one.control and not forwarding(one)
    }
    connectors, forwarders = bridges_status(engine, components, idle)
    connections = {
        shown(component.key): _connection(component, components, engine, idle)
        for component in components.values()
        if component.role == "Connection"
    }
    if health is not None and health.turned_down:
        # With no subscription yet, the in-process link has no Connection to show them on.
        name = shown(f"{engine.brokers.local.name}/in")
        local = connections.get(name) or PartStatus(not idle, idle or "connected to this process")
        counters = pmap({"reconnects": 0, **local.counters, "failed": health.turned_down})
        connections[name] = PartStatus(local.ready, local.message, counters)
    causes = [] if idle or all_ready(components.values()) else _causes(components, specs)
    message = idle or ("not ready: " + "; ".join(causes[:5]) if causes else "ready")
    pending = len(engine.early)
    if health is not None:
        main = [broker.producer.pending for broker in engine.brokers.main]
        others = (broker for broker in plan.brokers.values() if broker not in engine.brokers.main)
        pending = (max if engine.confirm_all else min)(main)
        pending += sum(broker.producer.pending for broker in others)
    return Status(
        ready=not idle and not causes,
        live=not fatal,
        message=message,
        pending=pending,
        connections=pmap(connections),
        subscriptions=pmap(subscriptions),
        connectors=pmap(connectors),
        forwarders=pmap(forwarders),
        _tree=(
            *_tree(components, specs, connections, subscriptions),
            *(Node(f"Connector {name}: {one.message}") for name, one in connectors.items()),
            *(
                Node(f"Forwarder {n}: {one.message}", (), one.counters)
                for n, one in forwarders.items()
            ),
        ),
    )


def subscription_status(
    one: SubscriptionSpec, components: Mapping[str, ComponentState], idle: str | None
) -> PartStatus:
    """A subscription is ready when its actor is, and each of its Channels and their Connections."""
    counters = Counter(dict.fromkeys(_SUBSCRIPTION_COUNTERS, 0))
    keys = [consumer.key for consumer in one.consumers]
    if one.control is not None:
        counters.update(dict(one.control.component.counters), workers=one.control.workers)
        keys.append(one.key)
    keys = [components[key].parent or key for key in keys if key in components] + keys
    why = idle or _first_cause(components.get(key) for key in keys)
    running = "paused" if one.control is not None and one.control.paused else "running"
    return PartStatus(why is None, why or running, pmap(counters))


def bridges_status(
    engine: Engine, components: Mapping[str, ComponentState], idle: str | None
) -> tuple[dict[str, PartStatus], dict[str, PartStatus]]:
    """The connectors and the forwarders, by name."""
    connectors = {
        name: _connector(name, components, engine, idle) for name in engine.brokers.connectors
    }
    forwarders = {}
    for one in engine.plan.subscriptions.values() if connectors else ():
        if (relay := forwarding(one)) is not None and relay.connector in connectors:
            source, connector = (
                subscription_status(one, components, idle),
                connectors[relay.connector],
            )
            why = None if connector.ready else f"connector {relay.connector}: {connector.message}"
            why = idle or why or (None if source.ready else source.message)
            why = why or _target_cause(relay, components, all_needed=engine.confirm_all)
            forwarders[relay.name] = _forwarder(relay, source, why)
    return connectors, dict(sorted(forwarders.items()))


def _target_cause(
    relay: Forwarding, components: Mapping[str, ComponentState], *, all_needed: bool
) -> str | None:
    outbound = [components.get(f"{name}/out") for name in relay.targets]
    causes = [
        component.message for component in outbound if component is not None and not component.ready
    ]
    return causes[0] if causes and (all_needed or len(causes) == len(outbound)) else None


def _forwarder(relay: Forwarding, source: PartStatus, why: str | None) -> PartStatus:
    counters = {name: source.counters[name] for name in ("in_flight", "retried")}
    return PartStatus(why is None, why or "running", pmap(counters | relay.counters))


def _connector(
    name: str, components: Mapping[str, ComponentState], engine: Engine, idle: str | None
) -> PartStatus:
    """Ready when all its connections are. Its counters are their sums."""
    counters = Counter(dict.fromkeys((*_OUTBOX_COUNTERS, "pending", "reconnects"), 0))
    own = [component for component in components.values() if component.broker == name]
    each = [
        _connection(component, components, engine, idle)
        for component in own
        if component.role == "Connection"
    ]
    for status in each:
        counters.update(dict(status.counters))
    if all_ready(own):
        each = [status for status in each if status.message != "starting"]
    unstarted = PartStatus(False, idle or "starting")
    told = min(each, key=lambda one: (one.ready, one.message == "starting"), default=unstarted)
    return PartStatus(told.ready, told.message, pmap(counters))


def _connection(
    component: ComponentState,
    components: Mapping[str, ComponentState],
    engine: Engine,
    idle: str | None,
) -> PartStatus:
    counters = Counter(dict(component.counters))
    counters["reconnects"] = max(counters.pop("connects", 0) - 1, 0)
    branch: list[ComponentState | None] = [component]
    broker = engine.plan.brokers.get(component.broker or "")
    if broker is not None and component.key == f"{broker.name}/out":
        outbox = components.get(f"{broker.name}/outbox")
        counters.update(dict.fromkeys(_OUTBOX_COUNTERS, 0), pending=broker.producer.pending)
        counters.update(dict(outbox.counters) if outbox else {})
        branch += [components.get(f"{component.key}/channel"), outbox]
    why = idle or _first_cause(branch)
    return PartStatus(why is None, why or component.message, pmap(counters))


def _first_cause(components: Iterable[ComponentState | None]) -> str | None:
    for component in components:
        if component is None or not component.ready:
            return "starting" if component is None else component.message
    return None


def _causes(
    components: Mapping[str, ComponentState], subscriptions: Iterable[SubscriptionSpec]
) -> list[str]:
    """Each cause once, under the name of the first part that has it, connections first."""
    unready = sorted(
        (p for p in components.values() if not p.ready), key=lambda p: p.role != "Connection"
    )
    names = _names(subscriptions) if unready else {}
    causes: dict[str, str] = {}
    for component in unready:
        causes.setdefault(component.message, names.get(component.key, shown(component.key)))
    return [f"{name}: {message}" for message, name in causes.items()]


def _names(subscriptions: Iterable[SubscriptionSpec]) -> dict[str, str]:
    names = {}
    for one in subscriptions:
        for consumer in one.consumers:
            names[consumer.key] = repr(one.control.name if one.control else consumer.queue.name)
        if one.control is not None:
            names[one.key] = repr(one.control.name)
    return names


def _tree(
    components: Mapping[str, ComponentState],
    specs: list[SubscriptionSpec],
    connections: Mapping[str, PartStatus],
    subscriptions: Mapping[str, PartStatus],
) -> tuple[Node, ...]:
    names = _names(specs)
    channels: dict[str | None, list[Node]] = {}
    for component in components.values():
        if component.role == "Channel":
            use = "for replies" if component.key.startswith("$replies") else "for publishing"
            node = Node(f"Channel {names.get(component.key, use)}: {component.message}")
            channels.setdefault(component.parent, []).append(node)
    nodes = []
    for key, component in components.items():
        if component.role in ("Store", "Tracer"):
            nodes.append(Node(f"{component.role}: {component.message}"))
        elif component.role == "Connection":
            status = connections[shown(key)]
            text = f"Connection {shown(key)}: {status.message}"
            node = Node(text, tuple(channels.get(key, ())), status.counters)
            outbound = key == f"{component.broker}/out"
            nodes.append(
                Node(f"Outbox {shown(component.broker or '')}", (node,)) if outbound else node
            )
    for name, status in subscriptions.items():
        workers = Node(f"Workers: up to {status.counters['workers']}")
        counters = {k: v for k, v in status.counters.items() if k != "workers"}
        nodes.append(Node(f"Subscription {name!r}: {status.message}", (workers,), counters))
    return tuple(nodes)


class Announcer:
    """Runs on the thread of whichever actor made the change, and never blocks it for long."""

    def __init__(self, engine: Engine, new_id: Callable[[], str]) -> None:
        self._engine = engine
        self._new_id = new_id
        self._lock = threading.RLock()
        self._up: set[str] = set()
        self._bridges: dict[tuple[str, str], tuple[bool, str]] = {}
        self._ready = False
        engine.on_change = self._changed
        engine.on_stopped += self._up.clear, self._bridges.clear

    def _changed(self, component: ComponentState | None) -> None:
        engine = self._engine
        if (runtime := engine.runtime) is None:
            return
        with self._lock:
            if (
                component is not None
                and component.role == "Connection"
                and component.broker != "$bus"
            ):
                self._say(
                    f"connection.{'up' if component.ready else 'down'}",
                    shown(component.key),
                    component,
                )
            elif component is not None and (
                one := engine.plan.subscriptions.get(_owner(component))
            ):
                ready = (
                    component.ready
                    and subscription_status(one, runtime.health.components, None).ready
                )
                if one.control and not forwarding(one) and (not ready or one.key not in self._up):
                    self._subscription(one.key, one.control.name, ready, component)
            if engine.brokers.connectors and engine.running:
                self._tell_of_bridges(runtime.health.components.copy())
            ready = engine.running and all_ready(runtime.health.unready.copy().values())
            if ready != self._ready:
                self._ready = ready
                why = "ready" if ready else component.message if component else engine.state
                self._publish("ready" if ready else "unready", None, ready, why)

    def _subscription(self, key: str, name: str, ready: bool, component: ComponentState) -> None:
        if ready:
            if len(self._up) > 2 * len(self._engine.plan.subscriptions) + 100:
                self._up.intersection_update(self._engine.plan.subscriptions)
            self._up.add(key)
            self._say("subscription.up", name, component)
        elif not component.ready:
            self._up.discard(key)
            self._say("subscription.down", name, component)

    def _tell_of_bridges(self, components: dict[str, ComponentState]) -> None:
        told = self._bridges.copy()
        self._bridges.clear()
        sections = bridges_status(self._engine, components, None)
        for kind, section in zip(("connector", "forwarder"), sections, strict=True):
            for name, status in section.items():
                state = self._bridges[kind, name] = status.ready, status.message
                if state != told.get((kind, name)) and not status.message.endswith("starting"):
                    self._publish(f"{kind}.{'up' if status.ready else 'down'}", name, *state)

    def _say(self, topic: str, name: str, component: ComponentState) -> None:
        self._publish(topic, name, component.ready, component.message)

    def _publish(self, topic: str, name: str | None, ready: bool, text: str) -> None:
        text = text.encode(errors="replace").decode()
        body, content_type = resolve("json").encode({"name": name, "ready": ready, "message": text})
        message = Message(f"$bus.{topic}", body, content_type, self._new_id(), time.time())
        outgoing = Outgoing(TOPIC, message._replace(persist=False), Promise())
        self._engine.brokers.system.producer.put(outgoing, UNBOUNDED)


def _owner(component: ComponentState) -> str:
    """The key of the subscription that a part belongs to: its Channels' keys begin with it."""
    return component.key.partition("/")[0]
