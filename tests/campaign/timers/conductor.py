"""One campaign on delayed events and schedules, from the first process to the verdict."""

import time
from collections.abc import Callable
from pathlib import Path

from tests.campaign.bank.faults import BankFaults
from tests.campaign.conductor import StrikeCampaign, tend_until
from tests.campaign.history import record
from tests.campaign.timers.checker import LONGEST_DELAY, TimeChecker
from tests.campaign.timers.stage import TimeStage
from tests.support import Postgres, RabbitMQ

_PROCESSES = {"kill_member": 8, "kill_publisher": 6, "suspend_member": 2}
_SHARES = {
    "postgres": {**_PROCESSES, "kill_postgres": 2},
    "sqlite": _PROCESSES,
    "store": {"kill_member": 8, "suspend_member": 1},
    "rabbitmq": {**_PROCESSES, "kill_rabbit": 0.5},
}
_DEAD_LETTER_RETRY = 180
"""Seconds after which a quorum queue sends again a dead letter that was not confirmed."""


class TimeFaults(BankFaults):
    shares = _SHARES


class TimeCampaign(StrikeCampaign):
    def run(
        self,
        folder: Path,
        setup: str,
        server: Postgres | RabbitMQ | None = None,
        tell: Callable[[str], object] = lambda _: None,
    ) -> TimeChecker:
        """Returns the checker, with its verdict."""
        with TimeStage(folder, setup, server, {"seed": self.seed, "broken": self.broken}) as stage:
            stage.open()
            faults = TimeFaults(stage, self.seed, self.faults, self.without)
            # The group must exist before its first event.
            return self._conduct(stage, faults, (stage.replicas, stage.publishers), tell)

    def _settle(self, stage: TimeStage, faults: TimeFaults) -> None:
        self._finish(stage, faults, stage.publishers)
        record(stage.history, "settling", time.time())
        # By then the last event that was cancelled has had its time to come all the same.
        quiet = time.monotonic() + LONGEST_DELAY
        timeout = self.timeout + (_DEAD_LETTER_RETRY if stage.rabbit else 0)

        def owed() -> int:
            return len(stage.checker.in_flight) + len(stage.checker.missed_ticks())

        tend_until(stage, faults, lambda: time.monotonic() > quiet, 2 * LONGEST_DELAY)
        while before := owed():
            if not tend_until(stage, faults, lambda before=before: owed() < before, timeout):
                stage.dump_stacks()
                break
