"""The commands, and what their errors mean for the exit code."""

from importlib import metadata
from typing import Any

import click

from eventbus._errors import BusError, ConfigError
from eventbus.cli._asyncapi import asyncapi
from eventbus.cli._common import broker_option, complain, json_option, named_brokers, note
from eventbus.cli._dead import dead
from eventbus.cli._inspect import status, tail
from eventbus.cli._migrate import migrate
from eventbus.cli._publish import publish
from eventbus.cli._queues import queues, unbind
from eventbus.cli._run import bridge, check, run, topology

_ON_A_BROKER = (publish, tail, queues, dead, unbind, migrate)


class _App(click.Group):
    """Turns the error that ends a command into a message and an exit code."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (BusError, TimeoutError) as error:
            complain(error)
            ctx.exit(2 if isinstance(error, ConfigError) else 1)
        except KeyboardInterrupt:
            ctx.exit(130)


def _version() -> str:
    try:
        return metadata.version("eventbus-actors")
    except metadata.PackageNotFoundError:
        return "unknown, as it runs from a checkout"


@click.group(
    cls=_App,
    commands=[*_ON_A_BROKER, run, topology, asyncapi, status, bridge, check],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@broker_option
@json_option
@click.version_option(_version())
def app() -> None:
    """Publish, watch and repair events, and run buses and bridges.

    \b
      export EVENTBUS_BROKER=amqp://localhost
      eventbus tail 'orders.#'
      eventbus publish orders.created '{"id": 7}'

    The exit code is 0 if all was done, 1 if something failed, and 2 if the command or a setting is
    wrong.
    """
    context = click.get_current_context()
    if named_brokers() and context.invoked_subcommand not in [c.name for c in _ON_A_BROKER]:
        note(f"--broker means nothing to {context.invoked_subcommand}, and is not used.")
