"""The public port for transports that may block, such as databases.

A `Backend` needs to know nothing of actors. The adapter in `_transport` runs it on them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar

import msgspec

from actors.ports import QueueInfo
from eventbus._topics import matches


class BackendQueue(msgspec.Struct, frozen=True):
    """A queue to declare."""

    name: str
    patterns: tuple[str, ...] = ()
    """The patterns of the topics that it collects, in the dotted spelling."""
    transient: bool = False
    """Whether it is deleted, with its events, when the declaring backend closes or dies."""
    limit: int | None = None
    """The most events that may wait in the queue. None leaves an existing limit unchanged."""
    max_bytes: int | None = None
    overflow_to: str | None = None
    """The queue to which its oldest events move past a limit. With None, they are dropped."""

    def collects(self, topic: str) -> bool:
        """Whether any of its patterns matches a topic."""
        return any(matches(pattern, topic) for pattern in self.patterns)


class BackendEvent(msgspec.Struct, frozen=True, gc=False):
    """An event to store. All its fields up to `properties` must be returned unchanged."""

    topic: str
    body: bytes
    id: str | None = None
    content_type: str | None = None
    time: float | None = None
    properties: str | None = None
    """The headers and remaining metadata, as text that only the bus reads."""
    ttl: float | None = None
    """The seconds until the event expires. `fetch` must subtract the time that has passed."""
    queue: str | None = None
    """The event's only queue, declared or not. With None, every queue that collects its topic."""
    delay: float = 0.0
    """The seconds before the event may be fetched. Only an event with a `queue` has a delay."""


class Claim(msgspec.Struct, frozen=True, gc=False):
    """An event that one backend has fetched, and that no other gets until it is settled."""

    queue: str
    number: int
    """Whatever the backend needs to find the event again."""
    event: BackendEvent
    redelivered: bool = False
    """Whether the event has been claimed before."""


class Backend(ABC):
    """One connection to whatever keeps the queues. Its methods block, and one thread calls them.

    A bus has several at once, and makes a new one after any exception. A `PermissionError` means
    that it was refused, and is tried again slowly. A `ValueError` from `send` means that one of
    the events can never be kept; the bus finds out which.
    """

    keeps_limits: ClassVar[bool] = False
    """Whether the backend enforces `limit` and `max_bytes`. If not, the bus refuses them."""
    poll_interval: float = 0.1
    """How often an idle consumer calls `fetch`."""

    def __init__(self, url: str) -> None:
        self.url = url
        """The broker's URL, with its credentials, and without the options of `Broker`."""

    @abstractmethod
    def connect(self) -> None:
        """Open the connection."""

    @abstractmethod
    def declare(self, queues: Sequence[BackendQueue]) -> None:
        """Create the queues that do not exist. The bus repeats this call every few seconds.

        A transient queue has just the given patterns afterwards. Any other keeps its old ones too.
        """

    @abstractmethod
    def delete(self, queue: str) -> None:
        """Remove a queue, if it exists, and all events for it."""

    @abstractmethod
    def send(self, events: Sequence[BackendEvent]) -> Collection[int]:
        """Store events durably, in order. Returns the indexes of those that no queue collects."""

    @abstractmethod
    def fetch(self, wanted: Mapping[str, int]) -> Sequence[Claim]:
        """Claim up to `wanted[name]` of each queue's oldest events, in order.

        Do not wait for events to arrive.

        What a backend has claimed must return to its place when it closes, or its process dies.
        """

    @abstractmethod
    def settle(self, done: Sequence[Claim], returned: Sequence[Claim]) -> None:
        """Remove the events that are `done`, and put the `returned` back in their places."""

    @abstractmethod
    def close(self) -> None:
        """Release everything, also after an exception in any method."""

    def peek(self, queue: str, count: int) -> Sequence[BackendEvent]:
        """The oldest events that wait in a queue. By default, it claims them and puts them back."""
        claims = self.fetch({queue: count})
        self.settle((), claims)
        return [claim.event for claim in claims]

    def inspect(self, queues: Collection[str] | None) -> Sequence[QueueInfo] | None:
        """Describe the named queues that exist, or all if given None. Returns None if unsupported.

        A queue exists if it was declared or has events. Events whose `delay` has not passed are
        `retrying`. Leave out `dead`: dead letters wait in a queue of their own.
        """
        return None

    def unbind(self, queue: str, pattern: str) -> bool:
        """Stop a queue collecting a pattern, if it does. Returns False if unsupported."""
        return False

    def has_waiting(self, queue: str) -> bool:
        """Whether events wait in a queue, for `wait_idle`. False if the backend cannot tell."""
        return False

    def has_other_consumers(self, queue: str) -> bool:
        """Whether another backend wants events of a queue, so that some are worth returning."""
        return False

    def _note_consumers(self, queues: Sequence[str]) -> bool:
        """Record the consumed queues, one entry for each subscription. False asks for a retry."""
        return True

    def maintain(self) -> float:
        """Do periodic work, such as a heartbeat. Returns the seconds until it is next due."""
        return 3600.0

    def fileno(self) -> int | None:
        """A socket that is readable when `notified` has something to read, if there is one."""
        return None

    def notified(self) -> bool:
        """Read notifications, without waiting. Returns whether `fetch` may now find events."""
        return False

    def obstacle(self) -> str | None:
        """From another thread: why the running call is slow, or None if its wait is harmless."""
        return "It does not answer."

    def abort(self) -> None:
        """From another thread: make the running call raise."""
        return
