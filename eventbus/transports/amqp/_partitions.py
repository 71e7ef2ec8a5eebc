"""The consuming channels of a partitioned group: one for the member, and one for each partition.

A partition's lock is an exclusive queue, which lasts as long as the connection that declared it.
The broker may drop that connection before its member knows. So a member starts calls only for
`LEASE` seconds after it has asked something that the broker then answered. A new owner waits as
long before it delivers returned events, unless the last owner has announced the hand-over.
"""

import contextlib
import random
import secrets
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import msgspec
from pyrsistent import pmap

from actors.messages import ChannelHandle
from actors.model import EMPTY, Delivery, GroupMember, QueueSpec
from actors.ports import Outage, PartitionTaken
from actors.supervision import Ref
from actors.supervision._clock import monotonic
from eventbus.transports._amqp_common import forget_history
from eventbus.transports._members import new_member_name
from eventbus.transports.amqp import _frames
from eventbus.transports.amqp._consumer import AmqpConsumer
from eventbus.transports.amqp._frames import CloseReason
from eventbus.transports.amqp._roster import Announcement, Announcements, Roster
from eventbus.transports.amqp._router import PartitionRouter
from eventbus.transports.amqp._session import AmqpSession, JobResult
from eventbus.transports.amqp._sorting import LOOK_EVERY, SortingConsumer
from eventbus.transports.amqp._topology import Layout

LEASE = 1.5
_RENEW_EVERY = 0.2
_SAMPLE_EVERY = 0.5
_LONGEST_WAIT_FOR_CONSUMERS = 5.0
_ANNOUNCEMENT_QUEUE_ARGUMENTS = {"x-max-length": 10_000}


class PartitionedGroups:
    """Makes the consumers of the partitioned groups on one connection, and ties them together."""

    def __init__(self, session: AmqpSession, announcements: Announcements) -> None:
        self.announcements = announcements
        self.members: dict[Ref | None, MemberConsumer] = {}
        self.locked: set[str] = set()
        """The queues whose locks this connection has or asks for. The broker would grant them
        again to another member on the same connection."""
        self._session = session

    def consumer(
        self, handle: ChannelHandle, spec: QueueSpec, on_queue: Callable[[QueueSpec, Layout], None]
    ) -> AmqpConsumer:
        """The consumer for a member, or for one of its partitions."""
        kind = MemberConsumer if spec.partition is None else PartitionConsumer
        return kind(self, self._session, handle, spec, on_queue)


