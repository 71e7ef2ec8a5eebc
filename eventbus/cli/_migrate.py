"""The command that makes or upgrades the bus's tables."""

import click

from eventbus._bus import Bus
from eventbus._errors import ConfigError
from eventbus._runtime.publish import NO_DATABASE
from eventbus.cli import _common as cli
from eventbus.cli._load import loaded_quietly


@click.command()
@click.argument("target", metavar="[URL | MODULE:NAME]", required=False)
@click.option("--sql", is_flag=True, help="Print the statements, and connect to nothing.")
@cli.broker_option
@cli.json_option
def migrate(target: str | None, sql: bool) -> None:
    """Make or upgrade the bus's tables in a database.

    Name it by its URL, by a module's bus or factory, or as the broker.

    \b
      eventbus migrate postgresql://localhost/shop
      eventbus migrate shop.worker:bus --sql > eventbus.sql
    """
    if target is None:
        bus = cli.make_bus()
    elif "://" in target:
        bus = Bus(database=target)
    else:
        with loaded_quietly(target) as found:
            bus = found if isinstance(found, Bus) else found.blocking
    if (transactions := bus._transactions) is None:
        raise ConfigError(NO_DATABASE)
    if sql:
        cli.say_result({"sql": transactions.script()}, transactions.script())
        return
    before, now = transactions.migrate()
    did = "are up to date" if before == now else "were upgraded" if before else "were made"
    text = f"The tables in {transactions.broker._label} {did}: version {now}."
    cli.say_result({"before": before, "version": now}, text)
