"""Finding, making, entering and removing the sessions of groups and queues. All of it blocks."""

from __future__ import annotations

import contextlib
import secrets
from typing import TYPE_CHECKING, NamedTuple

from actors.ports import Refusal
from eventbus.transports.mqtt import _topology
from eventbus.transports.mqtt._client_id_lock import (
    ClientIdInUse,
    ClientIdLock,
    LockHolder,
    LockReader,
    dead_in_use,
    in_use,
    no_sharing,
)
from eventbus.transports.mqtt._connection import MqttClient
from eventbus.transports.mqtt._packets import FIRST_FAILURE
from eventbus.transports.mqtt._paho import (
    ALWAYS,
    IF_NEW,
    NEVER,
    ConnectOptions,
    Filter,
    reason_name,
)

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from actors.model import QueueSpec
    from eventbus._broker import Endpoint
    from eventbus.transports._network import Dialer
    from eventbus.transports.mqtt._client_id_lock import MqttState
    from eventbus.transports.mqtt._topology import MqttSession

_LARGEST_WINDOW = 65_535


class Entry(NamedTuple):
    """A connection, and the mark that it keeps if it needs and may have one."""

    client: MqttClient
    client_id: str
    holder: LockHolder | None = None
    guess: bool = False
    """Whether another client may take it over unannounced."""

    def queue_disconnect(self) -> None:
        """Queue all that ends it in good order."""
        if self.holder is not None:
            # A mark stands for a session, and the connection that publishes leaves none.
            self.holder.end(erase=not self.client.durable)
        self.client.queue_disconnect()


