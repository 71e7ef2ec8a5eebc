"""One campaign on a database, from the first process to the verdict."""

import time
from collections.abc import Callable
from pathlib import Path

from tests.campaign.bank.checker import BankChecker
from tests.campaign.bank.faults import BankFaults
from tests.campaign.bank.stage import MEMBERS, PUBLISHERS, BankStage
from tests.campaign.conductor import StrikeCampaign, tend_until
from tests.support import Postgres, RabbitMQ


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
            # Groups must exist before their first event.
            return self._conduct(stage, faults, (MEMBERS, PUBLISHERS), tell)

    def _settle(self, stage: BankStage, faults: BankFaults) -> None:
        self._finish(stage, faults, PUBLISHERS)
        effects, progressed = stage.effects(), time.monotonic()

        def drained() -> bool:
            nonlocal effects, progressed
            # The queues are not read at one instant, so a follow-up could slip between them.
            before, left, effects = effects, stage.left(), stage.effects()
            if effects != before:
                progressed = time.monotonic()
                return False
            return not left or time.monotonic() > progressed + self.timeout

        if not tend_until(stage, faults, drained, self.seconds + 240) or stage.left():
            stage.dump_stacks()
