"""Run the bus beside its peers on a 250-byte JSON event, and print the ratios.

Contenders take turns, each measurement in a new process on an empty private broker. Figures are
medians over the rounds, with the least and the greatest in brackets. Stores go in TMPDIR: keep it
on a real disk. Needs Linux and: pip install -e '.[all,bench]'

A long run can be made in parts, each with --json, and then joined:

  python -m tests.benchmarks --load one.json two.json --markdown --chart docs/benchmarks.svg
"""

import argparse
import os
import platform
import subprocess
import sys
import time
from pathlib import Path

from tests.benchmarks import report
from tests.benchmarks.brokers import Brokers
from tests.benchmarks.chart import chart
from tests.benchmarks.comparison import HEADLINE, Comparison, discover
from tests.benchmarks.measure import measure
from tests.benchmarks.results import Result, Rounds, judge, load, save
from tests.support import MissingBroker


def parse(comparisons: dict[str, Comparison]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m tests.benchmarks",
        description=__doc__,
        epilog="comparisons:\n" + "\n".join(f"  {n:<26}{c.title}" for n, c in comparisons.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "names", nargs="*", help="comparisons, whole areas, or `headline` (default: all)"
    )
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="default: 5")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the numbers of events")
    parser.add_argument("--only", choices=["product", "peers"], help="measure one side alone")
    parser.add_argument("--rabbitmq", type=int, choices=[3, 4], default=4, help="default: 4")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure here")
    parser.add_argument(
        "--load", type=Path, nargs="+", metavar="FILE", help="read --json files; measure nothing"
    )
    parser.add_argument("--markdown", action="store_true", help="print the manual's tables")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the headline as an SVG")
    options = parser.parse_args()
    for path in filter(None, (options.json, options.chart)):
        if not path.parent.is_dir():
            parser.error(f"cannot write {path}: there is no folder {path.parent}")
    if options.rounds < 1 or options.scale <= 0:
        parser.error("--rounds and --scale must be positive")

    chosen = []
    for wanted in options.names or [*HEADLINE, *comparisons]:
        matches = [name for name in comparisons if wanted in (name, name.partition(".")[0])]
        if wanted == "headline":
            matches = list(HEADLINE)
        if not matches:
            parser.error(f"no comparison is named {wanted!r}; choose from {', '.join(comparisons)}")
        chosen += matches
    options.names = list(dict.fromkeys(chosen))
    return options


def run(
    name: str, comparison: Comparison, brokers: Brokers, options: argparse.Namespace
) -> tuple[Rounds, dict[str, str]]:
    """Return the figures of the contenders that finished, and the errors of the others."""
    sides = {"product": slice(1), "peers": slice(1, None), None: slice(None)}
    contenders = comparison.contenders[sides[options.only]]
    rounds: Rounds = {contender.label: [] for contender in contenders}
    errors = {}
    for number in range(min(options.rounds, comparison.max_rounds or options.rounds)):
        for label, _, events in contenders[:: -1 if number % 2 else 1]:
            if label in errors:
                continue
            events = max(2, round(events * options.scale))
            try:
                with brokers.fresh(comparison, events) as (url, pids):
                    rounds[label].append(measure(name, label, events, url, pids))
            except (
                AssertionError,
                MissingBroker,
                RuntimeError,
                subprocess.TimeoutExpired,
            ) as error:
                errors[label] = str(error)
                del rounds[label]
    return rounds, errors


def run_all(comparisons: dict[str, Comparison], options: argparse.Namespace) -> dict[str, Result]:
    machine = (
        f"Python {platform.python_version()}, {platform.system()} {platform.machine()}, "
        f"{os.cpu_count()} cores, RabbitMQ {options.rabbitmq}, scale {options.scale:g}"
    )
    print(machine)
    results = {}
    with Brokers(options.rabbitmq) as brokers:
        for name in options.names:
            comparison, began = comparisons[name], time.monotonic()
            print(f"\n{name}: {comparison.title}", flush=True)
            rounds, errors = run(name, comparison, brokers, options)
            verdicts = list(judge(comparison, rounds))
            results[name] = Result(comparison.title, machine, rounds, verdicts, errors)
            print(*report.text(results[name]), sep="\n")
            print(f"  (took {time.monotonic() - began:.0f} s)", flush=True)
            if options.json:
                save(results, options.json)
    return results


def load_all(options: argparse.Namespace) -> dict[str, Result]:
    saved = load(options.load)
    results = {name: saved[name] for name in options.names if name in saved}
    if not results:
        raise ValueError(f"the files hold none of those comparisons, only: {', '.join(saved)}")
    if not options.markdown:
        for name, result in results.items():
            print(f"{name}: {result.title}", *report.text(result), "", sep="\n")
    if options.json:
        save(results, options.json)
    return results


def main() -> int:
    comparisons = discover()
    options = parse(comparisons)
    try:
        results = load_all(options) if options.load else run_all(comparisons, options)
        if options.markdown:
            print(*report.markdown(results), sep="\n")
        if options.chart:
            options.chart.write_text(chart(results), encoding="utf-8")
    except ValueError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return int(any(result.errors for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
