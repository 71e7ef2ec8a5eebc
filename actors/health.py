"""The health registry: actors write their state here, so that callers can read it or wait on it."""

import enum
from collections import Counter
from collections.abc import Callable, Iterable, Sized
from typing import Literal, NamedTuple, Self, TypeAlias

from actors.promise import POLL_INTERVAL, Deadline
from actors.supervision import Ref
from actors.supervision._threads import Condition

Role: TypeAlias = Literal[
    "Store", "Tracer", "Timers", "Scheduler", "Outbox", "Connection", "Channel", "Subscription",
    "Publish",
]  # fmt: skip
"""The kind of a component, as status and metrics name it. "Outbox" is the publisher actor.
"Publish" is no actor: it stands for the calls of `publish` that are stalled."""


class Readiness(enum.Enum):
    """Whether a component works."""

    STARTING = enum.auto()
    """The component has neither worked nor failed yet."""
    READY = enum.auto()
    DOWN = enum.auto()
    """The component has failed or is held up, and is expected back."""
    STALLED = enum.auto()
    """Events wait for the component, and it can make no progress."""
    RESTARTING = enum.auto()
    """The component's actor is ending, and its supervisor has yet to say why."""
    REFUSED = enum.auto()
    """The broker has refused the component, so nothing waits for it."""


class BrokerKeys(NamedTuple):
    """The keys of the components that every broker may have."""

    publisher: str
    outbound: str
    """The Connection that publishes."""
    channel: str
    """The Channel that publishes."""
    inbound: str
    """The Connection that consumers share."""

    @classmethod
    def of(cls, broker: str) -> Self:
        """The keys for the broker of this name."""
        return cls(f"{broker}/outbox", f"{broker}/out", f"{broker}/out/channel", f"{broker}/in")


class ComponentState:
    """The state of one place in the tree, through all the actors that fill it."""

    __slots__ = (
        "broker", "cause", "counters", "key", "message", "optional", "outbound", "parent", "role",
        "state", "subscription",
    )  # fmt: skip

    def __init__(
        self,
        key: str,
        role: Role,
        broker: str | None = None,
        *,
        optional: bool = False,
        outbound: bool = False,
        subscription: str | None = None,
    ) -> None:
        self.key = key
        self.role: Role = role
        self.broker = broker
        self.optional = optional
        """Whether the bus counts as ready while this component is still starting."""
        self.outbound = outbound
        """Whether this is a broker's publisher actor, or its publishing Connection or Channel."""
        self.subscription = subscription
        """For a Subscription and its Channels, the key of that subscription."""
        self.parent: str | None = None
        """For a Channel, the key of its Connection."""
        self.state = Readiness.STARTING
        self.message = "starting"
        self.cause: type[object] = type(None)
        """The class of the error with which the component's last actor ended."""
        self.counters: Counter[str] = Counter()

    @property
    def ready(self) -> bool:
        """Whether the component works now."""
        return self.state is Readiness.READY

    @property
    def starting(self) -> bool:
        """Whether the component has neither worked nor failed yet."""
        return self.state is Readiness.STARTING


def all_ready(components: Iterable[ComponentState]) -> bool:
    """Whether all the components are ready, apart from optional ones that are still starting."""
    return all(one.ready or (one.optional and one.starting) for one in components)


