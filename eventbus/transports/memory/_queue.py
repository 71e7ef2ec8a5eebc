"""A queue: its limits and overflow, and the dispatch and settlement of its events.

All of it is used under the monitor's lock, except where `MemoryProducer.offer` appends an event.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, count, repeat
from typing import TYPE_CHECKING

from actors.headers import as_dead
from actors.messages import Acks, ChannelHandle
from actors.model import DeadLetterCause, Delivery, Message, QueueSpec
from actors.ports import EVENT_BYTES, UNBOUNDED
from actors.store import QueueStatistics
from actors.supervision._clock import monotonic
from eventbus.transports.memory._backlog import MemoryBacklog, ParkedRetries, StoredQueue, body_size
from eventbus.transports.memory._consumer import MemoryConsumer, Numbered
from eventbus.transports.memory._journal import Journal, Monitor

if TYPE_CHECKING:
    from eventbus.transports.memory._partitions import MemoryPartitions

LIVE, DEAD, RETRY, CRASHES = "queue:", "dead:", "retry:", "crashes:"
"""What the names of stored queues start with. They are in store files, so they never change."""

_DEFAULT_LIMIT = 10_000
_HANDLER_WAIT = 2.0
"""How long the default bound in bytes blocks a handler's publish while the queue settles nothing.
The wait must end, since the queue may be waiting for that very handler."""
_SHARE_EVERY = 0.5
"""The seconds between reports to a channel that it holds more than its window."""
_OVERFLOWED = -1
"""The sequence number of an event that is delivered only to become a dead letter."""
_OVERFLOWS = (
    "A queue overflows: %s, so its oldest events become dead letters. Consume it or raise its "
    "limit, and then replay them."
)
_REJECTED = DeadLetterCause("rejected", "A subscription that does not own the queue gave up on it")


class MemoryQueue:
    """One queue of the in-process broker. If `spec.dead`, it holds another queue's dead letters."""

    def __init__(self, monitor: Monitor, spec: QueueSpec) -> None:
        self.stored_name = (DEAD if spec.dead else LIVE) + spec.name
        self.backlog = MemoryBacklog()
        self.retries = ParkedRetries(RETRY + self.stored_name, monitor, self.add)
        self.dead: MemoryQueue | None = None
        if spec.dedicated and not spec.dead:
            self.dead = MemoryQueue(monitor, QueueSpec(spec.kind, spec.name, dead=True))
        self.overflowed: list[Message] = []
        """A transient queue's overflow, to be delivered for its subscription to dead-letter."""
        self.consumers: list[MemoryConsumer] = []
        self.partitions: MemoryPartitions | None = None
        """Set while the queue's consumers are a partitioned group."""
        self.expected: set[int] = set()
        """The identities of the specs whose channel has yet to open."""
        self.blocked_publishers = 0
        self.scheduled = False
        """Whether the driver will dispatch the queue again without being told of more events."""
        self.durable = False
        self.removed = False
        self._monitor = monitor
        self._full_since: float | None = None
        """When the default bound in bytes first held up a handler, since the last settlement."""
        self._shared_lately = False
        self.configure(spec)

    @property
    def waiting(self) -> int:
        """How many events wait for a consumer."""
        return len(self.backlog) + (self.partitions.waiting if self.partitions else 0)

    @property
    def unsettled(self) -> int:
        """How many events wait for a consumer, or are held by one."""
        return self.waiting + sum(consumer.held for consumer in self.consumers)

    @property
    def is_consumed(self) -> bool:
        """Whether the queue has a consumer, or one that is about to open its channel."""
        return bool(self.consumers or self.expected)

    def configure(self, spec: QueueSpec) -> None:
        """Apply these bindings and limits."""
        self.spec = spec
        self.declared_by: QueueSpec | None = None
        """The spec of the last publish to this queue, which need not be declared again."""
        unlimited = self.durable or spec.dead or spec.max_bytes is not None
        default = UNBOUNDED if unlimited else _DEFAULT_LIMIT
        self._limit = default if spec.limit is None else spec.limit
        self._max_bytes = UNBOUNDED if spec.max_bytes is None else spec.max_bytes
        self._blocks = spec.overflow in (None, "block")
        self._unbounded = self._limit == self._max_bytes == UNBOUNDED
        if spec.max_bytes is not None:
            self.backlog.track_size()
        self._bounds_bytes = self._blocks and spec.limit is spec.max_bytes is None and not spec.dead
        self._set_offer_limit()
        self._trim()
        self._wake_publishers()

    def attach(self, journal: Journal | None, statistics: Mapping[str, QueueStatistics]) -> None:
        """Keep the queue and its dead letters in the store. With no journal, detach them."""
        if not isinstance(self.backlog, StoredQueue):
            self.backlog = StoredQueue(self.stored_name, self._monitor, self._on_store_answer)
            self.durable = True
        self.backlog.attach(journal, statistics.get(self.stored_name, QueueStatistics()))
        self.retries.attach(journal, statistics.get(self.retries.name, QueueStatistics()))
        if self.dead is not None:
            self.dead.attach(journal, statistics)
        self.configure(self.spec)
        self.schedule()

    def remove(self) -> None:
        """Drop all that the queue holds. Its consumers learn of that in the driver's next turn."""
        if self.durable:
            self.attach(None, {})
        self.removed = True
        self.offer_limit = 0  # Before the next line, so that no `offer` reaches the new backlog.
        self.backlog = MemoryBacklog()
        self.overflowed.clear()
        self.retries.clear()
        self._wake_publishers()
        if self.dead is not None:
            self.dead.remove()
        if self.consumers:
            self.schedule()
        else:
            self._monitor.changed.pop(self, None)

    def schedule(self) -> None:
        """Have the driver dispatch this queue in its next turn."""
        self._monitor.changed[self] = None
        self._monitor.request_turn()
        self.scheduled = True

    def has_room(self, message: Message, reserve: int) -> bool:
        if (self._unbounded and message.persist) or self._fits(message, reserve):
            return True
        self.expire()
        return self._fits(message, reserve)

    def add(self, message: Message) -> None:
        """Take an event, whether or not there is room."""
        self.backlog.append(message)
        if not self._blocks:
            self._trim()
        if not self.scheduled:
            self.schedule()

    def dispatch(self) -> Iterator[tuple[ChannelHandle, list[Delivery]]]:
        """Share the waiting events among the consumers that have room, round robin."""
        # Clear this first: `offer` takes no lock, and must schedule whatever it adds from now on.
        self.scheduled = False
        consumers = self.consumers
        ready = [consumer for consumer in consumers if consumer.room > 0]
        if self.partitions is not None:
            ready = []
            yield from self.partitions.dispatch(self.backlog)
        if self.overflowed and consumers:
            messages, self.overflowed = self.overflowed, []
            handle, cause = consumers[0].handle, self._overflow_cause()
            tagged = enumerate(messages, consumers[0].add([_OVERFLOWED] * len(messages), messages))
            yield handle, [Delivery(handle, tag, message, cause=cause) for tag, message in tagged]
        # The fullest consumers go first, so that the rest share what they have no room for.
        ready.sort(key=lambda consumer: min(consumer.room, len(self.backlog)))
        for served, consumer in enumerate(ready):
            share = math.ceil(len(self.backlog) / (len(ready) - served))
            if deliveries := self._take(consumer, min(share, consumer.room)):
                consumers.remove(consumer)
                consumers.append(consumer)
                yield consumer.handle, deliveries
        self._set_offer_limit()
        self._wake_publishers()
        if len(self.backlog) and (self.durable or all(one.room <= 0 for one in consumers)):
            # The queue waits for the store or for a settlement, and either brings the driver back.
            self.scheduled = True

    def channels_over_window(self) -> list[ChannelHandle]:
        """The channels that hold more than their windows while other members are consuming.

        They are returned at most once in `_SHARE_EVERY` seconds.
        """
        taking = [consumer for consumer in self.consumers if consumer.window]
        handles = [consumer.handle for consumer in taking if consumer.room < 0]
        if not handles or len(taking) < 2 or self._shared_lately:
            return []

        def look_again() -> None:
            self._shared_lately = False
            self.schedule()

        self._shared_lately = True
        self._monitor.call_at(monotonic() + _SHARE_EVERY, look_again)
        return handles

    def settle(self, consumer: MemoryConsumer, acks: Acks) -> None:
        self._full_since = None
        self._requeue(consumer.pop(acks.requeues))
        for entry in consumer.pop(acks.rejects):
            self._dead_letter([entry], _REJECTED, max(entry[1].attempt, 1))
        self.backlog.finish(chain(consumer.pop_through(acks.through), consumer.pop(acks.singles)))

    def consume(self, consumer: MemoryConsumer, spec: QueueSpec) -> None:
        """Add a consumer. All must agree on the count of partitions."""
        self.consumers.append(consumer)
        if spec.partitions is not None:
            from eventbus.transports.memory._partitions import MemoryPartitions

            self.partitions = self.partitions or MemoryPartitions(
                spec.name, spec.partitions, self._monitor, self.schedule
            )
            self.partitions.add(consumer)

    def cancel(self, consumer: MemoryConsumer, last_tag: int | None = None) -> None:
        """Remove a consumer, and requeue what it has not settled."""
        if consumer in self.consumers:
            self.consumers.remove(consumer)
            if not self.spec.dedicated:
                # Its Subscription keeps all that has reached it, or still can.
                consumer.pop_through(consumer.last if last_tag is None else last_tag)
            entries = list(consumer.pop_through(consumer.last))
            if self.partitions is not None:
                self.partitions.remove(consumer, entries)
                if self.consumers:
                    return
                entries = self.partitions.close()
                self.partitions = None
            self._requeue([entry for entry in entries if entry[0] != _OVERFLOWED])
            self.overflowed[:0] = [message for seq, message in entries if seq == _OVERFLOWED]

    def expire(self) -> None:
        """Drop the expired events at the front of the queue."""
        self._discard(self._pop_while(_has_expired), "expired")

    def _take(self, consumer: MemoryConsumer, most: int) -> list[Delivery]:
        """Deliver events that have not expired. Loops over events are left to C, by `map`."""
        taken: list[Delivery] = []
        while len(taken) < most:
            seqs, messages, redelivered = self.backlog.take(most - len(taken))
            if not messages:
                break
            if [message for message in messages if message.expires]:
                live: list[Numbered] = []
                expired: list[Numbered] = []
                for entry in zip(seqs, messages, strict=True):
                    (expired if _has_expired(entry[1]) else live).append(entry)
                self._discard(expired, "expired")
                seqs, messages = [seq for seq, _ in live], [message for _, message in live]
            tags = count(consumer.add(seqs, messages))
            taken += map(Delivery, repeat(consumer.handle), tags, messages, repeat(redelivered))
        return taken

    def _requeue(self, entries: list[Numbered]) -> None:
        if entries and not self.removed:
            self.backlog.requeue(entries)
            self._set_offer_limit()
            self.schedule()

    def _dead_letter(self, entries: list[Numbered], why: DeadLetterCause, attempts: int) -> None:
        """Move taken events to the dead letters, or drop them if the queue keeps none."""
        if self.removed:
            return
        if self.dead is None:
            self._discard(entries, why.reason)
        else:
            for _, message in entries:
                self.dead.add(as_dead(message, self.spec.name, why, attempts))
            self.backlog.finish(entries, moved=True)

    def _discard(self, entries: list[Numbered], reason: str) -> None:
        """Drop taken events, and count them."""
        if entries:
            self.backlog.finish(entries)
            self._monitor.drops[reason] += len(entries)
            self._monitor.request_turn()

    def _set_offer_limit(self) -> None:
        slow = self.backlog.tracks_size or self.removed
        self.offer_limit = 0 if slow else self._limit - len(self.backlog.requeued)
        """Below this length, appending to `backlog.fresh` stores an event just as `add` does."""

    def _wake_publishers(self) -> None:
        # Waking a publisher for every free place would cost a thread switch for every event.
        if self.blocked_publishers and len(self.backlog) <= self._limit - self._limit // 8:
            self._monitor.room.notify_all()

    def _fits(self, message: Message, reserve: int) -> bool:
        backlog = self.backlog
        if (
            not message.persist
            and isinstance(backlog, StoredQueue)
            and self.spec.limit is None
            and len(backlog.unstored) >= _DEFAULT_LIMIT + reserve
        ):
            return False
        if (
            backlog.large_bytes >= (_DEFAULT_LIMIT + reserve) * EVENT_BYTES
            and backlog.large_size(message)
            and self._holds_up_large_events(reserve)
        ):
            return False
        if not self._blocks or not (waiting := len(backlog)):
            return True
        return waiting < self._limit + reserve and (
            self._max_bytes == UNBOUNDED
            or backlog.size + (1 - reserve) * body_size(message) <= self._max_bytes
        )

    def _holds_up_large_events(self, reserve: int) -> bool:
        """Whether the default bound in bytes applies: only while a handler can make room."""
        handled = any(one.window and not one.handle.capabilities.pulled for one in self.consumers)
        if not (self._bounds_bytes and handled):
            return False
        if not reserve:
            return True
        self._full_since = self._full_since or monotonic()
        return monotonic() - self._full_since < _HANDLER_WAIT

    def _is_over(self) -> bool:
        return len(self.backlog) > self._limit or self.backlog.size > self._max_bytes

    def _trim(self) -> None:
        """Apply the overflow policy. A durable queue goes on when the store has answered."""
        if self._blocks or not self._is_over():
            return
        self.expire()
        if not (entries := self._pop_while(lambda _: self._is_over())):
            return
        if self.spec.overflow == "drop_oldest":
            self._discard(entries, "overflow")
        elif self.dead is not None:
            self._dead_letter(entries, cause := self._overflow_cause(), 0)
            self._monitor.overflowed += len(entries)
            self._monitor.warnings.warn(self.stored_name, _OVERFLOWS, cause.error)
        else:
            self.overflowed.extend(message for _, message in entries)
            self.schedule()

    def _overflow_cause(self) -> DeadLetterCause:
        limits = (("events", self._limit), ("bytes", self._max_bytes))
        text = " or ".join(f"{most} {unit}" for unit, most in limits if most != UNBOUNDED)
        return DeadLetterCause("overflow", f"{self.spec.name!r} was over its limit of {text}")

    def _pop_while(self, condition: Callable[[Message], bool]) -> list[Numbered]:
        entries = []
        while (first := self.backlog.peek()) is not None and condition(first):
            seqs, messages, _ = self.backlog.take(1)
            entries.append((seqs[0], messages[0]))
        return entries

    def _on_store_answer(self, succeeded: bool) -> None:
        # After a failure, moving the overflow again at once would fail again, without end.
        if succeeded:
            self._trim()
        self.schedule()


def _has_expired(message: Message) -> bool:
    return message.expires is not None and message.expires <= monotonic()
