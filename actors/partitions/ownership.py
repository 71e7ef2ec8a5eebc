"""Which partitions one member of a group owns: a state machine with no I/O, thread or clock.

state       input                           next        effect
(free)      it is assigned, nobody has it   Acquiring   open its channel, which takes its lock
Acquiring   its channel has opened          Held
Held        it is assigned to another       Releasing   hand it over, which frees its lock
Releasing   its channel has ended           (free)
any other   its channel has ended           Waiting     start the timer
Waiting     due                             (free)

There is no leader. Each member computes the same `assignment` from what its broker tells it of the
others. That may be out of date, which only costs time: it is the lock that keeps two owners apart.
"""

import enum
import itertools
from collections.abc import Iterable
from typing import NamedTuple

from actors.model import GroupMember


class PartitionState(enum.Enum):
    """What a member is doing about a partition. A partition with no state is free, or another's."""

    ACQUIRING = enum.auto()
    HELD = enum.auto()
    RELEASING = enum.auto()
    WAITING = enum.auto()
    """The partition's channel has failed, or has found the lock taken."""


class Moves(NamedTuple):
    """The partitions to acquire, and those to release."""

    acquire: list[int]
    release: list[int]


def assignment(count: int, members: Iterable[GroupMember]) -> dict[str, frozenset[int]]:
    """Each member's even share of the partitions, by name, chosen to move as few as possible.

    The result stays the same while the members carry it out, in whatever order they do.
    """
    members = sorted(members, key=lambda one: one.name)
    if not (active := [one for one in members if one.active]):
        return {one.name: one.held for one in members}
    least, larger = divmod(count, len(active))
    # The larger shares go to those that have more than the least already.
    ranked = sorted(active, key=lambda one: len(one.held) <= least)
    quotas = {one.name: least + (rank < larger) for rank, one in enumerate(ranked)}
    unassigned, kept = set(range(count)), {}
    for one in active:
        kept[one.name] = sorted(one.held & unassigned)[: quotas[one.name]]
        unassigned.difference_update(kept[one.name])
    rest = iter(sorted(unassigned))
    shares = {
        name: frozenset((*own, *itertools.islice(rest, quotas[name] - len(own))))
        for name, own in kept.items()
    }
    return {one.name: shares.get(one.name, frozenset()) for one in members}


class Ownership:
    """Decides which partitions one member acquires and releases."""

    def __init__(self, count: int) -> None:
        self.states: dict[int, PartitionState] = {}
        self.wanted: frozenset[int] = frozenset()
        self._count = count
        self._taken: frozenset[int] = frozenset()
        """The partitions that other members hold."""
        self._surplus: frozenset[int] = frozenset()
        """The partitions that this member is seen to hold, though they are assigned to others."""

    def observe(self, me: str, members: Iterable[GroupMember]) -> None:
        """Take in the group's present members, this one among them."""
        members = tuple(members)
        self.wanted = assignment(self._count, members).get(me, frozenset())
        self._taken = frozenset().union(*(one.held for one in members if one.name != me))
        own = next((one.held for one in members if one.name == me), frozenset())
        self._surplus = own - self.wanted

    def moves(self) -> Moves:
        """The partitions to start acquiring and releasing now. Call this after each input."""
        acquire = sorted(self.wanted - self._taken - self.states.keys())
        release = sorted(self.in_state(PartitionState.HELD) & self._surplus)
        self.states.update(dict.fromkeys(acquire, PartitionState.ACQUIRING))
        self.states.update(dict.fromkeys(release, PartitionState.RELEASING))
        return Moves(acquire, release)

    def opened(self, partition: int) -> None:
        """A partition's channel has the lock, and all the events that an earlier owner held."""
        self.states[partition] = PartitionState.HELD

    def ended(self, partition: int) -> bool:
        """A partition's channel has ended. Returns whether to start a timer that calls `due`."""
        if self.states.pop(partition) is not PartitionState.RELEASING:
            self.states[partition] = PartitionState.WAITING
        return partition in self.states

    def due(self, partition: int) -> None:
        """A partition's timer has run out, so it may be acquired again."""
        del self.states[partition]

    def in_state(self, state: PartitionState) -> set[int]:
        """The partitions that are in a state."""
        return {partition for partition, own in self.states.items() if own is state}