class MemberConsumer(AmqpConsumer):
    """Declares the group, counts as one of its members, and hears of the others."""

    def __init__(self, groups: PartitionedGroups, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._groups = groups
        self._router = cast(PartitionRouter, self.layout.router)
        self.roster = Roster(
            GroupMember(new_member_name(), self.window > 0), self._router.partitions
        )
        self._announcement_queue = self._session.topology.prefix + secrets.token_hex(16)
        self._lease_ends = 0.0
        groups.members[self.handle.channel] = self

    def resize(self, window: int) -> None:
        if self.roster.me.active != (window > 0):
            self.roster.me = self.roster.me._replace(active=window > 0)
            self.changed()

    def probe(self, answer: Callable[[float | None], None]) -> None:
        answer(None)

    def changed(self) -> None:
        """Tell the other members, and this one's Channel, what it holds now."""
        if self.is_open:
            self._announce(self.roster.announcement())
            self._report()

    def _consume(self) -> None:
        if (channel := self._session.connection.open(self)) is None:
            self.close(self._no_channel())
            return
        self._channel = channel
        calls = [
            _frames.declare_queue(
                self._announcement_queue, _ANNOUNCEMENT_QUEUE_ARGUMENTS, exclusive=True
            ),
            _frames.bind_queue(self._announcement_queue, self._router.members, "", EMPTY),
            _frames.consume(self._announcement_queue, "announcements", EMPTY, acks=False),
            _frames.consume(self._router.members, "member", EMPTY),
        ]
        channel.call(calls, self._on_opened)

    def _on_opened(self, replies: list[bytes]) -> None:
        super()._on_opened(replies)
        self._renew()
        if self.handle.capabilities.counts_returns:
            self._sample_partition()

    def _renew(self) -> None:
        if self.is_open and self._channel is not None:
            count = _frames.find_queue(self._router.members)
            self._channel.call([count], partial(self._on_counted, monotonic()))

    def _on_counted(self, asked: float, replies: list[bytes]) -> None:
        # This member is a consumer itself, so 0 only means that a quorum queue has no leader.
        if count := _frames.consumer_count(replies[0]):
            self._lease_ends = asked + LEASE
            if announcement := self.roster.counted(count, monotonic()):
                self._announce(announcement)
            self._report()
        self._session.after(asked + _RENEW_EVERY - monotonic(), self._renew)

    def _sample_partition(self) -> None:
        """Check that some other member's partition has a consumer. If not, check it again next."""
        roster = self.roster
        others = [*set(range(self._router.partitions)) - roster.me.held]
        if not self.is_open:
            return
        if not (others and roster.me.active and len(roster.members) > 1):
            roster.unconsumed = None
            self._session.after(_SAMPLE_EVERY, self._sample_partition)
            return
        partition = roster.unconsumed if roster.unconsumed in others else random.choice(others)

        def on_looked(result: JobResult) -> None:
            roster.unconsumed = partition if _has_no_consumer(result) else None
            self._session.after(_SAMPLE_EVERY, self._sample_partition)

        self._session.ask([_frames.find_queue(self._router.queue(partition))], on_looked)

    def _announce(self, announcement: Announcement) -> None:
        # A lone member has nobody to tell, and a member that joins will ask.
        if announcement.asks or len(self.roster.members) > 1:
            self._groups.announcements.put(self._router.members, announcement)

    def _report(self) -> None:
        if self.roster.complete and self.is_open:
            self.handle.members(self.roster.me.name, self.roster.members, self._lease_ends)

    def _clean_up(self) -> None:
        self._groups.members.pop(self.handle.channel, None)
        self._announce(self.roster.announcement(leaves=True))
        self._session.ask([_frames.delete_queue(self._announcement_queue)], self._end)

    def on_bulk(self, data: bytes, at: int) -> int:
        return at

    def on_content(self, method: bytes, properties: bytes, body: bytes) -> None:
        with contextlib.suppress(ValueError, RecursionError):  # Ignore other clients' messages.
            news = msgspec.json.decode(body, type=Announcement)
            if self.roster.hear(news, monotonic()):
                self._announce(self.roster.announcement())
            self._report()


class PartitionConsumer(SortingConsumer):
    """Takes a partition's lock, waits until no earlier owner has a consumer, and consumes it.

    Returned events are gathered, and held until their last owner has stopped.
    """

    def __init__(self, groups: PartitionedGroups, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._groups = groups
        self._router = cast(PartitionRouter, self.layout.router)
        self._partition = cast(int, self.spec.partition)
        self._member = groups.members.get(self.handle.member)
        self._lock_name: str | None = None
        self._locked_at = 0.0
        self._reserved = False
        self._wanted = max(self.window, 1)
        self._expected = 0

    def open(self) -> None:
        if self._member is None or self.layout.queue in self._groups.locked:
            self._declaring = False
            self.close(PartitionTaken("Another member on this connection has it."))
            return
        self._groups.locked.add(self.layout.queue)
        self._reserved = True
        name = self._router.lock(self._partition, self._member.roster.generation)
        take = _frames.declare_queue(name, EMPTY, exclusive=True)
        self._session.ask([take], partial(self._on_locked, self._member, name))

    def resize(self, window: int) -> None:
        """Resize, but keep consuming at 0: a quorum queue would reorder what it takes back."""
        self.window, self._wanted = window, window or self._wanted
        if self._window and self._gathered is None and window:
            self._window.resize(window)

    def _on_locked(self, member: MemberConsumer, name: str, result: JobResult) -> None:
        if not isinstance(result, CloseReason):
            self._lock_name, self._locked_at = name, monotonic()
            member.roster.acquired(self._partition)
            member.changed()
            super().open()
        elif result.is_locked() or result.is_not_found():
            look = _frames.find_queue(self.layout.queue)
            self._session.ask([look], partial(self._on_refused, member, result))
        else:
            self._on_declared(result)

    def _on_refused(self, member: MemberConsumer, why: CloseReason, looked: JobResult) -> None:
        member.roster.refused(self._partition, monotonic(), consumed=not _has_no_consumer(looked))
        self._cause = self._cause if self._closing else PartitionTaken(why.text)
        self._declaring, self._closing = False, True
        self._clean_up()

    def _consume(self) -> None:
        if not self._closing:
            self._session.ask([_frames.find_queue(self.layout.queue)], self._on_looked)

    def _on_looked(self, result: JobResult) -> None:
        if self._closing:
            return
        if isinstance(result, CloseReason):
            self.close(self._setback(result))
        elif not _frames.consumer_count(result[0]):
            self._expected = _frames.ready_count(result)
            # A quorum queue that has no leader says that it is empty.
            may_hold = self._expected or self.handle.capabilities.counts_returns
            self._gathered = [] if may_hold else None
            window, self.window = self.window, self._wanted
            super()._consume()
            self.window = window
        elif monotonic() - self._locked_at < _LONGEST_WAIT_FOR_CONSUMERS:
            self._session.after(LOOK_EVERY, self._consume)
        else:
            why = f"{self.layout.queue!r} has a consumer that is no member of the group. Stop that."
            self.close(Outage(why))

    def _on_opened(self, replies: list[bytes]) -> None:
        if self._gathered is None:
            super()._on_opened(replies)
        else:
            self._watch_gathering()

    def _has_all(self, gathered: list[Delivery]) -> bool:
        return 0 < self._expected <= len(gathered) or super()._has_all(gathered)

    def _on_gathered(self, gathered: list[Delivery]) -> None:
        returned = bool(gathered) and gathered[0].redelivered
        roster = cast(MemberConsumer, self._member).roster
        if not returned or roster.was_handed_over(self._partition, self._locked_at):
            self._finish_gathering(gathered)
        else:
            wait = self._locked_at + LEASE - monotonic()
            self._session.after(wait, partial(self._finish_gathering, gathered))

    def _finish_gathering(self, gathered: list[Delivery]) -> None:
        if self._closing or self._window is None:
            return
        super()._on_gathered(gathered)
        self._window.resize(self._wanted)
        super()._on_opened([])

    def _deliver(self, batch: list[Delivery]) -> None:
        if self._gathered is None:
            router = self._router.exchange
            batch = [_without_forwarding(one) if one.exchange == router else one for one in batch]
        super()._deliver(batch)

    def _clean_up(self) -> None:
        calls = [_frames.delete_queue(self._lock_name)] if self._lock_name else []
        self._session.ask(calls, self._on_unlocked)

    def _on_unlocked(self, _: JobResult) -> None:
        if self._reserved:
            self._groups.locked.discard(self.layout.queue)
        if self._lock_name is not None and self._member is not None:
            self._member.roster.released(self._partition, monotonic())
            self._member.changed()
        self._lock_name, self._reserved = None, False
        self._end()


def _has_no_consumer(looked: JobResult) -> bool:
    return not (isinstance(looked, CloseReason) or _frames.consumer_count(looked[0]))


def _without_forwarding(delivery: Delivery) -> Delivery:
    """A delivery without the traces of having been passed on by the queue with the group's name."""
    forget_history(headers := dict(delivery.message.headers.items()))
    message = delivery.message._replace(headers=pmap(headers) if headers else EMPTY)
    return delivery._replace(message=message, exchange="")
