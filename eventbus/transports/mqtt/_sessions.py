"""Finding, making, entering and removing the sessions of groups and queues. All of it blocks."""

from __future__ import annotations

import contextlib
import secrets
from typing import TYPE_CHECKING, NamedTuple

from actors.ports import Refusal
from eventbus.transports.mqtt import _names, _subscribing
from eventbus.transports.mqtt._client import Client
from eventbus.transports.mqtt._engine import Hello
from eventbus.transports.mqtt._marks import Lookout, Mark, Tenancy
from eventbus.transports.mqtt._rivals import Taken, dead_in_use, in_use, no_sharing

if TYPE_CHECKING:
    from collections.abc import Iterator

    from actors.values import Source
    from eventbus._brokers._broker import Endpoint
    from eventbus.transports._dial import Dialer
    from eventbus.transports.mqtt._memory import Memory
    from eventbus.transports.mqtt._names import Session

_LARGEST_WINDOW = 65_535


class Entry(NamedTuple):
    """A connection, and the mark that it keeps if it needs and may have one."""

    client: Client
    client_id: str
    tenancy: Tenancy | None = None
    guess: bool = False
    """Whether another client may take it over unannounced."""

    def say_goodbye(self) -> None:
        """Queue all that ends it in good order."""
        if self.tenancy is not None:
            # A mark stands for a session, and the connection that publishes leaves none.
            self.tenancy.end(erase=not self.client.durable)
        self.client.say_goodbye()


