"""Finding, declaring, opening and deleting the sessions on one host. All of it blocks."""

import logging
import secrets
from collections.abc import Sequence

from msgspec.structs import replace

from actors.model import QueueSpec
from actors.ports import Refusal
from eventbus._errors import ConfigError
from eventbus.transports.mqtt import _topology
from eventbus.transports.mqtt._client_id_lock import (
    ClientIdInUse,
    ClientIdLock,
    LockHolder,
    LockReader,
)
from eventbus.transports.mqtt._connection import MqttClient, MqttContext
from eventbus.transports.mqtt._packets import FIRST_FAILURE, PUBACK
from eventbus.transports.mqtt._paho import (
    ALWAYS,
    IF_NEW,
    NEVER,
    ConnectOptions,
    Filter,
    reason_name,
)
from eventbus.transports.mqtt._state import MqttState
from eventbus.transports.mqtt._topology import MqttSession

log = logging.getLogger("eventbus")

_LARGEST_WINDOW = 65_535
_RESEND_SECONDS = 1.0


def open_publisher(context: MqttContext, options: ConnectOptions) -> MqttClient:
    """Connect for publishing, under a client id that the user chose."""
    session = context.state.private.publisher(options.client_id)
    mine = ClientIdLock("held", context.state.token, "")
    with LockReader(context) as reader:
        reader.watch(session.lock)
        if reader.claim(session, mine):
            raise ClientIdInUse(in_use(session.id))
    with reader.connect(options, session.lock, mine).closed_on_error() as client:
        client.infer_takeovers = True
        if isinstance(client, LockHolder):
            client.announce(client)
    return client


def open_transient(context: MqttContext, spec: QueueSpec, *, retained: bool) -> MqttClient:
    """Connect and subscribe with a clean session, which ends with its connection."""
    options = ConnectOptions(context.state.client_id(), window=_window(spec))
    when = ALWAYS if retained else NEVER
    filters = [Filter(text, retained=when) for text in context.state.private.filters_of(spec)]
    with MqttClient(context, options).closed_on_error() as client:
        _subscribe(client, filters)
    return client


def open_dedicated(context: MqttContext, spec: QueueSpec, connection_name: str) -> MqttClient:
    """Connect to a session of a group or a queue, to consume from it."""
    mine = ClientIdLock("held", f"{context.state.token}-{connection_name}")
    with _Sessions(context, spec) as sessions:
        sessions.read_locks()
        if spec.dead:
            session = sessions.claim_dead(mine)
        else:
            mine = replace(mine, member=sessions.member_id if sessions.shares else "")
            session = sessions.claim_for_member(mine)
        return sessions.resume(session, mine, _window(spec))


def open_dead_letters(
    context: MqttContext, spec: QueueSpec, window: int, marker: str | None
) -> MqttClient | None:
    """Connect briefly to the session that keeps dead letters. None if the name is unknown.

    If `marker` is given, an empty event is published to that topic first.
    """
    mine = _brief_lock()
    with _Sessions(context, spec._replace(dead=True)) as sessions:
        sessions.watch(sessions.dead.lock, sessions.primary.lock)
        known = any(lock.filters for lock in sessions.locks.values())
        session = sessions.claim_dead(mine)
        if not known and not sessions.may_exist(session):
            # Take back the claim, and tell whoever waits for a turn.
            sessions.erase(session)
            sessions.publish(session.lock, ClientIdLock().encode())
            return None
        if not (context.state.v5 or context.state.resends):
            _require_resending(context, sessions.private.member(spec.name, "test"))
        if marker:
            sessions.publish_confirmed(marker, b"")
    return sessions.resume(session, mine, window)


