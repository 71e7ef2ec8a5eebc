"""Ties what a handler publishes to the event that it is handling."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeAlias

from actors.promise import SAFE

if TYPE_CHECKING:
    from collections.abc import Callable

    from actors.messages import Decided
    from actors.model import Outgoing
    from actors.plan import BrokerClient
    from actors.subscription.control import SubscriptionControl
    from eventbus._runtime.lifecycle import Engine
    from eventbus._runtime.publish import Receipt

Relay: TypeAlias = "Callable[[Engine, list[tuple[BrokerClient, Outgoing]], float | None], None]"


class HandlerContext:
    """One worker's place: its calls come one after another."""

    __slots__ = ("calling", "control", "receipts", "relay")

    def __init__(self, control: SubscriptionControl) -> None:
        self.control = control
        self.calling: int | tuple[int, ...] = 0
        """The serial of the running call, the serials of a batch, or 0 between calls."""
        self.receipts: list[Receipt] = []
        """What the running call has published that was not safe at once."""
        self.relay: Relay | None = None
        """In a child process, takes the publishes of a bus that does not run there."""

    def pending_publishes(self) -> tuple[Receipt, ...]:
        """What must be safe before an ack. A failure that the handler has caught is its own."""
        return tuple(r for r in self.receipts.copy() if r._outcome is not SAFE and not r._told)

    def decide(self, decision: Decided) -> None:
        """See `Settler.decide`."""
        pending_publishes, calling = self.pending_publishes(), self.calling
        if pending_publishes and decision.serial in (
            calling if isinstance(calling, tuple) else (calling,)
        ):
            decision = decision._replace(promises=pending_publishes)
        self.control.send(decision)


current: ContextVar[HandlerContext | None] = ContextVar("eventbus_scope", default=None)


def in_handler() -> bool:
    """Whether this code runs under a handler, where waiting for handlers would never end."""
    handler_context = current.get()
    return handler_context is not None and bool(handler_context.calling)