class Sessions:
    """Those on one host."""

    def __init__(self, memory: Memory, dialer: Dialer, endpoint: Endpoint) -> None:
        self._memory = memory
        self._dialer = dialer
        self._endpoint = endpoint

    def connect(self, hello: Hello | None = None) -> Client:
        """A connection; by default one that leaves nothing behind."""
        hello = hello or Hello(self._memory.client_id())
        return Client(self._memory.broker, self._dialer, self._endpoint, hello)

    def listen(self, source: Source, *, retained: bool) -> Entry:
        """Subscribe for a source that goes when its connection does."""
        hello = Hello(self._memory.client_id(), window=_window(source))
        with _closed_on_error(self.connect(hello)) as client:
            _subscribing.subscribe_transient(client, source, retained=retained)
        return Entry(client, hello.client_id)

    def speak(self, hello: Hello) -> Entry:
        """Connect for publishing under a client id that the user chose."""
        session, mine = _names.publisher(hello.client_id), Mark("held", self._memory.token, "")
        with self._lookout(session.mark) as lookout:
            if lookout.claim(session, mine, _is_held):
                raise Taken(in_use(hello.client_id))
        if lookout.denied:
            return Entry(self.connect(hello), hello.client_id, guess=True)
        tenancy = Tenancy(session, mine, retains=lookout.terms.retains)
        hello = hello._replace(will=hello.will or tenancy.will._replace(payload=b""))
        with _closed_on_error(self.connect(hello)) as client:
            tenancy.begin(client, client)
        return Entry(client, hello.client_id, tenancy, guess=True)

    def occupy(self, source: Source, lane: str) -> Entry:
        """Take a session of a dedicated source, to consume from it."""
        mine = Mark("held", f"{self._memory.token}-{lane}")
        with self._lookout_for(source) as lookout:
            if source.dead:
                session = _names.dead(source.name)
                if lookout.claim(session, mine, _is_held):
                    raise Taken(dead_in_use(source))
                _require_private_topics(lookout)
            else:
                mine = mine.but(member=self._who(source) if lookout.terms.shares else "")
                session = self._find_seat(lookout, source, mine)
            return self._enter(lookout, session, source, mine, _window(source))

    def ensure(self, source: Source, *, private: bool) -> str:
        """See to it that a session collects for a source, and return a topic that reaches it alone.

        `private` says that the session is of no use without the private topics.
        """
        with self._lookout_for(source) as lookout:
            session = _names.dead(source.name) if source.dead else _most_alive(lookout, source)
            if source.kind == "queue" and _is_group(lookout.marks.get(session.mark, Mark())):
                source = source._replace(kind="group")  # As on AMQP, a group is a queue too.
            wanted = set(_subscribing.wanted_by(source, session, lookout))
            mine = Mark("visited", secrets.token_hex(8))
            user = lookout.claim(session, mine, lambda m: _is_held(m) or wanted <= set(m.filters))
        if private or source.kind == "queue":
            _require_private_topics(lookout)
        if user is None:
            with _left(self._enter(lookout, session, source, mine, window=1)):
                pass
        is_queue = source.kind == "queue" and not source.dead
        return _names.queue(source.name) if is_queue else session.inbox

    def lacks(self, source: Source) -> bool:
        """Whether it is certain that no session collects for a source. Makes none."""
        with self._lookout_for(source) as lookout:
            return lookout.reliable and _most_alive(lookout, source).mark not in lookout.marks

    @contextlib.contextmanager
    def visit_dead(self, source: Source, window: int) -> Iterator[Client | None]:
        """A connection to the session of a source's dead letters; None if the name is unknown."""
        source = source._replace(dead=True)
        session, mine = _names.dead(source.name), Mark("visited", secrets.token_hex(8))
        with self._lookout(session.mark, _names.home(source.name).mark) as lookout:
            known = any(mark.filters for mark in lookout.marks.values())
            if lookout.claim(session, mine, _is_held):
                raise Taken(dead_in_use(source))
            _require_private_topics(lookout)
            if not (known := known or self._may_exist(session, lookout)):
                lookout.withdraw(session)
        if not known:
            yield None
            return
        with _left(self._enter(lookout, session, source, mine, window)) as client:
            yield client

    def delete(self, source: Source) -> None:
        """Remove every session of a source, with all that it holds."""
        name = source.name
        with self._lookout(_names.roster(name)) as lookout:
            own = _names.member(name, self._who(source))
            known = (_names.home(name), _names.dead(name), own)
            for session in {*known, *_names.members(name, lookout.marks)}:
                with self.connect(Hello(session.id)):
                    pass
                lookout.erase(session)

    def _may_exist(self, session: Session, lookout: Lookout) -> bool:
        """For a claimed session that had no mark. Only version 5 can ask and leave nothing."""
        if not self._memory.v5:
            return not lookout.reliable
        with self.connect(Hello(session.id, durable=True, window=1)) as client:
            client.say_goodbye(forget=not client.terms.session_present)
        return client.terms.session_present

    def _who(self, source: Source) -> str:
        return f"{_names.word(self._memory.broker.client_id or '')}:{source.member}"

    def _find_seat(self, lookout: Lookout, source: Source, mine: Mark) -> Session:
        """A member's own session if it has one, or the first one if that is free, or a new one.

        A declaration makes the first one, so whoever comes to consume finds what it collected.
        """
        home, own = _names.home(source.name), _names.member(source.name, self._who(source))
        shares = lookout.terms.shares
        if source.member and not shares:
            raise Refusal(no_sharing(source))
        if not (shares and own.mark in lookout.marks):
            holder = lookout.claim(home, mine, _is_held)
            if source.kind == "queue":
                _require_private_topics(lookout)
            if holder is None:
                if lookout.reliable or not shares or mine.member == ":0":
                    return home
                if self._memory.broker.client_id is None:
                    raise Refusal(
                        f"A second member of {source.name!r} needs a client_id here, as the "
                        f"broker retains nothing for this user on '{_names.PRIVATE}#'."
                    )
                return own
            if not shares or not holder.member:
                raise Taken(no_sharing(source))
            if holder.member == mine.member:
                raise Taken(in_use(home.id))
        if lookout.claim(own, mine, _is_held):
            raise Taken(in_use(own.id))
        self._have_home_share(lookout, source, mine)
        return own

    def _have_home_share(self, lookout: Lookout, source: Source, mine: Mark) -> None:
        """Or the first session would go on getting every event, beside the other members."""
        home = _names.home(source.name)
        plain = {text for text in _subscribing.filters_of(source) if not text.startswith("$")}

        def shares(mark: Mark) -> bool:
            return plain.isdisjoint(mark.filters)

        if shares(lookout.marks.get(home.mark, Mark())):
            return
        # Its holder shares as soon as another member asks. Without one, it takes a visit.
        holder = lookout.claim(home, mine, lambda mark: shares(mark) or mark.member == "")
        if holder is None:
            with _left(self._enter(lookout, home, source, mine.but(state="visited"), window=1)):
                pass
        elif not shares(holder):
            raise Taken(no_sharing(source))

    def _enter(
        self, lookout: Lookout, session: Session, source: Source, mine: Mark, window: int
    ) -> Entry:
        """Connect to a session that has been claimed, and bring its filters up to date."""
        wanted = _subscribing.wanted_by(source, session, lookout)
        old = lookout.marks.get(session.mark, mine).filters
        mine = mine.but(filters=tuple(dict.fromkeys((*wanted, *old))))
        tenancy = None if lookout.denied else Tenancy(session, mine, retains=lookout.terms.retains)
        hello = Hello(session.id, True, window, tenancy.will if tenancy else None)
        with _closed_on_error(self.connect(hello)) as client:
            filters = _subscribing.subscribe_dedicated(client, source, wanted, old)
            if tenancy is not None:
                herald = lookout.client if _is_held(mine) else client
                tenancy.begin(client, herald, filters, _names.word(source.name))
        return Entry(client, session.id, tenancy, guess=not lookout.reliable)

    @contextlib.contextmanager
    def _lookout(self, *filters: str) -> Iterator[Lookout]:
        with self.connect() as client:
            lookout = Lookout(client, self._memory)
            if filters:
                lookout.watch(*filters)
            yield lookout

    @contextlib.contextmanager
    def _lookout_for(self, source: Source) -> Iterator[Lookout]:
        with self._lookout() as lookout:
            if source.dead:
                lookout.watch(_names.dead(source.name).mark)
            elif lookout.terms.shares:
                lookout.watch(_names.roster(source.name))
            else:  # RabbitMQ shares nothing, and finds no retained message by a wildcard.
                lookout.watch(_names.home(source.name).mark)
            yield lookout


