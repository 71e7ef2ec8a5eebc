"""The client id lock: a retained message by which buses take turns at a session.

A broker gives a session to whoever connects last, and cannot be asked who has it. So a bus reads
the lock first, on a connection of its own. It claims a free lock, and the broker's order of
messages decides between claims. A lock that is not free may be left from a crash: it counts only
if its holder publishes it again when asked.
"""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Literal

import msgspec
from msgspec.structs import replace

from actors.model import Message
from actors.ports import Outage, Refusal
from actors.supervision import Backoff
from actors.supervision._clock import monotonic
from eventbus.transports.mqtt import _packets, _topology
from eventbus.transports.mqtt._connection import Hangup, MqttClient, MqttContext
from eventbus.transports.mqtt._paho import NEVER, ConnectOptions, Filter

_ANSWER_SECONDS = 1.5
_PUBACK_SECONDS = 2.0
_RETAINED_SECONDS = 0.25
_CLAIM_SECONDS = 5.0
_CONFLICT_SECONDS = 5.5  # Longer than the other process waits between tries.
_THROTTLED_CLAIMS = 8
"""After this many throttled claims in a row, the private topics count as forbidden."""


class ClientIdInUse(Refusal):
    """Another client is using a client id that this one needs."""

    backoff = Backoff(first=3.0, most=4.0)


class ClientIdLock(msgspec.Struct, frozen=True):
    """Says who uses a session. Brokers store it as JSON, so fields may only be added."""

    state: Literal["free", "asking", "claimed", "visited", "held"] = "free"
    """`visited` is a brief use, such as a declaration; `held` lasts. `asking` is never retained."""
    token: str = ""
    """Identifies the lock's writer."""
    member: str | None = None
    """The writer's member id in its group. Two members with the same id conflict. "" is a member
    that cannot share, and conflicts with any other. None is a writer that is not a member."""
    filters: tuple[str, ...] = ()
    """What the session may be subscribed to, since the broker does not tell."""

    def is_held(self) -> bool:
        """Whether the lock's writer means to stay connected."""
        return self.state == "held"

    def encode(self, **changes: object) -> bytes:
        """The payload for this lock, with these fields changed."""
        return msgspec.json.encode(replace(self, **changes))


def read_lock(packet: _packets.Packet, *, v5: bool) -> tuple[str, ClientIdLock | None]:
    """Parse a PUBLISH into its topic and its lock, which is None if the payload is not one."""
    first, body = packet
    topic = b""
    try:
        topic, _, at = _packets.read_publish(first, body)
        lock = msgspec.json.decode(body[_packets.payload_at(body, at, v5) :], type=ClientIdLock)
    except (ValueError, RecursionError, msgspec.DecodeError):
        lock = None
    return topic.decode(errors="replace"), lock


