"""What the delivery tracker asks its Subscription actor to do."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from actors.lease import Job
    from actors.ports import Producer
    from actors.values import DeadLetterCause, Delivery, Message, ToDead, ToRetry

Kind: TypeAlias = Literal[
    "ack", "ackAll", "nack", "nackAll", "reject", "channelClose", "channelError"
]


class Republish(NamedTuple):
    """Publish this, and answer with `Republished`."""

    serial: int
    producer: Producer
    target: ToRetry | ToDead
    message: Message


class Sleep(NamedTuple):
    """Answer with `Due` after the delay."""

    serial: int
    delay: float


class GaveUp(NamedTuple):
    """This event has failed for the last time. Keep `letter` in memory, if there is one."""

    delivery: Delivery
    cause: DeadLetterCause
    letter: Message | None


class Verdict(NamedTuple):
    """For telemetry: how these events were settled."""

    kind: Kind
    jobs: tuple[Job, ...]
    requeue: bool = False


Effect: TypeAlias = Republish | Sleep | GaveUp | Verdict
