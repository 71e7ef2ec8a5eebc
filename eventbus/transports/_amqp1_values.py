"""Encodes and decodes the values of AMQP 1.0's type system. No I/O."""

import struct
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any
from uuid import UUID

from pyrsistent import pmap

from eventbus.transports._amqp_common import MOST_DEPTH, Malformed

NULL, TRUE, FALSE = b"\x40", b"\x41", b"\x42"
_MOST_VALUES = 65_536

_CONSTANTS: dict[int, Any] = {0x40: None, 0x41: True, 0x42: False, 0x43: 0, 0x44: 0, 0x45: ()}
_NUMBERS = {
    code: struct.Struct(f">{form}")
    for code, form in zip(
        b"\x50\x51\x52\x53\x54\x55\x56\x60\x61\x70\x71\x72\x80\x81\x82\x83",
        "BbBBbb?HhIifQqdq",
        strict=True,
    )
}
_FIXED_WIDTHS = {0x4: 0, 0x5: 1, 0x6: 2, 0x7: 4, 0x8: 8, 0x9: 16}
_BINARY, _TEXT = (0xA0, 0xB0), (0xA1, 0xB1, 0xA3, 0xB3)
_LIST, _MAP, _ARRAY = (0xC0, 0xD0), (0xC1, 0xD1), (0xE0, 0xF0)
_CHAR, _TIMESTAMP, _UUID = 0x73, 0x83, 0x98
_EPOCH = datetime.fromtimestamp(0, UTC)
_DECIMALS = (0x74, 0x84, 0x94)
_AS_WRITTEN = frozenset((*b"\x40\x41\x42\x45\x55\x56\x81\x82\xa1\xb1", *_BINARY, *_LIST, *_MAP))
"""The types that `encode` gives back to the values that they are read as."""


class ValueReader:
    """Reads one value after another. Raises only `Malformed`.

    Lists and arrays become tuples, maps pmaps, UUIDs their URNs and timestamps milliseconds.
    Decimals stay bytes, and a described value loses its descriptor.
    """

    __slots__ = ("_data", "_left", "_retyped", "at", "retyped")

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._left = _MOST_VALUES
        self._retyped = False
        self.at = 0
        self.retyped: dict[Any, bytes] = {}
        """The items of a list or map at depth 0 to which `encode` would give another type, still
        encoded, by their index or key."""

    def section(self) -> Any:
        """The descriptor of the section that starts here. Its value comes next."""
        if self._byte():
            raise Malformed("it has something other than a section")
        return self.value()

    def value(self, depth: int = 0) -> Any:
        """The next value. At depth 0 a map is a dict."""
        code = self._byte() or self._described(depth)
        if code not in _AS_WRITTEN:
            self._retyped = True
        return _CONSTANTS[code] if code in _CONSTANTS else self._of(code, depth)

    def skip(self) -> None:
        """Pass over the next value, however deep or large."""
        code = self._byte() or self._described(0)
        width = _FIXED_WIDTHS.get(code >> 4)
        self._take(self._size(code) if width is None else width)

    def _described(self, depth: int) -> int:
        """Pass over the descriptors that a 0 has announced. Returns the code of their value."""
        self._retyped, code = True, 0
        while not code:
            self._descend(depth, 1)
            self.value(depth + 1)
            code = self._byte()
        return code

    def _of(self, code: int, depth: int) -> Any:
        if code in _TEXT:
            try:
                return self._take(self._size(code)).decode()
            except UnicodeDecodeError:
                raise Malformed("a string is not UTF-8") from None
        if code in _BINARY:
            return self._take(self._size(code))
        if number := _NUMBERS.get(code):
            return number.unpack(self._take(number.size))[0]
        if code in _LIST or code in _MAP or code in _ARRAY:
            return self._compound(code, depth)
        if code in _CONSTANTS:
            return _CONSTANTS[code]
        if code == _UUID:
            return UUID(bytes=self._take(16)).urn
        if code == _CHAR:
            return self._take(4).decode("utf-32-be", "replace")
        if code in _DECIMALS:
            return self._take(_FIXED_WIDTHS[code >> 4])
        raise Malformed(f"a value has the unknown type {code:#04x}")

    def _compound(self, code: int, depth: int) -> Any:
        end = self._size(code) + self.at
        count = self._size(code)
        self._descend(depth, count)
        if code in _ARRAY:
            kind = (self._byte() or self._described(depth)) if self.at < end else 0
            items = [self._of(kind, depth + 1) for _ in range(count)]
        elif depth:
            items = [self.value(depth + 1) for _ in range(count)]
        else:
            items = self._outermost(count, is_map=code in _MAP)
        if self.at != end or (code in _MAP and count % 2):
            raise Malformed("a list or a map is not as long as it says")
        return self._map(items, depth) if code in _MAP else self._list(items)

    def _list(self, items: list[Any]) -> Any:
        return tuple(items)

    def _map(self, items: list[Any], depth: int) -> Any:
        if depth and not all(isinstance(key, str) for key in items[::2]):
            self._retyped = True
        table = dict(zip(map(str, items[::2]), items[1::2], strict=True))
        return pmap(table) if depth else table

    def _outermost(self, count: int, *, is_map: bool) -> list[Any]:
        items: list[Any] = []
        for index in range(count):
            start, self._retyped = self.at, False
            items.append(self.value(1))
            if self._retyped and (index % 2 or not is_map):
                self.retyped[str(items[-2]) if is_map else index] = self._data[start : self.at]
        return items

    def _descend(self, depth: int, count: int) -> None:
        self._left -= count
        if depth > MOST_DEPTH:  # The section itself is at depth 0.
            raise Malformed(f"a value is nested more than {MOST_DEPTH} deep")
        if self._left < 0:
            raise Malformed(f"it has over {_MOST_VALUES} values beside its body")

    def _size(self, code: int) -> int:
        return int.from_bytes(self._take(4)) if code & 0x10 else self._byte()

    def _byte(self) -> int:
        try:
            byte = self._data[self.at]
        except IndexError:
            raise Malformed("a value is cut short") from None
        self.at += 1
        return byte

    def _take(self, size: int) -> bytes:
        start = self.at
        self.at = end = start + size
        if end > len(self._data):
            raise Malformed("a value is cut short")
        return self._data[start:end]