class LockReader(MqttClient):
    """A short-lived connection that reads and claims locks. Its methods block."""

    def __init__(self, context: MqttContext) -> None:
        self.locks: dict[str, ClientIdLock] = {}
        """The latest lock on each topic."""
        self.denied = False
        """Whether the broker keeps this user from the private topics."""
        self._updates: deque[tuple[str, ClientIdLock]] = deque()
        self._puback_codes: list[int] = []
        super().__init__(context)

    @property
    def reliable(self) -> bool:
        """Whether the locks tell the truth about who is connected."""
        return self.connack.retains and not self.denied

    def watch(self, *filters: str) -> None:
        """Subscribe to these lock topics, which fills `locks` and keeps it up to date."""
        try:
            codes = self.subscribe([Filter(text, qos=0) for text in filters])
        except Hangup as hangup:
            raise Outage(self._explain_ban(f"{hangup} That was at a subscription to")) from None
        self.denied = any(code >= _packets.FIRST_FAILURE for code in codes)
        if not self.denied:
            self.round_trip()

    def await_locks(self, sessions: Iterable[_topology.MqttSession]) -> None:
        """Wait briefly for these sessions' locks: aedes may answer a ping before it sends them."""
        topics = {session.lock for session in sessions}
        self.until(lambda: topics <= self.locks.keys(), _RETAINED_SECONDS)

    def read(self) -> None:
        super().read()
        for packet in () if self.disconnecting else self.take():
            if packet[0] == _packets.PUBACK:
                self._puback_codes.append(packet[1][2] if len(packet[1]) > 2 else 0)
                continue
            topic, lock = read_lock(packet, v5=self.v5)
            if lock is not None and lock.state != "asking":
                self.locks[topic] = lock
                self._updates.append((topic, lock))

    def claim(
        self,
        session: _topology.MqttSession,
        mine: ClientIdLock,
        give_up: Callable[[ClientIdLock], bool] = ClientIdLock.is_held,
    ) -> ClientIdLock | None:
        """Wait for a turn at the session, and return None once it is ours or locks are `denied`.

        If another client is using the session and its lock meets `give_up`, return that lock.
        """
        topic, deadline = session.lock, monotonic() + _CLAIM_SECONDS
        other = self.locks.get(topic)
        while not self.denied:
            if other is None or other.state == "free" or other.token == mine.token:
                other = self._publish_claim(topic, mine)
                if other is None or other.state == "free":
                    break
            if monotonic() > deadline:
                text = f"Another process is busy with the session {session.id!r}. Try again."
                raise ClientIdInUse(text)
            self._updates.clear()
            self.publish(topic, mine.encode(state="asking"))
            other = self._next(topic, _ANSWER_SECONDS, but_not=mine.token)
            if other is not None and other.state != "free":
                if other.state != "claimed" and give_up(other):
                    return other
                other = self._next(topic, 0.2, but_not=mine.token) or other
        return None

    def erase(self, session: _topology.MqttSession) -> None:
        """Remove a session's lock from the broker."""
        if self.reliable:
            self.publish(session.lock, b"", retain=True)
            self.round_trip()

    def connect(self, options: ConnectOptions, topic: str, mine: ClientIdLock) -> MqttClient:
        """Connect to a claimed session, as the holder of its lock if the broker allows locks."""
        if not self.denied:
            return LockHolder(self, options, topic, mine)
        client, private = MqttClient(self.context, options), self.context.state.private
        client.remark = f", which refuses '{private.root}#'. Allow that, or set a private_prefix"
        return client

    def publish_confirmed(self, topic: str, payload: bytes, *, retain: bool = False) -> None:
        """Publish, and wait for any PUBACK. A broker that bans the topic may send none."""
        state, codes = self.context.state, self._puback_codes
        codes.clear()
        self.publish(topic, payload, self.connack.qos, retain=retain)
        # The first wait is short, so that the status soon has the likely cause.
        again = state.unechoed > 0
        timeout = self.context.dialer.timeout if again else _PUBACK_SECONDS
        if self.connack.qos and not self.until(lambda: codes, timeout):
            self.round_trip()
            if not codes:
                state.count_unechoed()
                text = self._explain_ban(f"{self.label} answers pings, but confirms no publish to")
                raise (Refusal if again else Outage)(text)

    def _publish_claim(self, topic: str, mine: ClientIdLock) -> ClientIdLock | None:
        """Publish a claim. Returns the last lock of another client that came before its echo."""
        state, connack, codes = self.context.state, self.connack, self._puback_codes
        claim = replace(mine, state="claimed", filters=self.locks.get(topic, mine).filters)
        before, filters = None, claim.filters
        self._updates.clear()
        try:
            self.publish_confirmed(topic, claim.encode(), retain=connack.retains)
            refused = any(code >= _packets.FIRST_FAILURE for code in codes)
            throttled = any(map(connack.is_throttling, codes))
            if throttled and state.count_unechoed() <= _THROTTLED_CLAIMS:
                raise Outage(f"{self.label} is throttling publishes. Raise its limit or quota.")
            timeout = 0.0 if refused else 0.1 if state.unechoed else _ANSWER_SECONDS
            while (
                lock := self._next(topic, timeout) or self._next_after_round_trip(topic)
            ) is not None:
                if lock == claim:
                    state.reset_unechoed()
                    if self.locks[topic] == claim:
                        # Add the filters of locks that arrived after the claim was sent.
                        self.locks[topic] = replace(claim, filters=tuple(dict.fromkeys(filters)))
                    return before
                filters += lock.filters
                before = before if lock.token == mine.token else lock
        except Hangup as hangup:
            # Some brokers refuse by hanging up. On 3.1.1 only repetition tells that from an outage.
            repeated = hangup.orderly and state.count_unechoed() > 3
            if hangup.code != _packets.NOT_AUTHORIZED and not repeated:
                raise Outage(self._explain_ban(f"{hangup} That was at a publish to")) from None
        state.count_unechoed()
        self.denied = True
        return None

    def _explain_ban(self, what: str) -> str:
        """Complete the sentence `what` with the private topics, and add how to allow them."""
        private = self.context.state.private
        dollar = ", as some do with all that start with '$'" if private.root[0] == "$" else ""
        return f"{what} '{private.root}#'. It may forbid these topics{dollar}. {private.advice}"

    def _next_after_round_trip(self, topic: str) -> ClientIdLock | None:
        """Look again after a round trip, since a slow link may have held the lock back."""
        self.round_trip()
        return self._next(topic, 0)

    def _next(self, topic: str, timeout: float, but_not: str | None = None) -> ClientIdLock | None:
        deadline = monotonic() + timeout
        while self.until(lambda: self._updates, deadline - monotonic()):
            where, lock = self._updates.popleft()
            if where == topic and lock.token != but_not:
                return lock
        return None


