"""Starting, watching, unsubscribing and stopping."""

from __future__ import annotations

import json
import threading
from typing import Any

import pytest

from eventbus import Bus, Closed, Event
from eventbus.testing.conformance._base import ConformanceBase
from eventbus.testing.conformance._rig import PATIENCE, Inbox, Lane, Rig, until


class LifecycleTests(ConformanceBase):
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
        lane.bus.wait_ready(PATIENCE)
        lane.send(range(3))
        lane.reach("acked", 3)
        status = lane.bus.status()
        assert (status.ready, status.live, status.pending) == (True, True, 0)
        assert status.connections and all(part.ready for part in status.connections.values())
        shown = json.loads(json.dumps(status.as_dict()))["subscriptions"][lane.subscription.name]
        assert (shown["ready"], shown["counters"]["received"]) == (True, 3)
        assert lane.subscription.name in str(status)
        lane.bus.stop(PATIENCE)
        assert not lane.bus.status().ready

    def test_wait_idle_waits_for_what_handlers_publish(self, lane: Lane) -> None:
        inbox = lane.listen(lambda event: event.data and lane.publish(event.data - 1))
        lane.publish(5)
        lane.bus.wait_idle(PATIENCE)
        assert inbox.data == [5, 4, 3, 2, 1, 0]

    def test_wait_idle_times_out_on_a_running_handler(self, rig: Rig, lane: Lane) -> None:
        gate = rig.gate()
        inbox = lane.listen(lambda _: gate.wait())
        lane.publish()
        inbox.wait()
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

    def test_a_handler_can_unsubscribe_itself(self, dedicated: Lane) -> None:
        gone = threading.Event()

        def once(event: Event[Any]) -> None:
            dedicated.subscription.unsubscribe()
            gone.set()

        inbox = dedicated.listen(once)
        dedicated.send(range(5))
        assert gone.wait(PATIENCE)
        dedicated.bus.wait_idle(PATIENCE)
        assert (sorted(dedicated.rest()), inbox.data) == ([1, 2, 3, 4], [0])

    def test_a_stopped_bus_is_closed_until_it_starts_with_its_subscriptions(
        self, lane: Lane
    ) -> None:
        inbox = lane.listen()
        lane.bus.stop(PATIENCE)
        with pytest.raises(Closed):
            lane.publish("refused")
        lane.bus.start()
        lane.publish("again")
        assert inbox.wait() == ["again"]

    def test_stop_lets_a_handler_finish_and_publish_and_gives_back_the_rest(
        self, rig: Rig, bus: Bus
    ) -> None:
        rig.need("remote")
        lane, onward = rig.lane(bus, "dedicated"), rig.lane(bus, "dedicated", "onward")
        onward.declare()

        def handle(event: Event[Any]) -> None:
            until(lambda: not bus.status().subscriptions[lane.subscription.name].ready)
            onward.publish(event.data)

        lane.subscribe(inbox := Inbox(handle), prefetch=5).wait_ready(PATIENCE)
        lane.send(range(10))
        inbox.wait()
        bus.stop(PATIENCE)
        later, done = rig.bus(), len(inbox.events)
        assert done < 10
        assert sorted(lane.on(later).listen().wait(10 - done)) == list(range(done, 10))
        assert onward.on(later).listen().wait(done) == inbox.data

    def test_in_one_process_stop_first_delivers_all_that_follows(
        self, rig: Rig, either: Lane
    ) -> None:
        rig.need("in_process")
        inbox = either.listen(lambda event: event.data and either.publish(event.data - 1))
        either.publish(20)
        either.bus.stop(PATIENCE)
        assert inbox.data == list(range(20, -1, -1))
