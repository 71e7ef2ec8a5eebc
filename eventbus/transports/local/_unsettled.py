"""What a consumer has been handed and has not settled."""

from __future__ import annotations

from itertools import chain, count, repeat, takewhile
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from actors.values import Message
    from eventbus.transports.local._backlog import Entry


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
