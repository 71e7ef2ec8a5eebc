"""A supervisor's record of each child, and whose turn it is where order matters."""

from __future__ import annotations

import enum
import heapq
import itertools
from collections import deque
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from actors.supervision._actor import Actor, Timer
    from actors.supervision._policy import Child


class State(enum.Enum):
    DOWN = enum.auto()
    STARTING = enum.auto()
    RUNNING = enum.auto()
    STOPPING = enum.auto()


class Slot:
    """One child's place, through all its incarnations."""

    def __init__(self, spec: Child) -> None:
        self.spec = spec
        self.position = 0
        self.state = State.DOWN
        self.actor: Actor | None = None
        self.timer: Timer | None = None  # Its backoff while down; its deadline while stopping.
        self.doomed = False  # This incarnation must end.
        self.removed = False
        self.users: set[str] = set()  # Children that need it and are not down.
        self.setbacks = 0
        self.restarts: deque[float] = deque()

    @property
    def up(self) -> bool:
        return self.state is State.RUNNING and not self.doomed


class Line:
    """Lets children start one by one in order, and stop one by one in reverse."""

    def __init__(self) -> None:
        self._positions = itertools.count(1)
        self._slots: dict[int, Slot] = {}
        # Heaps of positions, the second negated. An entry that no longer applies is dropped when
        # it comes to the top.
        self._unready: list[int] = []
        self._doomed: list[int] = []

    def append(self, slot: Slot) -> None:
        """Put a child last, whether it is new or not."""
        self.discard(slot)
        slot.position = next(self._positions)
        self._slots[slot.position] = slot
        self.note(slot)

    def discard(self, slot: Slot) -> None:
        self._slots.pop(slot.position, None)

    def note(self, slot: Slot) -> None:
        """Call this when a child is no longer up."""
        if len(self._unready) > 2 * len(self._slots) + 64:
            self._unready = sorted(self._slots.keys() & self._unready)
        heapq.heappush(self._unready, slot.position)
        if slot.doomed:
            heapq.heappush(self._doomed, -slot.position)

    def next_to_stop(self) -> Slot | None:
        while self._doomed:
            slot = self._slots.get(-self._doomed[0])
            if slot is not None and slot.doomed:
                return slot
            heapq.heappop(self._doomed)
        return None

    def next_to_start(self) -> Slot | None:
        while self._unready:
            slot = self._slots.get(self._unready[0])
            if slot is not None and not slot.up and not slot.removed:
                last = self.next_to_stop()
                return slot if last is None or last.position < slot.position else None
            heapq.heappop(self._unready)
        return None
