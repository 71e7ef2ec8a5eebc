"""Keeps the events of one key in order, and in one call at a time."""

import contextlib
import heapq
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import cast

from actors.model import Job


class _Key:
    """One key: the events that hold it, and those that wait for it."""

    __slots__ = ("calling", "unsettled", "value", "waiting")

    def __init__(self, value: Hashable) -> None:
        self.value = value
        self.unsettled: dict[int, int] = {}
        """By serial, the place in the order of arrival of each event that holds the key."""
        self.calling: set[int] = set()
        self.waiting: list[tuple[int, Job]] = []
        """The jobs that wait for the key, as a heap by their place in the order of arrival."""


class KeyedQueues:
    """A queue for each key. Only the event at its head is ready, though a batch takes more.

    Events keep their key until they are settled and their call has ended.
    """

    def __init__(self, ready: Callable[[Job], None]) -> None:
        self._behind = self._behind_bytes = 0
        self._ready = ready
        self._keys: dict[Hashable, _Key] = {}
        self._holders: dict[int, _Key] = {}
        self._places = itertools.count()

    @property
    def behind(self) -> int:
        """How many events wait for their keys."""
        return self._behind

    @property
    def behind_bytes(self) -> int:
        """The total size of the bodies that wait for their keys."""
        return self._behind_bytes

    def add(self, job: Job, value: Hashable) -> None:
        """Make a job ready, or queue it behind its key. Raises what comparing keys raises."""
        key = self._key(value)
        if key.unsettled or key.calling:
            self._push(key, next(self._places), job)
        else:
            self._hold(key, next(self._places), job[0])
            self._ready(job)

    def add_all(self, jobs: Iterable[Job]) -> None:
        """Do `add` for each job, with its delivery's key. Comparing these keys must not raise."""
        keys, holders, places = self._keys, self._holders, self._places
        for job in jobs:
            serial, value = job[0], job[1].key
            if value in keys:
                self.add(job, value)
            else:
                key = keys[value] = holders[serial] = _Key(value)
                key.unsettled[serial] = next(places)
                self._ready(job)

    def occupy(self, serial: int, value: Hashable, *, calling: bool) -> None:
        """Give a key to an event without making it ready: its call runs, or its retry waits."""
        self._hold(self._key(value), next(self._places), serial)
        if calling:
            self._holders[serial].calling.add(serial)

    def occupy_if_free(self, serial: int, value: Hashable) -> bool:
        """Do `occupy` with no call, unless an event has the key. Returns whether it did."""
        with contextlib.suppress(BaseException):  # `add` reports a key that cannot be compared.
            if value not in self._keys:
                self.occupy(serial, value, calling=False)
        return serial in self._holders

    @staticmethod
    def hash(value: Hashable) -> int:
        """The hash of a key, or 0 if the application's `__hash__` raises."""
        try:
            return hash(value)
        except BaseException:
            return 0

    def followers(self, heads: Iterable[Job]) -> int:
        """How many events wait for the keys of these jobs."""
        return sum(len(self._holders[serial].waiting) for serial, _ in heads)

    def fill(self, heads: list[Job], size: int) -> list[Job]:
        """A batch of these jobs and the oldest ones behind them, in the order of arrival."""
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

    def holders_among(self, serials: Iterable[int]) -> list[int]:
        """The serials that hold their keys, being unsettled or in a call."""
        return [serial for serial in serials if serial in self._holders]

    def has_waiting(self, serial: int) -> bool:
        """Whether anything waits for the key of this event."""
        return serial in self._holders and bool(self._holders[serial].waiting)

    def called(self, jobs: Iterable[Job]) -> None:
        """Record that a worker has been given these jobs."""
        for serial, _ in jobs:
            self._holders[serial].calling.add(serial)

    def returned(self, serial: int) -> None:
        """Record that no call for this event runs, or will run."""
        if (key := self._holders.get(serial)) is not None:
            key.calling.discard(serial)
            if serial not in key.unsettled:
                self._release(key, serial)

    def settled(self, serial: int) -> None:
        """Record that this event is settled. It keeps its key only while its call runs."""
        if (key := self._holders.get(serial)) is not None:
            key.unsettled.pop(serial, None)
            if serial not in key.calling:
                self._release(key, serial)

    def finished(self, serials: Iterable[int]) -> None:
        """Do `returned` and `settled` for each serial."""
        for serial in serials:
            if (key := self._holders.get(serial)) is not None:
                key.calling.discard(serial)
                key.unsettled.pop(serial, None)
                self._release(key, serial)

    def waiting(self) -> Iterator[int]:
        """The serials that wait behind a key."""
        return (job[0] for key in self._keys.values() for _, job in key.waiting)

    def remove(self, serials: set[int]) -> None:
        """Take these serials out of the queues in which they wait."""
        self._behind = self._behind_bytes = 0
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
        self._behind += 1
        self._behind_bytes += job[1].size

    def _pop(self, key: _Key) -> Job:
        place, job = heapq.heappop(key.waiting)
        self._behind -= 1
        self._behind_bytes -= job[1].size
        self._hold(key, place, job[0])
        return job

    def _release(self, key: _Key, serial: int) -> None:
        del self._holders[serial]
        if key.unsettled or key.calling:
            return
        if key.waiting:
            self._ready(self._pop(key))
        else:
            try:
                del self._keys[key.value]
            except BaseException:  # It runs the application's `__eq__`. The key is free anyway.
                pass


