"""Checks headers and text properties against what every protocol can carry, and freezes them."""

from collections.abc import Mapping, Sequence
from math import isfinite
from typing import Any

from pyrsistent import PMap, pmap

from actors.headers import CONSUMED
from actors.model import EMPTY
from eventbus._errors import ConfigError, EncodeError, TooLarge
from eventbus._topics import UNFIT

MAX_HEADERS = 128
MAX_BYTES = 64 * 1024
MAX_DEPTH = 8
MAX_TEXT = 255

# Sizes are counted as in an AMQP table: a tag and a length, or a tag and eight bytes.
_PREFIX = 5
_SCALAR = 9


def freeze(headers: Mapping[str, Any] | None) -> PMap[str, Any]:
    """Check and deep-freeze headers. Raises `EncodeError` or `TooLarge`, naming the header."""
    if type(headers) is not dict:
        if headers is None or headers is EMPTY:
            return EMPTY
        if not isinstance(headers, Mapping):
            kind = type(headers).__name__
            raise EncodeError(f"headers must be a mapping such as {{'name': 'value'}}, not {kind}.")
        headers = dict(headers.items())
    if not headers:
        return EMPTY
    if len(headers) > MAX_HEADERS:
        cause = f"There are {len(headers)} headers, and the limit is {MAX_HEADERS}."
        raise TooLarge(f"{cause} Put the rest in the data.")
    if not CONSUMED.isdisjoint(headers):
        name = min(CONSUMED.intersection(headers))
        raise EncodeError(f"The header {name!r} is the bus's own. Choose another name.")
    return _table(headers, None, 0, MAX_BYTES)[0]


def check_text(field: str, value: object) -> str:
    """Check that every protocol can carry a text property, such as an id. Raises `ConfigError`."""
    if not isinstance(value, str):
        raise ConfigError(f"{field} must be a str, not {type(value).__name__}. Use str() on it.")
    if not value.isprintable() and (found := UNFIT.search(value)):
        raise ConfigError(
            f"{field} holds {found[0]!r}, a control character or one that is not text. Remove it."
        )
    if not 0 < (size := len(value.encode())) <= MAX_TEXT:
        raise ConfigError(f"{field} must have 1 to {MAX_TEXT} bytes, and it has {size}.")
    return str.__str__(value)


def check_key(field: str, key: object) -> str:
    """Check an event's key, and return it as text. Raises `ConfigError`."""
    if isinstance(key, int) and not isinstance(key, bool):
        if key.bit_length() > 512:
            raise ConfigError(f"{field} is an int of over 512 bits. Use a shorter one.")
        return int.__repr__(key)
    if not isinstance(key, str):
        kind = type(key).__name__
        raise ConfigError(f"{field} must be a str or an int, not {kind}. Use str() on it.")
    return check_text(field, key)


def _table(
    table: Mapping[Any, Any], header: str | None, depth: int, room: int
) -> tuple[PMap[str, Any], int]:
    """Freeze a table, nested in `header` if given. Also returns how many bytes of room are left."""
    frozen = {}
    for name, value in table.items():
        if type(name) is str and name.isascii() and name.isprintable() and 0 < len(name) < 256:
            room -= len(name) + 1
        else:
            name = _name(name, header)
            room -= len(name.encode()) + 1
        if type(value) is str and value.isascii():
            room -= len(value) + _PREFIX
        else:
            value, room = _value(value, header or name, depth, room)
        if room < 0:
            raise _too_large(header or name)
        frozen[name] = value
    return pmap(frozen), room


def _name(name: object, header: str | None) -> str:
    shown = repr(name[:40] if isinstance(name, str) else name)
    what = f"The key {shown} in the header {header!r}" if header else f"The header name {shown}"
    if not isinstance(name, str) or not name or UNFIT.search(name):
        raise EncodeError(f"{what} must be a str that is not empty, with no control characters.")
    if len(name.encode()) > MAX_TEXT:
        raise TooLarge(f"{what} is over {MAX_TEXT} bytes. Shorten it.")
    return str.__str__(name)


def _value(value: object, header: str, depth: int, room: int) -> tuple[object, int]:
    if value is None or value is True or value is False:
        return value, room - _SCALAR
    if isinstance(value, int):
        if not -(2**63) <= value < 2**63:
            raise EncodeError(f"The header {header!r} holds an int over 64 bits. Send it as a str.")
        return int(value), room - _SCALAR
    if isinstance(value, float):
        if not isfinite(value):
            raise EncodeError(
                f"The header {header!r} holds {value}, which brokers refuse. Send None or a str."
            )
        return float(value), room - _SCALAR
    if isinstance(value, str):
        try:
            return str.__str__(value), room - len(value.encode()) - _PREFIX
        except UnicodeError:
            raise EncodeError(
                f"The header {header!r} holds a surrogate, which is not text. Send it as bytes."
            ) from None
    if isinstance(value, bytes | bytearray | memoryview):
        raw = bytes(value)
        return raw, room - len(raw) - _PREFIX
    if not isinstance(value, Mapping | Sequence):
        raise EncodeError(
            f"The header {header!r} holds a value of type {type(value).__name__}. Use str, int, "
            "float, bool, None or bytes, or lists and mappings of those."
        )
    if depth == MAX_DEPTH:
        raise EncodeError(
            f"The header {header!r} is nested over {MAX_DEPTH} deep, or holds itself. Flatten it."
        )
    room -= _PREFIX
    if isinstance(value, Mapping):
        return _table(value, header, depth + 1, room)
    items = []
    for item in value:
        item, room = _value(item, header, depth + 1, room)
        if room < 0:
            raise _too_large(header)
        items.append(item)
    return tuple(items), room


def _too_large(header: str) -> TooLarge:
    return TooLarge(
        f"The header {header!r} takes the headers over their limit of {MAX_BYTES // 1024} KiB. "
        "Put it in the data."
    )
