"""The bus's supervisor: the whole tree is built here, from the Plan."""

from __future__ import annotations

import logging
from functools import partial
from typing import TYPE_CHECKING

from actors import ticket as tickets
from actors.board import Board, Part
from actors.channel import ConsumeChannel, DeclareChannel, PublishChannel
from actors.connection import Connection
from actors.messages import Follow
from actors.outbox import Outbox
from actors.plan import Feed, Link, Listening, Plan, changed_feeds
from actors.ports import Refusal, TopologyLost
from actors.subscription import SubscriptionActor
from actors.supervision import Actor, Child, Ref, Setback, Supervisor

if TYPE_CHECKING:
    from collections.abc import Callable

    from actors.desk import Desk
    from actors.supervision._slots import Slot
    from actors.values import Source

log = logging.getLogger("eventbus")

_SHUTDOWN = 3.0


def outbound_parts(link: Link) -> list[Part]:
    """The places of a link's publishing branch: Outbox, Connection, Channel."""
    if link.gate is None:
        return []
    channel = Part(f"{link.name}/out/channel", "Channel", link.name)
    channel.parent = f"{link.name}/out"
    outbox = Part(f"{link.name}/outbox", "Outbox", link.name)
    return [outbox, Part(channel.parent, "Connection", link.name), channel]


