"""Listing, replaying and discarding dead letters, and deleting what holds them."""

import contextlib
import json
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import Any, Literal, TypeAlias, cast

from actors import headers as reserved
from actors import model
from actors.connection import AdminConnection
from actors.messages import Replayed
from actors.model import TOPIC, Message, Outgoing, QueueSpec, Target, ToDead, ToExchange, ToQueue
from actors.ports import (
    UNBOUNDED,
    AdminOperation,
    BrokerClient,
    Delete,
    LetterFilter,
    ListDead,
    MoveDead,
    Unbind,
)
from actors.promise import Deadline, Failure, Promise, wait_for_all
from actors.supervision import Setback
from eventbus import _validation as checks
from eventbus._addresses import Group, Queue
from eventbus._context import check_may_wait_for
from eventbus._errors import ConfigError, NotReady, Refused, StoreError, raise_problems
from eventbus._event import DeadLetter
from eventbus._executors.decode import Decoding, EventDecoder
from eventbus._runtime import Core
from eventbus._runtime.queues import ResolvedQueue
from eventbus._runtime.runtime import BusState

OUTBOX = QueueSpec("group", "$outbox")
"""The group `$outbox`, whose dead letters are the stored events that a broker refused."""
_ADDRESS = "eventbus-dead-address"
_MANDATORY = "eventbus-dead-mandatory"
_TIMEOUT = 300.0
_BROKER_REMOVED = Failure(
    "refused",
    "a letter with the same id is for a broker or connector that this bus no longer has. "
    "Add that again, or discard the id.",
)
_Location: TypeAlias = tuple[BrokerClient, QueueSpec]


def dead_letter(local: BrokerClient, broker: str, outgoing: Outgoing, failure: Failure) -> Promise:
    """Keep in the store an event that the broker refused, with where it was going."""
    target, message, stored = model.undelayed(outgoing.target), outgoing.message, Promise()
    address: list[object] = [broker]
    if isinstance(target, ToExchange):
        address += ["exchange", *target]
    elif isinstance(target, ToQueue):
        address += ["queue", target.queue.name]
    if isinstance(delayed := outgoing.target, model.Delayed):
        address[1:] = "delayed", delayed.due, delayed.scope, address[1:]
    cause = model.DeadLetterCause("refused", failure.text)
    letter = reserved.as_dead(message, OUTBOX.name, cause, 0)
    where = {_ADDRESS: json.dumps(address), _MANDATORY: outgoing.mandatory}
    letter = letter._replace(headers=letter.headers.update(where))
    local.producer.put(Outgoing(ToDead(OUTBOX), letter, stored), UNBOUNDED)
    return stored


def letter_filter(ids: object, reason: Any, error: Any, since: object) -> LetterFilter:
    """Check the arguments that choose dead letters. Raises `ConfigError`."""
    problems = [] if reason is None else checks.choice("reason", reason, reserved.REASONS)
    if not isinstance(error, str | None) or error == "":  # Empty text would match every letter.
        problems.append(f"error must be text that the error contains, and is {error!r}.")
    if not isinstance(since, datetime | None):
        problems.append(
            "since must be a datetime, such as datetime.now(UTC) - timedelta(hours=1), "
            f"and is {since!r}."
        )
    raise_problems(problems)
    try:
        moment = since.timestamp() if isinstance(since, datetime) else None
    except (ValueError, OverflowError):
        raise ConfigError(f"since is out of range: {since!r}. Give it a time zone.") from None
    return LetterFilter(None if ids is None else _ids(ids), reason, error, moment)


