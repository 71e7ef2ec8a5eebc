"""A TCP proxy that cuts, refuses, delays and silences links."""

import contextlib
import queue
import selectors
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Literal, Self
from urllib.parse import urlsplit

from tests.support.ports import HOST, free_port, release_port

Direction = Literal["up", "down", "both"]  # "up" is from the client to the server.

_CHUNK = 256 * 1024
_MOST_HELD = 1024 * 1024  # Beyond it a flow stops reading, so backpressure passes through.


class _Flow:
    """One direction of a link."""

    def __init__(self, source: socket.socket, sink: socket.socket, direction: str) -> None:
        self.source, self.sink, self.direction = source, sink, direction
        self.chunks: deque[tuple[float, memoryview]] = deque()  # Each with the time it is due.
        self.held = 0
        self.ended = False
        self.silent = False
        self.blocked = False


class _Link:
    def __init__(self, client: socket.socket, server: socket.socket) -> None:
        self.up = _Flow(client, server, "up")
        self.down = _Flow(server, client, "down")
        self.flows = (self.up, self.down)


class Proxy:
    """Forward a port of its own to `target`, a broker's URL or a loopback port.

    `url` is the target's URL by way of the proxy. Every control has taken effect when it returns.
    One thread serves all links; `connections` counts the open ones and `accepted` all so far.
    """

    host = HOST

    def __init__(self, target: str | int) -> None:
        self._target = urlsplit(target if isinstance(target, str) else f"tcp://{HOST}:{target}")
        if self._target.hostname not in (HOST, "localhost") or not self._target.port:
            raise ValueError("A proxy's target must be on loopback and name its port.")
        self.port = free_port()
        self.accepted = 0
        self.forwarded = {"up": 0, "down": 0}
        self._links: list[_Link] = []
        self._delay = 0.0
        self._silent: set[str] = set()
        self._budget: int | None = None
        self._budget_direction: Direction = "both"
        self._closed = False
        self._selector = selectors.DefaultSelector()
        self._listener: socket.socket | None = None
        self._listen()
        self._commands: queue.SimpleQueue[tuple[Callable[[], object], Future]] = queue.SimpleQueue()
        self._bell, self._ringer = socket.socketpair()
        self._selector.register(self._bell, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._serve, name="test-proxy", daemon=True)
        self._thread.start()

    @property
    def url(self) -> str:
        address = self._target.netloc.rpartition(":")[0]
        return self._target._replace(netloc=f"{address}:{self.port}").geturl()

    @property
    def connections(self) -> int:
        return len(self._links)

    def cut(self, keep_server_side: bool = False) -> None:
        """Reset every open link; new ones are still accepted.

        With `keep_server_side` only the client is told, and the server holds a dead connection
        until its heartbeat fails, the next plain `cut` or `close`.
        """
        self._call(lambda: self._cut(keep_server_side))

    def cut_after(self, count: int, direction: Direction = "both") -> None:
        """Once: forward exactly `count` more bytes in `direction`, then cut every link."""

        def arm() -> None:
            self._budget, self._budget_direction = count, direction

        self._call(arm)

    def cut_twice(self, count: int) -> None:
        """Cut now, and again once `count` bytes of the new links are forwarded."""

        def cut() -> None:
            self._cut()
            self._budget, self._budget_direction = count, "both"

        self._call(cut)

    def refuse(self) -> None:
        """Refuse new connections. Open ones go on: follow with `cut` for an outage."""
        self._call(self._stop_listening)

    def accept(self) -> None:
        self._call(self._listen)

    def delay(self, seconds: float) -> None:
        """Add this latency in each direction; 0 removes it."""
        self._call(lambda: setattr(self, "_delay", seconds))

    def silence(self, direction: Direction = "both", new_links: bool = True) -> None:
        """Hold back all bytes and closes, with no reset. `new_links=False` spares later links."""
        directions = {"up", "down"} if direction == "both" else {direction}
        self._call(lambda: self._set_silence(directions, new_links))

    def resume(self) -> None:
        """End a silence, and deliver what it held back."""
        self._call(lambda: self._set_silence(set(), True))

    def close(self) -> None:
        if self._closed:
            return
        self._call(lambda: setattr(self, "_closed", True))
        self._thread.join()
        self._stop_listening()
        self._cut()
        for resource in (self._selector, self._bell, self._ringer):
            resource.close()
        release_port(self.port)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _call(self, command: Callable[[], object]) -> None:
        done: Future[object] = Future()
        self._commands.put((command, done))
        self._ringer.send(b"!")
        done.result(10)

    # The rest runs on the proxy's thread.

    def _serve(self) -> None:
        while not self._closed:
            ready = self._selector.select(self._next_timeout())
            for key, events in ready:
                if key.data and events & selectors.EVENT_READ:
                    self._read(key.data)
                elif key.fileobj is self._listener:
                    self._open_link()
            if any(key.fileobj is self._bell for key, _ in ready):
                self._obey()
            for link in list(self._links):
                self._advance(link)
            if self._budget == 0:
                self._budget = None
                self._cut(reset=False)  # A reset could discard the bytes just sent.

    def _obey(self) -> None:
        for _ in self._bell.recv(64):
            command, done = self._commands.get()
            try:
                done.set_result(command())
            except Exception as error:
                done.set_exception(error)

    def _next_timeout(self) -> float | None:
        due = [
            flow.chunks[0][0]
            for link in self._links
            for flow in link.flows
            if flow.chunks and not (flow.silent or flow.blocked)
        ]
        return max(0, min(due) - time.monotonic()) if due else None

    def _listen(self) -> None:
        if self._listener is None:
            self._listener = socket.create_server((HOST, self.port), backlog=1024)
            self._listener.setblocking(False)
            self._selector.register(self._listener, selectors.EVENT_READ)

    def _stop_listening(self) -> None:
        if self._listener is not None:
            self._selector.unregister(self._listener)
            self._listener.close()
            self._listener = None

    def _open_link(self) -> None:
        try:
            client, _ = self._listener.accept()
        except OSError:
            return
        try:
            server = socket.create_connection((HOST, self._target.port), timeout=5)
        except OSError:
            self._hang_up(client, reset=True)
        else:
            link = _Link(client, server)
            for flow in link.flows:
                flow.source.setblocking(False)
                with contextlib.suppress(OSError):
                    flow.source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                flow.silent = flow.direction in self._silent
            self._links.append(link)
        self.accepted += 1

    def _read(self, flow: _Flow) -> None:
        try:
            data = flow.source.recv(_CHUNK)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        # An empty chunk is the close, which waits its turn like any other.
        flow.chunks.append((time.monotonic() + self._delay, memoryview(data)))
        flow.held += len(data)
        flow.ended = not data

    def _advance(self, link: _Link) -> None:
        if not (self._write(link.up) and self._write(link.down)):
            self._drop(link, reset=False)
            return
        for flow, opposite in (link.flows, link.flows[::-1]):
            events = selectors.EVENT_WRITE if opposite.blocked else 0
            if not flow.ended and flow.held < _MOST_HELD:
                events |= selectors.EVENT_READ
            self._watch(flow.source, events, flow)

    def _write(self, flow: _Flow) -> bool:
        """Pass on what is due. Return whether the link is still open."""
        flow.blocked = False
        counted = self._budget is not None and self._budget_direction in (flow.direction, "both")
        while flow.chunks and not flow.silent and self._budget != 0:
            due, data = flow.chunks[0]
            if due > time.monotonic():
                break
            if not data:
                return False
            try:
                sent = flow.sink.send(data[: self._budget] if counted else data)
            except BlockingIOError:
                flow.blocked = True
                break
            except OSError:
                sent = len(data)  # The sink is gone; the opposite flow carries its close.
            else:
                self.forwarded[flow.direction] += sent
                if counted:
                    self._budget -= sent
            flow.held -= sent
            if sent < len(data):
                flow.chunks[0] = (due, data[sent:])
            else:
                flow.chunks.popleft()
        return True

    def _watch(self, end: socket.socket, events: int, flow: _Flow | None = None) -> None:
        if end.fileno() < 0:
            return
        key = self._selector.get_map().get(end.fileno())
        if key is None:
            if events:
                self._selector.register(end, events, flow)
        elif not events:
            self._selector.unregister(end)
        elif events != key.events:
            self._selector.modify(end, events, flow)

    def _set_silence(self, directions: set[str], new_links: bool) -> None:
        self._silent = directions if new_links else set()
        for link in self._links:
            for flow in link.flows:
                flow.silent = flow.direction in directions

    def _cut(self, keep_server_side: bool = False, reset: bool = True) -> None:
        for link in list(self._links):
            if keep_server_side:
                self._hang_up(link.up.source, reset)
                link.up.ended = True
                link.up.chunks.clear()
            else:
                self._drop(link, reset)

    def _drop(self, link: _Link, reset: bool) -> None:
        for flow in link.flows:
            self._hang_up(flow.source, reset)
        self._links.remove(link)

    def _hang_up(self, end: socket.socket, reset: bool) -> None:
        self._watch(end, 0)
        with contextlib.suppress(OSError):
            if reset:
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            else:
                end.shutdown(socket.SHUT_WR)
        end.close()
