"""What these tests have in common."""

import os
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from eventbus import Reject

ROOT = Path(__file__).parents[2]
DATA = Path(__file__).with_name("data")
PATIENCE = 30


class Like:
    """Equal to any text that matches a regular expression."""

    def __init__(self, pattern):
        self._pattern = pattern

    def __eq__(self, other):
        return isinstance(other, str) and re.fullmatch(self._pattern, other) is not None

    __hash__ = None

    def __repr__(self):
        return f"Like({self._pattern!r})"


def assert_includes(actual, expected):
    """Assert equality, except that `actual` may have further keys in any of its mappings."""
    __tracebackhide__ = True
    assert _without_additions(actual, expected) == expected


def _without_additions(actual, expected):
    if not (isinstance(actual, Mapping) and isinstance(expected, Mapping)):
        return actual
    return {k: _without_additions(actual[k], expected[k]) for k in expected if k in actual}


def environment(source=ROOT, **variables):
    """The environment of a subprocess that imports the library from the folder `source`."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("EVENTBUS_")}
    return kept | {"PYTHONPATH": str(source)} | variables


def run_python(*arguments, cwd=None, **variables):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=environment(**variables),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=90,
        check=False,
    )


def ignore(event):
    pass


def fail(event):
    raise RuntimeError("no good")


def reject(event):
    raise Reject("not wanted")
