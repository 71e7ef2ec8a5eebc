"""The suite as a third party runs it."""

import os
import subprocess
import sys

from tests.support import Mosquitto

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

OWN_SETUPS = """
import os
import pytest
from eventbus import Bus
from eventbus.testing import Conformance, Features

class TestOwnBroker(Conformance):
    features = Features.of("mqtt://localhost")

    @pytest.fixture
    def broker(self):
        return "ours"

    def make_bus(self, broker, **options):
        return Bus(os.environ["URL"], **options)

class TestNeedsAFixture(TestOwnBroker):
    @pytest.fixture
    def broker(self):
        self.url = os.environ["URL"]
        return "ours"

    def make_bus(self, broker, **options):
        return Bus(self.url, **options)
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


def test_pyargs_takes_a_topic_prefix_from_the_environment(tmp_path, launch):
    url = launch(Mosquitto(acl="topic readwrite plant/#")).url
    arguments = "--pyargs", "eventbus.testing.conformance", "-k", "retained_event"
    result = run_pytest(tmp_path, *arguments, EVENTBUS_BROKER=url, EVENTBUS_TOPIC_PREFIX="plant/")
    assert "1 passed" in result.stdout, result.stdout


def test_a_transport_that_breaks_a_promise_fails_with_the_values_shown(tmp_path):
    (tmp_path / "test_forgetful.py").write_text(BROKEN)
    result = run_pytest(tmp_path, "-k", "ttl_counts or drop_oldest or keep_their_order")
    assert "1 failed, 5 passed, 2 skipped" in result.stdout, result.stdout
    assert "assert ['stale'" in result.stdout


def test_faults_run_with_a_subclass_s_own_bus_or_skip_with_the_reason(tmp_path, mosquitto):
    (tmp_path / "test_own.py").write_text(OWN_SETUPS)
    chosen = "(killed_consumer and after) or lost_connection"
    result = run_pytest(tmp_path, "-k", chosen, URL=mosquitto.url)
    assert "1 passed, 7 skipped" in result.stdout, result.stdout
    assert "Override cut_connections(broker)" in result.stdout
    assert "no working bus in another process: AttributeError" in result.stdout
