import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fuzz.excess import CASES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the caps.")


@pytest.fixture(scope="module")
def outcomes():
    command = [sys.executable, "-m", "tests.fuzz.excess"]
    root = Path(__file__).parents[2]
    printed = subprocess.run(command, cwd=root, stdout=subprocess.PIPE, check=True).stdout
    return dict(map(json.loads, printed.splitlines()))


@pytest.mark.parametrize("name", CASES)
def test_input_past_a_limit_is_refused_within_caps_on_memory_and_cpu(name, outcomes):
    assert CASES[name][1] in outcomes[name]
