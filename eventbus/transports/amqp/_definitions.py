"""What `bus.topology()` exports: RabbitMQ's definitions, with the least permissions. No I/O."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from pyrsistent import pmap, thaw

from actors.model import QueueSpec, Target, ToExchange, ToQueue, ToReply
from eventbus.transports.amqp import _election, _ladder
from eventbus.transports.amqp._router import PartitionRouter
from eventbus.transports.amqp._topology import (
    OVERFLOW,
    Layout,
    QueueTarget,
    Topology,
    crash_queue,
    is_declarable,
)

_DEFAULT_EXCHANGE = re.escape("amq.default")
_ANY = ".*"


class Definitions:
    """Collects what an operator must provide for a bus. Rights are sets of regular expressions."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._exchanges = {topology.exchange.name: topology.exchange.type}
        self._exchange_arguments: dict[str, dict[str, Any]] = {}
        self._queues: dict[str, dict[str, Any]] = {}
        self._bindings: dict[object, dict[str, Any]] = {}
        self._configure: set[str] = set()
        self._write = {re.escape(topology.exchange.name)}
        self._read: set[str] = set()
        self._topics_read: defaultdict[str, set[str]] = defaultdict(set)
        self._topics_written: defaultdict[str, set[str]] = defaultdict(set)

    def add_consumer(self, spec: QueueSpec) -> None:
        layout = self._topology.of_queue(spec)
        self._exchanges.update(layout.exchanges)
        if spec.consume and spec.kind != "replies":
            self._write.add(_DEFAULT_EXCHANGE)  # For answers, retries and dead letters.
        if layout.private:
            self._add_private(spec, layout)
            return
        self._add_shared(layout)
        if layout.router is not None and spec.consume:
            self._add_member(layout.router)
        # From RabbitMQ 4.2.6, even a look-up needs a permission on that queue or exchange.
        queues = map(re.escape, layout.queues or [layout.queue])
        verifies = self._topology.mode != "assume"
        if verifies:
            self._read.update(re.escape(exchange.name) for exchange in layout.exchanges)
        if spec.consume:
            self._read.update(queues)
            if spec.owned and not spec.dead:
                self._add_shared(crashes := self._topology.of_target(ToQueue(crash_queue(spec))))
                self._read.add(re.escape(crashes.queue))
        elif verifies:
            self._write.update(queues)  # The one that allows neither taking events nor deleting.

    def add_publish(self, target: Target, topics: Iterable[str] | None) -> None:
        """Grant the right to publish these topics, or with None all. Queues are added apart."""
        if isinstance(target, QueueTarget | ToReply):
            self._write.add(_DEFAULT_EXCHANGE)
        else:
            name, kind = target if isinstance(target, ToExchange) else self._topology.exchange
            self._exchanges[name] = kind
            self._write.add(re.escape(name))
            self._topics_written[name].update([_ANY] if topics is None else map(re.escape, topics))

    def add_ladder(self, exchange: str) -> None:
        """Provide for delayed events to one exchange, or with "" to queues."""
        ladder = _ladder.Ladder(exchange)
        for name, kind, arguments in ladder.exchanges():
            self._exchanges[name], self._exchange_arguments[name] = kind, arguments
        self._queues.update(ladder.queues())
        for binding in ladder.bindings():
            self._bindings[binding[:2]] = binding._asdict() | {"routing_key": ""}
        self._write.update((ladder.pattern, re.escape(_ladder.SINK)))

    def add_elections(self) -> None:
        """Allow the queues that elect one replica for each schedule."""
        self._configure.add(rf"{re.escape(_election.PREFIX)}[0-9a-f]{{32}}")

    def export(self, vhost: str, user: str) -> dict[str, Any]:
        """Return what `rabbitmqctl import_definitions` takes. The user must exist already."""
        written, read = self._topics_written, self._topics_read
        # Definitions are mostly drawn up before the first publish, when no topic is known.
        written.setdefault(self._topology.exchange.name, {_ANY})
        who = {"user": user, "vhost": vhost}
        rights = {"configure": self._configure, "write": self._write, "read": self._read}
        lasting = {"vhost": vhost, "durable": True, "auto_delete": False}
        return {
            "vhosts": [{"name": vhost}],
            "exchanges": [
                {"name": name, "type": kind, **lasting, "internal": False}
                | {"arguments": self._exchange_arguments.get(name, {})}
                for name, kind in self._exchanges.items()
                if is_declarable(name, kind)
            ],
            "queues": [
                {"name": name, **lasting, "arguments": arguments}
                for name, arguments in self._queues.items()
            ],
            "bindings": [{"vhost": vhost, **binding} for binding in self._bindings.values()],
            "permissions": [who | {right: _any_of(names) for right, names in rights.items()}],
            "topic_permissions": [
                dict(who, exchange=name, write=_any_of(written[name]), read=_any_of(read[name]))
                for name, kind in self._exchanges.items()
                if kind == "topic"
            ],
        }

    def _add_shared(self, layout: Layout) -> None:
        self._exchanges.update(layout.exchanges)
        for name, arguments in layout.queues.items():
            self._queues.setdefault(name, thaw(dict(arguments)))
        to, kind = layout.queue, "queue"
        if (router := layout.router) is not None:
            to, kind = router.exchange, "exchange"
            for name, type, arguments in router.exchanges():
                self._exchanges[name], self._exchange_arguments[name] = type, arguments
            for queue, source, match in router.bindings():
                self._add_binding(source, queue, "queue", "", pmap(match))
        for exchange, key, arguments in layout.bindings:
            self._add_binding(exchange.name, to, kind, key, arguments)

    def _add_binding(
        self, source: str, destination: str, kind: str, key: str, arguments: Mapping[str, Any]
    ) -> None:
        self._bindings[destination, source, key, arguments] = {
            "source": source,
            "destination": destination,
            "destination_type": kind,
            "routing_key": key,
            "arguments": thaw(arguments),
        }

    def _add_member(self, router: PartitionRouter) -> None:
        """Allow a member its locks, and its queue for the announcements of the others."""
        announcements = rf"{re.escape(self._topology.prefix)}[0-9a-f]{{32}}"
        self._configure.update((announcements, rf"{re.escape(router.group)}\.lock\.[0-9.]+"))
        self._write.update((announcements, re.escape(router.members), re.escape(router.exchange)))
        self._read.update((announcements, re.escape(router.members)))

    def _add_private(self, spec: QueueSpec, layout: Layout) -> None:
        prefix = re.escape(self._topology.prefix)
        if spec.kind == "replies":
            name = rf"{prefix}replies\..+"
        else:
            name = rf"{prefix}[0-9a-f]{{32}}({re.escape(OVERFLOW)})?"
            self._write.add(name)  # Binding a queue counts as writing to it.
        self._configure.add(name)
        self._read.add(name)
        for exchange, key, _ in layout.bindings:
            self._read.add(re.escape(exchange.name))
            self._topics_read[exchange.name].add(re.escape(key))


def _any_of(patterns: Iterable[str]) -> str:
    ordered = sorted(patterns)
    if _ANY in ordered:
        return _ANY
    return f"^({'|'.join(ordered)})$" if ordered else "^$"
