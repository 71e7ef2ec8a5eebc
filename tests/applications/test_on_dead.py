"""The hook that is given each dead letter."""

import asyncio
import threading

import pytest

from eventbus import Bus, ConfigError, Queue, Reject, Retry, current_bus
from eventbus.aio import AsyncBus
from tests.applications import shop
from tests.applications.shop import LONG, Created
from tests.support import wait_until


@pytest.mark.parametrize("group", [None, "g"])
@pytest.mark.parametrize("url", ["local", "amqp", "mqtt"], indirect=True)
def test_it_gets_the_letter_after_that_is_kept_and_before_the_ack(make_bus, url, group):
    bus, got, release = make_bus(url), [], threading.Event()

    def on_dead(letter):
        got.append((letter, current_bus()))
        release.wait(LONG)

    retry = Retry(attempts=2, delay=0)
    name = bus.subscribe(Created, shop.fail, group=group, retry=retry, on_dead=on_dead).name
    bus.start()
    sent = bus.publish(Created(7))
    ((letter, its_bus),) = wait_until(lambda: got, LONG)
    assert (letter.group, letter.reason, letter.attempts, its_bus) == (name, "failed", 2, bus)
    assert (letter.event.id, letter.event.topic) == (sent.id, "orders.created")
    assert (letter.event.data, letter.error) == ({"id": 7}, "ConnectionError: the bank is away")
    assert [one.event.id for one in bus.dead_letters(name)] == [sent.id]
    assert bus.status().subscriptions[name].counters["in_flight"] == 1
    with pytest.raises(TimeoutError):
        bus.wait_idle(0.1)
    release.set()
    bus.wait_idle(LONG)
    assert bus.status().subscriptions[name].counters["in_flight"] == 0


def test_a_broker_delivers_again_what_it_was_not_done_with(make_bus, vhost4, proxy):
    link, got, release = proxy(vhost4.url), [], threading.Event()
    bus = make_bus(link.url)
    bus.subscribe("a", shop.fail, group="g", on_dead=lambda x: got.append(x) or release.wait(LONG))
    bus.start()
    bus.publish("a")
    wait_until(lambda: got, LONG)
    link.cut()
    wait_until(lambda: bus.status().subscriptions["g"].counters["received"] == 2, LONG)
    release.set()
    bus.wait_idle(LONG)
    assert (len(got), len(bus.dead_letters("g"))) == (1, 1)


def test_the_letter_stays_if_it_raises_and_other_events_go_on(caplog):
    def on_dead(letter):
        raise SystemExit

    with Bus(on_dead=on_dead) as bus:
        bus.subscribe("a", lambda event: 1 / event.data, group="g")
        for number in (0, 1, 0):
            bus.publish("a", number)
        bus.wait_idle(LONG)
        assert len(bus.dead_letters("g")) == 2
        assert bus.status().subscriptions["g"].counters["acked"] == 1
    hooks = [record for record in caplog.records if "on_dead" in record.getMessage()]
    assert [(one.exc_info[0], one.subscription) for one in hooks] == [(SystemExit, "g")] * 2


def test_the_default_of_the_bus_hears_of_every_reason_and_kind_of_pool():
    got, own, hang = [], [], threading.Event()

    def reject(event):
        raise Reject("no")

    async def fail(event):
        raise ValueError

    with Bus(on_dead=lambda letter: got.append((letter.group, letter.reason))) as bus:
        bus.subscribe("a", reject, group="thread")
        bus.subscribe("a", fail, group="task")
        bus.subscribe("a", shop.fail, group="process", processes=True)
        bus.subscribe("a", shop.bill, group="typed")
        bus.subscribe("a", lambda event: hang.wait(LONG), group="slow", timeout=0.05)
        bus.subscribe("a", print, group="keyed", key=lambda event: 1 / 0)
        bus.subscribe("a", reject, group="own", on_dead=own.append)
        with bus.stream("a", group="stream") as stream:
            bus.publish("a", "text")
            stream.get(LONG).reject()
        bus.wait_idle(LONG)
        hang.set()
    assert len(own) == 1
    assert dict(got) == {
        **dict.fromkeys(("task", "process", "keyed"), "failed"),
        "thread": "rejected",
        "stream": "rejected",
        "typed": "undecodable",
        "slow": "timeout",
    }


def test_a_stop_waits_for_a_coroutine_and_delivers_what_it_publishes():
    async def main():
        got = []

        async def on_dead(letter):
            await asyncio.sleep(0.05)
            await bus.publish("undo", (letter.event.data, threading.current_thread().name))

        async with AsyncBus(on_dead=on_dead) as bus:
            bus.subscribe("a", shop.fail)
            bus.subscribe("undo", lambda event: got.append(event.data))
            await bus.publish("a", 7)
        assert got == [[7, threading.current_thread().name]]

    asyncio.run(main())


def test_the_ack_waits_for_what_it_publishes(make_bus, vhost4, proxy):
    link, sent = proxy(vhost4.url), []
    other, bus = make_bus(link.url), make_bus()
    other.start()
    other.wait_ready(LONG)
    link.silence()
    bus.subscribe("a", shop.fail, group="g", on_dead=lambda _: sent.append(other.publish("undo")))
    bus.start()
    bus.publish("a")
    wait_until(lambda: sent, LONG)
    with pytest.raises(TimeoutError):
        bus.wait_idle(0.2)
    link.resume()
    bus.wait_idle(LONG)
    assert sent[0].done


def test_the_owner_of_a_queue_gets_the_rejection_afterwards(make_bus, vhost4):
    bus, got = make_bus(vhost4.url), []
    bus.start()
    bus.declare(Queue("theirs"))
    bus.publish(Queue("theirs"), 1).wait(LONG)
    guest = make_bus(vhost4.url, on_dead=got.append)
    guest.subscribe(Queue("theirs", declare=False), shop.fail)
    guest.start()
    assert wait_until(lambda: got, LONG)[0].event.data == 1
    guest.wait_idle(LONG)
    assert guest.status().subscriptions["theirs"].counters["in_flight"] == 0


def test_one_that_hangs_is_reported_as_a_stall(make_bus):
    bus, release = make_bus(), threading.Event()
    bus.subscribe("a", shop.fail, on_dead=lambda letter: release.wait(LONG))
    bus.start()
    bus.publish("a")
    wait_until(lambda: "on_dead does not return" in bus.status().message, LONG)
    release.set()
    wait_until(lambda: bus.status().ready, LONG)


def test_what_cannot_be_called_is_refused():
    with pytest.raises(ConfigError, match="on_dead must be a function"):
        Bus(on_dead="log")
    with pytest.raises(ConfigError, match="cannot be called with just the DeadLetter"):
        Bus(on_dead=lambda: None)
    with pytest.raises(ConfigError, match="cannot be called with just the DeadLetter"):
        Bus().subscribe("a", print, on_dead=lambda: None)
