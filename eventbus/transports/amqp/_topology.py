"""What stands for a source or a target on the broker. Pure.

Brokers store these names and arguments and refuse any that differ, so they never change.
"""

from __future__ import annotations

import bisect
import hashlib
import re
import secrets
import time
from collections import defaultdict
from typing import TYPE_CHECKING, Any, NamedTuple

from pyrsistent import thaw

from actors.model import EMPTY, QueueSpec, ToDead, ToExchange, ToQueue, ToReply, ToRetry, ToTopic
from actors.ports import Outage, Refusal
from eventbus.transports.amqp import _frames

if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping, Sequence

    from actors.model import Target
    from eventbus._broker import Broker
    from eventbus.transports.amqp._frames import AmqpCall

RETRY_DELAYS_MS = (
    125,
    250,
    375,
    500,
    750,
    *(base << power for power in range(23) for base in (1000, 1500)),
)
"""The delays, in milliseconds, that have a retry queue. A fixed family can be deleted unseen."""
LONGEST_NAME = 255 - len(f".retry.{RETRY_DELAYS_MS[-1]}ms")
OVERFLOW = ".overflow"

# No limit is -1 on RabbitMQ 4 but no argument on 3, and one declaration has to suit both.
_NO_DELIVERY_LIMIT = {"x-delivery-limit": 2**31 - 1}
# A quorum queue holds a dead letter until its target has it, but only if it never drops its head.
_AT_LEAST_ONCE = {"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}
_LIMITS = frozenset({"x-max-length", "x-max-length-bytes", "x-overflow"})
_REPLIES_LINGER = 120_000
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
    """All that a source or a target needs."""

    queue: str = ""
    """The one to take from or send to."""
    queues: tuple[QueueDeclaration, ...] = ()
    bindings: tuple[QueueBinding, ...] = ()
    private: bool = False
    """Whether its queues are this process's own, which no operator can provide."""

    @property
    def exchanges(self) -> tuple[ToExchange, ...]:
        """Those that it is bound to."""
        return tuple(dict.fromkeys(bind.exchange for bind in self.bindings))

    @property
    def dead_letter_queues(self) -> list[str]:
        """Those of its queues into which the broker dead-letters from `queue`."""
        keys = [one.arguments.get(_DEAD_KEY) for one in self.queues if one.name == self.queue]
        return [one.name for one in self.queues if one.name in keys]


def dead_name(name: str) -> str:
    """The queue of a source's dead letters."""
    return f"{name}.dead"


def retry_name(name: str, step: float) -> str:
    """Messages expire only at a queue's head, so each queue takes delays of about one length."""
    delay = RETRY_DELAYS_MS[
        min(bisect.bisect_left(RETRY_DELAYS_MS, round(step * 1000)), len(RETRY_DELAYS_MS) - 1)
    ]
    return f"{name}.retry.{delay}ms"


def retry_names(name: str) -> list[str]:
    """Every retry queue that a source can have."""
    return [retry_name(name, delay / 1000) for delay in RETRY_DELAYS_MS]


def canary_name(exchange: str) -> str:
    """The exchange that vanishes with this one."""
    return f"eventbus.canary.{_shortened(exchange, 200)}"


def _shortened(name: str, most: int) -> str:
    return name if len(name.encode()) <= most else hashlib.sha256(name.encode()).hexdigest()


class Topology:
    """One broker's names, and the calls that its `topology` option allows."""

    def __init__(self, broker: Broker, bus_name: str | None) -> None:
        self.mode = broker.topology
        self.exchange = ToExchange(broker.exchange, "topic")
        self.prefix = f"eventbus.{_shortened(bus_name, 100)}." if bus_name else "eventbus."
        """What the names of private queues start with."""
        self.lock = ConsumerLock(self.prefix, broker.heartbeat)
        self._queue_type = broker.queue_type

    def of_queue(self, spec: QueueSpec) -> Layout:
        """A transient source gets fresh names each time: a dead connection may hold the old."""
        if spec.kind == "replies":
            # Not exclusive, so that it outlives a connection; RabbitMQ 4.3 then wants it durable.
            arguments = {"x-queue-type": self._queue_type, "x-expires": _REPLIES_LINGER}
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
        """Only what the message itself can end up in."""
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
        """The exchange and the routing key."""
        if isinstance(target, ToQueue):
            return "", target.queue.name
        if isinstance(target, ToRetry):
            return "", retry_name(target.queue.name, target.step)
        if isinstance(target, ToDead):
            return "", dead_name(target.queue.name)
        if isinstance(target, ToReply):
            return "", target.address
        return target.name if isinstance(target, ToExchange) else self.exchange.name, topic

    def declares(self, layout: Layout) -> bool:
        """Whether the bus creates its queues and bindings."""
        return bool(layout.queues) and (layout.private or self.mode == "declare")

    def ensure(self, layout: Layout) -> list[AmqpCall]:
        """The calls that create it, or that check for it."""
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
        """The calls that create them, or that check for them."""
        return [] if self.mode == "assume" else [self._provide(one) for one in exchanges]

    def bind(self, layout: Layout, only: ToExchange | None = None) -> list[AmqpCall]:
        """The calls for the bindings that the bus may make, to any exchange or to one."""
        return [
            _frames.bind_queue(queue, exchange.name, key, arguments)
            for queue, exchange, key, arguments in (
                layout.bindings if self.declares(layout) else ()
            )
            if only in (None, exchange)
        ]

    def _provide(self, exchange: ToExchange) -> AmqpCall:
        if self.mode == "verify" or exchange.name.startswith("amq."):
            return _frames.find_exchange(exchange.name)
        call = _frames.declare_exchange(*exchange)
        if exchange.name == self.exchange.name:
            return call
        # An `Exchange` says nothing but the type, so one that differs in something else will do.
        return call._replace(tolerates=r"inequivalent arg '(?!type')")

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
                QueueDeclaration(name + OVERFLOW, EMPTY, exclusive=True),
                QueueDeclaration(name, limits | _dead_letters_to(name + OVERFLOW), exclusive=True),
            ]
        return Layout(name, tuple(queues), self._bindings(spec, name), private=True)

    def is_quorum(self, spec: QueueSpec) -> bool:
        """Whether a dedicated source's queues are quorum queues."""
        return bool(spec.arguments.get("x-queue-type", self._queue_type) == "quorum")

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
        return self._side_queue(spec, dead_name(spec.name), {}, _NO_DELIVERY_LIMIT)

    def _retry(self, spec: QueueSpec, step: float) -> QueueDeclaration:
        name = retry_name(spec.name, step)
        return self._side_queue(spec, name, _dead_letters_to(spec.name), _AT_LEAST_ONCE)

    def _side_queue(
        self, spec: QueueSpec, name: str, always: Mapping[str, Any], if_quorum: Mapping[str, Any]
    ) -> QueueDeclaration:
        if self.is_quorum(spec):
            return QueueDeclaration(name, {"x-queue-type": "quorum", **always, **if_quorum})
        return QueueDeclaration(name, {"x-queue-type": "classic", **always})


