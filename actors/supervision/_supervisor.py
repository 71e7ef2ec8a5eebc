"""The supervisor: it keeps its children as their specs say, and never waits for one."""

from __future__ import annotations

import enum
import heapq
import itertools
import logging
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from actors.supervision._actor import Actor, Exit, Setback, Shutdown, Started, Timer
from actors.supervision._clock import monotonic
from actors.supervision._policy import Backoff, Budget, Restart, Strategy
from actors.supervision._pykka import Ref

log = logging.getLogger("actors")

_LASTED = 1.0
"""After running for this many seconds, a child counts as recovered from its setbacks."""
_FREE_SHORT_RUNS = 4
"""How many shorter runs in a row are put down to chance. Each further one adds to the backoff."""


class Child(NamedTuple):
    """Describes how a supervisor makes, restarts and stops one actor."""

    name: str
    make: Callable[..., Actor]
    """Returns a new, unstarted actor. It is given a `Ref` for each of `needs`."""
    restart: Restart = Restart.PERMANENT
    needs: tuple[str, ...] = ()
    """Siblings that must run first. The child stops before they do, and restarts with them."""
    backoff: Backoff = Backoff()
    shutdown: float = 5.0
    """How many seconds the child may take to stop, before it is interrupted and left behind."""


class Escalation(Exception):
    """A child has used up its budget, so its supervisor ends too."""


class _Add(NamedTuple):
    child: Child


class _Remove(NamedTuple):
    name: str


class _ChildDue(NamedTuple):
    name: str


class _Stop(NamedTuple):
    pass


