"""Listing, replaying and discarding dead letters, and deleting what holds them."""

from __future__ import annotations

import contextlib
import json
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal, get_args

from actors import marks
from actors import ticket as tickets
from actors.messages import Revived
from actors.ports import UNBOUNDED, Delete, ListDead, MoveDead
from actors.runtime import perform, wait_for_all
from actors.supervision import Setback
from actors.values import (
    TOPIC,
    Failure,
    Flaw,
    Message,
    Outgoing,
    Reason,
    Source,
    ToDead,
    ToExchange,
    ToQueue,
)
from eventbus import _checks as checks
from eventbus._addresses import Group, Queue
from eventbus._errors import ConfigError, NotReady, Refused, StoreError, raise_problems
from eventbus._event import DeadLetter
from eventbus._handling._intake import Decoding, Intake
from eventbus._subscribing._places import Place
from eventbus._wording import counted

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from actors.plan import Link
    from actors.ports import Errand
    from actors.values import Target
    from eventbus._codecs import Format
    from eventbus._life._engine import Engine
    from eventbus._subscribing._subscriber import Subscriber

OUTBOX = Source("group", "$outbox")
"""Its dead letters are the stored events that a broker refused."""
_ADDRESS = "eventbus-dead-address"
_MANDATORY = "eventbus-dead-mandatory"
_PATIENCE = 300.0


def bury(local: Link, link: str, outgoing: Outgoing, failure: Failure) -> tickets.Ticket:
    """Keep in the store an event that the broker refused, with where it was going."""
    target, message, grave = outgoing.target, outgoing.message, tickets.Ticket()
    address: list[object] = [link]
    if isinstance(target, ToExchange):
        address += ["exchange", *target]
    elif isinstance(target, ToQueue):
        address += ["queue", target.source.name]
    letter = marks.as_dead(message, OUTBOX.name, Flaw("refused", failure.text), 0)
    way = {_ADDRESS: json.dumps(address), _MANDATORY: outgoing.mandatory}
    letter = letter._replace(headers=letter.headers.update(way))
    local.inlet.put(Outgoing(ToDead(OUTBOX), letter, grave), UNBOUNDED)
    return grave


