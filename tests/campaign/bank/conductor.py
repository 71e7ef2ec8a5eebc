"""One campaign on a database, from the first process to the verdict."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tests.campaign.bank.checker import BankChecker
from tests.campaign.bank.faults import BankFaults
from tests.campaign.bank.stage import MEMBERS, PUBLISHERS, BankStage
from tests.campaign.conductor import await_ready, tend_until
from tests.campaign.history import record
from tests.campaign.processes import Processes
from tests.campaign.strikes import StrikeChecker
from tests.support import Postgres, RabbitMQ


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
    patience: float = 60
    """How long the end waits with no progress, before it calls the missing events lost."""
    until: Callable[[StrikeChecker], bool] = lambda _: True
    """The programs go on until this holds too."""

    def _harm(self, stage: Processes, faults: BankFaults, tell: Callable[[str], object]) -> None:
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

        if not tend_until(stage, faults, over, 2 * self.seconds + 120):
            stage.flag("stalled", f"{len(faults.deck)} faults were left")


class BankCampaign(StrikeCampaign):
    def run(
        self,
        folder: Path,
        postgres: Postgres | None = None,
        rabbit: RabbitMQ | None = None,
        tell: Callable[[str], object] = lambda _: None,
    ) -> BankChecker:
        """Returns the checker, with its verdict. The servers that it gets decide the set-up."""
        settings = {"seed": self.seed, "broken": self.broken}
        with BankStage(folder, postgres, rabbit, settings) as stage:
            stage.open()
            faults = BankFaults(stage, self.seed, self.faults, self.without)
            record(stage.history, "planned", faults.deck)
            try:
                for roles in (MEMBERS, PUBLISHERS):  # Groups must exist before their first event.
                    for role in roles:
                        stage.start(role)
                    if not await_ready(stage, faults):
                        break
                else:
                    self._harm(stage, faults, tell)
                    self._settle(stage, faults)
                stage.stop()
                stage.record_tables()
            except Exception as error:  # A long run is worth its summary even so.
                stage.flag("campaign broke off", repr(error))
                stage.read()
        stage.checker.conclude()
        return stage.checker

    def _settle(self, stage: BankStage, faults: BankFaults) -> None:
        tend_until(stage, faults, lambda: faults.mended, 240)
        await_ready(stage, faults)
        for role in PUBLISHERS:
            stage.order(role, "finish")
        if not tend_until(
            stage, faults, lambda: all(stage.life(role).finished for role in PUBLISHERS), 60
        ):
            stage.flag("stalled", "a publisher's transaction was open 60 s after the last fault")
        effects, progressed = stage.effects(), time.monotonic()

        def drained() -> bool:
            nonlocal effects, progressed
            # The queues are not read at one instant, so a follow-up could slip between them.
            before, left, effects = effects, stage.left(), stage.effects()
            if effects != before:
                progressed = time.monotonic()
                return False
            return not left or time.monotonic() > progressed + self.patience

        if not tend_until(stage, faults, drained, self.seconds + 240) or stage.left():
            stage.dump_stacks()
