"""A picture of a bus at one moment, made from its board without asking any actor."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pyrsistent import pmap

from actors.values import EMPTY
from eventbus._status._drawing import Node, draw

if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

    from actors.board import Part
    from actors.plan import Listening
    from eventbus._life._engine import Engine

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
            parts = sorted(getattr(self, section).items())
            result[section] = {name: part.as_dict() for name, part in parts}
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


def forwarding(one: Listening) -> Forwarding | None:
    """The forwarder that this is, if it is one."""
    handler: object = one.desk and one.desk.handler
    return handler if isinstance(handler, Forwarding) else None


def shown(key: str) -> str:
    """The name of a link or a connection. The `$` only keeps it apart from connectors' names."""
    return key.removeprefix("$")


def all_ready(parts: Iterable[Part]) -> bool:
    """Whether these are ready, but for the way that a first request is opening for its answers.

    A Connection that consumes need not be counted while it starts: its Channels are.
    """
    return all(
        part.ready
        or (
            part.message == "starting"
            and (
                part.key.startswith("$replies")
                or (part.role == "Connection" and part.key != f"{part.link}/out")
            )
        )
        for part in parts
    )


def status_of(engine: Engine) -> Status:
    """Takes no lock, so it is safe in a signal handler, and when the bus is in trouble."""
    runtime, plan = engine.runtime, engine.plan
    board = None if runtime is None or engine.state == "forked" else runtime.board
    parts = {} if board is None else board.parts.copy()
    fatal = board and (board.fatal or next(iter(board.wedged.copy().values()), None))
    idle = (board.fatal if board else None) or _NOT_RUNNING.get(engine.state)
    listenings = sorted(plan.subscriptions.values(), key=lambda one: (len(one.key), one.key))
    subscriptions = {
        one.desk.name: listening_status(one, parts, idle)
        for one in listenings
        if one.desk and not forwarding(one)
    }
    connectors, forwarders = bridges_status(engine, parts, idle)
    connections = {
        shown(part.key): _connection(part, parts, engine, idle)
        for part in parts.values()
        if part.role == "Connection"
    }
    if board is not None and board.turned_down:
        # With no subscription yet, the in-process link has no Connection to show them on.
        name = shown(f"{engine.links.local.name}/in")
        local = connections.get(name) or PartStatus(not idle, idle or "connected to this process")
        counters = pmap({"reconnects": 0, **local.counters, "failed": board.turned_down})
        connections[name] = PartStatus(local.ready, local.message, counters)
    causes = [] if idle or all_ready(parts.values()) else _causes(parts, listenings)
    message = idle or ("not ready: " + "; ".join(causes[:5]) if causes else "ready")
    pending = len(engine.early)
    if board is not None:
        main = [link.inlet.pending for link in engine.links.main]
        others = (link for link in plan.links.values() if link not in engine.links.main)
        pending = (max if engine.confirm_all else min)(main)
        pending += sum(link.inlet.pending for link in others)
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
            *_tree(parts, listenings, connections, subscriptions),
            *(Node(f"Connector {name}: {one.message}") for name, one in connectors.items()),
            *(
                Node(f"Forwarder {n}: {one.message}", (), one.counters)
                for n, one in forwarders.items()
            ),
        ),
    )


def listening_status(one: Listening, parts: Mapping[str, Part], idle: str | None) -> PartStatus:
    """A subscription is ready when its actor is, and each of its Channels and their Connections."""
    counters = Counter(dict.fromkeys(_SUBSCRIPTION_COUNTERS, 0))
    keys = [feed.key for feed in one.feeds]
    if one.desk is not None:
        counters.update(dict(one.desk.part.counters), workers=one.desk.workers)
        keys.append(one.key)
    keys = [parts[key].parent or key for key in keys if key in parts] + keys
    why = idle or _first_cause(parts.get(key) for key in keys)
    running = "paused" if one.desk is not None and one.desk.paused else "running"
    return PartStatus(why is None, why or running, pmap(counters))


def bridges_status(
    engine: Engine, parts: Mapping[str, Part], idle: str | None
) -> tuple[dict[str, PartStatus], dict[str, PartStatus]]:
    """The connectors and the forwarders, by name."""
    connectors = {name: _connector(name, parts, engine, idle) for name in engine.links.connectors}
    forwarders = {}
    for one in engine.plan.subscriptions.values() if connectors else ():
        if (relay := forwarding(one)) is not None and relay.connector in connectors:
            source, connector = listening_status(one, parts, idle), connectors[relay.connector]
            why = None if connector.ready else f"connector {relay.connector}: {connector.message}"
            why = idle or why or (None if source.ready else source.message)
            why = why or _target_cause(relay, parts, all_needed=engine.confirm_all)
            forwarders[relay.name] = _forwarder(relay, source, why)
    return connectors, dict(sorted(forwarders.items()))


