"""Run the bus's side of a comparison once under py-spy, and print where its threads were busy.

Only the timed part is sampled, not the filling of a backlog. Needs: pip install py-spy
"""

import argparse
import os
import signal
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from tests.benchmarks.brokers import Brokers
from tests.benchmarks.comparison import Setting, discover
from tests.benchmarks.workload import Meter


def sample(comparison, events: int, folder: Path, flags: list[str]) -> list[str]:
    """py-spy starts afresh whenever a meter does, and stops when one is read."""
    output, spies, restart, read = folder / "stacks.txt", [], Meter.restart, Meter.read
    command = ["py-spy", "record", "-f", "raw", "--nolineno", "-o", output, "-p", str(os.getpid())]

    def stop():
        while spies:
            spies[0].send_signal(signal.SIGINT)
            spies.pop().communicate()

    def start():
        stop()
        spies.append(subprocess.Popen(command + flags, stdout=subprocess.PIPE))
        assert spies[0].stdout.readline(), "py-spy could not attach to this process."

    Meter.restart = lambda meter: (start(), restart(meter))
    Meter.read = lambda meter, events: (read(meter, events), stop())[0]
    with Brokers(4) as brokers, brokers.fresh(comparison, events) as (url, _):
        comparison.product.measure(Setting(events, folder, url))
    return output.read_text().splitlines() if output.exists() else []


def main() -> None:
    comparisons, own, within = discover(), Counter(), Counter()
    parser = argparse.ArgumentParser("python -m tests.benchmarks.hotspots", description=__doc__)
    parser.add_argument("name", choices=comparisons, metavar="NAME")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of events")
    parser.add_argument("--no-gil", action="store_true", help="also sample threads without the GIL")
    options = parser.parse_args()
    events = max(2, round(comparisons[options.name].product.events * options.scale))
    flags = [] if options.no_gil else ["--gil"]
    with tempfile.TemporaryDirectory() as folder:
        lines = sample(comparisons[options.name], events, Path(folder), flags)
    for stack, _, count in (line.rpartition(" ") for line in lines):
        own[stack.rpartition(";")[2]] += int(count)
        within.update(dict.fromkeys(stack.split(";"), int(count)))
    print(f"{own.total()} samples\n   own  with callees")
    for function, count in own.most_common(30):
        print(f"{count / own.total():6.1%}  {within[function] / own.total():6.1%}  {function}")


if __name__ == "__main__":
    main()
