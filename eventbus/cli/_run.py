"""`eventbus run` and `eventbus topology`: the commands that load a program's own bus."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING

import click

from eventbus._bus import Bus
from eventbus._errors import ConfigError
from eventbus.cli._http import Metrics, serving
from eventbus.cli._options import json_option, listen_option, stop_timeout_option, wants_json
from eventbus.cli._output import as_json, log_to_stderr, say

if TYPE_CHECKING:
    from eventbus.aio import AsyncBus

log = logging.getLogger("eventbus")


@click.command()
@click.argument("target", metavar="MODULE:BUS")
@listen_option
@stop_timeout_option
def run(target: str, listen: tuple[str, int] | None, stop_timeout: float) -> None:
    """Run a module's Bus or AsyncBus until SIGTERM or Ctrl-C.

    The module is looked for in the current folder too.

    \b
      eventbus run shop.worker:bus --listen 9464
    """
    bus = _load(target)
    log_to_stderr(logging.INFO)
    with contextlib.ExitStack() as stack:
        if listen is not None:
            stack.enter_context(serving(listen, bus.status, _global_metrics()))
        if isinstance(bus, Bus):
            bus.run(stop_timeout)
        else:
            import asyncio

            asyncio.run(bus.run(stop_timeout))


@click.command()
@click.argument("target", metavar="MODULE:BUS")
@json_option
def topology(target: str) -> None:
    """Print the RabbitMQ definitions that a module's bus needs.

    They include its least permissions. It connects to nothing.

    \b
      eventbus topology shop.worker:bus > definitions.json
      rabbitmqctl import_definitions definitions.json
    """
    with contextlib.redirect_stdout(sys.stderr):  # What the module prints is no part of the JSON.
        definitions = _load(target).topology()
    say(as_json(definitions) if wants_json() else json.dumps(definitions, indent=2))


def _load(target: str) -> Bus | AsyncBus:
    path, _, name = target.partition(":")
    module = path.removesuffix(".py").removeprefix("./").replace(os.sep, ".")
    if not all(module.split(".")):
        raise ConfigError(f"Name the bus as MODULE:BUS, such as shop.worker:bus, not {target!r}.")
    sys.path.insert(0, os.getcwd())
    try:
        found = vars(import_module(module))
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # The module is there, and one of its own imports is not.
        raise ConfigError(f"There is no module {module!r} here, or among the installed.") from None
    aio = sys.modules.get("eventbus.aio")
    kinds = (Bus,) if aio is None else (Bus, aio.AsyncBus)
    buses: dict[str, Bus | AsyncBus] = {k: v for k, v in found.items() if isinstance(v, kinds)}
    if (name := name or "bus") not in buses:
        hint = f"It has: {', '.join(buses)}." if buses else "Make one at the top of the module."
        raise ConfigError(f"{module!r} has no Bus or AsyncBus named {name!r}. {hint}")
    return buses[name]


def _global_metrics() -> Metrics:
    """The program has made its bus, so the global provider is the one way in."""
    from opentelemetry.metrics import get_meter_provider, set_meter_provider
    from opentelemetry.sdk.metrics import MeterProvider

    metrics = Metrics()
    if isinstance(get_meter_provider(), MeterProvider):
        log.warning("/metrics is empty: the program sends its metrics to a provider of its own.")
    else:
        set_meter_provider(metrics.provider)
    return metrics
