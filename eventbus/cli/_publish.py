"""The `publish` command, and its reading of JSON Lines."""

import contextlib
import io
import json
import logging
import os
import re
import stat
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import click
import msgspec

from actors.supervision import Setback
from eventbus._addresses import Queue
from eventbus._broker import SCHEMES
from eventbus._bus import Bus
from eventbus._codecs._objects import deep_json, guarded
from eventbus._errors import BusError, ConfigError, EncodeError, Full, Refused, TooLarge
from eventbus._event import Receipt
from eventbus.cli import _common as cli

_IN_FLIGHT = 5000
_PADDING = "\ufeff\x1a\u00a0 \t\r\n\f"
"""Stripped from lines. Joined files have byte order marks inside, and DOS files end in Ctrl-Z."""
_decode = guarded(msgspec.json.decode, deep_json)


class Unreadable(Exception):
    """Some input cannot be read as text or as JSON."""


@click.command()
@click.argument("topic")
@click.argument("data", required=False)
@click.option("-f", "--file", type=click.File("rb"), help="Read JSON Lines from this file, or -.")
@click.option("-H", "--header", "headers", multiple=True, metavar="NAME=TEXT", help="Repeatable.")
@click.option(
    "--key", metavar="TEXT", help="Events of one key stay in order in a partitioned group."
)
@click.option("--queue", is_flag=True, help="TOPIC is the name of a queue that exists.")
@click.option(
    "--codec",
    type=click.Choice(["json", "msgpack", "cloudevents", "text"]),
    default="json",
    help="How to encode. With text, the input is not read as JSON.",
)
@click.option("--mandatory", is_flag=True, help="Fail if nobody listens.")
@click.option("--retain", is_flag=True, help="Have an MQTT broker keep it for later subscribers.")
@click.option("--ttl", type=float, metavar="SECONDS", help="Drop it if it is not handled by then.")
@click.option("--delay", type=float, metavar="SECONDS", help="Have it wait, on RabbitMQ or in SQL.")
@cli.timeout_option
@cli.broker_option
@cli.json_option
def publish(
    topic: str, data: str | None, file: Any, queue: bool, codec: str, timeout: float, **options: Any
) -> None:
    """Publish DATA, or JSON Lines, and wait for the broker to confirm.

    DATA is JSON; plain words are sent as a string. Without it, each line of the file or of the
    standard input is the data of one event. A bad line is reported by its number, the others are
    sent, and the exit code is 1.

    \b
      eventbus publish orders.created '{"id": 7}' -H source=shell
      eventbus publish orders.created --file orders.jsonl
    """
    if data is not None and file is not None:
        raise click.UsageError("Give DATA or --file, not both.")
    if data is None and file is None and sys.stdin.isatty():
        raise click.UsageError("Give DATA, or --file, or pipe JSON Lines in.")
    if wrong := [header for header in options["headers"] if "=" not in header]:
        raise click.UsageError(f"A header is NAME=TEXT, and {wrong[0]!r} has no '='.")
    options["headers"] = dict(header.split("=", 1) for header in options["headers"]) or None
    cli.log_to_stderr(logging.CRITICAL)  # Each failure is reported below, with its line.
    bus = cli.make_bus(codec=codec)
    # Declaring the queue here could disagree with its limits, or create one from a mistyped name.
    schemes = [SCHEMES[broker._scheme] for broker in bus._runtime.brokers.settings.values()]
    must_declare = not all(scheme.foreign_queues for scheme in schemes)
    address = Queue(topic, declare=must_declare) if queue else topic
    bus._publisher.route(address)

    def send(value: object) -> Receipt:
        return bus.publish(address, value, timeout=timeout, **options)

    if data is not None and data != "-":
        value = _argument(data, codec)
        with cli.started(bus, timeout):
            _check_exists(bus, address)
            (receipt := send(value)).wait(timeout)
        cli.say_result({"published": 1, "failed": 0, "id": receipt.id}, f"Published {receipt.id}")
        return
    stream: Any = file or sys.stdin.buffer
    lines = _LinePublisher(lambda text: send(_value(text, codec)), timeout)
    with cli.started(bus, timeout):
        _check_exists(bus, address)
        try:
            with _progress(stream) as advance:
                finished = lines.publish(stream, advance)
        finally:
            lines.report()
    if lines.failed or not finished:
        sys.exit(1)


