"""Tests of where an event goes, and of what arrives there."""

import time
from dataclasses import dataclass
from threading import Event as Latch
from threading import Thread
from typing import Any

import pytest
from pyrsistent import pmap, pvector

from eventbus import Bus, ConfigError, EncodeError, Event, Exchange, Group, Queue, Retry, Unroutable
from eventbus.testing.conformance._fixtures import TIMEOUT, ConformanceBase, EventPipe, Rig, until

_TOPICS = ("a", "a.b", "a.z", "a.b.z", "a.b.c.z", "b.z", "A.b")
_MATCHES = {
    "a.b": ["a.b"],
    "*": ["a"],
    "a.*": ["a.b", "a.z"],
    "*.z": ["a.z", "b.z"],
    "a.#": ["a", "a.b", "a.z", "a.b.z", "a.b.c.z"],
    "a.#.z": ["a.z", "a.b.z", "a.b.c.z"],
    "#.z": ["a.z", "a.b.z", "a.b.c.z", "b.z"],
    "#.b.#": ["a.b", "a.b.z", "a.b.c.z", "b.z", "A.b"],
    "*.*.#": ["a.b", "a.z", "a.b.z", "a.b.c.z", "b.z", "A.b"],
    "#": list(_TOPICS),
}


@dataclass
class Order:
    """The data of a typed event."""

    id: int
    items: list[str]


