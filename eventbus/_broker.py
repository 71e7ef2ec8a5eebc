"""`Broker`, which holds a broker's URL and options, and the registry of URL schemes."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, Literal, NamedTuple
from urllib.parse import quote, unquote

from actors.model import Message
from actors.ports import Transport
from eventbus._codecs import resolve
from eventbus._credentials import Secret, Tls, reveal
from eventbus._errors import EncodeError, raise_problems
from eventbus._topics import UNFIT, parse_topic
from eventbus._validation import caught, choice, suggest


class Scheme(NamedTuple):
    """Describes a URL scheme and its TLS variant. Each transport registers its own."""

    name: str
    port: int
    tls_name: str
    tls_port: int
    options: tuple[str, ...]
    """The `Broker` options that it takes, beside those that every scheme takes."""
    create: Callable[[Broker, str | None], Transport]
    """Imports the broker's library and makes the transport, given the bus's name."""
    conformance: Callable[[Broker, bool], Mapping[str, Any]] = lambda broker, has_store: {}
    """The fields of `testing.Features` that differ from their defaults."""
    problems: Callable[[Broker, Sequence[Url]], list[str]] = lambda broker, urls: []
    """Its own checks of a broker, whose options may still be of any type, and of its URLs."""
    path_has_segments: bool = False
    """If not, the path is one name, such as a virtual host, and a slash in it is shown as %2F."""
    foreign_queues: bool = True
    """Whether it can use a queue without declaring it, as `Queue(declare=False)` asks."""


SCHEMES: dict[str, Scheme] = {}
"""Each scheme under both of its names, in the order in which error messages list them."""


def register(scheme: Scheme) -> None:
    """Let `Broker` accept URLs of this scheme. `eventbus.transports` adds the built-in ones."""
    SCHEMES[scheme.name] = SCHEMES[scheme.tls_name] = scheme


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
        """The host that this URL names. Its scheme must be registered."""
        scheme = SCHEMES[self.scheme]
        host = f"[{self.host}]" if ":" in self.host else self.host
        path = "/" + quote(self.path, safe="/" if scheme.path_has_segments else "")
        label = f"{self.scheme}://{host}:{self.port}{path if self.path else ''}"
        return Endpoint(self.host, self.port, self.path, self.scheme != scheme.name, label)


def _parse_url(text: object, what: str) -> tuple[Url | None, list[str]]:
    """A URL's parts and its problems. No parts if a password could be taken for another part."""
    if not isinstance(text, str):
        kind = type(text).__name__
        return None, [f"{what} must be a str such as 'amqp://localhost', not {kind}."]
    found = _URL.fullmatch(text.strip())
    if found is None:
        starts = ", ".join(f"{scheme}://" for scheme in SCHEMES)
        return None, [f"{what} has no scheme. Start it with one of: {starts}."]
    name, authority, path, query, fragment = found.groups()
    name, default_port, problems = name.lower(), 0, []
    if scheme := SCHEMES.get(name):
        default_port = scheme.port if name == scheme.name else scheme.tls_port
    else:
        problems.append(f"{what} has the unknown scheme {name!r}. {suggest(name, SCHEMES)}")
    if fragment or "@" in path or "@" in query or not found[0].isprintable():
        problems.append(
            f"{what} has a character out of place. In a user name, password, path or option, "
            "percent-encode '/' as %2F, '?' as %3F, '#' as %23, '@' as %40 and control "
            "characters likewise; or pass username= and password=."
        )
        return None, problems
    login, _, address = authority.rpartition("@")
    username, colon, password = login.partition(":")
    host, port, address_problems = _parse_address(address, what)
    pairs = (pair.partition("=") for pair in query.split("&") if pair)
    url = Url(
        name,
        host,
        port or default_port,
        unquote(path[1:]),
        unquote(username) or None,
        unquote(password) if colon else None,
        tuple((unquote(option), unquote(value)) for option, _, value in pairs),
    )
    return url, problems + address_problems


def _parse_address(address: str, what: str) -> tuple[str, int | None, list[str]]:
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
            "any user:password@."
        )
        port = None
    return host.replace("%25", "%"), int(port) if port else None, problems


_CHOICES = {
    "topology": ("declare", "verify", "assume"),
    "queue_type": ("classic", "quorum"),
    "mqtt_version": ("5", "3.1.1"),
}
_RANGES = {
    "heartbeat": (0, 65535, "seconds"),
    "max_frame_size": (512, 2**31 - 1, "bytes"),
    "max_size": (1, 2**31 - 1, "bytes"),
}
_NAMES = ("exchange", "client_id")
_IN_QUERY = ("failover", *_RANGES, *_NAMES, *_CHOICES)