class DeadLetters:
    """Performs a bus's operations on dead letters. Each blocks until the brokers answer."""

    def __init__(self, core: Core) -> None:
        self._runtime = core.runtime
        self._subscriber = core.subscriber
        self.outbox: Callable[[], Sequence[ResolvedQueue]] = tuple
        """Gives the database's outbox queues, if any. Their dead letters count as `OUTBOX`'s."""
        self._decoder = EventDecoder(Decoding(known=(core.runtime.codec,), lenient=True))

    def list(self, group: object, limit: int, only: LetterFilter) -> Sequence[DeadLetter]:
        """The oldest dead letters of a group: those in memory, then those in its retry stores."""
        raise_problems(checks.whole("limit", limit))
        name, found = self.find(group)
        letters = [*filter(only.matches, [*self._subscriber.dead_letters.get(name, ())])]
        for broker, queue in self._retry_stores(name, found):
            letters += self.perform(broker, ListDead(queue, limit, only))
        queues = [resolved.queue for resolved in found] or self._queues_of(name)
        return [self._letter(name, message, queues) for message in letters[:limit]]

    def move(self, group: object, only: LetterFilter, action: Literal["replay", "discard"]) -> int:
        """Replay or discard the chosen dead letters. Returns how many."""
        name, found = self.find(group)
        retry_stores = self._retry_stores(name, found)
        moved = self._move_in_memory(name, only, action)
        for broker, queue in retry_stores:
            if queue == OUTBOX and action == "replay":
                moved += self._resend(only)
            else:
                moved += self.perform(broker, MoveDead(queue, action, only))
        return moved

    def delete(self, address: object) -> None:
        """Delete a queue or a group, on its brokers and in their retry stores."""
        self._runtime.check_open()
        for resolved in self._subscriber.dedicated(address, "delete"):
            if not resolved.queue.owned:
                raise ConfigError(f"{resolved.queue.name!r} has declare=False: it is not ours.")
            wait_for_all(self._subscriber.undeclare(resolved), 5)
            queues = dict.fromkeys(resolved.brokers, resolved.queue)
            queues.update(self._retry_queues(resolved))
            for broker, queue in queues.items():
                self.perform(broker, Delete(queue))

    def find(self, group: object) -> tuple[str, Sequence[ResolvedQueue]]:
        """A group's name and queues. A transient subscription has none."""
        runtime, subscriber = self._runtime, self._subscriber
        if runtime.state is not BusState.STOPPING:
            runtime.check_open()
        if isinstance(group, Queue | Group):
            return group.name, subscriber.dedicated(group, "dead_letters")
        raise_problems(checks.name("group", group))
        if (name := str(group)) == OUTBOX.name:
            return name, [ResolvedQueue((runtime.brokers.local,), OUTBOX), *self.outbox()]
        found = [one for one in subscriber.registry.known.copy().values() if one.queue.name == name]
        if found or name in subscriber.dead_letters:
            return name, found
        brokers, unprefixed = runtime.brokers.locate(name)
        return name, [ResolvedQueue(brokers, QueueSpec("group", unprefixed))]

    def _queues_of(self, subscription: str) -> Sequence[QueueSpec]:
        control = self._subscriber.controls.get(subscription)
        spec = None if control is None else self._runtime.plan.subscriptions.get(control.key)
        return [consumer.queue for consumer in spec.consumers] if spec else ()

    def _retry_queues(self, resolved: ResolvedQueue) -> Sequence[_Location]:
        return [self._runtime.brokers.retry_queue(one, resolved.queue) for one in resolved.brokers]

    def _retry_stores(self, name: str, queues: Iterable[ResolvedQueue]) -> Sequence[_Location]:
        """The brokers and queues that keep these queues' dead letters, without repeats."""
        locations = (one for resolved in queues for one in self._retry_queues(resolved))
        found = {(broker.name, queue.name): (broker, queue) for broker, queue in locations}
        for broker, queue in found.values():
            if not queue.owned or not broker.transport.features.dead_letters:
                raise ConfigError(f"The dead letters of {name!r} are with its owner. Look there.")
        return tuple(found.values())

    def perform(self, broker: BrokerClient, operation: AdminOperation) -> Any:
        """Do an operation, and wait for its result. Raises `NotReady` or `StoreError`."""
        if isinstance(operation, Delete | MoveDead | Unbind):
            check_may_wait_for([broker], "This call")
        if broker.in_process and self._runtime.brokers.stored:
            self._runtime.started()
        try:
            return AdminConnection(broker.transport, operation).perform(_TIMEOUT)
        except Setback as setback:
            if broker.in_process:
                self._runtime.check_open()
                raise StoreError(str(setback)) from None
            queue = getattr(operation, "queue", None)
            what = "The queues" if queue is None else repr(queue.name)
            raise NotReady(f"{what} cannot be reached: {setback}") from None

    def _move_in_memory(self, name: str, only: LetterFilter, action: str) -> int:
        if not (letters := self._subscriber.dead_letters.get(name)):
            return 0
        control = self._subscriber.controls.get(name)
        if action == "replay" and control is None:
            raise ConfigError(f"{name!r} was unsubscribed, so nothing can take its dead letters.")
        moved = []
        for message in letters.copy():
            id = None if only.ids is None else self._decoder.detached(message).id
            if only.matches(message._replace(id=id)):
                with contextlib.suppress(ValueError):
                    letters.remove(message)
                    moved.append(reserved.replayed(message))
        if action == "replay" and control is not None and moved:
            control.send(Replayed(tuple(moved)))
        return len(moved)

    def _resend(self, only: LetterFilter) -> int:
        """Publish the outbox's dead letters again, and discard those that a broker confirms."""
        local, sent, skipped = self._runtime.brokers.local, {}, set()
        for letter in (letters := self.perform(local, ListDead(OUTBOX, UNBOUNDED, only))):
            name, *address = json.loads(letter.headers[_ADDRESS])
            broker = self._runtime.client(name)
            if broker is not None:
                headers = letter.headers.remove(_ADDRESS).discard(_MANDATORY)
                message = reserved.replayed(letter._replace(headers=headers))._replace(attempt=0)
                mandatory = bool(letter.headers.get(_MANDATORY))
                outgoing = Outgoing(_target(address), message, Promise(), mandatory)
                sent[outgoing.promise] = letter.id
                broker.producer.put(outgoing, UNBOUNDED)
            else:
                skipped.add(letter.id)
        deadline = Deadline(_TIMEOUT)
        outcomes = [(id, wait_for_all([promise], deadline)) for promise, id in sent.items()]
        failed = {id: outcome for id, outcome in outcomes if outcome is not True}
        # Letters are discarded by id, which would take one that was skipped along with its copy.
        failed |= dict.fromkeys(skipped.intersection(sent.values()), _BROKER_REMOVED)
        safe = frozenset(sent.values()) - failed.keys()
        moved = int(self.perform(local, MoveDead(OUTBOX, "discard", only._replace(ids=safe))))
        if failed:
            why = next(iter(failed.values()))
            text = why.text if isinstance(why, Failure) else "the broker is away"
            confirmed = sum(outcome is True for _, outcome in outcomes)
            left = checks.counted(sum(letter.id in failed for letter in letters), "dead letter")
            raise Refused(f"The replay sent {confirmed} and left {left}: {text}")
        return moved

    def _letter(self, group: str, message: Message, queues: Sequence[QueueSpec]) -> DeadLetter:
        has_topic = "/" in message.topic and _has_topic(message, queues)
        return self._decoder.dead_letter(group, message, has_topic=has_topic)


