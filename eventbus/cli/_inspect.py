"""The commands that look at a broker or a running bus: tail, dead and status."""

import base64
import contextlib
import json
import logging
import signal
import sys
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from queue import SimpleQueue
from typing import Any
from urllib.parse import urlsplit

import click
import msgspec
from pyrsistent import thaw

from actors.supervision._clock import monotonic
from eventbus._addresses import GLOBAL_DLQ, Queue
from eventbus._bus import Bus
from eventbus._errors import ConfigError, NotReady
from eventbus._event import Event
from eventbus._executors.decode import Decoding, EventDecoder
from eventbus._options import SubscribeOptions
from eventbus._runtime.lifecycle import next_from
from eventbus._status import Node, draw
from eventbus._validation import counted, printable
from eventbus.cli import _common as cli

_STORE_TIMEOUT = 30
_TIMEOUT = 5.0
_RATED = ("published", "confirmed", "received", "acked", "forwarded", "failed", "retried", "dead")


@click.command()
@click.argument("patterns", metavar="PATTERN...", nargs=-1, required=True)
@click.option("-n", "--count", type=click.IntRange(1), metavar="N", help="Exit after N events.")
@cli.timeout_option
@cli.broker_option
@cli.json_option
def tail(patterns: tuple[str, ...], count: int | None, timeout: float) -> None:
    """Print the events that match, until Ctrl-C.

    It has a queue of its own, so it takes nothing from any group, and it answers no request.
    Control characters are escaped.

    \b
      eventbus tail 'orders.#'
      eventbus tail 'sensors/+/temp' --json --count 10
    """
    if GLOBAL_DLQ in patterns:
        raise click.UsageError("To see dead letters, use: eventbus dead list GROUP")
    cli.log_to_stderr(logging.WARNING)
    bus, in_json, shown = cli.make_bus(), cli.wants_json(), 0
    lenient = EventDecoder(Decoding(lenient=True))
    ended: SimpleQueue[OSError | None] = SimpleQueue()

    def show(raw: Event[bytes]) -> None:
        nonlocal shown
        if shown == count:
            return
        read = lenient.detached(raw._delivery.message)
        event = Event(raw.topic, read.data, read._delivery._replace(retained=raw.retained))
        try:
            cli.say(cli.as_json(_describe(event)) if in_json else f"{_clock()}  {_format(event)}")
        except OSError as error:
            ended.put(error)
        if (shown := shown + 1) == count:
            ended.put(None)

    # As bytes, so that what cannot be decoded is shown too; and with no way to answer a request.
    bus._subscriber.subscribe(patterns, show, SubscribeOptions(codec="bytes"))
    bus._runtime.on_stopped.append(lambda: ended.put(None))
    signal.signal(signal.SIGTERM, lambda *_: ended.put(None))
    with cli.started(bus, timeout), contextlib.suppress(KeyboardInterrupt):
        cli.note(f"Listening to {', '.join(patterns)}")
        if (error := next_from(ended)) is not None:
            raise error
        bus._runtime.check_open()


def _describe(event: Event[Any]) -> dict[str, Any]:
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
    for name in ("priority", "type"):
        if (value := getattr(event, name)) is not None:
            fields[name] = value
    return fields | {"headers": thaw(event.headers)}


def _format(event: Event[Any]) -> str:
    """An event for people: its topic, its data, and its headers if it has any."""
    fields = _describe(event)
    data = cli.as_json(fields["data"]) if "data" in fields else f"base64:{fields['data_base64']}"
    headers = f"  headers={cli.as_json(fields['headers'])}" if fields["headers"] else ""
    return f"{printable(event.topic)}  {data}{headers}{'  (retained)' * event.retained}"


def _clock() -> str:
    """The local time of day."""
    return datetime.now(UTC).astimezone().time().isoformat("milliseconds")


@click.group()
@cli.broker_option
@cli.json_option
def dead() -> None:
    """List, replay or discard a group's dead letters."""


def _group_options(command: Callable[..., None]) -> Callable[..., None]:
    for decorate in (
        cli.json_option,
        cli.broker_option,
        click.option(
            "--store",
            type=click.Path(exists=True, dir_okay=False),
            help="They are in this store file, and its program is stopped.",
        ),
        click.option("--queue", is_flag=True, help="GROUP is a Queue. It matters on MQTT."),
        click.argument("group"),
    ):
        command = decorate(command)
    return command


@contextlib.contextmanager
def _open_bus(group: str, queue: bool, store: str | None) -> Iterator[tuple[Bus, str | Queue]]:
    cli.log_to_stderr(logging.CRITICAL)
    address = Queue(group) if queue else group
    if store is None:
        yield cli.make_bus(), address  # Admin operations make their own connections.
    else:
        with cli.started(cli.make_bus(store=store), _STORE_TIMEOUT) as bus:
            yield bus, address


@dead.command("list")
@_group_options
@click.option("--limit", type=click.IntRange(1), default=100, metavar="N", help="At most N.")
def list_(limit: int, **where: Any) -> None:
    """Show the oldest dead letters of GROUP. They stay."""
    with _open_bus(**where) as (bus, address):
        letters = bus.dead_letters(address, limit + 1)
    for letter in letters[:limit]:
        if cli.wants_json():
            cause = {f: getattr(letter, f) for f in ("group", "reason", "error", "attempts")}
            cli.say(cli.as_json(_describe(letter.event) | cause))
        else:
            cli.say(f"{printable(letter.event.id or '(no id)')}  {_format(letter.event)}")
            cli.say(f"  {letter.reason} at attempt {letter.attempts}: {printable(letter.error)}")
    if len(letters) > limit:
        cli.note("There are more. Raise --limit to see them.")
    elif not letters:
        cli.note(f"{where['group']!r} has no dead letters.")


