"""A backend's names for queues, and its form of a message. Both are stored, so neither changes."""

import os
from typing import Any

import msgspec
from pyrsistent import PMap

from actors import headers as reserved
from actors.model import (
    EMPTY,
    NO_PROPERTIES,
    DeadLetterCause,
    Delayed,
    Message,
    Outgoing,
    Properties,
    QueueSpec,
    ToQueue,
)
from actors.supervision._clock import monotonic
from eventbus.storage._records import frozen, pack_value
from eventbus.transports.backend import BackendEvent, BackendQueue

TRANSIENT = "transient:"
OVERFLOW = DeadLetterCause("overflow", "The queue was over its limit.")
_SCALARS = (str, int, bool, type(None))


class DelayedEvent(BackendEvent, frozen=True, gc=False):
    """An event that a database routes only after its delay, and that can be cancelled till then."""

    scope: str = ""
    replaces: bool = False


class QueueNames:
    """Names the queues of one bus on one backend."""

    def __init__(self) -> None:
        self._token = os.urandom(8).hex()

    def of(self, spec: QueueSpec) -> str:
        """The queue that a spec consumes. The name of a transient one is known before it opens."""
        if spec.dedicated:
            name = dead_letters_of(spec) if spec.dead else f"queue:{spec.name}"
            return name if spec.partition is None else partition_name(name, spec.partition)
        if spec.kind == "replies":
            return TRANSIENT + spec.name
        return f"{TRANSIENT}{self._token}.{os.getpid()}/{spec.name}"

    def declarations(self, spec: QueueSpec) -> list[BackendQueue]:
        """What must exist for a spec: its queue, and a transient queue's overflow queue."""
        if spec.dead or spec.partition is not None:
            return []
        name, patterns = self.of(spec), tuple(binding.key for binding in spec.bindings)
        overflow = None
        if spec.overflow == "dead_letter":
            overflow = dead_letters_of(spec) if spec.dedicated else f"{name}\toverflow"
        own = BackendQueue(name, patterns, not spec.dedicated, spec.limit, spec.max_bytes, overflow)
        if overflow is None or spec.dedicated:
            return [own]
        return [own, BackendQueue(overflow, transient=True)]


def partition_name(queue: str, partition: int) -> str:
    """The name under which one partition of a queue has its events."""
    return f"{queue}\t{partition}"


def dead_letters_of(spec: QueueSpec) -> str:
    """The queue in which a dedicated queue's dead letters wait."""
    return f"dead:{spec.name}"


def spec_of(name: str) -> QueueSpec | None:
    """The dedicated queue whose events or dead letters are in a backend's queue, if any."""
    kind, _, own = name.partition(":")
    return QueueSpec("queue", own) if kind in ("queue", "dead") else None


class _StoredProperties(msgspec.Struct, omit_defaults=True):
    """A message's optional fields. Stored as JSON, which people and other languages can read."""

    hash: int | None = None
    """The hash of `key`. It comes first, so a database finds it without parsing the rest."""
    key: str | None = None
    headers: dict[str, Any] | None = None
    packed_headers: bytes | None = None
    """MessagePack, in place of `headers` that JSON might change."""
    correlation_id: str | None = None
    reply_to: str | None = None
    content_encoding: str | None = None
    attempt: int = 0
    persist: bool = True
    retain: bool = False
    priority: int | None = None
    type: str | None = None
    app_id: str | None = None
    native: bytes | None = None
    due: float | None = None


_NOTHING = _StoredProperties()
_write = msgspec.json.Encoder().encode
_read = msgspec.json.Decoder(_StoredProperties).decode


def encode(message: Message, queue: str | None = None, delay: float = 0.0) -> BackendEvent:
    """Convert a message to the form that a backend stores."""
    rest = _StoredProperties(correlation_id=message.correlation_id, reply_to=message.reply_to)
    rest.content_encoding = message.content_encoding
    rest.attempt, rest.persist, rest.retain = message.attempt, message.persist, message.retain
    if (headers := message.headers) is not EMPTY:
        if _fit_json(headers):
            rest.headers = dict(headers.items())
        else:
            rest.packed_headers = pack_value(headers)
    if (own := message.properties) is not NO_PROPERTIES:
        rest.priority, rest.type, rest.app_id = own.priority, own.type, own.app_id
        rest.native, rest.due, rest.key = own.native, own.due, own.key
        rest.hash = None if own.key is None else reserved.key_hash(own.key)
    return BackendEvent(
        *(message.topic, message.body, message.id, message.content_type, message.time),
        properties=None if rest == _NOTHING else _write(rest).decode(),
        ttl=None if message.expires is None else message.expires - monotonic(),
        queue=queue,
        delay=delay,
    )


def _fit_json(headers: PMap[str, object]) -> bool:
    """Whether JSON keeps the type of every value. Other headers are stored as MessagePack."""
    return all(type(value) in _SCALARS for value in headers.values())


def hash_of(event: BackendEvent) -> int | None:
    """The hash of an event's key, if it has one."""
    rest = (properties := event.properties or "").removeprefix('{"hash":')
    return None if rest == properties else int(rest[: rest.index(",")])


def delayed(outgoing: Outgoing, names: QueueNames, now: float) -> DelayedEvent:
    """Encode a `Delayed` event with a delay, not a time, as the database's clock may differ."""
    assert isinstance(outgoing.target, Delayed)
    target, due, replaces, scope = outgoing.target
    queue = names.of(target.queue) if isinstance(target, ToQueue) else None
    event = encode(outgoing.message, queue, max(due - now, 0))
    return DelayedEvent(*msgspec.structs.astuple(event), scope, replaces)  # type: ignore[call-arg]


def decode(event: BackendEvent) -> tuple[Message, DeadLetterCause | None]:
    """Undo `encode`. Also returns a cause if another writer's properties are unreadable."""
    message = Message(event.topic, event.body, event.content_type, event.id, event.time)
    if event.ttl is not None:
        message = message._replace(expires=monotonic() + event.ttl)
    if event.properties is None:
        return message, None
    try:
        rest = _read(event.properties)
        packed = rest.packed_headers
        headers = frozen(msgspec.msgpack.decode(packed) if packed else rest.headers or {})
        if not isinstance(headers, PMap) or (headers and any(type(n) is not str for n in headers)):
            raise ValueError("the headers are no mapping with names of text")
        if headers and not (packed or _fit_json(headers)):
            pack_value(headers)  # As a copy will be, which takes no integer over 64 bits.
    except (ValueError, OverflowError, RecursionError) as error:
        return message, DeadLetterCause("undecodable", f"Its properties are unreadable: {error}")
    properties = Properties(
        rest.priority, rest.type, rest.app_id, None, rest.native, rest.due, rest.key
    )
    return message._replace(
        headers=headers,
        correlation_id=rest.correlation_id,
        reply_to=rest.reply_to,
        persist=rest.persist,
        retain=rest.retain,
        attempt=rest.attempt,
        content_encoding=rest.content_encoding,
        properties=NO_PROPERTIES if properties == NO_PROPERTIES else properties,
    ), None


def decode_letter(event: BackendEvent, spec: QueueSpec) -> Message:
    """Decode a dead letter. If it has no reason, the backend moved it there past a limit."""
    message, _ = decode(event)
    if reserved.DEAD_REASON in message.headers:
        return message
    return reserved.dead_since(None, message, spec.name, OVERFLOW, 0)
