"""Names the queues, exchanges and bindings that the bus needs on a broker. No I/O.

Brokers store these names and arguments and refuse any that differ, so they never change.
"""

from __future__ import annotations

import bisect
import hashlib
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from pyrsistent import thaw

from actors.model import (
    EMPTY,
    QueueSpec,
    Target,
    ToDead,
    ToExchange,
    ToQueue,
    ToReply,
    ToRetry,
    ToTopic,
)
from actors.ports import Outage, Refusal
from eventbus._broker import Broker
from eventbus.transports.amqp import _frames
from eventbus.transports.amqp._frames import AmqpCall

RETRY_DELAYS_MS = (125, 250, 375, 500, 750, *(ms << n for n in range(23) for ms in (1000, 1500)))
"""The delays that have a retry queue. They are fixed, so that `delete` knows every name."""
LONGEST_NAME = 255 - len(f".retry.{RETRY_DELAYS_MS[-1]}ms")
_OVERFLOW = ".overflow"

_CLASSIC, _QUORUM = {"x-queue-type": "classic"}, {"x-queue-type": "quorum"}
# No limit is -1 on RabbitMQ 4 but no argument on 3, and one declaration has to suit both.
_NO_DELIVERY_LIMIT = {"x-delivery-limit": 2**31 - 1}
# A quorum queue holds a dead letter until its target has it, but only if it never drops its head.
_AT_LEAST_ONCE = {"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}
_LIMITS = frozenset({"x-max-length", "x-max-length-bytes", "x-overflow"})
_REPLIES_EXPIRY_MS = 120_000
_NOT_THE_TYPE = re.compile(r"inequivalent arg '(?!type')")  # Only the text names the argument.
_RESOURCE_LOCKED = 405
_LONGEST = 60.0  # The most seconds to wait for a `ConsumerLock`.
_DEFAULT_EXCHANGE = re.escape("amq.default")
_ANY = ".*"
_DEAD_EXCHANGE, _DEAD_KEY = "x-dead-letter-exchange", "x-dead-letter-routing-key"


class QueueDeclaration(NamedTuple):
    """A queue to declare."""

    name: str
    arguments: Mapping[str, Any]
    exclusive: bool = False


class QueueBinding(NamedTuple):
    """A binding to make."""

    queue: str
    exchange: ToExchange
    key: str
    arguments: Mapping[str, Any] = EMPTY


class Layout(NamedTuple):
    """The queues and bindings that a subscription or a publish needs."""

    queue: str = ""
    """The queue to consume from or publish to."""
    queues: tuple[QueueDeclaration, ...] = ()
    bindings: tuple[QueueBinding, ...] = ()
    private: bool = False
    """Whether its queues are this process's own, which no operator can provide."""

    @property
    def exchanges(self) -> tuple[ToExchange, ...]:
        """The exchanges that its queues are bound to."""
        return tuple(dict.fromkeys(bind.exchange for bind in self.bindings))

    @property
    def dead_letter_queues(self) -> list[str]:
        """The names of its queues into which the broker dead-letters from `queue`."""
        keys = [one.arguments.get(_DEAD_KEY) for one in self.queues if one.name == self.queue]
        return [one.name for one in self.queues if one.name in keys]


def dead_name(name: str) -> str:
    """Name the queue that holds the dead letters of this one."""
    return f"{name}.dead"


def retry_name(name: str, step: float) -> str:
    """Name the retry queue for a delay.

    Messages expire only at a queue's head, so each queue takes delays of about one length.
    """
    index = min(bisect.bisect_left(RETRY_DELAYS_MS, round(step * 1000)), len(RETRY_DELAYS_MS) - 1)
    return f"{name}.retry.{RETRY_DELAYS_MS[index]}ms"


def retry_names(name: str) -> list[str]:
    """Name every retry queue that this queue can have."""
    return [retry_name(name, delay / 1000) for delay in RETRY_DELAYS_MS]


def canary_name(exchange: str) -> str:
    """Name the exchange that the broker deletes together with this one."""
    return f"eventbus.canary.{_shortened(exchange, 200)}"


def _shortened(name: str, most: int) -> str:
    return name if len(name.encode()) <= most else hashlib.sha256(name.encode()).hexdigest()


class Topology:
    """Lays out one broker's queues, and builds the calls that its `topology` option allows."""

    def __init__(self, broker: Broker, bus_name: str | None) -> None:
        self.mode = broker.topology
        self.exchange = ToExchange(broker.exchange, "topic")
        self.prefix = f"eventbus.{_shortened(bus_name, 100)}." if bus_name else "eventbus."
        """What the names of private queues start with."""
        self.lock = ConsumerLock(self.prefix, broker.heartbeat)
        self._queue_type = broker.queue_type

    def of_queue(self, spec: QueueSpec) -> Layout:
        """Lay out a subscription's queues.

        A transient one gets new names each time, since a dead connection may hold the old ones.
        """
        if spec.kind == "replies":
            # Not exclusive, so that it outlives a connection; RabbitMQ 4.3 then wants it durable.
            arguments = {"x-queue-type": self._queue_type, "x-expires": _REPLIES_EXPIRY_MS}
            return Layout(spec.name, (QueueDeclaration(spec.name, arguments),), private=True)
        if spec.kind == "transient":
            return self._transient(spec)
        if spec.dead:
            return self.of_target(ToDead(spec))
        if not spec.owned:
            return Layout(spec.name)
        steps = spec.delays if spec.consume else ()
        retries = {queue.name: queue for queue in (self._retry(spec, step) for step in steps)}
        queues = (self._dead(spec), self._main(spec), *retries.values())
        return Layout(spec.name, queues, self._bindings(spec, spec.name))

    def of_target(self, target: ToQueue | ToRetry | ToDead) -> Layout:
        """Lay out only the queues that a publish to this target can end up in."""
        spec = target.queue
        if not spec.owned:
            return Layout(dead_name(spec.name) if isinstance(target, ToDead) else spec.name)
        if isinstance(target, ToQueue):
            main = self._main(spec)
            dead_letters = main.arguments.get(_DEAD_KEY) == dead_name(spec.name)
            queues = (self._dead(spec), main) if dead_letters else (main,)
            return Layout(spec.name, queues, self._bindings(spec, spec.name))
        queue = self._retry(spec, target.step) if isinstance(target, ToRetry) else self._dead(spec)
        return Layout(queue.name, (queue,))

    def route(self, target: Target, topic: str) -> tuple[str, str]:
        """Return the exchange and the routing key of a publish."""
        if isinstance(target, ToQueue):
            return "", target.queue.name
        if isinstance(target, ToRetry):
            return "", retry_name(target.queue.name, target.step)
        if isinstance(target, ToDead):
            return "", dead_name(target.queue.name)
        if isinstance(target, ToReply):
            return "", target.address
        return target.name if isinstance(target, ToExchange) else self.exchange.name, topic

    def is_quorum(self, spec: QueueSpec) -> bool:
        """Whether a dedicated queue, with its retry and dead-letter queues, is a quorum queue."""
        return bool(spec.arguments.get("x-queue-type", self._queue_type) == "quorum")

    def declares(self, layout: Layout) -> bool:
        """Whether the bus declares the layout's queues and bindings."""
        return bool(layout.queues) and (layout.private or self.mode == "declare")

    def ensure(self, layout: Layout) -> list[AmqpCall]:
        """Return the calls that declare a layout, or that check that it exists."""
        calls = self.ensure_exchanges(layout.exchanges)
        if self.declares(layout):
            calls += [
                _frames.declare_queue(name, arguments, exclusive=exclusive)
                for name, arguments, exclusive in layout.queues
            ]
            calls += self.bind(layout)
        elif self.mode != "assume":
            names = [queue.name for queue in layout.queues] or [layout.queue]
            calls += map(_frames.find_queue, names)
        return calls

    def ensure_exchanges(self, exchanges: Iterable[ToExchange]) -> list[AmqpCall]:
        """Return the calls that declare exchanges, or that check that they exist."""
        return [] if self.mode == "assume" else [self._ensure_exchange(one) for one in exchanges]

    def bind(self, layout: Layout, only: ToExchange | None = None) -> list[AmqpCall]:
        """Return the calls for the bindings that the bus may make, to any exchange or to one."""
        return [
            _frames.bind_queue(queue, exchange.name, key, arguments)
            for queue, exchange, key, arguments in (
                layout.bindings if self.declares(layout) else ()
            )
            if only in (None, exchange)
        ]

    def _ensure_exchange(self, exchange: ToExchange) -> AmqpCall:
        if self.mode == "verify" or exchange.name.startswith("amq."):
            return _frames.find_exchange(exchange.name)
        call = _frames.declare_exchange(*exchange)
        if exchange.name == self.exchange.name:
            return call
        # An `Exchange` says nothing but the type, so one that differs in something else will do.
        return call._replace(tolerates=lambda reason: bool(_NOT_THE_TYPE.search(reason.text)))

    def _bindings(self, spec: QueueSpec, queue: str) -> tuple[QueueBinding, ...]:
        return tuple(
            QueueBinding(queue, exchange or self.exchange, key, match)
            for key, exchange, match in spec.bindings
        )

    def _transient(self, spec: QueueSpec) -> Layout:
        name = self.prefix + secrets.token_hex(16)
        limits = _limits(spec)
        queues = [QueueDeclaration(name, limits, exclusive=True)]
        if limits and spec.overflow == "dead_letter":
            queues = [
                QueueDeclaration(name + _OVERFLOW, EMPTY, exclusive=True),
                QueueDeclaration(name, limits | _dead_letters_to(name + _OVERFLOW), exclusive=True),
            ]
        return Layout(name, tuple(queues), self._bindings(spec, name), private=True)

    def _main(self, spec: QueueSpec) -> QueueDeclaration:
        # The type is explicit, or a virtual host's default could bring a delivery limit with it.
        limits = _limits(spec)
        arguments: dict[str, Any] = {"x-queue-type": self._queue_type, **limits}
        quorum = self.is_quorum(spec)
        if limits and spec.overflow == "drop_oldest":
            arguments |= _NO_DELIVERY_LIMIT if quorum else {}
        elif (limits or quorum) and _DEAD_EXCHANGE not in spec.arguments:
            arguments |= _dead_letters_to(dead_name(spec.name))
            if not limits and _LIMITS.isdisjoint(spec.arguments):
                arguments |= _AT_LEAST_ONCE
        return QueueDeclaration(spec.name, arguments | dict(spec.arguments.items()))

    def _dead(self, spec: QueueSpec) -> QueueDeclaration:
        arguments = _QUORUM | _NO_DELIVERY_LIMIT if self.is_quorum(spec) else _CLASSIC
        return QueueDeclaration(dead_name(spec.name), arguments)

    def _retry(self, spec: QueueSpec, step: float) -> QueueDeclaration:
        back = _dead_letters_to(spec.name)
        arguments = _QUORUM | back | _AT_LEAST_ONCE if self.is_quorum(spec) else _CLASSIC | back
        return QueueDeclaration(retry_name(spec.name, step), arguments)


def _limits(spec: QueueSpec) -> dict[str, Any]:
    limits = {"x-max-length": spec.limit, "x-max-length-bytes": spec.max_bytes}
    return {name: value for name, value in limits.items() if value is not None}


def _dead_letters_to(queue: str) -> dict[str, Any]:
    return {_DEAD_EXCHANGE: "", _DEAD_KEY: queue}


class LockHeld(Refusal):
    """A subscription waits for its `ConsumerLock`.

    It is a refusal because the queue is bound, so publishes need not wait. It is retried as soon as
    an outage is.
    """

    backoff = Outage.backoff


def _goes_without_lock(reason: _frames.CloseReason) -> bool:
    """After any other refusal, such as a missing permission, the subscription starts unlocked."""
    return reason.code != _RESOURCE_LOCKED


class ConsumerLock:
    """Keeps a keyed subscription from consuming beside its own lost connection.

    After a connection is lost on one side only, RabbitMQ deals events to the old consumer until a
    heartbeat fails. Those come back after later events of their keys. An exclusive queue lasts
    exactly as long as that consumer, so the new connection waits until it can declare the same one.
    """

    def __init__(self, prefix: str, heartbeat: float) -> None:
        self._prefix = prefix
        self._timeout = min(3 * heartbeat + 5, _LONGEST) if heartbeat else _LONGEST
        self._name = prefix + secrets.token_hex(16)
        self._since: float | None = None

    def call(self) -> _frames.AmqpCall:
        """Return the call that takes the lock. It fails while an earlier connection holds it."""
        if self._since is not None and time.monotonic() - self._since > self._timeout:
            # The node that holds it may be gone for good.
            self._name, self._since = self._prefix + secrets.token_hex(16), None
        call = _frames.declare_queue(self._name, {}, exclusive=True)
        return call._replace(tolerates=_goes_without_lock)

    def acquired(self) -> None:
        """Note that the call has succeeded."""
        self._since = None

    def blocks(self, reason: _frames.CloseReason) -> bool:
        """Whether this refusal means that the lock is held. The first such starts the timeout."""
        locked = reason.code == _RESOURCE_LOCKED and self._name in reason.text
        if locked and self._since is None:
            self._since = time.monotonic()
        return locked


class Definitions:
    """Collects what an operator must provide for a bus. Rights are sets of regular expressions."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._exchanges = {topology.exchange.name: topology.exchange.type}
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
        if spec.consume:
            self._read.add(re.escape(layout.queue))
            if spec.owned:
                self._read.add(re.escape(dead_name(spec.name)))

    def add_publish(self, target: Target, topic: str) -> None:
        if isinstance(target, ToQueue | ToRetry | ToDead):
            self._add_shared(self._topology.of_target(target))
        if isinstance(target, ToTopic | ToExchange):
            name, kind = target if isinstance(target, ToExchange) else self._topology.exchange
            self._exchanges[name] = kind
            self._write.add(re.escape(name))
            self._topics_written[name].add(re.escape(topic))
        else:
            self._write.add(_DEFAULT_EXCHANGE)

    def export(self, vhost: str, user: str) -> dict[str, Any]:
        """Return what `rabbitmqctl import_definitions` takes. The user must exist already."""
        # Definitions are mostly drawn up before the first publish, when no topic is known.
        self._topics_written.setdefault(self._topology.exchange.name, {_ANY})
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
                    "write": _any_of(self._topics_written[name]),
                    "read": _any_of(self._topics_read[name]),
                }
                for name, kind in self._exchanges.items()
                if kind == "topic"
            ],
        }

    def _add_shared(self, layout: Layout) -> None:
        self._exchanges.update(layout.exchanges)
        for queue in layout.queues:
            self._queues.setdefault(queue.name, thaw(dict(queue.arguments)))
        for bind in layout.bindings:
            self._bindings[bind] = {
                "source": bind.exchange.name,
                "destination": bind.queue,
                "destination_type": "queue",
                "routing_key": bind.key,
                "arguments": thaw(bind.arguments),
            }

    def _add_private(self, spec: QueueSpec, layout: Layout) -> None:
        prefix = re.escape(self._topology.prefix)
        if spec.kind == "replies":
            name = rf"{prefix}replies\..+"
        else:
            name = rf"{prefix}[0-9a-f]{{32}}({re.escape(_OVERFLOW)})?"
            self._write.add(name)  # Binding a queue counts as writing to it.
        self._configure.add(name)
        self._read.add(name)
        for bind in layout.bindings:
            self._read.add(re.escape(bind.exchange.name))
            self._topics_read[bind.exchange.name].add(re.escape(bind.key))


def _any_of(patterns: Iterable[str]) -> str:
    ordered = sorted(patterns)
    if _ANY in ordered:
        return _ANY
    return f"^({'|'.join(ordered)})$" if ordered else "^$"
