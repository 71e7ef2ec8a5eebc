"""The consuming channels of one backend: what each holds, and when to fetch for them."""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from itertools import takewhile

import msgspec

from actors.messages import Acks, ChannelHandle
from actors.model import Delivery, QueueSpec
from actors.ports import PartitionTaken, Refusal
from actors.supervision import Setback
from actors.supervision._clock import monotonic
from eventbus.transports._members import other_count
from eventbus.transports.backend import BackendQueue, Claim, _codec
from eventbus.transports.backend._connection import BackendConnection
from eventbus.transports.backend._partitions import BackendMembers, PartitionLeases

_FIRST_POLL = 0.002
_DECLARE_EVERY = 5.0
"""Another process may delete a queue, which leaves its consumers ready but receiving nothing."""
_SHARE_EVERY = 0.5
_HEAD_START, _HEAD_START_FOR = 0.05, 20.0
"""A member that hands events back knows best when they are due, and would always get them again.
So for a while it fetches a little later than the others."""


class _BackendChannel:
    """One channel, with the claims behind its tags."""

    def __init__(self, handle: ChannelHandle, spec: QueueSpec, names: _codec.QueueNames) -> None:
        self.handle = handle
        self.spec = spec
        self.name = names.of(spec)
        self.declarations = names.declarations(spec)
        self.sources = [self.name, *(queue.name for queue in self.declarations[1:])]
        """The queues to fetch from: the channel's own, and a transient queue's overflow queue."""
        self.window = handle.window if spec.consume else 0
        self.held: dict[int, Claim] = {}
        self.is_member = spec.consume and spec.partitions is not None and spec.partition is None
        """Whether this is a member's channel in a partitioned group, which takes no events."""
        self.fence: tuple[str | None, str] | None = None
        """The `Delivery.fence` of its deliveries, while the channel holds a partition."""
        self.cause: Setback | None = None
        """Why the channel is closing. None if it was asked to."""
        self._last_tag = 0

    @property
    def room(self) -> int:
        """How many more deliveries the channel's window allows."""
        return 0 if self.is_member else self.window - len(self.held)

    def deliver(self, claims: Sequence[Claim]) -> None:
        """Tag claimed events, and send them to the Channel actor."""
        handle, deliveries, decode = self.handle, [], _codec.decode
        for tag, claim in enumerate(claims, self._last_tag + 1):
            self.held[tag] = claim
            if self.spec.dead:
                message, cause = _codec.decode_letter(claim.event, self.spec), None
            else:
                message, cause = decode(claim.event)
            cause = cause if claim.queue == self.name else _codec.OVERFLOW
            again = claim.redelivered
            deliveries.append(Delivery(handle, tag, message, again, cause=cause, fence=self.fence))
        self._last_tag += len(claims)
        handle.deliver(deliveries)


