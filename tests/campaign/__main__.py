"""Run a fault campaign. The exit status is 1 if the checker finds a violation."""

import argparse
import logging
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from tests.campaign.conductor import PACE, Campaign
from tests.campaign.faults import SHARES
from tests.support import RabbitCluster, RabbitMQ


def main() -> int:
    parser = argparse.ArgumentParser("python -m tests.campaign", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=1)
    add("--faults", type=int, help="default: 100 for each minute")
    add("--events", type=int, help="safe events, at least; default: 100,000 for each minute")
    add("--minutes", type=float, help="spread them over this long; default: 1 for 100 faults")
    add("--cluster", action="store_true", help="three nodes with quorum queues")
    add("--without", nargs="+", default=(), choices=SHARES, metavar="FAULT", help=", ".join(SHARES))
    add("--broken", action="store_true", help="ack early, to see the checker fail")
    add("--keep", action="store_true", help="keep the histories and logs even if it passes")
    given = parser.parse_args()
    seconds = 60 * given.minutes if given.minutes else max(PACE * (given.faults or 100), 10)
    faults = round(seconds / PACE) if given.faults is None else given.faults
    events = given.events or round(seconds / PACE * 1000)
    campaign = Campaign(given.seed, faults, events, seconds, given.broken, tuple(given.without))

    logging.disable()  # The beacons' own buses lose their brokers too.
    folder = Path(tempfile.mkdtemp(prefix="eventbus-campaign-"))
    print(f"Histories and logs are in {folder}", flush=True)
    with RabbitCluster() if given.cluster else RabbitMQ() as rabbit:
        nodes = rabbit.nodes if given.cluster else [rabbit]
        checker, summary = campaign.run(nodes, folder, partial(print, flush=True))
        for number, node in enumerate(nodes):
            (folder / f"rabbit-{number}.log").write_text(node.log())
    print(summary)
    if not checker.violations and not given.keep:
        shutil.rmtree(folder)
    return 1 if checker.violations else 0


if __name__ == "__main__":
    sys.exit(main())
