"""The calls that wait until a bus is ready, flushed or idle, and why it is not."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from actors import promise as promises
from actors.health import BrokerKeys, ComponentState, HealthRegistry, Readiness, all_ready
from actors.messages import Probe
from actors.plan import SubscriptionSpec
from actors.ports import BrokerClient
from actors.promise import Deadline, Failure, Promise, ValuePromise
from eventbus._context import check_may_wait_for
from eventbus._errors import BusError, Closed, NotReady, error_for
from eventbus._runtime.runtime import BusState, Runtime
from eventbus._validation import counted

_RECHECK = 0.01
_PROBE_TIMEOUT = 2.0
_NOT_RUNNING = {
    BusState.NEW: "not started",
    BusState.STOPPING: "stopping",
    BusState.STOPPED: "stopped",
    BusState.FORKED: "closed, as it belongs to the parent process",
}
_UNREGISTERED = ComponentState("", "Channel")
"""Stands for a component that is yet to be registered, and so is starting."""


def wait_ready(runtime: Runtime, deadline: Deadline) -> None:
    """Block until every connection and subscription is live. Raises `NotReady`."""
    health = runtime.started()
    ready = health.wait_until(
        lambda: not runtime.running or all_ready(health.unready.values()), deadline
    )
    runtime.check_open()
    if not ready:
        cause = _causes(runtime, health.components.copy()) or "ready"
        raise NotReady(f"Not ready after {deadline.timeout:g} s: {cause}")


def wait_subscribed(runtime: Runtime, key: str, name: str, deadline: Deadline) -> None:
    """Block until one subscription receives on every broker. Raises `NotReady`."""
    health = runtime.started()

    def obstacle() -> ComponentState | None:
        if (spec := runtime.plan.subscriptions.get(key)) is None:
            raise Closed(f"{name!r} was unsubscribed. Subscribe again.")
        return first_unready(subscription_keys(spec, health.components), health.components)

    ready = health.wait_until(lambda: not runtime.running or obstacle() is None, deadline)
    runtime.check_open()
    if not ready and (cause := obstacle()) is not None:
        raise NotReady(f"Not ready after {deadline.timeout:g} s: {cause.message}")


def flush(runtime: Runtime, deadline: Deadline) -> None:
    """Block until the brokers have answered for all that was published so far."""
    runtime.started()
    if not _flushed(runtime, deadline):
        raise unflushed(runtime, deadline)


def begin_flush(runtime: Runtime) -> list[Promise]:
    """Start a flush, and return the promises to wait for."""
    check_may_wait_for((one for one in runtime.clients() if one.producer.pending), "flush")
    # Flush even brokers with nothing pending, as they may be resolving their last receipts.
    pending, main = flush_each(runtime.clients()), runtime.brokers.main
    if not runtime.confirm_all:
        promises.combine(one := Promise(), [pending.pop(broker) for broker in main], 1)
        pending[main[0]] = one
    return list(pending.values())


def flush_each(
    brokers: Iterable[BrokerClient], *, final: bool = False
) -> dict[BrokerClient, Promise]:
    """A promise for each broker, resolved when all that it has accepted is confirmed."""
    pending = {broker: Promise() for broker in brokers}
    for broker, promise in pending.items():
        broker.producer.flush(promise, final=final)
    return pending


def unflushed(runtime: Runtime, deadline: Deadline) -> TimeoutError:
    """The error for a flush that took too long."""
    _, message = readiness(runtime, components_of(runtime))
    return TimeoutError(
        f"{counted(runtime.pending, 'event')} not confirmed after {deadline.timeout:g} s. "
        f"The bus is {message}"
    )


def wait_idle(runtime: Runtime, deadline: Deadline) -> None:
    """Block until nothing in this process is pending, running or waiting to retry."""
    if runtime.in_own_handler():
        raise BusError("wait_idle would wait for the handler that calls it. Call it from outside.")
    health = runtime.started()
    if not until_idle(health, runtime.clients(), lambda: _flushed(runtime, deadline), deadline):
        runtime.check_open()
        busy = [s.name for s in runtime.plan.subscriptions.values() if s.key in health.busy]
        controls = runtime.resources.controls.copy().values()
        breakers = filter(None, (control.open_breaker for control in controls))
        opened = next((f" One has its {breaker}." for breaker in breakers), "")
        raise TimeoutError(
            f"The bus is not idle after {deadline.timeout:g} s: it has "
            f"{counted(runtime.pending, 'unconfirmed event')}, "
            f"and the busy or paused subscriptions are {busy[:10]}.{opened}"
        )


def until_idle(
    health: HealthRegistry,
    brokers: Sequence[BrokerClient],
    flushed: Callable[[], bool],
    deadline: Deadline,
    horizon: float = math.inf,
) -> bool:
    """Block until no work is left on these brokers that is due by `horizon`.

    Work moves in a circle: producer, broker, Subscription, producer. So the bus is idle only if no
    Subscription has worked during one whole look at the rest.
    """

    def resting() -> bool:
        return all(due > horizon for due in health.busy.values())

    while health.wait_until(resting, deadline):
        idle_count = health.idle_count
        if not flushed():
            return False
        due = _next_due(health, brokers, deadline)
        with health.changed:
            if (due is None or due > horizon) and health.idle_count == idle_count and resting():
                return True
            if not (left := deadline.left()):
                return False
            if health.idle_count == idle_count:
                health.changed.wait(min(left, _RECHECK))
    return False


def components_of(runtime: Runtime) -> dict[str, ComponentState]:
    """A copy of the components of a bus; none unless it is started in this process."""
    health = runtime.health
    return {} if health is None or runtime.state is BusState.FORKED else health.components.copy()


def not_running(runtime: Runtime) -> str | None:
    """Why the bus does not run, if it does not."""
    fatal = None if runtime.state is BusState.FORKED else runtime.fatal
    return fatal or _NOT_RUNNING.get(runtime.state)


def readiness(runtime: Runtime, components: Mapping[str, ComponentState]) -> tuple[bool, str]:
    """Whether the bus is ready, and the message of its status."""
    if why := not_running(runtime):
        return False, why
    causes = _causes(runtime, components)
    return (False, f"not ready: {causes}") if causes else (True, "ready")


def subscription_keys(
    spec: SubscriptionSpec, components: Mapping[str, ComponentState]
) -> list[str]:
    """The components that a subscription needs: Connections, then Channels, then its actor."""
    keys = [consumer.key for consumer in spec.consumers] + [spec.key] * (spec.kind != "declaration")
    return [one.parent or one.key for one in map(components.get, keys) if one is not None] + keys


def first_unready(
    keys: Iterable[str], components: Mapping[str, ComponentState]
) -> ComponentState | None:
    """The first of these components that is not ready."""
    found = (components.get(key, _UNREGISTERED) for key in keys)
    return next((component for component in found if not component.ready), None)


def shown(key: str) -> str:
    """A broker's or connection's key without the `$` that keeps it apart from connectors'."""
    return key.removeprefix("$")


