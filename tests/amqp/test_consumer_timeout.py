"""A private queue outlasts the broker's `consumer_timeout`: nothing is lost, or handled twice."""

import threading

import pika
import pytest

from eventbus import Retry
from tests.amqp.helpers import Inbox, dead_letters
from tests.support import wait_until

pytestmark = pytest.mark.slow

_SETTINGS = {"consumer_timeout": 1500, "channel_tick_interval": 200}


@pytest.fixture
def outlast(vhost, peer):
    """Shorten the timeout. `outlast()` returns once a delivery that begins now has run into it."""
    rabbit = vhost.broker
    before = {name: rabbit.eval(f"application:get_env(rabbit, {name}, 0)") for name in _SETTINGS}

    def configure(settings):
        for name, value in settings.items():
            rabbit.eval(f"application:set_env(rabbit, {name}, {value})")

    def outlast():
        other = peer(vhost.url)
        other.queue_declare("witness", durable=True)
        other.basic_publish("", "witness", b"")
        other.basic_consume("witness", lambda *_: None)
        with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="timed out"):
            other.start_consuming()

    configure(_SETTINGS)
    yield outlast
    configure(before)


def test_a_pause_a_slow_call_and_a_retry_lose_and_repeat_nothing(vhost, outlast, start):
    bus, release = start(vhost.url), threading.Event()
    paused, slow, retried, limited = Inbox(), Inbox(), Inbox(), Inbox()

    def pausing(inbox):
        def handle(event):
            if event.data == 5:
                subscriptions[inbox is limited].pause()
            inbox(event)

        return handle

    def fail_until_released(event):
        assert release.is_set()
        retried(event)

    subscriptions = [
        bus.subscribe("a", pausing(paused), prefetch=20),
        bus.subscribe("a", pausing(limited), prefetch=20, limit=100, overflow="dead_letter"),
    ]
    bus.subscribe("a", lambda event: (release.wait(30), slow(event)))
    retry = Retry(100, delay=0.2, max_delay=0.2)
    bus.subscribe("a", fail_until_released, key=lambda _: 0, retry=retry)
    bus.wait_ready(20)
    for n in range(50):
        bus.publish("a", n)
    paused.wait(6)
    outlast()
    release.set()
    for subscription in subscriptions:
        subscription.resume()
    for inbox in (paused, slow, retried, limited):
        inbox.wait(50)
    bus.wait_idle(20)
    assert [inbox.data for inbox in (paused, slow, retried, limited)] == [list(range(50))] * 4


def test_keyed_retries_that_outlast_the_timeout_go_on_to_a_dead_letter(
    vhost, outlast, start, caplog
):
    bus, attempts = start(vhost.url), []

    def fail(event):
        attempts.append(event.attempt)
        raise RuntimeError("no good")

    retry = Retry(4, delay=1, max_delay=1)
    bus.subscribe("a", fail, group="g", key=lambda _: 0, retry=retry).wait_ready(20)
    bus.publish("a")
    assert dead_letters(bus, "g", 1)[0].attempts == 4
    assert attempts == [1, 2, 3, 4]
    assert "The broker closed its channel" in caplog.text


def test_what_is_acked_early_still_counts_towards_prefetch(vhost4, start):
    bus, inbox = start(vhost4.url), Inbox()
    bus.subscribe("a", inbox, settle="manual", prefetch=5).wait_ready(20)
    for n in range(20):
        bus.publish("a", n)

    def waiting():
        (row,) = vhost4.queues().values()
        return row["messages_ready"], row["messages_unacknowledged"]

    wait_until(lambda: waiting() == (15, 0))
    inbox.wait(5)[2].ack()
    wait_until(lambda: waiting() == (14, 0))
    assert inbox.data == list(range(6))
