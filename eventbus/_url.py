"""Splits a broker's URL into its parts. No error repeats a part that could be a secret."""

import re
from collections.abc import Collection
from typing import NamedTuple
from urllib.parse import unquote

from eventbus._validation import unquoted

_SCHEME = r"[A-Za-z][\w+.-]{0,31}"
_URL = re.compile(rf"({_SCHEME})://([^/?#]*)([^?#]*)\??([^#]*)(#.*)?", re.DOTALL)
_HOST = re.compile(r"(?:\[([0-9A-Fa-f:.]+(?:%[\w.-]+)?)\]|([\w.-]*))(?::(.*))?")


class Url(NamedTuple):
    """The parts of a URL, decoded."""

    scheme: str
    host: str
    port: int
    """The port, or 0 if the URL has none."""
    path: str
    username: str | None
    password: str | None
    query: tuple[str, ...]
    """Each `name=value` as it was written, since a signature may cover its spelling."""


def parameter(text: str) -> tuple[str, str]:
    """The decoded name and value of one part of a query."""
    name, _, value = text.partition("=")
    return unquote(name), unquote(value)


def split_urls(text: object, schemes: Collection[str]) -> list[object]:
    """The URLs in a text that joins several by semicolons, as kombu does, or by commas."""
    if not isinstance(text, str):
        return [text]
    separator = ";" if "?" in text else "[;,]"  # In a query, a comma belongs to `failover`.
    starts = "|".join(map(re.escape, schemes))
    *others, last = re.split(rf"(?i){separator}\s*(?=(?:{starts})://)", unquoted(text))
    return [*others, last.rstrip(";") if others else last]


def scheme_of(text: object) -> str | None:
    """The scheme with which a URL begins, in lower case."""
    found = _URL.match(text.strip()) if isinstance(text, str) else None
    return found and found[1].lower()


def parse_url(
    text: object, what: str, schemes: Collection[str], *, any_hosts: bool = False
) -> tuple[Url | None, list[str]]:
    """Parse a URL and list its problems. No `Url` is given if a password could be misread.

    With `any_hosts` it may have no host, a socket's folder, or several hosts with commas.
    """
    if not isinstance(text, str):
        kind = type(text).__name__
        return None, [f"{what} must be a str such as 'amqp://localhost', not {kind}."]
    found = _URL.fullmatch(text.strip())
    if found is None:
        starts = ", ".join(f"{scheme}://" for scheme in schemes)
        return None, [f"{what} has no scheme. Start it with one of: {starts}."]
    scheme, authority, path, query, fragment = found.groups()
    if re.search(f"[;,] *{_SCHEME}://", authority + path):
        return None, [f"{what} is followed by a URL of an unknown scheme. Give all hosts one."]
    if (
        fragment
        or ("@" in path and (authority or not any_hosts))
        or "@" in query
        or not found[0].isprintable()
    ):
        return None, [
            f"{what} has a character out of place. In a user name, password, path or option, "
            "percent-encode '/' as %2F, '?' as %3F, '#' as %23, '@' as %40 and control "
            "characters likewise; or pass username= and password=."
        ]
    login, _, address = authority.rpartition("@")
    username, colon, password = login.partition(":")
    host, port, problems = (_parse_hosts if any_hosts else _parse_address)(address, what)
    url = Url(
        scheme.lower(),
        host,
        port,
        unquote(path[1:]),
        unquote(username) or None,
        unquote(password) if colon else None,
        tuple(filter(None, query.split("&"))),
    )
    return url, problems


def _parse_hosts(address: str, what: str) -> tuple[str, int, list[str]]:
    """Parse a list of hosts. Anything but a single host and port is kept as it was written."""
    named = [one for one in address.split(",") if not re.fullmatch(r"(?i)(%2F[^:]*)?(:\d+)?", one)]
    if named == [address]:
        return _parse_address(address, what)
    return address, 0, [problem for one in named for problem in _parse_address(one, what)[2]]


def _parse_address(address: str, what: str) -> tuple[str, int, list[str]]:
    found = _HOST.fullmatch(address)
    host, port = (found[1] or found[2].lower(), found[3]) if found else ("", None)
    problems = []
    if not all(0 < len(label) < 64 for label in host.removesuffix(".").split(".")):
        problems.append(
            f"{what} has no valid host. Give one name or address, such as 'localhost' or "
            "'[::1]', and any others in failover=."
        )
    if port is not None and not (re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 65536):
        problems.append(
            f"{what} has no valid port. Write host:port with a number from 1 to 65535, after "
            "any user:password@, and any further hosts in failover=."
        )
        port = None
    return host.replace("%25", "%"), int(port or 0), problems
