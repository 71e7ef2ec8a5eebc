"""Field tables, in RabbitMQ's dialect. Pure, strict and bounded."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import Any

from pyrsistent import pmap

from eventbus.transports._amqp_limits import MOST_DEPTH, MOST_HEADERS, Malformed

_MOST_BYTES = 96 * 1024

_LENGTH = struct.Struct(">I")
_DECIMAL = struct.Struct(">Bi")
_NUMBERS = {
    ord(kind): struct.Struct(f">{code}")
    for kind, code in zip("tbBsUuIilLfdT", "?bBhhHiIqqfdQ", strict=True)
}
_TEXT, _BYTES, _ARRAY, _TABLE, _VOID, _FIXED_POINT = b"SxAFVD"


def check_size(size: int) -> None:
    """Raise `Malformed` for a table of more bytes than are ever read."""
    if size > _MOST_BYTES:
        raise Malformed(f"they take {size} bytes, and the limit is {_MOST_BYTES}")


def decode(data: bytes) -> dict[str, Any]:
    """The entries of a table, given without its length. Raises only `Malformed`.

    Arrays become tuples, tables pmaps, decimals floats and timestamps ints. Text that is not UTF-8
    stays bytes, since some clients send bytes that way.
    """
    check_size(len(data))
    try:
        return _entries(data, 0)
    except (IndexError, struct.error):
        raise Malformed("a value is cut short") from None
    except UnicodeDecodeError:
        raise Malformed("a name is not UTF-8") from None


def encode(table: Mapping[str, Any]) -> bytes:
    """A table without its length. Raises `ValueError`, naming the entry, for what cannot travel."""
    parts: list[bytes] = []
    for name, value in table.items():
        try:
            parts += short(name), _encoded(value)
        except ValueError as error:
            raise ValueError(f"{name!r} cannot be sent: {error}") from None
    return b"".join(parts)


def short(text: str) -> bytes:
    """Text behind a length of one byte."""
    data = text.encode()
    if len(data) > 255:
        raise ValueError(f"{text[:20]!r}... takes {len(data)} bytes, and AMQP allows 255")
    return len(data).to_bytes() + data


def _entries(data: bytes, depth: int) -> dict[str, Any]:
    table: dict[str, Any] = {}
    at = 0
    while at < len(data):
        end = at + 1 + data[at]
        name = data[at + 1 : end].decode()
        table[name], at = _value(data, end, depth)
        if len(table) > MOST_HEADERS and not depth:
            raise Malformed(f"there are too many, and the limit is {MOST_HEADERS}")
    return table


def _value(data: bytes, at: int, depth: int) -> tuple[Any, int]:
    kind = data[at]
    at += 1
    if number := _NUMBERS.get(kind):
        return number.unpack_from(data, at)[0], at + number.size
    if kind == _VOID:
        return None, at
    if kind == _FIXED_POINT:
        places, digits = _DECIMAL.unpack_from(data, at)
        return digits / 10**places, at + _DECIMAL.size
    if kind not in (_TEXT, _BYTES, _ARRAY, _TABLE):
        raise Malformed(f"a value has the unknown type {bytes([kind])!r}")
    end = at + 4 + _LENGTH.unpack_from(data, at)[0]
    if end > len(data):
        raise Malformed("a value is cut short")
    inner = data[at + 4 : end]
    if kind == _TEXT:
        try:
            return inner.decode(), end
        except UnicodeDecodeError:
            return inner, end
    if kind == _BYTES:
        return inner, end
    if depth == MOST_DEPTH:
        raise Malformed(f"they are nested more than {MOST_DEPTH} deep")
    if kind == _TABLE:
        return pmap(_entries(inner, depth + 1)), end
    items = []
    at = 0
    while at < len(inner):
        item, at = _value(inner, at, depth + 1)
        items.append(item)
    return tuple(items), end


def _encoded(value: object) -> bytes:
    if isinstance(value, str):
        return _sized(b"S", value.encode())
    if isinstance(value, bool):
        return b"t\1" if value else b"t\0"
    if isinstance(value, int):
        if -(2**31) <= value < 2**31:
            return struct.pack(">ci", b"I", value)
        if -(2**63) <= value < 2**63:
            return struct.pack(">cq", b"l", value)
        raise ValueError("AMQP's integers have 64 bits")
    if isinstance(value, float):
        return struct.pack(">cd", b"d", value)
    if value is None:
        return b"V"
    if isinstance(value, bytes):
        return _sized(b"x", value)
    if isinstance(value, tuple | list):
        return _sized(b"A", b"".join(map(_encoded, value)))
    if isinstance(value, Mapping):
        return _sized(b"F", encode(value))
    raise ValueError(f"AMQP has no place for a {type(value).__name__}")


def _sized(kind: bytes, data: bytes) -> bytes:
    return kind + _LENGTH.pack(len(data)) + data
