"""`Broker`: where a broker is, read from a URL and options, and how to talk to it."""

from __future__ import annotations

import re
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal, NamedTuple
from urllib.parse import quote, unquote

from actors.model import Message
from eventbus._codecs import resolve
from eventbus._credentials import Secret, Tls, reveal
from eventbus._errors import ConfigError, EncodeError, raise_problems
from eventbus._topics import UNFIT, parse_topic
from eventbus._validation import suggest

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence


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


__all__ = ["Broker", "Endpoint", "Will"]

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
_ONLY_FOR = {
    "exchange": ("amqp", "amqp1"),
    "topology": ("amqp", "amqp1"),
    "max_frame_size": ("amqp", "amqp1"),
    "queue_type": ("amqp",),
    "mqtt_version": ("mqtt", "ws"),
    "client_id": ("mqtt", "ws"),
    "will": ("mqtt", "ws"),
}
_LEAST_AMQP_FRAME = 8192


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
        try:
            topic = parse_topic(self.topic, "will's topic")
        except ConfigError as error:
            problems += error.problems
        try:
            body, content_type = resolve("json").encode(self.data)
        except EncodeError as error:
            problems.append(f"The will cannot be sent. {error}")
        raise_problems(problems)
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
        problems: list[str] = []
        url = parse_url(self.url, "The broker's URL", problems)
        self._normalise()
        if url is not None:
            problems += self._merge(url)
        problems += self._value_problems()
        if url is not None and url.scheme in SCHEMES:
            urls = [url, *self._failovers(url, problems)]
            problems += self._scheme_problems(urls)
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
        failover: object = self.failover
        if isinstance(failover, str | list):
            self._set("failover", (failover,) if isinstance(failover, str) else tuple(failover))
        version: object = self.mqtt_version
        if version == 5:
            self._set("mqtt_version", "5")
        for name in _RANGES:
            value = getattr(self, name)
            if isinstance(value, float) and value.is_integer():
                self._set(name, int(value))

    def _merge(self, url: Url) -> Iterator[str]:
        """Take the credentials and options that are in the URL."""
        found: dict[str, object] = {"username": url.username, "password": url.password}
        for name, text in url.query:
            if name in ("username", "password", "tls", "will"):
                yield f"{name} cannot be in the URL's query. Pass it as Broker(url, {name}=...)."
            elif name not in _IN_QUERY:
                yield f"The URL has the unknown option {name!r}. {suggest(name, _IN_QUERY)}"
            elif name in found:
                yield f"The URL gives {name} twice. Keep one."
            elif name == "failover":
                found[name] = tuple(text.split(","))
            else:
                number = name in _RANGES and text.isascii() and text.isdigit() and len(text) < 20
                found[name] = int(text) if number else text
        for name, value in found.items():
            if value is None:
                continue
            if self._given(name) and getattr(self, name) != value:
                yield f"{name} is given both in the URL and as an argument. Keep one."
            else:
                self._set(name, value)

    def _value_problems(self) -> Iterator[str]:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                yield f"{name} cannot be {value!r}. {suggest(value, choices)}"
        for name, (least, most, unit) in _RANGES.items():
            value = getattr(self, name)
            if self._given(name) and not (type(value) is int and least <= value <= most):
                yield (
                    f"{name} must be a whole number of {unit} from {least} to {most}, "
                    f"not {value!r}."
                )
        for name in _NAMES:
            value = getattr(self, name)
            fit = isinstance(value, str) and not UNFIT.search(value)
            if self._given(name) and not (fit and 0 < len(value.encode()) <= 255):
                yield f"{name} must be 1 to 255 bytes of printable text, not {value!r}."
        for name, kinds, wanted in (
            ("username", (str, Secret), "a str or a Secret"),
            ("password", (str, Secret), "a str or a Secret"),
            ("tls", (Tls,), "a Tls, such as Tls(ca_cert='ca.pem')"),
            ("will", (Will,), "a Will, such as Will('status.gone')"),
            ("failover", (tuple,), "a list of URLs or of 'host:port'"),
        ):
            if self._given(name) and not isinstance(value := getattr(self, name), kinds):
                yield f"{name} must be {wanted}, not {type(value).__name__}."

    def _failovers(self, first: Url, problems: list[str]) -> Iterator[Url]:
        for index, text in enumerate(self.failover if isinstance(self.failover, tuple) else ()):
            what = f"failover[{index}]"
            if isinstance(text, str) and "://" not in text:
                text = f"{first.scheme}://{text.strip()}"
            url = parse_url(text, what, problems)
            if url is None or url.scheme not in SCHEMES:
                continue
            if url.query:
                problems.append(f"{what} has options, but all hosts share them. Move them to url.")
            if SCHEMES[url.scheme].plain != SCHEMES[first.scheme].plain:
                problems.append(
                    f"{what} is {url.scheme}://, but the broker is {first.scheme}://. Use one "
                    "protocol, or give the bus a list of brokers."
                )
            else:
                yield url._replace(path=url.path or first.path)

    def _scheme_problems(self, urls: Sequence[Url]) -> Iterator[str]:
        scheme = urls[0].scheme
        plain = SCHEMES[scheme].plain
        for name, schemes in _ONLY_FOR.items():
            if self._given(name) and plain not in schemes:
                fit = ", ".join(other for other in SCHEMES if SCHEMES[other].plain in schemes)
                yield f"{name} has no meaning for {scheme}://, only for {fit}. Leave it out."
        if self.tls is not None and any(url.scheme == plain for url in urls):
            yield f"tls is given, but {plain}:// is not encrypted. Use {plain}s://."
        if plain == "mqtt" and any(url.path for url in urls):
            yield f"{scheme}:// takes no path. Remove it, or use ws:// for WebSockets."
        frame = self.max_frame_size
        if plain == "amqp" and isinstance(frame, int) and frame < _LEAST_AMQP_FRAME:
            yield f"RabbitMQ refuses a max_frame_size under {_LEAST_AMQP_FRAME}. Raise it."


_DEFAULTS: dict[str, Any] = {f.name: f.default for f in fields(Broker) if f.init and f.kw_only}
