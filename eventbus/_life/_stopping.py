"""The order in which a bus stops, from top to bottom."""

from __future__ import annotations

from time import monotonic
from typing import TYPE_CHECKING

from actors import promise as promises
from actors.runtime import wait_for_all

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from actors.plan import SubscriptionSpec
    from actors.runtime import Runtime
    from eventbus._life._engine import Engine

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