class BusSupervisor(Supervisor):
    """Keeps the actors that the Plan names. A child's name is the key of its part on the board.

    The arrows of the tree are the children's `needs`: when an actor ends, those that need it are
    stopped, and all are made afresh from the Plan as it then stands.
    """

    def __init__(self, plan: Plan, board: Board, ended: Callable[[str], None]) -> None:
        super().__init__()
        self._plan = Plan()
        self._board = board
        self._ended = ended
        self._feeds: dict[str, tuple[Feed, Child]] = {}
        self._lanes: dict[str, set[str]] = {}
        self._leaving: dict[str, list[tuple[set[str], tickets.Ticket]]] = {}
        self._removed: set[str] = set()
        self._unbound: set[str] = set()
        self.ref.tell(Follow(plan, tuple(plan.links), tuple(plan.subscriptions)))

    def on_receive(self, message: object) -> None:
        if isinstance(message, Follow):
            self._follow(message)
        else:
            super().on_receive(message)

    def on_turn(self) -> None:
        while self._unbound:
            link = self._unbound.pop()
            for feed, child in self._feeds.values():
                if feed.link == link:
                    self._interrupt(feed, "binding again, as an exchange was deleted", False)
                    self._add(child)
        super().on_turn()

    def on_stop(self) -> None:
        super().on_stop()
        self._ended(str(self.error or "its supervisor was stopped from outside"))

    def on_child_started(self, name: str, ref: Ref) -> None:
        part = self._board.parts.get(name)
        if name in self._board.wedged:
            return
        if part is not None and part.role not in ("Connection", "Channel"):
            self._board.set(name, True, "running")

    def on_child_exit(self, name: str, error: BaseException | None, *, asked: bool) -> None:
        self._left(name)
        if (part := self._board.parts.get(name)) is None:
            return
        refused = isinstance(error, Refusal)
        why = str(error) if isinstance(error, Setback) else repr(error) if error else "stopped"
        cause = self._board.parts.get(part.parent or "")
        if cause is not None and not cause.ready:
            why, refused = cause.message, cause.refused
        elif not asked:
            part.counters["restarts"] += 1
            self._board.restarts[part.role] += 1
        if name in self._feeds:
            self._interrupt(self._feeds[name][0], why, refused, loud=not asked)
        elif self._board.set(name, False, why, refused=refused) and not asked and not cause:
            log.warning("%s: %s", name, why)
        for key in self._lanes.get(name, ()):
            self._interrupt(self._feeds[key][0], why, refused)
        link = self._plan.links.get(part.link or "")
        if link is not None and link.gate is not None and name == f"{link.name}/out":
            link.gate.lost_broker()
        if link is not None and isinstance(error, TopologyLost) and not asked:
            self._unbound.add(link.name)

    def _follow(self, change: Follow) -> None:
        old, self._plan, self._removed = self._plan, change.plan, set()
        for service in self._plan.services[len(old.services) :]:
            self._keep(service.role.lower(), service.make, shutdown=service.shutdown)
        for name in change.links:
            self._follow_link(old.links.get(name), self._plan.links.get(name))
        for key in change.subscriptions:
            self._follow_listening(old.subscriptions.get(key), self._plan.subscriptions.get(key))
        if change.done is not None:
            for name in self._removed:
                self._leaving.setdefault(name, []).append((self._removed, change.done))
            if not self._removed:
                tickets.resolve(change.done)

    def _follow_link(self, old: Link | None, new: Link | None) -> None:
        if old is not None:
            placed = [pair for pair in self._feeds.values() if pair[0].link == old.name]
            for feed, _ in placed:
                self._end_feed(feed)
            if self._lanes.pop(f"{old.name}/in", None) is not None:
                self._drop(f"{old.name}/in")
            for part in reversed(outbound_parts(old)):
                self._drop(part.key, keep_part=new is not None)
        if new is None:
            return
        if new.gate is not None:
            outbox, connection, channel = (self._post(part).key for part in outbound_parts(new))
            board = self._board
            self._keep(outbox, partial(Outbox, outbox, new.gate, board))
            self._keep(connection, lambda _: Connection(connection, new, None, board), outbox)
            self._keep(
                channel,
                lambda *needs: PublishChannel(channel, new, needs[0], needs[1], board),
                *(connection, outbox),
            )
        for listening in self._plan.subscriptions.values() if old is not None else ():
            for feed in listening.feeds:
                if feed.link == new.name:
                    self._interrupt(feed, "connecting with new settings", False)
                    self._start_feed(feed, listening.desk)

    def _follow_listening(self, old: Listening | None, new: Listening | None) -> None:
        ended, started = changed_feeds(old, new)
        for feed in ended:
            self._end_feed(feed)
            self._board.remove(feed.key)
        if old is not None and new is None and old.desk is not None:
            self._drop(old.key)
        if new is not None:
            if old is None and new.desk is not None:
                self._keep(new.key, partial(SubscriptionActor, new.desk, self._board))
            for feed in started:
                self._start_feed(feed, new.desk)

    def _start_feed(self, feed: Feed, desk: Desk | None) -> None:
        link, board = self._plan.links[feed.link], self._board
        lane = self._join_lane(link, feed.source, feed.key)
        terms = self._plan.terms(feed)

        def make(connection: Ref, *_: Ref) -> Actor:
            if desk is None:
                return DeclareChannel(feed.key, link, feed.source, connection, board)
            return ConsumeChannel(feed, link, terms, connection, desk, board)

        needs = (lane,) if desk is None else (lane, desk.key)
        self._feeds[feed.key] = feed, self._keep(feed.key, make, *needs)
        self._post(Part(feed.key, "Channel", link.name)).parent = lane
        if not (cause := board.parts[lane]).ready and cause.message != "starting":
            self._interrupt(feed, cause.message, cause.refused)

    def _join_lane(self, link: Link, source: Source, key: str) -> str:
        lane = f"{link.name}/in/{link.transport.lane(source)}".removesuffix("/")
        if lane not in self._lanes:
            self._lanes[lane] = set()
            self._post(Part(lane, "Connection", link.name))
            self._keep(lane, partial(Connection, lane, link, source, self._board))
        self._lanes[lane].add(key)
        return lane

    def _end_feed(self, feed: Feed) -> None:
        if (placed := self._feeds.pop(feed.key, None)) is None:
            return
        self._drop(feed.key, keep_part=True)
        lane = placed[1].needs[0]
        self._lanes[lane].discard(feed.key)
        if not self._lanes[lane] and lane != f"{feed.link}/in":
            del self._lanes[lane]
            self._drop(lane)

    def _interrupt(self, feed: Feed, why: str, refused: bool, *, loud: bool = False) -> None:
        """A feed is deaf. Later publishes wait for it, unless the broker has refused it."""
        link = self._plan.links.get(feed.link)
        if link is not None and refused:
            link.inlet.admit(feed.key)
        elif link is not None and link.gate is not None:
            link.gate.hold(feed.key)
        if self._board.set(feed.key, False, why, refused=refused) and loud:
            log.warning("%r on %s: %s", feed.source.name, feed.link, why)

    def _post(self, part: Part) -> Part:
        """Callers post parts ahead of us, and following an older Plan may take those down."""
        if part.key not in self._board.parts:
            self._board.add(part)
        return self._board.parts[part.key]

    def _keep(
        self, name: str, make: Callable[..., Actor], *needs: str, shutdown: float = _SHUTDOWN
    ) -> Child:
        child = Child(name, make, needs=needs, shutdown=shutdown)
        # At once and not by message, so that the children never lag behind the board.
        self._add(child)
        return child

    def _drop(self, name: str, *, keep_part: bool = False) -> None:
        self._remove(name)
        self._removed.add(name)
        if not keep_part:
            self._board.remove(name)

    def _forget(self, slot: Slot) -> None:
        self._left(slot.spec.name)  # Also when another child of that name takes its place.
        super()._forget(slot)

    def _left(self, name: str) -> None:
        for names, done in self._leaving.pop(name, ()):
            names.discard(name)
            if not names:
                tickets.resolve(done)
