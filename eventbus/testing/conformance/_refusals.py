"""What a transport cannot do is an error at the call, and is never ignored."""

from __future__ import annotations

from typing import Any

import pytest

from eventbus import ConfigError, Exchange, NotReady, Queue
from eventbus.testing.conformance._base import ConformanceBase
from eventbus.testing.conformance._rig import PATIENCE, Lane, Rig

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


class RefusalTests(ConformanceBase):
    def test_a_publish_that_asks_too_much_is_refused_and_goes_nowhere(
        self, rig: Rig, lane: Lane
    ) -> None:
        inbox = lane.listen()
        for guarantee, options in _PUBLISHES:
            if not rig.has(guarantee):
                with pytest.raises(ConfigError):
                    lane.publish(b"refused", **options)
        lane.publish("plain")
        assert inbox.wait() == ["plain"]

    def test_an_address_that_asks_too_much_is_refused_and_leaves_no_trace(
        self, rig: Rig, lane: Lane
    ) -> None:
        rig.need("remote")
        bus, name = lane.bus, f"{rig.word}-refused"
        with pytest.raises(ConfigError):
            lane.subscribe(print, limit=5, overflow="block")
        for guarantee, address in (
            ("exchanges", Exchange(name, "fanout")),
            ("limits", Queue(name, limit=5)),
            ("limits", Queue(name, max_bytes=500)),
            ("foreign_queues", Queue(name, declare=False)),
        ):
            if not rig.has(guarantee):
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
        dedicated.bus.wait_ready(PATIENCE)
        # Where only the broker can tell, the second member is never ready.
        with pytest.raises((ConfigError, NotReady)), dedicated.subscribe(print) as second:
            second.wait_ready(0.5)
        dedicated.send(range(3))
        assert inbox.wait(3) == [0, 1, 2]
