"""What the checkers of `bank`, `timers` and `partitions` share. It has no I/O."""

from collections import Counter, defaultdict

from tests.campaign.checker import Life
from tests.campaign.summary import listed, verdict_of


class StrikeChecker:
    """Takes entries in order of time, and counts the faults that strike with events in flight."""

    def __init__(self) -> None:
        self.lives: dict[str, Life] = defaultdict(Life)
        self.planned: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        """Those that struck while events were in flight."""
        self.counts: Counter[str] = Counter()
        self.violations: dict[str, list[str]] = defaultdict(list)
        self.in_flight: set[str] = set()
        self._begun = 0

    def take(self, life: str, entry: list) -> None:
        kind, time, *fields = entry
        state = self.lives[life]
        state.born = time if state.born is None else state.born
        state.age = time - state.born
        getattr(self, f"_on_{kind}")(state, *fields)

    def conclude(self) -> None:
        for kind, count in (self.planned - self.faults).items():
            self._flag("fault missed", f"{count} {kind} did not strike with events in flight")

    def summary(self) -> str:
        lines = [
            f"{self.faults.total():,} faults with events in flight: {listed(self.faults)}",
            f"Other faults, which were dealt again: {self._begun - self.faults.total():,}",
            f"Events: {listed(self.counts)}",
        ]
        return "\n".join(lines + verdict_of(self.violations))

    def _flag(self, kind: str, detail: str) -> None:
        self.violations[kind].append(detail)

    def _on_violation(self, life: Life, kind: str, detail: str) -> None:
        self._flag(kind, detail)

    def _on_status(self, life: Life, ready: bool, message: str) -> None:
        life.ready, life.message = ready, message

    def _on_finished(self, life: Life) -> None:
        life.finished = True

    def _on_planned(self, life: Life, deck: list[str]) -> None:
        self.planned.update(deck)

    def _on_fault(self, life: Life, kind: str, victim: str) -> None:
        self._begun += 1

    def _on_mended(self, life: Life, kind: str, victim: str) -> None:
        pass

    def _on_struck(self, life: Life, kind: str) -> None:
        self.faults[kind] += bool(self.in_flight)
