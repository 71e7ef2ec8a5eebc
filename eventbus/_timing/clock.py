"""The clock by which delayed events in memory fall due, and schedules tick."""

import time
from collections.abc import Callable
from typing import NamedTuple

from actors.supervision import Timer
from actors.supervision._actor import DurableActor
from actors.supervision._mailbox import Mailbox

_LONGEST_WAIT = 1.0
"""The wall clock may jump during a wait."""


class Clock:
    """The wall clock. A `TestBus` has one that moves only when it is told to."""

    runs = True
    """Whether time passes by itself, so that actors must wait for it."""

    def now(self) -> float:
        """Seconds since the epoch."""
        return time.time()

    def own(self, due: float, published: float) -> float:
        """Convert the due time of an event published now from the wall clock to this clock."""
        return due


class _WorkDue(NamedTuple):
    """A timer: it is time to call `work` again."""


class ClockActor(DurableActor):
    """Calls `work` at each wake-up, and again after as many seconds as that returns."""

    def __init__(self, mailbox: Mailbox, work: Callable[[], float]) -> None:
        super().__init__(mailbox)
        self._work = work
        self._timer: Timer | None = None

    def on_receive(self, message: object) -> None:
        """Its only message is its timer, which gives it a turn."""

    def on_turn(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self.after(min(self._work(), _LONGEST_WAIT), _WorkDue())
