"""The web console, and the HTTP routes for health, queues and dead letters."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from eventbus._bus import Bus
from eventbus._errors import ConfigError

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from eventbus.aio import AsyncBus
    from eventbus.web._server import WebServer

__all__ = ["app", "serve"]


def app(bus: Bus | AsyncBus, token: str | None = None) -> ASGIApp:
    """The console and the routes as an ASGI application, which can be mounted under any path.

    Reading or changing dead letters needs `Authorization: Bearer TOKEN`, and is off with no token.
    """
    _require("starlette")
    from eventbus.web._app import WebRoutes

    return WebRoutes(bus, token).app


def serve(
    bus: Bus | AsyncBus, listen: str | int = "127.0.0.1:9464", token: str | None = None
) -> WebServer:
    """Serve `app(bus, token)` from a thread, at `PORT` on loopback or at `HOST:PORT`.

    It listens once this returns, and until the end of a `with` block or a call of `close`. It
    neither starts nor stops the bus.
    """
    _require("starlette", "uvicorn")
    from eventbus.bridges._file import parse_listen
    from eventbus.web._app import WebRoutes
    from eventbus.web._server import WebServer

    return WebServer(WebRoutes(bus, token), parse_listen(listen))


def _require(*libraries: str) -> None:
    for library in libraries:
        try:
            import_module(library)
        except ImportError as error:
            raise ConfigError(
                f"eventbus.web needs {library}, which cannot be imported ({error}). "
                "Install it with: pip install 'eventbus-actors[cli]'"
            ) from None