class LockHolder(MqttClient):
    """A connection that holds its session's lock, and publishes it again whenever it is asked."""

    def __init__(
        self, reader: LockReader, options: ConnectOptions, topic: str, lock: ClientIdLock
    ) -> None:
        self.conflict_until = 0.0
        """Until when to report that another process wants this client id."""
        self._topic = topic
        self._lock = lock
        self._retains = reader.connack.retains
        self._share = ""
        will = Message(topic, self._released(options), persist=False, retain=self._retains)
        super().__init__(reader.context, options._replace(will=options.will or will))

    def announce(self, through: MqttClient, filters: tuple[str, ...] = (), share: str = "") -> None:
        """Publish the lock, once the session is subscribed. Blocks.

        In an alarm RabbitMQ stops reading any connection that has ever published, acks and all, so
        a consumer publishes `through` another one.
        """
        self._lock, self._share = replace(self._lock, filters=filters), share
        self._intercept = _packets.counted(self._topic.encode()), self._on_lock
        self.subscribe([Filter(self._topic, qos=0, retained=NEVER)])
        through.publish(self._topic, self._lock.encode(), retain=self._retains)

    def queue_disconnect(self, *, forget: bool = False) -> None:
        if not self.disconnecting:
            self.publish(self._topic, self._released(self.options), retain=self._retains)
        super().queue_disconnect(forget=forget)

    def _released(self, options: ConnectOptions) -> bytes:
        """The payload that frees the lock. A clean session leaves nothing, so it is erased."""
        return self._lock.encode(state="free") if options.durable else b""

    def _on_lock(self, packet: _packets.Packet) -> None:
        lock, mine = read_lock(packet, v5=self.v5)[1], self._lock
        if lock is None or lock == mine or (lock.state, lock.token) == ("claimed", mine.token):
            return
        if lock.state == "asking" and lock.member is not None and mine.member is not None:
            if lock.member and mine.member and lock.member != mine.member:
                self._start_sharing()
            elif lock.token != mine.token:
                self.conflict_until = monotonic() + _CONFLICT_SECONDS
        self.publish(self._topic, self._lock.encode(), retain=self._retains)

    def _start_sharing(self) -> None:
        """Replace plain filters by shared ones. Subscribing first leaves no gap between them."""
        before = self._lock.filters
        direct = f"{self._topic}/"
        after = tuple(
            text if text.startswith(direct) else _topology.shared(text, self._share)
            for text in before
        )
        if plain := [text for text in before if text not in after]:
            added = [Filter(text, retained=NEVER) for text in after if text not in before]
            self._unawaited.append(self._paho.subscribe(added))
            self.unsubscribe(plain, wait=False)
            self._lock = replace(self._lock, filters=after)
