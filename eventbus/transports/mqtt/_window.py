"""The broker's window of unanswered publishes, and the packets that stand ready for it. Pure."""

from __future__ import annotations

from itertools import chain, filterfalse, repeat
from typing import TypeAlias

from actors.values import Outgoing

Numbered: TypeAlias = tuple[int, Outgoing]
"""An event and its number in its channel. The number is 0 once that channel has ended."""

_IDS = range(1, 65_536)


class Window:
    """Gives packet ids, and lets packets go in order as answers make room."""

    def __init__(self, size: int) -> None:
        self.unanswered: dict[int, Numbered] = {}
        """By packet id, oldest first. Whoever reads an answer removes its entry."""
        self.ids = filterfalse(self.unanswered.__contains__, chain.from_iterable(repeat(_IDS)))
        self.ready: list[bytes] = []
        self.ready_bytes = 0
        self._owners: list[tuple[int, Numbered]] = []
        self._size = min(size, len(_IDS) // 2)  # Leaves ids for the packets that stand ready.

    @property
    def room(self) -> int:
        """How many more packets could go at once. Below 0 when some have to wait."""
        return self._size - len(self.unanswered) - len(self.ready)

    def add(self, packets: list[bytes], owners: list[tuple[int, Numbered]]) -> None:
        """Put packets behind those that stand ready. Each one's owner is its id and its event."""
        self.ready += packets
        self.ready_bytes += sum(map(len, packets))
        self._owners += owners

    def release(self) -> bytes:
        """The packets that may go now. They count as unanswered from here on."""
        count = self._size - len(self.unanswered)
        going = b"".join(self.ready[:count])
        self.unanswered.update(self._owners[:count])
        del self.ready[:count], self._owners[:count]
        self.ready_bytes -= len(going)
        return going

    def abandon(self) -> None:
        """The channel has ended. What it sent keeps its place until the broker has answered."""
        self.unanswered.update([(key, (0, event)) for key, (_, event) in self.unanswered.items()])
        self.ready, self.ready_bytes, self._owners = [], 0, []