def declare(context: MqttContext, spec: QueueSpec, *, private: bool) -> str:
    """Make sure that a session collects for a group or queue. Returns a topic that reaches only it.

    With `private`, a broker that forbids the private topics is refused.
    """
    mine = _brief_lock()
    with _Sessions(context, spec) as sessions:
        sessions.read_locks()
        session = sessions.dead if spec.dead else sessions.best()
        if spec.kind == "queue" and sessions.has_patterns(session):
            spec = sessions.spec = spec._replace(kind="group")  # As on AMQP, a group is a queue.
        wanted = set(sessions.plan_filters(session, sessions.filters(session))[0])
        holder = sessions.claim(session, mine, lambda it: it.is_held() or wanted <= set(it.filters))
    if private or spec.kind == "queue":
        sessions.require_private_topics()
    if holder is None:
        with sessions.resume(session, mine, window=1):
            pass
    is_queue = spec.kind == "queue" and not spec.dead
    return sessions.private.queue(spec.name) if is_queue else session.direct_topic


def lacks(context: MqttContext, spec: QueueSpec) -> bool:
    """Whether it is certain that no session collects for a group or a queue. Creates none."""
    with _Sessions(context, spec) as sessions:
        sessions.read_locks()
        return sessions.reliable and sessions.best().lock not in sessions.locks


def delete(context: MqttContext, spec: QueueSpec) -> None:
    """Remove every session of a group or a queue, with all that it holds."""
    with _Sessions(context, spec) as sessions:
        sessions.watch(sessions.private.all_locks(spec.name))
        members = sessions.private.members(spec.name, sessions.locks)
        for session in {sessions.primary, sessions.dead, sessions.own, *members}:
            _discard(context, session)
            sessions.erase(session)
            context.state.set_session(session.id, exists=False)


def unbind(context: MqttContext, spec: QueueSpec, pattern: str) -> None:
    """Remove a pattern's filter from every session of a group."""
    mine = _brief_lock()
    (plain,) = _topology.cover([pattern])
    with _Sessions(context, spec._replace(bindings=())) as sessions:
        sessions.read_locks()
        if not sessions.reliable:
            raise ConfigError(
                f"{sessions.label} retains nothing for this user on '{sessions.private.root}#', so "
                f"the sessions of {spec.name!r} cannot be found. {sessions.private.advice}"
            )
        sessions.await_locks([sessions.primary])
        if not (known := sessions.known()):
            raise LookupError(spec.name)
        held = {_topology.unshared(text) for one in known for text in sessions.filters(one)}
        wider = [text for text in held if _topology.overlap(text, plain)]
        if wider and (plain not in held or "#" in pattern.split(".")[:-1]):
            raise ConfigError(
                f"On MQTT, {spec.name!r} collects {pattern!r} by the filter {min(wider)!r}, which "
                "other patterns may share. To remove that filter, unbind it as it is written here."
            )
        for session in known:
            old = sessions.filters(session)
            if not (gone := [text for text in old if _topology.unshared(text) == plain]):
                continue
            if sessions.claim(session, mine):
                raise ConfigError(
                    f"On MQTT only a session's own client can change its filters, and a member of "
                    f"{spec.name!r} is using {session.id!r}. Stop its members, and unbind again."
                )
            options = ConnectOptions(session.id, durable=True, window=1)
            with sessions.connect(options, session.lock, replace(mine, filters=old)) as client:
                client.unsubscribe(gone)
                if isinstance(client, LockHolder):
                    client.announce(client, tuple(text for text in old if text not in gone))


def in_use(client_id: str) -> str:
    """The message that both processes report when they want the same client id."""
    return (
        f"Another process uses the same client id, {client_id!r}, and one would take over the "
        "other's session. Give each process a client_id of its own, which stays over restarts."
    )


def no_sharing(spec: QueueSpec) -> str:
    """The message that two members report when their group can have only one."""
    client_id = _topology.DEFAULT.primary(spec.name).id
    also = " A queue's private_prefix must not start with '$'." if spec.kind == "queue" else ""
    return (
        f"Another subscription uses the client id {client_id!r}, and one would "
        f"take over the other's session: {spec.name!r} can have only one member without shared "
        f"subscriptions. Use workers=, or mqtt_version='5' on a broker that has them.{also}"
    )


