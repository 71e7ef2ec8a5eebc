"""A bus's life cycle: it holds the Plan at all times, and a Runtime while it is started."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import signal
import threading
import weakref
from queue import Empty, SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING, Literal, TypeVar

from actors import promise as promises
from actors.model import Failure
from actors.plan import BrokerClient, Plan, Service, SubscriptionSpec
from actors.ports import UNBOUNDED
from actors.promise import POLL_INTERVAL
from actors.runtime import Runtime, left, wait_for_all
from actors.supervision._threads import Thread, release, reserve
from eventbus._context import current
from eventbus._errors import BusError, Closed, NotReady
from eventbus._validation import counted

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from actors.health import ComponentState
    from actors.model import Outgoing
    from actors.ports import Storage
    from eventbus._runtime.brokers import BrokerRegistry

log = logging.getLogger("eventbus")

State = Literal["new", "running", "stopping", "stopped", "forked"]
_EXIT_FLUSH = 2.0
_GRACE = (0.5, 3.5)
"""The least and the most time that brokers get to answer as the actors take leave."""
_OVERTIME = 10.0
_ENGINES: weakref.WeakSet[Engine] = weakref.WeakSet()
"""Only so that a forked child can tell each bus of the fork."""


class Engine:
    """`lock` orders all changes to the Plan and the state. Nobody waits while holding it."""

    def __init__(
        self, brokers: BrokerRegistry, storage: Callable[[], Storage] | None, *, confirm_all: bool
    ) -> None:
        self.brokers = brokers
        self.confirm_all = confirm_all
        self.lock = threading.RLock()
        self.state: State = "new"
        self.running = False
        """Whether anybody may publish straight into the producers."""
        self.runtime: Runtime | None = None
        self.plan = Plan()
        for broker in brokers.all():
            self.plan = self.plan.with_broker(broker)
        self.early: list[list[tuple[BrokerClient, Outgoing]]] = []
        """What was published before the first start: for each event, its copy for each link."""
        self.stopped = promises.Promise()
        self.unsent: Sequence[Outgoing] = ()
        self.on_change: Callable[[ComponentState | None], None] = lambda _: None
        """Told of each change of a part, and with None of the bus as a whole."""
        self.on_fork: list[Callable[[], None]] = []
        self.on_starting: list[Callable[[], object]] = []
        """Called under the lock, before the tree is made from the Plan."""
        self.on_stopping: list[Callable[[], None]] = []
        """Called when `stop` begins, before it waits for anything."""
        self.on_stopped: list[Callable[[], None]] = []
        """Called when the bus has stopped or failed."""
        self._storage = storage
        _ENGINES.add(self)

    def check_open(self) -> None:
        """Raise `Closed` unless the bus is running, or has yet to start."""
        if self.state == "forked":
            raise Closed(
                "This bus was started before the process forked, and belongs to the parent. "
                "Start the bus after the fork, or make a new one here."
            )
        if self.runtime is not None and self.runtime.health.fatal:
            raise Closed(self.runtime.health.fatal)
        if self.state in ("stopping", "stopped"):
            raise Closed(f"The bus is {self.state}. Call start() to use it again.")

    def started(self) -> Runtime:
        """The Runtime, for a call that needs one."""
        runtime = self.runtime
        if self.state != "stopping" or runtime is None or runtime.health.fatal:
            self.check_open()
        if runtime is None:
            raise NotReady("The bus is not started. Call start(), or use `with bus:`.")
        return runtime

    def start(self) -> None:
        """Start the tree, unless it runs."""
        # A stop waits for handlers, so a handler cannot wait for the stop.
        if self.state in ("stopping", "stopped") and not self._in_own_handler():
            promises.wait(self.stopped, None)
        if self.state != "stopped":
            self.check_open()
        with self.lock:
            if self.state not in ("new", "stopped"):
                return
            for callback in self.on_starting:
                callback()
            storage = None if self._storage is None else self._storage()
            runtime = Runtime(self.plan, storage, self.on_change, self._failed)
            for copies in self.early:
                for broker, outgoing in copies:
                    broker.producer.put(outgoing, UNBOUNDED)
            self.early = []
            self.runtime, self.stopped, self.unsent = runtime, promises.Promise(), ()
            self.state, self.running = "running", True
            atexit.register(self._exit)
            reserve(runtime)
            runtime.start()

    def stop(self, timeout: float, *, wait: bool) -> Sequence[Outgoing]:
        """Stop, on this thread or on another. Returns what is unsent, to one caller that waits."""
        if self.state == "forked":
            return ()
        deadline = monotonic() + timeout
        with self.lock:
            state, runtime, stopped = self.state, self.runtime, self.stopped
            if state == "new":
                return self._stop_unstarted()
            if state == "running":
                self.state, self.running = "stopping", False
        if state == "running" and runtime is not None:
            try:
                steps = wind_down(self, runtime, deadline)
            except BaseException:
                self._finish(runtime, lambda: None, 0.0)
                raise
            if wait:
                self._finish(runtime, steps, deadline)
            else:
                arguments = runtime, steps, deadline
                Thread(
                    target=self._finish, args=arguments, name="eventbus-stop", daemon=True
                ).start()
        if not wait or promises.wait(stopped, left(deadline) + _OVERTIME) is None:
            return ()
        unsent, self.unsent = self.unsent, ()
        return unsent

    def add_service(self, service: Service) -> None:
        """Add to the Plan an actor that the whole bus shares."""
        with self.lock:
            self.plan = self.plan.set(services=self.plan.services.append(service))
            if self.runtime is not None and self.state != "forked":
                self.runtime.add_service(service)

    def listen(self, subscription: SubscriptionSpec) -> promises.Promise | None:
        """Add to the Plan, or change consumers. The promise says when ended consumers have
        closed.
        """
        with self.lock:
            self.plan = self.plan.with_subscription(subscription)
            live = self.runtime is not None and self.state == "running"
            return self.runtime.listen(subscription) if self.runtime and live else None

    def unlisten(self, key: str) -> promises.Promise | None:
        """Remove from the Plan. The promise says when its actors have ended."""
        with self.lock:
            self.plan = self.plan.without_subscription(key)
            return None if self.runtime is None else self.runtime.unlisten(key)

    def _in_own_handler(self) -> bool:
        handler_context, runtime = current.get(), self.runtime
        return bool(
            handler_context
            and handler_context.calling
            and runtime
            and handler_context.control.health is runtime.health
        )

    def _finish(self, runtime: Runtime, steps: Callable[[], None], deadline: float) -> None:
        grace, most = _GRACE
        try:
            steps()
            grace = min(max(left(deadline), grace), most)
        finally:
            try:
                self.unsent = self._unsent(runtime.end(grace))
            finally:
                atexit.unregister(self._exit)
                with self.lock:
                    self.state, self.runtime, stopped = "stopped", None, self.stopped
                try:
                    self._tell_stopped()
                finally:
                    release(runtime)
                    promises.resolve(stopped)

    def _unsent(self, by_broker: dict[str, Sequence[Outgoing]]) -> list[Outgoing]:
        events = {
            id(outgoing.promise._whole or outgoing.promise): outgoing
            for unsent in by_broker.values()
            for outgoing in unsent
            if not promises.is_covered(outgoing.promise)
        }
        if events:
            unsent = counted(len(events), "event")
            log.error("The bus stopped with %s neither confirmed nor stored", unsent)
        return list(events.values())

    def _stop_unstarted(self) -> Sequence[Outgoing]:
        early, self.early, self.state = self.early, [], "stopped"
        promises.resolve(self.stopped)
        for _, outgoing in (copy for copies in early for copy in copies):
            promises.resolve(outgoing.promise, Failure("closed", "The bus was never started."))
        self._tell_stopped()
        return [copies[0][1] for copies in early if copies[0][1].message.persist]

    def _failed(self, why: str) -> None:
        self.running = False
        log.critical("%s", why)
        self._tell_stopped()

    def _tell_stopped(self) -> None:
        for callback in self.on_stopped.copy():
            callback()

    def _exit(self) -> None:
        self.stop(_EXIT_FLUSH, wait=True)

    def _forked(self) -> None:
        self.lock = threading.RLock()
        if self.state in ("running", "stopping"):
            self.state, self.running = "forked", False
        for callback in self.on_fork:
            callback()


def _after_fork() -> None:
    for engine in list(_ENGINES):
        engine._forked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


_DELIVERY_SHARE = 0.8
"""How much of the timeout may go to delivering. The rest is for calls that still run."""
_ECHO = 2.0
_LAST_FLUSH = 0.5


def wind_down(engine: Engine, runtime: Runtime, deadline: float) -> Callable[[], None]:
    """Stop the intake from brokers now. Returns the steps that wait."""
    brokers = runtime.plan.brokers
    remote = {name for name, broker in brokers.items() if broker.buffer is not None}
    # Replies stay open to the end, since the handlers that finish may make requests.
    subscriptions = [
        one
        for one in runtime.plan.subscriptions.values()
        if not any(consumer.queue.kind == "replies" for consumer in one.consumers)
    ]
    # A transient queue goes with its subscription. So that `with bus: bus.publish(...)` is heard
    # on a broker too, transient subscriptions get a moment while this bus's own events are out.
    echo = any(brokers[name].producer.pending for name in remote)

    def stops_at_once(subscription: SubscriptionSpec) -> bool:
        consumers = [consumer for consumer in subscription.consumers if consumer.broker in remote]
        return any(consumer.queue.dedicated or not echo for consumer in consumers)

    runtime.drain(filter(stops_at_once, subscriptions))
    for one in subscriptions:
        if one.control is not None:
            one.control.hurry()
    runtime.health.notify()
    engine.on_change(None)
    for callback in engine.on_stopping.copy():
        callback()
    staying = [one for one in subscriptions if one.control is not None and not one.control.closing]

    def steps() -> None:
        if staying:
            _deliver(engine, runtime, staying, deadline)
        wait_for_all(runtime.drain(subscriptions), deadline)
        _flush(engine, runtime, max(deadline, monotonic() + _LAST_FLUSH))
        _let_declarations_bind(runtime, subscriptions, min(deadline, monotonic() + _ECHO))

    return steps


def _deliver(
    engine: Engine, runtime: Runtime, staying: Sequence[SubscriptionSpec], deadline: float
) -> None:
    """Deliver what was published in this process, and what that publishes."""
    now = monotonic()
    names = {consumer.broker for subscription in staying for consumer in subscription.consumers}
    brokers = [runtime.plan.brokers[name] for name in names]
    until = now + (deadline - now) * _DELIVERY_SHARE
    if any(broker.buffer is not None for broker in brokers):
        until = min(until, now + _ECHO)

    def flush(by: float) -> bool:
        return wait_for_all(runtime.flush(brokers, final=True), by) is promises.SAFE

    # A retry is worth waiting for only if it would be lost, and is due in time.
    horizon = now if engine.brokers.stored else min(until, now + 86_400)
    runtime.wait_idle(flush, names, until, horizon)


def _flush(engine: Engine, runtime: Runtime, deadline: float) -> None:
    brokers = list(runtime.plan.brokers.values())
    pending = dict(zip(brokers, runtime.flush(brokers, final=True), strict=True))
    if not engine.confirm_all and len(engine.brokers.main) > 1:
        one = promises.Promise()
        promises.combine(one, [pending[broker] for broker in engine.brokers.main], 1)
        wait_for_all([one], deadline)
        for broker in engine.brokers.main:
            if broker.buffer is not None and broker.buffer.down:
                del pending[broker]
    wait_for_all(pending.values(), deadline)


def _let_declarations_bind(
    runtime: Runtime, subscriptions: Sequence[SubscriptionSpec], deadline: float
) -> None:
    """A program may start a bus only to make its groups and queues."""
    unready = runtime.health.unready
    keys = [
        consumer.key
        for one in subscriptions
        for consumer in one.consumers
        if consumer.queue.dedicated
    ]
    keys = [key for key in keys if key in unready]

    def bound() -> bool:
        return not any(key in unready and unready[key].message == "starting" for key in keys)

    runtime.wait_until(bound, deadline)


T = TypeVar("T")


def next_from(queue: SimpleQueue[T]) -> T:
    """Wait in spells, since a signal that lands on another thread does not wake this one."""
    while True:
        with contextlib.suppress(Empty):
            return queue.get(timeout=POLL_INTERVAL)


def run(engine: Engine, stop: Callable[[], None]) -> None:
    """Start, block until a signal comes or the bus ends by itself, then stop."""
    if threading.current_thread() is not threading.main_thread():
        raise BusError("run() needs the main thread for signals. Here, use start() and stop().")
    alarm: SimpleQueue[None] = SimpleQueue()  # Unlike an Event, it is safe in a signal handler.

    def notify(*_: object) -> None:
        alarm.put(None)

    before = {number: signal.signal(number, notify) for number in (signal.SIGTERM, signal.SIGINT)}
    engine.on_stopping.append(notify)
    engine.on_stopped.append(notify)
    try:
        engine.start()
        runtime = engine.runtime
        next_from(alarm)
    finally:
        # From here on, a second signal does what it would have done without the bus.
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        engine.on_stopping.remove(notify)
        engine.on_stopped.remove(notify)
    stop()
    if runtime is not None and runtime.health.fatal:
        raise Closed(runtime.health.fatal)
