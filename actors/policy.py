"""How one subscription wants its events handled."""

from __future__ import annotations

from typing import NamedTuple

from actors.supervision import Backoff
from actors.values import Reason

_SPREAD = 0.2
_SHORT = 0.5


class Policy(NamedTuple):
    """The options of `subscribe` that the Subscription actor acts on."""

    manual: bool = False
    keyed: bool = False
    attempts: int = 1
    backoff: Backoff = Backoff(first=0.0)
    timeout: float | None = None
    batch: int | None = None
    batch_wait: float = 0.0
    rate: float | None = None
    prefetch: int | None = None
    limit: int | None = None
    dedupe: bool = False
    """Whether one event may come by several consumers."""
    remote: bool = True
    """Whether any consumer is from a broker, which refills the window while a worker runs."""
    refusal: Reason = "failed"
    """The reason of a dead letter whose handler published something that was refused."""

    def step(self, attempt: int) -> float:
        """The delay after this attempt has failed, before jitter."""
        return self.backoff._ceiling(attempt)

    def parks(self, step: float) -> bool:
        """Whether to park such a retry where that can be done. Others wait in memory."""
        return step >= _SHORT and not self.keyed

    def parked_steps(self) -> tuple[float, ...]:
        """Every delay of a parked retry, among the first thousand."""
        steps = {self.step(attempt) for attempt in range(1, min(self.attempts, 1000))}
        return tuple(sorted(filter(self.parks, steps)))

    def delay(self, attempt: int, chance: float) -> float:
        """The jittered delay, for a `chance` from 0 to 1: up to a fifth more, within the cap."""
        least = min(self.step(attempt), self.backoff.most / (1 + _SPREAD))
        return least * (1 + _SPREAD * chance)
