"""What the in-process transport promises the actors."""

import math
import sys
import time

import pytest

from actors.headers import DEAD_REASON
from actors.messages import Opened
from actors.model import TOPIC, Message, Outgoing, ToQueue, ToReply, ToRetry
from actors.ports import UNBOUNDED, Delete, ListDead, Outage, Refusal
from actors.promise import SAFE, Promise, outcome, when_resolved
from eventbus.transports.memory import MemoryTransport
from tests.memory.rig import STOPPED, Rig, spec


def test_a_burst_wakes_the_driver_once_and_a_full_window_not_at_all():
    group = spec("group", "g", "t")
    rig = Rig(group)
    tap = rig.tap(group, window=2)
    tap.take()
    rig.wakes = 0
    for body in b"abcde":
        rig.put(body)
    assert (rig.wakes, bytes(tap.bodies())) == (1, b"ab")
    rig.put(ord("f"))
    tap.settle(through=2)
    assert (rig.wakes, bytes(tap.bodies())) == (1, b"cd")


def test_unsettled_deliveries_return_to_the_front_in_their_first_order():
    group = spec("group", "g", "t")
    rig = Rig(group)
    tap = rig.tap(group, window=4)
    for body in b"abcdef":
        rig.put(body)
    tap.take()
    tap.settle(2, requeues=(3,))
    rig.reconnect()
    again = [(chr(d.message.body), d.redelivered) for d in rig.tap(group).take()]
    assert again == [("a", True), ("c", True), ("d", True), ("e", False), ("f", False)]


def test_members_of_a_group_take_turns():
    members = [spec("group", "g", "t", member=n) for n in range(3)]
    rig = Rig(*members)
    taps = [rig.tap(member) for member in members]
    for number in range(6):
        rig.put(number)
        rig.driver.turn()
    for number in range(30):
        rig.put(number)
    assert [len(tap.take()) for tap in taps] == [12, 12, 12]


def test_a_name_can_be_used_again_while_its_old_handle_is_closing():
    old, new = spec("transient", "s", "t"), spec("transient", "s", "t")
    rig = Rig()
    rig.producer.expect("key", old)
    rig.producer.forget("key")
    rig.producer.expect("key", new)
    rig.put(b"x")
    stale, fresh = rig.tap(old), rig.tap(new)
    assert stale.bodies() == []
    rig.driver.close(stale.handle)
    assert fresh.bodies() == [b"x"]


def test_a_full_queue_keeps_the_event_from_every_queue_until_a_reserve_is_used():
    small, large = spec("transient", "s", "t", limit=1), spec("transient", "l", "#")
    rig = Rig(small, large)
    assert rig.put(1)
    assert rig.put(2) is None
    assert rig.put(3, topic="other")
    assert rig.put(4, reserve=1)
    assert rig.put(5, reserve=1) is None
    assert rig.tap(large).bodies() == [1, 3, 4]


def test_only_a_declaration_lifts_a_limit():
    limited, plain = spec("queue", "q", limit=1), spec("queue", "q")
    rig = Rig(limited, plain._replace(dead=True))
    assert rig.put(target=ToQueue(plain))
    assert rig.put(target=ToQueue(plain)) is None
    rig.producer.expect("again", plain)
    assert rig.put(target=ToQueue(plain))


def test_unbounded_events_go_past_a_blocking_limit_and_none_after_the_stop():
    transport = MemoryTransport()
    transport.producer.expect("key", spec("group", "g", "t", limit=1))
    transport.producer.open(None)
    early = [Outgoing(TOPIC, Message("t", number), Promise()) for number in range(3)]
    assert all(transport.producer.put(outgoing, UNBOUNDED) for outgoing in early)
    assert (transport.producer.pending, outcome(early[2].promise)) == (0, SAFE)
    transport.producer.close(STOPPED)
    late = Outgoing(TOPIC, Message("t", 3), Promise())
    assert transport.producer.put(late)
    assert outcome(late.promise) == STOPPED


def test_a_promise_that_is_being_watched_calls_back():
    rig, calls = Rig(spec("transient", "s", "t")), []
    for _ in range(2):
        outgoing = Outgoing(TOPIC, Message("t", b""), Promise())
        when_resolved(outgoing.promise, lambda: calls.append(1))
        rig.producer.put(outgoing)
    assert len(calls) == 2


