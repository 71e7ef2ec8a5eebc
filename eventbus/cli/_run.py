"""The commands that load a program's bus or a bridge file: run, topology, bridge and check."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import sys
import threading
from queue import SimpleQueue
from typing import TYPE_CHECKING

import click

from eventbus._bus import Bus
from eventbus._errors import BusError, ConfigError
from eventbus.bridges._file import Settings, build, load, parse_listen, reload
from eventbus.cli import _common as cli
from eventbus.cli._load import load_bus, loaded_quietly, new_runner
from eventbus.cli._reload import follow_watcher, watch
from eventbus.telemetry import Telemetry
from eventbus.web import _require

if TYPE_CHECKING:
    from eventbus.web._prometheus import Metrics
    from eventbus.web._server import WebServer

log = logging.getLogger("eventbus")

listen_option = click.option(
    "--listen",
    metavar="[HOST:]PORT",
    callback=lambda _, __, text: None if text is None else parse_listen(text),
    help="Serve the console, /metrics, /status, /ready, /live and /queues; with $EVENTBUS_TOKEN, "
    "also /dead. With no HOST, on loopback.",
)
stop_timeout_option = cli.seconds_option("--stop-timeout", default=25, help="How long to drain.")


@click.command()
@click.argument("target", metavar="MODULE:NAME")
@listen_option
@stop_timeout_option
@click.option(
    "--reload",
    "reloading",
    is_flag=True,
    help="Restart when a Python file under the current folder changes. For development.",
)
def run(target: str, listen: tuple[str, int] | None, stop_timeout: float, reloading: bool) -> None:
    """Run a module's Bus or AsyncBus until SIGTERM or Ctrl-C.

    NAME is the bus, or a factory: a function, plain or async, that needs no arguments and returns
    the bus. The module is looked for in the current folder too.

    \b
      eventbus run shop.worker:bus --listen 9464
      eventbus run shop.worker:make_bus --reload
    """
    if reloading and not follow_watcher():
        cli.log_to_stderr(logging.INFO)
        watch(stop_timeout)
        return
    with new_runner() as runner:
        bus = load_bus(target, runner)
        cli.log_to_stderr(logging.INFO)
        with _serve(bus, listen, _global_metrics()) if listen else contextlib.nullcontext():
            if isinstance(bus, Bus):
                bus.run(stop_timeout)
            else:
                runner.run(bus.run(stop_timeout))


@click.command()
@click.argument("target", metavar="MODULE:NAME")
@cli.json_option
def topology(target: str) -> None:
    """Print the RabbitMQ definitions that a module's bus needs.

    NAME is the bus or its factory, as for run. The definitions include its least permissions. It
    connects to nothing.

    \b
      eventbus topology shop.worker:bus > definitions.json
      rabbitmqctl import_definitions definitions.json
    """
    with loaded_quietly(target) as bus:
        definitions = bus.topology()
    cli.say_document(definitions)


def _serve(bus: object, listen: tuple[str, int], metrics: Metrics) -> WebServer:
    _require("starlette", "uvicorn")
    from eventbus.web._app import WebRoutes
    from eventbus.web._server import WebServer

    token = os.environ.get("EVENTBUS_TOKEN", "").strip()
    return WebServer(WebRoutes(bus, token, metrics), listen)


def _new_metrics() -> Metrics:
    from eventbus.web._prometheus import Metrics

    return Metrics()


def _global_metrics() -> Metrics:
    """Measure through the global provider, since the program has already made its bus."""
    from opentelemetry.metrics import get_meter_provider, set_meter_provider
    from opentelemetry.sdk.metrics import MeterProvider

    metrics = _new_metrics()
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
    for warning in settings.store_warnings():
        log.warning("%s", warning)
    address = listen or settings.listen
    metrics = _new_metrics() if address else None
    telemetry = Telemetry(meter_provider=metrics.provider) if metrics else None
    bus = build(Bus, settings, telemetry)
    with contextlib.ExitStack() as stack:
        if address and metrics:
            stack.enter_context(_serve(bus, address, metrics))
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
        settings = load(file)
    except ConfigError as error:
        if not cli.wants_json():
            raise
        cli.say(cli.as_json({"valid": False, "problems": error.problems, "warnings": []}))
        sys.exit(2)
    warnings = settings.tls_warnings() + settings.store_warnings()
    for warning in () if cli.wants_json() else warnings:
        cli.note(f"Warning: {warning}")
    cli.say_result({"valid": True, "problems": [], "warnings": warnings}, f"{file} is valid.")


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
