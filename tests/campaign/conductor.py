"""One campaign, from the first process to the summary."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tests.campaign.cast import CAST, Role
from tests.campaign.checker import Checker
from tests.campaign.faults import Faults
from tests.campaign.history import record
from tests.campaign.injector import Injector
from tests.campaign.processes import Processes
from tests.campaign.stage import Stage
from tests.campaign.strikes import StrikeChecker
from tests.support import RabbitMQ

_EARLY = 300
"""Most programs are killed only in the first half of a campaign, and for at most this long."""


@dataclass
class Campaign:
    seed: int
    faults: int
    events: int
    seconds: float
    broken: tuple[str, ...] = ()
    """In what ways the buses are broken on purpose."""
    without: tuple[str, ...] = ()
    """Kinds of fault to leave out."""
    timeout: float = 60
    """How long the end waits with no progress, before it calls the missing events lost."""
    until: Callable[[Checker], bool] = lambda _: True
    """The programs go on until this holds too."""

    def run(
        self, nodes: list[RabbitMQ], folder: Path, tell: Callable[[str], object] = lambda _: None
    ) -> Checker:
        """Returns the checker, with its verdict."""
        with Stage(nodes, folder, self.events / self.seconds, self.broken) as stage:
            stage.open()
            faults = Faults(stage, self.seed, self.faults, self.without)
            try:
                for publishers in (False, True):  # Groups must exist before their first event.
                    for role in CAST:
                        if bool(role.share) == publishers:
                            stage.start(role)
                    if not await_ready(stage, faults):
                        break
                else:
                    self._harm(stage, faults, tell)
                    self._settle(stage, faults)
                    if len(stage.checker.progress.beacons) < 2:
                        stage.flag("campaign broke off", "a broker confirmed no beacon")
            except Exception as error:  # A long run is worth its summary even so.
                stage.flag("campaign broke off", repr(error))
            stage.stop()
        stage.checker.conclude()
        return stage.checker

    def _harm(self, stage: Stage, faults: Faults, tell: Callable[[str], object]) -> None:
        checker, pace = stage.checker, self.seconds / max(self.faults, 1)
        began = due = told = time.monotonic()

        def over() -> bool:
            nonlocal due, told
            now = time.monotonic()
            faults.early = now < began + min(self.seconds / 2, _EARLY)
            if now >= due:
                faults.inject()
                due = max(due + pace, now - 3 * pace)
            if now > told + 60:
                told = now
                tell(
                    f"{now - began:.0f} s: {checker.faults.total()} faults, "
                    f"{checker.counts['safe']:,} safe, {checker.owed:,} owed, "
                    f"violations: {list(checker.violations)}"
                )
            enough = not faults.deck and checker.counts["safe"] >= self.events
            return enough and now >= began + self.seconds and self.until(checker)

        if not tend_until(stage, faults, over, 2 * self.seconds + 240):
            stage.flag("stalled", f"{len(faults.deck)} faults were left, or too few events safe")

    def _settle(self, stage: Stage, faults: Faults) -> None:
        checker = stage.checker
        tend_until(stage, faults, lambda: faults.mended, 240)
        await_ready(stage, faults)
        publishers = [role for role in CAST if role.share]
        for role in publishers:
            stage.order(role, "finish")
        if not tend_until(
            stage, faults, lambda: all(stage.life(r).finished for r in publishers), 90
        ):
            stage.flag("stalled", "receipts were still pending 90 s after the last fault")
        while owed := checker.owed:
            if not tend_until(stage, faults, lambda: checker.owed < owed, self.timeout):
                stage.dump_stacks()
                break


@dataclass
class StrikeCampaign:
    """Deals faults until each has struck with events in flight."""

    seed: int
    faults: int
    seconds: float
    broken: tuple[str, ...] = ()
    """In what ways the buses are broken on purpose."""
    without: tuple[str, ...] = ()
    """Kinds of fault to leave out."""
    timeout: float = 60
    """How long the end waits with no progress, before it calls the missing events lost."""
    until: Callable[[StrikeChecker], bool] = lambda _: True
    """The programs go on until this holds too."""

    def _conduct(
        self,
        stage: Processes,
        faults: Injector,
        waves: Iterable[Iterable[Role]],
        tell: Callable[[str], object],
    ) -> StrikeChecker:
        """Start each wave of roles once the last is ready, harm them, and return the verdict."""
        record(stage.history, "planned", faults.deck)
        try:
            for roles in waves:
                for role in roles:
                    if role not in stage.running:
                        stage.start(role)
                if not await_ready(stage, faults):
                    break
            else:
                self._harm(stage, faults, tell)
                tend_until(stage, faults, lambda: faults.mended, 240)
                await_ready(stage, faults)
                self._settle(stage, faults)
            stage.stop()
            stage.record_end()
        except Exception as error:  # A long run is worth its summary even so.
            stage.flag("campaign broke off", repr(error))
        stage.read()
        stage.checker.conclude()
        return stage.checker

    def _settle(self, stage: Processes, faults: Injector) -> None:
        """After the last fault: stop publishing, and wait for what is owed."""
        raise NotImplementedError

    def _longest(self) -> float:
        """How many seconds the faults may take."""
        return 2 * self.seconds + 120

    def _finish(self, stage: Processes, faults: Injector, publishers: Sequence[Role]) -> None:
        for role in publishers:
            stage.order(role, "finish")
        if not tend_until(
            stage, faults, lambda: all(stage.life(role).finished for role in publishers), 60
        ):
            stage.flag("stalled", "a publisher was still busy 60 s after the last fault")

    def _harm(self, stage: Processes, faults: Injector, tell: Callable[[str], object]) -> None:
        checker, pace = stage.checker, self.seconds / max(self.faults, 1)
        began = due = told = time.monotonic()

        def over() -> bool:
            nonlocal due, told
            now = time.monotonic()
            if now > told + 60:
                told = now
                tell(
                    f"{now - began:.0f} s: {checker.faults.total()} faults, "
                    f"{len(checker.in_flight):,} events in flight, "
                    f"violations: {list(checker.violations)}"
                )
            if not faults.deck and faults.mended:
                stage.read()
                faults.deck = list((checker.planned - checker.faults).elements())
                return not faults.deck and now >= began + self.seconds and self.until(checker)
            if now >= due and checker.in_flight:
                faults.inject()
                due = max(due + pace, now - 10 * pace)
            return False

        if not tend_until(stage, faults, over, self._longest()):
            stage.flag("stalled", f"{len(faults.deck)} faults were left")


def await_ready(stage: Processes, faults: Injector) -> bool:
    if tend_until(stage, faults, lambda: all(stage.life(role).ready for role in stage.running), 90):
        return True
    for role in stage.running:
        if not stage.life(role).ready:
            stage.flag("never ready", f"{role.name}: {stage.life(role).message}")
    return False


def tend_until(
    stage: Processes, faults: Injector, condition: Callable[[], bool], timeout: float
) -> bool:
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
