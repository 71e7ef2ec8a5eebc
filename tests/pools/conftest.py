import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HEAD = """
import os, sys, time
from eventbus import Bus
bus = Bus()
"""


@pytest.fixture
def run(tmp_path):
    """Start a program: a path, or the source that follows `HEAD`."""
    with contextlib.ExitStack() as stack:

        def start(program, *arguments):
            if isinstance(program, str):
                (path := tmp_path / "program.py").write_text(HEAD + program)
                program = path
            process = subprocess.Popen(
                [sys.executable, program, *arguments],
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,
                cwd=tmp_path,
                env={**os.environ, "PYTHONPATH": str(ROOT)},
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start
