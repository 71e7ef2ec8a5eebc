"""Keeps the events of one key in order, one at a time."""

from collections import deque
from collections.abc import Hashable, Iterator

from actors.model import Job


class KeyedQueues:
    """A queue for each key. Only the event at its head is ready, or with a worker.

    The head keeps the key until it is settled and its call has ended.
    """

    def __init__(self, ready: deque[Job]) -> None:
        self._ready = ready
        self._behind: dict[Hashable, deque[Job]] = {}
        self._unsettled: dict[int, Hashable] = {}
        self._calling: dict[int, Hashable] = {}

    def add(self, job: Job, key: Hashable) -> None:
        """Make a job ready, or queue it behind its key."""
        if key in self._behind:
            self._behind[key].append(job)
        else:
            self._behind[key] = deque([job])
            self._advance(key)

    def occupy(self, serial: int, key: Hashable, *, calling: bool) -> None:
        """Give a key to an event that had it before a restart."""
        self._behind.setdefault(key, deque())
        self._unsettled[serial] = key
        if calling:
            self._calling[serial] = key

    def repeat(self, serial: int, job: Job) -> bool:
        """Put the next attempt of an event first in its queue. Returns False if it has no key."""
        if serial not in self._unsettled:
            return False
        self._behind[self._unsettled[serial]].appendleft(job)
        self.settled(serial)
        return True

    def has_waiting(self, serial: int) -> bool:
        """Whether anything waits for the key of this event."""
        return serial in self._unsettled and bool(self._behind[self._unsettled[serial]])

    def called(self, serial: int) -> None:
        """A worker has been given this event."""
        self._calling[serial] = self._unsettled[serial]

    def returned(self, serial: int) -> None:
        """No call for this event runs or will."""
        if serial in self._calling:
            key = self._calling.pop(serial)
            if serial not in self._unsettled:
                self._advance(key)

    def settled(self, serial: int) -> None:
        """This event no longer needs its key."""
        if serial in self._unsettled:
            key = self._unsettled.pop(serial)
            if serial not in self._calling:
                self._advance(key)

    def waiting(self) -> Iterator[int]:
        """The serials that wait behind a key."""
        return (serial for queue in self._behind.values() for serial, _ in queue)

    def remove(self, serials: set[int]) -> None:
        """Take these out of their queues."""
        for key, queue in self._behind.items():
            if queue:
                self._behind[key] = deque(job for job in queue if job[0] not in serials)

    def _advance(self, key: Hashable) -> None:
        if queue := self._behind[key]:
            job = queue.popleft()
            self._unsettled[job[0]] = key
            self._ready.append(job)
        else:
            del self._behind[key]