def _target_cause(relay: Forwarding, parts: Mapping[str, Part], *, all_needed: bool) -> str | None:
    outbound = [parts.get(f"{name}/out") for name in relay.targets]
    causes = [part.message for part in outbound if part is not None and not part.ready]
    return causes[0] if causes and (all_needed or len(causes) == len(outbound)) else None


def _forwarder(relay: Forwarding, source: PartStatus, why: str | None) -> PartStatus:
    counters = {name: source.counters[name] for name in ("in_flight", "retried")}
    return PartStatus(why is None, why or "running", pmap(counters | relay.counters))


def _connector(
    name: str, parts: Mapping[str, Part], engine: Engine, idle: str | None
) -> PartStatus:
    """Ready when all its connections are. Its counters are their sums."""
    counters = Counter(dict.fromkeys((*_OUTBOX_COUNTERS, "pending", "reconnects"), 0))
    own = [part for part in parts.values() if part.link == name]
    each = [_connection(part, parts, engine, idle) for part in own if part.role == "Connection"]
    for status in each:
        counters.update(dict(status.counters))
    if all_ready(own):
        each = [status for status in each if status.message != "starting"]
    unstarted = PartStatus(False, idle or "starting")
    told = min(each, key=lambda one: (one.ready, one.message == "starting"), default=unstarted)
    return PartStatus(told.ready, told.message, pmap(counters))


def _connection(
    part: Part, parts: Mapping[str, Part], engine: Engine, idle: str | None
) -> PartStatus:
    counters = Counter(dict(part.counters))
    counters["reconnects"] = max(counters.pop("connects", 0) - 1, 0)
    branch: list[Part | None] = [part]
    link = engine.plan.links.get(part.link or "")
    if link is not None and part.key == f"{link.name}/out":
        outbox = parts.get(f"{link.name}/outbox")
        counters.update(dict.fromkeys(_OUTBOX_COUNTERS, 0), pending=link.inlet.pending)
        counters.update(dict(outbox.counters) if outbox else {})
        branch += [parts.get(f"{part.key}/channel"), outbox]
    why = idle or _first_cause(branch)
    return PartStatus(why is None, why or part.message, pmap(counters))


def _first_cause(parts: Iterable[Part | None]) -> str | None:
    for part in parts:
        if part is None or not part.ready:
            return "starting" if part is None else part.message
    return None


def _causes(parts: Mapping[str, Part], listenings: Iterable[Listening]) -> list[str]:
    """Each cause once, under the name of the first part that has it, connections first."""
    unready = sorted(
        (p for p in parts.values() if not p.ready), key=lambda p: p.role != "Connection"
    )
    names = _names(listenings) if unready else {}
    causes: dict[str, str] = {}
    for part in unready:
        causes.setdefault(part.message, names.get(part.key, shown(part.key)))
    return [f"{name}: {message}" for message, name in causes.items()]


def _names(listenings: Iterable[Listening]) -> dict[str, str]:
    names = {}
    for one in listenings:
        for feed in one.feeds:
            names[feed.key] = repr(one.desk.name if one.desk else feed.source.name)
        if one.desk is not None:
            names[one.key] = repr(one.desk.name)
    return names


def _tree(
    parts: Mapping[str, Part],
    listenings: list[Listening],
    connections: Mapping[str, PartStatus],
    subscriptions: Mapping[str, PartStatus],
) -> tuple[Node, ...]:
    names = _names(listenings)
    channels: dict[str | None, list[Node]] = {}
    for part in parts.values():
        if part.role == "Channel":
            use = "for replies" if part.key.startswith("$replies") else "for publishing"
            node = Node(f"Channel {names.get(part.key, use)}: {part.message}")
            channels.setdefault(part.parent, []).append(node)
    nodes = []
    for key, part in parts.items():
        if part.role in ("Store", "Tracer"):
            nodes.append(Node(f"{part.role}: {part.message}"))
        elif part.role == "Connection":
            status = connections[shown(key)]
            text = f"Connection {shown(key)}: {status.message}"
            node = Node(text, tuple(channels.get(key, ())), status.counters)
            outbound = key == f"{part.link}/out"
            nodes.append(Node(f"Outbox {shown(part.link or '')}", (node,)) if outbound else node)
    for name, status in subscriptions.items():
        workers = Node(f"Workers: up to {status.counters['workers']}")
        counters = {k: v for k, v in status.counters.items() if k != "workers"}
        nodes.append(Node(f"Subscription {name!r}: {status.message}", (workers,), counters))
    return tuple(nodes)
