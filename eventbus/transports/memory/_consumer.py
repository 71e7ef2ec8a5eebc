"""One channel's hold on a queue: its window, and what it has not settled."""

from __future__ import annotations

from itertools import chain, count, repeat, takewhile
from typing import TYPE_CHECKING

from actors.model import DeadLetterCause, Delivery
from eventbus.transports.memory._queue import has_expired

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from actors.messages import Acks
    from actors.model import Message
    from actors.ports import ChannelHandle
    from eventbus.transports.memory._backlog import Entry
    from eventbus.transports.memory._queue import MemoryQueue

_NO_PLACE = -1
"""That of an event which has overflowed."""
_REJECTED = DeadLetterCause("rejected", "A subscription that does not own the queue gave up on it")


class MemoryConsumer:
    """Used only under the monitor's lock. Loops over events are left to C, by `map` and `zip`."""

    def __init__(self, handle: ChannelHandle, queue: MemoryQueue) -> None:
        self.handle = handle
        self.queue = queue
        self.window = handle.window
        self._unsettled = Unsettled()

    @property
    def room(self) -> int:
        return self.window - len(self._unsettled)

    def take(self, most: int) -> list[Delivery]:
        deliveries: list[Delivery] = []
        while len(deliveries) < most:
            seqs, messages, again = self.queue.backlog.take(most - len(deliveries))
            if not messages:
                break
            if [message for message in messages if message.expires]:
                seqs, messages = self._without_expired(seqs, messages)
            deliveries += self._hand_out(seqs, messages, again, None)
        return deliveries

    def take_overflowed(self) -> Iterable[Delivery]:
        messages, self.queue.overflowed = self.queue.overflowed, []
        return self._hand_out(
            [_NO_PLACE] * len(messages), messages, False, self.queue.overflow_cause()
        )

    def settle(self, acks: Acks) -> None:
        queue, unsettled = self.queue, self._unsettled
        queue.give_back(unsettled.pop(acks.requeues))
        for entry in unsettled.pop(acks.rejects):
            queue.dead_letter([entry], _REJECTED, max(entry[1].attempt, 1))
        done = chain(unsettled.pop_through(acks.through), unsettled.pop(acks.singles))
        queue.backlog.finish(done)

    def leave(self) -> None:
        """Stop consuming, and give back what is unsettled."""
        if self in self.queue.consumers:
            self.queue.consumers.remove(self)
            unsettled, reached = self._unsettled, self.handle.reached
            if not self.queue.spec.dedicated:
                # Its Subscription keeps all that has reached it, or still can.
                unsettled.pop_through(unsettled.last if reached is None else reached)
            entries = list(unsettled.pop_through(unsettled.last))
            self.queue.give_back([entry for entry in entries if entry[0] != _NO_PLACE])
            if overflowed := [message for place, message in entries if place == _NO_PLACE]:
                self.queue.overflowed[:0] = overflowed

    def _hand_out(
        self,
        seqs: Sequence[int],
        messages: Sequence[Message],
        again: bool,
        cause: DeadLetterCause | None,
    ) -> Iterable[Delivery]:
        first = self._unsettled.add(seqs, messages)
        unusual = (repeat(again), repeat(False), repeat(cause)) if again or cause else ()
        return map(Delivery, repeat(self.handle), count(first), messages, *unusual)

    def _without_expired(
        self, seqs: Sequence[int], messages: Sequence[Message]
    ) -> tuple[Sequence[int], Sequence[Message]]:
        live: list[Entry] = []
        expired: list[Entry] = []
        for entry in zip(seqs, messages, strict=True):
            (expired if has_expired(entry[1]) else live).append(entry)
        self.queue.discard(expired, "expired")
        return [seq for seq, _ in live], [message for _, message in live]


class Unsettled:
    """Entries by tag. While they are settled in order, no work is done for each one."""

    def __init__(self) -> None:
        self.last = 0
        """The highest tag so far."""
        # The newest entries, with no gap and up to `last`.
        self._seqs: list[int] = []
        self._messages: list[Message] = []
        self._older: dict[int, Entry] = {}

    def __len__(self) -> int:
        return len(self._seqs) + len(self._older)

    def add(self, seqs: Sequence[int], messages: Sequence[Message]) -> int:
        """Give these the next tags. Returns the first."""
        self._seqs += seqs
        self._messages += messages
        self.last += len(messages)
        return self.last - len(messages) + 1

    def pop(self, tags: Sequence[int]) -> list[Entry]:
        """Remove those of these tags that are here."""
        if tags:
            first = self.last - len(self._seqs) + 1
            self._older.update(zip(count(first), self._pop_newest(max(tags))))
        return list(filter(None, map(self._older.pop, tags, repeat(None))))

    def pop_through(self, tag: int) -> Iterable[Entry]:
        """Remove this tag and all before it."""
        older = self.pop(list(takewhile(tag.__ge__, self._older)))
        return chain(older, self._pop_newest(tag))

    def _pop_newest(self, through: int) -> Iterable[Entry]:
        many = max(len(self._seqs) - (self.last - through), 0)
        seqs, messages = self._seqs[:many], self._messages[:many]
        del self._seqs[:many], self._messages[:many]
        return zip(seqs, messages, strict=True)
