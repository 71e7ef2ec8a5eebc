"""What the commands share: their options, and how they print."""

import contextlib
import json
import logging
import os
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any, TextIO

import click
import msgspec

from eventbus._bus import Bus
from eventbus._errors import ConfigError, Unsent
from eventbus._validation import printable


def _remember(ctx: click.Context, option: click.Parameter, value: object) -> None:
    """Note an option in the context, so that it may stand before or after a command's name."""
    if value:
        ctx.meta[f"eventbus.{option.name}"] = value


_global_option = partial(click.option, expose_value=False, callback=_remember)
broker_option = _global_option(
    "-b",
    "--broker",
    metavar="URL",
    multiple=True,
    help="amqp://, mqtt:// and so on; repeat it for several. Default: $EVENTBUS_BROKER.",
)
json_option = _global_option("--json", is_flag=True, help="Print JSON, one value to a line.")
_SECONDS = click.FloatRange(0, 86_400, min_open=True)
seconds_option = partial(click.option, type=_SECONDS, metavar="SECONDS")
timeout_option = seconds_option("--timeout", default=10, help="How long to wait for a broker.")


def wants_json() -> bool:
    """Whether `--json` was given."""
    return "eventbus.json" in click.get_current_context().meta


def named_brokers() -> list[str]:
    """The URLs that were given with `--broker`."""
    return list(click.get_current_context().meta.get("eventbus.broker", ()))


def broker_urls() -> list[str]:
    """The URLs that were given with `--broker`, or else that of `EVENTBUS_BROKER`."""
    return named_brokers() or list(filter(None, [os.environ.get("EVENTBUS_BROKER", "").strip()]))


def make_bus(**options: Any) -> Bus:
    """A bus on the brokers that the user named."""
    urls = broker_urls()
    if not urls and options.get("store") is None:
        raise ConfigError("No broker is named. Give --broker URL, or set EVENTBUS_BROKER.")
    return Bus(urls or None, **options)


@contextlib.contextmanager
def started(bus: Bus, timeout: float) -> Iterator[Bus]:
    """Run the bus for a block. Commands wait for what they send, so stopping it is brief."""
    bus.start()
    try:
        bus.wait_ready(timeout)
        yield bus
    finally:
        with contextlib.suppress(Unsent):
            bus.stop(1)


def say(text: str, stream: TextIO | None = None) -> None:
    """Print to the standard output, escaping control characters and what it cannot encode."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    stream.write(_escape_lines(text).encode(encoding, "backslashreplace").decode(encoding) + "\n")
    stream.flush()


def say_result(value: object, text: str) -> None:
    """Print a command's result: the value with `--json`, and otherwise the text."""
    say(as_json(value) if wants_json() else text)


def say_document(document: object) -> None:
    """Print a JSON document: on one line with `--json`, and otherwise indented."""
    say(as_json(document) if wants_json() else json.dumps(document, indent=2))


def note(text: str) -> None:
    """Print to the standard error."""
    say(text, sys.stderr)


def complain(error: object) -> None:
    """Say why the command fails."""
    note(f"Error: {error}")


def as_json(value: object) -> str:
    """One line of JSON, in which even the control characters that JSON allows are escaped."""
    try:
        text = msgspec.json.encode(value).decode()
    except UnicodeError:  # UTF-8 has no lone surrogates, but JSON can escape them.
        text = json.dumps(msgspec.to_builtins(value, str_keys=True), separators=(",", ":"))
    takes_unicode = (sys.stdout.encoding or "").lower().startswith("utf")
    if text.isprintable() and (text.isascii() or takes_unicode):
        return text
    return "".join(c if c.isascii() and c.isprintable() else json.dumps(c)[1:-1] for c in text)


def log_to_stderr(level: int) -> None:
    """Show the log, unless the user's program has arranged that itself."""
    if not _log_is_arranged():
        logging.basicConfig(handlers=[_log_handler()], level=max(level, logging.WARNING))
        logging.getLogger("eventbus").setLevel(level)


@contextlib.contextmanager
def provisional_log(level: int) -> Iterator[None]:
    """Show every logger's records during a block, which is still free to arrange the log itself.

    It adds no handler, since `logging.basicConfig` does nothing once there is one.
    """
    root = logging.getLogger()
    last_resort, before = logging.lastResort, root.level
    ours = level - 1  # No program chooses this, so a level that the block sets can be told apart.
    if not _log_is_arranged():
        logging.lastResort = _log_handler()
        root.setLevel(ours)
    try:
        yield
    finally:
        logging.lastResort = last_resort
        if root.level == ours:
            root.setLevel(before)


def _log_is_arranged() -> bool:
    return bool(logging.getLogger().handlers or logging.getLogger("eventbus").handlers)


def _log_handler() -> logging.Handler:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s"))
    return handler


class _Formatter(logging.Formatter):
    """Escapes the control characters in log lines, which may quote events."""

    def format(self, record: logging.LogRecord) -> str:
        return _escape_lines(super().format(record))


def _escape_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
