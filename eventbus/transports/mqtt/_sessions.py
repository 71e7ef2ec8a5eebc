"""Finding, declaring, opening and deleting the sessions on one host. All of it blocks."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from actors.model import QueueSpec
from actors.ports import Refusal
from eventbus.transports.mqtt import _paho, _topology
from eventbus.transports.mqtt._client_id_lock import (
    ClientIdInUse,
    ClientIdLock,
    LockHolder,
    LockReader,
)
from eventbus.transports.mqtt._connection import MqttClient, MqttHost
from eventbus.transports.mqtt._packets import FIRST_FAILURE
from eventbus.transports.mqtt._paho import ALWAYS, IF_NEW, NEVER, ConnectOptions, Filter
from eventbus.transports.mqtt._topology import MqttSession

_LARGEST_WINDOW = 65_535


def open_publisher(host: MqttHost, options: ConnectOptions) -> MqttClient:
    """Connect for publishing, under a client id that the user chose."""
    session = _topology.publisher(options.client_id)
    mine = ClientIdLock("held", host.state.token, "")
    with LockReader(host) as reader:
        reader.watch(session.lock)
        if reader.claim(session, mine):
            raise ClientIdInUse(in_use(session.id))
    with _connect(reader, options, session, mine).closed_on_error() as client:
        client.infer_takeovers = True
        if isinstance(client, LockHolder):
            client.announce(client)
    return client


def open_transient(host: MqttHost, spec: QueueSpec, *, retained: bool) -> MqttClient:
    """Connect and subscribe with a clean session, which ends with its connection."""
    options = ConnectOptions(host.state.client_id(), window=_window(spec))
    when = ALWAYS if retained else NEVER
    with MqttClient(host, options).closed_on_error() as client:
        _subscribe(client, [Filter(text, retained=when) for text in _topology.filters_of(spec)])
    return client


def open_dedicated(host: MqttHost, spec: QueueSpec, connection_name: str) -> MqttClient:
    """Connect to a session of a group or a queue, to consume from it."""
    mine = ClientIdLock("held", f"{host.state.token}-{connection_name}")
    with _read_locks(host, spec) as reader:
        if spec.dead:
            session = _claim_dead(reader, spec, mine)
        else:
            mine = replace(mine, member=_member_id(host, spec) if reader.connack.shares else "")
            session = _claim_for_member(reader, spec, mine)
        return _resume(reader, session, spec, mine, _window(spec))


def open_dead_letters(host: MqttHost, spec: QueueSpec, window: int) -> MqttClient | None:
    """Connect briefly to the session that keeps dead letters. None if the name is unknown."""
    spec, mine = spec._replace(dead=True), ClientIdLock("visited", secrets.token_hex(8))
    with LockReader(host) as reader:
        reader.watch(_topology.dead(spec.name).lock, _topology.primary(spec.name).lock)
        known = any(lock.filters for lock in reader.locks.values())
        session = _claim_dead(reader, spec, mine)
        if not known and not _may_exist(reader, session):
            # Take back the claim, and tell whoever waits for a turn.
            reader.erase(session)
            reader.publish(session.lock, ClientIdLock().encode())
            return None
    return _resume(reader, session, spec, mine, window)


def declare(host: MqttHost, spec: QueueSpec, *, private: bool) -> str:
    """Make sure that a session collects for a group or queue. Returns a topic that reaches only it.

    `private` says that the session is of no use without the private topics.
    """
    with _read_locks(host, spec) as reader:
        session = _topology.dead(spec.name) if spec.dead else _best_session(reader, spec)
        if spec.kind == "queue" and _is_group(reader.locks.get(session.lock, ClientIdLock())):
            spec = spec._replace(kind="group")  # As on AMQP, a group is a queue too.
        wanted = set(_wanted_filters(reader, session, spec))
        mine = ClientIdLock("visited", secrets.token_hex(8))
        user = reader.claim(session, mine, lambda it: it.is_held() or wanted <= set(it.filters))
    if private or spec.kind == "queue":
        _require_private_topics(reader)
    if user is None:
        with _resume(reader, session, spec, mine, window=1):
            pass
    is_queue = spec.kind == "queue" and not spec.dead
    return _topology.queue(spec.name) if is_queue else session.direct_topic


def lacks(host: MqttHost, spec: QueueSpec) -> bool:
    """Whether it is certain that no session collects for a group or a queue. Creates none."""
    with _read_locks(host, spec) as reader:
        return reader.reliable and _best_session(reader, spec).lock not in reader.locks


def delete(host: MqttHost, spec: QueueSpec) -> None:
    """Remove every session of a group or a queue, with all that it holds."""
    name = spec.name
    with LockReader(host) as reader:
        reader.watch(_topology.all_locks(name))
        own = _topology.member(name, _member_id(host, spec))
        known = (_topology.primary(name), _topology.dead(name), own)
        for session in {*known, *_topology.members(name, reader.locks)}:
            with MqttClient(host, ConnectOptions(session.id)):
                pass  # A clean start discards the session.
            reader.erase(session)


def in_use(client_id: str) -> str:
    """What both processes report when they want the same client id."""
    return (
        f"Another process uses the same client id, {client_id!r}, and one would take over the "
        "other's session. Give each process a client_id of its own, which stays over restarts."
    )


def no_sharing(spec: QueueSpec) -> str:
    """What both members of a group report when it can have only one."""
    client_id = _topology.primary(spec.name).id
    return (
        f"Another subscription uses the client id {client_id!r}, and one would "
        f"take over the other's session: {spec.name!r} can have only one member without shared "
        "subscriptions. Use workers=, or mqtt_version='5' on a broker that has them."
    )


@contextlib.contextmanager
def _read_locks(host: MqttHost, spec: QueueSpec) -> Iterator[LockReader]:
    with LockReader(host) as reader:
        if spec.dead:
            reader.watch(_topology.dead(spec.name).lock)
        elif reader.connack.shares:
            reader.watch(_topology.all_locks(spec.name))
        else:  # RabbitMQ shares nothing, and finds no retained message by a wildcard.
            reader.watch(_topology.primary(spec.name).lock)
        yield reader


def _claim_dead(reader: LockReader, spec: QueueSpec, mine: ClientIdLock) -> MqttSession:
    if reader.claim(session := _topology.dead(spec.name), mine):
        raise ClientIdInUse(
            f"A subscription to '!!GLOBAL_DLQ' is taking the dead letters of {spec.name!r}, and "
            "MQTT lets only one client into their session. End that subscription first."
        )
    _require_private_topics(reader)
    return session


def _claim_for_member(reader: LockReader, spec: QueueSpec, mine: ClientIdLock) -> MqttSession:
    """Claim a member's own session if it has one, or else the primary one, or else a new one.

    A declaration creates the primary one, so the first consumer finds what it has collected.
    """
    primary, shares = _topology.primary(spec.name), reader.connack.shares
    own = _topology.member(spec.name, _member_id(reader.host, spec))
    if spec.member and not shares:
        raise Refusal(no_sharing(spec))
    if not (shares and own.lock in reader.locks):
        holder = reader.claim(primary, mine)
        if spec.kind == "queue":
            _require_private_topics(reader)
        if holder is None:
            if reader.reliable or not shares or mine.member == ":0":
                return primary
            if reader.host.state.broker.client_id is None:
                raise Refusal(
                    f"A second member of {spec.name!r} needs a client_id here, as the "
                    f"broker retains nothing for this user on '{_topology.PRIVATE}#'."
                )
            return own
        if not shares or not holder.member:
            raise ClientIdInUse(no_sharing(spec))
        if holder.member == mine.member:
            raise ClientIdInUse(in_use(primary.id))
    if reader.claim(own, mine):
        raise ClientIdInUse(in_use(own.id))
    _share_primary(reader, spec, mine)
    return own


def _share_primary(reader: LockReader, spec: QueueSpec, mine: ClientIdLock) -> None:
    """Give the primary session shared filters, or it would go on getting every event."""
    primary = _topology.primary(spec.name)
    plain = {text for text in _topology.filters_of(spec) if not text.startswith("$")}
    if plain.isdisjoint(reader.locks.get(primary.lock, ClientIdLock()).filters):
        return
    # Its holder shares as soon as another member asks. If it has none, that is done from here.
    holder = reader.claim(primary, mine, lambda it: plain.isdisjoint(it.filters) or it.member == "")
    if holder is None:
        with _resume(reader, primary, spec, replace(mine, state="visited"), window=1):
            pass
    elif not plain.isdisjoint(holder.filters):
        raise ClientIdInUse(no_sharing(spec))


def _resume(
    reader: LockReader, session: MqttSession, spec: QueueSpec, mine: ClientIdLock, window: int
) -> MqttClient:
    """Connect to a persistent session that has been claimed, and bring its filters up to date."""
    wanted = _wanted_filters(reader, session, spec)
    old = reader.locks.get(session.lock, mine).filters
    mine = replace(mine, filters=tuple(dict.fromkeys((*wanted, *old))))
    options = ConnectOptions(session.id, durable=True, window=window)
    with _connect(reader, options, session, mine).closed_on_error() as client:
        client.infer_takeovers = not reader.reliable
        filters = _update_filters(client, spec, wanted, old)
        if isinstance(client, LockHolder):
            through = reader if mine.is_held() else client
            client.announce(through, filters, _topology.word(spec.name))
    return client


def _connect(
    reader: LockReader, options: ConnectOptions, session: MqttSession, mine: ClientIdLock
) -> MqttClient:
    if reader.denied:
        return MqttClient(reader.host, options)
    return LockHolder(reader, options, session.lock, mine)


def _wanted_filters(reader: LockReader, session: MqttSession, spec: QueueSpec) -> list[str]:
    """The filters that a persistent session should have.

    They are shared only once there is a second member: shared filters bring no retained events,
    and Mosquitto does not save them when it stops.
    """
    filters = _topology.filters_of(spec)
    if session != _topology.primary(spec.name) or _topology.members(spec.name, reader.locks):
        filters = [_topology.shared(text, _topology.word(spec.name)) for text in filters]
    return filters if reader.denied else [*filters, f"{session.direct_topic}/#"]


def _update_filters(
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
    # The lock may be out of date, so remove each filter's other form even if it does not list it.
    forms = _topology.filters_of(spec)
    if client.connack.shares:
        forms += [_topology.shared(text, _topology.word(spec.name)) for text in forms]
    gone = [text for text in dict.fromkeys((*old, *forms)) if text not in (*wanted, *kept)]
    client.unsubscribe(gone)
    return (*wanted, *kept)


def _subscribe(client: MqttClient, filters: Sequence[Filter]) -> list[int]:
    codes = client.subscribe(filters)
    for asked, code in zip(filters, codes, strict=False):
        if code >= FIRST_FAILURE:
            reason = _paho.reason_name(code)
            raise Refusal(
                f"{client.label} refused the subscription to {asked.text!r}: {reason}. "
                "Check what this user may read."
            )
    return codes


def _may_exist(reader: LockReader, session: MqttSession) -> bool:
    """Whether a claimed session that had no lock may exist. Only version 5 can ask and undo it."""
    if not reader.v5:
        return not reader.reliable
    with MqttClient(reader.host, ConnectOptions(session.id, durable=True, window=1)) as client:
        client.queue_disconnect(forget=not client.connack.session_present)
    return client.connack.session_present


def _best_session(reader: LockReader, spec: QueueSpec) -> MqttSession:
    """A session that is in use, or else one that exists. The primary one is preferred."""
    primary, locks = _topology.primary(spec.name), reader.locks
    known = [one for one in (primary, *_topology.members(spec.name, locks)) if one.lock in locks]
    return min(known, key=lambda one: not locks[one.lock].is_held(), default=primary)


def _require_private_topics(reader: LockReader) -> None:
    if reader.denied:
        raise Refusal(
            "The broker does not let this user publish and subscribe on the topics that hold "
            f"queues and dead letters. Allow '{_topology.PRIVATE}#' and '{_topology.QUEUES}#'."
        )


def _member_id(host: MqttHost, spec: QueueSpec) -> str:
    return f"{_topology.word(host.state.broker.client_id or '')}:{spec.member}"


def _window(spec: QueueSpec) -> int:
    return min(max(spec.prefetch, 1), _LARGEST_WINDOW)


def _is_group(lock: ClientIdLock) -> bool:
    return any(
        not (text.startswith(_topology.PRIVATE) or _topology.QUEUES in text)
        for text in lock.filters
    )
