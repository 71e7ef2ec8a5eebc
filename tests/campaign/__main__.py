"""Run a fault campaign. The exit status is 1 if the checker finds a violation."""

import argparse
import logging
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from tests.campaign import history
from tests.campaign.broken import BROKEN
from tests.campaign.checker import Checker
from tests.campaign.conductor import Campaign
from tests.campaign.faults import SHARES
from tests.campaign.summary import summary
from tests.support import RabbitCluster, RabbitMQ

_PACE = 0.6
"""Seconds between faults, unless a length is given."""


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m tests.campaign", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=1)
    add("--faults", type=int, help="default: 100, or 15 for each of --minutes")
    add("--events", type=int, help="safe events, at least; default: 1,000 a fault, or 100 a second")
    add("--minutes", type=float, help="spread them over this long; default: 1 for 100 faults")
    add("--cluster", action="store_true", help="three nodes with quorum queues")
    add("--without", nargs="+", default=(), choices=SHARES, metavar="FAULT", help=", ".join(SHARES))
    add("--broken", nargs="+", default=(), choices=BROKEN, help="break the bus, to see it caught")
    add("--keep", action="store_true", help="keep the histories and logs even if it passes")
    add("--judge", type=Path, metavar="FOLDER", help="only check the histories that a run has kept")
    return parser.parse_args()


def plan(given: argparse.Namespace) -> Campaign:
    if given.minutes:
        seconds = 60 * given.minutes
        faults = round(15 * given.minutes) if given.faults is None else given.faults
        events = given.events or round(100 * seconds)
    else:
        faults = 100 if given.faults is None else given.faults
        seconds = max(_PACE * faults, 12)
        events = given.events or round(seconds / _PACE * 1000)
    return Campaign(given.seed, faults, events, seconds, tuple(given.broken), tuple(given.without))


def run(given: argparse.Namespace) -> Checker:
    logging.disable()  # The beacons' own buses lose their brokers too.
    folder = Path(tempfile.mkdtemp(prefix="eventbus-campaign-"))
    print(f"Seed {given.seed}. Histories and logs are in {folder}", flush=True)
    with RabbitCluster() if given.cluster else RabbitMQ() as rabbit:
        nodes = rabbit.nodes if given.cluster else [rabbit]
        checker = plan(given).run(nodes, folder, partial(print, flush=True))
        for number, node in enumerate(nodes):
            (folder / f"rabbit-{number}.log").write_text(node.log())
    if not checker.violations and not given.keep:
        shutil.rmtree(folder)
    return checker


def judge(folder: Path) -> Checker:
    if not (folder / "conductor.history").exists():
        sys.exit(f"{folder} holds no histories. Name the folder of a run with --keep.")
    checker = Checker()
    for life, entry in history.replay(folder):
        checker.take(life, entry)
    checker.conclude()
    return checker


def main() -> int:
    given = parse()
    checker = judge(given.judge) if given.judge else run(given)
    print(summary(checker))
    return 1 if checker.violations else 0


if __name__ == "__main__":
    sys.exit(main())
