"""Asks a running process through its HTTP routes."""

import contextlib
import json
import os
from typing import Any
from urllib.parse import urlsplit

from eventbus._errors import BusError, ConfigError, NotReady

_TOKEN = "EVENTBUS_TOKEN"


class NotFound(BusError):
    """The process has the route, and does not know the group."""


def base_url(text: str) -> str:
    """The URL under which the routes are, for a port, a host and a port, or a whole URL."""
    text = f"127.0.0.1:{text.lstrip(':')}" if text.lstrip(":").isdigit() else text
    with contextlib.suppress(ValueError):
        parts = urlsplit(text if "://" in text else f"http://{text}")
        usable = parts.hostname and parts.port != 0 and "@" not in parts.netloc
        if parts.scheme in ("http", "https") and usable:
            path = parts.path.rstrip("/").removesuffix("/status")
            return f"{parts.scheme}://{parts.netloc}{path}"
    raise ConfigError(
        "URL is where `eventbus run --listen` or `eventbus bridge` listens, such as "
        "http://localhost:9464, with no user name. It is not the broker's."
    )


def token() -> str:
    """The token in the environment. No error repeats it."""
    found = os.environ.get(_TOKEN, "").strip()
    if not found:
        raise ConfigError(f"Dead letters need the token of the process at --url. Set {_TOKEN}.")
    if not (found.isascii() and found.isprintable()):
        raise ConfigError(f"{_TOKEN} must be one line of ASCII. Check how it was copied.")
    return found


def ask(url: str, timeout: float, token: str | None = None, body: object = None) -> Any:
    """The JSON in the answer to a GET, or with a `body` to a POST. None if it is not JSON.

    With a token it follows no redirect, which could lead to anybody.
    """
    from http.client import HTTPException
    from urllib.error import HTTPError
    from urllib.request import HTTPRedirectHandler, ProxyHandler, Request, build_opener

    class NoRedirects(HTTPRedirectHandler):
        def redirect_request(self, *_: object) -> None:
            return None

    local = urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")
    opener = build_opener(ProxyHandler({} if local else None), *[NoRedirects] * bool(token))
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    headers |= {} if body is None else {"Content-Type": "application/json"}
    request = Request(url, None if body is None else json.dumps(body).encode(), headers)
    shown = url.partition("?")[0]
    try:
        try:
            with opener.open(request, timeout=timeout) as answer:
                return _parsed(answer.read())
        except HTTPError as error:
            with error:
                raise _refusal(shown, error.code, _parsed(error.read())) from None
    except (OSError, HTTPException, UnicodeError) as error:
        # urllib gives a `reason` to just the errors that come before the request is out.
        why, sent = getattr(error, "reason", error), not hasattr(error, "reason")
        unsure = sent and body is not None
        fix = "It may have done the work all the same." if unsure else "Is it run with --listen?"
        raise NotReady(f"{shown} does not answer: {why}. {fix}") from None


def _parsed(body: bytes) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        return None


def _refusal(url: str, code: int, answer: object) -> BusError:
    """The error for an answer whose code is no success."""
    if 300 <= code < 400:
        return BusError(f"{url} redirects, which is not followed. Give the URL that it leads to.")
    if code == 401:
        return BusError(f"{url} refuses the login. Set {_TOKEN} to the token of that process.")
    if not isinstance(answer, dict) or not isinstance(text := answer.get("error"), str):
        return NotReady(
            f"{url} answers with HTTP status {code}. Check the URL, and that the process is of a "
            "release that has this route."
        )
    kinds: dict[int, type[BusError]] = {400: ConfigError, 404: NotFound}
    return kinds.get(code, BusError)(text)