def _require_private_topics(lookout: Lookout) -> None:
    if lookout.denied:
        raise Refusal(
            "The broker does not let this user publish and subscribe on the topics that hold "
            f"queues and dead letters. Allow '{_names.PRIVATE}#' and '{_names.QUEUES}#'."
        )


def _is_held(mark: Mark) -> bool:
    return mark.state == "held"


def _window(source: Source) -> int:
    return min(max(source.prefetch, 1), _LARGEST_WINDOW)


def _most_alive(lookout: Lookout, source: Source) -> Session:
    """A session that is in use, or else one that exists. The first one is preferred."""
    home = _names.home(source.name)
    known = [
        s for s in (home, *_names.members(source.name, lookout.marks)) if s.mark in lookout.marks
    ]
    return min(known, key=lambda s: not _is_held(lookout.marks[s.mark]), default=home)


def _is_group(mark: Mark) -> bool:
    return any(
        not (text.startswith(_names.PRIVATE) or _names.QUEUES in text) for text in mark.filters
    )


@contextlib.contextmanager
def _closed_on_error(client: Client) -> Iterator[Client]:
    try:
        yield client
    except BaseException:
        client.close()
        raise


@contextlib.contextmanager
def _left(entry: Entry) -> Iterator[Client]:
    with entry.client:
        try:
            yield entry.client
        finally:
            entry.say_goodbye()
