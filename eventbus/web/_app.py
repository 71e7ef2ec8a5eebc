"""The ASGI application: the console's files, and every route."""

import asyncio
import json
from functools import cached_property
from importlib import resources
from typing import TYPE_CHECKING

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from eventbus._bus import Bus
from eventbus._errors import BusError, ConfigError
from eventbus._validation import printable
from eventbus.web._dead import DeadLetterRoutes
from eventbus.web._json import status_as_dict
from eventbus.web._readings import Overview
from eventbus.web._responses import HEADERS, RouteThreads, error_response, json_response

if TYPE_CHECKING:
    from eventbus.web._prometheus import Metrics

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_NOT_FOUND = "The routes are /, /metrics, /status, /ready, /live, /queues and /dead/GROUP."


class WebRoutes:
    """Answers the requests for one bus. `app` is the ASGI application."""

    def __init__(self, bus: object, token: str | None, metrics: "Metrics | None" = None) -> None:
        if not isinstance(blocking := getattr(bus, "blocking", bus), Bus):
            raise ConfigError(f"bus must be a Bus or an AsyncBus, not {type(bus).__name__}.")
        self._bus = blocking
        self._given_metrics = metrics
        self.overview = Overview(blocking)
        self._dead = DeadLetterRoutes(blocking, token, self.overview.queues.expire)
        self._probes, self._pages, self._scrapes = RouteThreads(2), RouteThreads(1), RouteThreads(1)
        folder = resources.files(__package__) / "static"
        self._files = {f"static/{file.name}": file.read_bytes() for file in folder.iterdir()}
        self.app = Starlette(
            routes=[Route("/{path:path}", self._answer, methods=["GET", "POST"])],
            exception_handlers=dict.fromkeys(
                (HTTPException, BusError, TimeoutError), error_response
            ),
        )

    async def _answer(self, request: Request) -> Response:
        first, _, rest = (path := request.path_params["path"]).partition("/")
        if first == "dead":
            return await self._dead.answer(request, rest)
        if request.method == "POST":
            raise HTTPException(405, "Only routes under /dead take a POST.", {"Allow": "GET, HEAD"})
        match path := path.rstrip("/") or "static/index.html":
            case "ready" | "live":
                return await self._probes.run(lambda: self._probe(path))
            case "status":
                return await self._pages.run(self._status)
            case "overview":
                return await self._pages.run(self._overview)
            case "metrics":
                page = await self._scrapes.run(self._scrape)
                return Response(page, 200, HEADERS, "text/plain; version=0.0.4")
            case "queues":
                queues = await asyncio.wrap_future(self.overview.queues.read())
                return json_response({"queues": queues})
            case _ if path in self._files:
                media_type = _MEDIA_TYPES.get(path.rpartition(".")[2])
                return Response(self._files[path], 200, HEADERS, media_type)
        return Response(f"{_NOT_FOUND}\n", 404, HEADERS, "text/plain")

    def _probe(self, name: str) -> Response:
        status = self._bus.status()
        code, text = (200, name) if getattr(status, name) else (503, printable(status.message))
        return Response(f"{text}\n", code, HEADERS, "text/plain")

    def _status(self) -> Response:
        text = json.dumps(status_as_dict(self._bus.status()))
        return Response(f"{text}\n", 200, HEADERS, "application/json")

    def _overview(self) -> Response:
        return json_response(self.overview.read() | {"has_token": self._dead.enabled})

    def _scrape(self) -> bytes:
        return self._metrics.page()

    @cached_property
    def _metrics(self) -> "Metrics":
        try:
            from eventbus.web._prometheus import StatusMetrics
        except ImportError as error:
            text = f"/metrics needs {error.name}. Run: pip install 'eventbus-actors[cli]'"
            raise HTTPException(501, text) from None
        return self._given_metrics or StatusMetrics(self._bus)
