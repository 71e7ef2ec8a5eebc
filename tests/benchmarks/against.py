"""Measure this checkout and an earlier commit in turns, and print how their figures compare.

Each side runs its own copy of the benchmark, in a new process on an empty private broker. A ratio
is taken within each round; above 1, this checkout is the better.
"""

import argparse
import io
import statistics
import subprocess
import tarfile
import tempfile
from pathlib import Path

from tests.benchmarks.brokers import Brokers
from tests.benchmarks.comparison import discover
from tests.benchmarks.measure import ROOT, measure


def main() -> None:
    comparisons = discover()
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.against", description=__doc__)
    parser.add_argument("commit", help="such as a release's")
    parser.add_argument("names", nargs="+", choices=comparisons, metavar="NAME")
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="default: 5")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the numbers of events")
    options = parser.parse_args()

    archive = subprocess.check_output(["git", "archive", options.commit], cwd=ROOT)
    with tempfile.TemporaryDirectory() as folder, Brokers(4) as brokers:
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
        for name in options.names:
            label, _, events = comparisons[name].product
            events, rounds = round(events * options.scale), []
            for number in range(options.rounds):
                figures = {}
                for root in (ROOT, Path(folder))[:: -1 if number % 2 else 1]:
                    with brokers.fresh(comparisons[name], events) as (url, pids):
                        figures[root] = measure(name, label, events, url, pids, root)
                rounds.append((figures[ROOT], figures[Path(folder)]))
            print(f"{name}: {summary(rounds)}", flush=True)


def summary(rounds) -> str:
    """The median and the range of each ratio."""
    parts = []
    for figure in ("rate", "median", "cpu", "seconds", "resident"):
        if figure in rounds[0][0]:
            ratios = [now[figure] / then[figure] for now, then in rounds]
            ratios = ratios if figure == "rate" else [1 / ratio for ratio in ratios]
            middle = statistics.median(ratios)
            parts.append(f"{figure} {middle:.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
    return "; ".join(parts)


if __name__ == "__main__":
    main()
