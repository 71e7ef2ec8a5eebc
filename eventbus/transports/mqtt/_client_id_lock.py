"""Marks: retained messages by which buses take turns at a client id.

A broker gives a session to whoever connects last, and cannot be asked who has it. So a bus looks
first, on a connection of its own. It claims a free mark, and the broker's order of messages
decides between claims. A mark that is not free may be left from a crash: it counts only if its
holder writes it again when asked.
"""

from __future__ import annotations

import os
import secrets
from collections import deque
from time import monotonic
from typing import TYPE_CHECKING, Literal

import msgspec

from actors.ports import Outage, Refusal
from actors.supervision import Backoff
from eventbus.transports.mqtt import _packets, _topology
from eventbus.transports.mqtt._connection import Hangup, MqttClient
from eventbus.transports.mqtt._paho import NEVER, Filter, LastWill
from eventbus.transports.mqtt._topology import word

if TYPE_CHECKING:
    from collections.abc import Callable

    from actors.model import QueueSpec
    from actors.supervision import Setback
    from eventbus._broker import Broker
    from eventbus.transports.mqtt._topology import MqttSession

_ANSWER_SECONDS = 1.5
_TURN_SECONDS = 5.0
_RIVAL_SECONDS = 5.5  # Longer than a rival waits between tries.
_NOT_AUTHORIZED = 0x87


class ClientIdLock(msgspec.Struct, frozen=True):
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

    def but(self, **changes: object) -> ClientIdLock:
        """A copy with other values."""
        return msgspec.structs.replace(self, **changes)

    def encoded(self) -> bytes:
        """As it is on the broker."""
        return msgspec.json.encode(self)


def read_lock(packet: _packets.Packet, *, v5: bool) -> tuple[str, ClientIdLock | None]:
    """A PUBLISH's topic, and its mark if it is one."""
    first, body = packet
    topic = b""
    try:
        topic, _, at = _packets.read_publish(first, body)
        lock = msgspec.json.decode(body[_packets.payload_at(body, at, v5) :], type=ClientIdLock)
    except (ValueError, RecursionError, msgspec.DecodeError):
        lock = None
    return topic.decode(errors="replace"), lock


