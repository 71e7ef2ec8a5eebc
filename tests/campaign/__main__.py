"""Run a fault campaign. The exit status is 1 if the checker finds a violation."""

import argparse
import contextlib
import logging
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from tests.campaign import history
from tests.campaign.bank import broken as bank_broken
from tests.campaign.bank import checker as bank_checker
from tests.campaign.bank import faults as bank_faults
from tests.campaign.bank.conductor import BankCampaign
from tests.campaign.broken import BROKEN
from tests.campaign.checker import Checker
from tests.campaign.conductor import Campaign
from tests.campaign.faults import SHARES
from tests.campaign.partitions import broken as partition_broken
from tests.campaign.partitions.checker import PartitionChecker
from tests.campaign.partitions.conductor import PartitionCampaign
from tests.campaign.partitions.faults import PartitionFaults
from tests.campaign.strikes import StrikeChecker
from tests.campaign.summary import summary
from tests.campaign.timers import broken as time_broken
from tests.campaign.timers.checker import TimeChecker
from tests.campaign.timers.conductor import TimeCampaign, TimeFaults
from tests.support import Postgres, RabbitCluster, RabbitMQ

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
    add("--sql", choices=bank_faults.SHARES, help="move money in transactions, in this set-up")
    add(
        "--time", choices=TimeFaults.shares, help="delay, cancel and schedule events, in this place"
    )
    add("--partitions", choices=PartitionFaults.shares, help="harm a partitioned group, on this")
    add("--rabbitmq", type=int, choices=(3, 4), help="its version, with --partitions; default: 4")
    parted = {kind: None for shares in PartitionFaults.shares.values() for kind in shares}
    timed = TimeFaults.shares["postgres"] | TimeFaults.shares["rabbitmq"]
    for option, purpose, *choices in (
        ("--without", "faults to leave out", SHARES, bank_faults.SHARES["outbox"], timed, parted),
        (
            "--broken",
            "break the bus, to see it caught",
            BROKEN,
            bank_broken.BROKEN,
            time_broken.BROKEN,
            partition_broken.BROKEN,
        ),
    ):
        text = "{}: {}; with --sql: {}; with --time: {}; with --partitions: {}"
        text = text.format(purpose, *map(", ".join, choices))
        add(option, nargs="+", default=(), metavar="NAME", help=text)
    add("--keep", action="store_true", help="keep the histories and logs even if it passes")
    add("--judge", type=Path, metavar="FOLDER", help="only check the histories that a run has kept")
    given = parser.parse_args()
    if given.sql and (given.cluster or given.events):
        parser.error("--sql takes neither --cluster nor --events")
    if given.time and (given.sql or given.cluster or given.events):
        parser.error("--time takes none of --sql, --cluster and --events")
    if given.partitions and (given.time or given.sql or given.cluster or given.events):
        parser.error("--partitions takes none of --time, --sql, --cluster and --events")
    if given.rabbitmq and given.partitions not in ("classic", "quorum", "cluster"):
        parser.error("--rabbitmq needs --partitions classic, quorum or cluster")
    faults, flaws = SHARES, BROKEN
    if given.sql:
        faults, flaws = bank_faults.SHARES[given.sql], bank_broken.BROKEN
    elif given.time:
        faults, flaws = TimeFaults.shares[given.time], time_broken.BROKEN
    elif given.partitions:
        faults, flaws = PartitionFaults.shares[given.partitions], partition_broken.BROKEN
    for option, names, known in (
        ("--without", given.without, faults),
        ("--broken", given.broken, flaws),
    ):
        if unknown := [name for name in names if name not in known]:
            parser.error(f"{option} has no {unknown[0]!r} here. Choose from: {', '.join(known)}")
    return given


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


def run(given: argparse.Namespace) -> Checker | StrikeChecker:
    logging.disable()  # The beacons' own buses lose their brokers too.
    folder = Path(tempfile.mkdtemp(prefix="eventbus-campaign-"))
    print(f"Seed {given.seed}. Histories and logs are in {folder}", flush=True)
    chosen = {run_partitions: given.partitions, run_time: given.time, run_bank: given.sql}
    checker = next(filter(chosen.get, chosen), run_brokers)(given, folder)
    if not checker.violations and not given.keep:
        shutil.rmtree(folder)
    return checker


def run_brokers(given: argparse.Namespace, folder: Path) -> Checker:
    with RabbitCluster() if given.cluster else RabbitMQ() as rabbit:
        nodes = rabbit.nodes if given.cluster else [rabbit]
        checker = plan(given).run(nodes, folder, partial(print, flush=True))
        for number, node in enumerate(nodes):
            (folder / f"rabbit-{number}.log").write_text(node.log())
    return checker


def run_bank(given: argparse.Namespace, folder: Path) -> bank_checker.BankChecker:
    size = plan(given)
    campaign = BankCampaign(size.seed, size.faults, size.seconds, size.broken, size.without)
    with contextlib.ExitStack() as stack:
        servers = {}
        if given.sql != "sqlite":
            servers["postgres"] = stack.enter_context(Postgres())
        if given.sql == "outbox":
            servers["rabbit"] = stack.enter_context(RabbitMQ())
        checker = campaign.run(folder, **servers, tell=partial(print, flush=True))
        for name, server in servers.items():
            (folder / f"{name}.log").write_text(server.log())
    return checker


def run_time(given: argparse.Namespace, folder: Path) -> TimeChecker:
    size = plan(given)
    campaign = TimeCampaign(size.seed, size.faults, size.seconds, size.broken, size.without)
    kind = {"postgres": Postgres, "rabbitmq": RabbitMQ}.get(given.time, contextlib.nullcontext)
    with kind() as server:
        checker = campaign.run(folder, given.time, server, partial(print, flush=True))
        if server:
            (folder / f"{given.time}.log").write_text(server.log())
    return checker


def run_partitions(given: argparse.Namespace, folder: Path) -> PartitionChecker:
    size, setup, version = plan(given), given.partitions, given.rabbitmq or 4
    campaign = PartitionCampaign(size.seed, size.faults, size.seconds, size.broken, size.without)
    with contextlib.ExitStack() as stack:
        servers = []
        if setup == "cluster":
            servers = stack.enter_context(RabbitCluster(version)).nodes
        elif setup != "sqlite":
            servers = [
                stack.enter_context(Postgres() if setup == "postgres" else RabbitMQ(version))
            ]
        checker = campaign.run(folder, setup, servers, partial(print, flush=True))
        for number, server in enumerate(servers):
            (folder / f"server-{number}.log").write_text(server.log())
    return checker


def judge(folder: Path) -> Checker | StrikeChecker:
    if not (folder / "conductor.history").exists():
        sys.exit(f"{folder} holds no histories. Name the folder of a run with --keep.")
    checker = Checker()
    if any(folder.glob("member-*.history")):
        checker = bank_checker.BankChecker()
    elif any(folder.glob("replica-*.history")):
        checker = TimeChecker()
    elif any(folder.glob("owner-*.history")):
        checker = PartitionChecker()
    for life, entry in history.replay(folder):
        checker.take(life, entry)
    checker.conclude()
    return checker


def main() -> int:
    given = parse()
    checker = judge(given.judge) if given.judge else run(given)
    print(summary(checker) if isinstance(checker, Checker) else checker.summary())
    return 1 if checker.violations else 0


if __name__ == "__main__":
    sys.exit(main())
