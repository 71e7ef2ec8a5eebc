"""What the ledger asks its Subscription actor to do."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from actors.lease import Job
    from actors.ports import Inlet
    from actors.values import Delivery, Flaw, Message, ToDead, ToRetry

Kind: TypeAlias = Literal[
    "ack", "ackAll", "nack", "nackAll", "reject", "channelClose", "channelError"
]


class Copy(NamedTuple):
    """Publish this, and answer with `Copied`."""

    serial: int
    inlet: Inlet
    target: ToRetry | ToDead
    message: Message


class Sleep(NamedTuple):
    """Answer with `Due` after the delay."""

    serial: int
    delay: float


class GaveUp(NamedTuple):
    """This event has failed for the last time. Keep `letter` in memory, if there is one."""

    delivery: Delivery
    flaw: Flaw
    letter: Message | None


class Verdict(NamedTuple):
    """For telemetry: how these events were settled."""

    kind: Kind
    jobs: tuple[Job, ...]
    requeue: bool = False


Effect: TypeAlias = Copy | Sleep | GaveUp | Verdict
