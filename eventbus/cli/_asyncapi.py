"""The command that prints a bus's AsyncAPI document."""

import asyncio
import contextlib
import json
import sys

import click

from eventbus.cli import _common as cli
from eventbus.cli._load import load_bus


@click.command("asyncapi")
@click.argument("target", metavar="MODULE:NAME")
@cli.json_option
def asyncapi(target: str) -> None:
    """Print the AsyncAPI 3 document of a module's bus.

    NAME is the bus or its factory, as for run. It connects to nothing.

    \b
      eventbus asyncapi shop.worker:bus > asyncapi.json
    """
    with contextlib.redirect_stdout(sys.stderr), contextlib.closing(asyncio.Runner()) as runner:
        document = load_bus(target, runner).asyncapi()
    cli.say(cli.as_json(document) if cli.wants_json() else json.dumps(document, indent=2))
