"""Keeps the prefetch of one channel at the window that its subscription asks for.

RabbitMQ fixes a consumer's prefetch when it starts, and 4.3 refuses a channel's global prefetch.
So the window changes by cancelling the consumer, and starting one for the room that is left beside
what earlier consumers hold. Three kinds of queue need more care:

- A quorum queue takes back what is on its way to a cancelled consumer, and hands it out again out
  of order. So its consumer is cancelled when it is full, or else when no event waits. With keys,
  only a pause is worth the risk that one has just come.
- A single-active-consumer queue would pass to another client. So its window never changes.
- A private queue would get back what `consumer_timeout` finds unsettled, though the subscription
  keeps that. So what is held for long is acked early, and goes on counting towards the window.
"""

import bisect
import enum
import itertools
import logging
from collections.abc import Callable
from functools import partial

from actors.messages import Acks, ChannelHandle
from actors.model import QueueSpec
from actors.supervision._clock import monotonic
from eventbus.transports.amqp import _frames
from eventbus.transports.amqp._connection import AmqpChannel
from eventbus.transports.amqp._frames import AmqpCall
from eventbus.transports.amqp._session import AmqpSession
from eventbus.transports.amqp._topology import Layout

log = logging.getLogger("eventbus")

_REVIEW_EVERY = 0.25
_LATE_REVIEWS = 12
"""The broker is late after so many reviews. With the 5 s that a stall takes, that is under 10 s."""
_GRACE = 0.5
"""How long a quorum queue's consumer is kept after a pause, and how long the next consumer waits
for the events that the queue took back."""
_FIXED_WINDOW = 100
_FIXED_MANUAL_WINDOW = 1000
"""An application that settles by hand may need many events before it settles any."""
_EXACT_REFILLS = 2
"""After this many refills a consumer gets more than the room, or a backlog would cause many."""
_MOST_EXCESS = 1000
"""How much more. An ack that skips thousands of held events is slow in the broker, and deliveries
wait there behind all acks. So few events must be in flight beside the held ones."""
_MANY_HELD = 1000
"""Acks that skip more events than this can take the broker seconds, so they are watched."""
_LEAST_FETCH = 32
_MOST_HOLDERS = 30
_MANY_HOLDERS = 24
"""With so many, a consumer gets the whole window, to end the refills. See `_too_many_holders`."""
_MANY_REQUEUES = 16
"""Behind 32 unapplied settlements a quorum queue's channel holds back the next, and a close drops
those. So when a subscription ends, its last acks must not follow many requeues."""
_POSTPONE_FOR = 0.25
_STAYS_NARROW = (
    "%r has a single active consumer, so its prefetch stays at %d. If that is slow, give the "
    "subscription a larger prefetch."
)


class _Dispatch(enum.Enum):
    """How a queue distributes its events among its consumers."""

    ROUND_ROBIN = enum.auto()
    SINGLE_ACTIVE = enum.auto()
    UNKNOWN = enum.auto()


class Unsettled:
    """The tags of one channel that are not settled. Acks in order cost nothing for each tag."""

    def __init__(self) -> None:
        self.last = 0
        """The latest delivery's tag."""
        self.earlier: set[int] = set()
        """The unsettled tags of cancelled consumers."""
        self._open: set[int] = set()
        self._listed = 0
        """The tags after this one are all unsettled, and are in neither set."""
        self._through = 0
        self._ends: list[int] = []
        """The last tag of each cancelled consumer that may hold some."""

    def __len__(self) -> int:
        return len(self.earlier) + len(self._open) + self.last - self._listed

    def remove(self, acks: Acks) -> None:
        """Remove the tags that these acks settle."""
        if acks.through > self._through:
            for tags in filter(None, (self.earlier, self._open)):
                tags.difference_update(range(self._through, min(acks.through, self._listed) + 1))
            self._through, self._listed = acks.through, max(acks.through, self._listed)
        if settled := acks.singles + acks.requeues + acks.rejects:
            self._list(max(settled))
            self._open.difference_update(settled)
            self.earlier.difference_update(settled)

    def retire(self) -> None:
        """Move all unsettled tags to `earlier`, since their consumer is cancelled."""
        self._ends = [*self.holders(), self.last]
        self._list(self.last)
        self.earlier |= self._open
        self._open.clear()

    def holders(self) -> list[int]:
        """The last tag of each cancelled consumer that still holds any."""
        ends = self._ends
        return sorted({ends[bisect.bisect_left(ends, tag)] for tag in self.earlier})

    def up_to(self, last: int) -> set[int]:
        """The unsettled tags that a multiple ack of `last` would settle."""
        self._list(last)
        return {tag for tag in itertools.chain(self._open, self.earlier) if tag <= last}

    def any_in(self, after: int, last: int) -> bool:
        """Whether any tag above `after`, and up to `last`, is unsettled."""
        listed = itertools.chain(self._open, self.earlier)
        return max(after, self._listed) < last or any(after < tag <= last for tag in listed)

    def _list(self, last: int) -> None:
        self._open.update(range(self._listed + 1, last + 1))
        self._listed = max(self._listed, last)


