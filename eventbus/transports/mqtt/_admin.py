"""Deleting sessions, and listing and moving the dead letters in one. All of it blocks.

A session is a queue that shows only its first few events until they are acked. To see further, or
to remove a letter from the middle, the letters that stay are published to the session again and
their originals are acked. One full rotation leaves them in their order.

An empty event, the marker, shows where the letters end. It is put into the session before the
reader connects, since some brokers, such as aedes, let later events overtake a session's backlog.
"""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from secrets import token_hex
from typing import NamedTuple

from actors import headers as reserved_headers
from actors.model import DeadLetterCause, Message, QueueSpec
from actors.ports import (
    ALL_LETTERS,
    AdminOperation,
    AdminResult,
    CountDelayed,
    Delete,
    Inspect,
    LetterFilter,
    ListDead,
    MoveDead,
    Outage,
    Refusal,
    Unbind,
)
from eventbus.transports.mqtt import _inspection, _packets, _properties, _sessions, _topology
from eventbus.transports.mqtt._connection import MqttClient, MqttContext
from eventbus.transports.mqtt._paho import reason_name

_WINDOW = 2000
_STEP = 8
"""How many copies may be in the session beside their originals. Brokers drop what is over a limit,
and allow a connected client about 20 more than an absent one."""
_QUIET = 0.1
"""The seconds that a confirmed marker gets to come back. Other short waits are scaled from it."""


class _DeadLetterPacket(NamedTuple):
    """A dead letter as it was delivered, still in its envelope."""

    packet_id: int
    payload: bytes


def perform(context: MqttContext, operation: AdminOperation) -> AdminResult:
    assert not isinstance(operation, CountDelayed)
    if isinstance(operation, Inspect):
        return _inspection.inspect(context, operation.queues)
    if isinstance(operation, Unbind):
        _sessions.unbind(context, *operation)
        return 0
    if isinstance(operation, Delete):
        try:
            _sessions.delete(context, operation.queue)
        finally:
            context.state.clear_declared()
        return 0
    spec = operation.queue
    if isinstance(operation, ListDead) and operation.only == ALL_LETTERS:
        # First try without a marker, which would stay in the session if the listing ends before it.
        with _scan(context, spec, marked=False) as scan:
            if scan is None:
                return []
            if scan.receives_promptly(operation.limit):
                return scan.oldest(operation.limit, ALL_LETTERS)
    with _scan(context, spec, marked=True) as scan:
        if isinstance(operation, ListDead):
            return scan.oldest(operation.limit, operation.only) if scan else []
        return scan.move(operation) if scan else 0


@contextmanager
def _scan(context: MqttContext, spec: QueueSpec, *, marked: bool) -> Iterator["_Scan | None"]:
    """Connect to the dead letters of a group or a queue. None if the broker has no such session."""
    marker = f"{context.state.private.dead(spec.name).direct_topic}{_topology.END}{token_hex(8)}"
    client = _sessions.open_dead_letters(context, spec, _WINDOW, marker if marked else None)
    with client or nullcontext():
        yield _Scan(client, spec.name, marker) if client else None


