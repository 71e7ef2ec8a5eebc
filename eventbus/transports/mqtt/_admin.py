"""Listing, replaying and discarding the dead letters in a session. All of it blocks.

A session is a queue that shows only its first few events until they are acked. To see further, or
to remove one behind another that stays, those that stay are published to its end again, once
around, which leaves them in their order.
"""

from __future__ import annotations

import itertools
import secrets
from collections import Counter, deque
from typing import TYPE_CHECKING, NamedTuple

from actors import headers as reserved_headers
from actors.model import DeadLetterCause, Message, QueueSpec
from actors.ports import Outage, Refusal
from eventbus.transports.mqtt import _packets, _properties, _topology
from eventbus.transports.mqtt._paho import reason_name

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from actors.ports import ListDead, MoveDead
    from eventbus.transports.mqtt._connection import MqttClient
    from eventbus.transports.mqtt._sessions import Sessions

_WINDOW = 2000
_STEP = 8
"""So many copies are in the session beside their originals. Brokers drop what is over a limit, and
allow a connected client about 20 more than an absent one."""
_QUIET = 0.1


class _Letter(NamedTuple):
    packet_id: int
    payload: bytes


def list_dead(sessions: Sessions, operation: ListDead) -> list[Message]:
    """See `ListDead`."""
    found: list[Message] = []
    with sessions.open_dead_letters(operation.queue, _WINDOW) as client:
        if client is None:
            return []
        scan = _Scan(client, operation.queue.name)
        if scan.look(operation.limit):
            return [scan.open(letter) for letter in itertools.islice(scan.shown, operation.limit)]
        for letters in scan.steps():
            found += map(scan.open, letters[: operation.limit - len(found)])
            scan.advance(letters, stay=letters)
    return found


def move_dead(sessions: Sessions, operation: MoveDead) -> int:
    """See `MoveDead`."""
    moved, direct_topic = 0, None
    with sessions.open_dead_letters(operation.queue, _WINDOW) as client:
        if client is None:
            return 0
        scan = _Scan(client, operation.queue.name)

        def chosen(letter: _Letter) -> bool:
            return operation.ids is None or scan.open(letter).id in operation.ids

        if scan.look(None) and not any(map(chosen, scan.shown)):
            return 0
        for letters in scan.steps():
            going = [letter for letter in letters if chosen(letter)]
            for letter in going if operation.action == "replay" else ():
                # By its name alone, which reaches a queue too and leaves the filters as they are.
                direct_topic = direct_topic or sessions.declare(
                    QueueSpec("group", operation.queue.name), private=True
                )
                replayed = reserved_headers.replayed(scan.open(letter))
                scan.send(direct_topic + _topology.WRAPPED, _properties.wrap(replayed))
            scan.advance(letters, stay=[letter for letter in letters if letter not in going])
            moved += len(going)
    return moved


class _Scan:
    """The letters that were in the session when this visit began."""

    def __init__(self, client: MqttClient, name: str) -> None:
        self.shown: deque[_Letter] = deque()
        """Delivered, and not acked yet."""
        self._client = client
        self._name = name
        direct_topic, scan_id = _topology.dead(name).direct_topic, secrets.token_hex(8)
        self._end = f"{direct_topic}{_topology.END}{scan_id}"
        self._again = f"{direct_topic}/{scan_id}{_topology.WRAPPED}"
        self._whole = False
        self._ids = itertools.cycle(range(1, 65_536))
        self._unconfirmed = 0
        self._ends: list[int] = []
        self._first_copies: Counter[bytes] | None = None
        self._returned: Counter[bytes] = Counter()

    def open(self, letter: _Letter) -> Message:
        """The dead letter in an envelope, or one that stands for what is not one."""
        try:
            return _properties.unwrap(letter.payload, 0)
        except _packets.MalformedPacket as error:
            cause = DeadLetterCause("undecodable", f"The dead letter cannot be read: {error}.")
            return reserved_headers.as_dead(
                Message(self._name, letter.payload), self._name, cause, 0
            )

    def look(self, enough: int | None) -> bool:
        """Fill `shown` without changing anything. Returns whether that is all, or enough."""

        def satisfied() -> bool:
            return self._whole or (enough is not None and len(self.shown) >= enough)

        if enough is None or not self._wait(satisfied, _QUIET / 4):
            self.send(self._end, b"")
            self._confirm()
            self._wait(lambda: self._whole, _QUIET)
        # The one ack out of order. A broker that minds only leaves these for the next reader.
        self._ack_ends()
        return satisfied()

    def steps(self) -> Iterator[list[_Letter]]:
        """All the letters, a few at a time. Call `advance` for each step."""
        while self._wait(lambda: self.shown or self._whole or self._ends, self._client.timeout / 2):
            self._ack_ends()
            if self.shown:
                yield [self.shown.popleft() for _ in range(min(len(self.shown), _STEP))]
            elif self._whole:
                break
        else:
            raise Outage(f"{self._client.label} stopped sending the dead letters. Try again.")
        self._restore_dropped()

    def advance(self, letters: list[_Letter], stay: list[_Letter]) -> None:
        """Put those that stay at the end, and once all that was sent is safe, ack these."""
        is_first = self._first_copies is None
        if is_first:
            self._first_copies = Counter(letter.payload for letter in stay)
        for letter in stay:
            self.send(self._again, letter.payload)
        self._confirm()
        self._client.outbound += b"".join(_packets.puback(letter.packet_id) for letter in letters)
        if is_first and not self._whole and len(stay) < len(letters):
            self.send(self._end, b"")  # In case the session was full, and dropped the first.

    def send(self, topic: str, payload: bytes) -> None:
        """Publish at QoS 1."""
        if self._unconfirmed >= self._client.connack.window:
            self._confirm()
        self._client.publish(topic, payload, next(self._ids))
        self._unconfirmed += 1

    def _restore_dropped(self) -> None:
        """A session that was full has dropped the first copies unsaid, which made room."""
        first = self._first_copies or Counter()
        self._wait(lambda: not first - self._returned, 10 * _QUIET)
        for payload in (first - self._returned).elements():
            self.send(self._again, payload)
        self._confirm()
        self._ack_ends()

    def _ack_ends(self) -> None:
        self._client.outbound += b"".join(map(_packets.puback, self._ends))
        self._ends.clear()

    def _confirm(self) -> None:
        self._client.expect(lambda: self._collect() or not self._unconfirmed)

    def _wait(self, done: Callable[[], object], timeout: float) -> bool:
        return self._client.until(lambda: self._collect() or done(), timeout)

    def _collect(self) -> bool:
        """Sort what has been read. Returns False, to stand first in a condition."""
        try:
            for first, body in self._client.take():
                if first == _packets.PUBACK:
                    self._confirmed(*_packets.read_puback(body)[1:])
                else:
                    self._arrived(first, body)
        except _packets.MalformedPacket as error:
            raise self._client.protocol_error(error) from None
        return False

    def _confirmed(self, code: int, words: str) -> None:
        if code:
            raise Refusal(
                f"{self._client.label} did not take a dead letter of {self._name!r}: "
                f"{words or reason_name(code)}. It stays where it was."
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
        if topic == self._again:
            self._whole = True
            if self._first_copies and payload in self._first_copies:
                self._returned[payload] += 1
        elif _topology.is_end(topic):
            self._whole |= topic == self._end
            self._ends.append(packet_id)
        elif not self._whole:
            self.shown.append(_Letter(packet_id, payload))
