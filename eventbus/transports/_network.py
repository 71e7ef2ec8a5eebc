"""Sockets for every transport: connecting to a broker's host, then bulk reads and writes."""

import errno
import os
import selectors
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias, TypeVar

from actors.ports import Outage, Refusal, Wait
from actors.supervision import Setback
from eventbus._broker import Broker, Endpoint
from eventbus._credentials import explain, ssl_context

T = TypeVar("T")
Chunk: TypeAlias = bytes | memoryview

BULK = 256 * 1024
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_SENDS_PER_TURN = 16
_Selector = getattr(selectors, "PollSelector", selectors.DefaultSelector)
_MIN_WAIT, _MAX_WAIT = 2.0, 10.0
_LIKELY_SECONDS = 120
"""A `connection_timeout` up to this was probably meant as seconds."""
_CERTIFICATE_ALERTS = ("CERTIFICATE", "UNKNOWN_CA", "HANDSHAKE_FAILURE", "ACCESS_DENIED")
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "UNKNOWN_PROTOCOL")
_OUT_OF_DATE = "Have it renewed, or correct this machine's clock."
_OTHER_NAME = "Put the certificate's name in the URL, or give it as Tls(server_name=...)."
_VERIFY_FIXES = {9: _OUT_OF_DATE, 10: _OUT_OF_DATE, 62: _OTHER_NAME, 64: _OTHER_NAME}
"""By OpenSSL's code: not yet valid, expired, for another host name, for another address."""


class Dialer:
    """Opens the sockets of one driver. After `abort` it never connects again."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._socket: socket.socket | None = None
        self._aborted = False
        self.timeout = min(max(2.0 * broker.heartbeat or _MAX_WAIT, _MIN_WAIT), _MAX_WAIT)
        """How long each step of connecting may take."""
        if broker._timeout_ms:
            self.timeout = broker._timeout_ms / 1000

    def first(self, attempt: Callable[[Endpoint], T]) -> T:
        """Try `attempt` on each host in order, and return its first result.

        If all fail, raise one `Setback` that names every cause: a refusal, if there was one.
        """
        setbacks: list[Setback] = []
        for endpoint in self._broker._endpoints:
            self._check_aborted()
            try:
                return attempt(endpoint)
            except Setback as setback:
                setbacks.append(setback)
            except OSError as error:
                setbacks.append(setback_for(error, endpoint))
        setbacks.sort(key=lambda setback: not isinstance(setback, Refusal))
        causes = list(dict.fromkeys(map(str, setbacks)))
        if 0 < (self._broker._timeout_ms or 0) <= _LIKELY_SECONDS:
            causes.append("The URL's connection_timeout is very short: it counts milliseconds.")
        setbacks[0].args = (" ".join(causes),)
        raise setbacks[0]

    def dial(self, endpoint: Endpoint) -> socket.socket:
        """Connect, with TLS if the URL asks for it. The socket blocks for at most `timeout`."""
        self._check_aborted()
        try:
            tls = self._broker.tls
            context = ssl_context(tls) if endpoint.secure else None
            name = tls.server_name if tls and tls.server_name else endpoint.host
            sock = self._connect(endpoint)
            try:
                sock.settimeout(self.timeout)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if context is not None:
                    self._socket = sock = context.wrap_socket(
                        sock, server_hostname=name, do_handshake_on_connect=False
                    )
                    self._check_aborted()
                    sock.do_handshake()
                self._check_aborted()
            except BaseException:
                sock.close()
                raise
        except OSError as error:
            raise setback_for(error, endpoint) from None
        return sock

    def abort(self) -> None:
        """From any thread: end what the latest socket waits for. Its owner still closes it."""
        self._aborted = True
        if (sock := self._socket) is not None:
            # An SSLSocket's own method would drop its TLS state under the thread that uses it.
            with suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)

    def _check_aborted(self) -> None:
        if self._aborted:
            raise Outage("Connecting was called off.")

    def _connect(self, endpoint: Endpoint) -> socket.socket:
        try:
            addresses = socket.getaddrinfo(endpoint.host, endpoint.port, type=socket.SOCK_STREAM)
        except UnicodeError:
            raise Refusal(f"{endpoint.label} has no valid host name. Correct the URL.") from None
        failure = OSError("the name has no address")
        for family, _, _, _, address in addresses:
            try:
                return self._connect_to(family, address)
            except OSError as error:
                failure = error
        raise failure

    def _connect_to(self, family: int, address: tuple[object, ...]) -> socket.socket:
        self._socket = sock = socket.socket(family, socket.SOCK_STREAM)
        try:
            sock.setblocking(False)
            code = sock.connect_ex(address)
            # Only now does a shutdown reach the socket, so an earlier abort must be seen here.
            self._check_aborted()
            if code in (errno.EINPROGRESS, errno.EWOULDBLOCK):
                with selectors.DefaultSelector() as selector:
                    selector.register(sock, selectors.EVENT_WRITE)
                    if not selector.select(self.timeout):
                        raise TimeoutError("timed out")
                code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if code:
                raise OSError(code, os.strerror(code))
            if sock.getsockname() == sock.getpeername():
                # Dialling a free local port for long enough connects a socket to itself.
                raise OSError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
        except BaseException:
            sock.close()
            raise
        return sock


def setback_for(error: OSError, endpoint: Endpoint) -> Setback:
    """Classify an error in connecting, or in the protocol's own handshake."""
    # Under TLS 1.3 a broker turns down a client's certificate only at the first read.
    reason = str(getattr(error, "reason", ""))
    cause = explain(error)
    if reason == "CERTIFICATE_VERIFY_FAILED":
        trust = "Give its authority as Tls(ca_cert=...)."
        fix = _VERIFY_FIXES.get(getattr(error, "verify_code", 0), trust)
        return Refusal(f"The certificate of {endpoint.label} is not trusted: {cause}. {fix}")
    # Python 3.11 has no `reason` for the first of these alerts.
    if "no application protocol" in cause or "UNRECOGNIZED_NAME" in reason:
        fix = "Check Tls(alpn=...) and Tls(server_name=...)."
        return Refusal(f"{endpoint.label} refused the TLS handshake: {cause}. {fix}")
    if any(alert in reason for alert in _CERTIFICATE_ALERTS):
        return Refusal(
            f"{endpoint.label} refused the TLS handshake: {cause}. It may want a client "
            "certificate that it trusts: Tls(client_cert=..., client_key=...)."
        )
    if reason in _NOT_TLS:
        return Refusal(f"{endpoint.label} does not speak TLS: {cause}. Check the scheme and port.")
    return Outage(f"Cannot connect to {endpoint.label}: {cause}.")


