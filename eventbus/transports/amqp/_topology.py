"""Names the queues, exchanges and bindings that the bus needs on a broker. No I/O.

Brokers store these names and arguments and refuse any that differ, so they never change.
"""

import bisect
import hashlib
import itertools
import logging
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from pyrsistent import pmap

from actors.model import EMPTY, QueueSpec, Target, ToDead, ToExchange, ToQueue, ToReply, ToRetry
from eventbus._addresses import EXCHANGE_TYPES
from eventbus._broker import Broker, NotGiven
from eventbus.transports._members import other_count
from eventbus.transports.amqp import _frames
from eventbus.transports.amqp._consumer_lock import ConsumerLock
from eventbus.transports.amqp._frames import AmqpCall, CloseReason, Comparison
from eventbus.transports.amqp._router import PartitionRouter, existing_count

log = logging.getLogger("eventbus")

RETRY_DELAYS_MS = (125, 250, 375, 500, 750, *(ms << n for n in range(23) for ms in (1000, 1500)))
"""The delays that have a retry queue. They are fixed, so that `delete` knows every name."""
LONGEST_NAME = 255 - len(f".retry.{RETRY_DELAYS_MS[-1]}ms")
OVERFLOW = ".overflow"

_TYPE = "x-queue-type"
_CLASSIC, QUORUM, STREAM = {_TYPE: "classic"}, {_TYPE: "quorum"}, {_TYPE: "stream"}
# No limit is -1 on RabbitMQ 4 but no argument on 3, and one declaration has to suit both.
_NO_DELIVERY_LIMIT = {"x-delivery-limit": 2**31 - 1}
# A quorum queue holds a dead letter until its target has it, but only if it never drops its head.
AT_LEAST_ONCE = {"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}
_LIMITS = frozenset({"x-max-length", "x-max-length-bytes", "x-overflow"})
_LONGEST_REQUIRED_DELAY = 300
"""A longer retry can do without its queue, which definitions that are in use may lack."""
_REPLIES_EXPIRY_MS = 120_000
_DEAD_EXCHANGE, _DEAD_KEY = "x-dead-letter-exchange", "x-dead-letter-routing-key"

QueueTarget: TypeAlias = ToQueue | ToRetry | ToDead
_Queues: TypeAlias = dict[str, dict[str, Any]]
_Bindings: TypeAlias = tuple[tuple[ToExchange, str, Mapping[str, Any]], ...]
_OnFound: TypeAlias = Callable[[str, Mapping[str, Any]], None]
"""Called with the name and the actual arguments of a queue that differs from its declaration."""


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
    optional: frozenset[str] = frozenset()
    """The queues that may be missing or forbidden."""
    alternatives: Mapping[str, Sequence[Mapping[str, Any]]] = EMPTY
    """The other arguments with which each queue may exist already."""
    taken_as_found: frozenset[str] = frozenset()
    """The queues that may exist already with any arguments."""
    rebinds_to: ToExchange | None = None
    """The exchange of a queue whose bindings change, and may be none."""
    router: PartitionRouter | None = None
    """The router of a partitioned group. `bindings` then lead to its exchange, not to `queue`."""
    partition: int | None = None
    """The number of the partition, if `queue` is a partition's queue."""

    @property
    def exchanges(self) -> tuple[ToExchange, ...]:
        """The exchanges that `queue` is bound to."""
        if self.rebinds_to is not None:
            return (self.rebinds_to,)
        return tuple(dict.fromkeys(exchange for exchange, _, _ in self.bindings))

    @property
    def dead_letter_queues(self) -> list[str]:
        """The names of its queues into which the broker dead-letters from `queue`."""
        key = self.queues.get(self.queue, EMPTY).get(_DEAD_KEY)
        return [name for name in self.queues if name == key]


def dead_name(name: str) -> str:
    """Name the queue that holds the dead letters of this one."""
    return f"{name}.dead"


def crash_queue(spec: QueueSpec) -> QueueSpec:
    """Describe the queue in which the crashes of this one's handlers are counted."""
    return QueueSpec("queue", f"{spec.name}.crashes", arguments=pmap(_CLASSIC))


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
    return f"eventbus.canary.{shortened(exchange, 200)}"


def is_declarable(name: str, kind: str) -> bool:
    """Whether the bus may create this exchange. A plugin's can need arguments that it lacks."""
    return kind in EXCHANGE_TYPES and not name.startswith("amq.")


def can_drop(arguments: Mapping[str, Any]) -> bool:
    """Whether a queue with these arguments discards events at a delivery limit."""
    unlimited = arguments.get("x-delivery-limit") in (-1, *_NO_DELIVERY_LIMIT.values())
    return arguments.get(_TYPE) == "quorum" and not (unlimited or _DEAD_EXCHANGE in arguments)


def shortened(name: str, most: int) -> str:
    return name if len(name.encode()) <= most else hashlib.sha256(name.encode()).hexdigest()


class Topology:
    """Lays out one broker's queues, and builds the calls that its `topology` option allows."""

    def __init__(self, broker: Broker, bus_name: str | None) -> None:
        self.mode = broker.topology
        self.exchange = ToExchange(broker.exchange, "topic")
        self.prefix = f"eventbus.{shortened(bus_name, 100)}." if bus_name else "eventbus."
        """What the names of private queues start with."""
        self.lock = ConsumerLock(self.prefix, broker.heartbeat)
        self.left_unfetched: dict[str, float] = {}
        """For each keyed quorum queue, the most times that an event which this bus's latest channel
        did not fetch can have been returned. It is 0 if it fetched all returned events."""
        self.uncountable: set[str] = set()
        """The consumed queues that this user may not look up, as on RabbitMQ 4.2.6 and 4.3.0."""
        self._queue_type = str(broker.queue_type)
        self._takes_either_type = isinstance(broker.queue_type, NotGiven)
        self._priorities = itertools.count(1)
        self._warned_of_look_ups = self._warned_of_ladder = self._uses_ladder = False
        self._rejecting_queue: str | None = None

    def note_use(self, queue: QueueSpec | None = None, *, ladder: bool = False) -> None:
        """Warn once if the bus uses both a ladder and a queue that can block one unseen."""
        self._uses_ladder |= ladder
        if queue is not None and _rejects_when_full(queue):
            self._rejecting_queue = queue.name
        if self._uses_ladder and self._rejecting_queue and not self._warned_of_ladder:
            self._warned_of_ladder = True
            log.warning(
                "While %r is full, a delayed event for it can hold up the delayed events of other "
                "queues, and RabbitMQ tells no client. Give the bus database=, or do not use "
                "reject-publish there.",
                self._rejecting_queue,
            )

    def next_priority(self) -> int:
        """Return a consumer priority above all earlier ones. LavinMQ allows it 32 bits."""
        return min(next(self._priorities), 2**31 - 1)

    def of_queue(self, spec: QueueSpec) -> Layout:
        """Lay out a subscription's queues.

        A transient one gets new names each time, since a dead connection may hold the old ones.
        """
        layout = self._with_alternatives(spec, self._of_queue)
        if spec.consume or spec.dead or not _asks_nothing(spec):
            return layout
        # Its limits are its consumers' to set. Its dead-letter queue still shows a wrong type.
        return layout._replace(taken_as_found=frozenset([layout.queue]))

    def of_target(self, target: QueueTarget) -> Layout:
        """Lay out only the queues that a publish to this target can end up in."""
        spec = target.queue
        if _asks_nothing(spec) and not spec.bindings:
            # A publisher that asks nothing of a queue takes it as its consumers made it.
            layout = self._of_target(target)
            return layout._replace(taken_as_found=frozenset(layout.queues))
        return self._with_alternatives(spec, lambda q: self._of_target(target._replace(queue=q)))

    def _with_alternatives(self, spec: QueueSpec, lay_out: Callable[[QueueSpec], Layout]) -> Layout:
        """Where no type is asked for, allow the queues that other buses and clients declare."""
        layout = lay_out(spec)
        if layout.private or not self._takes_either_type or _TYPE in spec.arguments:
            return layout
        quorum = lay_out(spec._replace(arguments=spec.arguments.update(QUORUM))).queues
        alternatives = {}
        for name, arguments in layout.queues.items():
            # LavinMQ tells a queue that was given no type from a classic one.
            untyped = {key: value for key, value in arguments.items() if key != _TYPE}
            alternatives[name] = quorum[name], untyped | QUORUM, untyped
        return layout._replace(alternatives=alternatives)

    def _of_queue(self, spec: QueueSpec) -> Layout:
        if spec.kind == "replies":
            # Not exclusive, so that it outlives a connection; RabbitMQ 4.3 then wants it durable.
            arguments = {_TYPE: self._queue_type, "x-expires": _REPLIES_EXPIRY_MS}
            return Layout(spec.name, {spec.name: arguments}, private=True)
        if spec.kind == "transient":
            return self._transient(spec)
        if spec.dead:
            return self._of_target(ToDead(spec))
        if not spec.owned:
            return Layout(spec.name)
        if spec.partitions is not None:
            return self._partitioned(spec, PartitionRouter(spec.name, spec.partitions))
        queues = self._dead(spec) | {spec.name: self._arguments(spec)}
        for step in spec.delays if spec.consume else ():
            queues |= self._retry(spec, step)
        required = (retry_name(spec.name, s) for s in spec.delays if s <= _LONGEST_REQUIRED_DELAY)
        optional = frozenset(queues).difference(required, [spec.name, dead_name(spec.name)])
        return Layout(spec.name, queues, self._bindings(spec), optional=optional)

    def _partitioned(self, spec: QueueSpec, router: PartitionRouter) -> Layout:
        quorum = self.is_quorum(spec)
        # Each hand-over returns events that no handler has seen, which must not count against them.
        # A quorum queue takes back all that a lost node's clients held only if it has a single
        # active consumer.
        single = {"x-single-active-consumer": True}
        each = self._arguments(spec) | (_NO_DELIVERY_LIMIT | single if quorum else {})
        if (partition := spec.partition) is not None:
            name = router.queue(partition)
            return Layout(name, {name: each}, router=router, partition=partition)
        # Only a quorum queue keeps what it passes on until that is safe. It comes first, so that a
        # member with another count declares nothing.
        passes_on = QUORUM | AT_LEAST_ONCE | {"x-message-ttl": 0, _DEAD_EXCHANGE: router.exchange}
        queues = {spec.name: passes_on} | self._dead(spec) | dict.fromkeys(router.queues(), each)
        queues[router.members] = QUORUM if quorum else _CLASSIC
        return Layout(spec.name, queues, self._bindings(spec), router=router)

    def _of_target(self, target: QueueTarget) -> Layout:
        spec, name = target.queue, target.queue.name
        if not spec.owned:
            return Layout(dead_name(name) if isinstance(target, ToDead) else name)
        if isinstance(target, ToDead):
            return Layout(dead_name(name), self._dead(spec))
        if isinstance(target, ToRetry) and (step := target.step) is not None:
            return Layout(retry_name(name, step), self._retry(spec, step))
        arguments = self._arguments(spec)
        dead = self._dead(spec) if arguments.get(_DEAD_KEY) == dead_name(name) else {}
        return Layout(name, dead | {name: arguments}, self._bindings(spec))

    def route(self, target: Target, topic: str) -> tuple[str, str]:
        """Return the exchange and the routing key of a publish."""
        if isinstance(target, ToQueue):
            return "", target.queue.name
        if isinstance(target, ToRetry):
            return "", retry_name(target.queue.name, target.step or target.delay)
        if isinstance(target, ToDead):
            return "", dead_name(target.queue.name)
        if isinstance(target, ToReply):
            return "", target.address
        return target.name if isinstance(target, ToExchange) else self.exchange.name, topic

    def is_quorum(self, spec: QueueSpec) -> bool:
        """Whether a dedicated queue, with its retry and dead-letter queues, is to be quorum."""
        return bool(spec.arguments.get(_TYPE, self._queue_type) == "quorum")

    def drops_retries(self, spec: QueueSpec) -> bool:
        """Whether a retry that the broker returns to this queue is lost if that is full."""
        return _rejects_when_full(spec) and not self.is_quorum(spec)

    def declares(self, layout: Layout) -> bool:
        """Whether the bus declares the layout's queues and bindings."""
        return bool(layout.queues) and (layout.private or self.mode == "declare")

    def ensure(self, layout: Layout, found: _OnFound | None = None) -> list[AmqpCall]:
        """Return the calls that declare a layout, or that check that it exists."""
        calls = self.ensure_exchanges(layout.exchanges)
        if self.declares(layout) or self.mode != "assume":
            names = layout.queues or [layout.queue]
            calls += (self.ensure_queue(layout, name, found) for name in names)
        if layout.router is not None and self.declares(layout):
            calls += layout.router.declare(layout.partition)
        return calls + self.bind(layout)

    def ensure_queue(self, layout: Layout, name: str, found: _OnFound | None = None) -> AmqpCall:
        """Return the call that declares one queue of a layout, or that checks that it exists."""
        if self.declares(layout):
            call = _frames.declare_queue(name, layout.queues[name], exclusive=layout.exclusive)
            call = call._replace(compare=partial(_compare_queue, layout, name, found))
        else:
            call = self._unless_forbidden(_frames.find_queue(name))
        return call._replace(tolerates=lambda _: True) if name in layout.optional else call

    def ensure_exchanges(self, exchanges: Iterable[ToExchange]) -> list[AmqpCall]:
        """Return the calls that declare exchanges, or that check that they exist."""
        return [] if self.mode == "assume" else [self._ensure_exchange(one) for one in exchanges]

    def bind(self, layout: Layout, only: ToExchange | None = None) -> list[AmqpCall]:
        """Return the calls for the bindings that the bus may make, to any exchange or to one."""
        return [
            _frames.bind_queue(layout.queue, exchange.name, key, arguments)
            if layout.router is None
            else _frames.bind_exchange(layout.router.exchange, exchange.name, key, arguments)
            for exchange, key, arguments in layout.bindings
            if only in (None, exchange) and self.declares(layout)
        ]

    def _unless_forbidden(self, look_up: AmqpCall) -> AmqpCall:
        """Let a look-up be forbidden, with a warning. From RabbitMQ 4.2.6 it needs a permission."""

        def tolerates(reason: CloseReason) -> bool:
            if reason.is_forbidden() and not self._warned_of_look_ups:
                self._warned_of_look_ups = True
                log.warning(
                    "The bus may not check that its queues and exchanges exist, and assumes that "
                    "they do: %s. Grant the permissions of bus.topology(). RabbitMQ 4.2.6 and "
                    "4.3.0 also want `configure`.",
                    reason.text,
                )
            return reason.is_forbidden()

        return look_up._replace(tolerates=tolerates)

    def _ensure_exchange(self, exchange: ToExchange) -> AmqpCall:
        if self.mode == "verify" or not is_declarable(*exchange):
            return self._unless_forbidden(_frames.find_exchange(exchange.name))
        call = _frames.declare_exchange(*exchange)
        return call._replace(compare=partial(_compare_exchange, exchange))

    def _bindings(self, spec: QueueSpec) -> _Bindings:
        return tuple((bound or self.exchange, key, match) for key, bound, match in spec.bindings)

    def _transient(self, spec: QueueSpec) -> Layout:
        name, limits = self.prefix + secrets.token_hex(16), _limits(spec)
        queues = {name: limits}
        if limits and spec.overflow == "dead_letter":
            queues = {name + OVERFLOW: {}, name: limits | _dead_letters_to(name + OVERFLOW)}
        layout = Layout(name, queues, self._bindings(spec), private=True, exclusive=True)
        return layout._replace(rebinds_to=self.exchange) if spec.rebinds else layout

    def _arguments(self, spec: QueueSpec) -> dict[str, Any]:
        # The type is explicit, or a virtual host's default could bring a delivery limit with it.
        limits = _limits(spec)
        arguments: dict[str, Any] = {_TYPE: self._queue_type, **limits}
        quorum = self.is_quorum(spec)
        if limits and spec.overflow == "drop_oldest":
            arguments |= _NO_DELIVERY_LIMIT if quorum else {}
        elif (limits or quorum) and _DEAD_EXCHANGE not in spec.arguments:
            arguments |= _dead_letters_to(dead_name(spec.name))
            if not limits and _LIMITS.isdisjoint(spec.arguments):
                arguments |= AT_LEAST_ONCE
        return arguments | dict(spec.arguments.items())

    def _dead(self, spec: QueueSpec) -> _Queues:
        arguments = QUORUM | _NO_DELIVERY_LIMIT if self.is_quorum(spec) else _CLASSIC
        return {dead_name(spec.name): arguments}

    def _retry(self, spec: QueueSpec, step: float) -> _Queues:
        back = _dead_letters_to(spec.name)
        arguments = QUORUM | back | AT_LEAST_ONCE if self.is_quorum(spec) else _CLASSIC | back
        return {retry_name(spec.name, step): arguments}


def _compare_queue(
    layout: Layout, name: str, found: _OnFound | None, reason: CloseReason
) -> Comparison:
    """Decide whether an existing queue that differs from its declaration can be used.

    AMQP cannot describe a queue, so each alternative is declared: only one that matches succeeds.
    """
    if (yield _frames.find_queue(name)):  # It is missing, and no alternative may create it.
        return None if name in layout.optional else reason
    if name in layout.taken_as_found and not (name in layout.alternatives or layout.bindings):
        return None
    also = ""
    for arguments in (*layout.alternatives.get(name, ()), STREAM):
        if (refusal := (yield _frames.declare_queue(name, arguments, exclusive=False))) is None:
            if found:
                found(name, arguments)
            return reason if arguments is STREAM else None
        if arguments.get(_TYPE) == "quorum":
            also = f". As a quorum queue: {refusal.text}" if refusal.text != reason.text else ""
    if name == layout.queue and layout.partition is None and not layout.private:
        wanted = None if layout.router is None else layout.router.partitions
        if (count := (yield from existing_count(name))) != wanted:
            return CloseReason(0, other_count(name, count, wanted))
    return None if name in layout.taken_as_found else reason._replace(text=reason.text + also)


def _compare_exchange(exchange: ToExchange, reason: CloseReason) -> Comparison:
    """Accept an exchange that differs from its declaration, unless it has another standard type."""
    if (yield _frames.find_exchange(exchange.name)):
        return reason
    for durable, kind in itertools.product((True, False), EXCHANGE_TYPES):
        if (yield _frames.declare_exchange(exchange.name, kind, durable=durable)) is None:
            return None if kind == exchange.type else reason
    log.info("The exchange %r differs, and is used as it is: %s", exchange.name, reason.text)
    return None


def _asks_nothing(spec: QueueSpec) -> bool:
    return spec.limit is spec.max_bytes is spec.partitions is None and not spec.arguments


def _limits(spec: QueueSpec) -> dict[str, Any]:
    limits = {"x-max-length": spec.limit, "x-max-length-bytes": spec.max_bytes}
    return {name: value for name, value in limits.items() if value is not None}


def _dead_letters_to(queue: str) -> dict[str, Any]:
    return {_DEAD_EXCHANGE: "", _DEAD_KEY: queue}


def _rejects_when_full(spec: QueueSpec) -> bool:
    return str(spec.arguments.get("x-overflow")).startswith("reject-publish")
