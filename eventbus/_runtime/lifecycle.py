"""Starting a bus, the order in which it stops, and `run`: the only code that touches signals."""

import atexit
import contextlib
import logging
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

from actors import log as actor_log
from actors import promise as promises
from actors.health import HealthRegistry
from actors.model import Outgoing
from actors.plan import SubscriptionSpec
from actors.ports import BrokerClient
from actors.promise import POLL_INTERVAL, Deadline, Failure, Promise
from actors.supervision._clock import monotonic
from actors.supervision._mailbox import get_within
from actors.supervision._threads import Thread, release, reserve, simple_queue
from actors.supervisor import KEYED_SHUTDOWN
from eventbus._context import ThisProcess
from eventbus._errors import BusError, Closed, ConfigError
from eventbus._runtime import host
from eventbus._runtime.runtime import BusState, Runtime
from eventbus._runtime.waiting import flush_each, until_idle
from eventbus._validation import counted

log = logging.getLogger("eventbus")

T = TypeVar("T")

_EXIT_FLUSH = 2.0
_LEAST_GRACE, _MOST_GRACE = 0.5, 3.5
"""How long brokers get to answer as the actors close their channels."""
_GRACE_EACH = 0.005
"""What each subscription adds to that, as far as the timeout allows."""
_OVERTIME = 10.0
"""How long to wait for a stop past its timeout, and for the lifespan after a failed start."""
_DELIVERY_SHARE = 0.8
"""How much of the timeout may go to delivering. The rest is for calls that still run."""
_ROUND_TRIP = 2.0
"""How long a stop waits for the bus's own events to come back, and for declarations."""
_LAST_FLUSH = 0.5
_LEAST_TO_LEAVE = 2.0
"""The least time that the lifespan gets to exit, even when the stop has none left."""


def start(runtime: Runtime) -> None:
    """Start the bus, unless it is running already."""
    if ThisProcess.importing_handler:
        raise ConfigError(
            "A worker process imports the handler's module, and that starts a bus. "
            "Put the code that starts it under `if __name__ == '__main__':`."
        )
    # A stop waits for handlers, so a handler cannot wait for the stop.
    if runtime.state in (BusState.STOPPING, BusState.STOPPED) and not runtime.in_own_handler():
        promises.wait(runtime.stopped, None)
    if runtime.state is not BusState.STOPPED:
        runtime.check_open()
    host.prepare_threads()
    with runtime.starting:
        if runtime.state in (BusState.NEW, BusState.STOPPED):
            with _in_lifespan(runtime):
                _open(runtime)
    if (health := runtime.health) is not None:
        host.quiesce_if_uwsgi_will_fork(health)


@contextlib.contextmanager
def _in_lifespan(runtime: Runtime) -> Iterator[None]:
    """Enter the lifespan, and leave it again only if the block fails."""
    if (lifespan := runtime.lifespan) is None:
        yield
        return
    runtime.prepare_start()
    lifespan.enter()
    try:
        if runtime.state is not BusState.NEW:
            raise Closed("The bus was stopped while its lifespan was being entered.")
        yield
    except BaseException:
        lifespan.leave(_OVERTIME)
        if runtime.health is None:
            runtime.announce_stopped()
        raise


def _open(runtime: Runtime) -> None:
    with runtime.lock:
        for callback in runtime.on_starting:
            callback()
        runtime.open()
        at_exit = partial(stop, runtime, _EXIT_FLUSH, wait=True)
        runtime.exit_hooks.callback(atexit.unregister, atexit.register(at_exit))
        runtime.exit_hooks.callback(host.at_multiprocessing_exit(at_exit))
        reserve(runtime.health)
        runtime.start_actors()


def stop(runtime: Runtime, timeout: float, *, wait: bool) -> Sequence[Outgoing]:
    """Stop the bus: on this thread with `wait`, and otherwise on another.

    Returns the unsent events, to just one of the callers that wait.
    """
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
    ended: SimpleQueue[None] = simple_queue()  # Unlike an Event, it is safe in a signal handler.

    def notify() -> None:
        ended.put(None)

    def restore_signals() -> None:
        # From here on, a second signal does what it would have done without the bus.
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def signalled(*_: object) -> None:
        notify()
        restore_signals()  # At once, as a lifespan may keep `start` from returning.

    before = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    for number in before:
        signal.signal(number, signalled)
    runtime.on_stopping.append(notify)
    runtime.on_stopped.append(notify)
    try:
        start(runtime)
        health = runtime.health
        next_from(ended)
    finally:
        restore_signals()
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
    """Wait for an item by polling, as a signal that lands on another thread does not wake this."""
    while True:
        with contextlib.suppress(Empty):
            return get_within(queue, POLL_INTERVAL)


def _stop_intake(runtime: Runtime, health: HealthRegistry) -> None:
    """The first step of a stop, which never waits: take no more from remote brokers."""
    remote = {broker.name: broker for broker in runtime.clients() if not broker.in_process}
    # A transient queue goes with its subscription. So that `with bus: bus.publish(...)` is heard
    # on a broker too, transient subscriptions get a moment while this bus's own events are out.
    sending = any(broker.producer.pending for broker in remote.values())
    for spec in _subscriptions(runtime):
        if (control := runtime.resources.controls.get(spec.key)) is not None:
            queues = [consumer.queue for consumer in spec.consumers if consumer.broker in remote]
            if spec.kind != "outbox" and any(queue.dedicated or not sending for queue in queues):
                control.close()
            control.flush_batches()
    health.notify()
    runtime.announce(None)
    for callback in runtime.on_stopping.copy():
        callback()