def dead_letter_advice(state: MqttState) -> str:
    """What to do about a broker that takes no dead letters."""
    return (
        f"Give the bus a store, which then keeps the dead letters. Or else: {state.private.advice}"
    )


class _Sessions(LockReader):
    """Chooses among the persistent sessions of one group or queue, and connects to them."""

    def __init__(self, context: MqttContext, spec: QueueSpec) -> None:
        self.spec = spec
        self.private = private = context.state.private
        self.member_id = f"{_topology.word(context.state.broker.client_id or '')}:{spec.member}"
        self.primary = private.primary(spec.name)
        self.dead = private.dead(spec.name)
        self.own = private.member(spec.name, self.member_id)
        self._share = _topology.word(spec.name)
        super().__init__(context)
        # Each member of a queue whose topic starts with a dollar would get a copy of every event.
        self.shares = self.connack.shares and not (
            spec.kind == "queue" and private.queues.startswith("$")
        )

    def read_locks(self) -> None:
        if self.spec.dead:
            self.watch(self.dead.lock)
        elif self.connack.shares:
            self.watch(self.private.all_locks(self.spec.name))
        else:  # RabbitMQ shares nothing, and finds no retained message by a wildcard.
            self.watch(self.primary.lock)

    def known(self) -> list[MqttSession]:
        """The members' sessions that have a lock, the primary one first."""
        members = self.private.members(self.spec.name, self.locks)
        return [one for one in (self.primary, *members) if one.lock in self.locks]

    def best(self) -> MqttSession:
        """Choose a session that is in use, or else one that exists, the primary one first."""
        known = self.known()
        return min(known, key=lambda one: not self.locks[one.lock].is_held(), default=self.primary)

    def filters(self, session: MqttSession) -> tuple[str, ...]:
        """What a session may be subscribed to, as its lock tells."""
        return self.locks.get(session.lock, ClientIdLock()).filters

    def has_patterns(self, session: MqttSession) -> bool:
        """Whether a session has a filter for other topics than the bus's own, as only groups do."""
        return not all(map(self.private.split, map(_topology.unshared, self.filters(session))))

    def plan_filters(self, session: MqttSession, old: Sequence[str]) -> tuple[list[str], list[str]]:
        """Return the filters to subscribe a session to, and the `old` filters that it also keeps.

        Filters are shared only once there is a second member: shared filters bring no retained
        events, and Mosquitto does not save them when it stops.
        """
        wanted, direct = self.private.filters_of(self.spec), f"{session.direct_topic}/#"
        if session != self.primary or self.private.members(self.spec.name, self.locks):
            wanted = [_topology.shared(text, self._share) for text in wanted]
        # An older filter stays, as an older binding does, unless it would bring second copies.
        others = (text for text in old if text != direct)
        kept = [text for text in others if not any(_topology.overlap(text, new) for new in wanted)]
        # The direct filter brings second copies too, if a wildcard covers the private prefix.
        replays = session.direct_topic + _topology.WRAPPED
        covering = [text for text in (*wanted, *kept) if _topology.overlap(text, replays)]
        if self.denied:
            return wanted, [*kept, direct] if direct in old else kept
        renewed = filter(_topology.is_shared, covering) if covering else [direct]
        wanted = list(dict.fromkeys((*wanted, *renewed)))
        return wanted, [text for text in kept if text not in wanted]

    def may_exist(self, session: MqttSession) -> bool:
        """Whether a claimed session with no lock may exist. Leaves no new session behind."""
        if not (self.v5 or self.reliable):
            return True  # The clean-up after asking could remove another bus's session.
        with MqttClient(self.context, ConnectOptions(session.id, durable=True, window=1)) as client:
            client.queue_disconnect(forget=not client.connack.session_present)
        if not (self.v5 or client.connack.session_present):
            _discard(self.context, session)
        return client.connack.session_present

    def require_private_topics(self) -> None:
        if self.denied and self.spec.dead:
            raise Refusal(
                f"{self.label} does not let this user keep dead letters there. "
                + dead_letter_advice(self.context.state)
            )
        if self.denied:
            raise Refusal(
                f"{self.label} does not let this user use '{self.private.root}#', which queues (on "
                f"'{self.private.queues}#') and dead letters need. {self.private.advice}"
            )

    def claim_dead(self, mine: ClientIdLock) -> MqttSession:
        if self.claim(self.dead, mine):
            raise ClientIdInUse(
                f"A subscription to '!!GLOBAL_DLQ' is taking the dead letters of {self.spec.name!r}"
                ", and MQTT lets only one client into their session. End that subscription first."
            )
        self.require_private_topics()
        return self.dead

    def claim_for_member(self, mine: ClientIdLock) -> MqttSession:
        """Claim a member's own session if it has one, or else the primary one, or else a new one.

        A declaration creates the primary one, so the first consumer finds what it has collected.
        """
        spec, shares = self.spec, self.shares
        if spec.member and not shares:
            raise Refusal(no_sharing(spec))
        if not (shares and self._has_own_session()):
            holder = self.claim(self.primary, mine)
            if spec.kind == "queue":
                self.require_private_topics()
            if holder is None:
                if self.reliable or not shares or mine.member == ":0":
                    return self.primary
                if self.context.state.broker.client_id is None:
                    raise Refusal(
                        f"A second member of {spec.name!r} needs a client_id here, as the "
                        f"broker retains nothing for this user on '{self.private.root}#'."
                    )
                return self.own
            if not shares or not holder.member:
                raise ClientIdInUse(no_sharing(spec))
            if holder.member == mine.member:
                raise ClientIdInUse(in_use(self.primary.id))
        if self.claim(self.own, mine):
            raise ClientIdInUse(in_use(self.own.id))
        self._share_primary(mine)
        return self.own

    def _has_own_session(self) -> bool:
        if self.own.lock in self.locks:
            return True
        # The session's lock may be under the prefix that the group had before.
        moved = self.private.root != _topology.DEFAULT.root
        return moved and self.may_exist(self.own)

    def resume(self, session: MqttSession, mine: ClientIdLock, window: int) -> MqttClient:
        """Connect to a session that has been claimed, and bring its filters up to date."""
        old = self.filters(session)
        wanted, kept = self.plan_filters(session, old)
        mine = replace(mine, filters=tuple(dict.fromkeys((*wanted, *old))))
        options = ConnectOptions(session.id, durable=True, window=window)
        with self.connect(options, session.lock, mine).closed_on_error() as client:
            client.infer_takeovers = not self.reliable
            if not client.connack.session_present:
                wanted, kept = self.plan_filters(session, ())
            self._update_filters(client, wanted, kept, old)
            self._warn_of_loss(client, had_filters=bool(old))
            if isinstance(client, LockHolder):
                client.announce(self if mine.is_held() else client, (*wanted, *kept), self._share)
        return client

    def _warn_of_loss(self, client: MqttClient, *, had_filters: bool) -> None:
        """Say if the broker has lost the session that was just subscribed, or may let it expire."""
        state, listener, client_id = (
            self.context.state,
            self.context.listener,
            client.options.client_id,
        )
        warn = listener.warn if listener else lambda _, text: log.warning("%s", text)
        existed = state.set_session(client_id, exists=True) or had_filters
        if existed and not client.connack.session_present:
            warn(
                "sessions_lost",
                f"{client.label} no longer has the session {client_id!r}, so the events that it "
                "held or has missed are lost. Unless it was deleted on purpose, turn on the "
                "broker's persistence, and check how long it keeps sessions.",
            )
        if state.set_expiry(seconds := client.connack.session_expiry) and seconds is not None:
            warn(
                "session_expiry_lowered",
                f"{client.label} keeps a session for only {seconds} s without a client, so a group "
                "or queue that is away for longer loses its events, and dead letters last no "
                "longer. Raise the broker's limit on session expiry.",
            )

    def _share_primary(self, mine: ClientIdLock) -> None:
        """Give the primary session shared filters, or it would go on getting every event."""
        primary = self.primary
        plain = {text for text in self.private.filters_of(self.spec) if not text.startswith("$")}
        if plain.isdisjoint(self.filters(primary)):
            return
        # A holder changes to shared filters when another member asks. With no holder, do it here.
        holder = self.claim(
            primary, mine, lambda it: plain.isdisjoint(it.filters) or it.member == ""
        )
        if holder is None:
            with self.resume(primary, replace(mine, state="visited"), window=1):
                pass
        elif not plain.isdisjoint(holder.filters):
            raise ClientIdInUse(no_sharing(self.spec))

    def _update_filters(
        self, client: MqttClient, wanted: list[str], kept: list[str], old: Sequence[str]
    ) -> None:
        """Subscribe a session that may have the `old` filters, and remove those not `kept`."""
        plain = IF_NEW if self.spec.retained else NEVER
        asked = [Filter(text, 1, NEVER if _topology.is_shared(text) else plain) for text in wanted]
        if 0 in _subscribe(client, asked):
            raise Refusal(
                f"{client.label} grants only QoS 0, so it would keep no events for "
                f"{self.spec.name!r}. Allow QoS 1 there."
            )
        if not client.connack.session_present:
            return
        # The lock may be out of date, so remove each filter's other form even if it is not listed.
        forms = self.private.filters_of(self.spec)
        if client.connack.shares:
            forms += [_topology.shared(text, self._share) for text in forms]
        gone = [text for text in dict.fromkeys((*old, *forms)) if text not in (*wanted, *kept)]
        client.unsubscribe(gone)