def subscription_names(runtime: Runtime) -> dict[str, str]:
    """Map the keys of the application's Subscriptions and Channels to the names to show."""
    return {
        key: repr(spec.name or consumer.queue.name)
        for spec in runtime.plan.subscriptions.values()
        if spec.kind != "replies"
        for consumer in spec.consumers
        for key in (consumer.key, spec.key)
    }


def _causes(runtime: Runtime, components: Mapping[str, ComponentState]) -> str:
    """Why the bus is not ready, or "". Each cause comes once, named after its first component."""
    if all_ready(components.values()):
        return ""
    unready = [component for component in components.values() if not component.ready]
    names, causes = subscription_names(runtime), dict[str, str]()
    for component in sorted(unready, key=lambda one: one.role != "Connection"):
        causes.setdefault(component.message, names.get(component.key, shown(component.key)))
    return "; ".join([f"{name}: {message}" for message, name in causes.items()][:5])


def _flushed(runtime: Runtime, deadline: Deadline) -> bool:
    outcome = promises.wait_for_all(begin_flush(runtime), deadline)
    if isinstance(outcome, Failure):
        raise error_for(outcome)
    return outcome is not None or not any(one.producer.pending for one in runtime.clients())


def _next_due(
    health: HealthRegistry, brokers: Sequence[BrokerClient], deadline: Deadline
) -> float | None:
    """Ask these brokers' Connections when they next have something to deliver."""
    connections, names = health.consuming.copy(), {broker.name for broker in brokers}
    local = {one.name for one in brokers if one.in_process or one.transport.features.database}
    if _is_restarting(health, local, connections):
        return 0.0
    answers: list[ValuePromise[float | None]] = []
    for name, connection in connections.values():
        if name in names:
            answers.append(ValuePromise())
            connection.tell(Probe(answers[-1]))
    # Even with no time left, an idle bus gets the moment that it takes to say so.
    answered = promises.wait_for_all(answers, min(max(deadline.left(), 0.1), _PROBE_TIMEOUT))
    if not answered or _is_restarting(health, local, connections):
        return 0.0
    return min((answer.value for answer in answers if answer.value is not None), default=None)


def _is_restarting(
    health: HealthRegistry, local: set[str], connections: Mapping[str, object]
) -> bool:
    """Whether events may wait, in this process or a database, for an actor that is starting.

    On any other broker, the flush has waited for the consumers that are still opening.
    """
    inbound = (BrokerKeys.of(name).inbound for name in local)
    if any(key in health.components and key not in connections for key in inbound):
        return True
    with health.changed:
        return any(
            (one.role == "Subscription" or (one.role == "Channel" and one.broker in local))
            and one.state not in (Readiness.REFUSED, Readiness.STALLED)
            for one in health.unready.values()
        )
