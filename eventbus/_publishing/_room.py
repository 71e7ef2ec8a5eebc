"""What a publish does when there is no room, and waiting would block an event loop."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable

    from actors.plan import BrokerClient
    from actors.values import Outgoing

_OVERDRAFT = 100_000

debts: ContextVar[dict[str, Callable[[], bool]] | None] = ContextVar("eventbus_debts", default=None)
"""Set under a coroutine handler: for each topic that it has overdrawn, whether there is room."""


class Later(float):
    """A timeout of 0 from a caller that waits for room by itself, in place of getting `Full`."""

    retry: Callable[[], None] | None = None
    """Set if there was no room. It hands over the event as it was encoded, or raises `Full`."""
    error: BaseException | None = None
    """What ended the caller's wait, if the event has gone nowhere."""


def overdraw(broker: BrokerClient, outgoing: Outgoing) -> bool:
    """Put an event in a full in-process queue, if the caller is a coroutine handler.

    To wait would block the loop that may have to empty that queue. Its worker waits afterwards.
    """
    owed, producer = debts.get(), broker.producer
    if owed is None or broker.buffer is not None or not producer.put(outgoing, _OVERDRAFT):
        return False
    owed[outgoing.message.topic] = lambda: producer.wait_for_room(outgoing, 0, 0)
    return True
