"""Fuzz one parser with atheris, under caps on time and memory: python -m tests.fuzz NAME [SECONDS]

NAME is topics, urls, amqp, mqtt or configuration. Needs: pip install atheris
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["eventbus", "actors"]):
    import eventbus.bridges._file  # noqa: F401 (so that it is instrumented)
    from tests.fuzz.targets import SEEDS


def main(name="", seconds="60"):
    target = next((target for target in SEEDS if target.__name__ == name), None)
    if target is None:
        sys.exit(__doc__)
    corpus = Path(tempfile.mkdtemp(prefix=f"eventbus-fuzz-{name}-"))
    for number, seed in enumerate(SEEDS[target]):
        (corpus / str(number)).write_bytes(seed)
    limits = [f"-max_total_time={seconds}", "-timeout=5", "-rss_limit_mb=512"]
    atheris.Setup([sys.argv[0], str(corpus), f"-artifact_prefix={corpus}/", *limits], target)
    atheris.Fuzz()


main(*sys.argv[1:])
