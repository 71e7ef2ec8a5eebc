"""Finds what identifies a CloudEvent, in the headers of its message or in its envelope."""

import sys
from collections.abc import Hashable, Mapping
from typing import Any

import msgspec

from actors.model import Message

REQUIRED = ("specversion", "id", "source", "type")
VERSION_HEADERS = frozenset(f"{p}specversion" for p in ("cloudEvents_", "cloudEvents:", "ce-", ""))
"""One of these marks binary mode. AMQP has two prefixes, SDKs for RabbitMQ one, and MQTT none."""
_SAFE_DEPTH = 5000


class _Envelope(msgspec.Struct):
    source: str | None = None


_read_envelope = msgspec.json.Decoder(_Envelope).decode


def binary_attributes(headers: Mapping[str, Any]) -> dict[str, Any] | None:
    """The attributes of a CloudEvent in binary mode, with no prefix. None for other messages."""
    if len(headers) < len(REQUIRED):
        return None
    for marker in sorted(VERSION_HEADERS.intersection(headers)):
        prefix = marker.removesuffix("specversion")
        found = {k.removeprefix(prefix): v for k, v in headers.items() if k.startswith(prefix)}
        complete = all(isinstance(found.get(name), str) and found[name] for name in REQUIRED)
        if complete and found["specversion"] == "1.0":
            return found
    return None


def envelope_source(message: Message) -> Hashable:
    """The `source` in a message's envelope, if any; the body's hash if that cannot be parsed."""
    body = message.body
    if type(body) is not bytes or b'"specversion"' not in body:
        return None
    # Only the recursion limit keeps the parser within the C stack.
    if sys.getrecursionlimit() > _SAFE_DEPTH and body.count(b"[") + body.count(b"{") > _SAFE_DEPTH:
        return hash(body)
    try:
        return _read_envelope(body).source
    except (ValueError, RecursionError):
        return hash(body)
