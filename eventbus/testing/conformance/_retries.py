"""Retries."""

from __future__ import annotations

from itertools import pairwise
from time import monotonic
from typing import Any

from eventbus import Bus, Event, Retry
from eventbus.testing.conformance._base import ConformanceBase
from eventbus.testing.conformance._rig import PATIENCE, Inbox, Lane, Rig, fail, until

_LONG = 0.5
"""From this delay on, a retry waits with the broker or in the store if it can."""


def _fail_once(event: Event[Any]) -> None:
    if event.attempt == 1:
        fail(event)


class RetryTests(ConformanceBase):
    def test_retries_back_off_and_end_in_a_dead_letter(self, either: Lane) -> None:
        times: list[float] = []

        def handle(event: Event[Any]) -> None:
            times.append(monotonic())
            fail(event)

        inbox = either.listen(handle, retry=Retry(attempts=3, delay=0.03, factor=2))
        either.send(["doomed"])
        until(lambda: len(times) == 3)
        first, second = (later - earlier for earlier, later in pairwise(times))
        assert first >= 0.03 and second >= 0.06
        assert [(letter.reason, letter.attempts) for letter in either.letters()] == [("failed", 3)]
        assert [event.attempt for event in inbox.events] == [1, 2, 3]

    def test_a_retry_that_succeeds_leaves_nothing(self, dedicated: Lane) -> None:
        inbox = dedicated.listen(_fail_once, retry=Retry(delay=0.01))
        dedicated.send(["flaky"])
        dedicated.reach("acked", 1)
        assert (inbox.data, dedicated.rest()) == (["flaky", "flaky"], [])

    def test_only_the_named_exceptions_are_retried(self, lane: Lane) -> None:
        def handle(event: Event[Any]) -> None:
            raise {"key": KeyError, "value": ValueError}[event.data]

        lane.listen(handle, retry=Retry(attempts=3, delay=0, on=LookupError))
        lane.send(["key", "value"])
        assert {one.event.data: one.attempts for one in lane.letters(2)} == {"key": 3, "value": 1}

    def test_a_long_retry_is_the_same_event_and_goes_to_the_failing_group_alone(
        self, rig: Rig, bus: Bus
    ) -> None:
        flaky, healthy, watcher = Inbox(_fail_once), Inbox(), Inbox()
        bus.subscribe(rig.group("flaky", "orders/+"), flaky, retry=Retry(delay=_LONG))
        bus.subscribe(rig.group("healthy", "orders/+"), healthy)
        bus.subscribe(rig.topic("orders/+"), watcher)
        details: dict[str, Any] = {"headers": {"n": 1}, "id": "order-1", "correlation_id": "cart"}
        began = monotonic()
        topic = rig.topic("orders/v1.2" if rig.features.dots_in_words else "orders/new")
        bus.publish(topic, 7, **(details if rig.features.properties else {}))
        flaky.wait(2)
        assert monotonic() - began >= _LONG
        bus.wait_idle(PATIENCE)
        first, second = (
            (e.topic, e.data, e.id, e.correlation_id, dict(e.headers), e.content_type, e.time)
            for e in flaky.events
        )
        assert first == second
        assert (flaky.events[1].attempt, healthy.data, watcher.data) == (2, [7], [7])

    def test_wait_idle_waits_for_a_long_retry(self, rig: Rig, bus: Bus) -> None:
        lane = rig.lane(bus, "queue")
        inbox = lane.listen(_fail_once, retry=Retry(delay=_LONG))
        lane.send(["flaky"])
        inbox.wait()
        bus.wait_idle(PATIENCE)
        assert [event.attempt for event in inbox.events] == [1, 2]

    def test_a_thousand_waiting_retries_do_not_hold_up_healthy_events(
        self, rig: Rig, dedicated: Lane
    ) -> None:
        rig.need("parking")

        def handle(event: Event[Any]) -> None:
            if event.data == "sick":
                fail(event)

        inbox = dedicated.listen(handle, retry=Retry(delay=200), prefetch=20)
        with rig.quiet():
            for count in (500, 1000):  # In halves, to stay within Mosquitto's default queue.
                dedicated.send(["sick"] * 500)
                inbox.wait(count)
            dedicated.send(["healthy"])
            until(lambda: "healthy" in inbox.data, dedicated.bus.status)
        assert len(inbox.events) == 1001

    def test_a_waiting_retry_outlives_its_subscription(self, dedicated: Lane) -> None:
        dedicated.listen(fail, retry=Retry(delay=_LONG))
        dedicated.send(["flaky"])
        dedicated.reach("retried", 1)
        dedicated.subscription.unsubscribe()
        assert dedicated.listen().wait() == ["flaky"]
