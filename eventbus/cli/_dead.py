"""The commands that list, replay and discard dead letters."""

import re
import sys
import textwrap
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any, get_args

import click

from actors.model import Reason
from eventbus._validation import counted, printable
from eventbus.cli import _common as cli
from eventbus.cli import _sources as sources
from eventbus.cli._inspect import format_event

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


def _parse_since(_: click.Context, __: click.Parameter, text: str | None) -> datetime | None:
    if text is None:
        return None
    try:
        if age := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd])", text):
            return datetime.now(UTC) - timedelta(**{_UNITS[age[2]]: float(age[1])})
        return datetime.fromisoformat(text).astimezone(UTC)
    except (ValueError, OverflowError):
        raise click.BadParameter(
            "Give an age, such as 30s, 15m, 2h or 7d, or a time, such as 2030-01-31T12:00Z."
        ) from None


def _refuse_empty(_: click.Context, __: click.Parameter, text: str | None) -> str | None:
    if text == "":  # A shell's variable that is not set must not choose every letter.
        raise click.BadParameter("It is empty. Give some text, or leave the option out.")
    return text


@click.group()
@cli.broker_option
@cli.json_option
def dead() -> None:
    """List, replay or discard a group's dead letters.

    They are read from the broker, from --store, or from the running process at --url, which needs
    its token in $EVENTBUS_TOKEN.
    """


def _group_options(command: Callable[..., None]) -> Callable[..., None]:
    for decorate in (
        cli.json_option,
        cli.broker_option,
        sources.store_option,
        sources.url_option,
        sources.queue_option,
        click.option(
            "--since",
            metavar="TIME",
            callback=_parse_since,
            help="Only those given up since then: an age such as 15m, or ISO 8601.",
        ),
        click.option(
            "--error",
            metavar="TEXT",
            callback=_refuse_empty,
            help="Only those whose error contains this.",
        ),
        click.option(
            "--reason", type=click.Choice(get_args(Reason)), help="Only those with this reason."
        ),
        click.argument("group"),
    ):
        command = decorate(command)
    return command


def _take_filters(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the filters from a command's options, and return those that were given."""
    taken = {name: options.pop(name) for name in ("reason", "error", "since")}
    return {name: value for name, value in taken.items() if value is not None}


@dead.command("list")
@_group_options
@click.option("--limit", type=click.IntRange(1), default=100, metavar="N", help="At most N.")
def list_(group: str, limit: int, **options: Any) -> None:
    """Show the oldest dead letters of GROUP. They stay.

    Of the letters that failed at one place in the code, the first has its traceback shown.
    """
    filters = _take_filters(options)
    with sources.open_source(**options) as source:
        letters = source.letters(group, limit + 1, filters)
    if letters is None:
        sources.note_unknown(group)
        return
    places: set[tuple[str, ...]] = set()
    for letter in letters[:limit]:
        cli.say(cli.as_json(letter) if cli.wants_json() else _format_letter(letter, places))
    if len(letters) > limit:
        cli.note("There are more. Raise --limit to see them.")
    elif not letters:
        cli.note(f"{group!r} has no dead letters{' that match' * bool(filters)}.")


def _format_letter(letter: sources.Fields, places: set[tuple[str, ...]]) -> str:
    """A dead letter as text. Its traceback is left out if `places` has its frames already."""
    lines = [
        f"{printable(letter.get('id') or '(no id)')}  {format_event(letter)}",
        f"  {letter['reason']} at attempt {letter['attempts']}: {printable(letter['error'])}",
    ]
    if letter.get("dead_at") is not None:
        moment = datetime.fromtimestamp(letter["dead_at"], UTC).astimezone()
        lines.append(f"  given up at {moment.isoformat(timespec='seconds')}")
    if traceback := letter.get("traceback"):
        place = tuple(re.findall(r'File ".*", line \d+', traceback)) or (traceback,)
        if place not in places:
            places.add(place)
            lines.append(textwrap.indent(traceback.rstrip(), "    "))
    return "\n".join(lines)


@dead.command()
@_group_options
@click.argument("ids", nargs=-1)
def replay(group: str, ids: tuple[str, ...], **options: Any) -> None:
    """Hand dead letters back to GROUP alone: those that IDS and the filters choose, or all."""
    _move("replay", group, ids, _take_filters(options), options)


@dead.command()
@_group_options
@click.argument("ids", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Discard every one.")
def discard(group: str, ids: tuple[str, ...], everything: bool, **options: Any) -> None:
    """Remove dead letters of GROUP for good: those that IDS and the filters choose, or --all."""
    filters = _take_filters(options)
    if (ids and everything) or not (ids or filters or everything):
        raise click.UsageError("Give either the ids to discard, or a filter, or --all.")
    _move("discard", group, ids, filters, options)


def _move(
    action: sources.Action,
    group: str,
    ids: tuple[str, ...],
    filters: dict[str, Any],
    where: dict[str, Any],
) -> None:
    with sources.open_source(**where) as source:
        count = source.move(action, group, ids, filters)
    if count is None:
        sources.note_unknown(group)
        count = 0
    cli.say_result({f"{action}ed": count}, f"{action.capitalize()}ed {count:,}")
    if (missing := len(set(ids)) - count) > 0:
        matching = " that matches" * bool(filters)
        cli.complain(f"No dead letter{matching} was found for {counted(missing, 'id')}.")
        sys.exit(1)
