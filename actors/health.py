"""Where actors post their state, so that callers can read it, or wait on it, without asking."""

from __future__ import annotations

import threading
from collections import Counter
from typing import TYPE_CHECKING, Literal, TypeAlias

if TYPE_CHECKING:
    from collections.abc import Callable

    from actors.mailbox import SharedMailbox
    from actors.supervision import Ref

Role: TypeAlias = Literal["Store", "Tracer", "Outbox", "Connection", "Channel", "Subscription"]


class ComponentState:
    """The state of one place in the tree, through all the actors that fill it."""

    __slots__ = ("broker", "counters", "key", "message", "parent", "ready", "refused", "role")

    def __init__(self, key: str, role: Role, broker: str | None = None) -> None:
        self.key = key
        self.role: Role = role
        self.broker = broker
        self.parent: str | None = None
        """For a Channel, the key of its Connection."""
        self.ready = False
        self.refused = False
        self.message = "starting"
        self.counters: Counter[str] = Counter()


class HealthRegistry:
    """The parts of one running bus. Every change notifies `changed`."""

    def __init__(self, listener: Callable[[ComponentState], None]) -> None:
        self.changed = threading.Condition()
        self.components: dict[str, ComponentState] = {}
        self.unready: dict[str, ComponentState] = {}
        self.intakes: dict[str, tuple[str, Ref]] = {}
        """The live connections that consume, with their links."""
        self.busy: dict[str, float] = {}
        """When each subscription next has work: 0 for now, infinity while it is paused."""
        self.rests = 0
        """How often a subscription has stopped being busy now."""
        self.restarts: Counter[str] = Counter()
        self.turned_down = 0
        """Failed publishes in this process, where no publisher actor is there to count them."""
        self.fatal: str | None = None
        """Why the tree has ended for good."""
        self.wedged: dict[str, str] = {}
        """Subscriptions with too many threads that never returned."""
        self._listener = listener

    def add(self, component: ComponentState) -> None:
        """Post a part, which is not ready until its actor says so."""
        with self.changed:
            component.ready, component.refused, component.message = False, False, "starting"
            self.components[component.key] = self.unready[component.key] = component

    def counters(self, key: str) -> Counter[str]:
        """A part's counters; or, if it has been taken down, some that nobody reads."""
        component = self.components.get(key)
        return Counter() if component is None else component.counters

    def remove(self, key: str) -> None:
        """Take a part down."""
        with self.changed:
            self.components.pop(key, None)
            self.unready.pop(key, None)
            self.busy.pop(key, None)
            self.changed.notify_all()

    def set(self, key: str, ready: bool, message: str, *, refused: bool = False) -> bool:
        """Change a part's state, if it is posted. Returns whether that is news."""
        with self.changed:
            component = self.components.get(key)
            if component is None or (component.ready, component.message) == (ready, message):
                return False
            component.ready, component.message, component.refused = ready, message, refused
            if ready:
                self.unready.pop(key, None)
            else:
                self.unready[key] = component
            self.changed.notify_all()
        self._listener(component)
        return True

    def doubt(self, key: str) -> None:
        """A part's actor is ending: it is not ready from now, and its supervisor will say why."""
        with self.changed:
            if (component := self.components.get(key)) is not None and component.ready:
                component.ready, component.message = False, "restarting"
                self.unready[key] = component

    def report(self, key: str, due: float | None, mailbox: SharedMailbox) -> None:
        """Say when a subscription next has work. Anything on its mailbox is work now."""
        with self.changed:
            if mailbox.items:
                due = 0.0
            if key not in self.components or self.busy.get(key) == due:
                return
            if due is None:
                del self.busy[key]
            else:
                self.busy[key] = due
            if due != 0:
                self.rests += 1
                self.changed.notify_all()

    def notify(self) -> None:
        """Have waiters look again, for something that is not on the health registry."""
        with self.changed:
            self.changed.notify_all()

    def fail(self, why: str) -> None:
        """The tree has ended, and will not come back by itself."""
        with self.changed:
            self.fatal = why
            self.changed.notify_all()