class _BodyReader(ValueReader):
    """Reads values as the types that an application would have sent, which headers cannot hold."""

    def _of(self, code: int, depth: int) -> Any:
        value = super()._of(code, depth)
        if code == _TIMESTAMP:
            return _EPOCH + timedelta(milliseconds=value)
        return UUID(value) if code == _UUID else value

    def _list(self, items: list[Any]) -> Any:
        return items

    def _map(self, items: list[Any], depth: int) -> Any:
        return dict(zip(items[::2], items[1::2], strict=True))

    def value(self, depth: int = 0) -> Any:
        value = super().value(depth)
        return [] if value == () else value


def body_value(body: bytes) -> Any:
    """The data in a body of one value, or of sequences, which are joined."""
    reader, values = _BodyReader(body), []
    while reader.at < len(body):
        reader.section()
        values.append(reader.value())
    return values[0] if len(values) == 1 else [item for value in values for item in value]


def decoded(data: bytes) -> Any:
    """The value of these bytes, as an item of a section. None unless they are exactly one."""
    reader = ValueReader(data)
    try:
        value = reader.value(1)
    except Malformed:
        return None
    return value if reader.at == len(data) else None


def encode(value: object) -> bytes:
    """Encode any value that a header may have. Raises `ValueError` for others."""
    if isinstance(value, str):
        return _sized(0xA1, value.encode())
    if value is None:
        return NULL
    if isinstance(value, bool):
        return TRUE if value else FALSE
    if isinstance(value, int):
        if not -(2**63) <= value < 2**64:
            raise ValueError("AMQP's integers have 64 bits")
        return struct.pack(">Bq", 0x81, value) if value < 2**63 else b"\x80" + value.to_bytes(8)
    if isinstance(value, float):
        return struct.pack(">Bd", 0x82, value)
    if isinstance(value, bytes):
        return _sized(0xA0, value)
    if isinstance(value, tuple | list):
        return list_of([encode(item) for item in value])
    if isinstance(value, Mapping):
        return map_of([encode(part) for entry in value.items() for part in entry])
    raise ValueError(f"AMQP has no place for a {type(value).__name__}")


def symbol(text: str | None) -> bytes:
    """A name from a fixed vocabulary, such as a content type."""
    return NULL if text is None else _sized(0xA3, text.encode())


def _counted(code: int, items: list[bytes]) -> bytes:
    data = b"".join(items)
    return struct.pack(">BII", code, len(data) + 4, len(items)) + data


# Each takes values that are encoded already: for a map, its keys and values in turn.
list_of, map_of = partial(_counted, 0xD0), partial(_counted, 0xD1)


def _sized(code: int, data: bytes) -> bytes:
    if len(data) < 256:
        return bytes((code, len(data))) + data
    return struct.pack(">BI", code | 0x10, len(data)) + data
