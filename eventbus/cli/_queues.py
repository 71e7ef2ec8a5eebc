"""The commands that show what queues hold, and that remove a group's pattern."""

from typing import Any

import click

from eventbus._errors import BusError
from eventbus._validation import printable
from eventbus.cli import _common as cli
from eventbus.cli import _sources as sources

_COUNTS = ("waiting", "retrying", "dead", "consumers")


@click.command()
@click.argument("groups", metavar="[GROUP]...", nargs=-1)
@sources.queue_option
@sources.url_option
@sources.store_option
@cli.broker_option
@cli.json_option
def queues(groups: tuple[str, ...], **where: Any) -> None:
    """Show how many events wait in groups and queues, and for how long.

    A database, a store and a running process can list theirs. On any other broker, name each
    GROUP. A dash stands for what the broker cannot tell.

    \b
      eventbus queues billing shipping
      eventbus queues --url localhost:9464
    """
    if groups and groups[0].startswith(("http://", "https://")) and where["url"] is None:
        where["url"], groups = groups[0], groups[1:]  # As it is written for `status`.
    with sources.open_source(**where) as source:
        found = source.queues(names := list(dict.fromkeys(groups)))
    for line in map(cli.as_json, found) if cli.wants_json() else _table(found):
        cli.say(line)
    for name in names:
        if all(info["name"] != name for info in found):
            sources.note_unknown(name)
    if not found and not names:
        cli.note(
            "No groups or queues were found. Only a database, a store or a running process can "
            "list them: on another broker, name them, or give --url."
        )


def _table(infos: list[sources.Fields]) -> list[str]:
    """The lines of a table, whose numbers are aligned to the right."""
    rows = [[heading.upper() for heading in ("name", *_COUNTS, "oldest", "patterns")]]
    for info in infos:
        counts = ("-" if info.get(name) is None else f"{info[name]:,}" for name in _COUNTS)
        patterns = "-" if info.get("patterns") is None else " ".join(info["patterns"])
        rows.append(
            [printable(info["name"]), *counts, _age(info.get("oldest")), printable(patterns)]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        [name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), patterns]
        for name, *numbers, patterns in rows
    )
    return ["  ".join(cells).rstrip() for cells in lines] if infos else []


def _age(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for unit, length in (("d", 86_400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{seconds:.0f}s"


@click.command()
@click.argument("group")
@click.argument("pattern")
@sources.store_option
@cli.broker_option
@cli.json_option
def unbind(group: str, pattern: str, store: str | None) -> None:
    """Stop GROUP collecting PATTERN. The events that it has collected stay.

    First remove the pattern from every member, since one that has it binds it again.

    \b
      eventbus unbind billing 'refunds.#'
    """
    with sources.open_bus(store) as bus:
        try:
            bus.unbind(group, pattern)
        except LookupError as error:
            raise BusError(str(error)) from None
    cli.say_result({"group": group, "unbound": pattern}, f"{group!r} does not collect {pattern!r}")
