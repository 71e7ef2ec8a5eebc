"""Marks: retained messages by which buses take turns at a client id.

A broker gives a session to whoever connects last, and cannot be asked who has it. So a bus looks
first, on a connection of its own. It claims a free mark, and the broker's order of messages
decides between claims. A mark that is not free may be left from a crash: it counts only if its
holder writes it again when asked.
"""

from __future__ import annotations

from collections import deque
from time import monotonic
from typing import TYPE_CHECKING, Literal

import msgspec

from actors.ports import Outage
from eventbus.transports.mqtt import _filters, _packets
from eventbus.transports.mqtt._client import Client, Hangup
from eventbus.transports.mqtt._engine import NEVER, Filter, LastWill
from eventbus.transports.mqtt._rivals import Taken

if TYPE_CHECKING:
    from collections.abc import Callable

    from eventbus.transports.mqtt._memory import Memory
    from eventbus.transports.mqtt._names import Session

_ANSWER_SECONDS = 1.5
_TURN_SECONDS = 5.0
_RIVAL_SECONDS = 5.5  # Longer than a rival waits between tries.
_NOT_AUTHORIZED = 0x87


class Mark(msgspec.Struct, frozen=True):
    """Brokers store it as JSON, so fields may only be added."""

    state: Literal["free", "asking", "claimed", "visited", "held"] = "free"
    """A visitor leaves soon, and a holder stays. `asking` is never retained."""
    token: str = ""
    """Who wrote it."""
    member: str | None = None
    """Which member of the group that is. Two with the same are rivals; "" cannot share, so it is
    the rival of any; None is no member."""
    filters: tuple[str, ...] = ()
    """What the session may be subscribed to, since the broker does not tell."""

    def but(self, **changes: object) -> Mark:
        """A copy with other values."""
        return msgspec.structs.replace(self, **changes)

    def encoded(self) -> bytes:
        """As it is on the broker."""
        return msgspec.json.encode(self)


def read_mark(packet: _packets.Packet, *, v5: bool) -> tuple[str, Mark | None]:
    """A PUBLISH's topic, and its mark if it is one."""
    first, body = packet
    topic = b""
    try:
        topic, _, at = _packets.read_publish(first, body)
        mark = msgspec.json.decode(body[_packets.payload_at(body, at, v5) :], type=Mark)
    except (ValueError, RecursionError, msgspec.DecodeError):
        mark = None
    return topic.decode(errors="replace"), mark


class Lookout:
    """Reads and claims marks. Every method blocks."""

    def __init__(self, client: Client, memory: Memory) -> None:
        self.terms = client.terms
        self.marks: dict[str, Mark] = {}
        """The latest on each topic."""
        self.denied = False
        """Whether the broker keeps this user from the private topics."""
        self.client = client
        self._memory = memory
        self._news: deque[tuple[str, Mark]] = deque()
        self._codes: list[int] = []

    @property
    def reliable(self) -> bool:
        """Whether the marks tell the truth about who is connected."""
        return self.terms.retains and not self.denied

    def watch(self, *filters: str) -> None:
        """Fill `marks`, and keep it up to date."""
        codes = self.client.subscribe([Filter(text, qos=0) for text in filters])
        self.denied = any(code >= _packets.FIRST_FAILURE for code in codes)
        if not self.denied:
            self.client.sync()
            self._collect()

    def claim(self, session: Session, mine: Mark, final: Callable[[Mark], bool]) -> Mark | None:
        """Wait for a turn at the session. Or, if its user is there and `final`, return its mark."""
        topic, deadline = session.mark, monotonic() + _TURN_SECONDS
        self._collect()
        other = self.marks.get(topic)
        while not self.denied:
            if other is None or other.state == "free" or other.token == mine.token:
                other = self._write_claim(topic, mine)
                if other is None or other.state == "free":
                    break
            if monotonic() > deadline:
                raise Taken(f"Another process is busy with the session {session.id!r}. Try again.")
            self._news.clear()
            self.client.publish(topic, mine.but(state="asking").encoded())
            other = self._next(topic, _ANSWER_SECONDS, but_not=mine.token)
            if other is not None and other.state != "free":
                if other.state != "claimed" and final(other):
                    return other
                other = self._next(topic, 0.2, but_not=mine.token) or other
        return None

    def erase(self, session: Session) -> None:
        """Remove a mark."""
        if self.reliable:
            self.client.publish(session.mark, b"", retain=True)
            self.client.sync()

    def withdraw(self, session: Session) -> None:
        """Take back a claim to a session that does not exist, and tell whoever waits for a turn."""
        self.erase(session)
        self.client.publish(session.mark, Mark().encoded())

    def _write_claim(self, topic: str, mine: Mark) -> Mark | None:
        """Returns the last mark by another that the broker put before this one."""
        client, memory = self.client, self._memory
        claim = mine.but(state="claimed", filters=self.marks.get(topic, mine).filters)
        before = None
        self._news.clear()
        self._codes.clear()
        client.publish(topic, claim.encoded(), self.terms.qos, retain=self.terms.retains)
        try:
            client.expect(lambda: self._collect() or self._codes or not self.terms.qos)
            refused = any(code >= _packets.FIRST_FAILURE for code in self._codes)
            patience = 0.0 if refused else 0.1 if memory.unechoed else _ANSWER_SECONDS
            while (mark := self._next(topic, patience) or self._overdue(topic)) is not None:
                if mark == claim:
                    memory.unechoed = 0
                    return before
                before = before if mark.token == mine.token else mark
        except Hangup as hangup:
            # Some brokers say no by hanging up, which on 3.1.1 only repetition tells from a cut.
            memory.unechoed += hangup.orderly
            if hangup.code != _NOT_AUTHORIZED and not (hangup.orderly and memory.unechoed > 3):
                raise Outage(str(hangup)) from None
        memory.unechoed += 1
        self.denied = True
        return None

    def _overdue(self, topic: str) -> Mark | None:
        """A silence may be the link's. What it held back has come after a round trip."""
        self.client.sync()
        return self._next(topic, 0)

    def _next(self, topic: str, patience: float, but_not: str | None = None) -> Mark | None:
        deadline = monotonic() + patience
        while self.client.until(lambda: self._collect() or self._news, deadline - monotonic()):
            where, mark = self._news.popleft()
            if where == topic and mark.token != but_not:
                return mark
        return None

    def _collect(self) -> bool:
        """Sort what has been read. Returns False, to stand first in a condition."""
        for packet in self.client.take():
            if packet[0] == _packets.PUBACK:
                self._codes.append(packet[1][2] if len(packet[1]) > 2 else 0)
                continue
            topic, mark = read_mark(packet, v5=self.client.v5)
            if mark is not None and mark.state != "asking":
                self.marks[topic] = mark
                self._news.append((topic, mark))
        return False


