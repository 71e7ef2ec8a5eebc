"""The blocking admin operations: delete a queue, and list, replay or discard its dead letters.

Deleting goes through kombu's `Queue`. Dead letters do not, because kombu would lose guarantees:

- `Queue.get` takes a round trip for each letter, and decompresses a body without limit if a header
  asks. py-amqp's parser raises on some ids, keys and headers, often the very cause of the letter.
- `Producer.publish` adds a content type and an encoding, and py-amqp writes a header of bytes as
  text, so a replayed copy would differ from its event.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from typing import cast

from actors import headers as reserved_headers
from actors.messages import ChannelHandle, Confirmed, Declined, Ended
from actors.model import Message, Outgoing, QueueSpec, ToQueue
from actors.ports import AdminOperation, Delete, ListDead, Outage, Refusal
from actors.promise import Promise
from actors.supervision import Ref, Setback
from eventbus._broker import Broker
from eventbus.transports._amqp_common import CLOSE_TIMEOUT, RETURNS
from eventbus.transports._network import Dialer
from eventbus.transports.amqp import _codec, _frames, _kombu
from eventbus.transports.amqp._connection import AmqpConnection, AmqpSession, Listener
from eventbus.transports.amqp._frames import CloseReason
from eventbus.transports.amqp._publisher import AmqpPublisher
from eventbus.transports.amqp._topology import Topology, dead_name, retry_names

_BATCH = 50
# A quorum queue's client reorders its commands once 32 of them are unanswered.
_REQUEUES_AT_ONCE = 16
_MOST_POLLS = 200


def perform(
    broker: Broker, topology: Topology, name: str, operation: AdminOperation
) -> Sequence[Message] | int:
    """Do what `Transport.perform` does, on a new connection of this name."""
    spec = operation.queue
    if isinstance(operation, Delete):
        queues = [spec.name, dead_name(spec.name)] if spec.owned else [spec.name]
        # A user's rights may name only the retry queues that are in use.
        _kombu.delete_queues(broker, name, queues, retry_names(spec.name) if spec.owned else [])
        return 0
    connection = AmqpConnection(_kombu.connect(broker, Dialer(broker), name), _raise_if_blocked)
    try:
        letters = _DeadLetterQueue(connection, spec.name)
        if isinstance(operation, ListDead):
            return letters.peek(operation.limit)
        replayer = _Replayer(connection, topology, spec) if operation.action == "replay" else None
        return letters.remove(operation.ids, replayer)
    finally:
        with contextlib.closing(connection), contextlib.suppress(Setback):
            connection.close_gracefully(time.monotonic() + CLOSE_TIMEOUT)


def _raise_if_blocked(why: str | None) -> None:
    if why:
        raise Outage(why)


class _DeadLetterQueue(Listener):
    """Goes once through the dead letters that a group has now.

    After a failure, those that were not acked go back when the connection ends.
    """

    def __init__(self, connection: AmqpConnection, group: str) -> None:
        self._connection, self._group = connection, group
        self._name = dead_name(group)
        self._fetched: dict[int, Message] = {}
        self._held: dict[int, None] = {}
        """The tags that are not acked, in order."""
        self._last_was_requeued = False
        self._found = 0
        if (channel := connection.open(self)) is None:
            raise Refusal("The broker allows too few channels. Raise its channel_max.")
        self._channel = channel
        self._left = self._found = self._count()

    def peek(self, limit: int) -> list[Message]:
        """Return the oldest letters, and leave all in their order."""
        found: list[Message] = []
        # A quorum queue puts what is requeued behind what was requeued earlier: fetch all of that.
        while self._left and (len(found) < limit or self._last_was_requeued):
            wanted = limit - len(found)
            found += list(self._fetch(wanted or _BATCH).values())[:wanted]
        self._requeue_held()
        return found

    def remove(self, ids: frozenset[str] | None, replayer: _Replayer | None) -> int:
        """Ack the letters with these ids, or all; with a replayer, once each copy is confirmed."""
        removed = 0
        while self._left:
            letters = self._fetch(_BATCH)
            chosen = {tag: one for tag, one in letters.items() if ids is None or one.id in ids}
            failures = replayer.send(list(chosen.values())) if replayer else {}
            for index, tag in enumerate(chosen):
                if index not in failures:
                    self._ack(tag)
                    removed += 1
            if failures:
                why = next(iter(failures.values()))
                raise Refusal(f"Replay stopped after {removed} events. {why}")
        self._requeue_held()
        return removed

    def on_content(self, method: bytes, properties: bytes, body: bytes) -> None:
        _, tag, _, key = _codec.envelope(method)
        message, headers, cause = _codec.parse(key, properties, body)
        self._last_was_requeued = bool(headers.get(RETURNS))
        self._held[tag] = None
        if letter := _codec.dead_letter(message, headers, cause, self._group):
            self._fetched[tag] = letter
        else:
            self._ack(tag)  # It merely expired.

    def on_closed(self, reason: CloseReason | None) -> None:
        # A missing queue holds no letters. Its reply code is that of a queue whose node is down.
        if reason and (self._found or "no queue" not in reason.text):
            raise Refusal(f"The broker refused it: {reason.text}")

    def _fetch(self, most: int) -> dict[int, Message]:
        """Get the next letters, by tag. There may be none although some are left."""
        count = min(most, self._left, _BATCH)
        self._fetched = {}
        replies = self._channel.call([_frames.get(self._name)] * count)
        self._connection.wait_for(lambda: len(replies) == count)
        self._left = self._left - count if replies[-1][:4] == _frames.GET_OK else 0
        return self._fetched

    def _ack(self, tag: int) -> None:
        del self._held[tag]
        self._connection.out.append(_frames.ack(self._channel.number, tag))

    def _requeue_held(self) -> None:
        """Requeue them in order, and wait until the broker has done so."""
        if not self._found:
            return
        ready, held = self._count(), list(self._held)
        for start in range(0, len(held), _REQUEUES_AT_ONCE):
            tags = held[start : start + _REQUEUES_AT_ONCE]
            frames = [_frames.reject(self._channel.number, tag, requeue=True) for tag in tags]
            self._connection.out.extend(frames)
            wanted = ready + len(tags)
            if not any((ready := self._count()) >= wanted for _ in range(_MOST_POLLS)):
                return  # Somebody else takes them, so their order is not ours to keep.

    def _count(self) -> int:
        """Count the ready letters on the channel of the acks and rejects, and so after those."""
        replies = self._channel.call([_frames.find_queue(self._name)])
        self._connection.wait_for(lambda: replies or self._channel.closing)
        return _frames.ready_count(replies)


class _Replayer:
    """Publishes dead letters to their queue. It never declares that: only its name may be known."""

    def __init__(self, connection: AmqpConnection, topology: Topology, spec: QueueSpec) -> None:
        self._connection = connection
        self._target = ToQueue(spec._replace(owned=False))
        self._outcomes: dict[int, str | None] = {}
        session = AmqpSession(connection, topology, lambda _: None)
        # No Channel actor takes the confirms here, so this object stands in for its reference.
        self._publisher = AmqpPublisher(session, ChannelHandle("", None, cast("Ref", self)))
        self._publisher.open_channel()

    def send(self, letters: list[Message]) -> dict[int, str]:
        """Publish a copy of each, and wait for all confirms. Returns why some failed, by index."""
        self._outcomes.clear()
        copies = map(reserved_headers.replayed, letters)
        self._publisher.publish(0, [Outgoing(self._target, copy, Promise()) for copy in copies])
        self._connection.wait_for(lambda: len(self._outcomes) == len(letters))
        return {index: text for index, text in self._outcomes.items() if text}

    def tell(self, message: object) -> None:
        """Take what the publisher has to say to its Channel."""
        if isinstance(message, Confirmed):
            self._outcomes.update(dict.fromkeys(message.numbers))
        elif isinstance(message, Declined):
            self._outcomes[message.number] = message.failure.text
        elif isinstance(message, Ended) and message.reason:
            raise message.reason
