"""Tests of a running bus: its life cycle, pools, limits, and what it refuses."""

import json
from collections.abc import Callable
from threading import Barrier
from threading import Event as Latch
from time import sleep
from typing import Any

import pytest

from actors.supervision._clock import monotonic
from eventbus import Batch, Bus, Closed, ConfigError, Event, Exchange, Full, NotReady, Queue, Retry
from eventbus.testing.conformance._fixtures import (
    TIMEOUT,
    ConformanceBase,
    EventPipe,
    Inbox,
    Rig,
    fail,
)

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


def _flood(pipe: EventPipe, latch: Latch, overflow: str) -> Inbox:
    """Send ten events to a queue of three, while its handler is busy with an earlier one."""
    pipe.rig.need("limits")
    inbox = pipe.deliver(["busy"], lambda _: latch.wait(), limit=3, overflow=overflow, prefetch=1)
    pipe.send(range(10))
    latch.set()
    pipe.until(lambda: 9 in inbox.data)
    return inbox


class RunningTests(ConformanceBase):
    """The life cycle, pools, limits and refusals."""

    def test_on_subscribes_and_returns_the_function(self, pipe: EventPipe) -> None:
        inbox = Inbox()
        assert pipe.bus.on(pipe.source)(inbox) is inbox
        pipe.publish(1)
        assert inbox.wait() == [1]

    def test_status_tells_readiness_and_counts(self, rig: Rig) -> None:
        pipe = rig.pipe(rig.new_bus())
        pipe.listen()
        assert not pipe.bus.status().ready
        pipe.bus.start()
        pipe.bus.wait_ready(TIMEOUT)
        pipe.send(range(3))
        pipe.reach("acked", 3)
        status = pipe.bus.status()
        assert (status.ready, status.live, status.pending) == (True, True, 0)
        assert status.connections and all(part.ready for part in status.connections.values())
        shown = json.loads(json.dumps(status.as_dict()))["subscriptions"][pipe.subscription.name]
        assert (shown["ready"], shown["counters"]["received"]) == (True, 3)
        assert pipe.subscription.name in str(status)
        pipe.bus.stop(TIMEOUT)
        assert not pipe.bus.status().ready

    def test_wait_idle_waits_for_what_handlers_publish(self, pipe: EventPipe) -> None:
        inbox = pipe.listen(lambda event: event.data and pipe.publish(event.data - 1))
        pipe.publish(5)
        pipe.bus.wait_idle(TIMEOUT)
        assert inbox.data == [5, 4, 3, 2, 1, 0]

    def test_wait_idle_times_out_on_a_running_handler(self, pipe: EventPipe, latch: Latch) -> None:
        pipe.deliver([None], lambda _: latch.wait())
        with pytest.raises(TimeoutError):
            pipe.bus.wait_idle(0.05)

    def test_no_call_starts_after_unsubscribe_and_the_rest_stays(
        self, dedicated: EventPipe
    ) -> None:
        inbox = dedicated.listen()
        for n in range(300):
            dedicated.publish(n)
        inbox.wait()
        dedicated.subscription.unsubscribe()
        handled = inbox.data
        assert dedicated.subscription.name not in dedicated.bus.status().subscriptions
        assert sorted(handled + dedicated.rest()) == list(range(300))
        assert inbox.data == handled

    def test_a_handler_can_unsubscribe_itself(self, dedicated: EventPipe, latch: Latch) -> None:
        def once(event: Event[Any]) -> None:
            dedicated.subscription.unsubscribe()
            latch.set()

        inbox = dedicated.feed(range(5), once)
        assert latch.wait(TIMEOUT)
        dedicated.bus.wait_idle(TIMEOUT)
        assert (sorted(dedicated.rest()), inbox.data) == ([1, 2, 3, 4], [0])

    def test_a_stopped_bus_is_closed_until_it_starts_with_its_subscriptions(
        self, pipe: EventPipe
    ) -> None:
        inbox = pipe.listen()
        pipe.bus.stop(TIMEOUT)
        with pytest.raises(Closed):
            pipe.publish("refused")
        pipe.bus.start()
        pipe.publish("again")
        assert inbox.wait() == ["again"]

    def test_stop_lets_a_handler_finish_and_publish_and_gives_back_the_rest(self, rig: Rig) -> None:
        rig.need("remote")
        pipe, onward = rig.pipe(rig.bus, "dedicated"), rig.pipe(rig.bus, "dedicated", "onward")
        onward.declare()

        def handle(event: Event[Any]) -> None:
            pipe.until(lambda: not rig.bus.status().subscriptions[pipe.subscription.name].ready)
            onward.publish(event.data)

        pipe.subscribe(inbox := Inbox(handle), prefetch=5).wait_ready(TIMEOUT)
        pipe.send(range(10))
        inbox.wait()
        rig.bus.stop(TIMEOUT)
        later, done = rig.started_bus(), len(inbox.events)
        assert done < 10
        assert sorted(pipe.on(later).listen().wait(10 - done)) == list(range(done, 10))
        assert onward.on(later).listen().wait(done) == inbox.data

    def test_in_one_process_stop_first_delivers_all_that_follows(self, either: EventPipe) -> None:
        either.rig.need("in_process")
        inbox = either.listen(lambda event: event.data and either.publish(event.data - 1))
        either.publish(20)
        either.bus.stop(TIMEOUT)
        assert inbox.data == list(range(20, -1, -1))

    # Pools.

    def test_workers_is_how_many_run_at_once_until_a_resize(
        self, pipe: EventPipe, latch: Latch
    ) -> None:
        inbox = pipe.feed(range(8), lambda _: latch.wait(), workers=3, prefetch=10)
        pipe.reach("received", 8)
        assert len(inbox.wait(3)) == 3
        pipe.subscription.resize(5)
        assert len(inbox.wait(5)) == 5
        latch.set()
        assert sorted(inbox.wait(8)) == list(range(8))

    def test_the_default_prefetch_feeds_every_worker(self, dedicated: EventPipe) -> None:
        together = Barrier(10)  # RabbitMQ's MQTT plugin sends no more at once.
        dedicated.feed(range(10), lambda _: together.wait(TIMEOUT), workers=10)
        dedicated.reach("acked", 10)

    def test_events_of_one_key_run_in_order_retries_included(self, either: EventPipe) -> None:
        done: list[int] = []

        def handle(event: Event[Any]) -> None:
            if event.data % 7 == 0 and event.attempt == 1:
                fail(event)
            done.append(event.data)

        either.feed(range(45), handle, workers=4, key=lambda e: e.data % 3, retry=Retry(delay=0.01))
        either.until(lambda: len(done) == 45)
        for key in range(3):
            assert [n for n in done if n % 3 == key] == list(range(key, 45, 3))

    def test_a_busy_key_holds_up_only_itself(self, pipe: EventPipe, latch: Latch) -> None:
        pool = {"workers": 3, "key": lambda event: event.data[0]}
        inbox = pipe.listen(lambda event: event.data == "a1" and latch.wait(), **pool)
        pipe.send(["a1", "a2", "b1", "b2"])
        assert sorted(inbox.wait(3)) == ["a1", "b1", "b2"]
        latch.set()
        assert inbox.wait(4)[3] == "a2"

    def test_a_handler_past_its_timeout_has_failed_and_is_replaced(
        self, either: EventPipe, latch: Latch
    ) -> None:
        inbox = either.listen(lambda event: event.data == "stuck" and latch.wait(), timeout=0.2)
        either.send(["stuck", "next"])
        assert inbox.wait(2) == ["stuck", "next"]
        letter = either.letters()[0]
        assert (letter.event.data, letter.reason) == ("stuck", "timeout")

    def test_batches_are_lists_up_to_their_size(self, either: EventPipe) -> None:
        batches: list[list[int]] = []
        batch = Batch(10, wait=0.1)
        either.subscribe(lambda events: batches.append([e.data for e in events]), batch=batch)
        either.send(range(25))
        either.reach("acked", 25)
        assert [n for batch in batches for n in batch] == list(range(25))
        assert 1 < max(map(len, batches)) <= 10

    def test_a_batch_that_fills_early_leaves_the_bus_idle(self, pipe: EventPipe) -> None:
        pipe.subscribe(lambda _: None, batch=Batch(2, wait=10 * TIMEOUT))
        for count in (1, 2):
            pipe.publish()
            pipe.reach("received", count)
        pipe.bus.wait_idle(TIMEOUT)
        assert pipe.count("acked") == 2

    def test_a_batch_that_raises_fails_what_it_has_not_settled(self, either: EventPipe) -> None:
        def handle(events: list[Event[Any]]) -> None:
            events[1].ack()
            fail(events)

        either.subscribe(handle, batch=Batch(3, wait=TIMEOUT))
        either.send(range(3))
        assert [letter.event.data for letter in either.letters(2)] == [0, 2]

    def test_rate_spaces_out_the_calls_of_all_workers(self, pipe: EventPipe) -> None:
        inbox, began = pipe.listen(rate=50, workers=4), monotonic()
        pipe.send(range(11))
        inbox.wait(11)
        assert monotonic() - began >= 0.18

    def test_prefetch_is_the_most_that_is_unsettled(self, rig: Rig, dedicated: EventPipe) -> None:
        rig.need("prefetch")
        inbox = dedicated.feed(range(10), settle="manual", prefetch=3)
        inbox.wait(3)
        sleep(0.05)
        assert inbox.data == [0, 1, 2]
        inbox.events[2].ack(multiple=True)
        assert inbox.wait(6) == [0, 1, 2, 3, 4, 5]
        dedicated.subscription.unsubscribe()

    def test_a_paused_subscription_starts_no_call_and_loses_nothing(
        self, either: EventPipe
    ) -> None:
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

        pipe = rig.pipe(rig.started_bus(middleware=[layer("outer"), layer("inner")]))
        pipe.feed([1], lambda _: calls.append("handler"))
        pipe.reach("acked", 1)
        assert calls == ["outer", "inner", "handler", "/inner", "/outer"]

    # Limits.

    @pytest.mark.parametrize("kind", ["group", "queue"])
    def test_a_limited_address_overflows_to_dead_letters(self, rig: Rig, kind: str) -> None:
        rig.need("limits")
        pipe = rig.pipe(rig.bus, kind, limit=3)
        pipe.declare(holding=range(10))
        assert [(one.event.data, one.reason) for one in pipe.letters(7)] == _OVERFLOWED
        assert pipe.listen().wait(3) == [7, 8, 9]

    def test_all_that_is_over_max_bytes_can_be_fetched_from_the_global_queue(
        self, rig: Rig, bus: Bus
    ) -> None:
        rig.need("limits")
        pipe, bodies = rig.pipe(bus, "queue", max_bytes=250), [bytes([n]) * 100 for n in range(6)]
        pipe.declare(holding=bodies)
        dead = rig.listen("!!GLOBAL_DLQ")
        assert dead.wait(4) == bodies[:4]
        assert all("overflow" in event.headers.values() for event in dead.events)
        assert pipe.listen().wait(2) == bodies[4:]

    def test_drop_oldest_keeps_the_newest(self, either: EventPipe, latch: Latch) -> None:
        assert _flood(either, latch, "drop_oldest").data == ["busy", 7, 8, 9]
        assert either.letters(0) == []

    def test_dead_letter_keeps_the_oldest_aside(self, either: EventPipe, latch: Latch) -> None:
        assert _flood(either, latch, "dead_letter").data == ["busy", 7, 8, 9]
        assert [(one.event.data, one.reason) for one in either.letters(7)] == _OVERFLOWED

    def test_block_holds_up_the_publisher_and_loses_nothing(
        self, either: EventPipe, latch: Latch
    ) -> None:
        either.rig.need("in_process")
        inbox = either.deliver([0], lambda _: latch.wait(), limit=3, prefetch=1)
        either.send([1, 2, 3])
        with pytest.raises(Full):
            either.publish("refused", timeout=0.02)
        latch.set()
        for n in range(4, 20):
            either.publish(n, timeout=TIMEOUT)
        assert inbox.wait(20) == list(range(20))

    def test_a_bus_that_is_not_started_is_full_at_once(self, rig: Rig) -> None:
        pipe = rig.pipe(rig.new_bus(max_pending=2))
        inbox = pipe.listen()
        pipe.publish(0)
        pipe.publish(1)
        with pytest.raises(Full):
            pipe.publish("refused")
        pipe.bus.start()
        pipe.send(range(2, 10))
        assert inbox.wait(10) == list(range(10))

    # What a transport cannot do is refused.

    def test_a_publish_that_asks_too_much_is_refused_and_goes_nowhere(
        self, pipe: EventPipe
    ) -> None:
        inbox = pipe.listen()
        for guarantee, options in _PUBLISHES:
            if not pipe.rig.has(guarantee):
                with pytest.raises(ConfigError):
                    pipe.publish(b"refused", **options)
        pipe.publish("plain")
        assert inbox.wait() == ["plain"]

    def test_an_address_that_asks_too_much_is_refused_and_leaves_no_trace(
        self, pipe: EventPipe
    ) -> None:
        pipe.rig.need("remote")
        bus, name = pipe.bus, f"{pipe.rig.word}-refused"
        with pytest.raises(ConfigError):
            pipe.subscribe(print, limit=5, overflow="block")
        for guarantee, address in (
            ("exchanges", Exchange(name, "fanout")),
            ("limits", Queue(name, limit=5)),
            ("limits", Queue(name, max_bytes=500)),
            ("foreign_queues", Queue(name, declare=False)),
        ):
            if not pipe.rig.has(guarantee):
                with pytest.raises(ConfigError):
                    bus.subscribe(address, print)
                with pytest.raises(ConfigError):
                    bus.publish(address)
        assert not bus.status().subscriptions

    def test_a_second_member_is_refused_where_events_cannot_be_shared(
        self, rig: Rig, dedicated: EventPipe
    ) -> None:
        rig.lack("sharing")
        inbox = dedicated.listen()
        dedicated.bus.wait_ready(TIMEOUT)
        # Where only the broker can tell, the second member is never ready.
        with pytest.raises((ConfigError, NotReady)), dedicated.subscribe(print) as second:
            second.wait_ready(0.5)
        dedicated.send(range(3))
        assert inbox.wait(3) == [0, 1, 2]