def _has_topic(letter: Message, queues: Sequence[QueueSpec]) -> bool:
    """Whether a dead letter was sent to a topic, and not to a queue or an exchange's key."""
    if OUTBOX in queues and _ADDRESS in letter.headers:
        return model.undelayed(_target(json.loads(letter.headers[_ADDRESS])[1:])) is TOPIC
    return not any(
        queue.name == letter.topic or any(binding.exchange for binding in queue.bindings)
        for queue in queues
    )


def _ids(given: Any) -> frozenset[str]:
    ids = list(given) if hasattr(given, "__iter__") and not isinstance(given, str) else [given]
    for one in ids:
        if not isinstance(one, str):
            raise ConfigError(
                f"ids must be a list of events' ids, such as [letter.event.id], and holds {one!r}. "
                "Events without an id can only be moved all at once."
            )
    return frozenset(ids)


def _target(address: Sequence[Any]) -> Target:
    """The target that `dead_letter` wrote into a header."""
    match address:
        case ["exchange", name, kind]:
            return ToExchange(name, kind)
        case ["queue", name]:
            return ToQueue(QueueSpec("queue", name, owned=False))
        case ["delayed", due, scope, final]:
            return model.Delayed(cast(Any, _target(final)), due, scope=scope)
    return TOPIC