def _check_exists(bus: Bus, address: str | Queue) -> None:
    """Refuse a missing queue where a publish would create it, as on MQTT."""
    resolved = bus._subscriber.dedicated(address, "") if isinstance(address, Queue) else ()
    for brokers, spec in resolved:
        try:
            missing = any(broker.transport.lacks(spec) for broker in brokers)
        except Setback as setback:
            raise BusError(str(setback)) from None
        if missing:
            fix = "Check the name, or start the program that declares it."
            raise Refused(f"There is no queue {spec.name!r}. {fix}")


class _LinePublisher:
    """Publishes an event for each line, and counts those that are confirmed or have failed."""

    def __init__(self, send: Callable[[str], Receipt], timeout: float) -> None:
        self._send, self._timeout = send, timeout
        self._waiting: deque[tuple[int, Receipt]] = deque()
        self.published = self.failed = 0

    def publish(self, stream: io.BufferedReader, advance: Callable[[int], None]) -> bool:
        """Publish every line. Returns False if the input or the broker failed before the end."""
        finished = True
        try:
            try:
                for number, text in read(stream):
                    try:
                        self._waiting.append((number, self._send(text)))
                    except (Unreadable, EncodeError, TooLarge) as error:
                        self._fail(number, error)
                    self._collect(leave=_IN_FLIGHT)
                    advance(self.published)
            except Unreadable as error:
                cli.complain(error)
                finished = False
            self._collect(leave=0)
        except (Full, TimeoutError):
            first = self._waiting[0][0] if self._waiting else 1
            cause = f"The broker has confirmed nothing for {self._timeout:g} s."
            cli.complain(f"{cause} From line {first} on, events may not have arrived.")
            return False
        return finished

    def report(self) -> None:
        failed = self.failed + len(self._waiting)
        text = f"Published {self.published:,}" + (f", and {failed:,} failed" if failed else "")
        cli.say_result({"published": self.published, "failed": failed}, text)

    def _collect(self, leave: int) -> None:
        """Count the finished receipts, and wait for more until at most `leave` are left."""
        waiting = self._waiting
        while waiting and (len(waiting) > leave or waiting[0][1].done):
            number, receipt = waiting[0]
            try:
                receipt.wait(self._timeout)
                self.published += 1
            except Refused as error:
                self._fail(number, error)
            waiting.popleft()

    def _fail(self, number: int, error: Exception) -> None:
        self.failed += 1
        cli.note(f"Line {number}: {error}")


def _value(text: str, codec: str) -> object:
    if codec == "text":
        return text
    value = parse(text)
    # JSON is sent as it was typed, so that numbers keep all their digits.
    return value if codec == "msgpack" else msgspec.Raw(text.encode())


def _argument(data: str, codec: str) -> object:
    try:
        return _value(data if codec == "text" else data.strip(), codec)
    except Unreadable as error:
        if not data.lstrip(" '").startswith(("{", "[", '"')):
            return data
        raise click.UsageError(f"DATA: {error}. To send it as it is, add --codec text.") from None


@contextlib.contextmanager
def _progress(stream: io.BufferedReader) -> Iterator[Callable[[int], None]]:
    """Show a progress bar on a terminal. A pipe has no known end, so there it only counts."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich import progress
    from rich.console import Console

    facts = os.fstat(stream.fileno())
    size = facts.st_size if stat.S_ISREG(facts.st_mode) else None
    columns = (progress.BarColumn(), progress.TaskProgressColumn(), "{task.fields[done]:,} sent")
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=size, done=0)
        yield lambda done: bar.update(task, completed=stream.tell() if size else 0, done=done)


def parse(text: str) -> object:
    """The value of a JSON text. Raises `Unreadable`."""
    try:
        return _decode(raw := text.encode())
    except UnicodeEncodeError:
        raise Unreadable("It is not UTF-8. Save it as UTF-8") from None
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
