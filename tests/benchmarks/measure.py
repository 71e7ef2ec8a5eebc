"""One measurement, in a process of its own so that no contender warms or litters another's."""

import json
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.comparison import Figures, Setting, discover
from tests.benchmarks.workload import TIMEOUT, broker_pids
from tests.support import Process

ROOT = Path(__file__).parents[2]


def measure(
    name: str, label: str, events: int, url: str | None, pids: list[int], root: Path = ROOT
) -> Figures:
    """`root` is the checkout whose code is measured."""
    with tempfile.TemporaryDirectory(prefix="eventbus-benchmark-") as scratch:
        folder = Path(scratch)
        order = json.dumps([name, label, events, scratch, url, pids])
        log = folder / "output.log"
        with Process([sys.executable, "-m", __name__, order], log=log, cwd=root) as child:
            if child.wait(2 * TIMEOUT) != 0:
                raise RuntimeError(log.read_text(errors="replace")[-3000:].strip())
        return json.loads((folder / "figures.json").read_text())


def _main(
    name: str, label: str, events: int, scratch: str, url: str | None, pids: list[int]
) -> None:
    broker_pids.extend(pids)
    (contender,) = (each for each in discover()[name].contenders if each.label == label)
    figures = contender.measure(Setting(events, Path(scratch), url))
    Path(scratch, "figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