def _finish(runtime: Runtime, health: HealthRegistry, deadline: Deadline) -> None:
    """Run the steps of a stop that follow `_stop_intake`, in order."""
    grace = _LEAST_GRACE
    try:
        _deliver_what_was_published(runtime, health, deadline)
        if _let_calls_finish(runtime, deadline) and _let_late_calls_end(runtime, deadline):
            _leave_lifespan(runtime, deadline)  # Now, so that what it publishes is flushed.
        _flush(runtime, Deadline(max(deadline.left(), _LAST_FLUSH)))
        _let_declarations_bind(runtime, health, Deadline(min(deadline.left(), _ROUND_TRIP)))
        grace = _grace(_subscriptions(runtime), deadline.left())
    finally:
        _end(runtime, health, grace, deadline)


def _grace(subscriptions: Sequence[SubscriptionSpec], left: float) -> float:
    """How long the actors get to close their channels, with `left` seconds of the timeout."""
    most = KEYED_SHUTDOWN if any(spec.policy.keyed for spec in subscriptions) else _MOST_GRACE
    grace = min(max(left, _LEAST_GRACE), most) + _GRACE_EACH * len(subscriptions)
    return min(grace, left + _LEAST_GRACE)


def _deliver_what_was_published(
    runtime: Runtime, health: HealthRegistry, deadline: Deadline
) -> None:
    """Deliver pending events to the open subscriptions, with what their handlers publish."""
    controls = runtime.resources.controls.copy()
    staying = [
        s for s in _subscriptions(runtime) if s.key in controls and not controls[s.key].closing
    ]
    if not staying:
        return
    names = {consumer.broker for spec in staying for consumer in spec.consumers}
    brokers = [broker for broker in runtime.clients() if broker.name in names]
    seconds = deadline.left() * _DELIVERY_SHARE
    until, local = Deadline(seconds), [broker for broker in brokers if broker.in_process]
    if local != brokers:
        _deliver(runtime, health, brokers, Deadline(min(seconds, _ROUND_TRIP)))
    if local == brokers or runtime.brokers.main[0] in local:
        _deliver(runtime, health, local, until)


def _deliver(
    runtime: Runtime, health: HealthRegistry, brokers: Sequence[BrokerClient], until: Deadline
) -> None:
    def flushed() -> bool:
        return promises.wait_for_all(flush_each(brokers, final=True).values(), until) is True

    # A retry is worth waiting for only if it would be lost, and is due in time.
    horizon = monotonic() + (0 if runtime.brokers.stored else min(until.left(), 86_400))
    until_idle(health, brokers, flushed, until, horizon)


def _let_calls_finish(runtime: Runtime, deadline: Deadline) -> bool:
    replies = {s.key for s in runtime.plan.subscriptions.values() if s.kind == "replies"}
    controls = runtime.resources.controls.copy().values()
    drained = [one.close() for one in controls if one.key not in replies]
    return promises.wait_for_all(drained, deadline) is not None


def _let_late_calls_end(runtime: Runtime, deadline: Deadline) -> bool:
    """Wait for timed-out calls that still run, as they may use what the lifespan holds."""
    controls = runtime.resources.controls.copy().values() if runtime.lifespan else ()
    late = [lease.ended for control in controls for lease in control.unfinished_leases()]
    return promises.wait_for_all(late, deadline) is not None


def _leave_lifespan(runtime: Runtime, deadline: Deadline) -> None:
    if runtime.lifespan is not None:
        runtime.lifespan.leave(max(deadline.left(), _LEAST_TO_LEAVE))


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
    """Wait for groups and queues to be declared: a program may start a bus only for that."""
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
            # Not on this thread: a log handler that publishes would raise `Closed` out of `stop`.
            text = "The bus stopped with %s neither confirmed nor stored"
            log.error(text, counted(len(events), "event"), extra=actor_log.DEFERRED)
        runtime.unsent = list(events.values())
        # If calls overran, the lifespan was not left earlier. By now they are ended, if possible.
        _leave_lifespan(runtime, deadline)
    finally:
        runtime.exit_hooks.close()
        runtime.mark_stopped()
        try:
            runtime.announce_stopped()
            actor_log.flush(max(deadline.left(), _LAST_FLUSH))
        finally:
            release(health)
            promises.resolve(stopped)


def _stop_unstarted(runtime: Runtime) -> Sequence[Outgoing]:
    early, runtime.early, runtime.state = runtime.early, [], BusState.STOPPED
    runtime.exit_hooks.close()
    promises.resolve(runtime.stopped)
    for _, outgoing in (copy for copies in early for copy in copies):
        promises.resolve(outgoing.promise, Failure("closed", "The bus was never started."))
    runtime.announce_stopped()
    return [copies[0][1] for copies in early if copies[0][1].message.persist]


def _subscriptions(runtime: Runtime) -> list[SubscriptionSpec]:
    """The subscriptions, less those for replies, which finishing handlers may still need."""
    return [spec for spec in runtime.plan.subscriptions.values() if spec.kind != "replies"]
