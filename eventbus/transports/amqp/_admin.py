"""The blocking admin operations: delete a queue, and list, replay or discard its dead letters.

Deleting goes through kombu's `Queue`. Dead letters do not, because kombu would lose guarantees:

- `Queue.get` takes a round trip for each letter, and decompresses a body without limit if a header
  asks. py-amqp's parser raises on some ids, keys and headers, often the very cause of the letter.
- `Producer.publish` adds a content type and an encoding, and py-amqp writes a header of bytes as
  text, so a replayed copy would differ from its event.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cached_property

from actors import headers as reserved_headers
from actors.model import Message, QueueSpec, ToDead, ToExchange, ToQueue, ToReply
from actors.ports import (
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
from eventbus.transports.amqp._connection import AmqpConnection, Listener
from eventbus.transports.amqp._frames import CloseReason
from eventbus.transports.amqp._topology import Topology, crash_queue, dead_name, retry_names

# A quorum queue's client holds back its commands once 32 of them are unanswered. It then reorders
# them, or drops them if the channel closes.
_BATCH = 30
_REQUEUES_AT_ONCE = 16
_MOST_POLLS = 200
_QUIET, _MOST_QUIET_WAITS = 0.25, 12
_MOST_COPIED = 2000
"""To keep their order, a listing copies all the letters of a queue that has no more than these."""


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
    channel = _blocking.open_channel(connection, _Refusable())
    call = _frames.unbind_queue(name, exchange, operation.pattern)
    if router := _inspection.router_of(connection, operation.queue._replace(bindings=())):
        call = _frames.unbind_exchange(router.exchange, exchange, operation.pattern)
    replies = channel.call([call])
    connection.wait_for(lambda: replies)
    return 0


class _Refusable(Listener):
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
        """None under an alarm, or without the right to write."""
        with suppress(Setback):
            connection = self._connect()
            publisher = _blocking.BlockingPublisher(connection, self._topology, connection.wait_for)
            # A letter that met an alarm would arrive later, as a duplicate. This goes nowhere.
            if not publisher.send(ToReply(""), [Message("", b"", persist=False)]):
                return publisher
        return None

    def copy(self, letters: dict[int, Message]) -> list[int]:
        """Return the tags of the letters whose copy is confirmed."""
        if self.publisher is None:
            return []
        failures = self.publisher.send(self._target, list(letters.values()))
        return [tag for index, tag in enumerate(letters) if index not in failures]


class _DeadLetterQueue(Listener):
    """Goes once through the dead letters that a group has now.

    After a failure, those that were not acked go back when the connection ends.

    A quorum queue counts each requeue, and a `delivery-limit` policy, which no client can see, then
    drops the letter. So from the first letter that was requeued before, those that are to stay are
    replaced by copies.
    """

    def __init__(self, connection: AmqpConnection, group: str, copier: _Copier) -> None:
        self._connection, self._group, self._copier = connection, group, copier
        self._copying = False
        self._name = dead_name(group)
        self._fetched: dict[int, Message] = {}
        self._held: dict[int, None] = {}
        """The tags that are not acked, in order."""
        self._last_was_requeued = False
        self._found = 0
        self._channel = _blocking.open_channel(connection, self)
        self._left = self._found = self._count()

    def peek(self, limit: int, only: LetterFilter) -> list[Message]:
        """Return the oldest letters, and leave all in their order."""
        found: list[Message] = []
        # A quorum queue puts what is requeued behind what was requeued earlier: fetch all of that.
        while self._left and (len(found) < limit or self._last_was_requeued or self._copies_all()):
            wanted = limit - len(found)
            was_copying, letters = self._copying, self._fetch(wanted or _BATCH)
            if not was_copying and self._copies_all():
                self._wait_for_quiet()
            found += list(filter(only.matches, letters.values()))[:wanted]
            self._keep(letters)
        self._requeue_held()
        return found

    def remove(self, only: LetterFilter, send: Callable[[list[Message]], dict[int, str]]) -> int:
        """Ack the chosen letters, but for those that `send` says have failed."""
        removed = 0
        while self._left:
            letters = self._fetch(_BATCH)
            chosen = {tag: one for tag, one in letters.items() if only.matches(one)}
            failures = send(list(chosen.values()))
            for index, tag in enumerate(chosen):
                if index not in failures:
                    self._ack(tag)
                    removed += 1
            self._keep({tag: one for tag, one in letters.items() if tag in self._held})
            if failures:
                why = next(iter(failures.values()))
                raise Refusal(f"Replay stopped after {removed} events. {why}")
        self._requeue_held()
        return removed

    def on_content(self, method: bytes, properties: bytes, body: bytes) -> None:
        _, tag, _, _, key = _codec.envelope(method)
        message, headers, cause = _codec.parse(key, properties, body)
        self._last_was_requeued = bool(headers.get(RETURNS))
        self._copying |= self._last_was_requeued
        self._held[tag] = None
        if letter := _codec.dead_letter(message, headers, cause, self._group):
            self._fetched[tag] = letter
        else:
            self._ack(tag)  # It merely expired.

    def on_closed(self, reason: CloseReason | None) -> None:
        # A missing queue holds no letters.
        if reason and (self._found or not _blocking.is_missing(reason)):
            raise Refusal(f"The broker refused it: {reason.text}")

    def _fetch(self, most: int) -> dict[int, Message]:
        """Get the next letters, by tag. There may be none although some are left."""
        count = min(most, self._left, _BATCH)
        self._fetched = {}
        replies = self._channel.call([_frames.get(self._name)] * count)
        self._connection.wait_for(lambda: len(replies) == count)
        self._left = self._left - count if replies[-1][:4] == _frames.GET_OK else 0
        return self._fetched

    def _copies_all(self) -> bool:
        return self._copying and self._found <= _MOST_COPIED and bool(self._copier.publisher)

    def _wait_for_quiet(self) -> None:
        """Let a burst of new letters end and include it, or it would land among the copies."""
        for _ in range(_MOST_QUIET_WAITS):
            self._connection.run_until(lambda: False, monotonic() + _QUIET)
            before, self._left = self._left, self._count()
            if self._left == before:
                return

    def _keep(self, letters: dict[int, Message]) -> None:
        """Replace these by copies if that is due. Those that are still held are requeued later."""
        if self._copying and letters:
            for tag in self._copier.copy(letters):
                self._ack(tag)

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
