"""Transient subscriptions, groups, queues and exchanges."""

from __future__ import annotations

import pytest

from eventbus import Bus, ConfigError, Exchange, Group, Queue, Retry
from eventbus.testing.conformance._base import ConformanceBase
from eventbus.testing.conformance._rig import PATIENCE, Inbox, Lane, Rig, until


class AddressTests(ConformanceBase):
    def test_a_transient_subscription_leaves_nothing_behind(self, rig: Rig, bus: Bus) -> None:
        lane = rig.lane(bus, "transient")
        first = lane.listen()
        lane.send(["heard"])
        first.wait()
        lane.subscription.unsubscribe()
        lane.send(["missed"])
        assert (first.data, lane.rest()) == (["heard"], [])

    def test_a_dedicated_queue_collects_after_unsubscribe(self, durable: Lane) -> None:
        first = durable.listen()
        durable.send(["before"])
        first.wait()
        durable.subscription.unsubscribe()
        durable.send(range(3))
        assert (durable.rest(), first.data) == ([0, 1, 2], ["before"])

    def test_a_declared_address_collects_with_no_consumer(self, durable: Lane) -> None:
        durable.declare()
        durable.send(range(3))
        assert durable.listen().wait(3) == [0, 1, 2]

    def test_a_queue_keeps_what_is_sent_before_anybody_names_it(self, rig: Rig, bus: Bus) -> None:
        lane = rig.lane(bus, "queue")
        lane.send(range(3))
        assert lane.listen().wait(3) == [0, 1, 2]

    def test_delete_removes_an_address_with_its_events(self, rig: Rig, durable: Lane) -> None:
        rig.need("declares")
        assert not isinstance(durable.source, str)
        durable.declare()
        durable.send(["old"])
        durable.bus.delete(durable.source)
        inbox = durable.listen()
        durable.send(["new"])
        assert inbox.wait() == ["new"]

    def test_group_names_the_same_thing_as_a_group_address(self, rig: Rig, bus: Bus) -> None:
        lane = rig.lane(bus, "group")
        lane.declare()
        lane.send(["kept"])
        bus.subscribe(lane.target, inbox := Inbox(), group=lane.name)
        assert inbox.wait() == ["kept"]

    def test_each_group_gets_every_event(self, rig: Rig, bus: Bus) -> None:
        inboxes = [Inbox(), Inbox()]
        for name, inbox in zip(("billing", "audit"), inboxes, strict=True):
            bus.subscribe(rig.group(name, "orders"), inbox)
        for n in range(5):
            bus.publish(rig.topic("orders"), n)
        assert [inbox.wait(5) for inbox in inboxes] == [[0, 1, 2, 3, 4]] * 2

    def test_members_share_the_events(self, rig: Rig, durable: Lane) -> None:
        rig.need("sharing")
        gate = rig.gate()
        inboxes = [durable.listen(lambda _: gate.wait(), prefetch=2) for _ in range(2)]
        durable.bus.wait_ready(PATIENCE)
        durable.send(range(20))
        for inbox in inboxes:
            inbox.wait()
        gate.set()
        until(lambda: sum(len(inbox.events) for inbox in inboxes) >= 20)
        durable.bus.wait_idle(PATIENCE)
        assert sorted(inboxes[0].data + inboxes[1].data) == list(range(20))

    def test_members_must_agree_on_their_patterns(self, rig: Rig, bus: Bus) -> None:
        group = rig.group()
        bus.subscribe(group, print)
        with pytest.raises(ConfigError, match="must agree"):
            bus.subscribe(rig.topic("refunds"), print, group=group.name)

    def test_persist_alone_makes_a_group_and_only_one(self, rig: Rig, bus: Bus) -> None:
        rig.need("groups")
        topic = rig.topic("orders")
        rig.own(Group(f"{rig.word}.{topic}", topic))
        with bus.subscribe(topic, print, persist=True) as subscription:
            subscription.wait_ready(PATIENCE)
            with pytest.raises(ConfigError, match="persist=True"):
                bus.subscribe(topic, print, persist=True)
        bus.publish(topic, "kept")
        bus.flush(PATIENCE)
        bus.subscribe(topic, inbox := Inbox(), persist=True)
        assert inbox.wait() == ["kept"]

    def test_another_bus_finds_what_was_collected(self, rig: Rig, durable: Lane) -> None:
        rig.need("remote")
        durable.subscribe(print).wait_ready(PATIENCE)
        durable.bus.stop(PATIENCE)
        later = durable.on(rig.bus())
        later.send(range(3))
        assert later.listen().wait(3) == [0, 1, 2]

    def test_somebody_elses_queue_is_used_as_it_is_and_retried_in_memory(
        self, rig: Rig, bus: Bus
    ) -> None:
        rig.need("foreign_queues")
        owners = rig.lane(bus, "queue")
        owners.send([0])
        theirs = Queue(owners.name, declare=False)
        lane = Lane(rig, bus, theirs, theirs)
        inbox = lane.listen(lambda event: 1 / (event.attempt - 1), retry=Retry(2, delay=0.01))
        lane.send([1])
        assert sorted(inbox.wait(4)) == [0, 0, 1, 1]
        lane.reach("acked", 2)

    # These use the exchanges that every AMQP broker has, as a bus cannot delete one of its own.

    def test_direct_and_topic_exchanges_route_by_key(self, rig: Rig, bus: Bus) -> None:
        rig.need("exchanges")
        bus.subscribe(Exchange("amq.direct", "direct", f"{rig.word}.a"), direct := Inbox())
        bus.subscribe(Exchange("amq.topic", "topic", f"{rig.word}.*"), topic := Inbox())
        bus.publish(rig.topic("a"), "the bus's own")
        for key in ("b.c", "b", "a"):
            bus.publish(Exchange("amq.direct", "direct", f"{rig.word}.{key}"), f"direct {key}")
            bus.publish(Exchange("amq.topic", "topic", f"{rig.word}.{key}"), f"topic {key}")
        assert (direct.wait(), topic.wait(2)) == (["direct a"], ["topic b", "topic a"])
        assert direct.first().topic == f"{rig.word}.a"

    def test_a_fanout_exchange_reaches_transient_queues_and_groups(
        self, rig: Rig, bus: Bus
    ) -> None:
        rig.need("exchanges")
        inboxes = Inbox(), Inbox()
        bus.subscribe(Exchange("amq.fanout", "fanout"), inboxes[0])
        bus.subscribe(Exchange("amq.fanout", "fanout"), inboxes[1], group=rig.queue().name)
        bus.publish(Exchange("amq.fanout", "fanout", "any.key"), rig.word)
        until(lambda: all(rig.word in inbox.data for inbox in inboxes), bus.status)

    def test_a_headers_exchange_matches_all_or_any(self, rig: Rig, bus: Bus) -> None:
        rig.need("exchanges")
        wanted = {"kind": rig.word, "place": rig.word}
        bus.subscribe(Exchange("amq.match", "headers", match=wanted), every := Inbox())
        loose = {**wanted, "x-match": "any"}
        bus.subscribe(Exchange("amq.match", "headers", match=loose), some := Inbox())
        for headers in ({}, {"kind": rig.word}, wanted):
            bus.publish(Exchange("amq.match", "headers"), len(headers), headers=headers)
        assert (every.wait(), some.wait(2)) == ([2], [1, 2])
