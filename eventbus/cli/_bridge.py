"""`eventbus bridge` and `eventbus check`: the commands that read a bridge file."""

from __future__ import annotations

import contextlib
import logging
import signal
import sys
import threading
from queue import SimpleQueue
from typing import TYPE_CHECKING

import click

from eventbus._bus import Bus
from eventbus._errors import BusError, ConfigError
from eventbus.bridges._file import build, load, reload
from eventbus.cli._http import Metrics, serving
from eventbus.cli._options import json_option, listen_option, stop_timeout_option, wants_json
from eventbus.cli._output import as_json, log_to_stderr, say
from eventbus.telemetry import Telemetry

if TYPE_CHECKING:
    from eventbus.bridges._file import Settings

log = logging.getLogger("eventbus")


@click.command()
@click.argument("file")
@listen_option
@stop_timeout_option
def bridge(file: str, listen: tuple[str, int] | None, stop_timeout: float) -> None:
    """Run the connectors and forwarders of a TOML FILE.

    SIGHUP reads the file again, and a bad file changes nothing. SIGTERM drains and exits.
    --listen takes the place of the file's own listen.
    """
    log_to_stderr(logging.INFO)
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
        follow = (bus, file, settings, hangups)
        threading.Thread(target=_follow, args=follow, name="eventbus-reload", daemon=True).start()
        stack.callback(hangups.put, False)
        bus.run(stop_timeout)


@click.command()
@click.argument("file")
@json_option
def check(file: str) -> None:
    """Validate a bridge FILE, and list every problem. It connects to nothing."""
    try:
        load(file)
    except ConfigError as error:
        if not wants_json():
            raise
        say(as_json({"valid": False, "problems": error.problems}))
        sys.exit(2)
    say(as_json({"valid": True, "problems": []}) if wants_json() else f"{file} is valid.")


def _follow(bus: Bus, file: str, settings: Settings, hangups: SimpleQueue[bool]) -> None:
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
