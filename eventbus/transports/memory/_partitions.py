"""The partitions of a group in this process.

The group stays one queue, whose events are sorted into partitions as they are taken. So the store
keeps nothing about partitions, and their count may change between runs.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter

from actors.headers import key_hash
from actors.messages import ChannelHandle
from actors.model import Delivery, GroupMember, Message
from actors.stall import STALL_AFTER
from actors.supervision._clock import monotonic
from eventbus.transports._members import new_member_name
from eventbus.transports.memory._backlog import MemoryBacklog
from eventbus.transports.memory._consumer import MemoryConsumer, Numbered
from eventbus.transports.memory._journal import Monitor

_MOST_SORTED = 10_000
_MOST_SORTED_BYTES = 32 << 20
_AT_ONCE = 250
_BLOCKED = (
    "A partition of {!r} does not move, and its events keep those of the others in the queue. Its "
    "member's call hangs, or waits for a retry or an ack. Fix that, or give it a timeout."
)


class MemoryPartitions:
    """Sorts a group's events into partitions, and delivers each partition to its owner.

    It exists while the group has consumers, and is used only under the monitor's lock.
    """

    def __init__(self, name: str, count: int, monitor: Monitor, wake: Callable[[], None]) -> None:
        self.count = count
        self.owners: dict[int, MemoryConsumer] = {}
        self.waiting = 0
        """How many events are sorted, and wait for the owners of their partitions."""
        self._name, self._monitor, self._wake = name, monitor, wake
        self._sorted: list[deque[tuple[int, Message, bool]]] = [deque() for _ in range(count)]
        """For each partition, its events with their numbers and `redelivered`."""
        self._bytes = 0
        self._members: dict[ChannelHandle, GroupMember] = {}
        self._round_robin = itertools.count()
        self._blocked_since: float | None = None

    def add(self, consumer: MemoryConsumer) -> None:
        """Add a member's channel, or the channel of a partition that has no owner."""
        handle = consumer.handle
        if (partition := partition_of(handle)) is None:
            self._members[handle] = GroupMember(new_member_name(), consumer.window > 0)
            consumer.window = 0
        else:
            self.owners[partition] = consumer
        self._announce()

    def resize(self, consumer: MemoryConsumer, window: int) -> None:
        """Change a partition's window, or make a member active or, with a window of 0, inactive."""
        if (member := self._members.get(consumer.handle)) is None:
            consumer.window = window
        else:
            self._members[consumer.handle] = member._replace(active=window > 0)
            self._announce()

    def remove(self, consumer: MemoryConsumer, unsettled: list[Numbered]) -> None:
        """Remove a closed channel. Its `unsettled` events come first for the next owner."""
        if (partition := partition_of(consumer.handle)) is None:
            del self._members[consumer.handle]
        else:
            del self.owners[partition]
            self._sorted[partition].extendleft((*entry, True) for entry in reversed(unsettled))
            self.waiting += len(unsettled)
            self._bytes += _size([message for _, message in unsettled])
        self._announce()

    def first(self) -> Message | None:
        """The oldest of the sorted events."""
        heads = [events[0] for events in self._sorted if events]
        return min(heads, key=itemgetter(0))[1] if heads else None

    def close(self) -> list[Numbered]:
        """Returns the sorted events, which are to go back to the queue."""
        self._note_blocked(blocked=False)
        return [(seq, message) for events in self._sorted for seq, message, _ in events]

    def dispatch(self, backlog: MemoryBacklog) -> Iterator[tuple[ChannelHandle, list[Delivery]]]:
        """Give each owner that has room the oldest events of its partition."""
        while self._wants_more() and not self._is_full() and self._sort(backlog):
            pass
        moved = False
        for partition, owner in self.owners.items():
            events = self._sorted[partition]
            if (count := min(owner.room, len(events))) > 0:
                seqs, messages, again = zip(*[events.popleft() for _ in range(count)], strict=True)
                self.waiting -= count
                self._bytes -= _size(messages)
                handles, tags = [owner.handle] * count, itertools.count(owner.add(seqs, messages))
                yield owner.handle, list(map(Delivery, handles, tags, messages, again))
                moved = True
        starved = bool(len(backlog)) and self._wants_more()
        if starved and moved:
            self._wake()
        self._note_blocked(blocked=starved and not moved and self._is_full())

    def _wants_more(self) -> bool:
        return any(owner.room > len(self._sorted[at]) for at, owner in self.owners.items())

    def _is_full(self) -> bool:
        return self.waiting >= _MOST_SORTED or self._bytes >= _MOST_SORTED_BYTES

    def _sort(self, backlog: MemoryBacklog) -> bool:
        seqs, messages, redelivered = backlog.take(1 if backlog.large_bytes else _AT_ONCE)
        for seq, message in zip(seqs, messages, strict=True):
            key = message.properties.key
            number = next(self._round_robin) if key is None else key_hash(key)
            self._sorted[number % self.count].append((seq, message, redelivered))
        self.waiting += len(messages)
        self._bytes += _size(messages)
        return bool(messages)

    def _note_blocked(self, *, blocked: bool) -> None:
        causes, name = self._monitor.stall_causes, f"partitions:{self._name}"
        if not blocked:
            self._blocked_since = None
            causes.pop(name, None)
        elif self._blocked_since is None:
            self._blocked_since = monotonic()
            self._monitor.call_at(self._blocked_since + STALL_AFTER, self._wake)
        elif monotonic() >= self._blocked_since + STALL_AFTER:
            causes[name] = _BLOCKED.format(self._name)

    def _announce(self) -> None:
        members = {
            handle: member._replace(held=self._held_by(handle))
            for handle, member in self._members.items()
        }
        for handle, member in members.items():
            handle.members(member.name, members.values(), math.inf)

    def _held_by(self, member: ChannelHandle) -> frozenset[int]:
        owners = self.owners.items()
        return frozenset(at for at, owner in owners if owner.handle.member is member.channel)


def _size(messages: Iterable[Message]) -> int:
    return sum([len(message.body) for message in messages if type(message.body) is bytes])


def partition_of(handle: ChannelHandle) -> int | None:
    """The partition that a channel takes from. None for a member's channel."""
    return handle.queue.partition if handle.queue else None