class Supervisor(Actor):
    """Starts `children` in order, restarts them, and stops them in reverse order.

    It is an `Actor`, so it can be another supervisor's child. `add`, `remove`, `child` and
    `shutdown` are safe from any thread. A subclass may override the `on_child_…` hooks.
    """

    def __init__(
        self,
        children: Iterable[Child] = (),
        *,
        strategy: Strategy = Strategy.ONE_FOR_ONE,
        budget: Budget = Budget(),  # noqa: B008 (a tuple)
    ) -> None:
        super().__init__()
        self._initial = tuple(map(_checked, children))
        names = [child.name for child in self._initial]
        if len(set(names)) < len(names):
            raise ValueError(f"Children need distinct names, and these are {names}.")
        self._strategy = strategy = Strategy(strategy)
        self._budget = budget
        # A plain dict takes longer to find its last entry with each one deleted from its end.
        self._slots: OrderedDict[str, Slot] = OrderedDict()
        self._order = None if strategy is Strategy.ONE_FOR_ONE else StartOrder()
        self._by_ref: dict[Ref, Slot] = {}
        self._dependants: dict[str, dict[str, None]] = {}
        self._successors: dict[str, Child] = {}
        self._to_check: deque[str] = deque()
        self._closing = False
        self._escalation: Escalation | None = None

    def add(self, child: Child) -> None:
        """Start a child. A child of the same name is stopped first, and replaced."""
        self.ref.tell(_Add(_checked(child)))

    def remove(self, name: str) -> None:
        """Stop a child and forget it. Children that need it stop first, and wait for its return."""
        self.ref.tell(_Remove(name))

    def child(self, name: str) -> Ref | None:
        """The running incarnation of a child, if there is one."""
        slot = self._slots.get(name)
        actor = slot.actor if slot is not None and slot.state is ChildState.RUNNING else None
        return None if actor is None else actor.ref

    def shutdown(self, timeout: float | None = None) -> bool:
        """Stop the children in order, then the supervisor. Returns whether all ended in time."""
        self.ref.tell(_Stop())
        return self.join(timeout)

    def on_child_started(self, name: str, ref: Ref) -> None:
        """A child's `on_start` has returned."""

    def on_child_exit(self, name: str, error: BaseException | None, *, asked: bool) -> None:
        """A child has ended; `asked` says whether this supervisor wanted it to."""

    def on_child_removed(self, name: str) -> None:
        """A child has ended for good."""

    def on_start(self) -> None:
        for child in self._initial:
            self._add(child)

    def on_receive(self, message: object) -> None:
        match message:
            case Started(ref):
                self._started(ref)
            case Exit(ref, error):
                if (slot := self._by_ref.get(ref)) is not None:
                    self._exited(slot, error)
            case _Add(child):
                self._add(child)
            case _Remove(name):
                self._remove(name)
            case _ChildDue(name):
                self._due(self._slots[name])
            case _Stop():
                self.on_shutdown()
            case _:
                raise TypeError(f"{type(self).__name__} has no case for {message!r}")

    def on_shutdown(self) -> None:
        self._closing = True
        self._successors.clear()

    def on_turn(self) -> None:
        while True:
            self._advance_all()
            last = next(reversed(self._slots.values()), None)
            if not self._closing or last is None or last.removed:
                break
            self._remove(last.spec.name)
        if self._closing and not self._slots:
            if self._escalation is not None:
                raise self._escalation
            self.stop()

    def on_stop(self) -> None:
        # Children are left only after a bug here or a plain `ref.stop()`. None may be orphaned.
        while self._slots:
            slot = self._slots.popitem()[1]
            if (actor := slot.actor) is None:
                continue
            actor.ref.tell(Shutdown())
            actor.stop()
            if slot.state is ChildState.STARTING:
                _interrupt(actor)
            if not actor.join(slot.spec.shutdown):
                _abandon(slot.spec, actor)
        self._by_ref.clear()

    def _add(self, child: Child) -> None:
        if self._closing:
            return
        if child.name in self._slots:
            self._remove(child.name)
            self._successors[child.name] = child
            return
        slot = self._slots[child.name] = Slot(child)
        for need in child.needs:
            self._dependants.setdefault(need, {})[child.name] = None
        self._to_check.append(child.name)
        if self._order is not None:
            self._order.append(slot)
            # Children that need it would block it for ever if they stayed ahead of it.
            for other in sorted(self._all_that_need(child.name), key=lambda s: s.position):
                self._order.append(other)
                self._slots.move_to_end(other.spec.name)

    def _all_that_need(self, name: str) -> set[Slot]:
        found: set[Slot] = set()
        names = [name]
        while names:
            for other in self._dependants.get(names.pop(), ()):
                if self._slots[other] not in found:
                    found.add(self._slots[other])
                    names.append(other)
        return found

    def _remove(self, name: str) -> None:
        self._successors.pop(name, None)
        if (slot := self._slots.get(name)) is not None:
            slot.removed = True
            self._mark_to_stop(slot)

    def _mark_to_stop(self, slot: Slot) -> None:
        """Have a child stopped, with all children that need it. Unless removed, they restart."""
        slots = [slot]
        while slots:
            slot = slots.pop()
            if slot.must_stop:
                continue
            slot.must_stop = slot.state is not ChildState.DOWN
            self._to_check.append(slot.spec.name)
            if self._order is not None:
                self._order.note(slot)
            slots += (self._slots[name] for name in slot.users)

    def _advance_all(self) -> None:
        while True:
            while self._to_check:
                if (slot := self._slots.get(self._to_check.popleft())) is not None:
                    self._advance(slot)
            if self._order is not None:
                for turn in (self._order.next_to_stop, self._order.next_to_start):
                    if (slot := turn()) is not None:
                        self._advance(slot)
            if not self._to_check:
                return

    def _advance(self, slot: Slot) -> None:
        """Take the next step for one child, if its siblings allow."""
        if slot.users or slot.state is ChildState.STOPPING:
            return
        order = self._order
        if slot.actor is not None:
            if slot.must_stop and (order is None or order.next_to_stop() is slot):
                self._stop_child(slot, slot.actor)
        elif slot.removed:
            self._forget(slot)
        elif slot.timer is None and not self._closing:
            met = all(name in self._slots and self._slots[name].up for name in slot.spec.needs)
            if met and (order is None or order.next_to_start() is slot):
                self._start_child(slot)

    def _start_child(self, slot: Slot) -> None:
        for need in slot.spec.needs:
            self._slots[need].users.add(slot.spec.name)
        slot.state = ChildState.STARTING
        try:
            actor = slot.spec.make(*map(self.child, slot.spec.needs))
            if not isinstance(actor, Actor):
                raise TypeError(
                    f"Child {slot.spec.name!r} was made as {type(actor).__name__}. "
                    "Return a new, unstarted instance of a subclass of Actor."
                )
            actor.spawn(self.ref)
        except BaseException as error:
            if not isinstance(error, Setback):
                log.exception("Child %r could not be made", slot.spec.name)
            self._exited(slot, error)
        else:
            slot.actor = actor
            self._by_ref[actor.ref] = slot

    def _stop_child(self, slot: Slot, actor: Actor) -> None:
        actor.ref.tell(Shutdown())
        if slot.state is ChildState.STARTING:
            _interrupt(actor)
        slot.state = ChildState.STOPPING
        slot.timer = self.after(slot.spec.shutdown, _ChildDue(slot.spec.name))

    def _started(self, ref: Ref) -> None:
        slot = self._by_ref.get(ref)
        if slot is not None and slot.state is ChildState.STARTING:
            slot.state = ChildState.RUNNING
            slot.setbacks, slot.started_at = 0, monotonic()
            self.on_child_started(slot.spec.name, ref)
            self._to_check.extend(self._dependants.get(slot.spec.name, ()))

    def _due(self, slot: Slot) -> None:
        slot.timer = None
        if slot.actor is None:
            self._to_check.append(slot.spec.name)
            return
        _abandon(slot.spec, slot.actor)
        self._exited(slot, None)

    def _exited(self, slot: Slot, error: BaseException | None) -> None:
        asked, spec = slot.must_stop, slot.spec
        if slot.actor is not None:
            del self._by_ref[slot.actor.ref]
        if slot.timer is not None:
            slot.timer.cancel()
        if slot.started_at is not None:
            progress = isinstance(error, Setback) and error._is_progress
            if monotonic() - slot.started_at >= _LASTED or progress:
                slot.short_runs = 0
            elif not asked:
                slot.short_runs += 1
            slot.started_at = None
        slot.state, slot.actor, slot.timer, slot.must_stop = ChildState.DOWN, None, None, False
        for need in spec.needs:
            self._slots[need].users.discard(spec.name)
            self._to_check.append(need)
        self._mark_to_stop(slot)
        self.on_child_exit(spec.name, error, asked=asked)
        done = error is None and not asked and spec.restart is Restart.TRANSIENT
        if done or spec.restart is Restart.TEMPORARY:
            slot.removed = True
        elif not asked and not self._closing:
            self._plan_restart(slot, error)

    def _plan_restart(self, slot: Slot, error: BaseException | None) -> None:
        backoff = slot.spec.backoff
        if isinstance(error, Setback):
            slot.setbacks += 1
            failures = slot.setbacks + max(slot.short_runs - _FREE_SHORT_RUNS, 0)
            backoff = error.backoff or backoff
        else:
            now = monotonic()
            slot.restarts.append(now)
            while slot.restarts[0] < now - self._budget.within:
                slot.restarts.popleft()
            failures = len(slot.restarts)
            if failures > self._budget.restarts:
                self._escalation = Escalation(
                    f"{slot.spec.name} ended {failures} times in {self._budget.within:g} s, "
                    f"last with {error!r}"
                )
                self._escalation.__cause__ = error
                self.on_shutdown()
                return
        slot.timer = self.after(backoff._delay(failures), _ChildDue(slot.spec.name))
        if self._order is not None:
            for other in reversed(self._slots.values()):
                if other is slot and self._strategy is Strategy.REST_FOR_ONE:
                    break
                self._mark_to_stop(other)

    def _forget(self, slot: Slot) -> None:
        name = slot.spec.name
        if slot.timer is not None:
            slot.timer.cancel()
        del self._slots[name]
        if self._order is not None:
            self._order.discard(slot)
        for need in set(slot.spec.needs):
            del self._dependants[need][name]
            if not self._dependants[need]:
                del self._dependants[need]
        if (successor := self._successors.pop(name, None)) is not None:
            self._add(successor)
        else:
            self.on_child_removed(name)


