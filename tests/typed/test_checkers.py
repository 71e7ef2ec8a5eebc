"""What mypy and pyright make of a user's program."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAM = Path(__file__).with_name("program.py")

pytestmark = pytest.mark.slow


def check(*command):
    done = subprocess.run(
        [sys.executable, "-m", *command, PROGRAM],
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_mypy_infers_the_data_and_keeps_a_handlers_type():
    check("mypy", "--strict", "--follow-imports=silent")


@pytest.mark.skipif(not shutil.which("node"), reason="pyright needs Node.js")
def test_pyright_infers_the_data_and_keeps_a_handlers_type():
    check("pyright", "--pythonpath", sys.executable)
