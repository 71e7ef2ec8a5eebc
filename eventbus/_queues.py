"""Asking the brokers what their groups and queues hold, and removing a group's pattern."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from actors.model import Binding, QueueSpec
from actors.ports import BrokerClient, Inspect, QueueInfo, Unbind
from actors.promise import wait_for_all
from eventbus._addresses import Group
from eventbus._dead_letters import OUTBOX, DeadLetters
from eventbus._errors import BusError, ConfigError
from eventbus._options import SubscribeOptions
from eventbus._runtime import Core
from eventbus._runtime.queues import ResolvedQueue
from eventbus._topics import parse_pattern

_Answers = dict[BrokerClient, dict[str, QueueInfo] | BusError | TimeoutError]
"""For each broker, the `QueueInfo` of its queues by their names there, or its error."""


class _QueueOnBroker(NamedTuple):
    """One queue on one broker."""

    broker: BrokerClient
    queue: QueueSpec


class QueueAdmin:
    """Performs a bus's operations on whole queues. Each blocks until the brokers answer."""

    def __init__(self, core: Core, dead_letters: DeadLetters) -> None:
        self._runtime = core.runtime
        self._subscriber = core.subscriber
        self._dead_letters = dead_letters

    def inspect(self, group: object) -> QueueInfo:
        """Do `Bus.inspect`."""
        name, found = self._dead_letters.find(group)
        if not found:  # A transient subscription, of which only the dead letters are kept by name.
            return QueueInfo(name, dead=len(self._subscriber.dead_letters.get(name, ())))
        locations = _locations(found)
        answers = self._ask(locations, survey=False)
        _raise_failure(answers.values())
        if (info := self._combine(name, locations, answers)) is not None:
            return info
        if name == OUTBOX.name:
            return QueueInfo(name, 0, 0, 0, 0, ())
        if any(one.identity in self._subscriber.registry.known for one in found) and all(
            location.broker.in_process for location in locations
        ):
            self._runtime.started()  # Its queue is made when the bus starts.
        raise LookupError(_unknown(name))

    def survey(self, *, counts_only: bool = False) -> list[QueueInfo]:
        """Do `Bus.queues`. With `counts_only`, brokers that are away or have none are left out."""
        brokers, known = self._runtime.brokers, dict[str, list[_QueueOnBroker]]()
        outboxes = self._dead_letters.find(OUTBOX.name)[1]
        for resolved in self._subscriber.registry.known.copy().values():
            if resolved not in outboxes:
                known.setdefault(resolved.queue.name, []).extend(_locations([resolved]))
        known[OUTBOX.name] = _locations(outboxes)
        locations = [location for each in known.values() for location in each]
        answers = self._ask(locations, survey=True, counts_only=counts_only)
        if not counts_only:
            _raise_failure(answers[broker] for broker in brokers.main)
        # Add the other queues of a store or a database, by the names that `dead_letters` takes.
        seen = {
            (one.broker, one.queue.name) for one in (*locations, *map(self._retry_store, locations))
        }
        for main in brokers.main:
            listed = self._retry_store(_QueueOnBroker(main, OUTBOX)).broker
            for name in held if isinstance(held := answers[listed], dict) else ():
                if (listed, name) not in seen:
                    known.setdefault(name, []).append(
                        _QueueOnBroker(main, QueueSpec("group", name))
                    )
        found = (self._combine(name, known[name], answers) or QueueInfo(name) for name in known)
        shown = (i for i in found if i.waiting or i.dead or not i.name.startswith(OUTBOX.name))
        return sorted(shown, key=lambda info: info.name)

    def unbind(self, group: object, pattern: object) -> None:
        """Do `Bus.unbind`."""
        self._runtime.check_open()
        if not isinstance(pattern, str | type):
            raise ConfigError(f"unbind takes one pattern, such as 'orders.#', not {pattern!r}.")
        name, _ = self._dead_letters.find(group)
        (resolved,) = self._subscriber.locate(pattern, SubscribeOptions(group=name)).queues
        (binding,) = resolved.queue.bindings
        with self._runtime.lock:
            known = self._subscriber.registry.known.get(resolved.identity)
            if known is None or binding not in known.queue.bindings:
                known = None
            elif self._subscriber.registry.in_use(resolved.identity):
                raise ConfigError(
                    f"A subscription of this bus to {name!r} has the pattern {binding.key!r}, and "
                    "would bind it again at a reconnect. Subscribe without it first."
                )
        if known is not None:
            self._forget(known, binding)
        for broker in resolved.brokers:
            try:
                self._dead_letters.perform(broker, Unbind(resolved.queue, binding.key))
            except LookupError:
                raise LookupError(_unknown(name)) from None

    def _forget(self, known: ResolvedQueue, binding: Binding) -> None:
        """Take a binding out of what this bus remembers and declares, or it would come back."""
        subscriber, locate = self._subscriber, self._runtime.brokers.locate
        declared = cast(Group | None, subscriber.declared.get(known.identity))
        wait_for_all(subscriber.undeclare(known), 5)
        rest = tuple(one for one in known.queue.bindings if one != binding)
        with self._runtime.lock:
            subscriber.registry.note(known._replace(queue=known.queue._replace(bindings=rest)))
        if declared is not None:
            texts = [declared.pattern] if isinstance(declared.pattern, str) else declared.pattern
            gone = known.brokers, binding.key
            kept = [t for t in texts if (locate(t)[0], parse_pattern(locate(t)[1])) != gone]
            if kept:
                subscriber.declare([replace(declared, pattern=kept)])()

    def _retry_store(self, location: _QueueOnBroker) -> _QueueOnBroker:
        return _QueueOnBroker(*self._runtime.brokers.retry_queue(*location))

    def _ask(
        self, locations: Sequence[_QueueOnBroker], *, survey: bool, counts_only: bool = False
    ) -> _Answers:
        """Inspect these queues and their retry stores, with one operation for each broker."""
        brokers = self._runtime.brokers
        delays: dict[tuple[str, str], set[float]] = {}
        for spec in self._runtime.plan.subscriptions.values():
            for one in spec.consumers:
                if one.queue.dedicated and one.queue.consume and not one.queue.dead:
                    delays.setdefault((one.broker, one.queue.name), set()).update(one.queue.delays)
        listed = (self._retry_store(_QueueOnBroker(main, OUTBOX)).broker for main in brokers.main)
        asked: dict[BrokerClient, dict[str, QueueSpec]]
        asked = {broker: {} for broker in (*brokers.main, *listed) if survey}
        for broker, queue in (*locations, *map(self._retry_store, locations)):
            own = delays.get((broker.name, queue.name))
            queue = queue._replace(consume=own is not None, delays=tuple(own or ()))
            asked.setdefault(broker, {})[queue.name] = queue
        answers: _Answers = {}
        for broker, queues in asked.items():
            features, answers[broker] = broker.transport.features, {}
            lists = features.in_process or features.database
            if counts_only and not (features.counts and (queues or lists)):
                continue
            operation = Inspect(tuple(queues.values()), survey)
            try:
                found = self._dead_letters.perform(broker, operation)
                answers[broker] = {info.name: info for info in found}
            except (BusError, TimeoutError) as error:
                answers[broker] = error
        return answers

    def _combine(
        self, name: str, locations: Iterable[_QueueOnBroker], answers: _Answers
    ) -> QueueInfo | None:
        """Sum the brokers' answers for one name. None if no broker has that queue."""
        parts, stores = [], {}
        for location in locations:
            store = self._retry_store(location)
            if (info := _answer(location, answers)) is not None:
                parts.append(info)
            if (kept := _answer(store, answers)) is not None:
                stores[store.broker, store.queue.name] = kept
        if not parts and not stores:
            return None
        patterns = [info.patterns for info in parts if info.patterns is not None]
        return QueueInfo(
            name,
            waiting=_total(info.waiting for info in parts),
            retrying=_total(info.retrying for info in stores.values()),
            dead=_total(info.dead for info in stores.values()),
            consumers=_total(info.consumers for info in parts),
            patterns=tuple(sorted(set[str]().union(*patterns))) if patterns else None,
            oldest=max((info.oldest for info in parts if info.oldest is not None), default=None),
        )


def _locations(queues: Iterable[ResolvedQueue]) -> list[_QueueOnBroker]:
    return [_QueueOnBroker(broker, one.queue) for one in queues for broker in one.brokers]


def _answer(location: _QueueOnBroker, answers: _Answers) -> QueueInfo | None:
    found = answers[location.broker]
    return found.get(location.queue.name) if isinstance(found, dict) else None


def _raise_failure(answers: Iterable[object]) -> None:
    for answer in answers:
        if isinstance(answer, Exception):
            raise answer


def _total(counts: Iterable[int | None]) -> int | None:
    told = [count for count in counts if count is not None]
    return sum(told) if told else None


def _unknown(name: str) -> str:
    return f"There is no group or queue named {name!r}. Check the name, and the broker's URL."