class Sessions:
    """Those on one host."""

    def __init__(self, state: MqttState, dialer: Dialer, endpoint: Endpoint) -> None:
        self._state = state
        self._dialer = dialer
        self._endpoint = endpoint

    def connect(self, options: ConnectOptions | None = None) -> MqttClient:
        """A connection; by default one that leaves nothing behind."""
        options = options or ConnectOptions(self._state.client_id())
        return MqttClient(self._state.broker, self._dialer, self._endpoint, options)

    def listen(self, spec: QueueSpec, *, retained: bool) -> Entry:
        """Subscribe for a source that goes when its connection does."""
        options = ConnectOptions(self._state.client_id(), window=_window(spec))
        with _closed_on_error(self.connect(options)) as client:
            subscribe_transient(client, spec, retained=retained)
        return Entry(client, options.client_id)

    def speak(self, options: ConnectOptions) -> Entry:
        """Connect for publishing under a client id that the user chose."""
        session, mine = (
            _topology.publisher(options.client_id),
            ClientIdLock("held", self._state.token, ""),
        )
        with self._lookout(session.lock) as reader:
            if reader.claim(session, mine, _is_held):
                raise ClientIdInUse(in_use(options.client_id))
        if reader.denied:
            return Entry(self.connect(options), options.client_id, guess=True)
        holder = LockHolder(session, mine, retains=reader.connack.retains)
        options = options._replace(will=options.will or holder.will._replace(payload=b""))
        with _closed_on_error(self.connect(options)) as client:
            holder.begin(client, client)
        return Entry(client, options.client_id, holder, guess=True)

    def occupy(self, spec: QueueSpec, connection_name: str) -> Entry:
        """Take a session of a dedicated source, to consume from it."""
        mine = ClientIdLock("held", f"{self._state.token}-{connection_name}")
        with self._lookout_for(spec) as reader:
            if spec.dead:
                session = _topology.dead(spec.name)
                if reader.claim(session, mine, _is_held):
                    raise ClientIdInUse(dead_in_use(spec))
                _require_private_topics(reader)
            else:
                mine = mine.but(member=self._who(spec) if reader.connack.shares else "")
                session = self._find_seat(reader, spec, mine)
            return self._enter(reader, session, spec, mine, _window(spec))

    def declare(self, spec: QueueSpec, *, private: bool) -> str:
        """See to it that a session collects for a source, and return a topic that reaches it alone.

        `private` says that the session is of no use without the private topics.
        """
        with self._lookout_for(spec) as reader:
            session = _topology.dead(spec.name) if spec.dead else _most_alive(reader, spec)
            if spec.kind == "queue" and _is_group(reader.locks.get(session.lock, ClientIdLock())):
                spec = spec._replace(kind="group")  # As on AMQP, a group is a queue too.
            wanted = set(wanted_by(spec, session, reader))
            mine = ClientIdLock("visited", secrets.token_hex(8))
            user = reader.claim(session, mine, lambda m: _is_held(m) or wanted <= set(m.filters))
        if private or spec.kind == "queue":
            _require_private_topics(reader)
        if user is None:
            with _left(self._enter(reader, session, spec, mine, window=1)):
                pass
        is_queue = spec.kind == "queue" and not spec.dead
        return _topology.queue(spec.name) if is_queue else session.direct_topic

    def lacks(self, spec: QueueSpec) -> bool:
        """Whether it is certain that no session collects for a source. Makes none."""
        with self._lookout_for(spec) as reader:
            return reader.reliable and _most_alive(reader, spec).lock not in reader.locks

    @contextlib.contextmanager
    def open_dead_letters(self, spec: QueueSpec, window: int) -> Iterator[MqttClient | None]:
        """A connection to the session of a source's dead letters; None if the name is unknown."""
        spec = spec._replace(dead=True)
        session, mine = _topology.dead(spec.name), ClientIdLock("visited", secrets.token_hex(8))
        with self._lookout(session.lock, _topology.primary(spec.name).lock) as reader:
            known = any(lock.filters for lock in reader.locks.values())
            if reader.claim(session, mine, _is_held):
                raise ClientIdInUse(dead_in_use(spec))
            _require_private_topics(reader)
            if not (known := known or self._may_exist(session, reader)):
                reader.withdraw(session)
        if not known:
            yield None
            return
        with _left(self._enter(reader, session, spec, mine, window)) as client:
            yield client

    def delete(self, spec: QueueSpec) -> None:
        """Remove every session of a source, with all that it holds."""
        name = spec.name
        with self._lookout(_topology.all_locks(name)) as reader:
            own = _topology.member(name, self._who(spec))
            known = (_topology.primary(name), _topology.dead(name), own)
            for session in {*known, *_topology.members(name, reader.locks)}:
                with self.connect(ConnectOptions(session.id)):
                    pass
                reader.erase(session)

    def _may_exist(self, session: MqttSession, reader: LockReader) -> bool:
        """For a claimed session that had no mark. Only version 5 can ask and leave nothing."""
        if not self._state.v5:
            return not reader.reliable
        with self.connect(ConnectOptions(session.id, durable=True, window=1)) as client:
            client.queue_disconnect(forget=not client.connack.session_present)
        return client.connack.session_present

    def _who(self, spec: QueueSpec) -> str:
        return f"{_topology.word(self._state.broker.client_id or '')}:{spec.member}"

    def _find_seat(self, reader: LockReader, spec: QueueSpec, mine: ClientIdLock) -> MqttSession:
        """A member's own session if it has one, or the first one if that is free, or a new one.

        A declaration makes the first one, so whoever comes to consume finds what it collected.
        """
        home, own = _topology.primary(spec.name), _topology.member(spec.name, self._who(spec))
        shares = reader.connack.shares
        if spec.member and not shares:
            raise Refusal(no_sharing(spec))
        if not (shares and own.lock in reader.locks):
            holder = reader.claim(home, mine, _is_held)
            if spec.kind == "queue":
                _require_private_topics(reader)
            if holder is None:
                if reader.reliable or not shares or mine.member == ":0":
                    return home
                if self._state.broker.client_id is None:
                    raise Refusal(
                        f"A second member of {spec.name!r} needs a client_id here, as the "
                        f"broker retains nothing for this user on '{_topology.PRIVATE}#'."
                    )
                return own
            if not shares or not holder.member:
                raise ClientIdInUse(no_sharing(spec))
            if holder.member == mine.member:
                raise ClientIdInUse(in_use(home.id))
        if reader.claim(own, mine, _is_held):
            raise ClientIdInUse(in_use(own.id))
        self._have_home_share(reader, spec, mine)
        return own

    def _have_home_share(self, reader: LockReader, spec: QueueSpec, mine: ClientIdLock) -> None:
        """Or the first session would go on getting every event, beside the other members."""
        home = _topology.primary(spec.name)
        plain = {text for text in filters_of(spec) if not text.startswith("$")}

        def shares(lock: ClientIdLock) -> bool:
            return plain.isdisjoint(lock.filters)

        if shares(reader.locks.get(home.lock, ClientIdLock())):
            return
        # Its holder shares as soon as another member asks. Without one, it takes a visit.
        holder = reader.claim(home, mine, lambda lock: shares(lock) or lock.member == "")
        if holder is None:
            with _left(self._enter(reader, home, spec, mine.but(state="visited"), window=1)):
                pass
        elif not shares(holder):
            raise ClientIdInUse(no_sharing(spec))

    def _enter(
        self,
        reader: LockReader,
        session: MqttSession,
        spec: QueueSpec,
        mine: ClientIdLock,
        window: int,
    ) -> Entry:
        """Connect to a session that has been claimed, and bring its filters up to date."""
        wanted = wanted_by(spec, session, reader)
        old = reader.locks.get(session.lock, mine).filters
        mine = mine.but(filters=tuple(dict.fromkeys((*wanted, *old))))
        holder = (
            None if reader.denied else LockHolder(session, mine, retains=reader.connack.retains)
        )
        options = ConnectOptions(session.id, True, window, holder.will if holder else None)
        with _closed_on_error(self.connect(options)) as client:
            filters = subscribe_dedicated(client, spec, wanted, old)
            if holder is not None:
                announcer = reader.client if _is_held(mine) else client
                holder.begin(client, announcer, filters, _topology.word(spec.name))
        return Entry(client, session.id, holder, guess=not reader.reliable)

    @contextlib.contextmanager
    def _lookout(self, *filters: str) -> Iterator[LockReader]:
        with self.connect() as client:
            reader = LockReader(client, self._state)
            if filters:
                reader.watch(*filters)
            yield reader

    @contextlib.contextmanager
    def _lookout_for(self, spec: QueueSpec) -> Iterator[LockReader]:
        with self._lookout() as reader:
            if spec.dead:
                reader.watch(_topology.dead(spec.name).lock)
            elif reader.connack.shares:
                reader.watch(_topology.all_locks(spec.name))
            else:  # RabbitMQ shares nothing, and finds no retained message by a wildcard.
                reader.watch(_topology.primary(spec.name).lock)
            yield reader