class BackendConsumer:
    """Gathers what the channels ask for, and does it in a few calls of the backend at each turn."""

    def __init__(
        self, connection: BackendConnection, names: _codec.QueueNames, database: str | None
    ) -> None:
        self.expected: deque[float] = deque()
        """From other threads: the times at which events that this process has sent are due."""
        self._connection = connection
        self._names = names
        self._database = database
        self._members = BackendMembers(connection)
        self._channels: dict[ChannelHandle, _BackendChannel] = {}
        self._opening: list[_BackendChannel] = []
        self._closing: list[_BackendChannel] = []
        self._binding: list[_BackendChannel] = []
        self._done: list[Claim] = []
        self._returned: list[Claim] = []
        self._probes: list[Callable[[float | None], None]] = []
        self._times: list[float] = []
        self._polls = connection.backend.fileno() is None
        """True if the backend has no notifications, so that polls are frequent after activity."""
        self._poll = _FIRST_POLL
        self._fetch_at = self._share_at = 0.0
        self._declare_at = monotonic() + _DECLARE_EVERY
        self._demand: tuple[dict[str, list[_BackendChannel]], dict[str, int]] | None = None
        """The channels with room for each queue, and their total room. Cached for idle polls."""
        self._drained: set[str] = set()
        """The queues that the last fetch left empty."""
        self._handing_back: dict[str, float] = {}
        """Until when the other members of each of these queues get a head start."""
        self._held_until = 0.0

    def open(self, handle: ChannelHandle, spec: QueueSpec) -> None:
        """Do `ConnectionDriver.open`. The next methods also implement the driver's."""
        channel = _BackendChannel(handle, spec, self._names)
        for other in [*self._channels.values()] if not spec.dedicated else ():
            if other.name == channel.name:  # The old channel is ending, and its name is reused.
                self.close(other.handle)
        self._channels[handle] = channel
        self._opening.append(channel)
        self._demand = None

    def settle(self, handle: ChannelHandle, acks: Acks) -> None:
        if (channel := self._channels.get(handle)) is None:
            return
        held, self._demand = channel.held, None
        self._returned += [held.pop(tag) for tag in acks.requeues if tag in held]
        through = [*takewhile(acks.through.__ge__, held)]
        self._done += filter(None, [held.pop(t, None) for t in (*through, *acks.singles)])
        if acks.requeues or channel.name not in self._drained:
            self._fetch_at = 0.0

    def resize(self, handle: ChannelHandle, window: int) -> None:
        if (channel := self._channels.get(handle)) is not None:
            channel.window, self._demand = window, None
            if channel.is_member and channel not in self._opening:
                self._members.join(handle, channel.name, window)
            if channel.name not in self._drained:
                self._fetch_at = 0.0

    def count_members(self, handle: ChannelHandle) -> None:
        if (channel := self._channels.get(handle)) is not None:
            with self._connection.calling() as backend:
                others = backend.has_other_consumers(channel.name)
            if others:
                self._handing_back[channel.name] = monotonic() + _HEAD_START_FOR
            handle.counted(others=others)

    def bind(self, handle: ChannelHandle, pattern: str, wanted: bool) -> None:
        if (channel := self._channels.get(handle)) is not None:
            own, *others = channel.declarations
            patterns = (*(p for p in own.patterns if p != pattern), *[pattern] * wanted)
            channel.declarations = [msgspec.structs.replace(own, patterns=patterns), *others]
            self._binding.append(channel)

    def close(self, handle: ChannelHandle, cause: Setback | None = None) -> None:
        if (channel := self._channels.pop(handle, None)) is not None:
            channel.cause = cause
            self._closing.append(channel)
            self._returned += channel.held.values() if channel.spec.dedicated else ()
            self._fetch_at, self._demand = 0.0, None

    def probe(self, answer: Callable[[float | None], None]) -> None:
        self._probes.append(answer)
        self._fetch_at = 0.0

    def notify(self) -> None:
        """Fetch at the next turn, since events may have arrived."""
        self._fetch_at, self._poll = 0.0, _FIRST_POLL

    def flush(self) -> None:
        """Pass on the settlements, and close what is closing."""
        if self._done or self._returned:
            done, returned, self._done, self._returned = self._done, self._returned, [], []
            with self._connection.calling() as backend:
                backend.settle(done, returned)
        while self._closing:
            channel = self._closing.pop()
            for name in () if channel.spec.dedicated else channel.sources:
                with self._connection.calling() as backend:
                    backend.delete(name)
            if channel.is_member:
                self._members.leave(channel.handle)
            elif channel.fence is not None and channel.spec.partition is not None:
                self._members.release(channel.handle, channel.spec.partition, channel.fence[1])
            channel.handle.ended(channel.cause)

    def turn(self) -> float:
        """Do all the work that is due. Returns the time of the next, on `time.monotonic`."""
        self.flush()
        self._declare()
        self.flush()
        while self.expected:
            heapq.heappush(self._times, self.expected.popleft())
        while self._times and self._times[0] <= monotonic():
            heapq.heappop(self._times)
            self.notify()
        if self._handing_back:
            self._give_head_start()
        if max(self._fetch_at, self._held_until) <= monotonic():
            self._held_until = 0.0
            self._answer_probes(self._fetch())
        fetch_at = max(self._fetch_at, self._held_until)
        dues = fetch_at, self._declare_at, self._share(), self._members.poll()
        return min(*dues, *self._times[:1])

    def abandon(self) -> None:
        """Answer the pending probes when the connection ends, so that nobody waits for them."""
        while self._probes:
            self._probes.pop()(0.0)

    def _give_head_start(self) -> None:
        """Put off a fetch that is due, unless the last one has left events behind."""
        now = monotonic()
        self._handing_back = {name: end for name, end in self._handing_back.items() if end > now}
        if self._fetch_at <= now and not self._drained.isdisjoint(self._handing_back):
            self._held_until = self._held_until or now + _HEAD_START

    def _declare(self) -> None:
        opening, binding, self._opening, self._binding = self._opening, self._binding, [], []
        channels = [one for one in (*opening, *binding) if one.handle in self._channels]
        if self._declare_at <= monotonic():
            channels, self._declare_at = [*self._channels.values()], monotonic() + _DECLARE_EVERY
        self._check_counts(channels)
        channels = [one for one in channels if one.handle in self._channels]
        queues: list[BackendQueue] = [queue for one in channels for queue in one.declarations]
        if queues:
            with self._connection.calling() as backend:
                backend.declare(queues)
        for channel in opening:
            if channel.spec.partitions is not None and channel.handle in self._channels:
                self._join(channel)
            if channel.cause is None:
                channel.handle.opened()
            self._fetch_at = 0.0
        for channel in binding:
            channel.handle.bound()

    def _check_counts(self, channels: list[_BackendChannel]) -> None:
        """Refuse the channels whose queues exist with another count of partitions."""
        own = [one for one in channels if one.spec.dedicated and one.declarations]
        for count in {one.spec.partitions for one in own}:
            alike = [one for one in own if one.spec.partitions == count]
            with self._connection.calling() as backend:
                if not isinstance(backend, PartitionLeases):
                    return
                found = backend.agree_on_counts({one.name: count for one in alike})
            for one in (one for one in alike if one.name in found):
                self.close(one.handle, Refusal(other_count(one.spec.name, found[one.name], count)))

    def _join(self, channel: _BackendChannel) -> None:
        if channel.is_member:
            self._members.join(channel.handle, channel.name, channel.window)
        elif channel.spec.partition is not None:
            if (token := self._members.acquire(channel.handle, channel.spec.partition)) is None:
                self.close(channel.handle, PartitionTaken("Another member has it."))
            else:
                channel.fence = self._database, token

    def _fetch(self) -> bool:
        """Claim events for the channels that have room. Returns whether there were any."""
        takers, wanted = self._demand = self._demand or self._measure_demand()
        found: dict[str, list[Claim]] = defaultdict(list)
        if wanted:
            with self._connection.calling() as backend:
                for claim in backend.fetch(wanted):
                    found[claim.queue].append(claim)
        self._drained = wanted.keys() - {n for n in found if len(found[n]) >= wanted[n]}
        for name, claims in found.items():
            self._demand = None
            _share_out(claims, takers[name])
        slowest = self._connection.backend.poll_interval
        self._poll = _FIRST_POLL if found else min(2 * self._poll, slowest)
        self._fetch_at = monotonic() + (self._poll if self._polls else slowest)
        return bool(found)

    def _measure_demand(self) -> tuple[dict[str, list[_BackendChannel]], dict[str, int]]:
        takers: dict[str, list[_BackendChannel]] = defaultdict(list)
        for channel in self._channels.values():
            for name in channel.sources if channel.room > 0 else ():
                takers[name].append(channel)
        return takers, {name: sum(one.room for one in each) for name, each in takers.items()}

    def _answer_probes(self, found: bool) -> None:
        if not self._probes:
            return
        dues = [0.0] * found
        for channel in () if found else self._channels.values():
            if channel.spec.consume and channel.room <= 0 and not channel.is_member:
                with self._connection.calling() as backend:
                    if backend.has_waiting(channel.name):
                        dues.append(0.0 if channel.window else math.inf)
        while self._probes:
            self._probes.pop()(min(dues, default=None))

    def _share(self) -> float:
        """Tell the channels that hold more than their windows if others could take the rest."""
        over = [one for one in self._channels.values() if one.window and one.room < 0]
        if over and self._share_at <= monotonic():
            self._share_at = monotonic() + _SHARE_EVERY
            for channel in (one for one in over if one.spec.dedicated):
                here = sum(one.name == channel.name for one in self._channels.values()) > 1
                with self._connection.calling() as backend:
                    if here or backend.has_other_consumers(channel.name):
                        channel.handle.shared()
        return self._share_at if over else math.inf


def _share_out(claims: list[Claim], channels: list[_BackendChannel]) -> None:
    """Give each channel of a queue an even share, if it has room. The last takes the rest."""
    channels.sort(key=lambda one: one.room)
    for left, channel in zip(range(len(channels), 0, -1), channels, strict=True):
        count = min(len(claims) // left, channel.room) if left > 1 else len(claims)
        if count > 0:
            channel.deliver(claims[:count])
            del claims[:count]