class _Scan:
    """One pass over the dead letters that were in the session when it began.

    The pass ends when `marker` is delivered. A full session drops that marker, so a second marker
    or a letter that this scan republished also ends the pass, unless `marker` follows soon.
    """

    def __init__(self, client: MqttClient, name: str, marker: str) -> None:
        self._unacked: deque[_DeadLetterPacket] = deque()
        self._client = client
        self._name = name
        direct_topic = client.context.state.private.dead(name).direct_topic
        scan_id = token_hex(8)
        self._end_topic = f"{direct_topic}{_topology.END}{scan_id}"
        self._copy_topic = f"{direct_topic}/{scan_id}{_topology.WRAPPED}"
        self._marker = marker
        self._seen_all = False
        resumed = client.connack.session_present
        self._overtaken: list[_DeadLetterPacket] | None = [] if resumed else None
        """Letters that came after `_seen_all` was set. They belong to this pass if `marker` follows
        them. None once `marker` is no longer expected."""
        self._ids = itertools.cycle(range(1, 65_536))
        self._unconfirmed = 0
        self._marker_ids: list[int] = []
        self._missing: Counter[bytes] | None = None
        """The copies of the first step that have yet to come back. None before that step."""

    def receives_promptly(self, count: int) -> bool:
        """Whether `count` letters are delivered without any being acked or republished."""
        return self._wait(lambda: len(self._unacked) >= count, _QUIET / 4)

    def oldest(self, limit: int, only: LetterFilter) -> list[Message]:
        """Return the oldest of the chosen dead letters, and leave all in their order."""

        def first(letters: Iterable[_DeadLetterPacket], count: int) -> list[Message]:
            return list(itertools.islice(filter(only.matches, map(self._decode, letters)), count))

        if self._peek(limit if only == ALL_LETTERS else None):
            return first(self._unacked, limit)
        found: list[Message] = []
        for letters in self._steps():
            found += first(letters, limit - len(found))
            self._advance(letters, stay=letters)
        return found

    def move(self, operation: MoveDead) -> int:
        """Replay or discard the chosen dead letters, and return how many there were."""

        def chosen(letter: _DeadLetterPacket) -> bool:
            return operation.only == ALL_LETTERS or operation.only.matches(self._decode(letter))

        if self._peek(None) and not any(map(chosen, self._unacked)):
            return 0
        # A spec with only a name reaches a queue as well as a group, and changes no filter.
        group, topic, moved = QueueSpec("group", self._name), None, 0
        for letters in self._steps():
            going = [letter for letter in letters if chosen(letter)]
            for letter in going if operation.action == "replay" else ():
                topic = topic or _sessions.declare(self._client.context, group, private=True)
                replayed = reserved_headers.replayed(self._decode(letter))
                self._send(topic + _topology.WRAPPED, _properties.wrap(replayed))
            self._advance(letters, stay=[letter for letter in letters if letter not in going])
            moved += len(going)
        return moved

    def _decode(self, letter: _DeadLetterPacket) -> Message:
        """Unwrap a dead letter. One with a damaged envelope becomes an `undecodable` one."""
        try:
            return _properties.unwrap(letter.payload, 0)
        except _packets.MalformedPacket as error:
            cause = DeadLetterCause("undecodable", f"The dead letter cannot be read: {error}.")
            message = Message(self._name, letter.payload)
            return reserved_headers.dead_since(None, message, self._name, cause, 0)

    def _peek(self, enough: int | None) -> bool:
        """Read letters into `_unacked`, and ack none. Returns whether all or `enough` came."""

        def satisfied() -> bool:
            return self._seen_all or (enough is not None and len(self._unacked) >= enough)

        if not self._wait(satisfied, _QUIET / 4):
            self._send(self._end_topic, b"")
            self._confirm()
            self._wait(lambda: self._seen_all, _QUIET)
            self._await_marker()
        # These acks are out of order. A broker that minds leaves the markers for the next reader.
        self._ack_markers()
        return satisfied()

    def _steps(self) -> Iterator[list[_DeadLetterPacket]]:
        """Yield all the letters, a few at a time. Call `_advance` for each step."""
        timeout = self._client.context.dialer.timeout / 2
        while self._wait(lambda: self._unacked or self._seen_all or self._marker_ids, timeout):
            if not self._unacked:
                self._await_marker()
            self._ack_markers()
            if self._unacked:
                yield [self._unacked.popleft() for _ in range(min(len(self._unacked), _STEP))]
            elif self._seen_all:
                break
        else:
            raise Outage(f"{self._client.label} stopped sending the dead letters. Try again.")
        # Send again any of the first copies that a full session has silently dropped.
        self._wait(lambda: not self._missing, 10 * _QUIET)
        for payload in Counter(self._missing).elements():
            self._send(self._copy_topic, payload)
        self._confirm()
        self._ack_markers()

    def _await_marker(self) -> None:
        """Give letters that were overtaken the time to come, and longer if none has come at all."""
        if self._seen_all and self._overtaken is not None:
            some = self._unacked or self._missing is not None
            timeout = 10 * _QUIET if some else self._client.context.dialer.timeout / 2
            self._wait(lambda: self._overtaken is None, timeout)
            self._overtaken = None

    def _advance(self, letters: list[_DeadLetterPacket], stay: list[_DeadLetterPacket]) -> None:
        """Republish the letters that `stay`, wait for every confirm, and then ack `letters`."""
        if is_first := self._missing is None:
            self._missing = Counter(letter.payload for letter in stay)
        for letter in stay:
            self._send(self._copy_topic, letter.payload)
        self._confirm()
        self._client.outbound += b"".join(_packets.puback(letter.packet_id) for letter in letters)
        if is_first and not self._seen_all and len(stay) < len(letters):
            self._send(self._end_topic, b"")  # A full session may have dropped the first marker.

    def _send(self, topic: str, payload: bytes) -> None:
        """Publish at QoS 1."""
        if self._unconfirmed >= self._client.connack.window:
            self._confirm()
        self._client.publish(topic, payload, next(self._ids))
        self._unconfirmed += 1

    def _ack_markers(self) -> None:
        self._client.outbound += b"".join(map(_packets.puback, self._marker_ids))
        self._marker_ids.clear()

    def _confirm(self) -> None:
        self._client.expect(lambda: self._collect() or not self._unconfirmed)

    def _wait(self, done: Callable[[], object], timeout: float) -> bool:
        return self._client.until(lambda: self._collect() or done(), timeout)

    def _collect(self) -> bool:
        """Handle what has been read. Returns False, so that it can stand before an `or`."""
        try:
            for first, body in self._client.take():
                if first == _packets.PUBACK:
                    self._confirmed(*_packets.read_puback(body)[1:])
                else:
                    self._arrived(first, body)
        except _packets.MalformedPacket as error:
            raise self._client.protocol_error(error) from None
        return False

    def _confirmed(self, code: int, detail: str) -> None:
        if code:
            raise Refusal(
                f"{self._client.label} did not take a dead letter of {self._name!r}: "
                f"{detail or reason_name(code)}. It stays where it was."
            )
        self._unconfirmed -= 1

    def _arrived(self, first: int, body: bytes) -> None:
        raw, packet_id, at = _packets.read_publish(first, body)
        if not packet_id:
            return
        if first & _packets.CLIPPED:
            raise Refusal(f"A dead letter of {self._name!r} is over max_size. Raise that.")
        topic = raw.decode(errors="replace")
        payload = body[_packets.payload_at(body, at, self._client.v5) :]
        if topic == self._copy_topic:
            self._seen_all = True
            if self._missing:
                self._missing -= Counter([payload])
        elif _topology.is_end_marker(topic):
            self._seen_all |= topic in (self._marker, self._end_topic)
            if topic == self._marker:
                self._unacked += self._overtaken or ()
                self._overtaken = None
            self._marker_ids.append(packet_id)
        elif not self._seen_all:
            self._unacked.append(_DeadLetterPacket(packet_id, payload))
        elif self._overtaken is not None:
            self._overtaken.append(_DeadLetterPacket(packet_id, payload))