class LockReader:
    """Reads and claims marks. Every method blocks."""

    def __init__(self, client: MqttClient, state: MqttState) -> None:
        self.connack = client.connack
        self.locks: dict[str, ClientIdLock] = {}
        """The latest on each topic."""
        self.denied = False
        """Whether the broker keeps this user from the private topics."""
        self.client = client
        self._state = state
        self._news: deque[tuple[str, ClientIdLock]] = deque()
        self._codes: list[int] = []

    @property
    def reliable(self) -> bool:
        """Whether the marks tell the truth about who is connected."""
        return self.connack.retains and not self.denied

    def watch(self, *filters: str) -> None:
        """Fill `locks`, and keep it up to date."""
        codes = self.client.subscribe([Filter(text, qos=0) for text in filters])
        self.denied = any(code >= _packets.FIRST_FAILURE for code in codes)
        if not self.denied:
            self.client.sync()
            self._collect()

    def claim(
        self, session: MqttSession, mine: ClientIdLock, final: Callable[[ClientIdLock], bool]
    ) -> ClientIdLock | None:
        """Wait for a turn at the session. Or, if its user is there and `final`, return its mark."""
        topic, deadline = session.lock, monotonic() + _TURN_SECONDS
        self._collect()
        other = self.locks.get(topic)
        while not self.denied:
            if other is None or other.state == "free" or other.token == mine.token:
                other = self._write_claim(topic, mine)
                if other is None or other.state == "free":
                    break
            if monotonic() > deadline:
                raise ClientIdInUse(
                    f"Another process is busy with the session {session.id!r}. Try again."
                )
            self._news.clear()
            self.client.publish(topic, mine.but(state="asking").encoded())
            other = self._next(topic, _ANSWER_SECONDS, but_not=mine.token)
            if other is not None and other.state != "free":
                if other.state != "claimed" and final(other):
                    return other
                other = self._next(topic, 0.2, but_not=mine.token) or other
        return None

    def erase(self, session: MqttSession) -> None:
        """Remove a mark."""
        if self.reliable:
            self.client.publish(session.lock, b"", retain=True)
            self.client.sync()

    def withdraw(self, session: MqttSession) -> None:
        """Take back a claim to a session that does not exist, and tell whoever waits for a turn."""
        self.erase(session)
        self.client.publish(session.lock, ClientIdLock().encoded())

    def _write_claim(self, topic: str, mine: ClientIdLock) -> ClientIdLock | None:
        """Returns the last mark by another that the broker put before this one."""
        client, state = self.client, self._state
        claim = mine.but(state="claimed", filters=self.locks.get(topic, mine).filters)
        before = None
        self._news.clear()
        self._codes.clear()
        client.publish(topic, claim.encoded(), self.connack.qos, retain=self.connack.retains)
        try:
            client.expect(lambda: self._collect() or self._codes or not self.connack.qos)
            refused = any(code >= _packets.FIRST_FAILURE for code in self._codes)
            timeout = 0.0 if refused else 0.1 if state.unechoed else _ANSWER_SECONDS
            while (lock := self._next(topic, timeout) or self._overdue(topic)) is not None:
                if lock == claim:
                    state.unechoed = 0
                    return before
                before = before if lock.token == mine.token else lock
        except Hangup as hangup:
            # Some brokers say no by hanging up, which on 3.1.1 only repetition tells from a cut.
            state.unechoed += hangup.orderly
            if hangup.code != _NOT_AUTHORIZED and not (hangup.orderly and state.unechoed > 3):
                raise Outage(str(hangup)) from None
        state.unechoed += 1
        self.denied = True
        return None

    def _overdue(self, topic: str) -> ClientIdLock | None:
        """A silence may be the link's. What it held back has come after a round trip."""
        self.client.sync()
        return self._next(topic, 0)

    def _next(self, topic: str, timeout: float, but_not: str | None = None) -> ClientIdLock | None:
        deadline = monotonic() + timeout
        while self.client.until(lambda: self._collect() or self._news, deadline - monotonic()):
            where, lock = self._news.popleft()
            if where == topic and lock.token != but_not:
                return lock
        return None

    def _collect(self) -> bool:
        """Sort what has been read. Returns False, to stand first in a condition."""
        for packet in self.client.take():
            if packet[0] == _packets.PUBACK:
                self._codes.append(packet[1][2] if len(packet[1]) > 2 else 0)
                continue
            topic, lock = read_lock(packet, v5=self.client.v5)
            if lock is not None and lock.state != "asking":
                self.locks[topic] = lock
                self._news.append((topic, lock))
        return False


class LockHolder:
    """Keeps the mark of a session true for as long as a client is connected to it."""

    def __init__(self, session: MqttSession, lock: ClientIdLock, *, retains: bool) -> None:
        self._session = session
        self._lock = lock
        self._retains = retains
        self._client: MqttClient | None = None
        self._rival_until = 0.0
        self._share = ""

    @property
    def will(self) -> LastWill:
        """Frees the mark if the client dies."""
        return LastWill(
            self._session.lock, self._lock.but(state="free").encoded(), 0, self._retains
        )

    @property
    def rivalled_for(self) -> float:
        """For how many more seconds to say that another process wants this client id."""
        return max(self._rival_until - monotonic(), 0.0) if self._rival_until else 0.0

    def begin(
        self,
        client: MqttClient,
        announcer: MqttClient,
        filters: tuple[str, ...] = (),
        share: str = "",
    ) -> None:
        """The session is subscribed: say so, now by `announcer` and whenever somebody asks. Blocks.

        In an alarm RabbitMQ stops reading any connection that has ever published, acks and all.
        """
        self._client, self._lock, self._share = client, self._lock.but(filters=filters), share
        client.watch = _packets.counted(self._session.lock.encode()), self._hear
        client.subscribe([Filter(self._session.lock, qos=0, retained=NEVER)])
        announcer.publish(self._session.lock, self._lock.encoded(), retain=self._retains)

    def end(self, *, erase: bool = False) -> None:
        """Queue the last word, to be followed by DISCONNECT."""
        self._say(b"" if erase else self._lock.but(state="free").encoded())
        self._client = None

    def _say(self, payload: bytes) -> None:
        if self._client is not None:
            self._client.publish(self._session.lock, payload, retain=self._retains)

    def _hear(self, packet: _packets.Packet) -> None:
        if self._client is None:
            return
        lock, mine = read_lock(packet, v5=self._client.v5)[1], self._lock
        if lock is None or lock == mine or (lock.state, lock.token) == ("claimed", mine.token):
            return
        if lock.state == "asking" and lock.member is not None and mine.member is not None:
            if lock.member and mine.member and lock.member != mine.member:
                self._start_sharing(self._client)
            elif lock.token != mine.token:
                self._rival_until = monotonic() + _RIVAL_SECONDS
        self._say(self._lock.encoded())

    def _start_sharing(self, client: MqttClient) -> None:
        before = self._lock.filters
        after = tuple(_topology.shared(text, self._share) for text in before)
        if plain := [text for text in before if text not in after]:
            client.swap(
                plain, [Filter(text, retained=NEVER) for text in after if text not in before]
            )
            self._lock = self._lock.but(filters=after)


