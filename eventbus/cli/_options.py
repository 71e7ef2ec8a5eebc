"""The options that commands share. They may stand before the command's name, or after it."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, Any

import click

from eventbus._bus import Bus
from eventbus._errors import ConfigError, Unsent
from eventbus.bridges._tables import parse_listen

if TYPE_CHECKING:
    from collections.abc import Iterator

SECONDS = click.FloatRange(0, 86_400, min_open=True)


def _keep(ctx: click.Context, option: click.Parameter, value: object) -> None:
    if value:
        ctx.meta[f"eventbus.{option.name}"] = value


broker_option = click.option(
    "-b",
    "--broker",
    metavar="URL",
    multiple=True,
    expose_value=False,
    callback=_keep,
    help="amqp://, mqtt:// and so on; repeat it for several. Default: $EVENTBUS_BROKER.",
)
json_option = click.option(
    "--json",
    is_flag=True,
    expose_value=False,
    callback=_keep,
    help="Print JSON, one value to a line.",
)
listen_option = click.option(
    "--listen",
    metavar="[HOST:]PORT",
    callback=lambda _, __, text: None if text is None else parse_listen(text),
    help="Serve /metrics, /status, /ready and /live. With no HOST, on loopback.",
)
timeout_option = click.option(
    "--timeout", type=SECONDS, default=10, metavar="SECONDS", help="How long to wait for a broker."
)
stop_timeout_option = click.option(
    "--stop-timeout", type=SECONDS, default=25, metavar="SECONDS", help="How long to drain."
)


def wants_json() -> bool:
    """Whether `--json` was given."""
    return "eventbus.json" in click.get_current_context().meta


def named_brokers() -> list[str]:
    """The URLs that were given with `--broker`."""
    return list(click.get_current_context().meta.get("eventbus.broker", ()))


def make_bus(**options: Any) -> Bus:
    """A bus on the brokers that the user named."""
    urls = named_brokers() or list(filter(None, [os.environ.get("EVENTBUS_BROKER", "").strip()]))
    if not urls and options.get("store") is None:
        raise ConfigError("No broker is named. Give --broker URL, or set EVENTBUS_BROKER.")
    return Bus(urls or None, **options)


@contextlib.contextmanager
def started(bus: Bus, timeout: float) -> Iterator[Bus]:
    """The bus, ready. The command has waited for what it sent, so stopping is brief."""
    bus.start()
    try:
        bus.wait_ready(timeout)
        yield bus
    finally:
        with contextlib.suppress(Unsent):
            bus.stop(1)