def _checked(child: Child) -> Child:
    """Raise on the caller's thread for a child that would end the supervisor, or never start."""
    if not isinstance(child, Child):
        raise TypeError(f"A supervisor takes Child(name, make), not {child!r}.")
    if isinstance(child.needs, str):
        raise TypeError(f"The needs of {child.name!r} are a tuple: needs=({child.needs!r},).")
    if child.name in child.needs:
        raise ValueError(f"Child {child.name!r} needs itself, so it could never start.")
    # A name such as "temporary" would otherwise count as permanent.
    return child._replace(restart=Restart(child.restart))


def _interrupt(actor: Actor) -> None:
    try:
        actor.interrupt()
    except BaseException:
        log.exception("%s could not be interrupted", type(actor).__name__)


def _abandon(spec: Child, actor: Actor) -> None:
    """Give up on a child that has not stopped, since its thread cannot be killed.

    The thread ends when it next reads its inbox.
    """
    log.warning("Child %r did not stop in %g s", spec.name, spec.shutdown)
    actor.stop()
    _interrupt(actor)


class ChildState(enum.Enum):
    """Where a child is in its life."""

    DOWN = enum.auto()
    STARTING = enum.auto()
    RUNNING = enum.auto()
    STOPPING = enum.auto()


class Slot:
    """One child's place, through all its incarnations."""

    def __init__(self, spec: Child) -> None:
        self.spec = spec
        self.position = 0
        self.state = ChildState.DOWN
        self.actor: Actor | None = None
        self.timer: Timer | None = None  # Its backoff while down; its deadline while stopping.
        self.must_stop = False  # This incarnation must end.
        self.removed = False
        self.users: set[str] = set()  # Children that need it and are not down.
        self.started_at: float | None = None
        self.setbacks = 0  # Since its last start.
        self.short_runs = 0
        self.restarts: deque[float] = deque()

    @property
    def up(self) -> bool:
        return self.state is ChildState.RUNNING and not self.must_stop


