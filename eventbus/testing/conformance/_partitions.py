"""Keys, and groups whose members share partitions."""

from collections import defaultdict
from dataclasses import replace
from threading import Event as Latch
from threading import Lock
from typing import Any

import pytest

from eventbus import Bus, ConfigError, Event, Group, Queue, Reject, Retry, Subscription, Unroutable
from eventbus.testing.conformance._fixtures import TIMEOUT, ConformanceBase, Inbox, Rig, fail, until

_KEYS = 24


class _Replica:
    """One member of a partitioned group. It has its own bus, unless the broker is in process."""

    def __init__(self, rig: Rig, group: Group, handler: Any, **options: Any) -> None:
        self.bus: Bus = rig.bus if rig.features.in_process else rig.started_bus()
        self.subscription: Subscription = self.bus.subscribe(group, handler, **options)
        self.subscription.wait_ready(TIMEOUT)

    @property
    def held(self) -> set[int]:
        partitions = self.bus.status().subscriptions[self.subscription.name].partitions
        return set(partitions.held if partitions else ())


def _shares(members: list[_Replica], *sizes: int) -> list[set[int]]:
    """The partitions of each member, once their counts are `sizes`, in any order."""
    __tracebackhide__ = True
    until(
        lambda: sorted(len(one.held) for one in members) == sorted(sizes),
        lambda: [str(one.bus.status()) for one in members],
    )
    return [one.held for one in members]


class _Calls:
    """A handler that records each key's data, and whether two calls of one key have overlapped."""

    def __init__(self) -> None:
        self.by_key: defaultdict[str | None, list[Any]] = defaultdict(list)
        self.overlapped = False
        self.count = 0
        self._running: set[str | None] = set()
        self._lock = Lock()

    def __call__(self, event: Event[Any]) -> None:
        with self._lock:
            self.overlapped |= event.key in self._running
            self._running.add(event.key)
        Latch().wait(0.001)  # So that an overlap would show.
        with self._lock:
            self._running.discard(event.key)
            self.by_key[event.key].append(event.data)
            self.count += 1