def test_somebody_elses_queue_is_never_made():
    theirs = spec("queue", "q", owned=False)
    rig = Rig(theirs)
    assert outcome(rig.put(target=ToQueue(theirs))).kind == "unroutable"
    assert isinstance(rig.tap(theirs).news[0].reason, Refusal)
    rig.put(b"x", target=ToQueue(spec("queue", "q")))
    tap = rig.tap(theirs)
    assert (tap.news, tap.bodies()) == ([Opened()], [b"x"])
    tap.settle(rejects=(1,))
    (letter,) = rig.transport.perform(ListDead(theirs, 10))
    assert letter.headers[DEAD_REASON] == "rejected"


def test_a_reply_reaches_its_address_and_needs_no_listener():
    replies = spec("replies", "here")
    rig = Rig(replies)
    assert outcome(rig.put(b"lost", target=ToReply("gone"), mandatory=True)) is SAFE
    rig.put(b"answer", target=ToReply("here"))
    assert rig.tap(replies).bodies() == [b"answer"]


def test_expired_events_are_counted_and_take_no_room():
    small = spec("transient", "s", "t", limit=2)
    rig, past = Rig(small), time.monotonic() - 1
    assert all([rig.put(1, expires=past), rig.put(2), rig.put(3, expires=past)])
    assert rig.tap(small).bodies() == [2]
    assert rig.drops == {"expired": 2}


def test_deleting_a_queue_ends_its_handles_and_empties_it():
    group = spec("group", "g", "t")
    rig = Rig(group)
    tap = rig.tap(group, window=1)
    rig.put(1), rig.put(2), tap.take()
    rig.transport.perform(Delete(group))
    tap.take()
    assert isinstance(tap.news[-1].reason, Outage)
    assert rig.tap(group).bodies() == []


def test_a_probe_says_when_more_is_due():
    group, unread = spec("group", "g", "t"), spec("group", "u", "t", consume=False)
    rig = Rig(group, unread)
    assert rig.probe() is None
    rig.put()
    assert rig.probe() == 0, "its flow is expected"
    tap = rig.tap(group, window=0)
    assert rig.probe() == math.inf
    rig.driver.resize(tap.handle, 1)
    assert rig.probe() is None
    rig.put()
    assert rig.probe() == 0
    tap.settle(through=1)
    rig.put(target=ToRetry(group, 100, 100))
    assert rig.probe() == pytest.approx(time.monotonic() + 100, abs=20)
    assert rig.driver.turn().timeout == pytest.approx(100, abs=20)
    rig.reconnect()
    assert rig.probe() == 0, "its flow is expected again"
    rig.driver.close(rig.tap(group).handle)
    assert rig.probe() is None


def instructions(work):
    count = 0

    def trace(frame, event, _):
        nonlocal count
        frame.f_trace_opcodes = True
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


def test_the_work_for_an_event_is_the_same_beside_10_or_10_000_other_subscriptions():
    def cost(others):
        shapes = ("other{}.#", "orders.other{}", "*.other{}.*", "#.other{}")
        specs = [spec("transient", f"s{n}", shapes[n % 4].format(n)) for n in range(others)]
        rig = Rig(*specs)
        for each in specs:
            rig.tap(each)
        rig.driver.turn()

        def life():
            mine = spec("transient", "mine", "orders.*")
            rig.producer.expect("mine", mine)
            tap = rig.tap(mine)
            for topic in ("orders.created", "orders.created", "orders.paid", "nobody.listens"):
                rig.put(topic=topic)
            assert len(tap.take()) == 3
            tap.settle(through=3)
            assert rig.probe() is None
            rig.producer.forget("mine")
            rig.driver.close(tap.handle)

        instructions(life)  # Some versions of Python trace instructions only from the second time.
        return instructions(life)

    assert cost(10_000) == cost(10) > 500


def test_ever_new_topics_do_not_grow_memory():
    rig = Rig(spec("transient", "s", "wanted"))
    before = sys.getallocatedblocks()
    for number in range(50_000):
        rig.put(topic=f"sensor.{number}")
    assert sys.getallocatedblocks() - before < 10_000
