"""Any actor may end at any time. It is restarted within a budget, and then the bus fails."""

import asyncio
import threading

import pytest

from actors.messages import RemoveSubscriptions
from actors.promise import Promise, when_resolved
from actors.supervision._actor import DurableActor, Run
from actors.supervision._mailbox import Mailbox
from eventbus import Batch, Closed, Retry, Unsent
from tests.core.helpers import LONG, actors, end, in_background
from tests.support import free_port, wait_until

HOW = ["crash", "stop"]


def publish_through_three_ends(bus, kind, how):
    receipts = []
    for _ in range(3):
        bus.wait_ready(LONG)
        receipts += [bus.publish("t", len(receipts) + n) for n in range(150)]
        end(kind, how)
        receipts += [bus.publish("t", len(receipts) + n) for n in range(50)]
    for receipt in receipts:
        receipt.wait(LONG)
    return len(receipts)


@pytest.mark.parametrize("how", HOW)
@pytest.mark.parametrize(
    "kind",
    [
        "PublisherActor",
        "Store",
        "Connection",
        "PublishChannel",
        "ConsumeChannel",
        "SubscriptionActor",
    ],
)
def test_no_event_on_a_broker_is_lost_when_an_actor_ends(kind, how, make_bus, mqtt_url, tmp_path):
    bus, got = (
        make_bus(mqtt_url, store=tmp_path / "store" if "Channel" not in kind else None),
        set(),
    )
    bus.subscribe("t", lambda event: got.add(event.data), group="g", workers=2)
    bus.start()
    count = publish_through_three_ends(bus, kind.replace("Store", "StoreActor"), how)
    wait_until(lambda: len(got) == count, LONG, bus.status)
    bus.wait_ready(LONG)
    assert bus.status().live


@pytest.mark.parametrize("how", HOW)
@pytest.mark.parametrize("kind", ["SubscriptionActor", "ConsumeChannel", "Connection", "Worker"])
def test_transient_events_come_once_and_in_order_when_an_actor_ends(kind, how, make_bus):
    bus, got = make_bus(), []
    bus.subscribe("t", lambda event: got.append(event.data))
    bus.start()
    count = publish_through_three_ends(bus, kind, how)
    bus.wait_idle(LONG)
    assert got == list(range(count))


@pytest.mark.parametrize("limit", [None, 1])
def test_transient_events_in_the_inbox_of_a_crashing_channel_come_again(limit, make_bus):
    class Fatal:
        """Holds the Channel up while it words its error, so that deliveries gather behind."""

        def __repr__(self):
            held.set()
            go.wait(LONG)
            return "fatal"

    bus, got, held, go = make_bus(), [], threading.Event(), threading.Event()
    overflow = "dead_letter" if limit else None
    bus.subscribe("t", lambda event: got.append(event.data), limit=limit, overflow=overflow)
    bus.start()
    bus.wait_ready(LONG)
    channel = actors("ConsumeChannel")[-1]
    channel.tell(Fatal())
    held.wait(LONG)
    for number in range(5):
        bus.publish("t", number)
    wait_until(lambda: not channel.actor_inbox.empty(), LONG)
    go.set()
    bus.wait_idle(LONG)
    dead = [letter.event.data for letter in bus.dead_letters("t") if letter.reason == "overflow"]
    assert sorted(got + dead) == list(range(5))
    assert len(dead) >= 3 if limit else got == list(range(5))


@pytest.mark.parametrize("group", [None, "g"])
def test_a_running_call_keeps_its_key_through_a_restart(group, make_bus):
    bus, go, steps = make_bus(), threading.Event(), []

    def handle(event):
        steps.append(event.data)
        if event.data == "first":
            go.wait(LONG)
            steps.append("done")

    bus.subscribe("t", handle, group=group, workers=2, key=lambda e: e.data == "other")
    bus.start()
    bus.publish("t", "first")
    bus.publish("t", "second")
    wait_until(lambda: steps, LONG)
    end("SubscriptionActor")
    bus.publish("t", "other")
    wait_until(lambda: "other" in steps, LONG)
    go.set()
    bus.wait_idle(LONG)
    assert steps == ["first", "other", "done", "second"]


