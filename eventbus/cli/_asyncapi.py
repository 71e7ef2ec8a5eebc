"""The command that prints a bus's AsyncAPI document."""

import click

from eventbus.cli import _common as cli
from eventbus.cli._load import loaded_quietly


@click.command("asyncapi")
@click.argument("target", metavar="MODULE:NAME")
@cli.json_option
def asyncapi(target: str) -> None:
    """Print the AsyncAPI 3 document of a module's bus.

    NAME is the bus or its factory, as for run. It connects to nothing.

    \b
      eventbus asyncapi shop.worker:bus > asyncapi.json
    """
    with loaded_quietly(target) as bus:
        document = bus.asyncapi()
    cli.say_document(document)