class Tenancy:
    """Keeps the mark of a session true for as long as a client is connected to it."""

    def __init__(self, session: Session, mark: Mark, *, retains: bool) -> None:
        self._session = session
        self._mark = mark
        self._retains = retains
        self._client: Client | None = None
        self._rival_until = 0.0
        self._share = ""

    @property
    def will(self) -> LastWill:
        """Frees the mark if the client dies."""
        return LastWill(
            self._session.mark, self._mark.but(state="free").encoded(), 0, self._retains
        )

    @property
    def rivalled_for(self) -> float:
        """For how many more seconds to say that another process wants this client id."""
        return max(self._rival_until - monotonic(), 0.0) if self._rival_until else 0.0

    def begin(
        self, client: Client, herald: Client, filters: tuple[str, ...] = (), share: str = ""
    ) -> None:
        """The session is subscribed: say so, now by `herald` and whenever somebody asks. Blocks.

        In an alarm RabbitMQ stops reading any connection that has ever published, acks and all.
        """
        self._client, self._mark, self._share = client, self._mark.but(filters=filters), share
        client.watch = _packets.counted(self._session.mark.encode()), self._hear
        client.subscribe([Filter(self._session.mark, qos=0, retained=NEVER)])
        herald.publish(self._session.mark, self._mark.encoded(), retain=self._retains)

    def end(self, *, erase: bool = False) -> None:
        """Queue the last word, to be followed by DISCONNECT."""
        self._say(b"" if erase else self._mark.but(state="free").encoded())
        self._client = None

    def _say(self, payload: bytes) -> None:
        if self._client is not None:
            self._client.publish(self._session.mark, payload, retain=self._retains)

    def _hear(self, packet: _packets.Packet) -> None:
        if self._client is None:
            return
        mark, mine = read_mark(packet, v5=self._client.v5)[1], self._mark
        if mark is None or mark == mine or (mark.state, mark.token) == ("claimed", mine.token):
            return
        if mark.state == "asking" and mark.member is not None and mine.member is not None:
            if mark.member and mine.member and mark.member != mine.member:
                self._start_sharing(self._client)
            elif mark.token != mine.token:
                self._rival_until = monotonic() + _RIVAL_SECONDS
        self._say(self._mark.encoded())

    def _start_sharing(self, client: Client) -> None:
        before = self._mark.filters
        after = tuple(_filters.shared(text, self._share) for text in before)
        if plain := [text for text in before if text not in after]:
            client.swap(
                plain, [Filter(text, retained=NEVER) for text in after if text not in before]
            )
            self._mark = self._mark.but(filters=after)