class PartitionTests(ConformanceBase):
    @pytest.fixture
    def group(self, rig: Rig) -> Group:
        rig.need("partitions")
        return rig.group(partitions=8)

    def test_a_key_survives_a_retry_and_a_dead_letter(self, rig: Rig, bus: Bus) -> None:
        rig.need("properties")
        pipe = rig.pipe(bus, "dedicated")
        inbox = pipe.listen(fail, retry=Retry(attempts=2, delay=0.5))
        pipe.publish("a", key=7)
        inbox.wait(2)
        events = [*inbox.events, pipe.letters()[0].event]
        assert [(event.key, dict(event.headers)) for event in events] == [("7", {})] * 3

    def test_partitions_are_refused_where_nothing_locks_them(self, rig: Rig, bus: Bus) -> None:
        rig.lack("partitions")
        rig.need("groups")
        with pytest.raises(ConfigError, match="partitions"):
            bus.subscribe(rig.topic("orders"), fail, group=rig.word, partitions=4)

    def test_keys_keep_their_order_while_members_come_and_go(self, rig: Rig, group: Group) -> None:
        calls, sent = _Calls(), 0

        def send() -> None:
            nonlocal sent
            for number in range(sent, sent := sent + 10):
                for key in range(_KEYS):
                    rig.bus.publish(group.pattern, number, key=key)

        members = [_Replica(rig, group, calls, workers=3)]
        before = _shares(members, 8)
        for sizes in ((4, 4), (3, 3, 2)):
            send()
            members.append(_Replica(rig, group, calls, workers=3))
            send()
            after = _shares(members, *sizes)
            assert all(now <= then for now, then in zip(after, before, strict=False))
            before = after
        send()
        members.pop(0).subscription.unsubscribe()
        send()
        assert all(
            now >= then for now, then in zip(_shares(members, 4, 4), before[1:], strict=True)
        )
        until(lambda: calls.count >= sent * _KEYS, lambda: calls.count)
        assert calls.by_key == {str(key): list(range(sent)) for key in range(_KEYS)}
        assert not calls.overlapped

    def test_a_hand_over_waits_for_a_call_and_holds_up_no_other_partition(
        self, rig: Rig, latch: Latch
    ) -> None:
        rig.need("partitions")
        group = rig.group(partitions=2)
        kept, moved = "b", "e"  # Their hashes are 62 and 63.
        old = Inbox(lambda event: event.data == "slow" and latch.wait(TIMEOUT))
        first = _Replica(rig, group, old, workers=2)
        for data in ("slow", "next"):
            rig.bus.publish(group.pattern, data, key=moved)
        old.wait(1)
        second = _Replica(rig, group, new := Inbox())
        status = second.bus.status().subscriptions[second.subscription.name]
        assert status.ready
        assert "stands by" in status.message
        until(lambda: "Member" in (text := str(first.bus.status())) and "stands by" in text)
        rig.bus.publish(group.pattern, "other", key=kept)
        assert old.wait(2) == ["slow", "other"]
        assert not new.events
        latch.set()
        assert new.wait(1) == ["next"]
        assert _shares([first, second], 1, 1) == [{0}, {1}]
        assert old.data == ["slow", "other"]

    def test_a_retry_holds_up_its_own_key_alone(self, rig: Rig, latch: Latch) -> None:
        rig.need("partitions")
        group, done = rig.group(partitions=1), list[str]()

        def handle(event: Event[Any]) -> None:
            if event.data == "a1" and not latch.is_set():
                raise ValueError("not yet")
            done.append(event.data)

        _Replica(rig, group, handle, retry=Retry(10_000, delay=0.02, factor=1))
        with rig.quiet():
            for data in ("a1", *["a2"] * 200, "b1"):
                rig.bus.publish(group.pattern, data, key=data[0])
            until(lambda: done)
            latch.set()
            until(lambda: len(done) == 202)
        assert done == ["b1", "a1", *["a2"] * 200]

    def test_a_paused_member_gives_up_its_partitions(self, rig: Rig, group: Group) -> None:
        members = [_Replica(rig, group, fail), _Replica(rig, group, fail)]
        _shares(members, 4, 4)
        members[0].subscription.pause()
        assert _shares(members, 0, 8)[0] == set()
        members[0].subscription.resume()
        _shares(members, 4, 4)

    def test_a_declared_group_collects_events_with_and_without_keys(
        self, rig: Rig, bus: Bus, group: Group
    ) -> None:
        bus.declare(group)
        for number in range(20):
            bus.publish(group.pattern, number, key=number % 2 or None)
        bus.flush(TIMEOUT)
        member = _Replica(rig, group, inbox := Inbox())
        member.bus.wait_idle(TIMEOUT)
        assert sorted(inbox.data) == list(range(20))

    def test_what_is_sent_to_the_group_by_name_reaches_the_owner_of_its_key(
        self, rig: Rig, group: Group
    ) -> None:
        group = replace(group, pattern=[str(group.pattern), group.name])
        inboxes = Inbox(), Inbox()
        _shares([_Replica(rig, group, inbox) for inbox in inboxes], 4, 4)
        for key in range(_KEYS):
            rig.bus.publish(group.pattern[0], "topic", key=key)
            rig.bus.publish(Queue(group.name), "queue", key=key)
        until(lambda: sum(len(inbox.events) for inbox in inboxes) == 2 * _KEYS)
        for inbox in inboxes:
            keys = [{e.key for e in inbox.events if e.data == how} for how in ("topic", "queue")]
            assert keys[0] == keys[1] != set()
            assert not any(event.headers for event in inbox.events)

    def test_its_dead_letters_are_those_of_one_group(self, rig: Rig, group: Group) -> None:
        def handle(event: Event[Any]) -> None:
            if not fixed.is_set():
                raise Reject("not yet")

        fixed, inbox = Latch(), Inbox(handle)
        member = _Replica(rig, group, inbox)
        with rig.quiet():
            for key in range(_KEYS):
                member.bus.publish(group.pattern, key, key=key)
            until(lambda: len(member.bus.dead_letters(group.name)) == _KEYS)
        fixed.set()
        assert member.bus.replay(group.name) == _KEYS
        member.bus.wait_idle(TIMEOUT)
        assert sorted((e.data, e.key) for e in inbox.events[_KEYS:]) == [
            (key, str(key)) for key in range(_KEYS)
        ]

    def test_it_is_inspected_and_unbound_as_one_group(self, rig: Rig, group: Group) -> None:
        rig.bus.declare(group)
        for key in range(_KEYS):
            rig.bus.publish(group.pattern, key, key=key)
        rig.bus.flush(TIMEOUT)
        operator = rig.bus if rig.features.in_process else rig.started_bus()
        until(lambda: operator.inspect(group.name).waiting == _KEYS)
        _shares(members := [_Replica(rig, group, Inbox()), _Replica(rig, group, Inbox())], 4, 4)
        until(lambda: operator.inspect(group.name).waiting == 0)
        assert operator.inspect(group.name).consumers == 2
        for member in members:
            member.subscription.unsubscribe()
        rig.bus.unbind(group.name, str(group.pattern))
        with pytest.raises(Unroutable):
            rig.bus.publish(group.pattern, key=1, mandatory=True).wait(TIMEOUT)

    @pytest.mark.parametrize(("has", "asks"), [(None, 4), (8, 4), (8, None)])
    def test_a_group_with_another_count_is_not_ready(
        self, rig: Rig, bus: Bus, has: int | None, asks: int | None
    ) -> None:
        rig.need("partitions", "remote")
        bus.declare(group := rig.group(partitions=has))
        bus.wait_ready(TIMEOUT)
        other = rig.started_bus()
        other.subscribe(replace(group, partitions=asks), fail)
        until(
            lambda: f"exists with {has or 'no'} partitions" in other.status().message, other.status
        )
        assert not other.status().ready
        assert "new name" in other.status().message
        other.stop()
        bus.publish(group.pattern, "kept", key=1)
        bus.subscribe(group, inbox := Inbox())
        bus.wait_ready(TIMEOUT)
        bus.wait_idle(TIMEOUT)
        assert inbox.data == ["kept"]