@pytest.mark.parametrize("batch", [None, Batch(size=4, wait=0.001)])
def test_keys_stay_in_order_and_apart_when_channels_are_lost(batch, make_bus):
    bus, running, clashes, firsts = make_bus(), set(), [], {}

    def handle(given):
        numbers = [event.data for event in (given if batch else [given])]
        keys = {n % 7 for n in numbers}
        clashes.extend(keys & running)
        running.update(keys)
        firsts.update(dict.fromkeys(numbers))
        bus.publish("elsewhere")
        running.difference_update(keys)

    bus.subscribe("t", handle, group="g", workers=3, key=lambda e: e.data % 7, batch=batch)
    bus.start()
    count = publish_through_three_ends(bus, "ConsumeChannel", "crash")
    bus.wait_idle(LONG)
    assert not clashes
    for key in range(7):
        assert [n for n in firsts if n % 7 == key] == list(range(key, count, 7))


@pytest.mark.parametrize("kind", ["ConsumeChannel", "Connection"])
def test_the_bus_is_not_idle_while_its_supervisor_has_yet_to_hear_of_an_end(kind, make_bus):
    bus, got, go = make_bus(), [], threading.Event()
    sub = bus.subscribe("t", got.append, group="g")
    bus.start()
    bus.wait_ready(LONG)
    # The supervisor resolves this promise, and is held up in the callback.
    held, promise = threading.Event(), Promise()
    when_resolved(promise, lambda: (held.set(), go.wait(LONG)))
    actors("BusSupervisor")[-1].tell(RemoveSubscriptions((), promise))
    held.wait(LONG)
    end(kind)
    wait_until(lambda: not bus.status().subscriptions[sub.name].ready, LONG)
    bus.publish("t")
    with pytest.raises(TimeoutError):
        bus.wait_idle(0.1)
    go.set()
    bus.wait_idle(LONG)
    assert len(got) == 1


def test_a_stream_goes_on_after_a_restart(make_bus):
    bus = make_bus()
    with bus, bus.stream("t") as stream:
        events = iter(stream)
        bus.publish("t", 0)
        bus.publish("t", 1)
        assert next(events).data == 0
        end("SubscriptionActor")
        bus.publish("t", 2)
        assert in_background(lambda: any(event.data == 2 for event in events))() is True


def test_a_coroutine_that_a_restart_cancels_is_called_again_at_no_cost(make_bus):
    bus, attempts = make_bus(), []

    async def handle(event):
        attempts.append(event.attempt)
        if len(attempts) == 1:
            await asyncio.Event().wait()

    sub = bus.subscribe("t", handle)
    bus.start()
    bus.publish("t")
    wait_until(lambda: attempts, LONG)
    end("SubscriptionActor")
    bus.wait_idle(LONG)
    assert attempts == [1, 1] and not bus.dead_letters(sub.name)


def test_a_retry_that_waits_in_memory_comes_after_a_restart(make_bus):
    bus, attempts = make_bus(), []

    def handle(event):
        attempts.append(event.attempt)
        assert event.attempt == 2

    sub = bus.subscribe("t", handle, retry=Retry(attempts=2, delay=0.3))
    bus.start()
    bus.publish("t")
    wait_until(lambda: bus.status().subscriptions[sub.name].counters["retried"], LONG)
    end("SubscriptionActor")
    bus.wait_idle(LONG)
    assert attempts == [1, 2]


@pytest.mark.parametrize("how", HOW)
@pytest.mark.parametrize("kind", ["SubscriptionActor", "Classifier"])
def test_keyed_transient_events_come_once_and_in_order_when_an_actor_ends(kind, how, make_bus):
    bus, got = make_bus(), []
    bus.subscribe("t", lambda event: got.append(event.data), workers=3, key=lambda e: e.data % 5)
    bus.start()
    count = publish_through_three_ends(bus, kind, how)
    bus.wait_idle(LONG)
    for key in range(5):
        assert [n for n in got if n % 5 == key] == list(range(key, count, 5))


@pytest.mark.parametrize("group", [None, "g"])
def test_a_restarted_subscription_keeps_nothing_of_a_spoiled_tracker(group, make_bus):
    def handle(event):
        got.append(event.data)
        go.wait(LONG)

    bus, got, go = make_bus(), [], threading.Event()
    sub = bus.subscribe("t", handle, group=group, key=lambda event: "one")
    bus.start()
    for number in range(5):
        bus.publish("t", number)
    counters = lambda: bus.status().subscriptions[sub.name].counters  # noqa: E731
    wait_until(lambda: got and counters()["in_flight"] == 5, LONG)
    # As a bug might leave it: the events behind the key are held, and nothing would start them.
    actors("SubscriptionActor")[-1]._actor_weakref()._tracker.keys._keys["one"].waiting.clear()
    end("SubscriptionActor")
    wait_until(lambda: counters()["restarts"] == 1 and bus.status().ready, LONG)
    wait_until(lambda: counters()["in_flight"] == 5, LONG)
    go.set()
    bus.wait_idle(LONG)
    assert got[-4:] == [1, 2, 3, 4] and set(got[:-4]) == {0} and counters()["in_flight"] == 0


