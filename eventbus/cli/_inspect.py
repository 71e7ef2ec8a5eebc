"""The commands that look at a broker or a running bus: tail and status."""

import contextlib
import logging
import signal
import sys
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from queue import SimpleQueue
from typing import Any

import click

from actors.supervision._clock import monotonic
from eventbus._addresses import GLOBAL_DLQ
from eventbus._errors import BusError, NotReady
from eventbus._event import Event
from eventbus._executors.decode import Decoding, EventDecoder
from eventbus._options import SubscribeOptions
from eventbus._runtime.lifecycle import next_from
from eventbus._status import Node, draw
from eventbus._validation import printable
from eventbus.cli import _common as cli
from eventbus.cli import _remote
from eventbus.web._json import event_as_dict

_TIMEOUT = 5.0
_RATED = ("published", "confirmed", "received", "acked", "forwarded", "failed", "retried", "dead")


@click.command()
@click.argument("patterns", metavar="PATTERN...", nargs=-1, required=True)
@click.option("-n", "--count", type=click.IntRange(1), metavar="N", help="Exit after N events.")
@cli.timeout_option
@cli.broker_option
@cli.json_option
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
    cli.log_to_stderr(logging.WARNING)
    bus, in_json, shown = cli.make_bus(), cli.wants_json(), 0
    lenient = EventDecoder(Decoding(lenient=True))
    ended: SimpleQueue[OSError | None] = SimpleQueue()

    def show(raw: Event[bytes]) -> None:
        nonlocal shown
        if shown == count:
            return
        read = lenient.detached(raw._delivery.message)
        event = Event(raw.topic, read.data, read._delivery._replace(retained=raw.retained))
        fields = event_as_dict(event)
        try:
            cli.say(cli.as_json(fields) if in_json else f"{_time_of_day()}  {format_event(fields)}")
        except OSError as error:
            ended.put(error)
        if (shown := shown + 1) == count:
            ended.put(None)

    # As bytes, so that what cannot be decoded is shown too; and with no way to answer a request.
    bus._subscriber.subscribe(patterns, show, SubscribeOptions(codec="bytes"))
    bus._runtime.on_stopped.append(lambda: ended.put(None))
    signal.signal(signal.SIGTERM, lambda *_: ended.put(None))
    with cli.started(bus, timeout), contextlib.suppress(KeyboardInterrupt):
        cli.note(f"Listening to {', '.join(patterns)}")
        if (error := next_from(ended)) is not None:
            raise error
        bus._runtime.check_open()


def format_event(fields: dict[str, Any]) -> str:
    """An event as one line of text: its topic, its data, and its headers if it has any."""
    data = cli.as_json(fields["data"]) if "data" in fields else f"base64:{fields['data_base64']}"
    headers = f"  headers={cli.as_json(fields['headers'])}" if fields["headers"] else ""
    return f"{printable(fields['topic'])}  {data}{headers}{'  (retained)' * fields['retained']}"


def _time_of_day() -> str:
    return datetime.now(UTC).astimezone().time().isoformat("milliseconds")


@click.command()
@click.argument("url")
@click.option("-w", "--watch", is_flag=True, help="Keep looking, and show rates, until Ctrl-C.")
@cli.seconds_option("--interval", default=1, help="Between two looks.")
@cli.json_option
def status(url: str, watch: bool, interval: float) -> None:
    """Draw a running bus's actor tree, backlogs and restarts.

    URL is where `run --listen` or `bridge` listens. The exit code is 1 unless the bus is ready.

    \b
      eventbus status localhost:9464 --watch
    """
    url = f"{_remote.base_url(url)}/status"
    if not watch:
        report = _fetch(url)
        cli.say_result(report, draw_report(report))
        sys.exit(0 if report["ready"] else 1)
    before, then = None, 0.0
    with contextlib.suppress(KeyboardInterrupt), _screen() as show:
        while True:
            try:
                report, now = _fetch(url), monotonic()
                text = draw_report(report, before, now - then)
                before, then = report, now
            except NotReady as error:  # Watching goes on while the bus does not answer.
                before, text = None, printable(str(error))
                report = {"ready": False, "message": text}
            show(cli.as_json(report) if cli.wants_json() else f"{_time_of_day()}\n{text}")
            time.sleep(interval)


@contextlib.contextmanager
def _screen() -> Iterator[Callable[[str], None]]:
    """Give a function that shows a frame: in place on a terminal, and otherwise as more lines."""
    if cli.wants_json() or not sys.stdout.isatty():
        yield cli.say
        return
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False) as live:
        yield lambda frame: live.update(Text(frame), refresh=True)


def _fetch(url: str) -> dict[str, Any]:
    try:
        report: dict[str, Any] = _remote.ask(url, _TIMEOUT)
        draw_report(report)  # Drawing it checks its shape.
        return report | {"ready": report["ready"] is True}
    except BusError as error:
        raise NotReady(str(error)) from None
    except (ValueError, LookupError, TypeError, RecursionError):
        raise NotReady(f"{url} answers, but not with the status of a bus.") from None


def draw_report(now: dict[str, Any], before: Any = None, seconds: float = 1) -> str:
    """A report drawn as a tree, with the rates since an earlier one."""
    nodes = _nodes(now["tree"], before["tree"] if before else [], seconds)
    return draw(Node("Bus", now["message"], nodes, {"pending": now["pending"]}))


def _nodes(now: list[Any], before: list[Any], seconds: float) -> tuple[Node, ...]:
    earlier = {_name(node): node for node in before}
    nodes = []
    for node in now:
        old, counters = earlier.get(_name(node)), dict(node["counters"])
        for counter in _RATED:
            # A counter that fell belongs to a process that was restarted.
            if old and (gain := counters.get(counter, 0) - old["counters"].get(counter, 0)) > 0:
                rate = gain / seconds
                counters[f"{counter}/s"] = round(rate) if rate >= 10 else round(rate, 1)
        children = _nodes(node["children"], old["children"] if old else [], seconds)
        nodes.append(Node(node["text"], None, children, counters))
    return tuple(nodes)


def _name(node: dict[str, Any]) -> str:
    """The part of a node's text that stays the same when its state changes."""
    return str(node["text"]).partition(": ")[0]
