"""The blocking admin operations, above all listing, replaying and discarding dead letters.

Deleting goes through kombu's `Queue`. Dead letters do not, because kombu would lose guarantees:

- `Queue.get` takes a round trip for each letter, and decompresses a body without limit if a header
  asks. py-amqp's parser raises on some ids, keys and headers, often the very cause of the letter.
- `Producer.publish` adds a content type and an encoding, and py-amqp writes a header of bytes as
  text, so a replayed copy would differ from its event.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from functools import cached_property
from itertools import islice
from typing import TypeAlias

from actors import headers as reserved_headers
from actors.model import Message, QueueSpec, ToDead, ToExchange, ToQueue, ToReply
from actors.ports import (
    ALL_LETTERS,
    AdminOperation,
    AdminResult,
    CountDelayed,
    Delete,
    Inspect,
    LetterFilter,
    ListDead,
    Refusal,
    Unbind,
)
from actors.supervision import Setback
from actors.supervision._clock import monotonic
from eventbus._broker import Broker
from eventbus.transports._amqp_common import RETURNS
from eventbus.transports._network import Dialer
from eventbus.transports.amqp import _blocking, _codec, _frames, _inspection, _kombu
from eventbus.transports.amqp._connection import REPLY_TIMEOUT, AmqpConnection, Listener, unanswered
from eventbus.transports.amqp._frames import CloseReason
from eventbus.transports.amqp._topology import Topology, crash_queue, dead_name, retry_names

_FIRST_BATCH, _LARGEST_BATCH, _BATCH_BYTES = 30, 1000, 32 << 20
_SENT_AT_ONCE = 500
"""How many letters a lost connection can leave beside their copies."""
_FEW_ACKS = 24
_POLL, _REQUEUE_TIMEOUT = 0.05, 5.0
_QUIET, _MOST_QUIET_WAITS = 0.25, 12
_CONSUMER = "admin"
_MOST_COPIED = 2000
"""Up to this many letters in a queue, a listing that copies any copies all, to keep their order."""

_Send: TypeAlias = Callable[[list[Message]], dict[int, str]]
"""Passes letters on, and returns why some have failed, by index."""


def perform(
    broker: Broker,
    topology: Topology,
    inspector: _inspection.AmqpInspector,
    name: str,
    operation: AdminOperation,
) -> AdminResult:
    """Do what `Transport.perform` does, on a new connection of this name."""
    with ExitStack() as stack:

        def connect() -> AmqpConnection:
            connection = _blocking.connect(broker, Dialer(broker), name)
            stack.callback(_blocking.disconnect, connection)
            return connection

        connection = connect()
        if isinstance(operation, Delete):
            return _delete(broker, name, connection, operation.queue)
        if isinstance(operation, Inspect):
            return inspector.inspect(connection, operation)
        if isinstance(operation, CountDelayed):
            return _inspection.count_delayed(connection, topology.exchange.name)
        if isinstance(operation, Unbind):
            return _unbind(connection, topology.exchange.name, operation)
        # Only its name may be known, so nothing is declared.
        spec = operation.queue._replace(owned=False)
        letters = _DeadLetterQueue(connection, spec.name, _Copier(connect, topology, spec))
        if isinstance(operation, ListDead):
            return letters.peek(operation.limit, operation.only)
        if operation.action == "discard":
            return letters.remove(operation.only, lambda _: {})
        publisher = _blocking.BlockingPublisher(connection, topology, connection.wait_for)
        router = _inspection.router_of(connection, spec)
        target = ToQueue(spec) if router is None else ToExchange(router.exchange, "headers")
        return letters.remove(
            operation.only,
            lambda chosen: publisher.send(target, [*map(reserved_headers.replayed, chosen)]),
        )


def _delete(broker: Broker, name: str, connection: AmqpConnection, spec: QueueSpec) -> int:
    queues, exchanges = [spec.name, dead_name(spec.name)] if spec.owned else [spec.name], []
    # What the broker has counts, and not what this bus would declare.
    if router := _inspection.router_of(connection, spec._replace(bindings=())):
        # Those by which it is found go last, so that a second try finishes the first.
        queues += [*reversed(router.queues()), router.members]
        exchanges = [exchange for exchange, _, _ in router.exchanges()]
    # A user's rights may name only those of these that are in use.
    others = [*retry_names(spec.name), crash_queue(spec).name] if spec.owned else []
    _kombu.delete_queues(broker, name, queues, others, exchanges)
    return 0


def _unbind(connection: AmqpConnection, exchange: str, operation: Unbind) -> int:
    name = operation.queue.name
    if _inspection.is_missing(_inspection.look_up(connection, [name])[name]):
        raise LookupError(name)
    channel = _blocking.open_channel(connection, _RaisingListener())
    call = _frames.unbind_queue(name, exchange, operation.pattern)
    if router := _inspection.router_of(connection, operation.queue._replace(bindings=())):
        call = _frames.unbind_exchange(router.exchange, exchange, operation.pattern)
    replies = channel.call([call])
    connection.wait_for(lambda: replies)
    return 0


class _RaisingListener(Listener):
    """Raises the refusal that closes its channel."""

    def on_closed(self, reason: CloseReason | None) -> None:
        if reason:
            raise Refusal(f"The broker refused it: {reason.text}")


class _Copier:
    """Publishes dead letters to the back of their queue, if the broker lets it.

    It has a connection of its own, so that an alarm does not stop the reading.
    """

    def __init__(
        self, connect: Callable[[], AmqpConnection], topology: Topology, spec: QueueSpec
    ) -> None:
        self._connect, self._topology, self._target = connect, topology, ToDead(spec)

    @cached_property
    def publisher(self) -> _blocking.BlockingPublisher | None:
        """The publisher of the copies. None under an alarm, or without the right to write."""
        with suppress(Setback):
            connection = self._connect()
            publisher = _blocking.BlockingPublisher(connection, self._topology, connection.wait_for)
            # A letter that met an alarm would arrive later, as a duplicate. So first test with
            # a message that goes nowhere.
            if not publisher.send(ToReply(""), [Message("", b"", persist=False)]):
                return publisher
        return None

    def copy(self, letters: dict[int, Message]) -> list[int]:
        """Return the tags of the letters whose copy is confirmed."""
        if not letters or self.publisher is None:
            return []
        failures = self.publisher.send(self._target, list(letters.values()))
        return [tag for index, tag in enumerate(letters) if index not in failures]


class _LetterBatch(Listener):
    """Consecutive dead letters, held on a channel of their own.

    The broker's work for an ack grows with what its channel holds. And a channel that closes puts
    back its consumer's letters in their order, which on RabbitMQ 3 a nack of many does not.
    """

    def __init__(self, connection: AmqpConnection, group: str) -> None:
        self.letters: dict[int, Message | None] = {}
        """The letters by their tags. None stands for an event that has merely expired."""
        self.held: dict[int, None] = {}
        """The tags that are not acked, in order."""
        self.bytes = self.single_acks = 0
        self.any_requeued = self.last_requeued = False
        """Whether a quorum queue has had letters back before."""
        self._connection, self._group, self._name = connection, group, dead_name(group)
        self._open, self._may_be_missing = True, True
        self._channel = _blocking.open_channel(connection, self)

    def count(self) -> tuple[int, int]:
        """Count the ready letters and the consumers, after all that was sent on its channel."""
        replies = self._channel.call([_frames.find_queue(self._name)])
        self._connection.wait_for(lambda: replies or not self._open)
        return _frames.ready_count(replies), _frames.consumer_count(replies[0]) if replies else 0

    def fetch(self, most: int) -> None:
        """Take so many letters, or fewer if the queue runs out."""
        connection, held, self._may_be_missing = self._connection, self.held, False
        replies = self._channel.call(
            [_frames.qos(most), _frames.consume(self._name, _CONSUMER, {})]
        )
        connection.wait_for(lambda: len(replies) == 2)  # A later reply could overtake these.
        seen, since = 0, monotonic()
        while not connection.run_until(lambda: len(held) == most, monotonic() + _POLL):
            if len(held) > seen:
                seen, since = len(held), monotonic()
            elif not self.count()[0]:
                break
            elif monotonic() - since > REPLY_TIMEOUT:
                raise unanswered(connection.login.label)
        cancelled = self._channel.call([_frames.cancel(_CONSUMER)])
        connection.wait_for(lambda: cancelled)
        if len(held) < most:
            self.count()  # A quorum queue's last deliveries can follow the cancel-ok.

    def ack(self, tags: Collection[int]) -> None:
        """Remove these letters from the queue."""
        number, out = self._channel.number, self._connection.out
        if tags and set(islice(self.held, len(tags))) == set(tags):
            out.append(_frames.ack(number, max(tags), multiple=True))
        else:
            self.single_acks += len(tags)
            out.extend(_frames.ack(number, tag) for tag in tags)
        for tag in tags:
            del self.held[tag]

    def requeue_first(self) -> None:
        """Put back the first letter that the batch holds."""
        del self.held[tag := next(iter(self.held))]
        self._connection.out.append(_frames.reject(self._channel.number, tag, requeue=True))

    def close(self) -> None:
        """Close the channel, which puts back every letter that is not acked."""
        self._channel.close()
        self._connection.wait_for(lambda: not self._open)

    def on_content(self, method: bytes, properties: bytes, body: bytes) -> None:
        _, tag, _, _, key = _codec.envelope(method)
        message, headers, cause = _codec.parse(key, properties, body)
        self.last_requeued = bool(headers.get(RETURNS))
        self.any_requeued |= self.last_requeued
        self.bytes += len(properties) + len(body)
        self.held[tag] = None
        self.letters[tag] = _codec.dead_letter(message, headers, cause, self._group)

    def on_closed(self, reason: CloseReason | None) -> None:
        self._open = False
        # A missing queue holds no letters.
        if reason and not (self._may_be_missing and _blocking.is_missing(reason)):
            raise Refusal(f"The broker refused it: {reason.text}")


class _DeadLetterQueue:
    """Goes once through the dead letters that a group has now.

    After a failure, those that were not acked go back when the connection ends.

    A quorum queue counts each requeue, and a `delivery-limit` policy, which no client can see, then
    drops the letter. So from the first letter that was requeued before, those that are to stay are
    replaced by copies.
    """

    def __init__(self, connection: AmqpConnection, group: str, copier: _Copier) -> None:
        self._connection, self._group, self._copier = connection, group, copier
        self._copying = False
        self._batches: list[_LetterBatch] = []
        """The batches that still hold letters, in order."""
        self._count = _LetterBatch(connection, group).count
        self._found, consumers = self._count()
        self._left, self._shared = self._found, consumers > 0
        # All the batches together must leave channels to spare.
        self._size = self._least = max(
            _FIRST_BATCH, 3 * self._found // connection.login.channel_max
        )

    def peek(self, limit: int, only: LetterFilter) -> list[Message]:
        """Return the oldest of the chosen letters, and leave all in their order."""
        found: list[Message] = []
        requeued = False
        # A quorum queue puts what is requeued behind what was requeued earlier: fetch all of that.
        while self._left and (len(found) < limit or requeued or self._copies_all()):
            wanted, was_copying = limit - len(found), self._copying
            batch = self._fetch(wanted if wanted and only == ALL_LETTERS else self._left)
            if not was_copying and self._copies_all():
                self._wait_for_quiet()
            found += islice(filter(only.matches, filter(None, batch.letters.values())), wanted)
            if wanted and len(found) == limit:
                self._size = self._least
            requeued = batch.last_requeued
            self._settle(batch, lambda _: False, lambda _: {})
        self._requeue_held()
        return found

    def remove(self, only: LetterFilter, send: _Send) -> int:
        """Pass the chosen letters to `send`, and ack all except those that it says have failed."""
        removed, failure = 0, None
        while self._left and failure is None:
            count, failure = self._settle(self._fetch(self._left), only.matches, send)
            removed += count
        self._requeue_held()
        if failure is not None:
            raise Refusal(f"Replay stopped after {removed} events. {failure}")
        return removed

    def _fetch(self, most: int) -> _LetterBatch:
        """Get the next letters. Batches grow, as far as the size of the letters allows."""
        batch, most = (
            _LetterBatch(self._connection, self._group),
            min(most, self._left, self._size, 65_535),
        )
        batch.fetch(most)
        self._left = self._left - most if len(batch.held) == most else 0
        self._copying |= batch.any_requeued
        fitting = _BATCH_BYTES * most // (batch.bytes + 1)
        self._size = max(min(4 * self._size, fitting, _LARGEST_BATCH), self._least)
        return batch

    def _settle(
        self, batch: _LetterBatch, wanted: Callable[[Message], bool], send: _Send
    ) -> tuple[int, str | None]:
        """Remove the wanted letters once they are sent, and copy the others if that is due.

        Returns how many were removed, and why one could not be sent.
        """
        letters, removed, failures = iter(batch.letters.items()), 0, dict[int, str]()
        while part := dict(islice(letters, _SENT_AT_ONCE)):
            real = {tag: one for tag, one in part.items() if one is not None}
            chosen = [] if failures else [tag for tag, one in real.items() if wanted(one)]
            if chosen:
                failures = send([real[tag] for tag in chosen])
            sent = {tag for index, tag in enumerate(chosen) if index not in failures}
            done, removed = [*part.keys() - real.keys(), *sent], removed + len(sent)
            try:
                if self._copying:
                    done += self._copier.copy({t: one for t, one in real.items() if t not in sent})
            finally:
                batch.ack(done)
            self._connection.exchange()
        batch.letters = {}
        if batch.held:
            self._batches.append(batch)
        else:
            batch.close()
        return removed, next(iter(failures.values()), None)

    def _copies_all(self) -> bool:
        return self._copying and self._found <= _MOST_COPIED and bool(self._copier.publisher)

    def _wait_for_quiet(self) -> None:
        """Let a burst of new letters end and include it, or it would land among the copies."""
        for _ in range(_MOST_QUIET_WAITS):
            self._connection.run_until(lambda: False, monotonic() + _QUIET)
            before, self._left = self._left, self._count()[0]
            if self._left == before:
                return

    def _requeue_held(self) -> None:
        """Requeue the held letters in order, and wait until the broker has done so.

        A quorum queue's client holds back acks once 32 are unanswered, and drops them if the
        channel closes. The acks have taken effect once a letter requeued after them is back.
        """
        for batch in self._batches:
            ready, held = self._count()[0], len(batch.held)
            if batch.single_acks > _FEW_ACKS:
                batch.requeue_first()
                self._wait_for_ready(ready + 1)
            batch.close()
            self._wait_for_ready(ready + held)

    def _wait_for_ready(self, wanted: int) -> None:
        """Wait for so many ready letters, but only briefly if somebody else may take them."""
        deadline = monotonic() + (_QUIET if self._shared else _REQUEUE_TIMEOUT)
        pause = _POLL / 64
        while self._count()[0] < wanted:
            if monotonic() > deadline:
                self._shared = True
                return
            pause = min(2 * pause, _POLL)
            self._connection.run_until(lambda: False, monotonic() + pause)
