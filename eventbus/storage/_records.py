"""The records of a store: rows and queue specs as MessagePack, and rows grouped into packs.

A change to these layouts needs a new format version.
"""

import time
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import msgspec
from pyrsistent import PMap, pmap

from actors import headers as reserved_headers
from actors.model import (
    EMPTY,
    NO_PROPERTIES,
    TOPIC,
    Binding,
    Delayed,
    Message,
    Properties,
    QueueSpec,
    Row,
    Target,
    ToExchange,
    ToQueue,
)
from actors.supervision._clock import monotonic

BLOCK = 60
"""How many consecutive row numbers share a mask, which must fit SQLite's signed 64 bits."""
_MAX_PACK_BYTES = 32 << 10
"""A single row may keep a whole pack in the file, so packs stay small."""
_CRC_STEP = 5 << 10


def _plain(value: object) -> object:
    if isinstance(value, PMap):
        return dict(value.items())
    raise TypeError(f"a {type(value).__name__} cannot be stored")


_encode = msgspec.msgpack.Encoder(enc_hook=_plain).encode
_decode = msgspec.msgpack.Decoder().decode


def _encode_rows(rows: Sequence[Row]) -> bytes:
    """Encode a pack's data: a list of targets, and then the rows, each with its target's index."""
    # The monotonic clock starts anew with the machine, so deadlines are kept as wall-clock times.
    to_wall = time.time() - monotonic()
    targets: list[Target | None] = []
    records = []
    for row in rows:
        message, target = row.message, row.target
        if not targets or type(target) is not type(targets[-1]) or target != targets[-1]:
            targets.append(target)
        headers = message.headers if message.properties is NO_PROPERTIES else _headers(message)
        record = (
            row.seq,
            len(targets) - 1,
            row.mandatory,
            None if row.due is None else row.due + to_wall,
            message.topic,
            message.body,
            message.content_type,
            message.id,
            message.time,
            None if headers is EMPTY else headers,
            message.correlation_id,
            message.reply_to,
            message.persist,
            None if message.expires is None else message.expires + to_wall,
            message.retain,
            message.attempt,
            message.content_encoding,
        )
        records.append(record)
    return _encode(([_target_record(target) for target in targets], records))


def _headers(message: Message) -> dict[str, Any]:
    """The headers, with the properties that have no field in a record among them."""
    headers = dict(message.headers.items()) | reserved_headers.property_headers(message.properties)
    if message.properties.user_id is not None:
        headers[reserved_headers.USER_ID] = message.properties.user_id
    return headers


def _take_properties(headers: dict[str, Any]) -> Properties:
    user_id = headers.get(reserved_headers.USER_ID)
    known = Properties(user_id=user_id) if isinstance(user_id, str) else NO_PROPERTIES
    return reserved_headers.take_properties(known, headers)


def pack_value(value: object) -> bytes:
    """MessagePack for a value that may hold immutable maps."""
    return _encode(value)


def encode_target(target: Target) -> bytes:
    return _encode(_target_record(target))


def decode_target(data: bytes) -> Target | None:
    return _target(_decode(data))


def encode_queue(spec: QueueSpec) -> bytes:
    return _encode(_queue_record(spec))


def decode_queue(data: bytes) -> QueueSpec:
    return _spec(_decode(data))


def frozen(value: Any) -> Any:
    """A decoded value, with immutable maps and tuples in place of its dicts and lists."""
    if isinstance(value, dict):
        return pmap({name: frozen(item) for name, item in value.items()}) if value else EMPTY
    return tuple(map(frozen, value)) if isinstance(value, list) else value


def _target_record(target: Target | None) -> Sequence[object] | None:
    match target:
        case None:
            return None
        case _ if target == TOPIC:
            return ("topic",)
        case ToExchange(name, kind):
            return "exchange", name, kind
        case ToQueue(spec):
            return "queue", _queue_record(spec)
        case Delayed(final, due, replace, scope):
            return "delayed", _target_record(final), due, replace, scope
    raise TypeError(f"a {type(target).__name__} cannot be stored")


def _target(record: list[Any] | None) -> Target | None:
    match record:
        case ["topic"]:
            return TOPIC
        case ["exchange", name, kind]:
            return ToExchange(name, kind)
        case ["queue", spec]:
            return ToQueue(_spec(spec))
        case ["delayed", final, due, replace, scope]:
            return Delayed(cast(Any, _target(final)), due, replace, scope)
    return None


