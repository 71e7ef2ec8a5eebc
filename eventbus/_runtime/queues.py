"""Which queue an address stands for, and the registry of the queues that a bus knows."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from actors.model import EMPTY, Binding, QueueSpec, ToExchange
from actors.ports import BrokerClient
from eventbus import _validation as checks
from eventbus._addresses import GLOBAL_DLQ, Exchange, Group, Queue
from eventbus._errors import ConfigError, raise_problems
from eventbus._executors.decode import Pattern
from eventbus._options import SubscribeOptions
from eventbus._runtime.brokers import BrokerRegistry, is_system
from eventbus._topics import is_slashed, parse_pattern

Identity = tuple[str, str]
"""The key of a group or a queue: the name of its first broker, and its own name."""


class ResolvedQueue(NamedTuple):
    """A queue's spec, with the brokers that each have such a queue."""

    brokers: tuple[BrokerClient, ...]
    queue: QueueSpec

    @property
    def identity(self) -> Identity:
        """The key that is equal for two addresses of the same group or queue."""
        return self.brokers[0].name, self.queue.name

    def check(self) -> None:
        """Raise `ConfigError` if a broker cannot provide the queue as it is specified."""
        problems = [p for one in self.brokers for p in one.transport.queue_problems(self.queue)]
        raise_problems(problems + (self._partition_problems() if self.queue.partitions else []))

    def _partition_problems(self) -> list[str]:
        queue, features = self.queue, self.brokers[0].transport.features
        wrong = {
            f"{queue.name!r} cannot have partitions: its broker has nothing that locks one for a "
            "member. They work on RabbitMQ over amqp://, on PostgreSQL, on SQLite and in this "
            "process. Here, use one member with key=.": not features.partitions,
            f"{queue.name!r} cannot have partitions on several brokers, as each would choose its "
            "own owners. Use one, with failover hosts.": len(self.brokers) > 1,
            f"{queue.name!r} cannot have partitions, as they need queues of the bus's own making. "
            "Leave out declare=False and arguments.": not queue.owned or queue.arguments,
            f"{queue.name!r} cannot have both partitions and a limit, which would take events out "
            "of the middle of a key's order. Leave out limit, max_bytes and overflow.": (
                queue.limit or queue.max_bytes or queue.overflow
            ),
        }
        return [problem for problem, found in wrong.items() if found]


class ResolvedAddress(NamedTuple):
    """The queues and patterns that an address to subscribe to stands for."""

    queues: tuple[ResolvedQueue, ...]
    patterns: tuple[Pattern, ...]
    label: str
    """The name for a subscription to this address, before any number is added."""


def resolve_queue(queue: Queue, brokers: BrokerRegistry) -> ResolvedQueue:
    """Resolve a `Queue` to its brokers and spec, for publishers and subscribers alike."""
    where, name = brokers.locate(queue.name)
    spec = QueueSpec(
        "queue",
        name,
        limit=queue.limit,
        max_bytes=queue.max_bytes,
        overflow="dead_letter" if queue.limit or queue.max_bytes else None,
        owned=bool(queue.declare),
        arguments=EMPTY.update(queue.arguments) if queue.arguments else EMPTY,
    )
    return ResolvedQueue(where, spec)


