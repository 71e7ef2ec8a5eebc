"""Keeps the events of one key in order, and in one call at a time."""

import contextlib
import heapq
import itertools
from collections import deque
from collections.abc import Hashable, Iterable, Iterator

from actors.model import Job


class _Key:
    """One key: the events that hold it, and those that wait for it."""

    __slots__ = ("calling", "unsettled", "value", "waiting")

    def __init__(self, value: Hashable) -> None:
        self.value = value
        self.unsettled: dict[int, int] = {}
        """The place in the order of arrival of each event that holds it, by serial."""
        self.calling: set[int] = set()
        self.waiting: list[tuple[int, Job]] = []
        """A heap, by place."""


class KeyedQueues:
    """A queue for each key. Only the event at its head is ready, though a batch takes more.

    Events keep their key until they are settled and their call has ended.
    """

    def __init__(self, ready: deque[Job]) -> None:
        self.behind = 0
        """How many events wait for their keys."""
        self.behind_bytes = 0
        self._ready = ready
        self._keys: dict[Hashable, _Key] = {}
        self._holders: dict[int, _Key] = {}
        self._places = itertools.count()

    def add(self, job: Job, value: Hashable) -> None:
        """Make a job ready, or queue it behind its key. Raises what comparing keys raises."""
        key = self._key(value)
        if key.unsettled or key.calling:
            self._push(key, next(self._places), job)
        else:
            self._hold(key, next(self._places), job[0])
            self._ready.append(job)

    def occupy(self, serial: int, value: Hashable, *, calling: bool) -> None:
        """Give a key to an event that is not to be ready: its call runs, or its retry waits."""
        self._hold(self._key(value), next(self._places), serial)
        if calling:
            self.called(serial)

    def occupy_if_free(self, serial: int, value: Hashable) -> bool:
        """Do `occupy` with no call, unless an event has the key. Returns whether it did."""
        with contextlib.suppress(BaseException):  # `add` reports a key that cannot be compared.
            if value not in self._keys:
                self.occupy(serial, value, calling=False)
        return serial in self._holders

    @staticmethod
    def hash(value: Hashable) -> int:
        """What equal keys have in common, or 0 if the application's `__hash__` raises."""
        try:
            return hash(value)
        except BaseException:
            return 0

    def followers(self, heads: Iterable[Job]) -> int:
        """How many events wait for the keys of these."""
        return sum(len(self._holders[serial].waiting) for serial, _ in heads)

    def fill(self, heads: list[Job], size: int) -> list[Job]:
        """A batch of these and the oldest events behind them, in the order of arrival."""
        keys = [self._holders[serial] for serial, _ in heads]
        batch = [(key.unsettled[job[0]], job) for key, job in zip(keys, heads, strict=True)]
        oldest = sorted((key.waiting[0][0], key) for key in keys if key.waiting)
        while oldest and len(batch) < size:
            place, key = heapq.heappop(oldest)
            batch.append((place, self._pop(key)))
            if key.waiting:
                heapq.heappush(oldest, (key.waiting[0][0], key))
        return [job for _, job in sorted(batch)]

    def repeat(self, serial: int, job: Job) -> bool:
        """Queue the next attempt of an event in its old place. Returns False if it has no key."""
        key = self._holders.get(serial)
        if key is None or serial not in key.unsettled:
            return False
        self._push(key, key.unsettled[serial], job)
        self.settled(serial)
        return True

    def put_back(self, job: Job) -> bool:
        """Queue a job behind the others that hold its key. Returns False if there are none."""
        key = self._holders.get(job[0])
        shared = key is not None and (len(key.unsettled) > 1 or bool(key.calling))
        return shared and self.repeat(job[0], job)

    def has_waiting(self, serial: int) -> bool:
        """Whether anything waits for the key of this event."""
        return serial in self._holders and bool(self._holders[serial].waiting)

    def called(self, serial: int) -> None:
        """A worker has been given this event."""
        self._holders[serial].calling.add(serial)

    def returned(self, serial: int) -> None:
        """No call for this event runs or will."""
        if (key := self._holders.get(serial)) is not None:
            key.calling.discard(serial)
            if serial not in key.unsettled:
                self._let_go(key, serial)

    def settled(self, serial: int) -> None:
        """This event no longer needs its key."""
        if (key := self._holders.get(serial)) is not None:
            key.unsettled.pop(serial, None)
            if serial not in key.calling:
                self._let_go(key, serial)

    def waiting(self) -> Iterator[int]:
        """The serials that wait behind a key."""
        return (job[0] for key in self._keys.values() for _, job in key.waiting)

    def remove(self, serials: set[int]) -> None:
        """Take these out of their queues."""
        self.behind = self.behind_bytes = 0
        for key in self._keys.values():
            waiting, key.waiting = key.waiting, []
            for place, job in waiting:
                if job[0] not in serials:
                    self._push(key, place, job)

    def _key(self, value: Hashable) -> _Key:
        return self._keys.get(value) or self._keys.setdefault(value, _Key(value))

    def _hold(self, key: _Key, place: int, serial: int) -> None:
        key.unsettled[serial] = place
        self._holders[serial] = key

    def _push(self, key: _Key, place: int, job: Job) -> None:
        heapq.heappush(key.waiting, (place, job))
        self.behind += 1
        self.behind_bytes += job[1].size

    def _pop(self, key: _Key) -> Job:
        place, job = heapq.heappop(key.waiting)
        self.behind -= 1
        self.behind_bytes -= job[1].size
        self._hold(key, place, job[0])
        return job

    def _let_go(self, key: _Key, serial: int) -> None:
        del self._holders[serial]
        if key.unsettled or key.calling:
            return
        if key.waiting:
            self._ready.append(self._pop(key))
        else:
            # This runs the application's `__eq__`. A key that is left is free all the same.
            with contextlib.suppress(BaseException):
                del self._keys[key.value]
