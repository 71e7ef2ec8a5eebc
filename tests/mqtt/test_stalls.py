"""A subscription that cannot go on says why, and one that can takes no more than it should."""

import sys
import threading

import pytest

from eventbus import Queue
from tests.mqtt.helpers import Seen, says, send
from tests.support import Mosquitto, wait_until
from tests.support.peak_memory import peak_megabytes


def fail_on_zero(seen):
    return lambda event: (1 / event.data, seen(event))


def test_a_dead_letter_that_the_acl_forbids_is_a_stall_that_names_the_cures(
    connect, launch, version
):
    bus, seen = connect(launch(Mosquitto(acl="topic readwrite plant/#")).url, version), Seen()
    bus.subscribe("plant.#", fail_on_zero(seen), group="g").wait_ready(20)
    send(bus, "plant.a", range(101))
    says(bus, "Give the bus a store", 10)
    status = bus.status()
    assert (
        "topic readwrite $eventbus/# and topic readwrite eventbus-queue/#"
        in status.subscriptions["g"].message
    )
    assert "private_prefix" in status.subscriptions["g"].message
    assert status.live and not status.subscriptions["g"].ready


def test_a_store_is_a_cure_for_that(connect, launch, tmp_path):
    url, seen = launch(Mosquitto(acl="topic readwrite plant/#")).url, Seen()
    bus = connect(url, "3.1.1", store=tmp_path / "bus.db")
    bus.subscribe("plant.#", fail_on_zero(seen), group="g").wait_ready(20)
    send(bus, "plant.a", range(101))
    assert seen.wait(100) == list(range(1, 101))
    assert bus.status().ready


@pytest.mark.slow
@pytest.mark.parametrize(("version", "behind"), [("5", 9000), ("3.1.1", 10)])
def test_other_keys_pass_a_blocked_one_until_the_brokers_window_is_used_up(
    connect, launch, version, behind
):
    def handle(event):
        go.wait(60) if event.data == "hot" else seen(event)

    bus = connect(launch(Mosquitto(config=["max_queued_messages 0"])).url, version)
    go, seen = threading.Event(), Seen()
    bus.subscribe("a", handle, group="g", key=lambda e: e.data, workers=2).wait_ready(20)
    try:
        send(bus, "a", ["hot"] * behind + ["cold"])
        seen.wait(1)
        assert bus.status().ready
        send(bus, "a", ["cold"] * 2500)
        seen.wait(2000 if version == "5" else 10, 40)  # All that the broker's window lets through.
        wait_until(lambda: not bus.status().subscriptions["g"].ready, 10, bus.status)
        assert "key" in bus.status().subscriptions["g"].message
    finally:
        go.set()
    seen.wait(2501)
    bus.wait_ready(20)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_large_bodies_behind_a_slow_handler_stay_with_the_broker(connect, mqtt_url):
    send(connect(mqtt_url), Queue("jobs"), [bytes(1_000_000)] * 250)
    assert peak_megabytes(mqtt_url, 80) < 150