@dead.command()
@_group_options
@click.argument("ids", nargs=-1)
def replay(ids: tuple[str, ...], **where: Any) -> None:
    """Hand dead letters back to GROUP alone: those with these IDS, or all."""
    with _open_bus(**where) as (bus, address):
        _report("replayed", bus.replay(address, ids or None), ids)


@dead.command()
@_group_options
@click.argument("ids", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Discard every one.")
def discard(ids: tuple[str, ...], everything: bool, **where: Any) -> None:
    """Remove dead letters of GROUP for good: those with these IDS, or --all."""
    if bool(ids) == everything:
        raise click.UsageError("Give either the ids to discard, or --all.")
    with _open_bus(**where) as (bus, address):
        _report("discarded", bus.discard(address, ids or None), ids)


def _report(verb: str, count: int, ids: tuple[str, ...]) -> None:
    cli.say_result({verb: count}, f"{verb.capitalize()} {count:,}")
    if count < len(set(ids)):
        cli.complain(f"No dead letter was found for {counted(len(set(ids)) - count, 'id')}.")
        sys.exit(1)


@click.command()
@click.argument("url")
@click.option("-w", "--watch", is_flag=True, help="Keep looking, and show rates, until Ctrl-C.")
@cli.seconds_option("--interval", default=1, help="Between two looks.")
@cli.json_option
def status(url: str, watch: bool, interval: float) -> None:
    """Draw a running bus's actor tree, backlogs and restarts.

    URL is where `run --listen` or `bridge` listens. The exit code is 1 unless the bus is ready.

    \b
      eventbus status localhost:9464 --watch
    """
    url = _status_url(url)
    if not watch:
        report = _fetch(url)
        cli.say_result(report, draw_report(report))
        sys.exit(0 if report["ready"] else 1)
    before, then = None, 0.0
    with contextlib.suppress(KeyboardInterrupt), _screen() as show:
        while True:
            try:
                report, now = _fetch(url), monotonic()
                text = draw_report(report, before, now - then)
                before, then = report, now
            except NotReady as error:  # Watching goes on while the bus does not answer.
                before, text = None, printable(str(error))
                report = {"ready": False, "message": text}
            show(cli.as_json(report) if cli.wants_json() else f"{_clock()}\n{text}")
            time.sleep(interval)


@contextlib.contextmanager
def _screen() -> Iterator[Callable[[str], None]]:
    """Give a function that shows a frame: in place on a terminal, and otherwise as more lines."""
    if cli.wants_json() or not sys.stdout.isatty():
        yield cli.say
        return
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False) as live:
        yield lambda frame: live.update(Text(frame), refresh=True)


def _status_url(text: str) -> str:
    text = f"127.0.0.1:{text.lstrip(':')}" if text.lstrip(":").isdigit() else text
    with contextlib.suppress(ValueError):
        parts = urlsplit(text if "://" in text else f"http://{text}")
        usable = parts.hostname and parts.port != 0 and "@" not in parts.netloc
        if parts.scheme in ("http", "https") and usable:
            path = parts.path.rstrip("/").removesuffix("/status")
            return f"{parts.scheme}://{parts.netloc}{path}/status"
    raise ConfigError(
        "URL is where `eventbus run --listen` or `eventbus bridge` listens, such as "
        "http://localhost:9464, with no user name. It is not the broker's."
    )


def _fetch(url: str) -> dict[str, Any]:
    from http.client import HTTPException
    from urllib.request import ProxyHandler, build_opener

    local = urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")
    try:
        with build_opener(ProxyHandler({} if local else None)).open(url, None, _TIMEOUT) as answer:
            report: dict[str, Any] = json.load(answer)
        draw_report(report)  # Drawing it checks its shape.
        return report | {"ready": report["ready"] is True}
    except (OSError, HTTPException) as error:
        why = getattr(error, "reason", error)
        raise NotReady(f"{url} does not answer: {why}. Is it run with --listen?") from None
    except (ValueError, LookupError, TypeError, RecursionError):
        raise NotReady(f"{url} answers, but not with the status of a bus.") from None


def draw_report(now: dict[str, Any], before: Any = None, seconds: float = 1) -> str:
    """A report drawn as a tree, with the rates since an earlier one."""
    nodes = _nodes(now["tree"], before["tree"] if before else [], seconds)
    return draw(Node(f"Bus: {now['message']}", nodes, {"pending": now["pending"]}))


def _nodes(now: list[Any], before: list[Any], seconds: float) -> tuple[Node, ...]:
    earlier = {_name(node): node for node in before}
    nodes = []
    for node in now:
        old, counters = earlier.get(_name(node)), dict(node["counters"])
        for counter in _RATED:
            # A counter that fell belongs to a process that was restarted.
            if old and (gain := counters.get(counter, 0) - old["counters"].get(counter, 0)) > 0:
                rate = gain / seconds
                counters[f"{counter}/s"] = round(rate) if rate >= 10 else round(rate, 1)
        children = _nodes(node["children"], old["children"] if old else [], seconds)
        nodes.append(Node(node["text"], children, counters))
    return tuple(nodes)


def _name(node: dict[str, Any]) -> str:
    """The part of a node's text that stays the same when its state changes."""
    return str(node["text"]).partition(": ")[0]
