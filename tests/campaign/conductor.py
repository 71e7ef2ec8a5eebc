"""One campaign, from the first process to the summary."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tests.campaign.cast import CAST
from tests.campaign.checker import Checker
from tests.campaign.faults import Faults
from tests.campaign.stage import Stage
from tests.support import RabbitMQ

PACE = 0.6
"""Seconds between faults, unless a length is given."""


@dataclass
class Campaign:
    seed: int
    faults: int
    events: int
    seconds: float
    broken: bool = False
    """Whether the buses ack before they call their handlers."""
    without: tuple[str, ...] = ()
    """Kinds of fault to leave out."""
    patience: float = 60
    """How long the end waits with no progress, before it calls the missing events lost."""

    def run(
        self, nodes: list[RabbitMQ], folder: Path, tell: Callable[[str], object] = lambda _: None
    ) -> tuple[Checker, str]:
        """Returns the checker with its verdict, and a summary."""
        began = time.monotonic()
        with Stage(nodes, folder, self.events / self.seconds, self.broken) as stage:
            stage.open()
            faults = Faults(stage, self.seed, self.faults, self.without)
            try:
                for publishers in (False, True):  # Groups must exist before their first event.
                    for role in CAST:
                        if (role.job == "publisher") == publishers:
                            stage.start(role)
                    if not _await_ready(stage, faults):
                        break
                else:
                    self._harm(stage, faults, tell)
                    self._settle(stage, faults)
            except Exception as error:  # A long run is worth its summary even so.
                stage.checker.flag("campaign broke off", repr(error))
            stage.stop()
        stage.checker.conclude()
        return stage.checker, self._summary(stage.checker, faults, time.monotonic() - began)

    def _harm(self, stage: Stage, faults: Faults, tell: Callable[[str], object]) -> None:
        checker, pace = stage.checker, self.seconds / max(self.faults, 1)
        began = due = told = time.monotonic()

        def over() -> bool:
            nonlocal due, told
            now = time.monotonic()
            if now >= due:
                faults.inject()
                due = max(due + pace, now - 3 * pace)
            if now > told + 60:
                told = now
                tell(
                    f"{now - began:.0f} s: {faults.done.total()} faults, "
                    f"{checker.counts['safe']:,} safe, {checker.owed:,} owed, "
                    f"violations: {list(checker.violations)}"
                )
            enough = not faults.deck and checker.counts["safe"] >= self.events
            return enough and now >= began + self.seconds

        if not _until(stage, faults, over, 2 * self.seconds + 240):
            checker.flag("stalled", f"{len(faults.deck)} faults were left, or too few events safe")

    def _settle(self, stage: Stage, faults: Faults) -> None:
        checker = stage.checker
        _until(stage, faults, lambda: faults.mended, 180)
        _await_ready(stage, faults)
        publishers = [role for role in CAST if role.job == "publisher"]
        for role in publishers:
            stage.order(role, "finish")
        if not _until(stage, faults, lambda: all(stage.life(r).finished for r in publishers), 90):
            checker.flag("stalled", "receipts were still pending 90 s after the last fault")
        while owed := checker.owed:
            if not _until(stage, faults, lambda: checker.owed < owed, self.patience):
                stage.dump_stacks()
                break

    def _summary(self, checker: Checker, faults: Faults, took: float) -> str:
        lines = [
            f"Seed {self.seed}, {took:.0f} s",
            f"{faults.done.total():,} faults: {_listed(faults.done)}",
            f"Actors crashed: {_listed(checker.crashes)}",
            f"Events: {_listed(checker.counts)}",
            f"Dead letters: {_listed(checker.reasons)}",
            f"{'Medians by quarter':<20}{'MB':<20}{'threads':<20}sockets",
        ]
        for role in CAST:
            lives = [pair for pair in checker.lives.items() if pair[0].startswith(f"{role.name}.")]
            name, life = max(lives, key=lambda pair: pair[1].age, default=("", None))
            if life is not None and life.age:
                cells = (" ".join(f"{value:.0f}" for value in row) for row in life.quarters())
                row = "".join(f"{cell:<20}" for cell in (f"{name}, {life.age:.0f} s", *cells))
                lines.append(row.rstrip())
        for kind, details in checker.violations.items():
            lines.append(f"VIOLATION, {kind} ({len(details):,}): {'; '.join(details[:4])}")
        return "\n".join([*lines, "FAILED" if checker.violations else "PASSED"])


def _await_ready(stage: Stage, faults: Faults) -> bool:
    if _until(stage, faults, lambda: all(stage.life(role).ready for role in stage.running), 90):
        return True
    for role in stage.running:
        if not stage.life(role).ready:
            stage.checker.flag("never ready", f"{role.name}: {stage.life(role).message}")
    return False


def _until(stage: Stage, faults: Faults, condition: Callable[[], bool], timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        stage.tend()
        faults.mend()
        if condition():
            return True
        if len(stage.checker.violations.get("exit", ())) > 20:
            raise RuntimeError("The programs keep ending by themselves. See their logs.")
        time.sleep(0.08)
    return False


def _listed(counts) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common()) or "none"
