"""Begins and mends faults, and keeps two of them from having the same victim.

Each fault is a generator: it does its harm, yields how long that lasts, and mends it. It first
yields the name of its victim, which begins with that of a role or a broker, or it ends at once if
there is no victim just now.
"""

import contextlib
import random
import subprocess
import time

from tests.campaign.history import record
from tests.campaign.processes import Processes

BROKER_TROUBLE = (RuntimeError, AssertionError, KeyError, subprocess.TimeoutExpired)


class Injector:
    """The seed fixes the deck of faults. Their victims also depend on what is busy at the time."""

    def __init__(self, stage: Processes, seed: int, count: int, shares: dict[str, float]) -> None:
        self.early = True
        self._stage = stage
        self._random = random.Random(seed)
        self._busy: set[object] = set()
        self._active: dict[object, tuple[float, str, str]] = {}
        kinds, weights = list(shares), list(shares.values())
        self.deck = kinds + self._random.choices(kinds, weights, k=max(count - len(kinds), 0))
        self._random.shuffle(self.deck)
        del self.deck[count:]

    @property
    def mended(self) -> bool:
        return not self._active

    def inject(self, among: list[str] | None = None) -> None:
        """Begin the first fault that has a victim: of the deck, or of this part of it."""
        for kind in dict.fromkeys(among or self.deck):
            fault = getattr(self, kind)()
            if (victim := next(fault, None)) is not None:
                self.deck.remove(kind)
                record(self._stage.history, "fault", kind, victim)
                self._advance(fault, kind, victim)
                return

    def mend(self) -> None:
        for fault, (due, kind, victim) in list(self._active.items()):
            if due <= time.monotonic():
                self._advance(fault, kind, victim)

    def _advance(self, fault, kind: str, victim: str) -> None:
        self._active.pop(fault, None)
        if (wait := next(fault, None)) is None:
            record(self._stage.history, "mended", kind, victim)
        else:
            self._active[fault] = time.monotonic() + wait, kind, victim

    @contextlib.contextmanager
    def _claim(self, *victims):
        self._busy.update(victims)
        try:
            yield
        finally:
            self._busy.difference_update(victims)

    def _pick(self, candidates):
        free = [one for one in candidates if one not in self._busy]
        return self._random.choice(free) if free else None

    def _roles(self, fits=lambda role: True):
        stage = self._stage
        return [
            r for r in stage.running if fits(r) and stage.life(r).age and not stage.life(r).doomed
        ]

    def _mortal(self, role) -> bool:
        return role.killed == "always" or (role.killed == "early" and self.early)

    def _await(self, condition, timeout: float):
        """Wait within a fault. What never comes about is for the checker to find."""
        deadline = time.monotonic() + timeout
        while not condition() and time.monotonic() < deadline:
            yield 0.1
