"""Starting a bus, the order in which it stops, and `run`: the only code that touches signals."""

import atexit
import contextlib
import logging
import signal
import threading
from collections.abc import Callable, Sequence
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic
from typing import TypeVar

from actors import log as actor_log
from actors import promise as promises
from actors.health import HealthRegistry
from actors.model import Outgoing
from actors.plan import SubscriptionSpec
from actors.promise import POLL_INTERVAL, Deadline, Failure, Promise
from actors.supervision._threads import Thread, release, reserve
from eventbus._context import ThisProcess, current
from eventbus._errors import BusError, Closed, ConfigError
from eventbus._runtime.runtime import BusState, Runtime
from eventbus._runtime.waiting import flush_each, until_idle
from eventbus._validation import counted

log = logging.getLogger("eventbus")

T = TypeVar("T")

_EXIT_FLUSH = 2.0
_LEAST_GRACE, _MOST_GRACE = 0.5, 3.5
"""How long brokers get to answer as the actors close their channels."""
_OVERTIME = 10.0
_DELIVERY_SHARE = 0.8
"""How much of the timeout may go to delivering. The rest is for calls that still run."""
_ROUND_TRIP = 2.0
"""How long a stop waits for the bus's own events to come back, and for declarations."""
_LAST_FLUSH = 0.5


def start(runtime: Runtime) -> None:
    """Start the bus, unless it runs."""
    if ThisProcess.importing_handler:
        raise ConfigError(
            "A worker process imports the handler's module, and that starts a bus. "
            "Put the code that starts it under `if __name__ == '__main__':`."
        )
    # A stop waits for handlers, so a handler cannot wait for the stop.
    if runtime.state in (BusState.STOPPING, BusState.STOPPED) and not _in_own_handler(runtime):
        promises.wait(runtime.stopped, None)
    if runtime.state is not BusState.STOPPED:
        runtime.check_open()
    with runtime.lock:
        if runtime.state not in (BusState.NEW, BusState.STOPPED):
            return
        for callback in runtime.on_starting:
            callback()
        runtime.open()
        runtime.at_exit = atexit.register(lambda: stop(runtime, _EXIT_FLUSH, wait=True))
        reserve(runtime.health)
        runtime.start_actors()


def stop(runtime: Runtime, timeout: float, *, wait: bool) -> Sequence[Outgoing]:
    """Stop, on this thread or on another. Returns what is unsent, to one caller that waits."""
    if runtime.state is BusState.FORKED:
        return ()
    deadline = Deadline(timeout)
    with runtime.lock:
        state, health, stopped = runtime.state, runtime.health, runtime.stopped
        if state is BusState.NEW:
            return _stop_unstarted(runtime)
        if state is BusState.RUNNING:
            runtime.state, runtime.running = BusState.STOPPING, False
    if state is BusState.RUNNING and health is not None:
        try:
            _stop_intake(runtime, health)
        except BaseException:
            _end(runtime, health, _LEAST_GRACE, Deadline(0))
            raise
        finish = partial(_finish, runtime, health, deadline)
        if wait:
            finish()
        else:
            Thread(target=finish, name="eventbus-stop", daemon=True).start()
    if not wait or promises.wait(stopped, deadline.left() + _OVERTIME) is None:
        return ()
    unsent, runtime.unsent = runtime.unsent, ()
    return unsent


def run(runtime: Runtime, stop_bus: Callable[[], None]) -> None:
    """Start, block until a signal comes or the bus ends by itself, then stop."""
    check_main_thread()
    ended: SimpleQueue[None] = SimpleQueue()  # Unlike an Event, it is safe in a signal handler.

    def notify(*_: object) -> None:
        ended.put(None)

    before = {number: signal.signal(number, notify) for number in (signal.SIGTERM, signal.SIGINT)}
    runtime.on_stopping.append(notify)
    runtime.on_stopped.append(notify)
    try:
        start(runtime)
        health = runtime.health
        next_from(ended)
    finally:
        # From here on, a second signal does what it would have done without the bus.
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        runtime.on_stopping.remove(notify)
        runtime.on_stopped.remove(notify)
    stop_bus()
    if health is not None and health.fatal:
        raise Closed(health.fatal)


def check_main_thread() -> None:
    """Raise `BusError` on any other thread, where `run` could not handle signals."""
    if threading.current_thread() is not threading.main_thread():
        raise BusError("run() needs the main thread for signals. Here, use start() and stop().")


def next_from(queue: SimpleQueue[T]) -> T:
    """Wait for an item. It polls, since a signal that lands on another thread wakes no other."""
    while True:
        with contextlib.suppress(Empty):
            return queue.get(timeout=POLL_INTERVAL)


