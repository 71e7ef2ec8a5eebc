"""Fuzz one parser with atheris (pip install atheris), under caps on time and memory."""

import argparse
import pkgutil
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["eventbus", "actors"]):
    import eventbus.transports

    # The bus imports a transport only when it is used, which would be too late to instrument it.
    for module in pkgutil.iter_modules(eventbus.transports.__path__, "eventbus.transports."):
        import_module(module.name)
    from tests.fuzz.targets import TARGETS

from tests.fuzz.seeds import SEEDS


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("name", choices=TARGETS)
    parser.add_argument("seconds", type=int, nargs="?", default=60)
    parser.add_argument("--corpus", type=Path, help="keep inputs here, and go on from them")
    given = parser.parse_args()
    corpus = given.corpus or Path(tempfile.mkdtemp(prefix=f"eventbus-fuzz-{given.name}-"))
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(SEEDS[given.name]):
        (corpus / f"seed-{number}").write_bytes(seed)
    limits = [f"-max_total_time={given.seconds}", "-timeout=5", "-rss_limit_mb=512"]
    arguments = [sys.argv[0], str(corpus), f"-artifact_prefix={corpus}/", *limits]
    atheris.Setup(arguments, TARGETS[given.name])
    atheris.Fuzz()


main()