def _queue_record(spec: QueueSpec) -> dict[str, Any]:
    """A spec's fields by name, without the fields that have their default."""
    defaults, fields = QueueSpec._field_defaults, spec._asdict().items()
    return {key: value for key, value in fields if key not in defaults or value != defaults[key]}


def _spec(record: dict[str, Any]) -> QueueSpec:
    fields = {name: frozen(value) for name, value in record.items()}
    fields["bindings"] = tuple(
        Binding(key, None if exchange is None else ToExchange(*exchange), match)
        for key, exchange, match in fields.get("bindings", ())
    )
    return QueueSpec(**fields)


class Corruption(Exception):
    """The file does not hold what was written to it."""


class Pack(NamedTuple):
    """One record that holds rows of the same commit, stored queue and block of row numbers.

    Its data is written once. Two masks, with a bit for each number of the block, say which of its
    rows are live and which are gone. The pack is deleted with its last live row.
    """

    stored_queue: str
    block: int
    live: int
    gone: int
    size: int
    """The bytes of all its bodies, gone or not."""
    checksum: int
    data: bytes

    def verify(self) -> None:
        name, block, live, gone, size, crc, data = self
        if (
            tuple(map(type, self)) != (str, int, int, int, int, int, bytes)
            or live & gone
            or crc != _pack_checksum(name, block, live | gone, size, data)
        ):
            raise Corruption("a record of events does not match its checksum")

    @property
    def last(self) -> int:
        return self.block * BLOCK + self.live.bit_length() - 1

    def rows(self, after: int = 0, through: int | None = None) -> list[Row]:
        """Decode its live rows with `after < seq <= through`."""
        mask = self.live & span(self.block, after, self.last if through is None else through)
        to_wall = time.time() - monotonic()
        target_records, records = _decode(self.data)
        targets = [_target(record) for record in target_records]
        rows = []
        for record in records:
            seq, target, mandatory, due = record[:4]
            if mask >> seq % BLOCK & 1:
                headers, expires = record[9], record[13]
                if headers and not reserved_headers.CONSUMED.isdisjoint(headers):
                    record.append(_take_properties(headers))
                record[9] = frozen(headers) if headers else EMPTY
                record[13] = None if expires is None else expires - to_wall
                due = None if due is None else due - to_wall
                rows.append(Row(seq, Message(*record[4:]), targets[target], mandatory, due))
        return rows


def pack(stored_queue: str, rows: Sequence[Row]) -> Iterator[Pack]:
    start = 0
    while start < len(rows):
        block = rows[start].seq // BLOCK
        end, live, size = start, 0, 0
        for row in rows[start : start + BLOCK]:
            bit, length = row.seq - block * BLOCK, len(row.message.body)
            if not 0 <= bit < BLOCK or (live and size + length > _MAX_PACK_BYTES):
                break
            live |= 1 << bit
            size += length
            end += 1
        data = _encode_rows(rows[start:end])
        crc = _pack_checksum(stored_queue, block, live, size, data)
        yield Pack(stored_queue, block, live, 0, size, crc, data)
        start = end


def span(block: int, after: int, through: int) -> int:
    """The mask of a block's numbers with `after < seq <= through`."""
    low = min(max(after + 1 - block * BLOCK, 0), BLOCK)
    high = min(max(through + 1 - block * BLOCK, 0), BLOCK)
    return ((1 << high) - 1) & ~((1 << low) - 1)


def checksum(label: str, data: bytes) -> int:
    crc = zlib.crc32(label.encode())
    if len(data) > 2 * _MAX_PACK_BYTES:
        return zlib.crc32(data, crc)
    # Above `_CRC_STEP` bytes zlib gives up the GIL, and a busy publisher then keeps it for 5 ms.
    view = memoryview(data)
    for start in range(0, len(data), _CRC_STEP):
        crc = zlib.crc32(view[start : start + _CRC_STEP], crc)
    return crc


def _pack_checksum(stored_queue: str, block: int, mask: int, size: int, data: bytes) -> int:
    return checksum(f"{stored_queue} {block} {mask} {size}", data)
