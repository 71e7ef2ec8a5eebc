"""Reading a broker's URL. Any part of a malformed one may be a password, so none is repeated."""

from __future__ import annotations

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from eventbus._wording import suggest


class Scheme(NamedTuple):
    """What a URL's scheme stands for."""

    plain: str
    """The same scheme without TLS."""
    port: int


SCHEMES = {
    "amqp": Scheme("amqp", 5672),
    "amqps": Scheme("amqp", 5671),
    "mqtt": Scheme("mqtt", 1883),
    "mqtts": Scheme("mqtt", 8883),
    "ws": Scheme("ws", 80),
    "wss": Scheme("ws", 443),
    "amqp1": Scheme("amqp1", 5672),
    "amqp1s": Scheme("amqp1", 5671),
}
_URL = re.compile(r"([A-Za-z][\w+.-]{0,15})://([^/?#]*)([^?#]*)\??([^#]*)(#.*)?", re.DOTALL)
_HOST = re.compile(r"(?:\[([0-9A-Fa-f:.]+(?:%[\w.-]+)?)\]|([\w.-]*))(?::(.*))?")


class Endpoint(NamedTuple):
    """One host of a broker."""

    host: str
    port: int
    path: str
    """Percent-decoded, without the leading slash."""
    secure: bool
    label: str
    """Its URL, with no secret."""


class Url(NamedTuple):
    """The parts of a URL, decoded."""

    scheme: str
    host: str
    port: int
    path: str
    username: str | None
    password: str | None
    query: tuple[tuple[str, str], ...]

    def endpoint(self) -> Endpoint:
        """Where it leads."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        path = "/" + quote(self.path, safe="" if "amqp" in self.scheme else "/")
        label = f"{self.scheme}://{host}:{self.port}{path if self.path else ''}"
        secure = SCHEMES[self.scheme].plain != self.scheme
        return Endpoint(self.host, self.port, self.path, secure, label)


def parse_url(text: object, what: str, problems: list[str]) -> Url | None:
    """Take a URL apart as far as that is safe, and add what is wrong with it to `problems`."""
    if not isinstance(text, str):
        problems.append(
            f"{what} must be a str such as 'amqp://localhost', not {type(text).__name__}."
        )
        return None
    found = _URL.fullmatch(text.strip())
    if found is None:
        starts = ", ".join(f"{scheme}://" for scheme in SCHEMES)
        problems.append(f"{what} has no scheme. Start it with one of: {starts}.")
        return None
    scheme, authority, path, query, fragment = found.groups()
    scheme = scheme.lower()
    if scheme not in SCHEMES:
        problems.append(f"{what} has the unknown scheme {scheme!r}. {suggest(scheme, SCHEMES)}")
    if fragment or "@" in path or "@" in query or not found[0].isprintable():
        problems.append(
            f"{what} has a character out of place. In a user name, password, path or option, "
            "percent-encode '/' as %2F, '?' as %3F, '#' as %23, '@' as %40 and control "
            "characters likewise; or pass username= and password=."
        )
        return None
    login, _, address = authority.rpartition("@")
    username, colon, password = login.partition(":")
    host, port = _address(address, what, problems)
    pairs = (pair.partition("=") for pair in query.split("&") if pair)
    return Url(
        scheme,
        host,
        port or (SCHEMES[scheme].port if scheme in SCHEMES else 0),
        unquote(path[1:]),
        unquote(username) or None,
        unquote(password) if colon else None,
        tuple((unquote(name), unquote(value)) for name, _, value in pairs),
    )


def _address(address: str, what: str, problems: list[str]) -> tuple[str, int | None]:
    found = _HOST.fullmatch(address)
    host = (found[1] or found[2].lower()) if found else ""
    if not host or not all(0 < len(label) < 64 for label in host.removesuffix(".").split(".")):
        problems.append(
            f"{what} has no valid host. Give one name or address, such as 'localhost' or "
            "'[::1]', and any others in failover=."
        )
    port = found[3] if found else None
    if port is not None and not (re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 65536):
        problems.append(
            f"{what} has no valid port. Write host:port with a number from 1 to 65535, after "
            "any user:password@."
        )
        port = None
    return host.replace("%25", "%"), int(port) if port else None
