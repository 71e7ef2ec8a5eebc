"""Serves `/metrics`, `/status`, `/ready` and `/live`."""

import contextlib
import json
import logging
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler
from typing import Any

from eventbus._errors import BusError
from eventbus._status import Node, Status
from eventbus._validation import printable

log = logging.getLogger("eventbus")

_TEXT = "text/plain; charset=utf-8"


class Metrics:
    """A meter provider, and what it has measured in Prometheus's format."""

    def __init__(self) -> None:
        from opentelemetry.exporter.prometheus import PrometheusMetricReader
        from opentelemetry.sdk.metrics import MeterProvider
        from prometheus_client import REGISTRY, CollectorRegistry

        self._registry = CollectorRegistry()
        self._lock = threading.Lock()
        try:
            reader = PrometheusMetricReader(registry=self._registry)
        except TypeError:  # Older exporters know only the process's own registry.
            reader, self._registry = PrometheusMetricReader(), REGISTRY
        self.provider = MeterProvider([reader])

    def page(self) -> bytes:
        """The text of `/metrics`."""
        from prometheus_client import generate_latest

        with self._lock:  # Two scrapes at once would take each other's readings.
            return generate_latest(self._registry)


@contextlib.contextmanager
def serving(
    listen: tuple[str, int], status: Callable[[], Status], metrics: Metrics
) -> Iterator[None]:
    """Serve the routes on background threads while the block runs."""
    host, port = listen
    shown = f"[{host}]" if ":" in host else host
    try:
        server = _Server(listen, status, metrics)
    except (OSError, UnicodeError) as error:
        raise BusError(f"Cannot listen on {shown}:{port}: {error}. Choose another.") from None
    with server:
        threading.Thread(target=server.serve_forever, name="eventbus-http", daemon=True).start()
        log.info("Serving http://%s:%d", shown, server.server_address[1])
        try:
            yield
        finally:
            server.shutdown()


class _Server(socketserver.ThreadingTCPServer):
    """Listens on IPv4 or IPv6, and holds what the routes report on."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, at: tuple[str, int], status: Callable[[], Status], metrics: Metrics) -> None:
        self.address_family = socket.AF_INET6 if ":" in at[0] else socket.AF_INET
        self.status, self.metrics = status, metrics
        super().__init__(at, _RequestHandler)


class _RequestHandler(BaseHTTPRequestHandler):
    """Answers one request."""

    server: _Server
    timeout = 10

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        """Probes come every few seconds, and would drown the log."""

    def do_GET(self) -> None:
        code, kind, body = self._page(self.path.partition("?")[0].rstrip("/"))
        self.send_response(code)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def _page(self, path: str) -> tuple[int, str, bytes]:
        if path == "/metrics":
            return 200, "text/plain; version=0.0.4; charset=utf-8", self.server.metrics.page()
        if path not in ("/status", "/ready", "/live"):
            return 404, _TEXT, b"The routes are /metrics, /status, /ready and /live.\n"
        status = self.server.status()
        if path == "/status":
            report = status.as_dict() | {"tree": [_plain(node) for node in status._tree]}
            return 200, "application/json", json.dumps(report).encode() + b"\n"
        if status.ready if path == "/ready" else status.live:
            return 200, _TEXT, f"{path[1:]}\n".encode()
        return 503, _TEXT, f"{printable(status.message)}\n".encode()


def _plain(node: Node) -> dict[str, Any]:
    children = [_plain(child) for child in node.children]
    return {"text": node.text, "counters": dict(node.counters), "children": children}
