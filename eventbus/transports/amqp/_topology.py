"""Names the queues, exchanges and bindings that the bus needs on a broker. No I/O.

Brokers store these names and arguments and refuse any that differ, so they never change.
"""

import bisect
import hashlib
import math
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from pyrsistent import thaw

from actors.model import EMPTY, QueueSpec, Target, ToDead, ToExchange, ToQueue, ToReply, ToRetry
from actors.ports import Outage, Refusal
from eventbus._broker import Broker
from eventbus.transports.amqp import _frames
from eventbus.transports.amqp._frames import AmqpCall, CloseReason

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
_LONGEST_LOCK_WAIT = 60.0
_DEFAULT_EXCHANGE = re.escape("amq.default")
_ANY = ".*"
_DEAD_EXCHANGE, _DEAD_KEY = "x-dead-letter-exchange", "x-dead-letter-routing-key"

QueueTarget: TypeAlias = ToQueue | ToRetry | ToDead
_Queues: TypeAlias = dict[str, dict[str, Any]]
_Bindings: TypeAlias = tuple[tuple[ToExchange, str, Mapping[str, Any]], ...]


class Layout(NamedTuple):
    """The queues and bindings that a subscription or a publish needs."""

    queue: str
    """The queue to consume from or publish to."""
    queues: Mapping[str, Mapping[str, Any]] = EMPTY
    """The arguments of each queue to declare, by its name, in order."""
    bindings: _Bindings = ()
    """The exchange, key and arguments of each binding of `queue`."""
    private: bool = False
    """Whether its queues are this process's own, which no operator can provide."""
    exclusive: bool = False

    @property
    def exchanges(self) -> tuple[ToExchange, ...]:
        """The exchanges that `queue` is bound to."""
        return tuple(dict.fromkeys(exchange for exchange, _, _ in self.bindings))

    @property
    def dead_letter_queues(self) -> list[str]:
        """The names of its queues into which the broker dead-letters from `queue`."""
        key = self.queues.get(self.queue, EMPTY).get(_DEAD_KEY)
        return [name for name in self.queues if name == key]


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
            return Layout(spec.name, {spec.name: arguments}, private=True)
        if spec.kind == "transient":
            return self._transient(spec)
        if spec.dead:
            return self.of_target(ToDead(spec))
        if not spec.owned:
            return Layout(spec.name)
        queues = self._dead(spec) | {spec.name: self._arguments(spec)}
        for step in spec.delays if spec.consume else ():
            queues |= self._retry(spec, step)
        return Layout(spec.name, queues, self._bindings(spec))

    def of_target(self, target: QueueTarget) -> Layout:
        """Lay out only the queues that a publish to this target can end up in."""
        spec, name = target.queue, target.queue.name
        if not spec.owned:
            return Layout(dead_name(name) if isinstance(target, ToDead) else name)
        if isinstance(target, ToDead):
            return Layout(dead_name(name), self._dead(spec))
        if isinstance(target, ToRetry):
            return Layout(retry_name(name, target.step), self._retry(spec, target.step))
        arguments = self._arguments(spec)
        dead = self._dead(spec) if arguments.get(_DEAD_KEY) == dead_name(name) else {}
        return Layout(name, dead | {name: arguments}, self._bindings(spec))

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
            for name, arguments in layout.queues.items():
                calls.append(_frames.declare_queue(name, arguments, exclusive=layout.exclusive))
            calls += self.bind(layout)
        elif self.mode != "assume":
            calls += map(_frames.find_queue, layout.queues or [layout.queue])
        return calls

    def ensure_exchanges(self, exchanges: Iterable[ToExchange]) -> list[AmqpCall]:
        """Return the calls that declare exchanges, or that check that they exist."""
        return [] if self.mode == "assume" else [self._ensure_exchange(one) for one in exchanges]

    def bind(self, layout: Layout, only: ToExchange | None = None) -> list[AmqpCall]:
        """Return the calls for the bindings that the bus may make, to any exchange or to one."""
        return [
            _frames.bind_queue(layout.queue, exchange.name, key, arguments)
            for exchange, key, arguments in layout.bindings
            if only in (None, exchange) and self.declares(layout)
        ]

    def _ensure_exchange(self, exchange: ToExchange) -> AmqpCall:
        if self.mode == "verify" or exchange.name.startswith("amq."):
            return _frames.find_exchange(exchange.name)
        call = _frames.declare_exchange(*exchange)
        if exchange.name == self.exchange.name:
            return call
        # An `Exchange` says nothing but the type, so one that differs in something else will do.
        return call._replace(tolerates=lambda reason: bool(_NOT_THE_TYPE.search(reason.text)))

    def _bindings(self, spec: QueueSpec) -> _Bindings:
        return tuple((bound or self.exchange, key, match) for key, bound, match in spec.bindings)

    def _transient(self, spec: QueueSpec) -> Layout:
        name, limits = self.prefix + secrets.token_hex(16), _limits(spec)
        queues = {name: limits}
        if limits and spec.overflow == "dead_letter":
            queues = {name + _OVERFLOW: {}, name: limits | _dead_letters_to(name + _OVERFLOW)}
        return Layout(name, queues, self._bindings(spec), private=True, exclusive=True)

    def _arguments(self, spec: QueueSpec) -> dict[str, Any]:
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
        return arguments | dict(spec.arguments.items())

    def _dead(self, spec: QueueSpec) -> _Queues:
        arguments = _QUORUM | _NO_DELIVERY_LIMIT if self.is_quorum(spec) else _CLASSIC
        return {dead_name(spec.name): arguments}

    def _retry(self, spec: QueueSpec, step: float) -> _Queues:
        back = _dead_letters_to(spec.name)
        arguments = _QUORUM | back | _AT_LEAST_ONCE if self.is_quorum(spec) else _CLASSIC | back
        return {retry_name(spec.name, step): arguments}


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