def locate(
    address: object, options: SubscribeOptions, brokers: BrokerRegistry, bus_name: str | None
) -> ResolvedAddress:
    """Resolve an address. Raises `ConfigError` if it is wrong, or does not suit the options."""
    if isinstance(address, Queue | Group) and (options.group or options.persist is False):
        raise ConfigError(
            f"A {type(address).__name__} is dedicated, and has a name of its own. "
            "Leave out group and persist."
        )
    if isinstance(address, Queue):
        where, queue = resolve_queue(address, brokers)
        limited = _limited(
            ResolvedQueue(where, queue._replace(partitions=options.partitions)), options
        )
        return ResolvedAddress((limited,), (), address.name)
    if isinstance(address, Exchange):
        where, name = brokers.locate(address.name)
        match = EMPTY.update(address.match) if address.match else EMPTY
        bound = {where: [Binding(address.key, ToExchange(name, address.type), match)]}
        patterns: tuple[Pattern, ...] = ()
        label = f"{address.name}:{address.key}".removesuffix(":")
    else:
        texts = _texts(address.pattern if isinstance(address, Group) else address)
        bound, patterns = _bind(texts, brokers)
        label = ",".join(texts)
    queue = QueueSpec("transient", label[:60], retained=bool(options.retained))
    if group := _group_name(address, options, label, bus_name):
        if (brokers.system,) in bound:
            raise ConfigError("The topics $bus.# are never kept. Leave out group and persist.")
        queue = queue._replace(kind="group", name=group)
    if isinstance(address, Group) and (address.limit or address.max_bytes):
        queue = queue._replace(
            limit=address.limit, max_bytes=address.max_bytes, overflow="dead_letter"
        )
    if (partitions := _partitions(address, options)) is not None:
        if not group:
            raise ConfigError("The members of a group share its partitions. Give group= as well.")
        if len(bound) > 1:
            raise ConfigError("A partitioned group is on one broker. Give each connector its own.")
        queue = queue._replace(partitions=partitions)
    queues = (ResolvedQueue(where, queue._replace(bindings=tuple(b))) for where, b in bound.items())
    return ResolvedAddress(tuple(_limited(one, options) for one in queues), patterns, queue.name)


def _texts(address: object) -> list[str]:
    texts = list(address) if isinstance(address, list | tuple) else [address]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise ConfigError(
            "The address must be a pattern such as 'orders.#', a class with a @topic, a list of "
            f"those, a Queue, a Group or an Exchange, and is {address!r}."
        )
    if GLOBAL_DLQ in texts:
        raise ConfigError(f"{GLOBAL_DLQ!r} can only be subscribed to, by itself and with no group.")
    return [str.__str__(text) for text in dict.fromkeys(texts)]


def _bind(
    texts: Sequence[str], brokers: BrokerRegistry
) -> tuple[dict[tuple[BrokerClient, ...], list[Binding]], tuple[Pattern, ...]]:
    bound: dict[tuple[BrokerClient, ...], list[Binding]] = {}
    patterns: list[Pattern] = []

    def bind(text: str) -> None:
        where, rest = brokers.locate(text)
        dotted = parse_pattern(rest)
        bindings = bound.setdefault((brokers.system,) if is_system(dotted) else where, [])
        if Binding(dotted) not in bindings:
            bindings.append(Binding(dotted))
        patterns.append(Pattern(dotted, is_slashed(rest), text))

    raise_problems(p for text in texts for p in checks.caught(lambda: bind(text)))  # noqa: B023
    return bound, tuple(patterns)


def _group_name(
    address: object, options: SubscribeOptions, label: str, bus_name: str | None
) -> str | None:
    if isinstance(address, Group):
        return address.name
    if options.group is not None or not options.persist:
        return options.group
    if bus_name is None:
        raise ConfigError(
            "persist=True names its group after the bus, and this bus has no name. "
            "Use Bus(name='my-service'), or give group=."
        )
    raise_problems(checks.name("The group name made for persist=True", f"{bus_name}.{label}"))
    return f"{bus_name}.{label}"


def _partitions(address: object, options: SubscribeOptions) -> int | None:
    own = address.partitions if isinstance(address, Group) else None
    if own and options.partitions not in (None, own):
        raise ConfigError(f"The Group has partitions={own} already. Give just one count.")
    return own or options.partitions


def _limited(resolved: ResolvedQueue, options: SubscribeOptions) -> ResolvedQueue:
    """The queue with the subscription's `limit` and `overflow`, if its broker can keep them."""
    queue, in_process = resolved.queue, resolved.brokers[0].in_process
    limit, overflow = options.limit or queue.limit, options.overflow or queue.overflow
    if limit is None and overflow is None:
        # Announcing a change on `$bus.#` must never block on a slow subscriber.
        if any(is_system(binding.key) for binding in queue.bindings if binding.exchange is None):
            return resolved._replace(queue=queue._replace(overflow="drop_oldest"))
        return resolved
    problems = []
    if queue.limit not in (None, limit):
        problems.append(f"{queue.name!r} has limit={queue.limit} already. Give just one limit.")
    if not queue.owned:
        problems.append(f"{queue.name!r} has declare=False, so its owner sets its limit.")
    if overflow == "block" and not in_process:
        problems.append(
            "overflow='block' works in this process only: a broker cannot hold up one queue's "
            "publishers. Use 'dead_letter' or 'drop_oldest'."
        )
    elif limit is None and queue.max_bytes is None and not in_process:
        problems.append("On a broker a queue has no limit to overflow. Give limit= as well.")
    raise_problems(problems)
    overflow = overflow or ("block" if in_process else "dead_letter")
    return ResolvedQueue(resolved.brokers, queue._replace(limit=limit, overflow=overflow))


