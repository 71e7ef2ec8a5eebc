"""What a stall is, and how it is reported.

An actor is stalled when events wait for it, it has made no progress for `STALL_AFTER` seconds, and
it can name a cause. A wait that is sure to end, or that the application has asked for, has no
cause. docs/guarantees.md lists every wait with its end or its cause.
"""

import logging
from collections.abc import Callable
from typing import NamedTuple

from actors.health import HealthRegistry, Readiness
from actors.supervision import Actor, Timer

log = logging.getLogger("eventbus")

STALL_AFTER = 5.0
CHECK_EVERY = 0.5
_CHECKS = round(STALL_AFTER / CHECK_EVERY)
"""Checks are counted in place of seconds, so a suspension of the process counts as only one."""


class Stall(NamedTuple):
    """Why events cannot go on."""

    cause: str
    """The text for the status and the log, with the fix. It is the same while the stall lasts."""
    needs_restart: bool = False


class CheckProgress(NamedTuple):
    """A timer. The actor answers it by calling `StallDetector.check`."""


class StallDetector:
    """Watches the progress of one actor, on its thread, and sets the state of its component."""

    def __init__(
        self,
        actor: Actor,
        key: str,
        subject: str,
        health: HealthRegistry,
        diagnose: Callable[[], Stall | None],
    ) -> None:
        self.stall: Stall | None = None
        self.quiet_checks = 0
        """How many checks in a row have found no progress."""
        self._actor = actor
        self._key = key
        self._subject = subject
        self._health = health
        self._diagnose = diagnose
        self._progress = 0
        self._timer: Timer | None = None
        self._logged: Stall | None = None

    def update(self, *, waiting: bool, progress: int) -> None:
        """Say, after each turn, whether events wait. A change in `progress` counts as progress."""
        if progress != self._progress or not waiting:
            self._progress, self.quiet_checks = progress, 0
            if self.stall is not None:
                self.report(None)
        if not waiting:
            self._logged = None
        elif self._timer is None:
            self._timer = self._actor.after(CHECK_EVERY, CheckProgress())

    def check(self) -> None:
        """Report a stall if there is one by now, or that it is over."""
        self._timer = None
        self.quiet_checks += 1
        if self.quiet_checks >= _CHECKS:
            self.report(self._diagnose())

    def report(self, stall: Stall | None) -> None:
        """Set the component's state now. A stall that comes and goes is logged once."""
        if stall == self.stall:
            return
        self.stall = stall
        if stall is None:
            self._health.set_stuck(self._key, None)
            self._health.set(self._key, Readiness.READY)
            return
        if stall != self._logged:
            self._logged = stall
            log.warning("%s is stalled: %s", self._subject, stall.cause)
        self._health.set(self._key, Readiness.STALLED, stall.cause)
        # After the state, so that whoever finds the bus not live can read why.
        self._health.set_stuck(self._key, stall.cause if stall.needs_restart else None)