def _goes_without_lock(reason: CloseReason) -> bool:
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
        self._timeout = min(3 * heartbeat + 5 if heartbeat else math.inf, _LONGEST_LOCK_WAIT)
        self._name = prefix + secrets.token_hex(16)
        self._since: float | None = None

    def call(self) -> AmqpCall:
        """Return the call that takes the lock. It fails while an earlier connection holds it."""
        if self._since is not None and time.monotonic() - self._since > self._timeout:
            # The node that holds it may be gone for good.
            self._name, self._since = self._prefix + secrets.token_hex(16), None
        call = _frames.declare_queue(self._name, {}, exclusive=True)
        return call._replace(tolerates=_goes_without_lock)

    def acquired(self) -> None:
        """Note that the call has succeeded."""
        self._since = None

    def blocks(self, reason: CloseReason) -> bool:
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
        if isinstance(target, QueueTarget):
            self._add_shared(self._topology.of_target(target))
        if isinstance(target, QueueTarget | ToReply):
            self._write.add(_DEFAULT_EXCHANGE)
        else:
            name, kind = target if isinstance(target, ToExchange) else self._topology.exchange
            self._exchanges[name] = kind
            self._write.add(re.escape(name))
            self._topics_written[name].add(re.escape(topic))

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
                dict(who, exchange=name, write=_any_of(written[name]), read=_any_of(read[name]))
                for name, kind in self._exchanges.items()
                if kind == "topic"
            ],
        }

    def _add_shared(self, layout: Layout) -> None:
        self._exchanges.update(layout.exchanges)
        for name, arguments in layout.queues.items():
            self._queues.setdefault(name, thaw(dict(arguments)))
        for exchange, key, arguments in layout.bindings:
            self._bindings[layout.queue, exchange, key, arguments] = {
                "source": exchange.name,
                "destination": layout.queue,
                "destination_type": "queue",
                "routing_key": key,
                "arguments": thaw(arguments),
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
        for exchange, key, _ in layout.bindings:
            self._read.add(re.escape(exchange.name))
            self._topics_read[exchange.name].add(re.escape(key))


def _any_of(patterns: Iterable[str]) -> str:
    ordered = sorted(patterns)
    if _ANY in ordered:
        return _ANY
    return f"^({'|'.join(ordered)})$" if ordered else "^$"
