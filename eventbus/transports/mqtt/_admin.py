"""Listing, replaying and discarding the dead letters in a session. All of it blocks.

A session is a queue that shows only its first few events until they are acked. To see further, or
to remove one behind another that stays, those that stay are published to its end again. One full
rotation leaves them in their order.
"""

from __future__ import annotations

import itertools
import secrets
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from actors import headers as reserved_headers
from actors.model import DeadLetterCause, Message, QueueSpec
from actors.ports import ListDead, MoveDead, Outage, Refusal
from eventbus.transports.mqtt import _packets, _properties, _sessions, _topology
from eventbus.transports.mqtt._connection import MqttClient, MqttHost
from eventbus.transports.mqtt._paho import reason_name

_WINDOW = 2000
_STEP = 8
"""How many copies may be in the session beside their originals. Brokers drop what is over a limit,
and allow a connected client about 20 more than an absent one."""
_QUIET = 0.1


class _DeadLetterPacket(NamedTuple):
    """A dead letter as it was delivered, still in its envelope."""

    packet_id: int
    payload: bytes


def list_dead(host: MqttHost, operation: ListDead) -> list[Message]:
    """Return the oldest dead letters, and leave all of them in their order."""
    if (client := _sessions.open_dead_letters(host, operation.queue, _WINDOW)) is None:
        return []
    with client:
        scan, limit = _Scan(client, operation.queue.name), operation.limit
        if scan.peek(limit):
            return [scan.decode(letter) for letter in itertools.islice(scan.unacked, limit)]
        found: list[Message] = []
        for letters in scan.steps():
            found += map(scan.decode, letters[: limit - len(found)])
            scan.advance(letters, stay=letters)
    return found


def move_dead(host: MqttHost, operation: MoveDead) -> int:
    """Replay or discard the chosen dead letters, and return how many there were."""
    if (client := _sessions.open_dead_letters(host, operation.queue, _WINDOW)) is None:
        return 0
    with client:
        name, moved, topic = operation.queue.name, 0, None
        scan = _Scan(client, name)

        def chosen(letter: _DeadLetterPacket) -> bool:
            return operation.ids is None or scan.decode(letter).id in operation.ids

        if scan.peek(None) and not any(map(chosen, scan.unacked)):
            return 0
        for letters in scan.steps():
            going = [letter for letter in letters if chosen(letter)]
            for letter in going if operation.action == "replay" else ():
                # By its name alone, which reaches a queue too and leaves the filters as they are.
                topic = topic or _sessions.declare(host, QueueSpec("group", name), private=True)
                replayed = reserved_headers.replayed(scan.decode(letter))
                scan.send(topic + _topology.WRAPPED, _properties.wrap(replayed))
            scan.advance(letters, stay=[letter for letter in letters if letter not in going])
            moved += len(going)
    return moved


class _Scan:
    """One pass over the dead letters that were in the session when it began.

    It has seen them all when its own end marker, or one of its own copies, comes back.
    """

    def __init__(self, client: MqttClient, name: str) -> None:
        self.unacked: deque[_DeadLetterPacket] = deque()
        self._client = client
        self._name = name
        direct_topic, scan_id = _topology.dead(name).direct_topic, secrets.token_hex(8)
        self._end_topic = f"{direct_topic}{_topology.END}{scan_id}"
        self._copy_topic = f"{direct_topic}/{scan_id}{_topology.WRAPPED}"
        self._seen_all = False
        self._ids = itertools.cycle(range(1, 65_536))
        self._unconfirmed = 0
        self._end_ids: list[int] = []
        self._first_copies: Counter[bytes] | None = None
        self._returned: Counter[bytes] = Counter()

    def decode(self, letter: _DeadLetterPacket) -> Message:
        """Unwrap a dead letter. One with a damaged envelope becomes an `undecodable` one."""
        try:
            return _properties.unwrap(letter.payload, 0)
        except _packets.MalformedPacket as error:
            cause = DeadLetterCause("undecodable", f"The dead letter cannot be read: {error}.")
            message = Message(self._name, letter.payload)
            return reserved_headers.as_dead(message, self._name, cause, 0)

    def peek(self, enough: int | None) -> bool:
        """Fill `unacked` without changing anything. Returns whether that is all, or enough."""

        def satisfied() -> bool:
            return self._seen_all or (enough is not None and len(self.unacked) >= enough)

        if enough is None or not self._wait(satisfied, _QUIET / 4):
            self.send(self._end_topic, b"")
            self._confirm()
            self._wait(lambda: self._seen_all, _QUIET)
        # These acks are out of order. A broker that minds leaves the markers for the next reader.
        self._ack_ends()
        return satisfied()

    def steps(self) -> Iterator[list[_DeadLetterPacket]]:
        """Yield all the letters, a few at a time. Call `advance` for each step."""
        timeout = self._client.host.dialer.timeout / 2
        while self._wait(lambda: self.unacked or self._seen_all or self._end_ids, timeout):
            self._ack_ends()
            if self.unacked:
                yield [self.unacked.popleft() for _ in range(min(len(self.unacked), _STEP))]
            elif self._seen_all:
                break
        else:
            raise Outage(f"{self._client.label} stopped sending the dead letters. Try again.")
        self._restore_dropped()

    def advance(self, letters: list[_DeadLetterPacket], stay: list[_DeadLetterPacket]) -> None:
        """Republish those that `stay`, wait until all is confirmed, and then ack `letters`."""
        is_first = self._first_copies is None
        if is_first:
            self._first_copies = Counter(letter.payload for letter in stay)
        for letter in stay:
            self.send(self._copy_topic, letter.payload)
        self._confirm()
        self._client.outbound += b"".join(_packets.puback(letter.packet_id) for letter in letters)
        if is_first and not self._seen_all and len(stay) < len(letters):
            self.send(self._end_topic, b"")  # In case the session was full, and dropped the first.

    def send(self, topic: str, payload: bytes) -> None:
        """Publish at QoS 1."""
        if self._unconfirmed >= self._client.connack.window:
            self._confirm()
        self._client.publish(topic, payload, next(self._ids))
        self._unconfirmed += 1

    def _restore_dropped(self) -> None:
        """Send again any of the first copies that a full session has silently dropped."""
        first = self._first_copies or Counter()
        self._wait(lambda: not first - self._returned, 10 * _QUIET)
        for payload in (first - self._returned).elements():
            self.send(self._copy_topic, payload)
        self._confirm()
        self._ack_ends()

    def _ack_ends(self) -> None:
        self._client.outbound += b"".join(map(_packets.puback, self._end_ids))
        self._end_ids.clear()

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
            if self._first_copies and payload in self._first_copies:
                self._returned[payload] += 1
        elif _topology.is_end(topic):
            self._seen_all |= topic == self._end_topic
            self._end_ids.append(packet_id)
        elif not self._seen_all:
            self.unacked.append(_DeadLetterPacket(packet_id, payload))
