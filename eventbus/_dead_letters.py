"""Listing, replaying and discarding dead letters, and deleting what holds them."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Sequence
from typing import Any, Literal, get_args

from actors import headers as reserved_headers
from actors import promise as promises
from actors.connection import AdminConnection
from actors.messages import Replayed
from actors.model import (
    TOPIC,
    DeadLetterCause,
    Message,
    Outgoing,
    QueueSpec,
    Reason,
    Target,
    ToDead,
    ToExchange,
    ToQueue,
)
from actors.ports import UNBOUNDED, AdminOperation, BrokerClient, Delete, ListDead, MoveDead
from actors.promise import Deadline, Failure, wait_for_all
from actors.supervision import Setback
from eventbus import _validation as checks
from eventbus._addresses import Group, Queue
from eventbus._errors import ConfigError, NotReady, Refused, StoreError, raise_problems
from eventbus._event import DeadLetter
from eventbus._executors.decode import Decoding, EventDecoder
from eventbus._runtime import Core
from eventbus._runtime.queues import ResolvedQueue
from eventbus._runtime.runtime import BusState
from eventbus._validation import counted

OUTBOX = QueueSpec("group", "$outbox")
"""Its dead letters are the stored events that a broker refused."""
_ADDRESS = "eventbus-dead-address"
_MANDATORY = "eventbus-dead-mandatory"
_TIMEOUT = 300.0


def dead_letter(
    local: BrokerClient, broker: str, outgoing: Outgoing, failure: Failure
) -> promises.Promise:
    """Keep in the store an event that the broker refused, with where it was going."""
    target, message, stored = outgoing.target, outgoing.message, promises.Promise()
    address: list[object] = [broker]
    if isinstance(target, ToExchange):
        address += ["exchange", *target]
    elif isinstance(target, ToQueue):
        address += ["queue", target.queue.name]
    letter = reserved_headers.as_dead(
        message, OUTBOX.name, DeadLetterCause("refused", failure.text), 0
    )
    where = {_ADDRESS: json.dumps(address), _MANDATORY: outgoing.mandatory}
    letter = letter._replace(headers=letter.headers.update(where))
    local.producer.put(Outgoing(ToDead(OUTBOX), letter, stored), UNBOUNDED)
    return stored


class DeadLetters:
    """The calls of a bus on dead letters. Each blocks until the brokers have answered."""

    def __init__(self, core: Core) -> None:
        self._runtime = core.runtime
        self._subscriber = core.subscriber
        self._decoder = EventDecoder(Decoding(known=(core.runtime.codec,), lenient=True))

    def list(self, group: object, limit: int) -> Sequence[DeadLetter]:
        """Do `Bus.dead_letters`."""
        raise_problems(checks.whole("limit", limit))
        name, found = self._find(group)
        letters = [*self._subscriber.dead_letters.get(name, ())]
        for broker, queue in self._retry_stores(name, found):
            letters += self._perform(broker, ListDead(queue, limit))
        queues = [resolved.queue for resolved in found] or self._sources_of(name)
        return [self._letter(name, message, queues) for message in letters[:limit]]

    def move(
        self, group: object, ids: Iterable[str] | None, action: Literal["replay", "discard"]
    ) -> int:
        """Do `Bus.replay` and `Bus.discard`."""
        wanted = None if ids is None else _ids(ids)
        name, found = self._find(group)
        retry_stores = self._retry_stores(name, found)
        if name == OUTBOX.name and action == "replay":
            return self._resend(wanted)
        moved = self._move_in_memory(name, wanted, action)
        operations = (
            self._perform(broker, MoveDead(queue, action, wanted)) for broker, queue in retry_stores
        )
        return moved + int(sum(operations))

    def delete(self, address: object) -> None:
        """Do `Bus.delete`."""
        self._runtime.check_open()
        for resolved in self._subscriber.dedicated(address, "delete"):
            if not resolved.queue.owned:
                raise ConfigError(f"{resolved.queue.name!r} has declare=False: it is not ours.")
            wait_for_all(self._subscriber.undeclare(resolved), 5)
            queues = dict.fromkeys(resolved.brokers, resolved.queue)
            queues.update(
                self._runtime.brokers.retry_queue(broker, resolved.queue)
                for broker in resolved.brokers
            )
            for broker, queue in queues.items():
                self._perform(broker, Delete(queue))

    def _find(self, group: object) -> tuple[str, Sequence[ResolvedQueue]]:
        """A group's name and queues. A transient subscription has none."""
        runtime, subscriber = self._runtime, self._subscriber
        if runtime.state is not BusState.STOPPING:
            runtime.check_open()
        if isinstance(group, Queue | Group):
            name, found = group.name, subscriber.dedicated(group, "dead_letters")
        else:
            raise_problems(checks.name("group", group))
            name = str(group)
            known = subscriber.registry.known.copy().values()
            found = tuple(resolved for resolved in known if resolved.queue.name == name)
            if name == OUTBOX.name:
                found = (ResolvedQueue((runtime.brokers.local,), OUTBOX),)
            elif not found and name not in subscriber.dead_letters:
                where, rest = runtime.brokers.locate(name)
                found = (ResolvedQueue(where, QueueSpec("group", rest)),)
        return name, found

    def _sources_of(self, subscription: str) -> Sequence[QueueSpec]:
        control = self._subscriber.controls.get(subscription)
        spec = None if control is None else self._runtime.plan.subscriptions.get(control.key)
        return [consumer.queue for consumer in spec.consumers] if spec else ()

    def _retry_stores(
        self, name: str, queues: Iterable[ResolvedQueue]
    ) -> Sequence[tuple[BrokerClient, QueueSpec]]:
        """Where the dead letters of these queues are."""
        found = {
            (retry_store.name, there.name): (retry_store, there)
            for brokers, queue in queues
            for retry_store, there in (
                self._runtime.brokers.retry_queue(broker, queue) for broker in brokers
            )
        }
        for broker, queue in found.values():
            if not queue.owned or not broker.transport.features.dead_letters:
                raise ConfigError(f"The dead letters of {name!r} are with its owner. Look there.")
        return tuple(found.values())

    def _perform(self, broker: BrokerClient, operation: AdminOperation) -> Any:
        if broker.in_process and self._runtime.brokers.stored:
            self._runtime.started()
        try:
            return AdminConnection(broker.transport, operation).perform(_TIMEOUT)
        except Setback as setback:
            if broker.in_process:
                self._runtime.check_open()
                raise StoreError(str(setback)) from None
            raise NotReady(f"{operation.queue.name!r} cannot be reached: {setback}") from None

    def _move_in_memory(self, name: str, ids: frozenset[str] | None, action: str) -> int:
        letters, control = (
            self._subscriber.dead_letters.get(name),
            self._subscriber.controls.get(name),
        )
        if not letters:
            return 0
        if action == "replay" and control is None:
            raise ConfigError(f"{name!r} was unsubscribed, so nothing can take its dead letters.")
        moved = []
        for message in letters.copy():
            if ids is None or self._decoder.detached(message).id in ids:
                with contextlib.suppress(ValueError):
                    letters.remove(message)
                    moved.append(reserved_headers.replayed(message))
        if action == "replay" and control is not None and moved:
            control.send(Replayed(tuple(moved)))
        return len(moved)

    def _resend(self, ids: frozenset[str] | None) -> int:
        local, sent = self._runtime.brokers.local, {}
        for letter in self._perform(local, ListDead(OUTBOX, UNBOUNDED)):
            name, *address = json.loads(letter.headers[_ADDRESS])
            broker = self._runtime.client(name)
            if broker is not None and (ids is None or letter.id in ids):
                headers = letter.headers.remove(_ADDRESS).discard(_MANDATORY)
                message = reserved_headers.replayed(letter._replace(headers=headers))._replace(
                    attempt=0
                )
                mandatory = bool(letter.headers.get(_MANDATORY))
                sent[promise := promises.Promise()] = letter.id
                broker.producer.put(
                    Outgoing(_target(address), message, promise, mandatory), UNBOUNDED
                )
        deadline = Deadline(_TIMEOUT)
        outcomes = {promise: wait_for_all([promise], deadline) for promise in sent}
        failed = {sent[t]: outcome for t, outcome in outcomes.items() if outcome is not True}
        safe = frozenset(sent.values()) - failed.keys()
        moved = int(self._perform(local, MoveDead(OUTBOX, "discard", safe)))
        if failed:
            why = next(iter(failed.values()))
            text = why.text if isinstance(why, Failure) else "the broker is away"
            raise Refused(
                f"The replay sent {moved} and left {counted(len(failed), 'dead letter')}: {text}"
            )
        return moved

    def _letter(self, group: str, message: Message, queues: Sequence[QueueSpec]) -> DeadLetter:
        cause, has_topic = message.headers, "/" in message.topic and _has_topic(message, queues)
        event = self._decoder.detached(reserved_headers.replayed(message), has_topic=has_topic)
        reason = cause.get(reserved_headers.DEAD_REASON)
        return DeadLetter(
            event,
            group,
            reason if reason in get_args(Reason) else "failed",  # type: ignore[arg-type]
            str(cause.get(reserved_headers.DEAD_ERROR, "")),
            reserved_headers.count(cause.get(reserved_headers.DEAD_ATTEMPTS)),
        )


def _has_topic(letter: Message, queues: Sequence[QueueSpec]) -> bool:
    """Whether it went to a topic. A queue's name or an exchange's key is shown as it is."""
    if OUTBOX in queues:
        return _target(json.loads(letter.headers[_ADDRESS])[1:]) is TOPIC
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
    match address:
        case ["exchange", name, kind]:
            return ToExchange(name, kind)
        case ["queue", name]:
            return ToQueue(QueueSpec("queue", name, owned=False))
        case _:
            return TOPIC
