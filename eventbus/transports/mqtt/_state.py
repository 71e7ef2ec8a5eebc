"""What a bus remembers about one broker from one connection to the next."""

import math
import os
import secrets
import threading

from actors.model import QueueSpec
from actors.supervision._clock import monotonic
from eventbus._broker import Broker
from eventbus.transports.mqtt import _topology, private_prefix

_TRUST_SECONDS = 30.0
"""How long a declared session is taken to exist. On 3.1.1 nothing tells that it was deleted."""
_TAKEOVER_SECONDS = 15.0
_EVICTION_SECONDS = 2.0
"""A hang-up this soon after a later connect of the same bus may have been caused by it."""
_EVICTIONS_FOR_TEST = 3


class MqttState:
    """The settings of one broker, and what its connections have learnt. Thread-safe."""

    def __init__(self, broker: Broker, bus_name: str | None) -> None:
        self.broker = broker
        self.v5 = broker.mqtt_version == "5"
        self.private = _topology.PrivateTopics(private_prefix(broker))
        self._prefix = broker.client_id or f"eventbus:~{_topology.word(bus_name or '')}"
        self._random = secrets.token_hex(6)
        self._lock = threading.Lock()
        self._opened: dict[str, QueueSpec] = {}
        self._declared: dict[tuple[str, bool], tuple[str, float]] = {}
        self._sessions: set[str] = set()
        self._expiry: int | None = None
        self._unechoed = 0
        self._hangups: tuple[object, int] = (None, 0)
        self._takeovers: dict[str, list[float]] = {}
        self.resends = False
        """Whether a test has shown that unacked events come again as soon as a client is back."""
        self.evicts = False
        """Whether the latest test found that a second connection ends the first."""
        self._connects = 0
        self._connected_at = self._tested_at = -math.inf
        self._evictions = 0

    @property
    def token(self) -> str:
        """Tells this bus from all others, including its copies in forked processes."""
        return f"{self._random}-{os.getpid()}"

    def client_id(self, suffix: str | None = None) -> str:
        """An id for a connection with a clean session: a new one, unless `suffix` is given."""
        return f"{self._prefix}:{suffix or secrets.token_hex(8)}"

    def was_opened(self, connection_name: str, spec: QueueSpec) -> bool:
        """Whether this subscription has had its retained events."""
        with self._lock:
            return self._opened.get(connection_name) is spec

    def set_opened(self, connection_name: str, spec: QueueSpec | None) -> None:
        """Note the subscription that a connection serves, or that it has ended."""
        with self._lock:
            self._opened.pop(connection_name, None)
            if spec is not None:
                self._opened[connection_name] = spec

    def declared_topic(self, spec: QueueSpec) -> str | None:
        """The topic that reaches a session, if that was declared lately."""
        with self._lock:
            topic, until = self._declared.get((spec.name, spec.dead), ("", 0.0))
        return topic if monotonic() < until else None

    def set_declared(self, spec: QueueSpec, topic: str | None) -> None:
        """Note the topic that reaches a session, or that the session is gone."""
        with self._lock:
            until = monotonic() + _TRUST_SECONDS if topic else 0.0
            self._declared[spec.name, spec.dead] = topic or "", until

    def clear_declared(self) -> None:
        """Trust no session to exist."""
        with self._lock:
            self._declared.clear()

    def set_session(self, client_id: str, *, exists: bool) -> bool:
        """Note that a session is subscribed, or deleted. Returns whether it was known before."""
        with self._lock:
            known = client_id in self._sessions
            (self._sessions.add if exists else self._sessions.discard)(client_id)
            return known

    def set_expiry(self, seconds: int | None) -> bool:
        """Note how long the broker keeps a session, None for ever. Returns whether that changed."""
        with self._lock:
            before, self._expiry = self._expiry, seconds
            return before != seconds

    @property
    def unechoed(self) -> int:
        """How many claims of a lock in a row the broker has not sent back."""
        with self._lock:
            return self._unechoed

    def count_unechoed(self) -> int:
        """Add one to `unechoed`, and return the new count."""
        with self._lock:
            self._unechoed += 1
            return self._unechoed

    def reset_unechoed(self) -> None:
        """Note that the broker has sent a claim back."""
        with self._lock:
            self._unechoed = 0

    def count_hangup(self, oldest: object) -> int:
        """Count a hang-up. Returns at how many in a row `oldest` was the oldest unacked event."""
        with self._lock:
            last, count = self._hangups
            self._hangups = oldest, count + 1 if oldest is not None and oldest is last else 1
            return self._hangups[1]

    def count_takeover(self, client_id: str, *, suspected: bool) -> int:
        """Count a hang-up. Returns how many recent ones in a row were suspected takeovers."""
        with self._lock:
            now, earlier = monotonic(), self._takeovers.pop(client_id, ())
            if not suspected:
                return 0
            recent = [at for at in earlier if at > now - _TAKEOVER_SECONDS]
            self._takeovers[client_id] = [*recent, now]
            return len(recent) + 1

    def count_connect(self) -> int:
        """Note that a CONNECT is being sent, and return its number."""
        with self._lock:
            self._connects, self._connected_at = self._connects + 1, monotonic()
            return self._connects

    def count_eviction(self, number: int) -> None:
        """Count the hang-up of connection `number` if a later connect may have caused it.

        Each connect is blamed for one hang-up at most.
        """
        with self._lock:
            if number < self._connects and monotonic() < self._connected_at + _EVICTION_SECONDS:
                self._evictions, self._connected_at = self._evictions + 1, -math.inf

    def take_eviction_test(self, *, again: bool) -> bool:
        """Whether the caller is the one to test `evicts` now. `again` repeats a positive test."""
        with self._lock:
            stale = again and monotonic() > self._tested_at + 2 * _EVICTION_SECONDS
            if not ((self.evicts and stale) or self._evictions >= _EVICTIONS_FOR_TEST):
                return False
            self._evictions, self._tested_at = 0, monotonic()
            return True
