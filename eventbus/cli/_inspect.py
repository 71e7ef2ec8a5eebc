"""The commands that look at a broker or a running bus: tail, dead and status."""

from __future__ import annotations

import contextlib
import json
import logging
import signal
import sys
import time
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import click

from eventbus._addresses import GLOBAL_DLQ, Queue
from eventbus._errors import ConfigError, NotReady
from eventbus._event import Event
from eventbus._executors.decode import Decoding, EventDecoder
from eventbus._options import Options
from eventbus._runtime.lifecycle import next_from
from eventbus._validation import counted, printable
from eventbus.cli._common import (
    SECONDS,
    as_json,
    broker_option,
    clock,
    complain,
    describe,
    json_option,
    line,
    log_to_stderr,
    make_bus,
    note,
    say,
    started,
    timeout_option,
    wants_json,
)
from eventbus.cli._http import picture

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from eventbus._bus import Bus


@click.command()
@click.argument("patterns", metavar="PATTERN...", nargs=-1, required=True)
@click.option("-n", "--count", type=click.IntRange(1), metavar="N", help="Exit after N events.")
@timeout_option
@broker_option
@json_option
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
    log_to_stderr(logging.WARNING)
    bus, json, shown = make_bus(), wants_json(), 0
    lenient = EventDecoder(Decoding(lenient=True))
    ended: SimpleQueue[OSError | None] = SimpleQueue()

    def show(raw: Event[bytes]) -> None:
        nonlocal shown
        if shown == count:
            return
        read = lenient.detached(raw._delivery.message)
        delivery = read._delivery._replace(retained=raw.retained)
        event = Event(raw.topic, read.data, delivery)
        try:
            say(as_json(describe(event)) if json else f"{clock()}  {line(event)}")
        except OSError as error:
            ended.put(error)
        if (shown := shown + 1) == count:
            ended.put(None)

    # As bytes, so that what cannot be decoded is shown too; and with nothing to answer through.
    bus._subscriber.subscribe(patterns, show, Options(codec="bytes"), answers=None)
    bus._engine.on_stopped.append(lambda: ended.put(None))
    signal.signal(signal.SIGTERM, lambda *_: ended.put(None))
    with started(bus, timeout), contextlib.suppress(KeyboardInterrupt):
        note(f"Listening to {', '.join(patterns)}")
        if (error := next_from(ended)) is not None:
            raise error
        bus._engine.check_open()


_STORE_TIMEOUT = 30


@click.group()
@broker_option
@json_option
def dead() -> None:
    """List, replay or discard a group's dead letters."""


def _of_a_group(command: Callable[..., None]) -> Callable[..., None]:
    for decorate in (
        json_option,
        broker_option,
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
def _reach(group: str, queue: bool, store: str | None) -> Iterator[tuple[Bus, str | Queue]]:
    log_to_stderr(logging.CRITICAL)
    address = Queue(group) if queue else group
    if store is None:
        yield make_bus(), address  # Admin operations make their own connections.
    else:
        with started(make_bus(store=store), _STORE_TIMEOUT) as bus:
            yield bus, address


@dead.command("list")
@_of_a_group
@click.option("--limit", type=click.IntRange(1), default=100, metavar="N", help="At most N.")
def list_(limit: int, **where: Any) -> None:
    """Show the oldest dead letters of GROUP. They stay."""
    with _reach(**where) as (bus, address):
        letters = bus.dead_letters(address, limit + 1)
    for letter in letters[:limit]:
        if wants_json():
            cause = {f: getattr(letter, f) for f in ("group", "reason", "error", "attempts")}
            say(as_json(describe(letter.event) | cause))
        else:
            say(f"{printable(letter.event.id or '(no id)')}  {line(letter.event)}")
            say(f"  {letter.reason} at attempt {letter.attempts}: {printable(letter.error)}")
    if len(letters) > limit:
        note("There are more. Raise --limit to see them.")
    elif not letters:
        note(f"{where['group']!r} has no dead letters.")


@dead.command()
@_of_a_group
@click.argument("ids", nargs=-1)
def replay(ids: tuple[str, ...], **where: Any) -> None:
    """Hand dead letters back to GROUP alone: those with these IDS, or all."""
    with _reach(**where) as (bus, address):
        _report("replayed", bus.replay(address, ids or None), ids)


@dead.command()
@_of_a_group
@click.argument("ids", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Discard every one.")
def discard(ids: tuple[str, ...], everything: bool, **where: Any) -> None:
    """Remove dead letters of GROUP for good: those with these IDS, or --all."""
    if bool(ids) == everything:
        raise click.UsageError("Give either the ids to discard, or --all.")
    with _reach(**where) as (bus, address):
        _report("discarded", bus.discard(address, ids or None), ids)


def _report(verb: str, count: int, ids: tuple[str, ...]) -> None:
    say(as_json({verb: count}) if wants_json() else f"{verb.capitalize()} {count:,}")
    if count < len(set(ids)):
        complain(f"No dead letter was found for {counted(len(set(ids)) - count, 'id')}.")
        sys.exit(1)


_TIMEOUT = 5.0


@click.command()
@click.argument("url")
@click.option("-w", "--watch", is_flag=True, help="Keep looking, and show rates, until Ctrl-C.")
@click.option("--interval", type=SECONDS, default=1, metavar="SECONDS", help="Between two looks.")
@json_option
def status(url: str, watch: bool, interval: float) -> None:
    """Draw a running bus's actor tree, backlogs and restarts.

    URL is where `run --listen` or `bridge` listens. The exit code is 1 unless the bus is ready.

    \b
      eventbus status localhost:9464 --watch
    """
    url = _status_url(url)
    if not watch:
        report = _fetch(url)
        say(as_json(report) if wants_json() else picture(report))
        sys.exit(0 if report["ready"] else 1)
    with contextlib.suppress(KeyboardInterrupt), _screen() as show:
        for frame in _frames(url):
            show(frame)
            time.sleep(interval)


def _frames(url: str) -> Iterator[str]:
    before, then = None, 0.0
    while True:
        try:
            report, now = _fetch(url), time.monotonic()
        except NotReady as error:
            before, why = None, printable(str(error))
            yield as_json({"ready": False, "message": why}) if wants_json() else f"{clock()}\n{why}"
            continue
        drawn = f"{clock()}\n{picture(report, before, now - then)}"
        yield as_json(report) if wants_json() else drawn
        before, then = report, now


@contextlib.contextmanager
def _screen() -> Iterator[Callable[[str], None]]:
    if wants_json() or not sys.stdout.isatty():
        yield say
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
        picture(report)
        return report | {"ready": report["ready"] is True}
    except (OSError, HTTPException) as error:
        why = getattr(error, "reason", error)
        raise NotReady(f"{url} does not answer: {why}. Is it run with --listen?") from None
    except (ValueError, LookupError, TypeError, RecursionError):
        raise NotReady(f"{url} answers, but not with the status of a bus.") from None
