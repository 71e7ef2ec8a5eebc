import subprocess
import sys
from pathlib import Path

import pytest

from eventbus import ConfigError, ControlPlaneManager

EXAMPLE = Path(__file__).parents[2] / "examples" / "control_plane.py"


@pytest.mark.parametrize("url", ["mqtt", "amqp"], indirect=True)
def test_the_example_runs_on_an_empty_broker(url):
    assert subprocess.check_output([sys.executable, EXAMPLE, url], text=True).splitlines() == [
        "client heard: started",
        "service obeyed: open",
        "client heard: did open",
        "service obeyed: close",
        "client heard no more",
    ]


def test_a_channel_gains_callbacks_and_a_failing_one_costs_the_others_nothing():
    first, second = [], []
    with ControlPlaneManager(None) as plane:
        plane.add_subscription_channel("a", [lambda _: 1 / 0, first.append], False)
        plane.add_subscription_channel("a", second.append, False)
        plane.publish_message("a", b'{"n": 1}', True)
        plane.publish_message("a", "é", False)
        plane.bus.wait_idle(30)
        assert plane.is_connected()
        assert len(plane.bus.dead_letters("a")) == 2
        assert plane.remove_subscription_channel("a")
        assert not plane.remove_subscription_channel("a")
        plane.publish_message("a", b"late", True)
    assert first == second == [b'{"n": 1}', "é".encode()]
    assert not plane.is_connected()


async def never_awaited(payload):
    raise AssertionError(payload)


@pytest.mark.parametrize(
    ("callbacks", "words"), [([], "functions"), (7, "functions"), ([never_awaited], "awaited")]
)
def test_callbacks_that_would_never_run_are_refused(callbacks, words):
    with pytest.raises(ConfigError, match=words):
        ControlPlaneManager(None).add_subscription_channel("a", callbacks, False)


def test_mistakes_are_named():
    with pytest.raises(ConfigError, match="name="):
        ControlPlaneManager(None).add_subscription_channel("a", [print], True)
    plane = ControlPlaneManager(None, "pump")
    plane.add_subscription_channel("a", [print], True)
    with pytest.raises(ConfigError, match="persist=True"):
        plane.add_subscription_channel("a", [print], False)
