"""The waiting events of a queue, in memory."""

from __future__ import annotations

import heapq
from collections import deque
from itertools import chain, islice, repeat
from typing import TYPE_CHECKING, TypeAlias

from actors.values import Message

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence

Entry: TypeAlias = tuple[int, Message]
"""An event with its place in the queue."""


def weight(message: Message) -> int:
    """The bytes of its body. An object handed over by reference weighs nothing."""
    body = message.body
    return len(body) if type(body) is bytes else 0


class MemoryBacklog:
    """First what was given back, in its first order, and then what was never handed out."""

    def __init__(self) -> None:
        self.fresh: deque[Message] = deque()
        self.returned: list[Entry] = []
        self.size = 0
        """The bodies' bytes, if `weighed`."""
        self.weighed = False
        self._taken = 0

    def __len__(self) -> int:
        return len(self.fresh) + len(self.returned)

    def weigh(self) -> None:
        """Keep `size` from now on. Nobody may then append to `fresh` directly."""
        if not self.weighed:
            self.weighed = True
            self.size = sum(map(weight, self.oldest(len(self))))

    def append(self, message: Message) -> None:
        self.fresh.append(message)
        self.size += weight(message)

    def peek(self) -> Message | None:
        """The event that `take` would give first."""
        if self.returned:
            return self.returned[0][1]
        return self.fresh[0] if self.fresh else None

    def take(self, most: int) -> tuple[Sequence[int], Sequence[Message], bool]:
        """Some of the oldest events with their places, and whether they were handed out before."""
        seqs: Sequence[int]
        messages: Sequence[Message]
        if again := bool(self.returned):
            entries = [heapq.heappop(self.returned) for _ in range(min(most, len(self.returned)))]
            seqs, messages = zip(*entries, strict=True)
        else:
            messages = list(map(deque.popleft, repeat(self.fresh, min(most, len(self.fresh)))))
            seqs = range(self._taken, self._taken + len(messages))
            self._taken += len(messages)
        if self.weighed:
            # An event that was being offered as `weigh` began was never added.
            self.size = max(self.size - sum(map(weight, messages)), 0)
        return seqs, messages, again

    def give_back(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            heapq.heappush(self.returned, entry)
            self.size += weight(entry[1])

    def finish(self, entries: Iterable[Entry], *, moved: bool = False) -> None:
        """These taken events are done with, or have just been `moved` to another queue."""

    def oldest(self, most: int) -> list[Message]:
        """The first events, which stay."""
        returned = (message for _, message in sorted(self.returned))
        return list(islice(chain(returned, self.fresh), most))

    def extract(self, wanted: Callable[[Message], bool]) -> list[Message]:
        """Remove the events that are wanted, wherever they stand."""
        found = list(filter(wanted, self.oldest(len(self))))
        self.returned = sorted(entry for entry in self.returned if not wanted(entry[1]))
        kept = [message for message in self.fresh if not wanted(message)]
        self.fresh.clear()
        self.fresh.extend(kept)
        self.size -= sum(map(weight, found))
        return found
