"""What is particular to delays, `Defer` and schedules on RabbitMQ."""

import json
import secrets
import time

import pytest

from eventbus import Broker, Defer, Exchange, Queue, Refused, Retry
from tests.amqp.helpers import as_user, dead_letters, says
from tests.support import VirtualHost, wait_until
from tests.timing.conftest import Arrivals
from tests.transactions.handlers import LONG, listen, started


class DefersOnce(Arrivals):
    def __call__(self, event):
        super().__call__(event)
        if len(self) == 1:
            raise Defer(0.6)

    def check(self, bus):
        wait_until(lambda: len(self) == 2, LONG, bus.status)
        (first, _), (second, event) = self
        assert second - first >= 0.6 and (event.attempt, event.headers) == (1, {})


@pytest.fixture
def fresh(rabbit):
    """A virtual host that does not exist yet, and a user with no rights."""
    rabbit.add_user("svc", "pw")
    with VirtualHost(rabbit, f"delays-{secrets.token_hex(4)}") as vhost:
        yield vhost


def provision(vhost, bus, **options):
    vhost.broker.import_definitions(json.loads(json.dumps(bus.topology(**options))))


@pytest.mark.parametrize("unheard", ["nobody.listens", Queue("gone")], ids=["topic", "queue"])
def test_events_that_nobody_listens_to_delay_no_other(vhost, make_bus, monkeypatch, unheard):
    monkeypatch.setattr("eventbus.transports.amqp._publisher._LADDER_TRUSTED", 600)
    bus, heard = make_bus(vhost.url), "heard" if isinstance(unheard, str) else Queue("heard")
    got = listen(bus, heard)
    started(bus).publish(unheard, delay=0.37).wait(LONG)
    if isinstance(unheard, Queue):
        vhost.delete_queue("gone")  # The bus has declared it, and does not look again.
    for number in range(1000):
        bus.publish(unheard, number, delay=0.37)
    bus.publish(heard, "last", delay=0.37)
    bus.flush(LONG)
    wait_until(lambda: got == ["last"], LONG, vhost.queues)
    assert "gone" not in vhost.queues()


def test_a_delayed_event_reaches_an_exchange(vhost, make_bus):
    bus, got = make_bus(vhost.url), Arrivals()
    bus.subscribe(Exchange("tagged", "headers", match={"a": 1}), got, group="tags")
    started(bus)
    began = time.time()
    for value in (2, 1):
        bus.publish(Exchange("tagged", "headers"), value, headers={"a": value}, delay=0.2)
    wait_until(lambda: got, LONG, bus.status)
    ((at, event),) = got
    assert at - began >= 0.2 and (event.data, event.headers) == (1, {"a": 1})


@pytest.mark.parametrize("mode", ["assume", "verify"])
def test_the_definitions_and_their_rights_are_enough(fresh, make_bus, mode):
    bus, deferring = make_bus(Broker(as_user(fresh, "svc", "pw"), topology=mode)), DefersOnce()
    got, jobs, ticks = listen(bus, "a", group="g"), listen(bus, Queue("jobs")), listen(bus, "tick")
    bus.subscribe("slow", deferring, group="slow")
    bus.schedule("tick", name="often", every=0.2)
    bus.publish("slow")
    bus.publish("a", 1, delay=0.2)
    bus.publish(Queue("jobs"), 2, delay=0.2)
    far = bus.publish("a", 3, delay=365 * 86_400)
    provision(fresh, bus)
    started(bus)
    far.wait(LONG)
    deferring.check(bus)
    wait_until(lambda: got == [1] and jobs == [2] and ticks, LONG, bus.status)
    assert bus.status().ready


@pytest.mark.parametrize("mode", ["assume", "verify"])
def test_without_the_definitions_a_delay_fails_and_defer_waits_here(fresh, make_bus, mode):
    bus, deferring = make_bus(Broker(as_user(fresh, "svc", "pw"), topology=mode)), DefersOnce()
    subscription = bus.subscribe("slow", deferring, group="slow")
    subscription.pause()
    receipt = bus.publish("slow")
    provision(fresh, bus, delays=False)
    started(bus)
    receipt.wait(LONG)  # Or the refusal would close its channel, and it would be sent twice.
    subscription.resume()
    deferring.check(bus)
    with pytest.raises(Refused, match=r"eventbus\.delay\."):
        bus.publish("slow", delay=0.2).wait(LONG)
    bus.schedule("slow", name="often", every=0.2)
    says(bus, "Grant the permissions of bus.topology()")


def test_headers_stay_clean_through_a_retry_a_dead_letter_and_a_replay(vhost, make_bus):
    bus, seen = make_bus(vhost.url), []

    @bus.on("a.*", group="g", retry=Retry(2, delay=0.5))
    def fail_twice(event):
        seen.append((event.topic, event.id, event.headers))
        assert len(seen) > 2

    started(bus).publish("a.b", id="one", headers={"n": "1"}, delay=0.3, ttl=600)
    (letter,) = dead_letters(bus, "g", 1)
    assert letter.event.headers == {"n": "1"} and bus.replay("g") == 1
    wait_until(lambda: len(seen) == 3, LONG, bus.status)
    assert seen == [("a.b", "one", {"n": "1"})] * 3


def test_replicas_go_on_when_the_elected_one_cancels_its_schedule(vhost4, make_bus):
    first, second = make_bus(vhost4.url), make_bus(vhost4.url)
    got = listen(second, "tick")
    started(second)
    schedule = started(first).schedule("tick", "first", name="often", every=0.1)
    wait_until(lambda: got, LONG, first.status)
    second.schedule("tick", "second", name="often", every=0.1)
    schedule.cancel()
    wait_until(lambda: "second" in got, 3, second.status)


def test_a_queue_that_can_block_the_ladder_is_warned_of_once(make_bus, vhost4, caplog):
    bus = make_bus(vhost4.url)
    listen(bus, Queue("jobs", arguments={"x-overflow": "reject-publish", "x-max-length": 5}))
    started(bus).publish("a").wait(LONG)
    assert "can hold up" not in caplog.text
    for _ in range(2):
        bus.publish("a", delay=0.1).wait(LONG)
    wait_until(lambda: caplog.text.count("'jobs' is full, a delayed event for it can hold up") == 1)