class Window:
    """Starts and cancels the consumers of one queue on one channel, and passes on its acks."""

    def __init__(
        self,
        session: AmqpSession,
        channel: AmqpChannel,
        handle: ChannelHandle,
        spec: QueueSpec,
        layout: Layout,
        send: Callable[[Acks], None],
    ) -> None:
        self.size = 0
        """How many unsettled deliveries the channel is to take."""
        self.granted = 0
        """The prefetch of the consumer that the broker has; 0 if it has none."""
        self.quorum = handle.capabilities.counts_returns
        self.more_returned = False
        """Whether the queue may have events that were handed back to it."""
        self._session, self._channel, self._handle, self._send = session, channel, handle, send
        self._spec, self._queue, self._private = spec, layout.queue, layout.private
        self._keyed = spec.dedicated and handle.capabilities.keyed
        self._is_partition = spec.partition is not None
        """A partition has no other consumer, and this one has fetched all that was handed back."""
        self._dispatch = _Dispatch.ROUND_ROBIN
        if spec.arguments.get("x-single-active-consumer") and not spec.dead:
            self._dispatch = _Dispatch.SINGLE_ACTIVE
        elif not (session.topology.declares(layout) or spec.dead or self._is_partition):
            self._dispatch = _Dispatch.UNKNOWN
        self._unsettled = Unsettled()
        self._consumers: list[str] = []
        self._started = 0
        self._sized_for = 0
        """What `size` was when the present consumer started."""
        self._refills = 0
        """How often the consumer was replaced at this size, as earlier ones made room."""
        self._busy = 0
        """How many changes of consumer the broker has yet to answer."""
        self._ending = self._reviewing = self._tried_second = False
        self._withheld: list[Acks] | None = None
        """The settlements that wait while a second consumer is tried."""
        self._postponed: tuple[int, ...] = ()
        """Requeues that wait a moment for the channel's close, which makes them needless."""
        self._grace_ends = 0.0
        self._reviewed = self._acked_early = 0
        """The latest tag at the last review, and the latest that was acked early."""
        self._skipped_many = False
        """Whether slow acks have been sent, with no call behind them yet."""
        self._heard = 0
        """How many replies and deliveries had come by the last review."""
        self._silent_reviews = 0
        """How many reviews in a row have found a call unanswered, and nothing new."""

    def resize(self, size: int) -> None:
        """Do as `ConnectionDriver.resize` says."""
        if self.quorum and self.size and self.granted and not size:
            self._grace_ends = monotonic() + _GRACE
        self.size, self._refills = size, 0
        self._adjust()
        self._review_soon()

    def delivered(self, last: int) -> None:
        """Note that deliveries have come, up to this tag."""
        self._unsettled.last = last
        self._adjust()
        self._review_soon()

    def settle(self, acks: Acks) -> None:
        """Send settlements to the broker, except for the tags that were acked early."""
        if self._withheld is not None:
            self._withheld.append(acks)
            return
        many = self.quorum and not self.size and len(acks.requeues) > _MANY_REQUEUES
        if many or (acks.requeues and self._postponed):  # Later ones must not overtake.
            self._postponed += acks.requeues
            self._session.after(_POSTPONE_FOR, self._requeue_postponed)
            acks = acks._replace(requeues=())
        if self._postponed and acks.through > min(self._postponed):  # It would ack them too.
            acked = self._unsettled.up_to(acks.through).difference(self._postponed, acks.rejects)
            acks = acks._replace(through=0, singles=(*sorted(acked), *acks.singles))
        self._pass_on(acks)

    def count(self, queues: list[str], done: Callable[[int, int], None]) -> None:
        """Give `done` the counts of ready events and consumers, after the deliveries under way.

        A queue that may not be looked up is taken to be empty, and to have no other consumer.
        """
        if self._channel.closing:
            return
        if self._queue in self._session.topology.uncountable:
            self._channel.call([_frames.SYNC], lambda _: done(0, self.own_consumers or 0))
            return
        calls = [_frames.find_queue(name) for name in queues]

        # A channel answers before it passes on what the queue gave it meanwhile, so ask twice.
        def finish(first: list[bytes], second: list[bytes]) -> None:
            done(_frames.ready_count(first + second), _frames.consumer_count(second[0]))

        self._channel.call(calls, lambda first: self._channel.call(calls, partial(finish, first)))

    def close(self) -> None:
        """Close the channel, so that what is unsettled goes back in order.

        A quorum queue puts that behind what was handed back earlier, so first fetch all of that.
        """
        self._ending = True
        if self._withheld is not None:  # The trial of a second consumer calls this again.
            return

        def fetch(before: int, ready: int, _: int) -> None:
            last = self._unsettled.last
            # What a cancelled consumer has just handed back may not be counted yet.
            waiting = ready or not (before or self.granted)
            if not (waiting and self.more_returned and self._unsettled and last > before):
                self._channel.close()
                return
            self._channel.call(self._consume(max(len(self._unsettled) // 4, _LEAST_FETCH)))
            self.count([self._queue], partial(fetch, last))

        if self._keyed and self._keeps_order and self._started and not self._is_partition:
            self.count([self._queue], partial(fetch, 0))
        else:
            self._channel.close()

    @property
    def own_consumers(self) -> int | None:
        """How many of the queue's consumers are this channel's. None while that changes."""
        # A quorum queue counts a cancelled consumer until all that it holds is settled.
        own = len(self._consumers) + self.quorum * len(self._unsettled.holders())
        return None if self._busy else own

    @property
    def is_fixed(self) -> bool:
        """Whether the window is known not to grow, as the queue has a single active consumer."""
        return self._dispatch is _Dispatch.SINGLE_ACTIVE

    @property
    def _keeps_order(self) -> bool:
        """Whether to guard against a cancel that reorders events.

        True for a quorum queue, and for a keyed subscription's queue that may be one.
        """
        return self.quorum or not self._handle.capabilities.requeue

    @property
    def _full(self) -> bool:
        """Whether nothing can be on its way to the present consumer."""
        return len(self._unsettled) - len(self._unsettled.earlier) >= self.granted

    def _requeue_postponed(self) -> None:
        requeues, self._postponed = self._postponed, ()
        if requeues and not self._channel.closing:
            self._pass_on(Acks(requeues, (), 0, ()))

    def _pass_on(self, acks: Acks) -> None:
        if acks.requeues and self._too_wide():
            self._cancel()  # Otherwise the requeued events would come straight back.
        self._unsettled.remove(acks)
        if acks.singles and len(self._unsettled) > _MANY_HELD:
            self._skipped_many = True
            self._review_soon()
        if early := self._acked_early:
            requeues, rejects, singles = (
                tuple(tag for tag in tags if tag > early)
                for tags in (acks.requeues, acks.rejects, acks.singles)
            )
            acks = Acks(requeues, rejects, acks.through if acks.through > early else 0, singles)
        self._send(acks)
        self._adjust()

    def _adjust(self) -> None:
        """Take the next step towards `size`, if one is needed and safe now."""
        if self.size == self._sized_for == self.granted or self._busy:
            return
        if self._ending or self._channel.closing:
            return
        earlier = len(self._unsettled.earlier)
        room = self.size - earlier
        if not self.granted:
            # The next owner of a partition tells by its consumers that it has events out.
            if (room > 0 or self._is_partition) and monotonic() >= self._grace_ends:
                self._start(max(room, 1))
        elif not self.size:
            if self._too_wide() and (self._full or not self._keeps_order):
                self._cancel()
        elif self._dispatch is _Dispatch.UNKNOWN:
            if self.size != self.granted and self._full and not self._tried_second:
                self._try_second_consumer()
        elif self._dispatch is _Dispatch.ROUND_ROBIN and (self._full or not self._keeps_order):
            refill = self.size == self._sized_for
            has_room = room >= 2 * self.granted or (self._full and room > self.granted)
            if (not refill or has_room or not earlier) and not self._too_many_holders():
                self._refills += refill
                self._replace() if self._is_partition and self.quorum else self._cancel()

    def _replace(self) -> None:
        """Start the next consumer before cancelling one that is full.

        When a lost node returns, a queue with no other consumer sends events to the node's old one.
        """
        cancels = [_frames.cancel(tag) for tag in reversed(self._consumers)]
        self._consumers = []
        self._unsettled.retire()
        self._start(max(self.size - len(self._unsettled.earlier), 1), *cancels)

    def _too_many_holders(self) -> bool:
        """A quorum queue takes back in order only what at most 32 consumers hold."""
        return (
            self._is_partition and self.quorum and len(self._unsettled.holders()) >= _MOST_HOLDERS
        )

    def _too_wide(self) -> bool:
        """Whether the consumer takes more than is wanted, and may be cancelled for that."""
        if self.size >= self.granted:
            return False
        if self._dispatch is _Dispatch.ROUND_ROBIN:
            return True
        # Only for a pause, and not if another client could overtake the keys that it holds.
        holds_keys = self._dispatch is _Dispatch.SINGLE_ACTIVE and self._keyed and self._unsettled
        return not (self.size or holds_keys)

    def _start(self, room: int, *then: AmqpCall) -> None:
        if self._dispatch is _Dispatch.SINGLE_ACTIVE:
            fixed = _FIXED_MANUAL_WINDOW if self._handle.capabilities.manual else _FIXED_WINDOW
            room = max(self.size, min(fixed, self._spec.prefetch))
            self._handle.capped(room)
        elif self._dispatch is _Dispatch.UNKNOWN:
            # It cannot shrink before there is a backlog, so only a given prefetch starts wide.
            room = self.size if self.size == self._spec.prefetch else min(self.size, _FIXED_WINDOW)
        elif self._refills > _EXACT_REFILLS:
            many = self.quorum and len(self._unsettled.holders()) >= _MANY_HOLDERS
            room = self.size if many else min(self.size, room + _MOST_EXCESS)
        self.granted, self._sized_for = room, self.size
        self._call([*self._consume(room), *then])

    def _consume(self, prefetch: int) -> list[AmqpCall]:
        # A quorum queue of RabbitMQ 3 takes back a channel's events in the order of these tags.
        self._started += 1
        self._consumers.append(tag := f"{len(str(self._started)):x}{self._started}")
        # A reply consumer outranks that of a lost connection which the broker has not missed yet.
        # Others name the usual priority, since only a stream refuses that.
        priority = self._session.topology.next_priority() if self._spec.kind == "replies" else 0
        return [_frames.qos(prefetch), _frames.consume(self._queue, tag, {"x-priority": priority})]

    def _cancel(self) -> None:
        takes_back = self._keeps_order and not self._full

        def on_cancelled() -> None:
            self._unsettled.retire()
            self.more_returned |= takes_back

        self._grace_ends = monotonic() + _GRACE if takes_back and self.quorum else 0.0
        self._review_soon()
        # The next consumer waits for the reply, or it could be given later events first.
        calls = [_frames.cancel(tag) for tag in reversed(self._consumers)]
        self.granted, self._consumers = 0, []
        self._call(calls, on_cancelled)

    def _call(self, calls: list[AmqpCall], then: Callable[[], None] = lambda: None) -> None:
        def done(_: list[bytes]) -> None:
            then()
            self._busy -= 1
            self._adjust()

        self._busy += 1
        self._channel.call(calls, done)

    def _try_second_consumer(self) -> None:
        """Find out whether the queue has a single active consumer, by starting a second one.

        No ack goes out meanwhile, so the first consumer stays full.
        """

        def on_backlog(ready: int, _: int) -> None:
            if ready and not self._ending:
                self._channel.call(self._consume(1))
                self.count([self._queue], partial(on_result, False))
            else:
                finish()

        def on_result(waited: bool, ready: int, consumers: int) -> None:
            if len(self._unsettled) - len(self._unsettled.earlier) > self.granted:
                self._dispatch = _Dispatch.ROUND_ROBIN
                self._cancel()
            elif not waited:  # In a cluster, a delivery can lag behind the count.
                again = partial(self.count, [self._queue], partial(on_result, True))
                self._session.after(_REVIEW_EVERY, again)
                return
            elif ready and (consumers == 2 or self._handle.capabilities.manual):
                # Two consumers mean a classic queue on which no other client waits.
                self._dispatch = _Dispatch.SINGLE_ACTIVE
                self._cancel()
            else:
                self._channel.call([_frames.cancel(self._consumers.pop())])
                if ready:
                    self._dispatch = _Dispatch.SINGLE_ACTIVE
                    self._handle.capped(self.granted)
                    log.warning(_STAYS_NARROW, self._queue, self.granted)
            finish()

        def finish() -> None:
            withheld, self._withheld = self._withheld or [], None
            self._busy -= 1
            for acks in withheld:
                self.settle(acks)
            self.close() if self._ending else self._adjust()

        self._busy, self._tried_second, self._withheld = 1, True, []
        self.count([self._queue], on_backlog)

    def _review_soon(self) -> None:
        if not self._reviewing:
            self._reviewing = True
            self._session.after(_REVIEW_EVERY, self._review)

    def _review(self) -> None:
        """Take the steps that wait for time to pass. The timer runs only while there may be any."""
        self._reviewing = self._tried_second = False
        if self._ending or self._channel.closing:
            return
        unsettled, reviewed, self._reviewed = self._unsettled, self._reviewed, self._unsettled.last
        self._watch_broker()
        self._adjust()
        surplus = 0 < self.size < len(unsettled) and not self._is_partition
        pausing = not self.size and self._too_wide()
        if self._private and not self._busy and unsettled.any_in(self._acked_early, reviewed):
            self._ack_early()
        elif self._spec.dedicated and not self._busy and (surplus or pausing):
            self.count([self._queue], self._on_counted)
        unacked = self._private and unsettled.any_in(self._acked_early, unsettled.last)
        waiting = bool(self.size and not self.granted and self._grace_ends)
        untried = (
            self._dispatch is _Dispatch.UNKNOWN and self.size > self.granted > 0 and self._full
        )
        if unacked or pausing or waiting or untried or (surplus and not self._private):
            self._review_soon()

    def _watch_broker(self) -> None:
        """Report whether the broker is late. Acks have no reply, so a call follows slow ones."""
        channel, was_late = self._channel, self._silent_reviews >= _LATE_REVIEWS
        heard, self._heard = self._heard, channel.replies + self._unsettled.last
        silent = channel.awaits_reply and heard == self._heard
        self._silent_reviews = self._silent_reviews + 1 if silent else 0
        if (late := self._silent_reviews >= _LATE_REVIEWS) != was_late:
            self._handle.behind(late)
        if self._skipped_many and not channel.awaits_reply:
            self._skipped_many = False
            channel.call([_frames.SYNC])
        if channel.awaits_reply:
            self._review_soon()

    def _on_counted(self, ready: int, consumers: int) -> None:
        if (own := self.own_consumers) is None or self._ending:
            return
        if consumers > own and self.size and self._dispatch is not _Dispatch.SINGLE_ACTIVE:
            self._handle.shared()
        if self._keyed and self.size:
            return  # An event that the queue took back would be first if the channel were lost.
        if self._too_wide() and not ready and monotonic() >= self._grace_ends:
            self._cancel()

    def _ack_early(self) -> None:
        if self.granted:
            self._cancel()
        self._unsettled.retire()
        self._acked_early, self._refills = max(self._unsettled.earlier), 0
        self._send(Acks((), (), self._acked_early, ()))
