"""The supervisor: it keeps its children as their specs say, and never waits for one."""

from __future__ import annotations

import enum
import logging
from collections import deque
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from actors.supervision._actor import Actor, Exit, Setback, Shutdown, Started, Timer
from actors.supervision._policy import Budget, Child, Restart, Strategy

if TYPE_CHECKING:
    from collections.abc import Iterable

    from actors.supervision._pykka import Ref

log = logging.getLogger("actors")


class Escalation(Exception):
    """A child has used up its budget, so its supervisor ends too."""


class _State(enum.Enum):
    DOWN = enum.auto()
    STARTING = enum.auto()
    RUNNING = enum.auto()
    STOPPING = enum.auto()


class _Slot:
    """One child's place, through all its incarnations."""

    def __init__(self, spec: Child) -> None:
        self.spec = spec
        self.state = _State.DOWN
        self.actor: Actor | None = None
        self.timer: Timer | None = None  # Its backoff while down; its deadline while stopping.
        self.doomed = False  # This incarnation must end.
        self.removed = False
        self.users: set[str] = set()  # Children that need it and are not down.
        self.setbacks = 0
        self.restarts: deque[float] = deque()


class _Add(NamedTuple):
    child: Child


class _Remove(NamedTuple):
    name: str


class _Due(NamedTuple):
    slot: _Slot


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
        self._initial = tuple(children)
        names = [child.name for child in self._initial]
        if len(set(names)) < len(names):
            raise ValueError(f"Children need distinct names, and these are {names}.")
        self._strategy = strategy
        self._budget = budget
        self._slots: dict[str, _Slot] = {}
        self._by_ref: dict[Ref, _Slot] = {}
        self._dependants: dict[str, dict[str, None]] = {}
        self._successors: dict[str, Child] = {}
        self._unsettled: deque[str] = deque()
        self._closing = False
        self._verdict: Escalation | None = None

    def add(self, child: Child) -> None:
        """Start a child. One of the same name is stopped first, and replaced."""
        self.ref.tell(_Add(child))

    def remove(self, name: str) -> None:
        """Stop a child and forget it. Those that need it stop first, and wait for its return."""
        self.ref.tell(_Remove(name))

    def child(self, name: str) -> Ref | None:
        """The running incarnation of a child, if there is one."""
        slot = self._slots.get(name)
        actor = slot.actor if slot is not None and slot.state is _State.RUNNING else None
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
            case _Due(slot):
                self._due(slot)
            case _Stop():
                self.on_shutdown()
            case _:
                raise TypeError(f"{type(self).__name__} has no case for {message!r}")

    def on_shutdown(self) -> None:
        self._closing = True
        self._successors.clear()

    def on_turn(self) -> None:
        while True:
            while self._unsettled:
                if (slot := self._slots.get(self._unsettled.popleft())) is not None:
                    self._advance(slot)
            last = self._slots[next(reversed(self._slots))] if self._slots else None
            if not self._closing or last is None or last.removed:
                break
            self._remove(last.spec.name)
        if self._closing and not self._slots:
            self._closing = False
            if self._verdict is not None:
                raise self._verdict
            self.stop()

    def on_stop(self) -> None:
        # Children are left only after a bug here or a plain `ref.stop()`. None may be orphaned.
        for slot in reversed(self._slots.values()):
            if slot.actor is not None:
                slot.actor.ref.tell(Shutdown())
                slot.actor.stop()
                if not slot.actor.join(slot.spec.shutdown):
                    slot.actor.interrupt()

    def _add(self, child: Child) -> None:
        if self._closing:
            return
        if child.name in self._slots:
            self._remove(child.name)
            self._successors[child.name] = child
            return
        self._slots[child.name] = _Slot(child)
        for need in child.needs:
            self._dependants.setdefault(need, {})[child.name] = None
        self._unsettled.append(child.name)

    def _remove(self, name: str) -> None:
        self._successors.pop(name, None)
        if (slot := self._slots.get(name)) is not None:
            slot.removed = True
            self._doom(slot)

    def _doom(self, slot: _Slot) -> None:
        """Have a child, and all that need it, stopped. Unless removed, they start again."""
        self._unsettled.append(slot.spec.name)
        if slot.state is not _State.DOWN:
            slot.doomed = True
        for name in slot.users:
            if not self._slots[name].doomed:
                self._doom(self._slots[name])

    def _advance(self, slot: _Slot) -> None:
        """Take the next step for one child, if those around it allow."""
        if slot.users or slot.state is _State.STOPPING:
            return
        before, after = self._neighbours(slot)
        if slot.actor is not None:
            if slot.doomed and not any(other.doomed for other in after):
                self._stop_child(slot, slot.actor)
        elif slot.removed:
            self._forget(slot)
        elif slot.timer is None and not self._closing:
            needs = [self._slots.get(name) for name in slot.spec.needs]
            if all(map(_is_up, needs + before)) and not any(other.doomed for other in after):
                self._start_child(slot)

    def _neighbours(self, slot: _Slot) -> tuple[list[_Slot | None], list[_Slot]]:
        """The children before and after one, where the strategy gives their order a meaning."""
        if self._strategy is Strategy.ONE_FOR_ONE:
            return [], []
        slots = [other for other in self._slots.values() if other is slot or not other.removed]
        at = slots.index(slot)
        return list(slots[:at]), slots[at + 1 :]

    def _start_child(self, slot: _Slot) -> None:
        for need in slot.spec.needs:
            self._slots[need].users.add(slot.spec.name)
        slot.state = _State.STARTING
        try:
            actor = slot.spec.make(*map(self.child, slot.spec.needs))
            actor.spawn(self.ref)
        except Exception as error:
            if not isinstance(error, Setback):
                log.exception("Child %r could not be made", slot.spec.name)
            self._exited(slot, error)
        else:
            slot.actor = actor
            self._by_ref[actor.ref] = slot

    def _stop_child(self, slot: _Slot, actor: Actor) -> None:
        actor.ref.tell(Shutdown())
        if slot.state is _State.STARTING:
            actor.interrupt()
        slot.state = _State.STOPPING
        slot.timer = self.after(slot.spec.shutdown, _Due(slot))

    def _started(self, ref: Ref) -> None:
        slot = self._by_ref.get(ref)
        if slot is not None and slot.state is _State.STARTING:
            slot.state = _State.RUNNING
            slot.setbacks = 0
            self.on_child_started(slot.spec.name, ref)
            self._revisit_around(slot)

    def _due(self, slot: _Slot) -> None:
        slot.timer = None
        if slot.actor is None:
            self._unsettled.append(slot.spec.name)
            return
        log.warning("Child %r did not stop in %g s", slot.spec.name, slot.spec.shutdown)
        slot.actor.stop()
        slot.actor.interrupt()
        self._exited(slot, None)

    def _exited(self, slot: _Slot, error: BaseException | None) -> None:
        asked, spec = slot.doomed, slot.spec
        if slot.actor is not None:
            del self._by_ref[slot.actor.ref]
        if slot.timer is not None:
            slot.timer.cancel()
        slot.state, slot.actor, slot.timer, slot.doomed = _State.DOWN, None, None, False
        for need in spec.needs:
            self._slots[need].users.discard(spec.name)
            self._unsettled.append(need)
        self._doom(slot)
        self._revisit_around(slot)
        self.on_child_exit(spec.name, error, asked=asked)
        done = error is None and not asked and spec.restart is Restart.TRANSIENT
        if done or spec.restart is Restart.TEMPORARY:
            slot.removed = True
        elif not asked and not self._closing:
            self._plan_restart(slot, error)

    def _plan_restart(self, slot: _Slot, error: BaseException | None) -> None:
        backoff = slot.spec.backoff
        if isinstance(error, Setback):
            slot.setbacks += 1
            failures, backoff = slot.setbacks, error.backoff or backoff
        else:
            now = monotonic()
            slot.restarts.append(now)
            while slot.restarts[0] < now - self._budget.within:
                slot.restarts.popleft()
            failures = len(slot.restarts)
            if failures > self._budget.restarts:
                self._verdict = Escalation(
                    f"{slot.spec.name} ended {failures} times in {self._budget.within:g} s, "
                    f"last with {error!r}"
                )
                self._verdict.__cause__ = error
                self.on_shutdown()
                return
        slot.timer = self.after(backoff.delay(failures), _Due(slot))
        before, after = self._neighbours(slot)
        for other in after + (before if self._strategy is Strategy.ONE_FOR_ALL else []):
            if other is not None:
                self._doom(other)

    def _forget(self, slot: _Slot) -> None:
        name = slot.spec.name
        if slot.timer is not None:
            slot.timer.cancel()
        del self._slots[name]
        for need in slot.spec.needs:
            del self._dependants[need][name]
            if not self._dependants[need]:
                del self._dependants[need]
        self._revisit_around(slot)
        if (successor := self._successors.pop(name, None)) is not None:
            self._add(successor)
        else:
            self.on_child_removed(name)

    def _revisit_around(self, slot: _Slot) -> None:
        if self._strategy is Strategy.ONE_FOR_ONE:
            self._unsettled.extend(self._dependants.get(slot.spec.name, ()))
        else:
            self._unsettled.extend(self._slots)


def _is_up(slot: _Slot | None) -> bool:
    return slot is not None and slot.state is _State.RUNNING and not slot.doomed