def _require_private_topics(reader: LockReader) -> None:
    if reader.denied:
        raise Refusal(
            "The broker does not let this user publish and subscribe on the topics that hold "
            f"queues and dead letters. Allow '{_topology.PRIVATE}#' and '{_topology.QUEUES}#'."
        )


def _is_held(lock: ClientIdLock) -> bool:
    return lock.state == "held"


def _window(spec: QueueSpec) -> int:
    return min(max(spec.prefetch, 1), _LARGEST_WINDOW)


def _most_alive(reader: LockReader, spec: QueueSpec) -> MqttSession:
    """A session that is in use, or else one that exists. The first one is preferred."""
    home = _topology.primary(spec.name)
    known = [
        s for s in (home, *_topology.members(spec.name, reader.locks)) if s.lock in reader.locks
    ]
    return min(known, key=lambda s: not _is_held(reader.locks[s.lock]), default=home)


def _is_group(lock: ClientIdLock) -> bool:
    return any(
        not (text.startswith(_topology.PRIVATE) or _topology.QUEUES in text)
        for text in lock.filters
    )


@contextlib.contextmanager
def _closed_on_error(client: MqttClient) -> Iterator[MqttClient]:
    try:
        yield client
    except BaseException:
        client.close()
        raise


@contextlib.contextmanager
def _left(entry: Entry) -> Iterator[MqttClient]:
    with entry.client:
        try:
            yield entry.client
        finally:
            entry.queue_disconnect()


def filters_of(spec: QueueSpec) -> list[str]:
    """What brings a source's own events."""
    if spec.dead:
        return []
    if spec.kind == "replies":
        return [spec.name]
    if spec.kind == "queue":
        return [f"{_topology.queue(spec.name)}/#"]
    return _topology.cover(binding.key for binding in spec.bindings)


def wanted_by(spec: QueueSpec, session: MqttSession, reader: LockReader) -> list[str]:
    """The filters of a dedicated source's session.

    They are shared only once there is a second member: shared filters bring no retained events,
    and Mosquitto does not save them when it stops.
    """
    filters = filters_of(spec)
    if session != _topology.primary(spec.name) or _topology.members(spec.name, reader.locks):
        filters = [_topology.shared(text, _topology.word(spec.name)) for text in filters]
    return filters if reader.denied else [*filters, f"{session.direct_topic}/#"]


def subscribe_transient(client: MqttClient, spec: QueueSpec, *, retained: bool) -> None:
    """Subscribe a session that has nothing yet."""
    when = ALWAYS if retained else NEVER
    _subscribe(client, [Filter(text, retained=when) for text in filters_of(spec)])


def subscribe_dedicated(
    client: MqttClient, spec: QueueSpec, wanted: Sequence[str], old: Sequence[str]
) -> tuple[str, ...]:
    """Subscribe a session that may have the `old` filters, and return all that it has then."""
    plain = IF_NEW if spec.retained else NEVER
    asked = [Filter(text, 1, NEVER if _topology.is_shared(text) else plain) for text in wanted]
    if 0 in _subscribe(client, asked):
        raise Refusal(
            f"{client.label} grants only QoS 0, so it would keep no events for {spec.name!r}. "
            "Allow QoS 1 there."
        )
    if not client.connack.session_present:
        return tuple(wanted)
    # An older filter stays, as an older binding does, unless it would bring second copies.
    kept = [text for text in old if not any(_topology.overlap(text, new) for new in wanted)]
    # A mark may be behind, so remove each filter's other form whether it is known of or not.
    forms = filters_of(spec)
    if client.connack.shares:
        forms += [_topology.shared(text, _topology.word(spec.name)) for text in forms]
    gone = [text for text in dict.fromkeys((*old, *forms)) if text not in (*wanted, *kept)]
    client.unsubscribe(gone)
    return (*wanted, *kept)


def _subscribe(client: MqttClient, filters: Sequence[Filter]) -> list[int]:
    codes = client.subscribe(filters)
    for asked, code in zip(filters, codes, strict=False):
        if code >= FIRST_FAILURE:
            raise Refusal(
                f"{client.label} refused the subscription to {asked.text!r}: {reason_name(code)}. "
                "Check what this user may read."
            )
    return codes
