"""The members of partitioned groups on one backend. Only the bus's own databases have those."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import cast

from actors.messages import ChannelHandle
from actors.model import GroupMember
from actors.ports import Outage
from actors.supervision import Ref
from actors.supervision._clock import monotonic
from eventbus.transports._members import new_member_name
from eventbus.transports.backend._connection import BackendConnection

_POLL_INTERVAL = 0.2


class PartitionLeases(ABC):
    """What a `Backend` needs for partitions. Its members and leases end when it closes or dies."""

    alive_until = math.inf
    """Before this time on `time.monotonic`, no other backend takes this one for dead."""

    @abstractmethod
    def agree_on_counts(self, wanted: Mapping[str, int | None]) -> Mapping[str, int | None]:
        """Create missing partitioned queues. Returns the stored counts that are not as wanted."""

    @abstractmethod
    def set_member(self, queue: str, name: str, *, active: bool | None) -> None:
        """Add or change a member of a queue, or with None remove it."""

    @abstractmethod
    def members(self, queues: Collection[str]) -> Mapping[str, list[GroupMember]]:
        """The members of each of these queues."""

    @abstractmethod
    def acquire(self, queue: str, partition: int, name: str) -> str | None:
        """Lease a partition to a member. Returns the lease's token, or None if it is taken."""

    @abstractmethod
    def release(self, token: str) -> None:
        """End a lease, once all that was claimed under it is settled."""


@dataclass
class _LocalMember:
    handle: ChannelHandle
    queue: str
    member: GroupMember


class BackendMembers:
    """Registers one connection's group members, and tells each who else is in its group."""

    def __init__(self, connection: BackendConnection) -> None:
        self._connection = connection
        self._leases = cast(PartitionLeases, connection.backend)
        self._joined: dict[Ref | None, _LocalMember] = {}
        self._poll_at = math.inf

    def join(self, handle: ChannelHandle, queue: str, window: int) -> None:
        """Add a member, or change one. It takes a share unless its window is 0."""
        new = _LocalMember(handle, queue, GroupMember(new_member_name(), active=not window))
        joined = self._joined.setdefault(handle.channel, new)
        if joined.member.active != (window > 0):
            joined.member, self._poll_at = joined.member._replace(active=window > 0), 0.0
            with self._connection.calling():
                self._leases.set_member(queue, joined.member.name, active=window > 0)

    def leave(self, handle: ChannelHandle) -> None:
        """Remove a member, if it has joined."""
        if (joined := self._joined.pop(handle.channel, None)) is not None:
            self._poll_at = 0.0
            with self._connection.calling():
                self._leases.set_member(joined.queue, joined.member.name, active=None)

    def acquire(self, handle: ChannelHandle, partition: int) -> str | None:
        """Lease a partition for its channel. Returns the token, or None if it is taken."""
        if (joined := self._joined.get(handle.member)) is None:
            return None
        with self._connection.calling():
            token = self._leases.acquire(joined.queue, partition, joined.member.name)
        if token is not None:
            joined.member = joined.member._replace(held=joined.member.held | {partition})
        self._poll_at = 0.0
        return token

    def release(self, handle: ChannelHandle, partition: int, token: str) -> None:
        """End the lease of a partition's channel."""
        with self._connection.calling():
            self._leases.release(token)
        if (joined := self._joined.get(handle.member)) is not None:
            joined.member = joined.member._replace(held=joined.member.held - {partition})
        self._poll_at = 0.0

    def poll(self) -> float:
        """Send each member its group's members, if that is due. Returns the next poll's time."""
        if not self._joined:
            return math.inf
        if self._poll_at <= monotonic():
            self._poll_at = monotonic() + _POLL_INTERVAL
            with self._connection.calling():
                found = self._leases.members({one.queue for one in self._joined.values()})
            for one in self._joined.values():
                if one.member not in (members := found.get(one.queue, [])):
                    raise Outage("The others took this member for dead, and have its partitions.")
                one.handle.members(one.member.name, members, self._leases.alive_until)
        return self._poll_at
