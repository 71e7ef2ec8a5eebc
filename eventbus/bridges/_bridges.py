"""`Bus.configure`: from the set that runs to the set that is wanted, losing nothing."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterable, Mapping
from time import monotonic
from typing import TYPE_CHECKING, Any, NoReturn

from actors import ticket as tickets
from actors.runtime import left
from actors.supervision._threads import Thread
from actors.values import Failure, Outgoing
from eventbus import _checks as checks
from eventbus._brokers._links import adapter
from eventbus._errors import ConfigError, raise_problems
from eventbus._subscribing._directory import Directory
from eventbus._wording import counted
from eventbus.bridges._forwarders import Forwarders
from eventbus.bridges._layout import draft, ways_of
from eventbus.bridges._relay import CopyTicket
from eventbus.transports.local._inlet import LocalInlet

if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterator, Sequence

    from actors.plan import Link, Listening
    from actors.values import Source
    from eventbus._brokers._links import Links
    from eventbus._core import Core
    from eventbus.bridges._layout import Way
    from eventbus.bridges._model import Connector, Forwarder

log = logging.getLogger("eventbus")

_PATIENCE = 5.0


class Bridges:
    """Safe from any thread."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._engine = core.engine
        self._links = core.engine.links
        self._forwarders = Forwarders(core)
        self._connectors: Sequence[Connector] = ()
        self._turn = threading.Lock()
        """One change at a time. Unlike the engine's lock, it is held while waiting."""

    def configure(
        self, connectors: Iterable[Connector] | None, forwarders: Iterable[Forwarder] | None
    ) -> None:
        """See `Bus.configure`."""
        self._engine.check_open()
        given = _listed("connectors", connectors), _listed("forwarders", forwarders)
        if self._engine.runtime is None or self._interrupts_the_bus():
            self._take_turn(*given)
        else:
            _shielded(lambda: self._take_turn(*given))

    def _interrupts_the_bus(self) -> bool:
        """Whether this is a signal handler, over a call whose lock another thread would need."""
        engine, runtime = self._engine, self._engine.runtime
        inlets = (link.inlet for link in engine.plan.links.values())
        locks = [engine.lock, *(inlet.lock for inlet in inlets if isinstance(inlet, LocalInlet))]
        board = [] if runtime is None else [runtime.board.changed]
        return any(map(_is_held, [*map(threading.Condition, locks), *board]))

    def _take_turn(
        self, connectors: Sequence[Connector] | None, forwarders: Sequence[Forwarder] | None
    ) -> None:
        with self._turn:
            if connectors is None:
                connectors = self._connectors
            if forwarders is None:
                forwarders = [one.forwarder for one in self._forwarders.running.values()]
            if connectors or forwarders or self._connectors:
                self._change(connectors, forwarders)

    def _change(self, connectors: Sequence[Connector], forwarders: Sequence[Forwarder]) -> None:
        engine, links = self._engine, self._links
        drafted = draft(links, connectors, forwarders)
        before = links.connectors
        leaving = [one.link for name, one in before.items() if name not in drafted.connectors]
        with engine.lock:
            self._ways(drafted, forwarders)
        try:
            self._let_drain(leaving)
            with engine.lock:
                engine.check_open()
                ways = self._ways(drafted, forwarders)  # Somebody may have subscribed meanwhile.
                stale = [
                    name
                    for name, one in self._forwarders.running.items()
                    if one.forwarder not in forwarders
                ]
                ended = [self._forwarders.remove(name) for name in stale]
                ended += self._connect(drafted)
                self._connectors = connectors
                for name, kept in self._forwarders.running.items():
                    kept.relay.aim(ways[name].links)
        except BaseException:
            links.connectors = before
            raise
        _wait(ended)  # So that a changed forwarder keeps the order of events.
        with engine.lock:
            for forwarder in forwarders:
                if forwarder.name not in self._forwarders.running:
                    self._forwarders.add(forwarder, ways[forwarder.name])
        for link in leaving:
            self._disconnect(link)
        self._core.publisher.routes.forget()  # A publisher may have been resolving an address.

    def _ways(self, drafted: Links, forwarders: Sequence[Forwarder]) -> dict[str, Way]:
        """Check the new set against all else that uses the bus."""
        own = {one.desk.key for one in self._forwarders.running.values()}
        others = [one for key, one in self._engine.plan.subscriptions.items() if key not in own]
        raise_problems(self._stranded(drafted, others))
        real, scratch = self._core.subscriber.directory, Directory(lambda: None)
        scratch.known, scratch.declared = dict(real.known), dict(real.declared)
        for feed in (feed for one in others if one.desk for feed in one.feeds):
            if feed.source.dedicated and not feed.source.dead:
                scratch.join((feed.link, feed.source.name))
        return ways_of(forwarders, drafted, scratch, self._core.name)

    def _stranded(self, drafted: Links, others: Iterable[Listening]) -> Iterator[str]:
        """The subscriptions that the new connectors could not serve."""
        for one in others:
            for _, name, source, _ in one.feeds:
                if one.desk is None or source.dead or name not in self._links.connectors:
                    continue
                if (remote := drafted.connectors.get(name)) is not None:
                    found = adapter(remote.link).source_problems(source)
                    for text in _addresses(source):
                        found += checks.caught(lambda: remote.check(text))  # noqa: B023
                else:
                    found = ["Unsubscribe before removing it."]
                user = f"The subscription {one.desk.name!r} uses the connector {name!r}."
                yield from (f"{user} {problem}" for problem in found)

    def _let_drain(self, leaving: Collection[Link]) -> None:
        """Turn away new publishes to these, and give those that are pending a moment."""
        links, runtime = self._links, self._engine.runtime
        if runtime is not None and leaving:
            closing = {
                link.name: links.connectors[link.name]._replace(check=_being_removed)
                for link in leaving
                if not (link.gate and link.gate.down)
            }
            links.connectors = {**links.connectors, **closing}
            self._core.publisher.routes.forget()
            _wait(runtime.flush(one.link for one in closing.values() if self._published(one.link)))
        raise_problems(
            f"The connector {link.name!r} cannot be removed: it has yet to send "
            f"{counted(count, 'published event')}. Let it connect, or give it another broker's URL."
            for link in leaving
            if (count := self._published(link))
        )

    def _published(self, link: Link) -> int:
        """How many events have no place but this link's outbox."""
        gate, early = link.gate, self._engine.early.copy()
        assert gate is not None
        waiting = [*gate.items.copy(), *gate.backlog.entries.copy().values()]
        waiting += [one for copies in early for to, one in copies if to.name == link.name]
        own = (type(one) is Outgoing and type(one.ticket) is not CopyTicket for one in waiting)
        return sum(own) + gate.backlog.spilled

    def _connect(self, drafted: Links) -> list[tickets.Ticket | None]:
        """The tickets say when the connections that are replaced have ended."""
        replaced: list[tickets.Ticket | None] = []
        engine, known = self._engine, self._core.subscriber.directory.known
        for name, (link, _) in drafted.connectors.items():
            if (old := engine.plan.links.get(name)) == link:
                continue
            if old is not None and _protocol(old) != _protocol(link):
                replaced += self._end_replies(name)
            engine.plan = engine.plan.with_link(link)
            if engine.runtime is not None:
                replaced.append(engine.runtime.set_link(link))
            for identity, place in known.items():
                if identity[0] == name:
                    known[identity] = place._replace(links=(link,))
        self._links.brokers, self._links.connectors = drafted.brokers, drafted.connectors
        self._core.publisher.routes.forget()
        return replaced

    def _end_replies(self, name: str) -> list[tickets.Ticket | None]:
        """End the source that answers come by on a link. A later request opens another."""
        runtime = self._engine.runtime
        return [
            self._engine.unlisten(one.key)
            for one in (runtime.plan.subscriptions.values() if runtime else ())
            if any(feed.link == name and feed.source.kind == "replies" for feed in one.feeds)
        ]

    def _disconnect(self, link: Link) -> None:
        engine, subscriber = self._engine, self._core.subscriber
        with engine.lock:
            places = [p for key, p in subscriber.directory.known.items() if key[0] == link.name]
            ended: list[tickets.Ticket | None] = [t for p in places for t in subscriber.retire(p)]
            ended += self._end_replies(link.name)
        _wait(ended)
        with engine.lock:
            engine.plan, runtime = engine.plan.without_link(link.name), engine.runtime
        if runtime is None or link.gate is None:
            return
        _wait([runtime.remove_link(link.name)])
        unsent = link.inlet.close(Failure("closed", f"The connector {link.name!r} was removed."))
        if late := sum(type(one.ticket) is not CopyTicket for one in unsent):
            log.error(
                "The connector %r was removed, and lost %s", link.name, counted(late, "event")
            )
        stocks = runtime.shelves and runtime.shelves.inventory.shelves
        if isinstance(stocks, dict):
            stocks.pop(link.gate.shelf, None)  # All sent: a new connector of its name starts empty.