class DeadLetters:
    """Each call blocks its caller until the brokers have answered."""

    def __init__(self, engine: Engine, subscriber: Subscriber, codec: Format) -> None:
        self._engine = engine
        self._subscriber = subscriber
        self._intake = Intake(Decoding(known=(codec,), lenient=True))

    def list(self, group: object, limit: int) -> Sequence[DeadLetter]:
        """See `Bus.dead_letters`."""
        raise_problems(checks.whole("limit", limit))
        name, places = self._find(group)
        letters = [*self._subscriber.letters.get(name, ())]
        for link, source in self._keepers(name, places):
            letters += self._perform(link, ListDead(source, limit))
        sources = [place.source for place in places] or self._sources_of(name)
        return [self._letter(name, message, sources) for message in letters[:limit]]

    def move(
        self, group: object, ids: Iterable[str] | None, action: Literal["replay", "discard"]
    ) -> int:
        """See `Bus.replay` and `Bus.discard`."""
        wanted = None if ids is None else _ids(ids)
        name, places = self._find(group)
        keepers = self._keepers(name, places)
        if name == OUTBOX.name and action == "replay":
            return self._resend(wanted)
        moved = self._move_in_memory(name, wanted, action)
        errands = (
            self._perform(link, MoveDead(source, action, wanted)) for link, source in keepers
        )
        return moved + int(sum(errands))

    def delete(self, address: object) -> None:
        """See `Bus.delete`."""
        self._engine.check_open()
        for place in self._subscriber.dedicated(address, "delete"):
            if not place.source.owned:
                raise ConfigError(f"{place.source.name!r} has declare=False: it is not ours.")
            wait_for_all(self._subscriber.retire(place), monotonic() + 5)
            sources = dict.fromkeys(place.links, place.source)
            sources.update(self._engine.links.kept(link, place.source) for link in place.links)
            for link, source in sources.items():
                self._perform(link, Delete(source))

    def _find(self, group: object) -> tuple[str, Sequence[Place]]:
        """A group's name and places. A transient subscription has none."""
        engine, subscriber = self._engine, self._subscriber
        if engine.state != "stopping":
            engine.check_open()
        if isinstance(group, Queue | Group):
            name, places = group.name, subscriber.dedicated(group, "dead_letters")
        else:
            raise_problems(checks.name("group", group))
            name = str(group)
            known = subscriber.directory.known.copy().values()
            places = tuple(place for place in known if place.source.name == name)
            if name == OUTBOX.name:
                places = (Place((engine.links.local,), OUTBOX),)
            elif not places and name not in subscriber.letters:
                where, rest = engine.links.locate(name)
                places = (Place(where, Source("group", rest)),)
        return name, places

    def _sources_of(self, subscription: str) -> Sequence[Source]:
        desk = self._subscriber.desks.get(subscription)
        listening = None if desk is None else self._engine.plan.subscriptions.get(desk.key)
        return [feed.source for feed in listening.feeds] if listening else ()

    def _keepers(self, name: str, places: Iterable[Place]) -> Sequence[tuple[Link, Source]]:
        """Where the dead letters of these places are."""
        found = {
            (keeper.name, there.name): (keeper, there)
            for links, source in places
            for keeper, there in (self._engine.links.kept(link, source) for link in links)
        }
        for link, source in found.values():
            if not source.owned or not link.transport.features.dead_letters:
                raise ConfigError(f"The dead letters of {name!r} are with its owner. Look there.")
        return tuple(found.values())

    def _perform(self, link: Link, errand: Errand) -> Any:
        if link.gate is None and self._engine.links.stored:
            self._engine.started()
        try:
            return perform(link.transport, errand, _PATIENCE)
        except Setback as setback:
            if link.gate is None:
                self._engine.check_open()
                raise StoreError(str(setback)) from None
            raise NotReady(f"{errand.source.name!r} cannot be reached: {setback}") from None

    def _move_in_memory(self, name: str, ids: frozenset[str] | None, action: str) -> int:
        letters, desk = self._subscriber.letters.get(name), self._subscriber.desks.get(name)
        if not letters:
            return 0
        if action == "replay" and desk is None:
            raise ConfigError(f"{name!r} was unsubscribed, so nothing can take its dead letters.")
        moved = []
        for message in letters.copy():
            if ids is None or self._intake.detached(message).id in ids:
                with contextlib.suppress(ValueError):
                    letters.remove(message)
                    moved.append(marks.revived(message))
        if action == "replay" and desk is not None and moved:
            desk.send(Revived(tuple(moved)))
        return len(moved)

    def _resend(self, ids: frozenset[str] | None) -> int:
        local, sent = self._engine.links.local, {}
        for letter in self._perform(local, ListDead(OUTBOX, UNBOUNDED)):
            name, *address = json.loads(letter.headers[_ADDRESS])
            link = self._engine.plan.links.get(name)
            if link is not None and (ids is None or letter.id in ids):
                headers = letter.headers.remove(_ADDRESS).discard(_MANDATORY)
                message = marks.revived(letter._replace(headers=headers))._replace(attempt=0)
                mandatory = bool(letter.headers.get(_MANDATORY))
                sent[ticket := tickets.Ticket()] = letter.id
                link.inlet.put(Outgoing(_target(address), message, ticket, mandatory), UNBOUNDED)
        deadline = monotonic() + _PATIENCE
        outcomes = {ticket: wait_for_all([ticket], deadline) for ticket in sent}
        failed = {sent[t]: outcome for t, outcome in outcomes.items() if outcome is not True}
        safe = frozenset(sent.values()) - failed.keys()
        moved = int(self._perform(local, MoveDead(OUTBOX, "discard", safe)))
        if failed:
            why = next(iter(failed.values()))
            text = why.text if isinstance(why, Failure) else "the broker is away"
            raise Refused(
                f"The replay sent {moved} and left {counted(len(failed), 'dead letter')}: {text}"
            )
        return moved

    def _letter(self, group: str, message: Message, sources: Sequence[Source]) -> DeadLetter:
        cause, has_topic = message.headers, "/" in message.topic and _has_topic(message, sources)
        event = self._intake.detached(marks.revived(message), has_topic=has_topic)
        reason = cause.get(marks.DEAD_REASON)
        return DeadLetter(
            event,
            group,
            reason if reason in get_args(Reason) else "failed",  # type: ignore[arg-type]
            str(cause.get(marks.DEAD_ERROR, "")),
            marks.count(cause.get(marks.DEAD_ATTEMPTS)),
        )


def _has_topic(letter: Message, sources: Sequence[Source]) -> bool:
    """Whether it went to a topic. A queue's name or an exchange's key is shown as it is."""
    if OUTBOX in sources:
        return _target(json.loads(letter.headers[_ADDRESS])[1:]) is TOPIC
    return not any(
        source.name == letter.topic or any(binding.exchange for binding in source.bindings)
        for source in sources
    )


def _ids(given: Any) -> frozenset[str]:
    ids = list(given) if hasattr(given, "__iter__") and not isinstance(given, str) else [given]
    for one in ids:
        if not isinstance(one, str):
            raise ConfigError(
                f"ids must be a list of events' ids, such as [letter.event.id], and holds {one!r}. "
                "Events without an id can only be moved all at once."
            )
    return frozenset(ids)


def _target(address: Sequence[Any]) -> Target:
    match address:
        case ["exchange", name, kind]:
            return ToExchange(name, kind)
        case ["queue", name]:
            return ToQueue(Source("queue", name, owned=False))
        case _:
            return TOPIC
