"""The program of a consumer that takes events, settles none, and waits to be killed.

It is run by its path, as importing its package would import pytest. Its job is on standard input.
"""

import contextlib
import functools
import importlib
import os
import pickle
import runpy
import sys
import traceback
from pathlib import Path
from typing import Any

from eventbus import Bus, Event

NO_BUS = 3
"""The exit status that says that the suite's bus cannot be made in another process."""


def _load_suite(module: str, file: str, name: str) -> Any:
    try:
        names = vars(importlib.import_module(module))
    except ImportError:  # pytest can import a file that is not on the path.
        names = runpy.run_path(file, run_name=module)
    first, *nested = name.split(".")
    return functools.reduce(getattr, nested, names[first])()


def _make_bus(job: dict[str, Any]) -> Any:
    if job["plain_bus"]:
        # If this fails, the test's module may be what registers the transport.
        with contextlib.suppress(Exception):
            return Bus(pickle.loads(job["broker"]), name=job["name"])
    return _load_suite(*job["suite"]).make_bus(pickle.loads(job["broker"]), name=job["name"])


def _main() -> None:
    job = pickle.load(sys.stdin.buffer)
    try:
        bus = _make_bus(job)
    except Exception:
        traceback.print_exc()
        os._exit(NO_BUS)

    def take(event: Event[Any]) -> None:
        Path(job["taken"], str(event.data)).touch()

    bus.subscribe(job["source"], take, settle="manual")
    bus.start()
    sys.stdin.buffer.read()  # It returns if the tests die first.
    os._exit(0)


if __name__ == "__main__":
    _main()
