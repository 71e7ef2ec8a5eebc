"""`eventbus dead`."""

from __future__ import annotations

import contextlib
import logging
import sys
from typing import TYPE_CHECKING, Any

import click

from eventbus._addresses import Queue
from eventbus._wording import counted, printable
from eventbus.cli._options import broker_option, json_option, make_bus, started, wants_json
from eventbus.cli._output import as_json, complain, describe, line, log_to_stderr, note, say

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from eventbus._bus import Bus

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
