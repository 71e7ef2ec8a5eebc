"""What the routes share: JSON answers, the status code for each error, and threads."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from anyio import CapacityLimiter, to_thread
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from eventbus._errors import ConfigError

T = TypeVar("T")

HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
}


def json_response(value: object, code: int = 200) -> Response:
    """An answer in JSON."""
    try:
        body = msgspec.json.encode(value, enc_hook=repr)
    except UnicodeError:  # UTF-8 has no lone surrogates, but JSON can escape them.
        body = json.dumps(msgspec.to_builtins(value, enc_hook=repr, str_keys=True)).encode()
    return Response(body + b"\n", code, HEADERS, "application/json")


async def error_response(_: Request, error: Any) -> Response:
    """The answer to an `HTTPException`, or to an error of the bus."""
    if isinstance(error, HTTPException):
        response = json_response({"error": error.detail}, error.status_code)
        response.headers.update(error.headers or {})
        return response
    return json_response({"error": str(error)}, 400 if isinstance(error, ConfigError) else 503)


class RouteThreads:
    """Runs blocking calls on a bounded number of threads. A call that waits its turn holds none.

    Each kind of route has its own, so a broker that hangs delays neither probes nor the host's
    routes.
    """

    def __init__(self, most: int) -> None:
        self._limiter = CapacityLimiter(most)

    async def run(self, call: Callable[[], T]) -> T:
        """Make the call on one of the threads, and return its result."""
        return await to_thread.run_sync(call, abandon_on_cancel=True, limiter=self._limiter)
