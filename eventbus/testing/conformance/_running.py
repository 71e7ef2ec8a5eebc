"""Tests of a running bus: its life cycle, pools, limits, and what it refuses."""

import json
from collections.abc import Callable
from threading import Barrier
from threading import Event as Gate
from time import sleep
from typing import Any

import pytest

from actors.supervision._clock import monotonic
from eventbus import Batch, Bus, Closed, ConfigError, Event, Exchange, Full, NotReady, Queue, Retry
from eventbus.testing.conformance._fixtures import TIMEOUT, ConformanceBase, Inbox, Lane, Rig, fail

_PUBLISHES: list[tuple[str, dict[str, Any]]] = [
    ("properties", {"headers": {"a": 1}}),
    ("properties", {"id": "order-1"}),
    ("properties", {"correlation_id": "cart"}),
    ("properties", {"content_type": "image/png"}),
    ("ttl", {"ttl": 5}),
    ("mandatory", {"mandatory": True}),
    ("retain", {"retain": True}),
    ("in_process", {"codec": "reference"}),
]
_OVERFLOWED = [(n, "overflow") for n in range(7)]
"""The dead letters that ten events leave in a queue of three."""


def _flood(lane: Lane, gate: Gate, overflow: str) -> Inbox:
    """Send ten events to a queue of three, while its handler is busy with an earlier one."""
    lane.rig.need("limits")
    inbox = lane.deliver(["busy"], lambda _: gate.wait(), limit=3, overflow=overflow, prefetch=1)
    lane.send(range(10))
    gate.set()
    lane.until(lambda: 9 in inbox.data)
    return inbox


