"""Members with old and new patterns run side by side."""

import contextlib
import logging
import time

import pika
import pytest

from actors.subscription import unmatched
from eventbus import Address, Batch, Bus, Connector, Forwarder, Group, Queue, Retry, Router
from tests.changing.helpers import NEW, OLD, TIMEOUT, Member, ignore, letters, on, send
from tests.support import wait_until


def reach_the_new_member(old, new, count=20):
    send(old.bus, "refunds.made", range(count), headers={"shop": "north"})
    assert new.wait(count) == list(range(count))
    old.reach("requeued", 1)
    assert (old.count("dead"), old.count("failed"), old.count("retried")) == (0, 0, 0)
    for event in new:
        assert (event.topic, event.attempt) == ("refunds.made", 1)
        assert dict(event.headers) == {"shop": "north"}


@on("classic3", "quorum3", "classic", "quorum", "assume", "amqp1", "postgres", "sqlite")
def test_an_event_of_a_new_pattern_reaches_a_new_member_unchanged(start):
    old, new = Member(start(), OLD, prefetch=50), Member(start(), NEW, prefetch=1)
    reach_the_new_member(old, new, 10)


@on("postgres")
def test_in_a_database_the_old_member_does_not_win_its_own_copy_time_after_time(start):
    old, new = Member(start(), OLD), Member(start(), NEW)
    for number in range(6):
        send(old.bus, "refunds.made", [number])
        new.wait(number + 1)
    assert old.count("requeued") <= 12


@on("amqp1")
def test_it_is_not_parked_in_the_store_of_the_old_member(start, tmp_path):
    old = Member(start(store=tmp_path / "old.db"), OLD)
    reach_the_new_member(old, Member(start(), NEW))


@on("quorum")
@pytest.mark.parametrize(
    "options",
    [
        {"key": lambda event: event.topic},
        {"batch": Batch(size=5, wait=0.01)},
        {"processes": True},
        {"settle": "manual", "retry": Retry()},
    ],
    ids=lambda options: next(iter(options)),
)
def test_every_kind_of_subscription_hands_it_back(start, options):
    old = Member(start(), OLD, ignore, **options)
    reach_the_new_member(old, Member(start(), NEW))


@on("classic")
def test_a_router_and_a_forwarder_hand_it_back(start, url):
    router = Router(group="billing")
    router.subscribe("orders.made", ignore)
    router.subscribe("orders.paid", ignore)
    (routed := start()).include(router)
    bridge = start(connectors=[Connector("east", url, [Address("all", "#")])])
    bridge.configure(
        forwarders=[Forwarder("ship", Group("billing", OLD), Queue("east/jobs"), "out")]
    )
    for bus in (routed, bridge):
        bus.wait_ready(TIMEOUT)
    new = Member(start(), NEW)

    send(routed, "refunds.made", range(12))
    assert new.wait(12) == list(range(12))
    assert routed.status().subscriptions["billing"].counters["requeued"] > 0
    assert routed.dead_letters("billing") == []


@on("sqlite")
def test_a_partition_has_no_other_member_to_hand_it_to(start, monkeypatch):
    monkeypatch.setattr(unmatched, "GIVE_UP_AFTER", 1.0)
    (bus := start()).declare(Group("billing", NEW, partitions=2))
    members = [Member(start(), OLD, partitions=2) for _ in range(2)]
    send(bus, "refunds.made", [7], key="ada")
    assert [letter.reason for letter in letters(bus, 1)] == ["unmatched"]
    assert [one.count("requeued") for one in members] == [0, 0]


@on("mqtt")
def test_on_mqtt_only_the_new_members_get_a_new_pattern(start):
    old, new = Member(start("client_id=old"), OLD), Member(start("client_id=new"), NEW)
    send(old.bus, "refunds.made", range(20))
    assert new.wait(20) == list(range(20))
    assert old.count("received") == 0


@on("mqtt")
def test_on_mqtt_both_kinds_of_member_get_what_a_widened_pattern_matched_before(start):
    old, new = Member(start("client_id=old"), "orders.made"), Member(start("client_id=new"), OLD)
    send(old.bus, "orders.made", range(4))
    assert old.wait(4) == new.wait(4) == list(range(4))


@on("classic", "assume", "sqlite")
def test_an_event_that_no_member_takes_is_given_up_in_the_end(start, monkeypatch, caplog):
    monkeypatch.setattr(unmatched, "GIVE_UP_AFTER", 1.0)
    Member(start(), NEW).subscription.unsubscribe()
    # A window that changed would have a quorum queue take events back, and count that.
    members = [Member(start(), OLD, prefetch=50) for _ in range(2)]
    bus = members[0].bus

    send(bus, "refunds.made", range(30), headers={"shop": "north"})
    send(bus, "orders.made", ["matched"])
    wait_until(
        lambda: sum(one.count("dead") for one in members) == 30,
        TIMEOUT,
        lambda: [bus.inspect("billing"), *(str(one.bus.status()) for one in members)],
    )
    for letter in letters(bus, 30):
        assert (letter.reason, letter.attempts) == ("unmatched", 1)
        assert (letter.event.topic, letter.event.headers) == ("refunds.made", {"shop": "north"})
    assert [event.data for one in members for event in one] == ["matched"]
    # A wait is at least 0.2 s, and only the first hand-back can do without one.
    assert 30 <= sum(one.count("requeued") for one in members) <= 30 * 7
    advice = [one.getMessage() for one in caplog.records if "unbind" in one.getMessage()]
    assert 1 <= len(advice) <= len(members)
    assert "`eventbus unbind billing PATTERN` or bus.unbind('billing', PATTERN)" in advice[0]
    assert "'refunds.made'" in advice[0]