def _stop_intake(runtime: Runtime, health: HealthRegistry) -> None:
    """The first step of a stop, which never waits: take no more from remote brokers."""
    remote = {broker.name: broker for broker in runtime.clients() if not broker.in_process}
    # A transient queue goes with its subscription. So that `with bus: bus.publish(...)` is heard
    # on a broker too, transient subscriptions get a moment while this bus's own events are out.
    sending = any(broker.producer.pending for broker in remote.values())
    for spec in _subscriptions(runtime):
        if (control := runtime.resources.controls.get(spec.key)) is not None:
            queues = [consumer.queue for consumer in spec.consumers if consumer.broker in remote]
            if any(queue.dedicated or not sending for queue in queues):
                control.close()
            control.flush_batches()
    health.notify()
    runtime.announce(None)
    for callback in runtime.on_stopping.copy():
        callback()


def _finish(runtime: Runtime, health: HealthRegistry, deadline: Deadline) -> None:
    """The other steps of a stop, in their order."""
    grace = _LEAST_GRACE
    try:
        _deliver_what_was_published(runtime, health, deadline)
        _let_calls_finish(runtime, deadline)
        _flush(runtime, Deadline(max(deadline.left(), _LAST_FLUSH)))
        _let_declarations_bind(runtime, health, Deadline(min(deadline.left(), _ROUND_TRIP)))
        grace = min(max(deadline.left(), _LEAST_GRACE), _MOST_GRACE)
    finally:
        _end(runtime, health, grace, deadline)


def _deliver_what_was_published(
    runtime: Runtime, health: HealthRegistry, deadline: Deadline
) -> None:
    """Deliver to the subscriptions that are still open, and so also what their handlers publish."""
    controls = runtime.resources.controls.copy()
    staying = [
        s for s in _subscriptions(runtime) if s.key in controls and not controls[s.key].closing
    ]
    if not staying:
        return
    names = {consumer.broker for spec in staying for consumer in spec.consumers}
    brokers = [broker for broker in runtime.clients() if broker.name in names]
    seconds = deadline.left() * _DELIVERY_SHARE
    if not all(broker.in_process for broker in brokers):
        seconds = min(seconds, _ROUND_TRIP)
    until = Deadline(seconds)

    def flushed() -> bool:
        return promises.wait_for_all(flush_each(brokers, final=True).values(), until) is True

    # A retry is worth waiting for only if it would be lost, and is due in time.
    horizon = monotonic() + (0 if runtime.brokers.stored else min(seconds, 86_400))
    until_idle(health, brokers, flushed, until, horizon)


def _let_calls_finish(runtime: Runtime, deadline: Deadline) -> None:
    replies = {s.key for s in runtime.plan.subscriptions.values() if s.kind == "replies"}
    controls = runtime.resources.controls.copy().values()
    promises.wait_for_all([one.close() for one in controls if one.key not in replies], deadline)


def _flush(runtime: Runtime, deadline: Deadline) -> None:
    pending, main = flush_each(runtime.clients(), final=True), runtime.brokers.main
    if not runtime.confirm_all and len(main) > 1:
        promises.combine(one := Promise(), [pending[broker] for broker in main], 1)
        promises.wait(one, deadline)
        for broker in main:
            if broker.producer.down:
                del pending[broker]
    promises.wait_for_all(pending.values(), deadline)


def _let_declarations_bind(runtime: Runtime, health: HealthRegistry, deadline: Deadline) -> None:
    """A program may start a bus only to make its groups and queues."""
    consumers = [consumer for spec in _subscriptions(runtime) for consumer in spec.consumers]
    keys = [one.key for one in consumers if one.queue.dedicated and health.is_starting(one.key)]
    health.wait_until(lambda: not any(map(health.is_starting, keys)), deadline)


def _end(runtime: Runtime, health: HealthRegistry, grace: float, deadline: Deadline) -> None:
    """The last step of a stop: end the actors, and note what is unsent."""
    stopped = runtime.stopped
    try:
        events = {
            id(outgoing.promise._combined or outgoing.promise): outgoing
            for unsent in runtime.stop_actors(grace).values()
            for outgoing in unsent
            if not promises.is_safe_elsewhere(outgoing.promise)
        }
        if events:
            count = counted(len(events), "event")
            log.error("The bus stopped with %s neither confirmed nor stored", count)
        runtime.unsent = list(events.values())
    finally:
        atexit.unregister(runtime.at_exit)
        runtime.mark_stopped()
        try:
            runtime.announce_stopped()
            actor_log.flush(max(deadline.left(), _LAST_FLUSH))
        finally:
            release(health)
            promises.resolve(stopped)


def _stop_unstarted(runtime: Runtime) -> Sequence[Outgoing]:
    early, runtime.early, runtime.state = runtime.early, [], BusState.STOPPED
    promises.resolve(runtime.stopped)
    for _, outgoing in (copy for copies in early for copy in copies):
        promises.resolve(outgoing.promise, Failure("closed", "The bus was never started."))
    runtime.announce_stopped()
    return [copies[0][1] for copies in early if copies[0][1].message.persist]


def _subscriptions(runtime: Runtime) -> list[SubscriptionSpec]:
    """All but those for replies, which stay to the end: handlers that finish may make requests."""
    return [spec for spec in runtime.plan.subscriptions.values() if spec.kind != "replies"]


def _in_own_handler(runtime: Runtime) -> bool:
    context = current.get()
    control = context.control if context is not None and context.calling else None
    return control is not None and control.belongs_to(runtime.health)