class DoublyKeyedQueues(KeyedQueues):
    """Queues for keys that are pairs: an event is ready when it heads the queues of both halves.

    The inherited queues are for the second half, whose comparison may raise. A batch takes only
    events that are ready.
    """

    def __init__(self, ready: Callable[[Job], None]) -> None:
        super().__init__(self._at_head)
        self._others = KeyedQueues(self._at_head)
        self._halfway: dict[int, Job] = {}
        """The jobs that are at the head of only one of their two queues."""
        self._both_ready = ready

    def add(self, job: Job, value: Hashable) -> None:
        first, second = _pair(value)
        super().add(job, second)
        self._others.add(job, first)

    def occupy(self, serial: int, value: Hashable, *, calling: bool) -> None:
        first, second = _pair(value)
        self._others.occupy(serial, first, calling=calling)
        super().occupy(serial, second, calling=calling)

    def occupy_if_free(self, serial: int, value: Hashable) -> bool:
        first, second = _pair(value)
        with contextlib.suppress(BaseException):
            if first not in self._others._keys and second not in self._keys:
                self.occupy(serial, value, calling=False)
        return serial in self._holders

    def followers(self, heads: Iterable[Job]) -> int:
        return 0

    def fill(self, heads: list[Job], size: int) -> list[Job]:
        return heads

    def repeat(self, serial: int, job: Job) -> bool:
        return self._others.repeat(serial, job) and super().repeat(serial, job)

    def has_waiting(self, serial: int) -> bool:
        return super().has_waiting(serial) or self._others.has_waiting(serial)

    def called(self, jobs: Iterable[Job]) -> None:
        super().called(jobs := list(jobs))
        self._others.called(jobs)

    def returned(self, serial: int) -> None:
        super().returned(serial)
        self._others.returned(serial)

    def settled(self, serial: int) -> None:
        super().settled(serial)
        self._others.settled(serial)

    def finished(self, serials: Iterable[int]) -> None:
        super().finished(serials := list(serials))
        self._others.finished(serials)

    def waiting(self) -> Iterator[int]:
        return iter({*super().waiting(), *self._others.waiting()})

    def remove(self, serials: set[int]) -> None:
        super().remove(serials)
        self._others.remove(serials)
        self._halfway = {s: job for s, job in self._halfway.items() if s not in serials}

    @property
    def behind(self) -> int:
        return (self._behind + self._others.behind + len(self._halfway)) // 2

    @property
    def behind_bytes(self) -> int:
        return max(self._behind_bytes, self._others.behind_bytes)

    def _at_head(self, job: Job) -> None:
        if self._halfway.pop(job[0], None) is None:
            self._halfway[job[0]] = job
        else:
            self._both_ready(job)


def _pair(value: Hashable) -> tuple[Hashable, Hashable]:
    """The two halves of a key. An event whose key was not found gets two that no other has."""
    return cast(tuple[Hashable, Hashable], value) if type(value) is tuple else (object(), object())
