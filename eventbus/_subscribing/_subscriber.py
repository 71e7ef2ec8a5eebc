"""From `subscribe`, `declare` and `delete` to changes in the Plan."""

from __future__ import annotations

import itertools
from collections import deque
from time import monotonic
from typing import TYPE_CHECKING, Any

from actors.desk import KEPT_LETTERS, Desk
from actors.pace import widest
from actors.plan import Feed, Listening
from eventbus._addresses import GLOBAL_DLQ, Exchange, Group, Queue
from eventbus._brokers._links import adapter
from eventbus._codecs import resolve
from eventbus._errors import ConfigError, raise_problems
from eventbus._handling import _crews
from eventbus._handling._annotations import data_type
from eventbus._handling._calls import Calls
from eventbus._handling._home import Home
from eventbus._handling._intake import Decoding, Intake
from eventbus._subscribing._directory import Directory
from eventbus._subscribing._options import Options
from eventbus._subscribing._places import Located, Place, locate
from eventbus._subscribing._subscription import Subscription

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

    from actors.policy import Policy
    from actors.ticket import Ticket
    from actors.values import Message
    from eventbus._codecs import Format
    from eventbus._handling._calls import Answers
    from eventbus._life._engine import Engine

_DECLARE_PATIENCE = 5.0


class Subscriber:
    """Safe from any thread."""

    def __init__(
        self,
        engine: Engine,
        name: str | None,
        codec: Format,
        middleware: Sequence[Callable[..., Any]],
    ) -> None:
        self._engine = engine
        self._name = name
        self._format = codec
        self._middleware = middleware
        self._keys = (f"${n}" for n in itertools.count(1))
        self._takers: dict[str, Desk] = {}
        """The subscriptions to all dead letters."""
        self._numbers: dict[str, int] = {}
        self.home = Home(engine)
        self.directory = Directory(self._directory_changed)
        self.desks: dict[str, Desk] = {}
        self.letters: dict[str, deque[Message]] = {}
        """The dead letters of transient subscriptions, by name."""
        self.on_calls: Callable[[Calls], None] = lambda _: None
        """Told of each new handler, before its first call."""
        self.on_directory_change: Callable[[], None] = lambda: None

    def subscribe(
        self,
        address: object,
        handler: Callable[[Any], object],
        options: Options,
        answers: Answers | None,
        hire: _crews.Hire | None = None,
    ) -> Subscription:
        """See `Bus.subscribe`. `hire` is for a caller that runs the handler in its own way."""
        engine, problems = self._engine, options.problems()
        engine.check_open()
        if not callable(handler):
            problems.append(f"The handler must be a function of the event, and is {handler!r}.")
        takes_dead = address == GLOBAL_DLQ
        try:
            located = self._locate(address, options)
        except ConfigError as error:
            raise ConfigError(*error.problems, *problems) from None
        raise_problems(problems)
        hire = hire or _crews.choose(handler, options, self._middleware, self.home)
        wanted = data_type(handler, batch=options.batch is not None)
        decoding = self._decoding(located, options)
        intake = Intake(decoding._replace(data_type=wanted, lenient=takes_dead))

        def calls(name: str) -> Calls:
            replies = None if takes_dead else answers
            made = Calls(name, handler, options, intake, self._middleware, replies, hire)
            self.on_calls(made)
            return made

        with engine.lock:
            engine.check_open()
            places = [self.directory.agreed(place, subscribing=True) for place in located.places]
            policy = options.policy(
                dedupe=any(len(place.links) > 1 for place in places),
                remote=takes_dead or any(p.links[0].gate is not None for p in places),
                limit=min((p.source.limit for p in places if p.source.limit), default=None),
            )
            return self.attach(located.label, places, policy, options, calls, takes_dead=takes_dead)

    def attach(
        self,
        label: str,
        places: Sequence[Place],
        policy: Policy,
        options: Options,
        handler: Callable[[str], Any],
        *,
        takes_dead: bool = False,
    ) -> Subscription:
        """Put a subscription in the Plan, given its `Handler` by name. Hold the engine's lock."""
        name, key = self._free_name(label), next(self._keys)
        shared = [place for place in places if place.source.dedicated]
        if options.persist and any(self._is_implied(place, options) for place in shared):
            raise ConfigError(
                f"This bus has a subscription with persist=True to {label!r} already, and the two "
                "would share its events. Give each its own group=."
            )
        members = {place.identity: self.directory.join(place.identity) for place in shared}
        try:
            tuned = [self._tuned(p, name, policy, options, members.get(p.identity)) for p in places]
            desk = Desk(key, name, policy, handler(name), options.workers)
        except BaseException:
            self._leave(members)
            raise
        self.desks[name] = desk
        if not shared:
            desk.letters = self.letters.setdefault(name, deque(maxlen=KEPT_LETTERS))
        if takes_dead:
            self._takers[key] = desk
        feeds = self._dead_feeds(key) if takes_dead else self._feeds(key, tuned)
        self._engine.listen(Listening(key, tuple(feeds), desk))
        for place in shared:
            self.directory.note(place)
        return Subscription(self._engine, desk, lambda: self._cancel(desk, members))

    def declare(self, addresses: Sequence[object]) -> None:
        """See `Bus.declare`."""
        self.begin_declaring(addresses)()

    def begin_declaring(self, addresses: Sequence[object]) -> Callable[[], object]:
        """Change the Plan at once. What it returns waits for the brokers."""
        engine, keys = self._engine, []
        engine.check_open()
        places = [place for address in addresses for place in self.dedicated(address, "declare")]
        with engine.lock:
            for given in places:
                place = self.directory.agreed(given, subscribing=False)
                quiet = place._replace(source=place.source._replace(consume=False))
                self._check(quiet)
                if place.identity not in self.directory.declared:
                    key = self.directory.declared[place.identity] = next(self._keys)
                    feeds = tuple(self._feeds(key, [quiet]))
                    engine.listen(Listening(key, feeds, None))
                    self.directory.note(place)
                    keys += [feed.key for feed in feeds]
            runtime = engine.runtime
        if runtime is None:
            return lambda: None
        # Others may publish as soon as the wait ends. Only an absent broker is not waited for.
        unready = runtime.board.unready
        return lambda: runtime.wait_until(
            lambda: not any(k in unready and unready[k].message == "starting" for k in keys),
            monotonic() + _DECLARE_PATIENCE,
        )

    def dedicated(self, address: object, verb: str) -> tuple[Place, ...]:
        """The places of a `Queue` or a `Group`."""
        if not isinstance(address, Queue | Group):
            hint = "An exchange is declared when it is used. " * isinstance(address, Exchange)
            raise ConfigError(f"{hint}{verb} takes a Queue or a Group, not {address!r}.")
        return locate(address, Options(), self._engine.links, self._name).places

    def retire(self, place: Place) -> list[Ticket]:
        """Stop declaring a place that is to be deleted. The tickets say when its flows are over."""
        with self._engine.lock:
            if self.directory.in_use(place.identity):
                raise ConfigError(
                    f"{place.source.name!r} has a subscription in this bus, which would declare "
                    "it again. Unsubscribe first."
                )
            key = self.directory.declared.pop(place.identity, None)
            ended = [self._engine.unlisten(key)] if key else []
            self.directory.known.pop(place.identity, None)
            self.on_directory_change()
            return [ticket for ticket in ended + self._refresh_takers() if ticket is not None]

    def know(self, place: Place) -> Place:
        """A queue that is published to, with the limits that this bus has given it."""
        if self._engine.state == "forked":
            return place
        with self._engine.lock:
            place = self.directory.agreed(place, subscribing=False)
            self.directory.note(place)
            return place

    def _locate(self, address: object, options: Options) -> Located:
        if address != GLOBAL_DLQ:
            return locate(address, options, self._engine.links, self._name)
        if options.group or options.persist or options.limit or options.overflow:
            raise ConfigError(
                f"{GLOBAL_DLQ!r} takes dead letters from where they are kept already. "
                "Leave out group, persist, limit and overflow."
            )
        return Located((), (), GLOBAL_DLQ)

    def _decoding(self, located: Located, options: Options) -> Decoding:
        links = [link for place in located.places for link in place.links]
        bare = not all(adapter(link).carries_properties for link in links)
        own, forced = self._format, None if options.codec is None else resolve(options.codec)
        if bare and (forced or own).wrap is None and any(len(p.links) > 1 for p in located.places):
            raise ConfigError(
                "MQTT 3.1.1 carries no ids, so the copies from several brokers cannot be told "
                "apart. Use mqtt_version='5', or Bus(codec='cloudevents')."
            )
        assumed = own if bare and own.name not in ("json", "cloudevents") else None
        queues = frozenset(p.source.name for p in located.places if p.source.kind == "queue")
        return Decoding(located.patterns, forced, (own,), assumed, queues=queues)

    def _is_implied(self, place: Place, options: Options) -> bool:
        named = options.group is not None or place.source.kind == "queue"
        return not named and self.directory.in_use(place.identity)

    def _tuned(
        self, place: Place, name: str, policy: Policy, options: Options, member: int | None
    ) -> Place:
        source = place.source._replace(prefetch=widest(policy, options.workers))
        if member is None:
            source = source._replace(name=name if source.kind == "transient" else source.name)
        else:
            source = source._replace(member=member, delays=policy.parked_steps())
        if source.prefetch > 65_535 and place.links[0].gate is not None:
            raise ConfigError("On a broker, prefetch is at most 65,535.")
        self._check(place := place._replace(source=source))
        return place

    def _check(self, place: Place) -> None:
        raise_problems(
            p for link in place.links for p in adapter(link).source_problems(place.source)
        )

    def _feeds(self, key: str, places: Sequence[Place]) -> Iterator[Feed]:
        for links, source in places:
            kept = None
            for link in links:
                keeper, there = self._engine.links.kept(link, source)
                apart = keeper is not link and source.dedicated and source.owned and source.consume
                if apart and kept is None:
                    only_copies = there._replace(bindings=(), limit=None, max_bytes=None)
                    kept = Feed(f"{key}/{links[0].name}/kept", keeper.name, only_copies)
                    yield kept
                yield Feed(f"{key}/{link.name}", link.name, source, kept if apart else None)

    def _dead_feeds(self, key: str) -> Iterator[Feed]:
        feeds = {}
        for links, source in self.directory.known.values():
            for link, there in (self._engine.links.kept(one, source) for one in links):
                if source.owned and link.transport.features.dead_letters:
                    feed_key = f"{key}/{link.name}/{there.name}"
                    feeds[feed_key] = Feed(feed_key, link.name, there._replace(dead=True))
        return iter(feeds.values())

    def _directory_changed(self) -> None:
        self.on_directory_change()
        self._refresh_takers()

    def _refresh_takers(self) -> list[Ticket | None]:
        return [
            self._engine.listen(Listening(key, tuple(self._dead_feeds(key)), desk))
            for key, desk in self._takers.items()
        ]

    def _free_name(self, label: str) -> str:
        name = label
        while name in self.desks:
            self._numbers[label] = number = self._numbers.get(label, 1) + 1
            name = f"{label}~{number}"
        if name == label:
            self._numbers.pop(label, None)
        return name

    def _cancel(self, desk: Desk, members: dict[tuple[str, str], int]) -> Ticket | None:
        if self._engine.state == "forked":
            return None
        with self._engine.lock:
            if self.desks.get(desk.name) is not desk:
                return None
            del self.desks[desk.name]
            self._takers.pop(desk.key, None)
            self._leave(members)
            gone = self._engine.unlisten(desk.key)
            if not desk.letters and not desk.part.counters["in_flight"]:
                self.letters.pop(desk.name, None)
            return gone

    def _leave(self, members: dict[tuple[str, str], int]) -> None:
        for identity, member in members.items():
            self.directory.leave(identity, member)