class QueueRegistry:
    """The groups and queues that a bus knows of, and whether their users agree on them.

    Its callers hold the runtime's lock.
    """

    def __init__(self) -> None:
        self.known: dict[Identity, ResolvedQueue] = {}
        """The queues that were subscribed to, declared or published to, and not deleted since."""
        self.declared: dict[Identity, str] = {}
        """The key in the Plan of each declaration."""
        self.on_change: list[Callable[[], object]] = []
        self._members: dict[Identity, set[int]] = {}

    def merge_with_known(self, resolved: ResolvedQueue, *, subscribing: bool) -> ResolvedQueue:
        """Give a queue the limits of its known namesake. Raises `ConfigError` if they disagree."""
        identity, queue = resolved.identity, resolved.queue
        if not queue.dedicated or identity not in self.known:
            return resolved
        known, in_use = self.known[identity].queue, self.in_use(identity)
        shared = in_use and subscribing and queue.kind == "group" and identity not in self.declared
        inherits = (in_use and not shared) or identity in self.declared or queue.kind == "queue"
        if inherits and queue.owned and _limits(queue) == _limits(QueueSpec(*queue[:2])):
            queue = queue._replace(**_limits(known))
        if identity in self.declared and queue.kind == "group" and queue.partitions is None:
            queue = queue._replace(partitions=known.partitions)
        if in_use or identity in self.declared:
            differences = [
                f"{field}={value!r} here and {_limits(known)[field]!r} there"
                for field, value in _limits(queue).items()
                if value != _limits(known)[field] and queue.owned and known.owned
            ]
            if (subscribing or queue.kind == "group") and queue.partitions != known.partitions:
                differences.append(
                    f"partitions={queue.partitions} here and {known.partitions} there"
                )
            if queue.kind == known.kind and set(queue.bindings) != set(known.bindings):
                here, there = ([b.key for b in one.bindings] for one in (queue, known))
                differences.append(f"the patterns are {here} here and {there} there")
            if differences:
                raise ConfigError(
                    f"{queue.name!r} is in use in this bus already, and its users share its "
                    f"events, so they must agree: {'; '.join(differences)}. Use another name."
                )
        return resolved._replace(queue=queue)

    def note(self, resolved: ResolvedQueue) -> None:
        """Remember a group or a queue."""
        old = self.known.get(resolved.identity)
        # A queue address may be a way to send to a group, which stays a group.
        if old is None or (old != resolved and old.queue.kind in ("queue", resolved.queue.kind)):
            self.known[resolved.identity] = resolved
            for callback in self.on_change:
                callback()

    def forget(self, identity: Identity) -> None:
        """Undo `note`."""
        self.known.pop(identity, None)
        for callback in self.on_change:
            callback()

    def in_use(self, identity: Identity) -> bool:
        """Whether a subscription of this bus consumes from the queue."""
        return identity in self._members

    def join(self, identity: Identity) -> int:
        """Add a member to a queue, and return its number: the lowest that is free."""
        members = self._members.setdefault(identity, set())
        members.add(member := next(n for n in itertools.count() if n not in members))
        return member

    def leave(self, identity: Identity, member: int) -> None:
        """Undo `join`."""
        self._members[identity].discard(member)
        if not self._members[identity]:
            del self._members[identity]


def _limits(queue: QueueSpec) -> dict[str, Any]:
    return {f: getattr(queue, f) for f in ("limit", "max_bytes", "overflow", "arguments")}
