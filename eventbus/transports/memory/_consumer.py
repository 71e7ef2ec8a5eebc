"""A consumer: one channel's window, and the events that it has yet to settle."""

from collections.abc import Iterable, Sequence
from itertools import chain, count, repeat, takewhile
from typing import TypeAlias

from actors.messages import ChannelHandle
from actors.model import Message

Numbered: TypeAlias = tuple[int, Message]
"""An event with its sequence number in the queue."""


class MemoryConsumer:
    """Maps delivery tags to events. While they are settled in order, no work is done for each."""

    def __init__(self, handle: ChannelHandle, window: int) -> None:
        self.handle = handle
        self.window = window
        self.last = 0
        """The highest tag so far."""
        # The newest entries, with no gap and up to `last`.
        self._seqs: list[int] = []
        self._messages: list[Message] = []
        self._older: dict[int, Numbered] = {}

    @property
    def held(self) -> int:
        return len(self._seqs) + len(self._older)

    @property
    def room(self) -> int:
        return self.window - len(self._seqs) - len(self._older)

    def add(self, seqs: Sequence[int], messages: Sequence[Message]) -> int:
        """Give events the next tags, and hold them until settled. Returns the first tag."""
        self._seqs += seqs
        self._messages += messages
        self.last += len(messages)
        return self.last - len(messages) + 1

    def pop(self, tags: Sequence[int]) -> list[Numbered]:
        """Remove and return the events with these tags. Unknown tags are ignored."""
        if tags:
            first = self.last - len(self._seqs) + 1
            self._older.update(zip(count(first), self._pop_newest(max(tags))))
        return list(filter(None, map(self._older.pop, tags, repeat(None))))

    def pop_through(self, tag: int) -> Iterable[Numbered]:
        """Remove and return the events with this tag and all earlier ones."""
        older = self.pop(list(takewhile(tag.__ge__, self._older)))
        return chain(older, self._pop_newest(tag))

    def _pop_newest(self, through: int) -> Iterable[Numbered]:
        many = max(len(self._seqs) - (self.last - through), 0)
        seqs, messages = self._seqs[:many], self._messages[:many]
        del self._seqs[:many], self._messages[:many]
        return zip(seqs, messages, strict=True)