class RoutingTests(ConformanceBase):
    """Addresses, topics and publishing."""

    def test_a_transient_subscription_leaves_nothing_behind(self, rig: Rig, bus: Bus) -> None:
        pipe = rig.pipe(bus, "transient")
        first = pipe.deliver(["heard"])
        pipe.subscription.unsubscribe()
        pipe.send(["missed"])
        assert (first.data, pipe.rest()) == (["heard"], [])

    def test_a_dedicated_queue_collects_after_unsubscribe(self, durable: EventPipe) -> None:
        first = durable.deliver(["before"])
        durable.subscription.unsubscribe()
        durable.send(range(3))
        assert (durable.rest(), first.data) == ([0, 1, 2], ["before"])

    def test_a_declared_address_collects_with_no_consumer(self, durable: EventPipe) -> None:
        durable.declare(holding=range(3))
        assert durable.listen().wait(3) == [0, 1, 2]

    def test_a_queue_keeps_what_is_sent_before_anybody_names_it(self, rig: Rig, bus: Bus) -> None:
        pipe = rig.pipe(bus, "queue")
        pipe.send(range(3))
        assert pipe.listen().wait(3) == [0, 1, 2]

    def test_delete_removes_an_address_with_its_events(self, rig: Rig, durable: EventPipe) -> None:
        rig.need("declares")
        assert not isinstance(durable.source, str)
        durable.declare(holding=["old"])
        durable.bus.delete(durable.source)
        assert durable.feed(["new"]).wait() == ["new"]

    def test_group_names_the_same_thing_as_a_group_address(self, rig: Rig, bus: Bus) -> None:
        pipe = rig.pipe(bus, "group")
        pipe.declare(holding=["kept"])
        assert rig.listen(pipe.target, group=pipe.name).wait() == ["kept"]

    def test_each_group_gets_every_event(self, rig: Rig, bus: Bus) -> None:
        inboxes = [rig.listen(rig.group(name, "orders")) for name in ("billing", "audit")]
        for n in range(5):
            bus.publish(rig.topic("orders"), n)
        assert [inbox.wait(5) for inbox in inboxes] == [[0, 1, 2, 3, 4]] * 2

    def test_members_share_the_events(self, durable: EventPipe, latch: Latch) -> None:
        durable.rig.need("sharing")
        inboxes = [durable.listen(lambda _: latch.wait(), prefetch=2) for _ in range(2)]
        durable.bus.wait_ready(TIMEOUT)
        durable.send(range(20))
        for inbox in inboxes:
            inbox.wait()
        latch.set()
        until(lambda: sum(len(inbox.events) for inbox in inboxes) >= 20)
        durable.bus.wait_idle(TIMEOUT)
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
            subscription.wait_ready(TIMEOUT)
            with pytest.raises(ConfigError, match="persist=True"):
                bus.subscribe(topic, print, persist=True)
        bus.publish(topic, "kept")
        bus.flush(TIMEOUT)
        assert rig.listen(topic, persist=True).wait() == ["kept"]

    def test_another_bus_finds_what_was_collected(self, rig: Rig, durable: EventPipe) -> None:
        rig.need("remote")
        durable.subscribe(print).wait_ready(TIMEOUT)
        durable.bus.stop(TIMEOUT)
        later = durable.on(rig.started_bus())
        later.send(range(3))
        assert later.listen().wait(3) == [0, 1, 2]

    def test_somebody_elses_queue_is_used_as_it_is_and_retried_in_memory(self, rig: Rig) -> None:
        rig.need("foreign_queues")
        owners = rig.pipe(rig.bus, "queue")
        owners.send([0])
        theirs = Queue(owners.name, declare=False)
        pipe = EventPipe(rig, rig.bus, theirs, theirs)
        inbox = pipe.feed([1], lambda event: 1 / (event.attempt - 1), retry=Retry(2, delay=0.01))
        assert sorted(inbox.wait(4)) == [0, 0, 1, 1]
        pipe.reach("acked", 2)

    # These use the exchanges that every AMQP broker has, as a bus cannot delete one of its own.

    def test_direct_and_topic_exchanges_route_by_key(self, rig: Rig, bus: Bus) -> None:
        rig.need("exchanges")
        start = rig.prefix + rig.word
        direct = rig.listen(Exchange("amq.direct", "direct", f"{start}.a"))
        topic = rig.listen(Exchange("amq.topic", "topic", f"{start}.*"))
        bus.publish(rig.topic("a"), "the bus's own")
        for key in ("b.c", "b", "a"):
            bus.publish(Exchange("amq.direct", "direct", f"{start}.{key}"), f"direct {key}")
            bus.publish(Exchange("amq.topic", "topic", f"{start}.{key}"), f"topic {key}")
        assert (direct.wait(), topic.wait(2)) == (["direct a"], ["topic b", "topic a"])
        assert direct.first().topic == f"{start}.a"

    def test_a_fanout_exchange_reaches_transient_queues_and_groups(self, rig: Rig) -> None:
        rig.need("exchanges")
        fanout = Exchange("amq.fanout", "fanout")
        inboxes = rig.listen(fanout), rig.listen(fanout, group=rig.queue().name)
        rig.bus.publish(Exchange("amq.fanout", "fanout", "any.key"), rig.word)
        until(lambda: all(rig.word in inbox.data for inbox in inboxes), rig.bus.status)

    def test_a_headers_exchange_matches_all_or_any(self, rig: Rig, bus: Bus) -> None:
        rig.need("exchanges")
        wanted = {"kind": rig.word, "place": rig.word}
        every = rig.listen(Exchange("amq.match", "headers", match=wanted))
        some = rig.listen(Exchange("amq.match", "headers", match={**wanted, "x-match": "any"}))
        for headers in ({}, {"kind": rig.word}, wanted):
            bus.publish(Exchange("amq.match", "headers"), len(headers), headers=headers)
        assert (every.wait(), some.wait(2)) == ([2], [1, 2])

    # Topics and patterns.

    def test_a_star_is_one_word_and_a_hash_is_any_number_anywhere(self, rig: Rig, bus: Bus) -> None:
        inboxes = {pattern: rig.listen(rig.topic(pattern)) for pattern in _MATCHES}
        for topic in _TOPICS:
            bus.publish(rig.topic(topic), topic)
        for pattern, inbox in inboxes.items():
            inbox.wait(len(_MATCHES[pattern]))
        bus.wait_idle(TIMEOUT)
        assert {pattern: inbox.data for pattern, inbox in inboxes.items()} == _MATCHES

    def test_every_transient_subscription_gets_its_own_copy(self, rig: Rig, bus: Bus) -> None:
        topic = rig.topic("orders")
        first, second = rig.listen(topic), rig.listen(topic)
        bus.publish(topic, {"items": []})
        first.first().data["items"].append("mine")
        assert second.wait() == [{"items": []}]

    def test_both_spellings_name_one_topic_shown_as_the_pattern_is(self, rig: Rig) -> None:
        dots, slashes = rig.listen(rig.topic("*.temp")), rig.listen(rig.topic("+/temp"))
        rig.bus.publish(rig.topic("hall.temp"), 1)
        rig.bus.publish(rig.topic("roof/temp"), 2)
        assert dots.wait(2) == slashes.wait(2) == [1, 2]
        assert [e.topic for e in dots.events] == [rig.topic("hall.temp"), rig.topic("roof.temp")]
        assert [e.topic for e in slashes.events] == [rig.topic("hall/temp"), rig.topic("roof/temp")]

    def test_odd_words_survive_both_spellings_and_the_way_back(self, rig: Rig, bus: Bus) -> None:
        words = ["", "küche 1", "50%2E", *["10.0.0.1"] * rig.features.dots_in_words]
        topics = [rig.topic(f"{word}/up") for word in words]
        slashes, dots = rig.listen(rig.topic("+/up")), rig.listen(rig.topic("*.up"))
        for topic in topics:
            bus.publish(topic)
        dots.wait(len(topics))
        for event in dots.events[:]:
            bus.publish(event.topic)
        slashes.wait(2 * len(topics))
        assert [event.topic for event in slashes.events] == topics * 2

    def test_the_first_word_may_be_empty(self, rig: Rig, bus: Bus) -> None:
        if rig.prefix:
            pytest.skip("Such a topic is outside the topic_prefix.")
        inbox = rig.listen("/" + rig.topic("home/+"))
        bus.publish(rig.topic("home/door"), "without")
        bus.publish("/" + rig.topic("home/door"), "with")
        assert (inbox.first().topic, inbox.data) == ("/" + rig.topic("home/door"), ["with"])

    def test_a_list_of_patterns_that_overlap_gives_each_event_once(self, rig: Rig) -> None:
        inbox = rig.listen([rig.topic("a.*"), rig.topic("*.b"), rig.topic("c")])
        for topic in ("a.b", "x.y", "a.x", "x.b", "c"):
            rig.bus.publish(rig.topic(topic), topic)
        assert inbox.wait(4) == ["a.b", "a.x", "x.b", "c"]

    def test_changes_of_state_are_events_that_a_hash_does_not_match(self, rig: Rig) -> None:
        rig.need("topics", "wildcards")
        bus = rig.bus = rig.new_bus()
        changes, everything = rig.listen("$bus.#"), rig.listen(f"{rig.prefix}#")
        bus.start()
        bus.wait_ready(TIMEOUT)
        later = bus.subscribe(rig.topic("orders"), print)
        wanted = ("$bus.subscription.up", later.name)
        until(lambda: wanted in [(e.topic, e.data["name"]) for e in changes.events[:]])
        bus.publish(rig.topic("end"), rig.word)
        until(lambda: rig.word in everything.data)
        assert not [event for event in everything.events if event.topic.startswith("$")]

    # Publishing.

    def test_json_values_and_bytes_arrive_as_they_were(self, pipe: EventPipe) -> None:
        values = [None, True, 2**53, -1.5, "", "grüße ✓", [1, [2]], {"a": {"b": None}}, b"\xff\x00"]
        assert pipe.feed(values).wait(len(values)) == values

    def test_objects_arrive_as_plain_data_encoded_at_the_call(self, pipe: EventPipe) -> None:
        inbox, order = pipe.listen(), Order(7, ["tea"])
        pipe.publish(order)
        order.items.append("too late")
        pipe.publish(pmap({"items": pvector([1])}))
        assert inbox.wait(2) == [{"id": 7, "items": ["tea"]}, {"items": [1]}]

    def test_an_annotation_gives_the_handler_its_type(self, pipe: EventPipe) -> None:
        orders: list[Order] = []

        def handle(event: Event[Order]) -> None:
            orders.append(event.data)

        pipe.subscribe(handle)
        pipe.send([{"id": "seven"}, {"id": 7, "items": []}])
        assert until(lambda: orders) == [Order(7, [])]
        assert [letter.reason for letter in pipe.letters()] == ["undecodable"]

    def test_what_cannot_be_encoded_fails_at_the_call(self, pipe: EventPipe) -> None:
        with pytest.raises(EncodeError):
            pipe.publish(object())

    def test_a_large_body_arrives_whole(self, pipe: EventPipe) -> None:
        body = bytes(range(256)) * 4096
        assert pipe.feed([body]).first().body == body

    @pytest.mark.parametrize(
        ("codec", "data"),
        [("msgpack", {"raw": b"\xff"}), ("text", "17"), ("bytes", b"17"), ("cloudevents", [17])],
    )
    def test_a_codec_of_the_bus_serves_both_ends(self, rig: Rig, codec: str, data: object) -> None:
        pipe = rig.pipe(rig.started_bus(codec=codec))
        assert pipe.feed([data]).wait() == [data]

    def test_the_content_type_picks_the_decoder(self, rig: Rig, pipe: EventPipe) -> None:
        rig.need("properties")
        inbox = pipe.listen()
        pipe.publish({"a": 1}, codec="msgpack")
        pipe.publish("17", codec="text")
        pipe.publish(b"17")
        pipe.publish(b"17", content_type="application/json")
        pipe.publish(b"17", content_type="image/png")
        assert inbox.wait(5) == [{"a": 1}, "17", b"17", 17, b"17"]
        assert inbox.events[4].content_type == "image/png"

    def test_a_subscriptions_codec_decodes_whatever_the_event_claims(self, pipe: EventPipe) -> None:
        assert pipe.feed([{"a": 1}], codec="bytes").wait() == [b'{"a":1}']

    def test_cloudevents_carry_ids_and_headers_on_any_transport(self, rig: Rig) -> None:
        pipe = rig.pipe(rig.started_bus(codec="cloudevents"))
        inbox = pipe.listen()
        pipe.publish(1, id="order-1", headers={"tenant": "acme"}, correlation_id="cart-2")
        event = inbox.first()
        assert (event.data, event.id, event.correlation_id) == (1, "order-1", "cart-2")
        assert event.headers["tenant"] == "acme"

    def test_a_plain_event_has_plain_fields_and_is_immutable(
        self, rig: Rig, pipe: EventPipe
    ) -> None:
        inbox = pipe.listen()
        receipt = pipe.publish({"id": 7})
        receipt.wait(TIMEOUT)
        event: Any = inbox.first()
        assert receipt.done
        assert (event.body, event.attempt, dict(event.headers)) == (b'{"id":7}', 1, {})
        assert (event.correlation_id, event.reply_to) == (None, None)
        assert (event.redelivered, event.retained) == (False, False)
        if rig.features.properties:
            assert (event.id, event.content_type) == (receipt.id, "application/json")
            assert event.time == pytest.approx(time.time(), abs=TIMEOUT + 1)
        else:
            assert (event.id, event.content_type, event.time) == (None, None, None)
        with pytest.raises(AttributeError):
            event.data = None

    def test_ids_and_headers_keep_their_values_and_types(self, rig: Rig, either: EventPipe) -> None:
        rig.need("properties")
        flat = {"text": "é", "digits": "7", "int": -7, "float": 0.5, "yes": True, "none": None}
        inbox = either.listen()
        headers = {**flat, "raw": b"\xff", "list": [1, "a"], "map": {"a": 1}}
        receipt = either.publish(id="order-1", correlation_id="cart-2", headers=headers)
        event = inbox.first()
        assert (receipt.id, event.id, event.correlation_id) == ("order-1", "order-1", "cart-2")
        assert dict(event.headers) == {**headers, "list": (1, "a")}
        assert [type(event.headers[name]) for name in flat] == [type(v) for v in flat.values()]

    def test_two_events_with_one_id_both_arrive(self, rig: Rig, pipe: EventPipe) -> None:
        rig.need("properties")
        inbox = pipe.listen()
        for n in range(2):
            pipe.publish(n, id="same")
        assert inbox.wait(2) == [0, 1]

    def test_events_keep_their_order(self, either: EventPipe) -> None:
        assert either.feed(range(500)).wait(500) == list(range(500))

    def test_each_of_several_threads_keeps_its_order(self, pipe: EventPipe) -> None:
        inbox = pipe.listen()
        batches = [[[thread, n] for n in range(100)] for thread in range(4)]
        threads = [Thread(target=pipe.send, args=(batch,)) for batch in batches]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert sorted(inbox.wait(400), key=lambda data: data[0]) == [d for b in batches for d in b]

    def test_fire_and_forget_reaches_a_live_subscription(self, pipe: EventPipe) -> None:
        inbox = pipe.listen()
        for n in range(10):
            pipe.publish(n, persist=False)
        assert inbox.wait(10) == list(range(10))

    def test_publish_and_subscribe_work_before_start(self, rig: Rig) -> None:
        pipe = rig.pipe(rig.new_bus())
        inbox = pipe.listen()
        receipt = pipe.publish("early")
        assert not receipt.done
        pipe.bus.start()
        receipt.wait(TIMEOUT)
        assert inbox.wait() == ["early"]

    def test_an_event_that_nobody_hears_is_no_failure(self, rig: Rig, bus: Bus) -> None:
        bus.publish(rig.topic("void")).wait(TIMEOUT)
        bus.flush(TIMEOUT)
        assert bus.status().pending == 0

    def test_mandatory_fails_only_the_event_that_nobody_hears(
        self, rig: Rig, pipe: EventPipe
    ) -> None:
        rig.need("mandatory")
        inbox = pipe.listen()
        lost = pipe.bus.publish(rig.topic("void"), mandatory=True)
        heard = pipe.publish("heard", mandatory=True)
        heard.wait(TIMEOUT)
        assert inbox.wait() == ["heard"]
        with pytest.raises(Unroutable):
            lost.wait(TIMEOUT)

    def test_a_ttl_counts_from_the_call(self, rig: Rig) -> None:
        rig.need("ttl")
        pipe = rig.pipe(rig.new_bus())
        inbox = pipe.listen()
        pipe.publish("stale", ttl=0.02)
        pipe.publish("fresh", ttl=600)
        time.sleep(0.03)
        pipe.bus.start()
        assert inbox.wait() == ["fresh"]

    def test_an_event_expires_while_it_waits_in_a_queue(
        self, rig: Rig, dedicated: EventPipe
    ) -> None:
        rig.need("ttl")
        dedicated.declare(holding=["first"])
        dedicated.publish("stale", ttl=0.1)
        dedicated.publish("fresh", ttl=600)
        dedicated.bus.flush(TIMEOUT)
        time.sleep(0.15 + 2 * rig.features.ttl_step)
        assert dedicated.listen().wait(2) == ["first", "fresh"]

    def test_a_retained_event_greets_the_subscriptions_that_want_it(self, rig: Rig) -> None:
        rig.need("retain")
        topic = rig.topic("state")
        try:
            rig.bus.publish(topic, "open", retain=True)
            rig.bus.flush(TIMEOUT)
            wanted, unwanted = rig.listen(topic), rig.listen(topic, retained=False)
            rig.bus.publish(topic, "shut")
            assert (wanted.wait(2), unwanted.wait()) == (["open", "shut"], ["shut"])
            assert [event.retained for event in wanted.events] == [True, False]
        finally:
            rig.bus.publish(topic, b"", retain=True)
