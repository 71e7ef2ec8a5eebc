"""The supervisor's state: what should exist. The tree follows it, at first and after each fault."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from pyrsistent import PClass, field, pmap, pvector

from actors.ports import Terms

if TYPE_CHECKING:
    from collections.abc import Callable

    from pyrsistent.typing import PMap, PVector

    from actors.board import Role
    from actors.desk import Desk
    from actors.gate import Gate
    from actors.ports import Inlet, Transport
    from actors.supervision import Actor
    from actors.values import Source


class Link(NamedTuple):
    """A broker or a connector."""

    name: str
    transport: Transport
    inlet: Inlet
    gate: Gate | None = None
    """The inlet again, if it leads to an Outbox. The in-process transport routes by itself."""


class Feed(NamedTuple):
    """One source on one link: what a consuming Channel stands for."""

    key: str
    link: str
    source: Source
    keeper: Feed | None = None
    """The feed that holds its retries and dead letters, if that is another."""


class Listening(NamedTuple):
    """A subscription, or with no desk a declaration."""

    key: str
    feeds: tuple[Feed, ...]
    desk: Desk | None


class Service(NamedTuple):
    """An actor that the whole bus shares."""

    role: Role
    make: Callable[[], Actor]
    shutdown: float = 30.0
    """How many seconds it gets to finish when the bus stops."""


class Plan(PClass):
    """Everything that a bus should be running."""

    services: PVector[Service] = field(initial=pvector())
    links: PMap[str, Link] = field(initial=pmap())
    subscriptions: PMap[str, Listening] = field(initial=pmap())

    def with_link(self, link: Link) -> Plan:
        """This plan, with a link added or replaced."""
        return self.set(links=self.links.set(link.name, link))

    def without_link(self, name: str) -> Plan:
        """This plan, less a link."""
        return self.set(links=self.links.discard(name))

    def with_listening(self, listening: Listening) -> Plan:
        """This plan, with a subscription added, or its feeds changed."""
        return self.set(subscriptions=self.subscriptions.set(listening.key, listening))

    def without_listening(self, key: str) -> Plan:
        """This plan, less a subscription."""
        return self.set(subscriptions=self.subscriptions.discard(key))

    def terms(self, feed: Feed) -> Terms:
        """What can be done with the deliveries of a feed."""
        source, requeue = feed.source, self.links[feed.link].transport.features.requeue
        if not source.dedicated:
            return Terms(requeue=requeue)
        if source.dead:
            return Terms(redelivers=True, requeue=requeue, graveyard="none")
        keeper = feed.keeper or feed
        link = self.links[keeper.link]
        features = link.transport.features
        return Terms(
            redelivers=True,
            requeue=requeue,
            parking=source.owned and features.parking,
            graveyard="keeper" if source.owned and features.dead_letters else "owner",
            keeper=(link.inlet, keeper.source),
        )


def changed_feeds(old: Listening | None, new: Listening | None) -> tuple[list[Feed], list[Feed]]:
    """The feeds to end and the feeds to start. A key never comes to mean another source."""
    before = {feed.key: feed for feed in old.feeds} if old else {}
    after = {feed.key: feed for feed in new.feeds} if new else {}
    return (
        [feed for key, feed in before.items() if key not in after],
        [feed for key, feed in after.items() if key not in before],
    )
