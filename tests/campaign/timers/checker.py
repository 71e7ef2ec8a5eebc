"""Judges the history of a campaign on delayed events and schedules. It has no I/O."""

import math
from collections import Counter
from datetime import datetime

from tests.campaign.checker import Life
from tests.campaign.strikes import StrikeChecker

LONGEST_DELAY = 2
EVERY = 0.25
"""Seconds between ticks. A tick's number is its time over this."""


class TimeChecker(StrikeChecker):
    """An event is in flight while it is owed: safe, not handled, and not perhaps cancelled."""

    def __init__(self) -> None:
        super().__init__()
        self._setup = ""
        self._arrived: set[str] = set()
        self._cancelled: set[str] = set()
        self._latest = 0.0
        self._ticks: set[int] = set()
        self._last_tick = 0
        """The last one that must come."""

    def missed_ticks(self) -> list[int]:
        if self._setup == "rabbitmq":
            return []
        first = min(self._ticks, default=self._last_tick)
        return [tick for tick in range(first, self._last_tick + 1) if tick not in self._ticks]

    def conclude(self) -> None:
        super().conclude()
        for id in sorted(self.in_flight):
            self._flag("lost", f"{id} was safe, and never came")
        for id in sorted(self._cancelled & self._arrived):
            self._flag("cancelled", f"{id} came, and cancel returned true")
        for tick in self.missed_ticks():
            self._flag("tick missed", f"that of {tick * EVERY:.2f} never came")
        needed = ["handled"]
        if self._setup != "rabbitmq":
            needed += ["cancelled", "ticks handled"]
        if self._setup in ("postgres", "sqlite"):
            needed += ["ticks written"]
        for name in needed:
            if not self.counts[name]:
                self._flag("nothing tested", f"0 {name}")

    def summary(self) -> str:
        return f"The latest event was {self._latest:.1f} s late\n{super().summary()}"

    def _on_setup(self, life: Life, setup: str) -> None:
        self._setup = setup

    def _on_safe(self, life: Life, id: str) -> None:
        self.counts["safe"] += 1
        self._owe(id)

    def _on_cancelling(self, life: Life, id: str) -> None:
        self.in_flight.discard(id)

    def _on_cancel_returned(self, life: Life, id: str, removed: bool) -> None:
        self.counts["cancelled" if removed else "too late to cancel"] += 1
        if removed:
            self._cancelled.add(id)
        else:
            self._owe(id)

    def _owe(self, id: str) -> None:
        if id not in self._arrived:
            self.in_flight.add(id)

    def _on_arrived(self, life: Life, id: str, due: float, now: float) -> None:
        self._check_time(id, due, now)
        if id in self._arrived:
            self.counts["handled again"] += 1
            return
        self.counts["handled"] += 1
        self._latest = max(self._latest, now - due)
        self._arrived.add(id)
        self.in_flight.discard(id)

    def _on_tick(self, life: Life, id: str, now: float) -> None:
        due = datetime.fromisoformat(id.partition("@")[2]).timestamp()
        self._check_time(id, due, now)
        self._ticks.add(round(due / EVERY))
        self.counts["ticks handled"] = len(self._ticks)

    def _check_time(self, id: str, due: float, now: float) -> None:
        if now < due:
            self._flag("early", f"{id} came {due - now:.4f} s before its time")

    def _on_settling(self, life: Life, now: float) -> None:
        self._last_tick = math.floor(now / EVERY)

    def _on_written(self, life: Life, ids: list[str]) -> None:
        self.counts["ticks written"] = len(ids)
        for id, count in Counter(ids).items():
            if count > 1:
                self._flag("tick repeated", f"{id} was written {count} times")