def test_a_transient_retry_stays_ahead_of_its_key_through_a_restart(make_bus):
    def handle(event):
        calls.append((event.data, event.attempt))
        if calls == [(0, 1)]:
            sub.pause()
            raise ValueError("once")

    bus, calls = make_bus(), []
    sub = bus.subscribe("t", handle, key=lambda event: "one", retry=Retry(delay=0))
    bus.publish("t", 0)
    bus.publish("t", 1)
    bus.start()
    wait_until(lambda: bus.status().subscriptions[sub.name].counters["retried"], LONG)
    end("SubscriptionActor")
    sub.resume()
    bus.wait_idle(LONG)
    assert calls == [(0, 1), (0, 2), (1, 1)]


def test_a_transient_event_can_be_settled_by_hand_after_a_restart(make_bus):
    bus, got = make_bus(), []
    sub = bus.subscribe("t", got.append, settle="manual")
    bus.start()
    bus.publish("t", "held")
    bus.wait_idle(LONG)
    end("SubscriptionActor")
    bus.wait_idle(LONG)
    got[0].reject("late")
    bus.wait_idle(LONG)
    assert len(got) == 1 and [letter.error for letter in bus.dead_letters(sub.name)] == ["late"]


def test_a_call_that_has_timed_out_keeps_its_key_through_a_restart(make_bus):
    def handle(event):
        steps.append(event.data)
        if event.data == "hung":
            go.wait(LONG)
            steps.append("done")

    bus, go, steps = make_bus(), threading.Event(), []
    sub = bus.subscribe("t", handle, workers=2, key=lambda e: e.data == "other", timeout=0.05)
    bus.start()
    bus.publish("t", "hung")
    bus.publish("t", "second")
    wait_until(lambda: bus.dead_letters(sub.name), LONG)
    end("SubscriptionActor")
    bus.publish("t", "other")
    wait_until(lambda: "other" in steps, LONG)
    go.set()
    wait_until(lambda: "second" in steps, LONG)
    assert steps == ["hung", "other", "done", "second"]


def test_what_a_crashing_actor_has_not_reached_stays_in_its_mailbox():
    class Reader(DurableActor):
        batched = int

        def on_receive(self, message):
            assert message != "bad"
            seen.append(message)

    mailbox, seen = Mailbox(), []
    first = Reader(mailbox)
    for item in (1, 2, "bad", 3, "next"):
        mailbox.put(item)
    first.ref.tell("for the first alone")
    first.spawn()
    assert first.join(LONG) and seen == [Run((1, 2))]
    Reader(mailbox).spawn().stop(timeout=LONG)
    assert seen == [Run((1, 2)), Run((3,)), "next"]


@pytest.mark.parametrize("kind", ["PublisherActor", "SubscriptionActor", "BusSupervisor"])
def test_past_the_budget_the_bus_is_not_live_and_waiters_get_errors(kind, make_bus):
    bus = make_bus(f"mqtt://127.0.0.1:{free_port()}", max_pending=5)
    bus.subscribe("t", print)
    bus.start()
    receipt = bus.publish("t", "kept")
    for _ in range(4):
        wait_until(bus._runtime.brokers.main[0].producer.mailbox.empty, LONG)
        bus.publish("t", persist=False)
    waits = [receipt.wait, bus.flush, bus.wait_ready, bus.wait_idle, lambda: bus.publish("t")]
    results = [in_background(wait) for wait in waits]
    for _ in range(1 if kind == "BusSupervisor" else 6):
        end(kind)
    assert [type(result()) for result in results] == [Closed] * len(waits)
    status = bus.status()
    assert not status.live and not status.ready and "Restart the process" in status.message
    with pytest.raises(Unsent) as caught:
        bus.stop()
    assert [event.data for event in caught.value.events] == ["kept"]
    assert not actors("PublisherActor") + actors("SubscriptionActor") + actors("Connection")
