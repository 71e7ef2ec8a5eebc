"""RabbitMQ definitions and least permissions, for a bus that declares nothing shared. Pure."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from pyrsistent import thaw

from actors.values import QueueSpec, ToDead, ToExchange, ToQueue, ToRetry, ToTopic
from eventbus.transports.amqp._topology import OVERFLOW, dead_name

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from actors.values import Target
    from eventbus.transports.amqp._topology import Layout, Topology

_DEFAULT_EXCHANGE = re.escape("amq.default")
_ANY = ".*"


def definitions(
    topology: Topology,
    vhost: str,
    user: str,
    specs: Sequence[QueueSpec],
    published: Sequence[tuple[Target, str]],
    *,
    requests: bool,
) -> dict[str, Any]:
    """What `rabbitmqctl import_definitions` takes. The user must exist already."""
    needs = _Needs(topology)
    for spec in specs:
        needs.take_from(spec)
    for target, topic in published:
        needs.send_to(target, topic)
    if requests:
        needs.take_from(QueueSpec("replies", ""))
    # Definitions are mostly drawn up before the first publish, when no topic is known.
    needs.topics_written.setdefault(topology.exchange.name, {_ANY})
    return needs.as_definitions(vhost, user)


class _Needs:
    """Rights are sets of regular expressions."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._exchanges = {topology.exchange.name: topology.exchange.type}
        self._queues: dict[str, dict[str, Any]] = {}
        self._bindings: dict[object, dict[str, Any]] = {}
        self._configure: set[str] = set()
        self._write = {re.escape(topology.exchange.name)}
        self._read: set[str] = set()
        self._topics_read: defaultdict[str, set[str]] = defaultdict(set)
        self.topics_written: defaultdict[str, set[str]] = defaultdict(set)

    def take_from(self, spec: QueueSpec) -> None:
        layout = self._topology.of_queue(spec)
        self._exchanges.update(layout.exchanges)
        if spec.consume and spec.kind != "replies":
            self._write.add(_DEFAULT_EXCHANGE)  # For answers, retries and dead letters.
        if layout.private:
            self._make_privately(spec, layout)
            return
        self._provide(layout)
        if spec.consume:
            self._read.add(re.escape(layout.queue))
            if spec.owned:
                self._read.add(re.escape(dead_name(spec.name)))

    def send_to(self, target: Target, topic: str) -> None:
        if isinstance(target, ToQueue | ToRetry | ToDead):
            self._provide(self._topology.of_target(target))
        if isinstance(target, ToTopic | ToExchange):
            name, kind = target if isinstance(target, ToExchange) else self._topology.exchange
            self._exchanges[name] = kind
            self._write.add(re.escape(name))
            self.topics_written[name].add(re.escape(topic))
        else:
            self._write.add(_DEFAULT_EXCHANGE)

    def as_definitions(self, vhost: str, user: str) -> dict[str, Any]:
        who = {"user": user, "vhost": vhost}
        lasting = {"vhost": vhost, "durable": True, "auto_delete": False}
        rights = {"configure": self._configure, "write": self._write, "read": self._read}
        return {
            "vhosts": [{"name": vhost}],
            "exchanges": [
                {"name": name, "type": kind, **lasting, "internal": False, "arguments": {}}
                for name, kind in self._exchanges.items()
                if not name.startswith("amq.")
            ],
            "queues": [
                {"name": name, **lasting, "arguments": arguments}
                for name, arguments in self._queues.items()
            ],
            "bindings": [{"vhost": vhost, **binding} for binding in self._bindings.values()],
            "permissions": [who | {right: _any_of(names) for right, names in rights.items()}],
            "topic_permissions": [
                who
                | {
                    "exchange": name,
                    "write": _any_of(self.topics_written[name]),
                    "read": _any_of(self._topics_read[name]),
                }
                for name, kind in self._exchanges.items()
                if kind == "topic"
            ],
        }

    def _provide(self, layout: Layout) -> None:
        self._exchanges.update(layout.exchanges)
        for queue in layout.queues:
            self._queues.setdefault(queue.name, thaw(dict(queue.arguments)))
        for bind in layout.binds:
            self._bindings[bind] = {
                "source": bind.exchange.name,
                "destination": bind.queue,
                "destination_type": "queue",
                "routing_key": bind.key,
                "arguments": thaw(bind.arguments),
            }

    def _make_privately(self, spec: QueueSpec, layout: Layout) -> None:
        prefix = re.escape(self._topology.prefix)
        if spec.kind == "replies":
            name = rf"{prefix}replies\..+"
        else:
            name = rf"{prefix}[0-9a-f]{{32}}({re.escape(OVERFLOW)})?"
            self._write.add(name)  # Binding a queue counts as writing to it.
        self._configure.add(name)
        self._read.add(name)
        for bind in layout.binds:
            self._read.add(re.escape(bind.exchange.name))
            self._topics_read[bind.exchange.name].add(re.escape(bind.key))


def _any_of(patterns: Iterable[str]) -> str:
    ordered = sorted(patterns)
    if _ANY in ordered:
        return _ANY
    return f"^({'|'.join(ordered)})$" if ordered else "^$"