@on("classic")
def test_the_delay_grows_with_the_time_since_the_first_member_handed_it_back(start, vhost4, peer):
    start().declare(Group("billing", NEW))
    members = [Member(start(), OLD) for _ in range(2)]
    channel, now = peer(vhost4.url), time.time()
    for id, age in {"young": 20, "old": 540, "too old": 601, "from the future": -900}.items():
        headers = {"eventbus-attempt": 1, "eventbus-handed-back": f"{now - age} {now}"}
        properties = pika.BasicProperties(message_id=id, headers=headers)
        channel.basic_publish("events", "refunds.made", b"1", properties)

    def parked(delay):
        name = f"billing.retry.{delay}ms"
        wait_until(lambda: name in vhost4.queues(), TIMEOUT)
        return wait_until(lambda: channel.basic_get(name, auto_ack=True)[1], TIMEOUT).message_id

    assert (parked(4000), parked(16000), parked(250)) == ("young", "old", "from the future")
    assert [letter.event.id for letter in letters(members[0].bus, 1)] == ["too old"]


@on("quorum3", "quorum", "postgres")
def test_a_member_that_is_alone_makes_dead_letters_in_order_and_no_copies(start, caplog):
    Member(bus := start(), NEW).subscription.unsubscribe()
    send(bus, "refunds.made", range(50))
    member = Member(bus, OLD)
    bus.wait_idle(TIMEOUT)
    assert (member.count("dead"), member.count("requeued")) == (50, 0)
    assert [letter.event.data for letter in letters(bus, 50)] == list(range(50))
    warnings = [one for one in caplog.records if one.levelno == logging.WARNING]
    assert sum("unbind" in one.getMessage() for one in warnings) == 1


@on("classic", "postgres")
def test_a_member_that_consumes_just_after_it_has_bound_is_not_missed(start, monkeypatch):
    monkeypatch.setattr(unmatched, "_ALONE_AFTER", TIMEOUT)
    old, bus = Member(start(), OLD), start()
    Member(bus, "other", group="other")  # So its connection is not new when it joins.
    bus.declare(Group("billing", NEW))
    send(bus, "refunds.made", [7])
    old.reach("received", 1)
    assert Member(bus, NEW).wait(1) == [7]


@on("classic")
def test_what_waits_for_a_decision_goes_back_when_its_member_ends(start, monkeypatch):
    monkeypatch.setattr(unmatched, "_ALONE_AFTER", TIMEOUT)
    (bus := start()).declare(Group("billing", NEW))
    old = Member(start(), OLD)
    send(bus, "refunds.made", [7])
    old.reach("received", 1)
    old.bus.stop(TIMEOUT)
    assert Member(bus, NEW).wait(1) == [7]


@on("classic")
def test_a_retry_does_not_keep_the_time_for_which_its_event_was_handed_back(start, vhost4, peer):
    def fail(event):
        raise ValueError("no good")

    Member(start(), NEW, fail, retry=Retry(delay=60))
    channel = peer(vhost4.url)
    headers = {"eventbus-attempt": 1, "eventbus-handed-back": "not a time"}
    channel.basic_publish("events", "refunds.made", b"1", pika.BasicProperties(headers=headers))
    retry = wait_until(lambda: channel.basic_get("billing.retry.64000ms")[1], TIMEOUT)
    del retry.headers["eventbus-retry-due"]
    assert retry.headers == {"eventbus-attempt": 2, "eventbus-topic": "refunds.made"}


@on("postgres", "sqlite")
def test_a_busy_member_counts_and_one_that_has_unsubscribed_does_not(start, monkeypatch):
    monkeypatch.setattr(unmatched, "_ALONE_AFTER", 0.0)
    Member(bus := start("heartbeat=1"), "other", group="other")
    new = Member(bus, NEW, settle="manual", prefetch=1)
    send(bus, "refunds.made", ["fills the window"])
    new.wait(1)
    old = Member(start(), OLD)
    send(bus, "refunds.made", ["waits"])
    old.reach("requeued", 4)  # That takes longer than a heartbeat of the busy member.
    assert old.count("dead") == 0

    new.subscription.unsubscribe()
    assert {letter.reason for letter in letters(bus, 2)} == {"unmatched"}


@on("amqp1")
def test_an_event_whose_copy_is_refused_is_a_dead_letter(start, url, vhost4, rabbit4, tmp_path):
    rabbit4.add_user("reader", "secret")
    vhost4.grant("reader", write="^$")
    Member(publisher := start(), OLD).subscription.unsubscribe()
    with contextlib.ExitStack() as stack:
        reader = url.replace("guest:guest", "reader:secret")
        buses = [stack.enter_context(Bus(reader, store=tmp_path / f"{n}.db")) for n in range(2)]
        for bus in buses:
            Member(bus, OLD)
        send(publisher, "refunds.made", [7])
        first, second = buses
        (letter,) = wait_until(
            lambda: first.dead_letters("billing") + second.dead_letters("billing"), TIMEOUT
        )
    assert (letter.reason, letter.event.data) == ("unmatched", 7)
    assert "refused the copy" in letter.error
