"""What the delivery tracker asks its Subscription to do."""

from typing import Literal, NamedTuple, TypeAlias

from actors.messages import Delivered, Notify
from actors.model import DeadLetterCause, Delivery, Job, Message, ToDead, ToRetry

Kind: TypeAlias = Literal[
    "ack", "ackAll", "nack", "nackAll", "reject", "channelClose", "channelError"
]


class Republish(NamedTuple):
    """An effect: publish a retry or a dead letter, and answer with `Republished`."""

    serial: int
    broker: str
    target: ToRetry | ToDead
    message: Message
    unmatched: DeadLetterCause | None = None
    """Set on the copy by which an `Unmatched` event goes back to its group."""


class Unmatched(NamedTuple):
    """An effect: this member has no pattern for this event. Hand it back, or give it up."""

    serial: int
    cause: DeadLetterCause
    refused: ToRetry | None = None
    """The target, if the broker has just refused the event's copy."""


class Sleep(NamedTuple):
    """An effect: answer with `Due` after the delay."""

    serial: int
    delay: float
    deferred: bool = False
    """Whether the handler has asked for this wait."""


class Failed(NamedTuple):
    """An effect, for the log: this attempt has failed, and its event will run again."""

    delivery: Delivery
    cause: DeadLetterCause
    delay: float | None
    """The wait before the retry. None if the event is put back, at no cost in attempts."""


class GaveUp(NamedTuple):
    """An effect: this event has failed for good. Keep `letter` in memory, if there is one."""

    delivery: Delivery
    cause: DeadLetterCause
    letter: Message | None


class Verdict(NamedTuple):
    """An effect, for telemetry: how these events were settled."""

    kind: Kind
    jobs: tuple[Job, ...]
    requeue: bool = False


Effect: TypeAlias = Republish | Unmatched | Sleep | Failed | GaveUp | Notify | Verdict | Delivered
"""As an effect, a `Delivered` is received anew, so that its keys are looked for again."""
