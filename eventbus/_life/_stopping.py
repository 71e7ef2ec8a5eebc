"""The order in which a bus stops, from top to bottom."""

from __future__ import annotations

from time import monotonic
from typing import TYPE_CHECKING

from actors import ticket as tickets
from actors.runtime import wait_for_all

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from actors.plan import Listening
    from actors.runtime import Runtime
    from eventbus._life._engine import Engine

_DELIVERY_SHARE = 0.8
"""How much of the timeout may go to delivering. The rest is for calls that still run."""
_ECHO = 2.0
_LAST_FLUSH = 0.5


def wind_down(engine: Engine, runtime: Runtime, deadline: float) -> Callable[[], None]:
    """Stop the intake from brokers now. Returns the steps that wait."""
    links = runtime.plan.links
    remote = {name for name, link in links.items() if link.gate is not None}
    # Replies stay open to the end, since the handlers that finish may make requests.
    listenings = [
        one
        for one in runtime.plan.subscriptions.values()
        if not any(feed.source.kind == "replies" for feed in one.feeds)
    ]
    # A transient queue goes with its subscription. So that `with bus: bus.publish(...)` is heard
    # on a broker too, transient subscriptions get a moment while this bus's own events are out.
    echo = any(links[name].inlet.pending for name in remote)

    def stops_at_once(listening: Listening) -> bool:
        feeds = [feed for feed in listening.feeds if feed.link in remote]
        return any(feed.source.dedicated or not echo for feed in feeds)

    runtime.drain(filter(stops_at_once, listenings))
    for one in listenings:
        if one.desk is not None:
            one.desk.hurry()
    runtime.board.notify()
    engine.on_change(None)
    for callback in engine.on_stopping.copy():
        callback()
    staying = [one for one in listenings if one.desk is not None and not one.desk.closing]

    def steps() -> None:
        if staying:
            _deliver(engine, runtime, staying, deadline)
        wait_for_all(runtime.drain(listenings), deadline)
        _flush(engine, runtime, max(deadline, monotonic() + _LAST_FLUSH))
        _let_declarations_bind(runtime, listenings, min(deadline, monotonic() + _ECHO))

    return steps


def _deliver(
    engine: Engine, runtime: Runtime, staying: Sequence[Listening], deadline: float
) -> None:
    """Deliver what was published in this process, and what that publishes."""
    now = monotonic()
    names = {feed.link for listening in staying for feed in listening.feeds}
    links = [runtime.plan.links[name] for name in names]
    until = now + (deadline - now) * _DELIVERY_SHARE
    if any(link.gate is not None for link in links):
        until = min(until, now + _ECHO)

    def flush(by: float) -> bool:
        return wait_for_all(runtime.flush(links, final=True), by) is tickets.SAFE

    # A retry is worth waiting for only if it would be lost, and is due in time.
    horizon = now if engine.links.stored else min(until, now + 86_400)
    runtime.wait_idle(flush, names, until, horizon)


def _flush(engine: Engine, runtime: Runtime, deadline: float) -> None:
    links = list(runtime.plan.links.values())
    pending = dict(zip(links, runtime.flush(links, final=True), strict=True))
    if not engine.confirm_all and len(engine.links.main) > 1:
        one = tickets.Ticket()
        tickets.combine(one, [pending[link] for link in engine.links.main], 1)
        wait_for_all([one], deadline)
        for link in engine.links.main:
            if link.gate is not None and link.gate.down:
                del pending[link]
    wait_for_all(pending.values(), deadline)


def _let_declarations_bind(
    runtime: Runtime, listenings: Sequence[Listening], deadline: float
) -> None:
    """A program may start a bus only to make its groups and queues."""
    unready = runtime.board.unready
    keys = [feed.key for one in listenings for feed in one.feeds if feed.source.dedicated]
    keys = [key for key in keys if key in unready]

    def bound() -> bool:
        return not any(key in unready and unready[key].message == "starting" for key in keys)

    runtime.wait_until(bound, deadline)
