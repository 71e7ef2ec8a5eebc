"""Retries and dead letters under an operator's policies, and on queues that refuse events."""

import logging
import threading

import pytest

from eventbus import Broker, Bus, Group, Queue, Retry
from eventbus.transports.amqp._quorum_renewal import _Renewal
from tests.amqp.helpers import Inbox, as_user, dead_letters, fail, listen
from tests.support import wait_until


def with_dead_letters(vhost, start, count):
    """A bus whose quorum group `g` has dead letters, which may be handed back five times."""
    vhost.set_policy(".*", {"delivery-limit": 5})
    bus = start(Broker(vhost.url, queue_type="quorum"))
    with bus.subscribe("a", fail, group="g"):
        for n in range(count):
            bus.publish("a", n, id=str(n), headers={"h": n})
        wait_until(lambda: vhost.queues().get("g.dead", {}).get("messages") == count)
    return bus


def listed(bus, limit=100):
    return [letter.event.data for letter in bus.dead_letters("g", limit)]


def test_listing_outlasts_a_delivery_limit(vhost, start):
    bus = with_dead_letters(vhost, start, 60)
    for limit in (100, 3, 55, 3, 3, 100, 3, 3):
        assert listed(bus, limit) == list(range(60))[:limit]
    letter = bus.dead_letters("g")[7]
    assert (letter.reason, letter.attempts, "no good" in letter.error) == ("failed", 1, True)
    assert (letter.event.id, letter.event.topic, letter.event.headers) == ("7", "a", {"h": 7})


def test_listing_a_long_queue_copies_only_what_it_reads(vhost4, start, monkeypatch):
    monkeypatch.setattr("eventbus.transports.amqp._admin._MOST_COPIED", 10)
    bus = with_dead_letters(vhost4, start, 60)
    assert [listed(bus, 3), listed(bus, 3)] == [[0, 1, 2]] * 2
    order = listed(bus)
    assert order[0] > 2
    assert sorted(order) == list(range(60))


@pytest.mark.parametrize("action", ["replay", "discard"])
def test_moving_some_letters_outlasts_a_delivery_limit(vhost, start, action):
    bus = with_dead_letters(vhost, start, 10)
    for n in range(1, 9):
        assert getattr(bus, action)("g", ids=[str(n)]) == 1
    assert listed(bus) == [0, 9]


def test_listing_needs_no_right_to_write_and_goes_on_under_an_alarm(vhost4, start):
    bus = with_dead_letters(vhost4, start, 3)
    vhost4.broker.add_user("reader", "pw")
    vhost4.grant("reader", configure="^$", write="^$")
    reader = Bus(as_user(vhost4, "reader", "pw"))
    assert [listed(reader), listed(reader)] == [[0, 1, 2]] * 2
    vhost4.broker.memory_alarm()
    assert listed(bus) == [0, 1, 2]
    vhost4.broker.memory_alarm(False)
    assert listed(bus) == [0, 1, 2]


def test_a_failing_dead_letter_subscription_outlasts_a_delivery_limit(vhost, start):
    bus, seen = with_dead_letters(vhost, start, 3), Inbox()
    for _ in range(7):
        seen.clear()
        with bus.subscribe("!!GLOBAL_DLQ", lambda event: (seen(event), fail(event))):
            wait_until(lambda: set(seen.data) == {0, 1, 2})
    assert sorted(listed(bus)) == [0, 1, 2]


def test_a_retry_is_not_lost_to_a_full_queue(vhost, start):
    bus, seen, go_on = start(vhost.url), Inbox(), threading.Event()
    queue = Queue("jobs", arguments={"x-max-length": 1, "x-overflow": "reject-publish"})

    def handle(event):
        seen(event)
        if (event.data, event.attempt) == ("first", 1):
            fail(event)
        go_on.wait(30)

    def parked():
        rows = vhost.queues()
        return sum(row["messages"] for name, row in rows.items() if ".retry." in name)

    subscription = bus.subscribe(queue, handle, retry=Retry(2, delay=1), prefetch=1)
    subscription.wait_ready(10)
    bus.publish(queue, "first").wait(10)
    seen.wait(1)
    bus.publish(queue, "second").wait(10)
    seen.wait(2)
    bus.publish(queue, "third")
    wait_until(lambda: not parked())
    go_on.set()
    wait_until(lambda: seen.data.count("first") == 2)


