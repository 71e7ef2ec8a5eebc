"""Counts what queues hold by passive declarations, which need no plugin and touch no message.

AMQP cannot list queues, so retry queues are found by asking for each name that they can have. The
broker logs every name that is missing, and so that search is made as seldom as it can be.
"""

import math
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from actors.model import QueueSpec
from actors.ports import Inspect, QueueInfo, Refusal
from actors.supervision._clock import monotonic
from eventbus.transports.amqp import _blocking, _frames
from eventbus.transports.amqp._connection import TOO_FEW_CHANNELS, AmqpConnection, Listener
from eventbus.transports.amqp._frames import CloseReason
from eventbus.transports.amqp._ladder import SINK, Ladder
from eventbus.transports.amqp._router import COUNTS, PartitionRouter
from eventbus.transports.amqp._topology import dead_name, retry_name, retry_names

_CHANNELS = 32
_SEARCH_EVERY = 300.0
_SEARCHES_AT_ONCE = 20


class _Counts(NamedTuple):
    ready: int
    consumers: int


_Found = dict[str, _Counts | CloseReason]


class _Search(NamedTuple):
    """The retry queues that a queue was found to have."""

    names: tuple[str, ...]
    at: float
    consumers: int
    """The queue's consumers at that time. A new member may have declared other retry queues."""


class AmqpInspector:
    """Does `Inspect` for one broker, and remembers the retry queues that it has found."""

    def __init__(self) -> None:
        self._searches: dict[str, _Search] = {}

    def inspect(self, connection: AmqpConnection, operation: Inspect) -> list[QueueInfo]:
        """Describe the queues that exist."""
        found = look_up(connection, (spec.name for spec in operation.queues))
        specs = [spec for spec in operation.queues if not is_missing(found[spec.name])]
        counts = {s.name: one for s in specs if isinstance(one := found[s.name], _Counts)}
        owned = [spec for spec in specs if spec.owned and spec.name in counts]
        for spec in owned:
            if (spec.partitions or not operation.survey) and (
                router := router_of(connection, spec)
            ):
                counts[spec.name] = _partitions_together(connection, router, counts[spec.name])
        searches = {name: one for name, one in self._searches.items() if name in counts}
        searched = [spec.name for spec in owned if not spec.consume]
        if operation.survey:
            stale = [name for name in searched if _is_stale(searches.get(name), counts[name])]
            stale.sort(key=lambda name: searches[name].at if name in searches else -math.inf)
            searched = stale[:_SEARCHES_AT_ONCE]
        retries = {spec.name: _retry_queues(spec, searches.get(spec.name)) for spec in owned}
        retries |= {name: retry_names(name) for name in searched}
        others = (n for name, own in retries.items() for n in (dead_name(name), *(own or ())))
        found |= look_up(connection, others)
        for name in searched:
            names = tuple(one for one in retry_names(name) if isinstance(found[one], _Counts))
            searches[name] = _Search(names, monotonic(), counts[name].consumers)
        self._searches = searches if operation.survey else self._searches | searches

        def describe(name: str) -> QueueInfo:
            if name not in counts:
                return QueueInfo(name)
            own = retries.get(name)
            retrying = None if own is None else _ready(found, own)
            dead = found.get(dead_name(name)) if name in retries else None
            letters = dead.ready if isinstance(dead, _Counts) else 0 if is_missing(dead) else None
            return QueueInfo(name, counts[name].ready, retrying, letters, counts[name].consumers)

        return [describe(spec.name) for spec in specs]


def count_delayed(connection: AmqpConnection, exchange: str) -> int:
    """Count the events in the ladders for an exchange and for queues, whoever has sent them."""
    total = 0
    for ladder in (Ladder(exchange), Ladder("")):
        for name, _ in ladder.queues():  # Levels are declared from the lowest up.
            if not isinstance(counts := look_up(connection, [name])[name], _Counts):
                break
            total += counts.ready * (name != SINK)
    return total


def router_of(connection: AmqpConnection, spec: QueueSpec) -> PartitionRouter | None:
    """A group's router, if it has partitions. The broker is asked if the spec is only a name."""
    if spec.bindings:
        return None if spec.partitions is None else PartitionRouter(spec.name, spec.partitions)
    routers = [PartitionRouter(spec.name, count) for count in COUNTS]
    if not isinstance(look_up(connection, [members := routers[0].members])[members], _Counts):
        return None
    found = look_up(connection, [router.queue(0) for router in routers])
    return next((one for one in routers if isinstance(found[one.queue(0)], _Counts)), None)


def _partitions_together(
    connection: AmqpConnection, router: PartitionRouter, own: _Counts
) -> _Counts:
    """Count the events of all a group's partitions, with its members as the consumers."""
    found = look_up(connection, [router.members, *router.queues()])
    members = found[router.members]
    consumers = members.consumers if isinstance(members, _Counts) else 0
    return _Counts(own.ready + _ready(found, router.queues()), consumers)


def is_missing(answer: object) -> bool:
    """Whether `look_up` has found that there is no such queue."""
    return isinstance(answer, CloseReason) and _blocking.is_missing(answer)


def look_up(connection: AmqpConnection, names: Iterable[str]) -> _Found:
    """The counts of each queue, or why the broker does not give them."""
    names, found = dict.fromkeys(names), _Found()
    found |= {name: CloseReason(404, "") for name in names if len(name.encode()) > 255}
    waiting = deque(name for name in names if name not in found)
    count = min(len(waiting), _CHANNELS)
    channels = [_LookupChannel(connection, waiting, found) for _ in range(count)]
    if channels and not sum(one.start() for one in channels):
        raise Refusal(TOO_FEW_CHANNELS)
    while (answered := len(found)) < len(names) or any(one.open for one in channels):
        connection.wait_for(lambda: len(found) > answered or not any(c.open for c in channels))
    return found


class _LookupChannel(Listener):
    """Asks for one queue after another. A refusal closes its channel, so it opens a new one."""

    def __init__(self, connection: AmqpConnection, names: deque[str], found: _Found) -> None:
        self.open = False
        self._connection, self._names, self._found = connection, names, found

    def start(self) -> bool:
        """Open a channel and ask for the next queue, if any is left. Returns whether it did."""
        channel = self._connection.open(self) if self._names else None
        self.open = channel is not None
        if channel is not None:
            self._channel = channel
            self._ask()
        return self.open

    def on_closed(self, reason: CloseReason | None) -> None:
        if reason is not None:
            self._found[self._name] = reason
        self.start()

    def _ask(self) -> None:
        if self._names:
            self._name = self._names.popleft()
            self._channel.call([_frames.find_queue(self._name)], self._on_reply)
        else:
            self._channel.close()

    def _on_reply(self, replies: list[bytes]) -> None:
        consumers = _frames.consumer_count(replies[0])
        self._found[self._name] = _Counts(_frames.ready_count(replies), consumers)
        self._ask()


def _is_stale(search: _Search | None, counts: _Counts) -> bool:
    return (
        search is None
        or search.consumers != counts.consumers
        or search.at + _SEARCH_EVERY < monotonic()
    )


def _retry_queues(spec: QueueSpec, search: _Search | None) -> list[str] | None:
    """The retry queues that a queue is known to have. None if nothing is known."""
    if spec.consume:
        return list({retry_name(spec.name, step) for step in spec.delays})
    return None if search is None else list(search.names)


def _ready(found: _Found, names: Iterable[str]) -> int:
    return sum(counts.ready for name in names if isinstance(counts := found[name], _Counts))