class StartOrder:
    """Lets children start one by one in order, and stop one by one in reverse."""

    def __init__(self) -> None:
        self._positions = itertools.count(1)
        self._slots: dict[int, Slot] = {}
        # Heaps of positions, the second negated. An entry that no longer applies is dropped when
        # it comes to the top.
        self._unready: list[int] = []
        self._to_stop: list[int] = []

    def append(self, slot: Slot) -> None:
        """Put a child last, whether it is new or not."""
        self.discard(slot)
        slot.position = next(self._positions)
        self._slots[slot.position] = slot
        self.note(slot)

    def discard(self, slot: Slot) -> None:
        self._slots.pop(slot.position, None)

    def note(self, slot: Slot) -> None:
        """Queue a child that is no longer up for its turn to start, and to stop if it must."""
        if len(self._unready) > 2 * len(self._slots) + 64:
            self._unready = sorted(self._slots.keys() & self._unready)
        heapq.heappush(self._unready, slot.position)
        if slot.must_stop:
            heapq.heappush(self._to_stop, -slot.position)

    def next_to_stop(self) -> Slot | None:
        while self._to_stop:
            slot = self._slots.get(-self._to_stop[0])
            if slot is not None and slot.must_stop:
                return slot
            heapq.heappop(self._to_stop)
        return None

    def next_to_start(self) -> Slot | None:
        while self._unready:
            slot = self._slots.get(self._unready[0])
            if slot is not None and not slot.up and not slot.removed:
                last = self.next_to_stop()
                return slot if last is None or last.position < slot.position else None
            heapq.heappop(self._unready)
        return None
