"""One campaign on a partitioned group, from the first process to the verdict."""

from collections.abc import Callable, Sequence
from pathlib import Path

from tests.campaign.conductor import StrikeCampaign, tend_until
from tests.campaign.partitions.checker import PartitionChecker
from tests.campaign.partitions.faults import PartitionFaults
from tests.campaign.partitions.stage import MEMBERS, PartitionStage


class PartitionCampaign(StrikeCampaign):
    def run(
        self,
        folder: Path,
        setup: str,
        servers: Sequence = (),
        tell: Callable[[str], object] = lambda _: None,
    ) -> PartitionChecker:
        """Returns the checker, with its verdict."""
        settings = {"seed": self.seed, "broken": self.broken}
        with PartitionStage(folder, setup, list(servers), settings) as stage:
            stage.open()
            faults = PartitionFaults(stage, self.seed, self.faults, self.without)
            return self._conduct(stage, faults, [MEMBERS], tell)

    def _longest(self) -> float:
        """No fault is dealt while the group recovers."""
        return super()._longest() + 5 * self.faults

    def _settle(self, stage: PartitionStage, faults: PartitionFaults) -> None:
        faults.rest()
        tend_until(stage, faults, lambda: faults.mended, 240)
        stage.finishing.set()
        if not tend_until(stage, faults, lambda: not stage.publisher.is_alive(), 60):
            stage.flag("stalled", "receipts were still pending 60 s after the last fault")
        stage.read()
        owed = stage.checker.in_flight
        while before := len(owed):
            if not tend_until(stage, faults, lambda b=before: len(owed) < b, self.timeout):
                stage.dump_stacks()
                break
