"""Keeps a keyed subscription from consuming beside its own lost connection.

After a link is lost on one side only, RabbitMQ deals events to the old consumer until a heartbeat
fails. Those come back after later events of their keys. An exclusive queue lasts exactly as long as
that consumer, so the new connection waits until it can declare the same one.
"""

from __future__ import annotations

import secrets
import time

from actors.ports import Outage, Refusal
from eventbus.transports.amqp import _frames

_LOCKED = 405
_ANY_OTHER_FAULT = "^(?!RESOURCE_LOCKED)"
"""Such as a missing permission. The subscription then goes without the fence."""
_LONGEST = 60.0


class Fenced(Refusal):
    """Its queue is bound, so publishes need not wait. The end of the wait must be seen soon."""

    backoff = Outage.backoff


class ConsumerLock:
    """Outlives connections, and is used by one at a time."""

    def __init__(self, prefix: str, heartbeat: float) -> None:
        self._prefix = prefix
        self._timeout = min(3 * heartbeat + 5, _LONGEST) if heartbeat else _LONGEST
        self._name = prefix + secrets.token_hex(16)
        self._since: float | None = None

    def call(self) -> _frames.AmqpCall:
        """Fails while the broker keeps a connection that made this call before."""
        if self._since is not None and time.monotonic() - self._since > self._timeout:
            # The node that holds it may be gone for good.
            self._name, self._since = self._prefix + secrets.token_hex(16), None
        return _frames.declare_queue(self._name, {}, exclusive=True)._replace(
            excused=_ANY_OTHER_FAULT
        )

    def passed(self) -> None:
        """The call has been answered."""
        self._since = None

    def blocks(self, fault: _frames.CloseReason) -> bool:
        """Whether this is the call's failure. The first one starts the wait."""
        locked = fault.code == _LOCKED and self._name in fault.text
        if locked and self._since is None:
            self._since = time.monotonic()
        return locked