def _require_resending(context: MqttContext, session: MqttSession) -> None:
    """Refuse a broker that hides unacked events from the next reader. `session` is for the test."""
    options = ConnectOptions(session.id, durable=True)
    topic = session.direct_topic + _topology.END  # Groups skip end markers, whatever their filters.

    def delivered() -> bool:
        return any(first != PUBACK for first, _ in client.inbound)

    with MqttClient(context, options) as client:
        _subscribe(client, [Filter(topic)])
        client.publish(topic, b"", 1)
        client.expect(delivered)
    with MqttClient(context, options) as client:
        client.round_trip()
        context.state.resends = client.until(delivered, _RESEND_SECONDS)
    _discard(context, session)
    if not context.state.resends:
        raise Refusal(
            f"{client.label} sends unacked events again only after a delay, as NATS does, so "
            "reading dead letters would hide them. Give the bus a store, which then keeps them, "
            "and take those that are on the broker by subscribing to '!!GLOBAL_DLQ'."
        )


def _brief_lock() -> ClientIdLock:
    """A lock for a short use of a session, such as a declaration."""
    return ClientIdLock("visited", secrets.token_hex(8))


def _discard(context: MqttContext, session: MqttSession) -> None:
    with MqttClient(context, ConnectOptions(session.id)):
        pass  # A clean start discards the session.


def _subscribe(client: MqttClient, filters: Sequence[Filter]) -> list[int]:
    codes = client.subscribe(filters)
    for asked, code in zip(filters, codes, strict=False):
        if code >= FIRST_FAILURE:
            private = client.context.state.private
            own = asked.text.startswith(private.root)
            raise Refusal(
                f"{client.label} refused the subscription to {asked.text!r}: {reason_name(code)}. "
                + (private.advice if own else "Check what this user may read.")
            )
    return codes


def _window(spec: QueueSpec) -> int:
    return min(max(spec.prefetch, 1), _LARGEST_WINDOW)