_TAKEN_OVER = 0x8E
_FIGHT_SECONDS = 15.0
_CLOSES_IN_A_FIGHT = 4


class ClientIdInUse(Refusal):
    """Another client is using a client id that this one needs."""

    backoff = Backoff(first=3.0, most=4.0)


class Takeovers:
    """Remembers, by client id, the hang-ups that may have been a rival's doing."""

    def __init__(self) -> None:
        self._closes: dict[str, list[float]] = {}

    def judge(self, client_id: str, hangup: Hangup, *, guess: bool) -> Setback:
        """What the end of a connection means. One takeover is an outage, and more are a fight.

        Most brokers just close the older connection. With `guess`, such closes are counted too.
        """
        told = hangup.code == _TAKEN_OVER
        if not told and not (guess and hangup.orderly and hangup.code is None):
            self._closes.pop(client_id, None)
            return hangup
        now = monotonic()
        closes = [at for at in self._closes.get(client_id, ()) if at > now - _FIGHT_SECONDS]
        self._closes[client_id] = closes = [*closes[-_CLOSES_IN_A_FIGHT:], now]
        if len(closes) < (2 if told else _CLOSES_IN_A_FIGHT):
            return hangup
        return ClientIdInUse(
            f"{hangup} That keeps happening, so another client {'is' if told else 'seems to be'} "
            f"taking over the client id {client_id!r}. Give each process a client_id of its own."
        )


def in_use(client_id: str) -> str:
    """What both sides say when two processes want one client id."""
    return (
        f"Another process uses the same client id, {client_id!r}, and one would take over the "
        "other's session. Give each process a client_id of its own, which stays over restarts."
    )


def no_sharing(spec: QueueSpec) -> str:
    """What both sides say when a source has a second member and cannot."""
    return (
        f"Another subscription uses the client id {_topology.primary(spec.name).id!r}, and one would "
        f"take over the other's session: {spec.name!r} can have only one member without shared "
        "subscriptions. Use workers=, or mqtt_version='5' on a broker that has them."
    )


def dead_in_use(spec: QueueSpec) -> str:
    """What is said when a second client wants the session of the dead letters."""
    return (
        f"A subscription to '!!GLOBAL_DLQ' is taking the dead letters of {spec.name!r}, and MQTT "
        "lets only one client into their session. End that subscription first."
    )


class MqttState:
    """Shared by threads: each entry has one writer, or may be lost without harm."""

    def __init__(self, broker: Broker, bus_name: str | None) -> None:
        self.broker = broker
        self.v5 = broker.mqtt_version == "5"
        self.opened: dict[str, QueueSpec] = {}
        """By lane, the sources that have had their retained events."""
        self.declared: dict[tuple[str, bool], tuple[str, float]] = {}
        """By name and `dead`, the direct_topic of a session that exists, and until when to believe so."""
        self.unechoed = 0
        """How many marks in a row the broker has not given back."""
        self.stalls: tuple[object, int] = (None, 0)
        """The oldest unanswered event at the last hang-up, and at how many in a row it was."""
        self.takeovers = Takeovers()
        self._prefix = broker.client_id or f"eventbus:~{word(bus_name or '')}"
        self._random = secrets.token_hex(6)

    @property
    def token(self) -> str:
        """Tells this bus from all others, its copies in forked processes too."""
        return f"{self._random}-{os.getpid()}"

    def client_id(self, ending: str | None = None) -> str:
        """An id for a connection without a lasting session: a new one, unless `ending` is given."""
        return f"{self._prefix}:{ending or secrets.token_hex(8)}"
