"""Keeps a keyed subscription from consuming until its lost connection's events are requeued.

After a connection is lost on one side only, RabbitMQ sends events to the old consumer until a
heartbeat fails. Those come back after later events of their keys. An exclusive queue lasts as long
as that connection, so the new connection waits until it can declare the same one.

A busy queue can take seconds more to drop the old consumer and requeue its events, and it starts a
new consumer ahead of that work. So a bus that was a queue's only consumer also waits until the
queue has none.
"""

import math
import secrets
import weakref

from actors.ports import Outage, Refusal
from actors.supervision._clock import monotonic
from eventbus.transports.amqp import _frames
from eventbus.transports.amqp._frames import AmqpCall, CloseReason

_LONGEST_LOCK_WAIT = 60.0
_LONGEST_REQUEUE_WAIT = 10.0
"""The consumer may belong to a member that has joined since the last count."""


class LockHeld(Refusal):
    """A subscription waits for its `ConsumerLock`.

    It is a refusal because the queue is bound, so publishes need not wait. It is retried as soon as
    an outage is.
    """

    backoff = Outage.backoff

    def __init__(self) -> None:
        super().__init__("To keep keys in order, it waits for the broker to drop a lost link.")


def _goes_without_lock(reason: CloseReason) -> bool:
    """Whether to start without the lock: after any refusal but "locked", such as "forbidden"."""
    return not reason.is_locked()


class ConsumerLock:
    """The lock of one bus on one broker, which all its keyed subscriptions share. No I/O."""

    def __init__(self, prefix: str, heartbeat: float) -> None:
        self._prefix = prefix
        self._timeout = min(3 * heartbeat + 5 if heartbeat else math.inf, _LONGEST_LOCK_WAIT)
        self._name = prefix + secrets.token_hex(16)
        self._since: float | None = None
        self._unshared: dict[str, tuple[weakref.ref[object], float]] = {}
        """The queues whose only consumer was this bus, when it last counted. Each has the
        connection that consumed it, and the time when a later one stops waiting for that."""

    def call(self) -> AmqpCall:
        """Return the call that takes the lock. It fails while an earlier connection holds it."""
        if self._since is not None and monotonic() - self._since > self._timeout:
            # The node that holds it may be gone for good.
            self._name, self._since = self._prefix + secrets.token_hex(16), None
        call = _frames.declare_queue(self._name, {}, exclusive=True)
        return call._replace(tolerates=_goes_without_lock)

    def acquired(self) -> None:
        """Note that the call has succeeded."""
        self._since = None

    def blocks(self, reason: CloseReason) -> bool:
        """Whether this refusal means that the lock is held. The first one starts the timeout."""
        locked = reason.is_locked() and self._name.encode() in reason.method
        if locked and self._since is None:
            self._since = monotonic()
        return locked

    def note(self, connection: object, queue: str, *, alone: bool) -> None:
        """Note whether this connection is now the only one that consumes the queue."""
        if alone:
            self._unshared[queue] = weakref.ref(connection), math.inf
        else:
            self._unshared.pop(queue, None)

    def awaits_requeue(self, connection: object, queue: str) -> bool:
        """Whether a consumer of the queue is taken for a lost one. Asking starts the timeout."""
        if queue not in self._unshared:
            return False
        earlier, deadline = self._unshared[queue]
        if earlier() is connection:
            return False
        self._unshared[queue] = earlier, min(deadline, monotonic() + _LONGEST_REQUEUE_WAIT)
        return monotonic() < deadline
