"""Rows and sources as MessagePack. A change to these layouts needs a new format version."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

import msgspec
from pyrsistent import PMap, pmap

from actors.ports import Row
from actors.values import EMPTY, TOPIC, Binding, Message, QueueSpec, ToExchange, ToQueue, ToTopic

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from actors.values import Target


def _plain(value: object) -> object:
    if isinstance(value, PMap):
        return dict(value.items())
    raise TypeError(f"a {type(value).__name__} cannot be stored")


_encode = msgspec.msgpack.Encoder(enc_hook=_plain).encode
_decode = msgspec.msgpack.Decoder().decode


def encode_rows(rows: Sequence[Row]) -> bytes:
    """The distinct targets, and then the rows, each with its target's index."""
    # The monotonic clock starts anew with the machine, so deadlines are kept as wall-clock times.
    to_wall = time.time() - time.monotonic()
    targets: list[Target | None] = []
    records = []
    for row in rows:
        message, target = row.message, row.target
        if not targets or (target is not targets[-1] and not _same(target, targets[-1])):
            targets.append(target)
        records.append(
            (
                row.seq,
                len(targets) - 1,
                row.mandatory,
                None if row.due is None else row.due + to_wall,
                message.topic,
                message.body,
                message.content_type,
                message.id,
                message.time,
                None if message.headers is EMPTY else message.headers,
                message.correlation_id,
                message.reply_to,
                message.persist,
                None if message.expires is None else message.expires + to_wall,
                message.retain,
                message.attempt,
                message.content_encoding,
            )
        )
    return _encode(([_target_record(target) for target in targets], records))


def decode_rows(data: bytes, wanted: Callable[[int], object]) -> list[Row]:
    """The rows whose `seq` is wanted."""
    to_wall = time.time() - time.monotonic()
    target_records, records = _decode(data)
    targets = [_target(record) for record in target_records]
    rows = []
    for record in records:
        seq, target, mandatory, due = record[:4]
        if wanted(seq):
            headers, expires = record[9], record[13]
            record[9] = _frozen(headers) if headers else EMPTY
            record[13] = None if expires is None else expires - to_wall
            message = Message(*record[4:])
            due = None if due is None else due - to_wall
            rows.append(Row(seq, message, targets[target], mandatory, due))
    return rows


def encode_queue(spec: QueueSpec) -> bytes:
    return _encode(_queue_record(spec))


def decode_queue(data: bytes) -> QueueSpec:
    return _spec(_decode(data))


def _same(one: Target | None, other: Target | None) -> bool:
    return type(one) is type(other) and one == other


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return pmap({name: _frozen(item) for name, item in value.items()}) if value else EMPTY
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _target_record(target: Target | None) -> Sequence[object] | None:
    match target:
        case None:
            return None
        case ToTopic():
            return ("topic",)
        case ToExchange(name, kind):
            return "exchange", name, kind
        case ToQueue(spec):
            return "queue", _queue_record(spec)
        case _:
            raise TypeError(f"a {type(target).__name__} cannot be stored")


def _target(record: list[Any] | None) -> Target | None:
    match record:
        case ["topic"]:
            return TOPIC
        case ["exchange", name, kind]:
            return ToExchange(name, kind)
        case ["queue", spec]:
            return ToQueue(_spec(spec))
        case _:
            return None


def _queue_record(spec: QueueSpec) -> dict[str, Any]:
    """Its fields by name, without those that have their default."""
    defaults = QueueSpec._field_defaults
    return {
        name: value
        for name, value in spec._asdict().items()
        if name not in defaults or value != defaults[name]
    }


def _spec(record: dict[str, Any]) -> QueueSpec:
    fields = {name: _frozen(value) for name, value in record.items()}
    fields["bindings"] = tuple(
        Binding(key, None if exchange is None else ToExchange(*exchange), match)
        for key, exchange, match in fields.get("bindings", ())
    )
    return QueueSpec(**fields)
