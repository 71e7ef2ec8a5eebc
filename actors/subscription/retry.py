"""Decides whether a failed event is tried again, after how long, and where it waits meanwhile.

The delivery tracker asks this only if the worker has found that the exception allows a retry.
"""

from typing import NamedTuple

from actors.model import Delivery, ToRetry
from actors.plan import Policy


class Delay(NamedTuple):
    """How long an event waits for its next attempt."""

    seconds: float
    step: float | None = None
    """The delay before jitter, which names a retry queue. None if the handler has deferred it."""


def delay_after_failure(policy: Policy, delivery: Delivery, chance: float) -> Delay | None:
    """The wait before the next attempt, or None if this attempt was the last."""
    attempt = delivery.message.attempt or 1
    if attempt >= policy.attempts:
        return None
    return Delay(policy.delay(attempt, chance), policy.step(attempt))


def parking_place(policy: Policy, delivery: Delivery, delay: Delay) -> tuple[str, ToRetry] | None:
    """The broker and the target that keep the event until it is due. None to wait in memory."""
    capabilities = delivery.origin.capabilities
    worth_it = policy.parks(delay.seconds if delay.step is None else delay.step)
    if not (capabilities.parking and worth_it) or capabilities.retry_store is None:
        return None
    broker, queue = capabilities.retry_store
    return broker, ToRetry(queue, *delay)
