import functools
import subprocess
import sys
from pathlib import Path
from queue import SimpleQueue

import pytest

from eventbus import Broker, ConfigError, ControlPlaneManager, Group, NotReady, Secret
from tests.core.helpers import end
from tests.support import Mosquitto, wait_until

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
    ("callbacks", "words"),
    [([], "functions"), (7, "functions"), ([never_awaited], "awaited"), (divmod, "neither")],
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
    with pytest.raises(ConfigError, match="queue_name=None"):
        plane.add_subscription_channel("a", [print], True, "other")
    with pytest.raises(ConfigError, match="queue_name"):
        plane.add_subscription_channel("b", [print], True, "")
    with pytest.raises(ConfigError, match="timeout"):
        plane.connect("soon")
    assert plane.bus.status().message == "not started"


each_mode = pytest.mark.parametrize("ordered", [False, True])


@each_mode
def test_a_callback_that_needs_three_arguments_gets_them(url, ordered):
    three, one = [], SimpleQueue()  # Its `put` can take three, but needs only one.

    def needs_three(payload, content_type, headers):
        three.append((payload, content_type, headers.copy()))
        headers.clear()

    @functools.wraps(needs_three)
    def passes_on(*arguments):
        needs_three(*arguments)

    @functools.wraps(needs_three)
    def supplies(payload):
        one.put(payload)

    callbacks = [needs_three, passes_on, supplies, one.put, lambda *given: one.put(*given, False)]
    with ControlPlaneManager(url, ordered=ordered) as plane:
        plane.add_subscription_channel("a", callbacks)
        plane.publish_message("a", "{", content_type="application/json", headers={"from": "x"})
        assert [one.get(timeout=30) for _ in range(3)] == [b"{"] * 3
    assert three == [(b"{", "application/json", {"from": "x"})] * 2


@each_mode
@pytest.mark.parametrize("channel", ["a/*/c", "a.*.c"])
def test_a_star_is_one_word_in_both_spellings(url, channel, ordered):
    heard = SimpleQueue()
    with ControlPlaneManager(url, ordered=ordered) as plane:
        plane.add_subscription_channel(channel, heard.put)
        for topic in ("a/c", "a/b/b/c", "a/b/c"):
            plane.publish_message(topic, topic)
        assert heard.get(timeout=30) == b"a/b/c"
        with pytest.raises(ConfigError, match="wildcard"):
            plane.publish_message(channel, b"")
        assert plane.remove_subscription_channel(channel)


@each_mode
@pytest.mark.parametrize("persist", [True, False])
def test_queue_name_names_the_group(ordered, persist):
    heard = SimpleQueue()
    with ControlPlaneManager(None, ordered=ordered) as plane:
        plane.bus.declare(Group("valves", "a.*"))
        plane.publish_message("a.b", b"kept")
        plane.add_subscription_channel("a/*", heard.put, persist, queue_name="valves")
        assert heard.get(timeout=30) == b"kept"


def test_connect_waits_if_given_a_timeout(mosquitto, proxy):
    link = proxy(mosquitto.url)
    plane = ControlPlaneManager(link.url)
    plane.connect(timeout=30)
    assert plane.is_connected()
    plane.disconnect()
    link.refuse()
    with pytest.raises(NotReady, match="refused"):
        plane.connect(timeout=1)
    assert not plane.considered_unrecoverable()
    link.accept()
    wait_until(plane.is_connected, 30)
    plane.disconnect()


@pytest.mark.parametrize("protocol", ["5", "3.1.1", "amqp", "amqp1"])
def test_it_is_unrecoverable_while_the_login_is_refused(protocol, request, launch, monkeypatch):
    if protocol.startswith("amqp"):
        server, options = request.getfixturevalue("rabbit4"), {}
        url = f"{protocol}://{server.host}:{server.port}"
    else:
        url, options = launch(Mosquitto(users={"guest": "guest"})).url, {"mqtt_version": protocol}
    monkeypatch.setenv("PLANE_PASSWORD", "wrong")
    password = Secret.env("PLANE_PASSWORD")
    plane = ControlPlaneManager(Broker(url, username="guest", password=password, **options))
    assert not plane.considered_unrecoverable()
    with plane:
        wait_until(plane.considered_unrecoverable, 30, plane.bus.status)
        monkeypatch.setenv("PLANE_PASSWORD", "guest")
        wait_until(lambda: not plane.considered_unrecoverable(), 30, plane.bus.status)


def test_it_is_unrecoverable_once_the_bus_has_failed():
    with ControlPlaneManager(None) as plane:
        plane.bus.wait_ready(30)
        assert not plane.considered_unrecoverable()
        end("BusSupervisor")
        wait_until(plane.considered_unrecoverable, 30)