class RunningTests(ConformanceBase):
    """The life cycle, pools, limits and refusals."""

    def test_on_subscribes_and_returns_the_function(self, lane: Lane) -> None:
        inbox = Inbox()
        assert lane.bus.on(lane.source)(inbox) is inbox
        lane.publish(1)
        assert inbox.wait() == [1]

    def test_status_tells_readiness_and_counts(self, rig: Rig) -> None:
        lane = rig.lane(rig.new_bus())
        lane.listen()
        assert not lane.bus.status().ready
        lane.bus.start()
        lane.bus.wait_ready(TIMEOUT)
        lane.send(range(3))
        lane.reach("acked", 3)
        status = lane.bus.status()
        assert (status.ready, status.live, status.pending) == (True, True, 0)
        assert status.connections and all(part.ready for part in status.connections.values())
        shown = json.loads(json.dumps(status.as_dict()))["subscriptions"][lane.subscription.name]
        assert (shown["ready"], shown["counters"]["received"]) == (True, 3)
        assert lane.subscription.name in str(status)
        lane.bus.stop(TIMEOUT)
        assert not lane.bus.status().ready

    def test_wait_idle_waits_for_what_handlers_publish(self, lane: Lane) -> None:
        inbox = lane.listen(lambda event: event.data and lane.publish(event.data - 1))
        lane.publish(5)
        lane.bus.wait_idle(TIMEOUT)
        assert inbox.data == [5, 4, 3, 2, 1, 0]

    def test_wait_idle_times_out_on_a_running_handler(self, lane: Lane, gate: Gate) -> None:
        lane.deliver([None], lambda _: gate.wait())
        with pytest.raises(TimeoutError):
            lane.bus.wait_idle(0.05)

    def test_no_call_starts_after_unsubscribe_and_the_rest_stays(self, dedicated: Lane) -> None:
        inbox = dedicated.listen()
        for n in range(300):
            dedicated.publish(n)
        inbox.wait()
        dedicated.subscription.unsubscribe()
        handled = inbox.data
        assert dedicated.subscription.name not in dedicated.bus.status().subscriptions
        assert sorted(handled + dedicated.rest()) == list(range(300))
        assert inbox.data == handled

    def test_a_handler_can_unsubscribe_itself(self, dedicated: Lane, gate: Gate) -> None:
        def once(event: Event[Any]) -> None:
            dedicated.subscription.unsubscribe()
            gate.set()

        inbox = dedicated.feed(range(5), once)
        assert gate.wait(TIMEOUT)
        dedicated.bus.wait_idle(TIMEOUT)
        assert (sorted(dedicated.rest()), inbox.data) == ([1, 2, 3, 4], [0])

    def test_a_stopped_bus_is_closed_until_it_starts_with_its_subscriptions(
        self, lane: Lane
    ) -> None:
        inbox = lane.listen()
        lane.bus.stop(TIMEOUT)
        with pytest.raises(Closed):
            lane.publish("refused")
        lane.bus.start()
        lane.publish("again")
        assert inbox.wait() == ["again"]

    def test_stop_lets_a_handler_finish_and_publish_and_gives_back_the_rest(self, rig: Rig) -> None:
        rig.need("remote")
        lane, onward = rig.lane(rig.bus, "dedicated"), rig.lane(rig.bus, "dedicated", "onward")
        onward.declare()

        def handle(event: Event[Any]) -> None:
            lane.until(lambda: not rig.bus.status().subscriptions[lane.subscription.name].ready)
            onward.publish(event.data)

        lane.subscribe(inbox := Inbox(handle), prefetch=5).wait_ready(TIMEOUT)
        lane.send(range(10))
        inbox.wait()
        rig.bus.stop(TIMEOUT)
        later, done = rig.started_bus(), len(inbox.events)
        assert done < 10
        assert sorted(lane.on(later).listen().wait(10 - done)) == list(range(done, 10))
        assert onward.on(later).listen().wait(done) == inbox.data

    def test_in_one_process_stop_first_delivers_all_that_follows(self, either: Lane) -> None:
        either.rig.need("in_process")
        inbox = either.listen(lambda event: event.data and either.publish(event.data - 1))
        either.publish(20)
        either.bus.stop(TIMEOUT)
        assert inbox.data == list(range(20, -1, -1))

    # Pools.

    def test_workers_is_how_many_run_at_once_until_a_resize(self, lane: Lane, gate: Gate) -> None:
        inbox = lane.feed(range(8), lambda _: gate.wait(), workers=3, prefetch=10)
        lane.reach("received", 8)
        assert len(inbox.wait(3)) == 3
        lane.subscription.resize(5)
        assert len(inbox.wait(5)) == 5
        gate.set()
        assert sorted(inbox.wait(8)) == list(range(8))

    def test_the_default_prefetch_feeds_every_worker(self, dedicated: Lane) -> None:
        together = Barrier(10)  # RabbitMQ's MQTT plugin sends no more at once.
        dedicated.feed(range(10), lambda _: together.wait(TIMEOUT), workers=10)
        dedicated.reach("acked", 10)

    def test_events_of_one_key_run_in_order_retries_included(self, either: Lane) -> None:
        done: list[int] = []

        def handle(event: Event[Any]) -> None:
            if event.data % 7 == 0 and event.attempt == 1:
                fail(event)
            done.append(event.data)

        either.feed(range(45), handle, workers=4, key=lambda e: e.data % 3, retry=Retry(delay=0.01))
        either.until(lambda: len(done) == 45)
        for key in range(3):
            assert [n for n in done if n % 3 == key] == list(range(key, 45, 3))

    def test_a_busy_key_holds_up_only_itself(self, lane: Lane, gate: Gate) -> None:
        pool = {"workers": 3, "key": lambda event: event.data[0]}
        inbox = lane.listen(lambda event: event.data == "a1" and gate.wait(), **pool)
        lane.send(["a1", "a2", "b1", "b2"])
        assert sorted(inbox.wait(3)) == ["a1", "b1", "b2"]
        gate.set()
        assert inbox.wait(4)[3] == "a2"

    def test_a_handler_past_its_timeout_has_failed_and_is_replaced(
        self, either: Lane, gate: Gate
    ) -> None:
        inbox = either.listen(lambda event: event.data == "stuck" and gate.wait(), timeout=0.2)
        either.send(["stuck", "next"])
        assert inbox.wait(2) == ["stuck", "next"]
        letter = either.letters()[0]
        assert (letter.event.data, letter.reason) == ("stuck", "timeout")

    def test_batches_are_lists_up_to_their_size(self, either: Lane) -> None:
        batches: list[list[int]] = []
        batch = Batch(10, wait=0.1)
        either.subscribe(lambda events: batches.append([e.data for e in events]), batch=batch)
        either.send(range(25))
        either.reach("acked", 25)
        assert [n for batch in batches for n in batch] == list(range(25))
        assert 1 < max(map(len, batches)) <= 10

    def test_a_batch_that_fills_early_leaves_the_bus_idle(self, lane: Lane) -> None:
        lane.subscribe(lambda _: None, batch=Batch(2, wait=10 * TIMEOUT))
        for count in (1, 2):
            lane.publish()
            lane.reach("received", count)
        lane.bus.wait_idle(TIMEOUT)
        assert lane.count("acked") == 2

    def test_a_batch_that_raises_fails_what_it_has_not_settled(self, either: Lane) -> None:
        def handle(events: list[Event[Any]]) -> None:
            events[1].ack()
            fail(events)

        either.subscribe(handle, batch=Batch(3, wait=TIMEOUT))
        either.send(range(3))
        assert [letter.event.data for letter in either.letters(2)] == [0, 2]

    def test_rate_spaces_out_the_calls_of_all_workers(self, lane: Lane) -> None:
        inbox, began = lane.listen(rate=50, workers=4), monotonic()
        lane.send(range(11))
        inbox.wait(11)
        assert monotonic() - began >= 0.18

    def test_prefetch_is_the_most_that_is_unsettled(self, rig: Rig, dedicated: Lane) -> None:
        rig.need("prefetch")
        inbox = dedicated.feed(range(10), settle="manual", prefetch=3)
        inbox.wait(3)
        sleep(0.05)
        assert inbox.data == [0, 1, 2]
        inbox.events[2].ack(multiple=True)
        assert inbox.wait(6) == [0, 1, 2, 3, 4, 5]
        dedicated.subscription.unsubscribe()

    def test_a_paused_subscription_starts_no_call_and_loses_nothing(self, either: Lane) -> None:
        inbox = either.listen()
        either.subscription.wait_ready(TIMEOUT)
        either.subscription.pause()
        either.send(range(30))
        sleep(0.05)
        assert inbox.data == []
        either.subscription.resume()
        assert inbox.wait(30) == list(range(30))

    def test_middleware_wraps_the_handler_outermost_first(self, rig: Rig) -> None:
        calls: list[str] = []

        def layer(name: str) -> Callable[..., object]:
            def around(event: Event[Any], call_next: Callable[[Event[Any]], object]) -> object:
                calls.append(name)
                try:
                    return call_next(event)
                finally:
                    calls.append(f"/{name}")

            return around

        lane = rig.lane(rig.started_bus(middleware=[layer("outer"), layer("inner")]))
        lane.feed([1], lambda _: calls.append("handler"))
        lane.reach("acked", 1)
        assert calls == ["outer", "inner", "handler", "/inner", "/outer"]

    # Limits.

    @pytest.mark.parametrize("kind", ["group", "queue"])
    def test_a_limited_address_overflows_to_dead_letters(self, rig: Rig, kind: str) -> None:
        rig.need("limits")
        lane = rig.lane(rig.bus, kind, limit=3)
        lane.declare(holding=range(10))
        assert [(one.event.data, one.reason) for one in lane.letters(7)] == _OVERFLOWED
        assert lane.listen().wait(3) == [7, 8, 9]

    def test_all_that_is_over_max_bytes_can_be_fetched_from_the_global_queue(
        self, rig: Rig, bus: Bus
    ) -> None:
        rig.need("limits")
        lane, bodies = rig.lane(bus, "queue", max_bytes=250), [bytes([n]) * 100 for n in range(6)]
        lane.declare(holding=bodies)
        dead = rig.listen("!!GLOBAL_DLQ")
        assert dead.wait(4) == bodies[:4]
        assert all("overflow" in event.headers.values() for event in dead.events)
        assert lane.listen().wait(2) == bodies[4:]

    def test_drop_oldest_keeps_the_newest(self, either: Lane, gate: Gate) -> None:
        assert _flood(either, gate, "drop_oldest").data == ["busy", 7, 8, 9]
        assert either.letters(0) == []

    def test_dead_letter_keeps_the_oldest_aside(self, either: Lane, gate: Gate) -> None:
        assert _flood(either, gate, "dead_letter").data == ["busy", 7, 8, 9]
        assert [(one.event.data, one.reason) for one in either.letters(7)] == _OVERFLOWED

    def test_block_holds_up_the_publisher_and_loses_nothing(self, either: Lane, gate: Gate) -> None:
        either.rig.need("in_process")
        inbox = either.deliver([0], lambda _: gate.wait(), limit=3, prefetch=1)
        either.send([1, 2, 3])
        with pytest.raises(Full):
            either.publish("refused", timeout=0.02)
        gate.set()
        for n in range(4, 20):
            either.publish(n, timeout=TIMEOUT)
        assert inbox.wait(20) == list(range(20))

    def test_a_bus_that_is_not_started_is_full_at_once(self, rig: Rig) -> None:
        lane = rig.lane(rig.new_bus(max_pending=2))
        inbox = lane.listen()
        lane.publish(0)
        lane.publish(1)
        with pytest.raises(Full):
            lane.publish("refused")
        lane.bus.start()
        lane.send(range(2, 10))
        assert inbox.wait(10) == list(range(10))

    # What a transport cannot do is refused.

    def test_a_publish_that_asks_too_much_is_refused_and_goes_nowhere(self, lane: Lane) -> None:
        inbox = lane.listen()
        for guarantee, options in _PUBLISHES:
            if not lane.rig.has(guarantee):
                with pytest.raises(ConfigError):
                    lane.publish(b"refused", **options)
        lane.publish("plain")
        assert inbox.wait() == ["plain"]

    def test_an_address_that_asks_too_much_is_refused_and_leaves_no_trace(self, lane: Lane) -> None:
        lane.rig.need("remote")
        bus, name = lane.bus, f"{lane.rig.word}-refused"
        with pytest.raises(ConfigError):
            lane.subscribe(print, limit=5, overflow="block")
        for guarantee, address in (
            ("exchanges", Exchange(name, "fanout")),
            ("limits", Queue(name, limit=5)),
            ("limits", Queue(name, max_bytes=500)),
            ("foreign_queues", Queue(name, declare=False)),
        ):
            if not lane.rig.has(guarantee):
                with pytest.raises(ConfigError):
                    bus.subscribe(address, print)
                with pytest.raises(ConfigError):
                    bus.publish(address)
        assert not bus.status().subscriptions

    def test_a_second_member_is_refused_where_events_cannot_be_shared(
        self, rig: Rig, dedicated: Lane
    ) -> None:
        rig.lack("sharing")
        inbox = dedicated.listen()
        dedicated.bus.wait_ready(TIMEOUT)
        # Where only the broker can tell, the second member is never ready.
        with pytest.raises((ConfigError, NotReady)), dedicated.subscribe(print) as second:
            second.wait_ready(0.5)
        dedicated.send(range(3))
        assert inbox.wait(3) == [0, 1, 2]
