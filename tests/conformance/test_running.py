"""The suite as a third party runs it."""

import os
import subprocess
import sys

BROKEN = """
import pytest
from eventbus import Bus
from eventbus.testing import Conformance, Features

class Forgetful(Bus):
    def publish(self, address, data=None, *, ttl=None, **options):
        return super().publish(address, data, **options)

class TestForgetful(Conformance):
    features = Features(in_process=True, limits=False)

    @pytest.fixture
    def broker(self):
        return None

    def make_bus(self, broker, **options):
        return Forgetful(broker, **options)
"""


def run_pytest(folder, *arguments, **environment):
    command = [sys.executable, "-m", "pytest", "-q", "-rs", "-W", "error", *arguments]
    return subprocess.run(
        command,
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )


def test_pyargs_runs_on_the_broker_in_the_environment(tmp_path, mosquitto):
    arguments = "--pyargs", "eventbus.testing.conformance", "-k", "retained_event or drop_oldest"
    result = run_pytest(tmp_path, *arguments, EVENTBUS_BROKER=mosquitto.url)
    assert "1 passed, 2 skipped" in result.stdout, result.stdout
    assert "lacks limits on a queue" in result.stdout


def test_a_transport_that_breaks_a_promise_fails_with_the_values_shown(tmp_path):
    (tmp_path / "test_forgetful.py").write_text(BROKEN)
    result = run_pytest(tmp_path, "-k", "ttl_counts or drop_oldest or keep_their_order")
    assert "1 failed, 2 passed, 2 skipped" in result.stdout, result.stdout
    assert "assert ['stale'" in result.stdout