def _limits(spec: QueueSpec) -> dict[str, Any]:
    limits = {"x-max-length": spec.limit, "x-max-length-bytes": spec.max_bytes}
    return {name: value for name, value in limits.items() if value is not None}


def _dead_letters_to(queue: str) -> dict[str, Any]:
    return {_DEAD_EXCHANGE: "", _DEAD_KEY: queue}


# Keeps a keyed subscription from consuming beside its own lost connection.
#
# After a link is lost on one side only, RabbitMQ deals events to the old consumer until a heartbeat
# fails. Those come back after later events of their keys. An exclusive queue lasts exactly as long
# as
# that consumer, so the new connection waits until it can declare the same one.

_LOCKED = 405
_ANY_OTHER_FAULT = "^(?!RESOURCE_LOCKED)"
"""Such as a missing permission. The subscription then goes without the fence."""
_LONGEST = 60.0


class LockHeld(Refusal):
    """Its queue is bound, so publishes need not wait. The end of the wait must be seen soon."""

    backoff = Outage.backoff


class ConsumerLock:
    """Outlives connections, and is used by one at a time."""

    def __init__(self, prefix: str, heartbeat: float) -> None:
        self._prefix = prefix
        self._timeout = min(3 * heartbeat + 5, _LONGEST) if heartbeat else _LONGEST
        self._name = prefix + secrets.token_hex(16)
        self._since: float | None = None

    def call(self) -> _frames.AmqpCall:
        """Fails while the broker keeps a connection that made this call before."""
        if self._since is not None and time.monotonic() - self._since > self._timeout:
            # The node that holds it may be gone for good.
            self._name, self._since = self._prefix + secrets.token_hex(16), None
        return _frames.declare_queue(self._name, {}, exclusive=True)._replace(
            tolerates=_ANY_OTHER_FAULT
        )

    def acquired(self) -> None:
        """The call has been answered."""
        self._since = None

    def blocks(self, reason: _frames.CloseReason) -> bool:
        """Whether this is the call's failure. The first one starts the wait."""
        locked = reason.code == _LOCKED and self._name in reason.text
        if locked and self._since is None:
            self._since = time.monotonic()
        return locked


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
    needs = _Definitions(topology)
    for spec in specs:
        needs.take_from(spec)
    for target, topic in published:
        needs.send_to(target, topic)
    if requests:
        needs.take_from(QueueSpec("replies", ""))
    # Definitions are mostly drawn up before the first publish, when no topic is known.
    needs.topics_written.setdefault(topology.exchange.name, {_ANY})
    return needs.as_definitions(vhost, user)


class _Definitions:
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
        for bind in layout.bindings:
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
        for bind in layout.bindings:
            self._read.add(re.escape(bind.exchange.name))
            self._topics_read[bind.exchange.name].add(re.escape(bind.key))


def _any_of(patterns: Iterable[str]) -> str:
    ordered = sorted(patterns)
    if _ANY in ordered:
        return _ANY
    return f"^({'|'.join(ordered)})$" if ordered else "^$"
