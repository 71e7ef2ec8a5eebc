"""The commands that load a program's bus or a bridge file: run, topology, bridge and check."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import signal
import sys
import threading
from importlib import import_module
from queue import SimpleQueue
from typing import TYPE_CHECKING

import click

from eventbus._bus import Bus
from eventbus._errors import BusError, ConfigError
from eventbus.bridges._file import Settings, build, load, parse_listen, reload
from eventbus.cli import _common as cli
from eventbus.cli._http import Metrics, serving
from eventbus.telemetry import Telemetry

if TYPE_CHECKING:
    from eventbus.aio import AsyncBus

log = logging.getLogger("eventbus")

listen_option = click.option(
    "--listen",
    metavar="[HOST:]PORT",
    callback=lambda _, __, text: None if text is None else parse_listen(text),
    help="Serve /metrics, /status, /ready and /live. With no HOST, on loopback.",
)
stop_timeout_option = cli.seconds_option("--stop-timeout", default=25, help="How long to drain.")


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
    cli.log_to_stderr(logging.INFO)
    with serving(listen, bus.status, _global_metrics()) if listen else contextlib.nullcontext():
        if isinstance(bus, Bus):
            bus.run(stop_timeout)
        else:
            import asyncio

            asyncio.run(bus.run(stop_timeout))


@click.command()
@click.argument("target", metavar="MODULE:BUS")
@cli.json_option
def topology(target: str) -> None:
    """Print the RabbitMQ definitions that a module's bus needs.

    They include its least permissions. It connects to nothing.

    \b
      eventbus topology shop.worker:bus > definitions.json
      rabbitmqctl import_definitions definitions.json
    """
    with contextlib.redirect_stdout(sys.stderr):  # What the module prints is no part of the JSON.
        definitions = _load(target).topology()
    cli.say(cli.as_json(definitions) if cli.wants_json() else json.dumps(definitions, indent=2))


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
    """Measure through the global provider, since the program has already made its bus."""
    from opentelemetry.metrics import get_meter_provider, set_meter_provider
    from opentelemetry.sdk.metrics import MeterProvider

    metrics = Metrics()
    if isinstance(get_meter_provider(), MeterProvider):
        log.warning("/metrics is empty: the program sends its metrics to a provider of its own.")
    else:
        set_meter_provider(metrics.provider)
    return metrics


@click.command()
@click.argument("file")
@listen_option
@stop_timeout_option
def bridge(file: str, listen: tuple[str, int] | None, stop_timeout: float) -> None:
    """Run the connectors and forwarders of a TOML FILE.

    SIGHUP reads the file again, and a bad file changes nothing. SIGTERM drains and exits.
    --listen takes the place of the file's own listen.
    """
    cli.log_to_stderr(logging.INFO)
    hangups: SimpleQueue[bool] = SimpleQueue()  # Unlike an Event, it is safe in a signal handler.
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, lambda *_: hangups.put(True))
    settings = load(file)
    address = listen or settings.listen
    metrics = Metrics() if address else None
    telemetry = Telemetry(meter_provider=metrics.provider) if metrics else None
    bus = build(Bus, settings, telemetry)
    with contextlib.ExitStack() as stack:
        if address and metrics:
            stack.enter_context(serving(address, bus.status, metrics))
        args = (bus, file, settings, hangups)
        threading.Thread(target=_reload, args=args, name="eventbus-reload", daemon=True).start()
        stack.callback(hangups.put, False)
        bus.run(stop_timeout)


@click.command()
@click.argument("file")
@cli.json_option
def check(file: str) -> None:
    """Validate a bridge FILE, and list every problem. It connects to nothing."""
    try:
        load(file)
    except ConfigError as error:
        if not cli.wants_json():
            raise
        cli.say(cli.as_json({"valid": False, "problems": error.problems}))
        sys.exit(2)
    cli.say_result({"valid": True, "problems": []}, f"{file} is valid.")


def _reload(bus: Bus, file: str, settings: Settings, hangups: SimpleQueue[bool]) -> None:
    """Apply the file again at each SIGHUP, until `hangups` gives False."""
    while hangups.get():
        try:
            changed = load(file)
            reload(bus, settings, changed)
        except BusError as error:
            log.error("%s was not reloaded, and the bridge runs as before: %s", file, error)
        except Exception:
            log.exception("Reloading %s failed", file)
        else:
            settings = changed
            log.info("Reloaded %s", file)
