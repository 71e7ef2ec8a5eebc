"""How handlers are run: workers, keys, timeouts, batches, rates and middleware."""

from __future__ import annotations

import threading
from time import monotonic
from typing import TYPE_CHECKING, Any

from eventbus import Batch, Event, Retry
from eventbus.testing.conformance._base import ConformanceBase
from eventbus.testing.conformance._rig import PATIENCE, Lane, Rig, fail, outlast, until

if TYPE_CHECKING:
    from collections.abc import Callable


class PoolTests(ConformanceBase):
    def test_workers_is_how_many_run_at_once_until_a_resize(self, rig: Rig, lane: Lane) -> None:
        gate = rig.gate()
        inbox = lane.listen(lambda _: gate.wait(), workers=3, prefetch=10)
        lane.send(range(8))
        lane.reach("received", 8)
        assert len(inbox.wait(3)) == 3
        lane.subscription.resize(5)
        assert len(inbox.wait(5)) == 5
        gate.set()
        assert sorted(inbox.wait(8)) == list(range(8))

    def test_the_default_prefetch_feeds_every_worker(self, dedicated: Lane) -> None:
        together = threading.Barrier(10)  # RabbitMQ's MQTT plugin sends no more at once.
        dedicated.listen(lambda _: together.wait(PATIENCE), workers=10)
        dedicated.send(range(10))
        dedicated.reach("acked", 10)

    def test_events_of_one_key_run_in_order_retries_included(self, either: Lane) -> None:
        done: list[int] = []

        def handle(event: Event[Any]) -> None:
            if event.data % 7 == 0 and event.attempt == 1:
                fail(event)
            done.append(event.data)

        either.listen(handle, workers=4, key=lambda e: e.data % 3, retry=Retry(delay=0.01))
        either.send(range(45))
        until(lambda: len(done) == 45, either.bus.status)
        for key in range(3):
            assert [n for n in done if n % 3 == key] == list(range(key, 45, 3))

    def test_a_busy_key_holds_up_only_itself(self, rig: Rig, lane: Lane) -> None:
        gate = rig.gate()
        inbox = lane.listen(
            lambda e: e.data == "a1" and gate.wait(), workers=3, key=lambda e: e.data[0]
        )
        lane.send(["a1", "a2", "b1", "b2"])
        assert sorted(inbox.wait(3)) == ["a1", "b1", "b2"]
        gate.set()
        assert inbox.wait(4)[3] == "a2"

    def test_a_handler_past_its_timeout_has_failed_and_is_replaced(
        self, rig: Rig, either: Lane
    ) -> None:
        gate = rig.gate()
        inbox = either.listen(lambda event: event.data == "stuck" and gate.wait(), timeout=0.2)
        either.send(["stuck", "next"])
        assert inbox.wait(2) == ["stuck", "next"]
        letter = either.letters()[0]
        assert (letter.event.data, letter.reason) == ("stuck", "timeout")

    def test_batches_are_lists_up_to_their_size(self, either: Lane) -> None:
        batches: list[list[int]] = []
        either.subscribe(
            lambda events: batches.append([e.data for e in events]), batch=Batch(10, wait=0.1)
        )
        either.send(range(25))
        either.reach("acked", 25)
        assert [n for batch in batches for n in batch] == list(range(25))
        assert 1 < max(map(len, batches)) <= 10

    def test_a_batch_that_fills_early_leaves_the_bus_idle(self, lane: Lane) -> None:
        lane.subscribe(lambda _: None, batch=Batch(2, wait=10 * PATIENCE))
        for count in (1, 2):
            lane.publish()
            lane.reach("received", count)
        lane.bus.wait_idle(PATIENCE)
        assert lane.count("acked") == 2

    def test_a_batch_that_raises_fails_what_it_has_not_settled(self, either: Lane) -> None:
        def handle(events: list[Event[Any]]) -> None:
            events[1].ack()
            fail(events)

        either.subscribe(handle, batch=Batch(3, wait=PATIENCE))
        either.send(range(3))
        assert [letter.event.data for letter in either.letters(2)] == [0, 2]

    def test_rate_spaces_out_the_calls_of_all_workers(self, lane: Lane) -> None:
        inbox, began = lane.listen(rate=50, workers=4), monotonic()
        lane.send(range(11))
        inbox.wait(11)
        assert monotonic() - began >= 0.18

    def test_prefetch_is_the_most_that_is_unsettled(self, rig: Rig, dedicated: Lane) -> None:
        rig.need("prefetch")
        inbox = dedicated.listen(settle="manual", prefetch=3)
        dedicated.send(range(10))
        inbox.wait(3)
        outlast(0.05)
        assert inbox.data == [0, 1, 2]
        inbox.events[2].ack(multiple=True)
        assert inbox.wait(6) == [0, 1, 2, 3, 4, 5]
        dedicated.subscription.unsubscribe()

    def test_a_paused_subscription_starts_no_call_and_loses_nothing(self, either: Lane) -> None:
        inbox = either.listen()
        either.subscription.wait_ready(PATIENCE)
        either.subscription.pause()
        either.send(range(30))
        outlast(0.05)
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

        lane = rig.lane(rig.bus(middleware=[layer("outer"), layer("inner")]))
        lane.listen(lambda _: calls.append("handler"))
        lane.send([1])
        lane.reach("acked", 1)
        assert calls == ["outer", "inner", "handler", "/inner", "/outer"]
