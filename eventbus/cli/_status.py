"""`eventbus status`."""

from __future__ import annotations

import contextlib
import json
import sys
import time
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import click

from eventbus._errors import ConfigError, NotReady
from eventbus._wording import printable
from eventbus.cli._options import SECONDS, json_option, wants_json
from eventbus.cli._output import as_json, clock, say
from eventbus.cli._tree import picture

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

_TIMEOUT = 5.0


@click.command()
@click.argument("url")
@click.option("-w", "--watch", is_flag=True, help="Keep looking, and show rates, until Ctrl-C.")
@click.option("--interval", type=SECONDS, default=1, metavar="SECONDS", help="Between two looks.")
@json_option
def status(url: str, watch: bool, interval: float) -> None:
    """Draw a running bus's actor tree, backlogs and restarts.

    URL is where `run --listen` or `bridge` listens. The exit code is 1 unless the bus is ready.

    \b
      eventbus status localhost:9464 --watch
    """
    url = _status_url(url)
    if not watch:
        report = _fetch(url)
        say(as_json(report) if wants_json() else picture(report))
        sys.exit(0 if report["ready"] else 1)
    with contextlib.suppress(KeyboardInterrupt), _screen() as show:
        for frame in _frames(url):
            show(frame)
            time.sleep(interval)


def _frames(url: str) -> Iterator[str]:
    before, then = None, 0.0
    while True:
        try:
            report, now = _fetch(url), time.monotonic()
        except NotReady as error:
            before, why = None, printable(str(error))
            yield as_json({"ready": False, "message": why}) if wants_json() else f"{clock()}\n{why}"
            continue
        drawn = f"{clock()}\n{picture(report, before, now - then)}"
        yield as_json(report) if wants_json() else drawn
        before, then = report, now


@contextlib.contextmanager
def _screen() -> Iterator[Callable[[str], None]]:
    if wants_json() or not sys.stdout.isatty():
        yield say
        return
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False) as live:
        yield lambda frame: live.update(Text(frame), refresh=True)


def _status_url(text: str) -> str:
    text = f"127.0.0.1:{text.lstrip(':')}" if text.lstrip(":").isdigit() else text
    with contextlib.suppress(ValueError):
        parts = urlsplit(text if "://" in text else f"http://{text}")
        usable = parts.hostname and parts.port != 0 and "@" not in parts.netloc
        if parts.scheme in ("http", "https") and usable:
            path = parts.path.rstrip("/").removesuffix("/status")
            return f"{parts.scheme}://{parts.netloc}{path}/status"
    raise ConfigError(
        "URL is where `eventbus run --listen` or `eventbus bridge` listens, such as "
        "http://localhost:9464, with no user name. It is not the broker's."
    )


def _fetch(url: str) -> dict[str, Any]:
    from http.client import HTTPException
    from urllib.request import ProxyHandler, build_opener

    local = urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")
    try:
        with build_opener(ProxyHandler({} if local else None)).open(url, None, _TIMEOUT) as answer:
            report: dict[str, Any] = json.load(answer)
        picture(report)
        return report | {"ready": report["ready"] is True}
    except (OSError, HTTPException) as error:
        why = getattr(error, "reason", error)
        raise NotReady(f"{url} does not answer: {why}. Is it run with --listen?") from None
    except (ValueError, LookupError, TypeError, RecursionError):
        raise NotReady(f"{url} answers, but not with the status of a bus.") from None
