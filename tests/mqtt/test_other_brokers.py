"""Brokers that throttle, that resend on a live connection, or that keep hanging up."""

import itertools
import threading
import time

import pika
import pytest

from actors.ports import Outage
from actors.supervision import Backoff
from eventbus import Refused
from eventbus.transports import _throttle
from tests.mqtt.helpers import Seen, restarts, says, send
from tests.mqtt.stand_in import StandIn
from tests.support import Mosquitto, wait_until

QUOTA_EXCEEDED, OVERLOADED = 0x97, 0x83


def test_throttled_events_are_sent_again_in_order(launch, connect):
    lifted = threading.Event()
    broker = launch(StandIn(answer=lambda _: 0 if lifted.is_set() else QUOTA_EXCEEDED))
    bus = connect(broker.url)
    receipts = [bus.publish("a", number) for number in range(1500)]
    says(bus, "is throttling")
    assert not any(receipt.done for receipt in receipts)
    lifted.set()
    for receipt in receipts:
        receipt.wait(20)
    assert list(map(int, broker.accepted)) == list(range(1500))
    bus.wait_ready(20)
    assert restarts(bus) == 0


def test_a_throttled_event_waits_longer_before_each_try(launch, connect):
    def answer(_):
        tries.append(time.monotonic())
        return QUOTA_EXCEEDED if len(tries) <= 5 else 0

    tries = []
    send(connect(launch(StandIn(answer=answer)).url), "a", [1])
    waits = [later - earlier for earlier, later in itertools.pairwise(tries)]
    least = [0.025, 0.05, 0.1, 0.2, 0.4]  # Jitter takes up to half of each.
    assert all(wait >= one for wait, one in zip(waits, least, strict=True)), waits


def test_a_rate_limit_loses_and_repeats_nothing(launch, connect):
    codes = itertools.cycle([0] * 30 + [QUOTA_EXCEEDED, OVERLOADED])
    broker = launch(StandIn(answer=lambda _: next(codes)))
    send(connect(broker.url), "a", range(300))
    assert sorted(map(int, broker.accepted)) == list(range(300))


def test_throttling_without_end_refuses_its_events_and_holds_up_others_only_once(
    launch, connect, monkeypatch
):
    def answer(payload):
        tries.append(payload)
        return QUOTA_EXCEEDED if payload.startswith(b"full") else 0

    monkeypatch.setattr(_throttle, "GIVE_UP_AFTER", 0.3)
    tries = []
    bus = connect(launch(StandIn(answer=answer)).url)
    for payload in (b"full 1", b"full 2"):
        with pytest.raises(Refused, match="Quota exceeded"):
            send(bus, "full", [payload])
        send(bus, "other", [b"other"])
    assert tries.count(b"full 1") > 1 and tries.count(b"full 2") == 1
    bus.wait_ready(20)


def test_a_full_queue_on_rabbitmq_is_no_throttling(connect, rabbit4, name):
    with pika.BlockingConnection(pika.ConnectionParameters(rabbit4.host, rabbit4.port)) as peer:
        channel, full = peer.channel(), {"x-max-length": 0, "x-overflow": "reject-publish"}
        channel.queue_declare(name, exclusive=True, arguments=full)
        channel.queue_bind(name, "amq.topic", name)
        with pytest.raises(Refused):
            send(connect(rabbit4.mqtt_url), name, [1])


@pytest.mark.parametrize("group", [None, "g"])
def test_what_a_broker_resends_on_a_live_connection_is_handled_once(launch, connect, group):
    broker, go, seen = launch(StandIn(v5=False)), threading.Event(), Seen()
    bus = connect(broker.url, "3.1.1")
    bus.subscribe("a", lambda e: (seen(e), go.wait(20)), group=group, prefetch=2).wait_ready(20)
    for again in (False, True, True, True, True):
        for number in range(1, 6):
            broker.deliver("a", b"%d" % number, number, again=again)
    seen.wait(1)
    go.set()
    wait_until(lambda: len(broker.acks) >= 5)
    broker.deliver("a", b"5", 5, again=True)  # As if it had crossed its PUBACK.
    broker.deliver("a", b"6", 1)  # A packet id is free again once it is acked.
    broker.deliver("a", b"7", 7, again=True)  # From an earlier connection.
    wait_until(lambda: 7 in broker.acks)
    assert (seen.data, broker.acks) == ([1, 2, 3, 4, 5, 6, 7], [1, 2, 3, 4, 5, 1, 7])


def test_reconnects_slow_down_while_a_broker_accepts_and_hangs_up(launch, connect, monkeypatch):
    class Recording(Backoff):
        def _delay(self, failures):
            waits.append(self._ceiling(failures))
            return 0.001

    waits = []
    monkeypatch.setattr(Outage, "backoff", Recording(*Outage.backoff))
    broker = launch(StandIn(hang_up=True))
    connect(broker.url, ready=False)
    wait_until(lambda: broker.connects >= 15)
    assert (waits[0], max(waits)) == (0.05, 2.0)


@pytest.mark.slow
@pytest.mark.parametrize(("version", "group"), [("5", None), ("3.1.1", "g")])
def test_one_client_id_for_each_user_is_named_and_retried_slowly(
    connect, launch, proxy, version, group
):
    broker = launch(Mosquitto(users={"u": "p"}, listener=["use_username_as_clientid true"]))
    link = proxy(broker.url)
    bus = connect(link.url, version, username="u", password="p")
    for topic in "abc":
        bus.subscribe(topic, print, group=group and group + topic)

    def all_say_so():
        parts = bus.status().subscriptions.values()
        return all("use_username_as_clientid" in part.message for part in parts)

    wait_until(all_say_so, 20, bus.status)
    connects, tries = link.accepted, restarts(bus)
    wait_until(lambda: restarts(bus) >= tries + 3, 30)
    assert link.accepted <= connects + 6
    send(bus, "d", [1])


@pytest.mark.slow
def test_subscriptions_start_once_that_setting_is_off(connect, launch):
    broker = launch(Mosquitto(users={"u": "p"}, listener=["use_username_as_clientid true"]))
    bus, seen = connect(broker.url, username="u", password="p"), Seen()
    bus.subscribe("a", seen.__call__, group="g")
    says(bus, "use_username_as_clientid")
    config = broker.folder / "mosquitto.conf"
    config.write_text(config.read_text().replace("clientid true", "clientid false"))
    broker.restart()
    bus.wait_ready(40)
    send(bus, "a", [1])
    assert seen.wait(1) == [1]
