"""Run the bus beside its peers on a 250-byte JSON event, and print the ratios.

Contenders take turns, each measurement in a new process on an empty private broker. Figures are
medians over the rounds, with the least and the greatest in brackets. Stores go in TMPDIR: keep it
on a real disk. Needs: pip install -e '.[bench]'
"""

import argparse
import json
import os
import platform
import subprocess
import sys
from pathlib import Path

from tests.benchmarks.brokers import Brokers
from tests.benchmarks.comparison import Comparison, discover
from tests.benchmarks.measure import measure
from tests.benchmarks.report import Rounds, judge, render
from tests.support import MissingBroker


def parse(comparisons: dict[str, Comparison]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m tests.benchmarks",
        description=__doc__,
        epilog="comparisons:\n" + "\n".join(f"  {n:<22}{c.title}" for n, c in comparisons.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", help="comparisons or whole areas (default: all)")
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="default: 5")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the numbers of events")
    parser.add_argument("--only", choices=["product", "peers"], help="measure one side alone")
    parser.add_argument("--rabbitmq", type=int, choices=[3, 4], default=4, help="default: 4")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure here")
    options = parser.parse_args()
    if options.rounds < 1 or options.scale <= 0:
        parser.error("--rounds and --scale must be positive")

    chosen = []
    for wanted in options.names or comparisons:
        matches = [name for name in comparisons if wanted in (name, name.partition(".")[0])]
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
                with brokers.fresh(comparison, events) as url:
                    rounds[label].append(measure(name, label, events, url))
            except (
                AssertionError,
                MissingBroker,
                RuntimeError,
                subprocess.TimeoutExpired,
            ) as error:
                errors[label] = str(error)
                del rounds[label]
    return rounds, errors


def main() -> int:
    comparisons = discover()
    options = parse(comparisons)
    machine = {
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cores": os.cpu_count(),
        "rabbitmq": options.rabbitmq,
        "scale": options.scale,
    }
    print(", ".join(f"{key} {value}" for key, value in machine.items()))
    results = {}
    with Brokers(options.rabbitmq) as brokers:
        for name in options.names:
            comparison = comparisons[name]
            print(f"\n{name}: {comparison.title}", flush=True)
            rounds, errors = run(name, comparison, brokers, options)
            verdicts = list(judge(comparison, rounds))
            for line in render(rounds, verdicts):
                print(line)
            for label, error in errors.items():
                print(f"  {label} FAILED: {error}")
            results[name] = {
                "title": comparison.title,
                "rounds": rounds,
                "verdicts": [verdict._asdict() for verdict in verdicts],
                "errors": errors,
            }
            if options.json:
                options.json.write_text(json.dumps({**machine, "results": results}, indent=2))
    return int(any(result["errors"] for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
