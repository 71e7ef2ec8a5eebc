"""What a subscription's callers, workers and actor share, through all restarts of the actor."""

from __future__ import annotations

import itertools
from collections import deque
from typing import TYPE_CHECKING

from actors.flow_control import FlowControl
from actors.health import ComponentState
from actors.mailbox import SharedMailbox
from actors.messages import WAKE
from actors.promise import Promise

if TYPE_CHECKING:
    from actors.dispatch import Dispatcher
    from actors.health import HealthRegistry
    from actors.lease import Handler
    from actors.policy import Policy
    from actors.values import Message

KEPT_LETTERS = 1000


class SubscriptionControl(SharedMailbox):
    """Its mailbox holds deliveries, outcomes and settlements in the order in which they
    happened.
    """

    def __init__(self, key: str, name: str, policy: Policy, handler: Handler, workers: int) -> None:
        super().__init__()
        self.key = key
        self.name = name
        self.policy = policy
        self.handler = handler
        self.workers = workers
        self.component = ComponentState(key, "Subscription")
        self.serials = itertools.count(1)
        self.letters: deque[Message] = deque(maxlen=KEPT_LETTERS)
        """The dead letters that no broker keeps."""
        self.window = FlowControl(policy).window(workers, 0)
        """What a new Channel should start with."""
        self.health: HealthRegistry | None = None
        self.dispatcher: Dispatcher | None = None
        """The actor's own, with the delivery tracker. It is here so that a restart forgets no
        event.
        """
        self.wakeups: dict[int, float] = {}
        """When each sleeping event is due, on `time.monotonic`. The actor's own too."""
        self.hurried = False
        """The bus is stopping, so a batch is not worth waiting for."""
        self.paused = False
        self.closing = False
        self.open = True
        """Workers read this before every call, so it takes effect with no message."""
        self.drained = Promise()

    def begin(self, health: HealthRegistry) -> None:
        """The bus starts, perhaps not for the first time."""
        self.health, self.closing, self.drained = health, False, Promise()
        self.dispatcher, self.wakeups, self.hurried = None, {}, False
        self.items.clear()
        self.open = not self.paused
        health.add(self.component)

    def send(self, message: object) -> None:
        """Post from outside a worker, so that the bus is not idle until it is dealt with."""
        if self.health is not None:
            self.items.append(message)
            self.health.report(self.key, 0.0, self)
            self.notify()

    def pause(self, paused: bool) -> None:
        """Start no more calls, or start them again."""
        self.paused = paused
        self.open = not paused and not self.closing
        if self.closing:  # Another thread may have closed it between those two reads.
            self.open = False
        self.send(WAKE)

    def hurry(self) -> None:
        """Let batches gather no longer."""
        self.hurried = True
        if self.policy.batch is not None:
            self.send(WAKE)

    def close(self) -> Promise:
        """Start no more calls, and give back the rest. The promise says when all have ended."""
        self.closing = True
        self.open = False
        self.send(WAKE)
        return self.drained
