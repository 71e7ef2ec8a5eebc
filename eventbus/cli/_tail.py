"""`eventbus tail`."""

from __future__ import annotations

import contextlib
import logging
import signal
from queue import SimpleQueue

import click

from eventbus._addresses import GLOBAL_DLQ
from eventbus._event import Event
from eventbus._handling._intake import Decoding, EventDecoder
from eventbus._life._running import next_from
from eventbus._subscribing._options import Options
from eventbus.cli._options import (
    broker_option,
    json_option,
    make_bus,
    started,
    timeout_option,
    wants_json,
)
from eventbus.cli._output import as_json, clock, describe, line, log_to_stderr, note, say


@click.command()
@click.argument("patterns", metavar="PATTERN...", nargs=-1, required=True)
@click.option("-n", "--count", type=click.IntRange(1), metavar="N", help="Exit after N events.")
@timeout_option
@broker_option
@json_option
def tail(patterns: tuple[str, ...], count: int | None, timeout: float) -> None:
    """Print the events that match, until Ctrl-C.

    It has a queue of its own, so it takes nothing from any group, and it answers no request.
    Control characters are escaped.

    \b
      eventbus tail 'orders.#'
      eventbus tail 'sensors/+/temp' --json --count 10
    """
    if GLOBAL_DLQ in patterns:
        raise click.UsageError("To see dead letters, use: eventbus dead list GROUP")
    log_to_stderr(logging.WARNING)
    bus, json, shown = make_bus(), wants_json(), 0
    lenient = EventDecoder(Decoding(lenient=True))
    ended: SimpleQueue[OSError | None] = SimpleQueue()

    def show(raw: Event[bytes]) -> None:
        nonlocal shown
        if shown == count:
            return
        read = lenient.detached(raw._delivery.message)
        delivery = read._delivery._replace(retained=raw.retained)
        event = Event(raw.topic, read.data, delivery)
        try:
            say(as_json(describe(event)) if json else f"{clock()}  {line(event)}")
        except OSError as error:
            ended.put(error)
        if (shown := shown + 1) == count:
            ended.put(None)

    # As bytes, so that what cannot be decoded is shown too; and with nothing to answer through.
    bus._subscriber.subscribe(patterns, show, Options(codec="bytes"), answers=None)
    bus._engine.on_stopped.append(lambda: ended.put(None))
    signal.signal(signal.SIGTERM, lambda *_: ended.put(None))
    with started(bus, timeout), contextlib.suppress(KeyboardInterrupt):
        note(f"Listening to {', '.join(patterns)}")
        if (error := next_from(ended)) is not None:
            raise error
        bus._engine.check_open()
