"""Shares a subscription's prefetch window among its partitions. It has no thread or clock.

Each partition begins with an even share. A partition that fills its window while a worker lacks
events gets more, as far as the subscription's bounds allow: its events may wait for keys, retries
or acks, or it may be the only one that has any. What is not used, or not needed, is taken back once
a second.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

Partition = TypeVar("Partition", bound=Hashable)

_REVIEW_EVERY = 1.0


@dataclass(slots=True)
class _Load:
    window: int
    unsettled: int = 0
    peak: int = 0
    """The most deliveries that were unsettled at once since the last review."""
    settled: int = 0
    """How many deliveries were settled since the window last had room to grow."""


class PartitionWindows(Generic[Partition]):
    """The windows of the partitions that a member takes from."""

    def __init__(self) -> None:
        self.changed: dict[Partition, int] = {}
        """The new windows, which the caller passes on and removes."""
        self._loads: dict[Partition, _Load] = {}
        self._filled: set[Partition] = set()
        self._limited: set[Partition] = set()
        self._share = 0
        self._review_at = 0.0

    def __len__(self) -> int:
        return len(self._loads)

    @property
    def blocked(self) -> bool:
        """Whether a partition is full with no room to grow, and hardly moves."""
        return bool(self._limited)

    def add(self, partition: Partition, window: int) -> None:
        """Take from a partition, whose channel has this window."""
        self._loads[partition], self._share = _Load(window), 0

    def remove(self, partition: Partition) -> None:
        """Take no more from a partition."""
        self._loads.pop(partition, None)
        self.changed.pop(partition, None)
        self._filled.discard(partition)
        self._limited.discard(partition)

    def window(self, partition: Partition) -> int:
        """A partition's window; 0 if the member does not take from it."""
        return load.window if (load := self._loads.get(partition)) else 0

    def delivered(self, partition: Partition, count: int) -> None:
        """Count new deliveries from a partition."""
        if (load := self._loads.get(partition)) is not None:
            load.unsettled += count
            load.peak = max(load.peak, load.unsettled)
            if load.unsettled >= load.window:
                self._filled.add(partition)

    def settled(self, partition: Partition, count: int) -> None:
        """Count settled deliveries of a partition."""
        if (load := self._loads.get(partition)) is not None:
            load.unsettled -= count
            load.settled += count
            if self._limited and load.settled > load.window // 100:
                self._limited.discard(partition)

    def set_share(self, share: int) -> None:
        """Say how large an even share is. Each change costs the broker a round trip."""
        if share != self._share:
            self._share = share
            for partition, load in self._loads.items():
                if load.window < share:
                    self._set(partition, share)

    def grow(self, most: int) -> None:
        """Widen the full windows for an idle worker. In all, they may pass the shares by `most`."""
        if not self._filled:
            return
        room = most - sum(max(load.window - self._share, 0) for load in self._loads.values())
        filled, self._filled = self._filled, set()
        for partition in filled:
            load = self._loads[partition]
            if (more := min(max(load.window, load.unsettled) * 3 // 2 + 1 - load.window, room)) > 0:
                room -= more
                self._limited.discard(partition)
                self._set(partition, load.window + more)
            elif load.unsettled >= load.window:
                self._filled.add(partition)
                load.settled *= partition in self._limited
                self._limited.add(partition)

    def review(self, now: float, *, surplus: bool) -> None:
        """Shrink the windows that are too large, once a second at most. Call this often.

        `surplus` says that more events are ready than the workers need.
        """
        if now < self._review_at:
            return
        self._review_at = now + _REVIEW_EVERY
        for partition, load in self._loads.items():
            needed = max(load.window // 3 if surplus else load.peak, self._share)
            load.peak = load.unsettled
            if load.window > 2 * needed:
                self._set(partition, max(needed * 3 // 2, self._share))

    def _set(self, partition: Partition, window: int) -> None:
        load = self._loads[partition]
        load.window = self.changed[partition] = window
        if load.unsettled >= window:
            self._filled.add(partition)
