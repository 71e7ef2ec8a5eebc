"""What an operator relies on: a queue's depth, dead letters' details and filters, and `unbind`."""

import time
from datetime import UTC, datetime
from typing import Any

import pytest

from eventbus import Bus, ConfigError, Event, Group, Queue, Reject, Retry
from eventbus.testing.conformance._fixtures import (
    TIMEOUT,
    ConformanceBase,
    EventPipe,
    Rig,
    fail,
    until,
)


def _inspect_until(pipe: EventPipe, **truth: object) -> None:
    """Wait until `inspect` gives each of these values, or None where the broker cannot tell."""
    __tracebackhide__ = True

    def wrong() -> dict[str, Any]:
        told = pipe.bus.inspect(pipe.name).as_dict()
        return {name: told[name] for name in truth if told[name] not in (None, truth[name])}

    until(lambda: not wrong(), lambda: f"Wanted {truth}, got {wrong()}.")


def _give_up(event: Event[str]) -> None:
    raise Reject(event.data) if event.data.startswith("no ") else ValueError(event.data)


class OperatingTests(ConformanceBase):
    def test_inspecting_counts_what_waits_and_leaves_it_as_it_was(
        self, dedicated: EventPipe
    ) -> None:
        began = time.time()
        dedicated.declare(holding=range(5))
        _inspect_until(dedicated, waiting=5, retrying=0, dead=0, consumers=0)
        info = dedicated.bus.inspect(dedicated.name)
        assert info.oldest is None or 0 <= info.oldest <= time.time() - began + 1
        assert dedicated.listen().wait(5) == [0, 1, 2, 3, 4]
        _inspect_until(dedicated, waiting=0, consumers=1, oldest=None)
        assert dedicated.name in [one.name for one in dedicated.bus.queues()]

    def test_inspecting_counts_retries_and_dead_letters(
        self, rig: Rig, dedicated: EventPipe
    ) -> None:
        rig.need("parking", "dead_letters")
        dedicated.feed(["soon", "later", "no good"], _give_up, retry=Retry(2, delay=60))
        _inspect_until(dedicated, waiting=0, retrying=2, dead=1)

    def test_a_dead_letter_tells_when_and_where_it_failed(self, either: EventPipe) -> None:
        began = time.time()
        inbox = either.feed([1], fail)
        (letter,) = either.letters()
        assert letter.time is not None
        assert began <= letter.time <= time.time()
        assert letter.traceback is not None
        assert ', in fail\n    raise ValueError("out of stock")\n' in letter.traceback
        assert either.bus.replay(either.name) == 1
        inbox.wait(2)
        assert letter.event.headers == inbox.events[1].headers == inbox.events[0].headers

    def test_filters_choose_dead_letters_and_the_rest_keep_their_order(
        self, either: EventPipe
    ) -> None:
        bus = either.bus
        with either.rig.quiet():
            inbox = either.feed(["disk a", "no disk", "net b"], _give_up)
            either.letters(3)
            since = datetime.now(UTC)
            either.send(["disk c", "no stock", "net d"])
            either.letters(6)

        def listed(limit: int = 100, **filters: Any) -> list[str]:
            return [one.event.data for one in bus.dead_letters(either.name, limit, **filters)]

        assert listed(reason="rejected") == ["no disk", "no stock"]
        assert listed(1, error="net") == ["net b"]
        assert listed(since=since, reason="failed") == ["disk c", "net d"]
        assert bus.discard(either.name, reason="timeout") == 0
        assert bus.discard(either.name, reason="failed", error="disk") == 2
        assert listed() == ["no disk", "net b", "no stock", "net d"]
        assert bus.replay(either.name, error="net", since=since) == 1
        assert inbox.wait(7)[6:] == ["net d"]

    def test_an_unbound_pattern_is_collected_no_more(self, rig: Rig, bus: Bus) -> None:
        rig.need("groups", "declares")
        old, new = rig.topic("old"), rig.topic("new")
        group = rig.own(Group(f"{rig.word}-billing", [old, new]))
        bus.declare(group)
        bus.publish(old, "before").wait(TIMEOUT)
        try:
            bus.unbind(group.name, old)
        except ConfigError as error:
            pytest.skip(str(error))
        bus.unbind(group.name, old)
        assert bus.inspect(group.name).patterns in (None, (new,))
        bus.publish(old, "after").wait(TIMEOUT)
        bus.publish(new, "end").wait(TIMEOUT)
        assert rig.listen(Queue(group.name)).wait(2) == ["before", "end"]