@pytest.mark.slow
def test_an_expires_policy_takes_nothing_from_quorum_queues(vhost, start, peer, monkeypatch):
    """The delivery limit would destroy a message that the bus took and put back to renew them."""
    monkeypatch.setattr("eventbus.transports.amqp._quorum_renewal._FIRST_AFTER", 0)
    monkeypatch.setattr("eventbus.transports.amqp._quorum_renewal._EVERY", 0)
    bus, group = start(Broker(vhost.url, queue_type="quorum")), "ä b/c"

    def handle(event):
        raise ValueError if event.data == "dead" else KeyError

    def held():
        return {name: row["messages"] for name, row in vhost.queues().items() if row["messages"]}

    bus.subscribe("a", handle, group=group, retry=Retry(2, delay=60, on=KeyError))
    bus.declare(Group("idle", "a"))
    bus.publish("a", "dead")
    bus.publish("a", "retried")
    expected = {f"{group}.dead": 1, f"{group}.retry.64000ms": 1, "idle": 2}
    wait_until(lambda: held() == expected)
    vhost.set_policy(".*", {"expires": 4000, "delivery-limit": 1})
    for _ in range(2):  # Once two unused queues have expired in turn, the others would have too.
        peer(vhost.url).queue_declare("unused", durable=True, arguments={"x-queue-type": "quorum"})
        wait_until(lambda: "unused" not in vhost.queues(), 60)
    assert held() == expected
    assert not any(one.counters.get("restarts") for one in bus.status().connections.values())
    assert [letter.event.data for letter in bus.dead_letters(group)] == ["dead"]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["declare", "assume"])
def test_an_expires_policy_takes_no_retry_or_dead_letter(vhost, start, mode):
    bus, seen = Bus(Broker(vhost.url, topology=mode)), Inbox()

    def handle(event):
        seen(event)
        raise ValueError if event.data == "dead" else KeyError

    bus.subscribe("a", handle, group="g", retry=Retry(2, delay=4, on=KeyError))
    vhost.broker.import_definitions(
        {k: bus.topology(delays=False)[k] for k in ("exchanges", "queues", "bindings")}
    )
    start(bus)
    vhost.set_policy(r"\.(dead|retry)", {"expires": 3000})
    bus.publish("a", "dead")
    bus.publish("a", "retried")
    seen.wait(3)
    assert [letter.event.data for letter in dead_letters(bus, "g", 2)] == ["dead", "retried"]


def test_a_queue_that_is_missing_or_forbidden_does_not_end_a_renewal(vhost, peer, caplog):
    caplog.set_level(logging.INFO, "eventbus")
    vhost.broker.add_user("app", "pw")
    vhost.grant("app", read="^(missing|last)$")
    for name in ("forbidden", "last"):
        peer(vhost.url).queue_declare(name, durable=True, arguments={"x-queue-type": "quorum"})

    def log_entries():
        queue = f'rabbit_misc:r(<<"{vhost.name}">>, queue, <<"last">>)'
        return vhost.broker.eval(
            f"{{ok, Q}} = rabbit_amqqueue:lookup({queue}), "
            "{ok, {{N, _}, _}, _} = ra:local_query(amqqueue:get_pid(Q), {erlang, is_tuple, []}), N"
        )

    def renew(password):
        broker, queues = Broker(as_user(vhost, "app", password)), ["missing", "forbidden", "last"]
        (renewal := _Renewal(broker, "test", queues, amqp1=vhost.broker.version >= 4)).spawn()
        assert renewal.join(30)

    renew("wrong")
    assert caplog.text.count("cannot be kept") == 1
    before = log_entries()
    renew("pw")
    assert caplog.text.count("cannot be kept") == 1
    wait_until(lambda: log_entries() >= before + 2)  # The consumer has come and gone.


def test_a_retry_queue_that_vanishes_is_reported_and_declared_again(vhost4, start, caplog):
    listen(start(vhost4.url), "a", group="g", retry=Retry(2, delay=4))
    vhost4.delete_queue("g.retry.4000ms")
    wait_until(lambda: "g.retry.4000ms" in vhost4.queues())
    wait_until(lambda: "`expires` policy" in caplog.text)


@pytest.mark.parametrize("mode", ["declare", "verify", "assume"])
def test_a_long_retry_without_its_queue_waits_in_memory(vhost4, start, caplog, mode):
    def service(max_delay):
        bus = Bus(Broker(as_user(vhost4, "app", "pw"), topology=mode))
        bus.subscribe("a", fail, group="g", retry=Retry(2, delay=3600, max_delay=max_delay))
        return bus

    vhost4.broker.add_user("app", "pw")
    vhost4.broker.import_definitions(
        service(300).topology(delays=False) | {"topic_permissions": []}
    )
    if mode == "declare":
        names = r"^(event.*|amq\.default|g(\.dead|\.retry\.384000ms)?)$"
        vhost4.grant("app", names, names, names)
    bus = start(service(3600))
    for n in range(3):
        bus.publish("a", n)
    wait_until(lambda: bus.status().subscriptions["g"].counters.get("retried") == 3)
    bus.flush(10)
    assert vhost4.queues()["g"]["messages_unacknowledged"] == 3
    assert bus.status().ready
    bus.stop()
    (warning,) = [line for line in caplog.messages if ".retry." in line]
    assert "wait in memory" in warning


@pytest.mark.parametrize(("queue_type", "warnings"), [("classic", 1), ("quorum", 0)])
def test_failover_with_classic_queues_is_warned_of(vhost4, start, caplog, queue_type, warnings):
    bus = start(Broker(vhost4.url, failover=[vhost4.url], queue_type=queue_type))
    for group in (None, "g", "h"):
        listen(bus, "a", group=group)
    bus.stop()
    assert caplog.text.count('queue_type="quorum"') == warnings