@dataclass(frozen=True)
class Will:
    """What an MQTT broker publishes if this bus vanishes. `data` is JSON, or bytes as they are."""

    topic: str
    data: object = None
    retain: bool = False
    persist: bool = True

    def __post_init__(self) -> None:
        self._encoded()

    def _encoded(self) -> Message:
        problems = [
            f"The will's {name} must be True or False."
            for name in ("retain", "persist")
            if not isinstance(getattr(self, name), bool)
        ]
        problems += caught(lambda: parse_topic(self.topic, "will's topic"))
        try:
            body, content_type = resolve("json").encode(self.data)
        except EncodeError as error:
            problems.append(f"The will cannot be sent. {error}")
        raise_problems(problems)
        topic = parse_topic(self.topic, "will's topic")
        return Message(topic, body, content_type, persist=self.persist, retain=self.retain)


@dataclass(frozen=True, repr=False)
class Broker:
    """A broker's URL and options. Plain options also work in the URL's query: `?heartbeat=2`.

    Two are equal if they mean the same, however they were written. Making one does no I/O, and
    raises one `ConfigError` that lists all that is wrong.
    """

    url: str = field(compare=False)
    _: KW_ONLY
    failover: Sequence[str] = field(default=(), compare=False)
    """Further hosts, in order of preference: URLs or `host:port`. They take the credentials and
    the path of `url`, unless they have their own."""
    username: str | Secret | None = None
    password: str | Secret | None = None
    tls: Tls | None = None
    heartbeat: int = 10
    """Seconds; 0 turns heartbeats off."""
    exchange: str = "events"
    topology: Literal["declare", "verify", "assume"] = "declare"
    queue_type: Literal["classic", "quorum"] = "classic"
    mqtt_version: Literal["5", "3.1.1"] = "5"
    client_id: str | None = None
    will: Will | None = field(default=None, compare=False)
    max_frame_size: int | None = None
    max_size: int = 16 * 1024 * 1024
    """The largest body, in bytes."""

    _scheme: str = field(init=False)
    _endpoints: tuple[Endpoint, ...] = field(init=False)
    _logins: tuple[tuple[str | Secret | None, str | Secret | None], ...] = field(init=False)
    _will: Message | None = field(init=False)

    def __post_init__(self) -> None:
        url, problems = _parse_url(self.url, "The broker's URL")
        self._normalise()
        if url is not None:
            problems += self._merge(url)
        problems += self._value_problems()
        if url is not None and url.scheme in SCHEMES:
            urls, failover_problems = self._with_failovers(url)
            problems += failover_problems + self._scheme_problems(urls)
        raise_problems(problems)
        assert url is not None
        logins = [(other.username or self.username, other.password) for other in urls]
        self._set("_scheme", url.scheme)
        self._set("_endpoints", tuple(other.endpoint() for other in urls))
        self._set("_logins", tuple((u, self.password if p is None else p) for u, p in logins))
        self._set("_will", self.will._encoded() if self.will else None)

    @property
    def _label(self) -> str:
        """The URL, with no secret."""
        return self._endpoints[0].label

    def _credentials(self, endpoint: Endpoint) -> tuple[str | None, str | None]:
        """The user name and password as they are now. Raises `Refusal` if one is missing."""
        username, password = self._logins[self._endpoints.index(endpoint)]
        return (
            None if username is None else reveal(username, "username"),
            None if password is None else reveal(password, "password"),
        )

    def __repr__(self) -> str:
        shown = {name: getattr(self, name) for name in _DEFAULTS if self._given(name)}
        if self.failover:
            shown["failover"] = tuple(endpoint.label for endpoint in self._endpoints[1:])
        for name in ("username", "password"):
            if isinstance(shown.get(name), str):
                shown[name] = "***"
        options = "".join(f", {name}={value!r}" for name, value in shown.items())
        return f"Broker({self._label!r}{options})"

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _given(self, name: str) -> bool:
        return bool(getattr(self, name) != _DEFAULTS[name])

    def _normalise(self) -> None:
        if isinstance(failover := self.failover, str | list):
            self._set("failover", (failover,) if isinstance(failover, str) else tuple(failover))
        version: object = self.mqtt_version
        if version == 5:
            self._set("mqtt_version", "5")
        for name in _RANGES:
            if isinstance(value := getattr(self, name), float) and value.is_integer():
                self._set(name, int(value))

    def _merge(self, url: Url) -> list[str]:
        """Take the credentials and options that are in the URL, and return their problems."""
        found: dict[str, object] = {"username": url.username, "password": url.password}
        problems = []
        for name, text in url.query:
            if name in ("username", "password", "tls", "will"):
                fix = f"Pass it as Broker(url, {name}=...)."
                problems.append(f"{name} cannot be in the URL's query. {fix}")
            elif name not in _IN_QUERY:
                fix = suggest(name, _IN_QUERY)
                problems.append(f"The URL has the unknown option {name!r}. {fix}")
            elif name in found:
                problems.append(f"The URL gives {name} twice. Keep one.")
            elif name == "failover":
                found[name] = tuple(text.split(","))
            else:
                number = name in _RANGES and text.isascii() and text.isdigit() and len(text) < 20
                found[name] = int(text) if number else text
        for name, value in found.items():
            if value is None:
                continue
            if self._given(name) and getattr(self, name) != value:
                problems.append(f"{name} is given both in the URL and as an argument. Keep one.")
            else:
                self._set(name, value)
        return problems

    def _value_problems(self) -> list[str]:
        problems = []
        for name, choices in _CHOICES.items():
            problems += choice(name, getattr(self, name), choices)
        for name, (least, most, unit) in _RANGES.items():
            value = getattr(self, name)
            if self._given(name) and not (type(value) is int and least <= value <= most):
                wanted = f"a whole number of {unit} from {least} to {most}"
                problems.append(f"{name} must be {wanted}, not {value!r}.")
        for name in _NAMES:
            value = getattr(self, name)
            fit = isinstance(value, str) and not UNFIT.search(value)
            if self._given(name) and not (fit and 0 < len(value.encode()) <= 255):
                problems.append(f"{name} must be 1 to 255 bytes of printable text, not {value!r}.")
        for name, kinds, wanted in (
            ("username", (str, Secret), "a str or a Secret"),
            ("password", (str, Secret), "a str or a Secret"),
            ("tls", (Tls,), "a Tls, such as Tls(ca_cert='ca.pem')"),
            ("will", (Will,), "a Will, such as Will('status.gone')"),
            ("failover", (tuple,), "a list of URLs or of 'host:port'"),
        ):
            if self._given(name) and not isinstance(value := getattr(self, name), kinds):
                problems.append(f"{name} must be {wanted}, not {type(value).__name__}.")
        return problems

    def _with_failovers(self, first: Url) -> tuple[list[Url], list[str]]:
        """The URLs of all hosts, in order, and the problems of those in `failover`."""
        urls, problems = [first], []
        for index, text in enumerate(self.failover if isinstance(self.failover, tuple) else ()):
            what = f"failover[{index}]"
            if isinstance(text, str) and "://" not in text:
                text = f"{first.scheme}://{text.strip()}"
            url, url_problems = _parse_url(text, what)
            problems += url_problems
            if url is None or url.scheme not in SCHEMES:
                continue
            if url.query:
                problems.append(f"{what} has options, but all hosts share them. Move them to url.")
            if SCHEMES[url.scheme] is SCHEMES[first.scheme]:
                urls.append(url._replace(path=url.path or first.path))
            else:
                problems.append(
                    f"{what} is {url.scheme}://, but the broker is {first.scheme}://. Use one "
                    "protocol, or give the bus a list of brokers."
                )
        return urls, problems

    def _scheme_problems(self, urls: Sequence[Url]) -> list[str]:
        scheme, problems = SCHEMES[urls[0].scheme], []
        for name in dict.fromkeys(name for other in SCHEMES.values() for name in other.options):
            if self._given(name) and name not in scheme.options:
                fit = ", ".join(other for other in SCHEMES if name in SCHEMES[other].options)
                problems.append(
                    f"{name} has no meaning for {urls[0].scheme}://, only for {fit}. Leave it out."
                )
        if self.tls is not None and any(url.scheme == scheme.name for url in urls):
            fix = f"Use {scheme.tls_name}://."
            problems.append(f"tls is given, but {scheme.name}:// is not encrypted. {fix}")
        return problems + scheme.problems(self, urls)


_DEFAULTS: dict[str, Any] = {f.name: f.default for f in fields(Broker) if f.init and f.kw_only}
