"""What one member of a partitioned group knows of the others, and how it tells them of itself.

The broker says how many members there are, and each announces what it holds when that changes. If
the number differs from those that are known, a member asks all to announce themselves, and forgets
those that do not. So a group in which nothing changes publishes nothing.

A cluster goes on counting the members of a node that is down. So all are also asked while a
partition has no consumer, and those that stay silent for longer are forgotten whatever the count.
"""

from collections.abc import Callable

import msgspec

from actors.model import TOPIC, GroupMember, Message, Outgoing
from actors.partitions.ownership import assignment
from actors.promise import Promise
from actors.supervision._threads import Lock
from eventbus.transports.amqp._codec import AmqpEncoder
from eventbus.transports.amqp._connection import AmqpChannel, AmqpConnection, Listener
from eventbus.transports.amqp._frames import CloseReason

ROLL_CALL = 0.6
"""How many seconds the members get to answer."""
_SILENT_FOR = 3.0
_HANDED_OVER_FOR = 2.0
_LOCK_LOST_AFTER = 5.0
_GENERATIONS = 1000


class Announcement(msgspec.Struct, frozen=True):
    """What a member tells the others, as JSON. Members of other releases read it too."""

    member: str
    held: frozenset[int] = frozenset()
    active: bool = True
    asks: bool = False
    """Whether all others are to announce themselves."""
    leaves: bool = False
    generation: int = 0


class Roster:
    """The members of one group, as one of them knows them. It has no I/O, thread or clock."""

    def __init__(self, me: GroupMember, partitions: int) -> None:
        self.me = me
        self.generation = 0
        """Part of each lock's name. It rises when a lock has outlasted its owner."""
        self.complete = False
        """Whether all members have announced themselves, or have had long enough to."""
        self.unconsumed: int | None = None
        """A partition that this member does not hold, which had no consumer at the last check."""
        self._partitions = partitions
        self._others: dict[str, tuple[GroupMember, float]] = {}
        """The other members by name, each with the time of its last announcement."""
        self._count = 0
        self._differs_since: float | None = None
        self._owes_answer = False
        self._handed_over: dict[int, float] = {}
        self._refused_since: dict[int, float] = {}

    @property
    def members(self) -> list[GroupMember]:
        """All known members, this one included."""
        return [self.me, *(member for member, _ in self._others.values())]

    def announcement(self, *, asks: bool = False, leaves: bool = False) -> Announcement:
        """What this member has to say now."""
        self._owes_answer = False
        return Announcement(
            self.me.name, self.me.held, self.me.active, asks, leaves, self.generation
        )

    def hear(self, news: Announcement, now: float) -> bool:
        """Take an announcement. Returns whether it is a new member's, which is answered at once."""
        if news.member == self.me.name:
            return False
        is_new = news.member not in self._others and not news.leaves
        before, _ = self._others.pop(news.member, (GroupMember(news.member), now))
        self._handed_over.update(dict.fromkeys(before.held - news.held, now))
        for partition in news.held:
            self._refused_since.pop(partition, None)
            self._handed_over.pop(partition, None)  # Its new owner has promised nothing.
        if not news.leaves:
            self._others[news.member] = GroupMember(news.member, news.active, news.held), now
        self.generation = max(self.generation, news.generation % _GENERATIONS)
        self._owes_answer |= news.asks
        self.complete |= self._count == 1 + len(self._others)
        return is_new

    def counted(self, count: int, now: float) -> Announcement | None:
        """Take the broker's count of the members. Returns what to announce, if anything."""
        self._count = count
        if count == 1 + len(self._others) and self.unconsumed is None:
            self._differs_since, self.complete = None, True
        elif self._differs_since is None:
            self._differs_since = now
        elif now - self._differs_since >= ROLL_CALL:
            self.complete = True
            wait = ROLL_CALL if count <= len(self._others) else _SILENT_FOR
            if now - self._differs_since >= wait:
                heard = self._others.items()
                self._others = {name: one for name, one in heard if now - one[1] < wait}
        # If this member lacks its share, an announcement may have been lost.
        lacks = assignment(self._partitions, self.members)[self.me.name] - self.me.held
        asks = self._differs_since is not None or bool(lacks and self._others)
        return self.announcement(asks=asks) if asks or self._owes_answer else None

    def was_handed_over(self, partition: int, now: float) -> bool:
        """Whether a partition's last owner has just said that it starts no more calls for it."""
        return now - self._handed_over.get(partition, -_HANDED_OVER_FOR) < _HANDED_OVER_FOR

    def acquired(self, partition: int) -> None:
        """This member has a partition's lock."""
        self._refused_since.pop(partition, None)
        self.me = self.me._replace(held=self.me.held | {partition})

    def released(self, partition: int, now: float) -> None:
        """This member has freed a partition's lock."""
        self._handed_over[partition] = now
        self.me = self.me._replace(held=self.me.held - {partition})

    def refused(self, partition: int, now: float, *, consumed: bool) -> None:
        """The broker has refused a lock that no known member claims.

        If that lasts while the partition has no consumer, the lock is on a node that is down, and
        may stay until that is back. Then all go on to locks with other names.
        """
        if consumed:
            self._refused_since.pop(partition, None)
        elif now - self._refused_since.setdefault(partition, now) >= _LOCK_LOST_AFTER:
            self._refused_since.clear()
            self.generation = (self.generation + 1) % _GENERATIONS
            self._owes_answer = True


class Announcements(Listener):
    """Takes announcements from a bus's consuming connection to its publishing one. Thread-safe.

    A connection that publishes stands still during an alarm, so the one that consumes must not.
    """

    def __init__(self) -> None:
        self.wake: Callable[[], None] = lambda: None
        self.waiting: dict[tuple[str, str], Announcement] = {}
        """Each member's latest unsent announcement, by its exchange and the member's name."""
        self._lock = Lock()
        self._connection: AmqpConnection | None = None
        self._channel: AmqpChannel | None = None

    def put(self, exchange: str, announcement: Announcement) -> None:
        """Queue an announcement, from any thread."""
        with self._lock:
            self.waiting[exchange, announcement.member] = announcement
        self.wake()

    def publish(self, connection: AmqpConnection) -> None:
        """Write the queued announcements, on the thread of the publishing connection."""
        if self._channel is None or self._connection is not connection:
            self._connection, self._channel = connection, connection.open(self)
        if self._channel is None:
            return
        with self._lock:
            waiting, self.waiting = self.waiting, {}
        encoder = AmqpEncoder(self._channel.number, connection.login.frame_size)
        for (exchange, _), announcement in waiting.items():
            message = Message("", msgspec.json.encode(announcement), persist=False)
            outgoing = Outgoing(TOPIC, message, Promise())
            connection.out.extend(encoder.one(outgoing, exchange, "", mandatory=False, cache=False))

    def on_closed(self, reason: CloseReason | None) -> None:
        self._channel = None