def _protocol(link: Link) -> tuple[type, bool]:
    return type(link.transport), adapter(link).carries_properties


def _is_held(condition: threading.Condition) -> bool:
    """By this thread."""
    try:
        condition.notify(0)
    except RuntimeError:
        return False
    return True


def _shielded(change: Callable[[], None]) -> None:
    """Wait for a change that runs on its own thread, so Ctrl-C ends only the waiting."""
    errors: list[Exception] = []
    done = tickets.Ticket()

    def run() -> None:
        try:
            change()
        except Exception as error:
            errors.append(error)
        finally:
            tickets.resolve(done)

    Thread(target=run, name="eventbus-configure", daemon=True).start()
    tickets.wait(done, None)
    if errors:
        raise errors.pop()


def _listed(field: str, items: Any) -> list[Any] | None:
    if items is None:
        return None
    if isinstance(items, str | Mapping) or not isinstance(items, Iterable):
        raise ConfigError(f"{field} must be a list, not {type(items).__name__}.")
    return list(items)


def _addresses(source: Source) -> list[str]:
    if source.kind == "queue":
        return [source.name]
    return [b.exchange.name if b.exchange else b.key for b in source.bindings]


def _being_removed(text: str) -> NoReturn:
    raise ConfigError(f"The connector for {text!r} is being removed. Stop using it first.")


def _wait(pending: Iterable[tickets.Ticket | None]) -> None:
    deadline = monotonic() + _PATIENCE
    for ticket in filter(None, pending):
        tickets.wait(ticket, left(deadline))
