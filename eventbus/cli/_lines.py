"""Reads JSON Lines as editors and shells write them."""

from __future__ import annotations

import io
import json
import re
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from eventbus._codecs._depth import deep_json, guarded
from eventbus._errors import ConfigError

if TYPE_CHECKING:
    from collections.abc import Iterator

_PADDING = "\ufeff\x1a\u00a0 \t\r\n\f"
"""Joined files have byte order marks in the middle, and DOS tools end theirs with Ctrl-Z."""
_decode = guarded(msgspec.json.decode, deep_json)


class Unreadable(Exception):
    """Says what is wrong with some input."""


class Json(NamedTuple):
    """A value, and its text, in which numbers keep all their digits."""

    value: object
    text: bytes


def parse(text: str) -> Json:
    """Raises `Unreadable`."""
    try:
        raw = text.encode()
    except UnicodeEncodeError:
        raise Unreadable("It is not UTF-8. Save it as UTF-8") from None
    try:
        return Json(_decode(raw), raw)
    except RecursionError:
        raise Unreadable("It is nested too deeply") from None
    except ValueError as error:
        why = str(error).removeprefix("JSON is malformed: ")
        if place := re.search(r" \(byte (\d+)\)$", why):
            at = int(place[1])
            why = f"{why[: place.start()]} at {raw[at : at + 20].decode(errors='replace')!r}"
        raise Unreadable(f"It is not JSON: {why}") from None


def read(stream: io.BufferedReader) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number, as soon as it has come."""
    start = stream.peek(4)[:4]
    if start.startswith((b"\x1f\x8b", b"PK\x03\x04")):
        raise ConfigError("The input is compressed. Unpack it, and pipe it in.")
    encoding = json.detect_encoding(start)
    number, first = 0, True
    lines = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
    try:
        for number, line in enumerate(lines, 1):
            text = line.strip(_PADDING)
            if first and text in ("[", "{", "[{"):
                # Some of its lines would be valid by themselves, and would go out as events.
                raise ConfigError(
                    f"Line {number} opens a JSON document of several lines, and JSON Lines has "
                    "one value to a line. Convert it with jq -c '.[]', or jq -c . for objects."
                )
            if text:
                first = False
                yield number, text
    except UnicodeError:
        raise Unreadable(f"After line {number}, the input is not {encoding}.") from None
    finally:
        lines.detach()
