"""Opening a socket to one of a broker's hosts, for every transport."""

from __future__ import annotations

import errno
import os
import selectors
import socket
from typing import TYPE_CHECKING, TypeVar

from actors.ports import Outage, Refusal
from actors.supervision import Setback
from eventbus._brokers._tls import explain, ssl_context

if TYPE_CHECKING:
    from collections.abc import Callable

    from eventbus._brokers._broker import Broker, Endpoint

T = TypeVar("T")

_LONGEST_WAIT = 10.0
_SHORTEST_WAIT = 2.0
_CERTIFICATE_ALERTS = ("CERTIFICATE", "UNKNOWN_CA", "HANDSHAKE_FAILURE", "ACCESS_DENIED")
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "UNKNOWN_PROTOCOL")


class Dialer:
    """Dials for one driver. After `abort` it never connects again."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._socket: socket.socket | None = None
        self._aborted = False
        timeout = 2.0 * broker.heartbeat or _LONGEST_WAIT
        self.timeout = min(max(timeout, _SHORTEST_WAIT), _LONGEST_WAIT)
        """How long each step of connecting may take."""

    def first(self, attempt: Callable[[Endpoint], T]) -> T:
        """The result for the first host at which `attempt` raises no `Setback` or `OSError`.

        If all fail, a refusal tells more than an outage, and its text names every cause.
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
        setbacks[0].args = (" ".join(dict.fromkeys(map(str, setbacks))),)
        raise setbacks[0]

    def dial(self, endpoint: Endpoint) -> socket.socket:
        """A connected socket that blocks for at most `timeout`, with TLS done if it is secure."""
        self._check_aborted()
        try:
            context = ssl_context(self._broker.tls) if endpoint.secure else None
            sock = self._connect(endpoint)
            try:
                sock.settimeout(self.timeout)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if context is not None:
                    self._socket = sock = context.wrap_socket(
                        sock, server_hostname=endpoint.host, do_handshake_on_connect=False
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
            try:
                # An SSLSocket's own method would drop its TLS state under the thread that uses it.
                socket.socket.shutdown(sock, socket.SHUT_RDWR)
            except OSError:
                pass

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
    """What an error while connecting means.

    Under TLS 1.3 a broker turns down a client's certificate only at the first read, so this also
    serves for the protocol's own handshake.
    """
    reason = str(getattr(error, "reason", ""))
    cause = explain(error)
    if reason == "CERTIFICATE_VERIFY_FAILED":
        return Refusal(
            f"The certificate of {endpoint.label} is not trusted: {cause}. Check the host name "
            "in the URL, and give its authority as Tls(ca_cert=...)."
        )
    if any(alert in reason for alert in _CERTIFICATE_ALERTS):
        return Refusal(
            f"{endpoint.label} refused the TLS handshake: {cause}. It may want a client "
            "certificate that it trusts: Tls(client_cert=..., client_key=...)."
        )
    if reason in _NOT_TLS:
        return Refusal(f"{endpoint.label} does not speak TLS: {cause}. Check the scheme and port.")
    return Outage(f"Cannot connect to {endpoint.label}: {cause}.")
