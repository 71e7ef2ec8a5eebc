"""Runs uvicorn on a thread. The only module that uses the attributes of its HTTP protocol."""

import asyncio
import logging
import socket
import threading
from typing import Any, Self

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from eventbus._errors import BusError
from eventbus.web._app import WebRoutes
from eventbus.web._gevent import private_loop
from eventbus.web._readings import INTERVAL

log = logging.getLogger("eventbus")

_THREAD = "eventbus-http"
_CLIENT_TIMEOUT = 10.0
_MAX_CONNECTIONS = 256
_GRACE = 1.0


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Drop this server's records below errors, and keep those of the program's own uvicorn."""
    cancelled = record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError)
    return record.threadName != _THREAD or (record.levelno >= logging.ERROR and not cancelled)


logging.getLogger("uvicorn.error").addFilter(_is_worth_logging)


class WebServer:
    """Serves a bus's routes from one thread, until `close` or the end of a `with` block."""

    def __init__(self, routes: WebRoutes, listen: tuple[str, int]) -> None:
        host, port = listen
        shown = f"[{host}]" if ":" in host else host
        config = uvicorn.Config(
            routes.app,
            http=_BoundedProtocol,
            ws="none",
            lifespan="off",
            log_config=None,
            workers=1,
            backlog=_MAX_CONNECTIONS // 4,
            proxy_headers=False,
            server_header=False,
            headers=[("Connection", "close")],
        )
        config.load()
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            both = host == "::" and socket.has_dualstack_ipv6()
            listener = socket.create_server(listen, family=family, dualstack_ipv6=both)
        except (OSError, UnicodeError, TypeError) as error:
            raise BusError(f"Cannot listen on {shown}:{port}: {error}. Choose another.") from None
        self.url = f"http://{shown}:{listener.getsockname()[1]}"
        """The server's URL. For port 0, it has the port that the system chose."""
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._run, args=(routes, listener), name=_THREAD, daemon=True
        )
        self._thread.start()
        log.info("Serving %s", self.url)

    def close(self) -> None:
        """Stop listening. Requests that are under way get a second to finish."""
        self._server.should_exit = True
        self._thread.join(5 * _GRACE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, routes: WebRoutes, listener: socket.socket) -> None:
        with listener, private_loop():  # An old uvicorn leaves it open if stopped as it starts.
            asyncio.run(self._serve(routes, listener))

    async def _serve(self, routes: WebRoutes, listener: socket.socket) -> None:
        serving = asyncio.create_task(self._server.serve([listener]))
        # The rates are sampled all the time, so that a page has its charts as soon as it opens.
        while not (serving.done() or self._server.should_exit):
            routes.overview.rates.sample()
            await asyncio.wait([serving], timeout=INTERVAL / 2)
        await asyncio.wait([serving], timeout=_GRACE)
        self._server.force_exit = True
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        await serving


class _BoundedProtocol(H11Protocol):
    """Drops slow clients. uvicorn would let them use up the file descriptors that the bus needs."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.access_log = False  # Probes come every few seconds, and would drown the log.
        self._unsent = 0
        self._opened = self.loop.time()
        self._timer = self.loop.call_later(_CLIENT_TIMEOUT, self._check)
        if len(self.connections) > _MAX_CONNECTIONS:
            others: set[Any] = self.connections - {self}
            oldest = min(others, key=lambda other: (other._is_being_answered(), other._opened))
            self.connections.discard(oldest)
            oldest.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _is_being_answered(self) -> bool:
        """Whether the request is complete, and the client waits for the routes."""
        return self.cycle is not None and not (self.cycle.more_body or self.cycle.response_started)

    def _check(self) -> None:
        before, self._unsent = self._unsent, self.transport.get_write_buffer_size()
        if self._is_being_answered() or self._unsent not in (0, before):
            self._timer = self.loop.call_later(_CLIENT_TIMEOUT, self._check)
        else:
            self.transport.abort()
