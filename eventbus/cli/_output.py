"""All that is printed. What came from a broker or a file never steers the terminal."""

from __future__ import annotations

import base64
import json
import logging
import sys
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import msgspec
from pyrsistent import thaw

from eventbus._wording import printable

if TYPE_CHECKING:
    from typing import TextIO

    from eventbus._event import Event


def say(text: str) -> None:
    """Lines for the standard output."""
    _write(sys.stdout, text)


def note(text: str) -> None:
    """Lines for the standard error."""
    _write(sys.stderr, text)


def complain(error: object) -> None:
    """Say why the command fails."""
    note(f"Error: {error}")


def as_json(value: object) -> str:
    """One line. JSON leaves some control characters as they are, and this does not."""
    text = msgspec.json.encode(value).decode()
    if text.isprintable() and (text.isascii() or _takes_unicode(sys.stdout)):
        return text
    return "".join(c if c.isascii() and c.isprintable() else _escaped(c) for c in text)


def describe(event: Event[Any]) -> dict[str, Any]:
    """An event as plain values. A body that is not JSON's kind of data is in `data_base64`."""
    fields: dict[str, Any] = {"topic": event.topic}
    try:
        if isinstance(event.data, bytes):
            fields["data"] = event.data.decode()
        else:
            msgspec.json.encode(event.data)
            fields["data"] = event.data
    except (TypeError, ValueError, OverflowError, RecursionError):
        fields["data_base64"] = base64.b64encode(event.body).decode()
    for name in ("id", "time", "content_type", "correlation_id", "reply_to", "retained"):
        fields[name] = getattr(event, name)
    return fields | {"headers": thaw(event.headers)}


def line(event: Event[Any]) -> str:
    """An event for people: its topic, its data, and its headers if it has any."""
    fields = describe(event)
    data = as_json(fields["data"]) if "data" in fields else f"base64:{fields['data_base64']}"
    headers = f"  headers={as_json(fields['headers'])}" if fields["headers"] else ""
    return f"{printable(event.topic)}  {data}{headers}{'  (retained)' * event.retained}"


def clock() -> str:
    """The local time of day."""
    return datetime.now(UTC).astimezone().time().isoformat("milliseconds")


def log_to_stderr(level: int) -> None:
    """Show the log, unless the user's program has arranged that itself."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s"))
    if not logging.getLogger().handlers and not logging.getLogger("eventbus").handlers:
        logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING))
        logging.getLogger("eventbus").setLevel(level)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return _tame(super().format(record))


def _tame(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def _write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    stream.write(_tame(text).encode(encoding, "backslashreplace").decode(encoding) + "\n")
    stream.flush()


def _takes_unicode(stream: TextIO) -> bool:
    return (stream.encoding or "").lower().startswith("utf")


def _escaped(character: str) -> str:
    return "\\u007f" if character == "\x7f" else json.dumps(character)[1:-1]