class HealthRegistry:
    """The components of one run of a bus. Thread-safe; reading it needs no lock."""

    def __init__(self, listener: Callable[[ComponentState], None]) -> None:
        self.changed = Condition()
        self.components: dict[str, ComponentState] = {}
        self.unready: dict[str, ComponentState] = {}
        self.consuming: dict[str, tuple[str, Ref]] = {}
        """The live Connections that consume, by key, each with the name of its broker."""
        self.busy: dict[str, float] = {}
        """When each subscription next has work: 0 for now, infinity while it is paused."""
        self.idle_count = 0
        """How often a subscription has run out of work that is due now."""
        self.restarts: Counter[str] = Counter()
        self.failed_publishes = 0
        """How many events in-process queues have refused. No publisher actor counts those."""
        self.fatal: str | None = None
        """Why the tree has ended for good."""
        self.stuck: dict[str, str] = {}
        """The components whose stall only a restart can end, each with its message."""
        self._listener = listener

    def add(self, component: ComponentState) -> ComponentState:
        """Register a component, which is not ready until its actor says so."""
        with self.changed:
            self.components[component.key] = component
            if not component.ready:
                self.unready[component.key] = component
        return component

    def counters(self, key: str) -> Counter[str]:
        """A component's counters, or throwaway ones if the component has been removed."""
        component = self.components.get(key)
        return Counter() if component is None else component.counters

    def remove(self, key: str) -> None:
        """Forget a component."""
        with self.changed:
            self.components.pop(key, None)
            self.unready.pop(key, None)
            self.busy.pop(key, None)
            self.changed.notify_all()

    def set(self, key: str, state: Readiness, message: str = "running") -> bool:
        """Set the state of a component, if it is registered. Returns whether anything changed."""
        with self.changed:
            component = self.components.get(key)
            if component is None or (component.state, component.message) == (state, message):
                return False
            component.state, component.message = state, message
            if component.ready:
                self.unready.pop(key, None)
            else:
                self.unready[key] = component
            self.changed.notify_all()
        self._listener(component)
        return True

    def set_restarting(self, key: str) -> None:
        """Mark a component as not ready, since its actor is ending. Its supervisor will say why."""
        with self.changed:
            if (component := self.components.get(key)) is not None and component.ready:
                component.state, component.message = Readiness.RESTARTING, "restarting"
                self.unready[key] = component

    def set_busy(self, key: str, due: float | None, mailbox: Sized = ()) -> None:
        """Say when a subscription next has work. Anything in its mailbox is work now."""
        with self.changed:
            if len(mailbox):
                due = 0.0
            if key not in self.components or self.busy.get(key) == due:
                return
            if due is None:
                del self.busy[key]
            else:
                self.busy[key] = due
            if due != 0:
                self.idle_count += 1
                self.changed.notify_all()

    def set_stuck(self, key: str, why: str | None) -> None:
        """Say why only a restart can end a component's stall, or that it has no such stall."""
        with self.changed:
            if why is None:
                self.stuck.pop(key, None)
            else:
                self.stuck[key] = why

    def add_consuming(self, key: str, broker: str, connection: Ref) -> None:
        """Register a consuming Connection that has come up."""
        with self.changed:
            self.consuming[key] = (broker, connection)

    def remove_consuming(self, key: str, connection: Ref) -> None:
        """Forget a Connection that has ended, unless another has already taken its place."""
        with self.changed:
            if key in self.consuming and self.consuming[key][1] is connection:
                del self.consuming[key]

    def count_restart(self, role: str) -> None:
        """Count an actor that has ended unasked."""
        with self.changed:
            self.restarts[role] += 1

    def count_failed_publish(self) -> None:
        """Count an event that a queue in this process has refused."""
        with self.changed:
            self.failed_publishes += 1

    def fail(self, why: str) -> None:
        """Record that the tree has ended, and will not come back by itself."""
        with self.changed:
            self.fatal = why
            self.changed.notify_all()

    def notify(self) -> None:
        """Have waiters check their conditions, for a change that is not recorded here."""
        with self.changed:
            self.changed.notify_all()

    def is_starting(self, key: str) -> bool:
        """Whether that component is registered, and has neither worked nor failed yet."""
        return (component := self.unready.get(key)) is not None and component.starting

    def wait_until(self, condition: Callable[[], object], deadline: Deadline) -> bool:
        """Block until a condition holds. Returns False at the deadline, or if the tree fails."""
        with self.changed:
            while not (self.fatal or condition()) and (left := deadline.left()):
                self.changed.wait(min(left, POLL_INTERVAL))
            return not self.fatal and bool(condition())
