"""What the commands share: their options, and how they print."""

from __future__ import annotations

import base64
import contextlib
import json
import logging
import os
import sys
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import click
import msgspec
from pyrsistent import thaw

from eventbus._bus import Bus
from eventbus._errors import ConfigError, Unsent
from eventbus._validation import printable
from eventbus.bridges._file import parse_listen

if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import TextIO

    from eventbus._event import Event

SECONDS = click.FloatRange(0, 86_400, min_open=True)


def _keep(ctx: click.Context, option: click.Parameter, value: object) -> None:
    if value:
        ctx.meta[f"eventbus.{option.name}"] = value


broker_option = click.option(
    "-b",
    "--broker",
    metavar="URL",
    multiple=True,
    expose_value=False,
    callback=_keep,
    help="amqp://, mqtt:// and so on; repeat it for several. Default: $EVENTBUS_BROKER.",
)
json_option = click.option(
    "--json",
    is_flag=True,
    expose_value=False,
    callback=_keep,
    help="Print JSON, one value to a line.",
)
listen_option = click.option(
    "--listen",
    metavar="[HOST:]PORT",
    callback=lambda _, __, text: None if text is None else parse_listen(text),
    help="Serve /metrics, /status, /ready and /live. With no HOST, on loopback.",
)
timeout_option = click.option(
    "--timeout", type=SECONDS, default=10, metavar="SECONDS", help="How long to wait for a broker."
)
stop_timeout_option = click.option(
    "--stop-timeout", type=SECONDS, default=25, metavar="SECONDS", help="How long to drain."
)


def wants_json() -> bool:
    """Whether `--json` was given."""
    return "eventbus.json" in click.get_current_context().meta


def named_brokers() -> list[str]:
    """The URLs that were given with `--broker`."""
    return list(click.get_current_context().meta.get("eventbus.broker", ()))


def make_bus(**options: Any) -> Bus:
    """A bus on the brokers that the user named."""
    urls = named_brokers() or list(filter(None, [os.environ.get("EVENTBUS_BROKER", "").strip()]))
    if not urls and options.get("store") is None:
        raise ConfigError("No broker is named. Give --broker URL, or set EVENTBUS_BROKER.")
    return Bus(urls or None, **options)


@contextlib.contextmanager
def started(bus: Bus, timeout: float) -> Iterator[Bus]:
    """The bus, ready. The command has waited for what it sent, so stopping is brief."""
    bus.start()
    try:
        bus.wait_ready(timeout)
        yield bus
    finally:
        with contextlib.suppress(Unsent):
            bus.stop(1)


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
