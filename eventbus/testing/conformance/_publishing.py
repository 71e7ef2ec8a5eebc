"""What a publisher gives, and what the handler gets."""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass
from typing import Any

import pytest
from pyrsistent import pmap, pvector

from eventbus import Bus, EncodeError, Event, Unroutable
from eventbus.testing.conformance._base import ConformanceBase
from eventbus.testing.conformance._rig import PATIENCE, Inbox, Lane, Rig, outlast, until


@dataclass
class Order:
    id: int
    items: list[str]


class PublishTests(ConformanceBase):
    def test_json_values_and_bytes_arrive_as_they_were(self, lane: Lane) -> None:
        values = [None, True, 2**53, -1.5, "", "grüße ✓", [1, [2]], {"a": {"b": None}}, b"\xff\x00"]
        inbox = lane.listen()
        lane.send(values)
        assert inbox.wait(len(values)) == values

    def test_objects_arrive_as_plain_data_encoded_at_the_call(self, lane: Lane) -> None:
        inbox, order = lane.listen(), Order(7, ["tea"])
        lane.publish(order)
        order.items.append("too late")
        lane.publish(pmap({"items": pvector([1])}))
        assert inbox.wait(2) == [{"id": 7, "items": ["tea"]}, {"items": [1]}]

    def test_an_annotation_gives_the_handler_its_type(self, lane: Lane) -> None:
        orders: list[Order] = []

        def handle(event: Event[Order]) -> None:
            orders.append(event.data)

        lane.subscribe(handle)
        lane.send([{"id": "seven"}, {"id": 7, "items": []}])
        assert until(lambda: orders) == [Order(7, [])]
        assert [letter.reason for letter in lane.letters()] == ["undecodable"]

    def test_what_cannot_be_encoded_fails_at_the_call(self, lane: Lane) -> None:
        with pytest.raises(EncodeError):
            lane.publish(object())

    def test_a_large_body_arrives_whole(self, lane: Lane) -> None:
        inbox, body = lane.listen(), bytes(range(256)) * 4096
        lane.publish(body)
        assert inbox.first().body == body

    @pytest.mark.parametrize(
        ("codec", "data"),
        [("msgpack", {"raw": b"\xff"}), ("text", "17"), ("bytes", b"17"), ("cloudevents", [17])],
    )
    def test_a_codec_of_the_bus_serves_both_ends(self, rig: Rig, codec: str, data: object) -> None:
        lane = rig.lane(rig.bus(codec=codec))
        inbox = lane.listen()
        lane.publish(data)
        assert inbox.wait() == [data]

    def test_the_content_type_picks_the_decoder(self, rig: Rig, lane: Lane) -> None:
        rig.need("properties")
        inbox = lane.listen()
        lane.publish({"a": 1}, codec="msgpack")
        lane.publish("17", codec="text")
        lane.publish(b"17")
        lane.publish(b"17", content_type="application/json")
        lane.publish(b"17", content_type="image/png")
        assert inbox.wait(5) == [{"a": 1}, "17", b"17", 17, b"17"]
        assert inbox.events[4].content_type == "image/png"

    def test_a_subscriptions_codec_decodes_whatever_the_event_claims(self, lane: Lane) -> None:
        inbox = lane.listen(codec="bytes")
        lane.publish({"a": 1})
        assert inbox.wait() == [b'{"a":1}']

    def test_cloudevents_carry_ids_and_headers_on_any_transport(self, rig: Rig) -> None:
        lane = rig.lane(rig.bus(codec="cloudevents"))
        inbox = lane.listen()
        lane.publish(1, id="order-1", headers={"tenant": "acme"}, correlation_id="cart-2")
        event = inbox.first()
        assert (event.data, event.id, event.correlation_id) == (1, "order-1", "cart-2")
        assert event.headers["tenant"] == "acme"

    def test_a_plain_event_has_plain_fields_and_is_immutable(self, rig: Rig, lane: Lane) -> None:
        inbox = lane.listen()
        receipt = lane.publish({"id": 7})
        receipt.wait(PATIENCE)
        event: Any = inbox.first()
        assert receipt.done
        assert (event.body, event.attempt, dict(event.headers)) == (b'{"id":7}', 1, {})
        assert (event.correlation_id, event.reply_to) == (None, None)
        assert (event.redelivered, event.retained) == (False, False)
        if rig.features.properties:
            assert (event.id, event.content_type) == (receipt.id, "application/json")
            assert event.time == pytest.approx(time.time(), abs=PATIENCE + 1)
        else:
            assert (event.id, event.content_type, event.time) == (None, None, None)
        with pytest.raises(AttributeError):
            event.data = None

    def test_ids_and_headers_keep_their_values_and_types(self, rig: Rig, either: Lane) -> None:
        rig.need("properties")
        flat = {"text": "é", "digits": "7", "int": -7, "float": 0.5, "yes": True, "none": None}
        inbox = either.listen()
        headers = {**flat, "raw": b"\xff", "list": [1, "a"], "map": {"a": 1}}
        receipt = either.publish(id="order-1", correlation_id="cart-2", headers=headers)
        event = inbox.first()
        assert (receipt.id, event.id, event.correlation_id) == ("order-1", "order-1", "cart-2")
        assert dict(event.headers) == {**headers, "list": (1, "a")}
        assert [type(event.headers[name]) for name in flat] == [type(v) for v in flat.values()]

    def test_two_events_with_one_id_both_arrive(self, rig: Rig, lane: Lane) -> None:
        rig.need("properties")
        inbox = lane.listen()
        for n in range(2):
            lane.publish(n, id="same")
        assert inbox.wait(2) == [0, 1]

    def test_events_keep_their_order(self, either: Lane) -> None:
        inbox = either.listen()
        either.send(range(500))
        assert inbox.wait(500) == list(range(500))

    def test_each_of_several_threads_keeps_its_order(self, lane: Lane) -> None:
        inbox = lane.listen()
        batches = [[[thread, n] for n in range(100)] for thread in range(4)]
        threads = [threading.Thread(target=lane.send, args=(batch,)) for batch in batches]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert sorted(inbox.wait(400), key=lambda data: data[0]) == [d for b in batches for d in b]

    def test_fire_and_forget_reaches_a_live_subscription(self, lane: Lane) -> None:
        inbox = lane.listen()
        for n in range(10):
            lane.publish(n, persist=False)
        assert inbox.wait(10) == list(range(10))

    def test_publish_and_subscribe_work_before_start(self, rig: Rig) -> None:
        lane = rig.lane(rig.new_bus())
        inbox = lane.listen()
        receipt = lane.publish("early")
        assert not receipt.done
        lane.bus.start()
        receipt.wait(PATIENCE)
        assert inbox.wait() == ["early"]

    def test_an_event_that_nobody_hears_is_no_failure(self, rig: Rig, bus: Bus) -> None:
        bus.publish(rig.topic("void")).wait(PATIENCE)
        bus.flush(PATIENCE)
        assert bus.status().pending == 0

    def test_mandatory_fails_only_the_event_that_nobody_hears(self, rig: Rig, lane: Lane) -> None:
        rig.need("mandatory")
        inbox = lane.listen()
        lost = lane.bus.publish(rig.topic("void"), mandatory=True)
        heard = lane.publish("heard", mandatory=True)
        heard.wait(PATIENCE)
        assert inbox.wait() == ["heard"]
        with pytest.raises(Unroutable):
            lost.wait(PATIENCE)

    def test_a_ttl_counts_from_the_call(self, rig: Rig) -> None:
        rig.need("ttl")
        lane = rig.lane(rig.new_bus())
        inbox = lane.listen()
        lane.publish("stale", ttl=0.02)
        lane.publish("fresh", ttl=600)
        outlast(0.03)
        lane.bus.start()
        assert inbox.wait() == ["fresh"]

    def test_an_event_expires_while_it_waits_in_a_queue(self, rig: Rig, dedicated: Lane) -> None:
        rig.need("ttl")
        dedicated.declare()
        dedicated.send(["first"])
        dedicated.publish("stale", ttl=0.1)
        dedicated.publish("fresh", ttl=600)
        dedicated.bus.flush(PATIENCE)
        outlast(0.15 + 2 * rig.features.ttl_step)
        assert dedicated.listen().wait(2) == ["first", "fresh"]

    def test_a_retained_event_greets_the_subscriptions_that_want_it(
        self, rig: Rig, bus: Bus
    ) -> None:
        rig.need("retain")
        topic = rig.topic("state")
        try:
            bus.publish(topic, "open", retain=True)
            bus.flush(PATIENCE)
            bus.subscribe(topic, wanted := Inbox())
            bus.subscribe(topic, unwanted := Inbox(), retained=False)
            bus.publish(topic, "shut")
            assert (wanted.wait(2), unwanted.wait()) == (["open", "shut"], ["shut"])
            assert [event.retained for event in wanted.events] == [True, False]
        finally:
            bus.publish(topic, b"", retain=True)