class ClosedByBroker(ConnectionResetError):
    """The broker closed the socket in good order."""


class SocketStream:
    """Reads and writes a socket in bulk without blocking. Raises `OSError` once it is lost."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.sock = sock
        self.unread = False
        """Whether the next read is due at once, even if the socket shows nothing."""
        self.unwritten: Chunk = b""
        """What the socket has yet to take. TLS insists that a write is retried with these bytes."""
        self._buffer = memoryview(b"")
        self._error: OSError | None = None

    def read(self) -> memoryview:
        """Return what has arrived, if anything, in a buffer that the next call overwrites."""
        buffer = self._buffer = self._buffer or memoryview(bytearray(BULK))
        return buffer[: self.drain(lambda size: self.sock.recv_into(buffer[size:]), BULK)]

    def drain(self, receive: Callable[[int], int], step: int) -> int:
        """Read until the socket is empty or `BULK` bytes have come, and return how many did.

        `receive` gets the count so far, reads up to `step` bytes, and returns how many it read.
        """
        # TLS and WebSockets give one record at a time, and may hold more than the socket shows.
        size, pending = 0, getattr(self.sock, "pending", None)
        try:
            while size < BULK and not self._error:
                if not (count := receive(size)):
                    raise ClosedByBroker("the broker hung up")
                size += count
                if count < step and not pending:
                    break
        except _WOULD_BLOCK:
            pass
        except OSError as error:
            self._error = error.with_traceback(None)
        if self._error and not size:  # What the broker sent before the error is returned first.
            failure, self._error = self._error, None
            raise failure
        self.unread = size >= BULK or self._error is not None or bool(pending and pending())
        return size

    def write(self, take: Callable[[], Chunk]) -> bool:
        """Send what `take` gives until it is empty or the socket is full. True if any was sent."""
        chunk = first = self.unwritten = self.unwritten or take()
        for _ in range(_SENDS_PER_TURN):
            if not chunk:
                break
            try:
                count = self.sock.send(chunk)
            except _WOULD_BLOCK:
                break
            chunk = self.unwritten = memoryview(chunk)[count:] if count < len(chunk) else take()
        return chunk is not first

    def block(self, wait: Wait) -> None:
        """Block on the socket, as the Connection actor does between turns."""
        with _Selector() as selector:
            if events := selectors.EVENT_READ * wait.read | selectors.EVENT_WRITE * wait.write:
                selector.register(self.sock, events)
            selector.select(wait.timeout)

    def close(self) -> None:
        """Close the socket, and drop what is unwritten."""
        self.sock.close()
        self.unwritten, self._buffer, self._error = b"", memoryview(b""), None


def lost(label: str, error: OSError) -> Outage:
    """The outage to raise over an error of a connected socket."""
    return Outage(f"Lost the connection to {label}: {explain(error)}.")


def silent(label: str, seconds: float) -> Outage:
    """The outage to raise over a missed heartbeat."""
    return Outage(f"{label} was silent for {seconds:g} s, two heartbeat periods.")
