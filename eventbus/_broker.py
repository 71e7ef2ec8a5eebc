"""`Broker`, which holds a broker's URL and options, and the registry of URL schemes."""

from __future__ import annotations

import contextlib
import copy
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

from actors.model import Binding, Message
from actors.ports import Refusal, Transport
from eventbus._codecs import REFERENCE, Format, resolve
from eventbus._credentials import Secret, Tls, reveal
from eventbus._errors import EncodeError, raise_problems
from eventbus._topics import UNFIT, parse_topic
from eventbus._url import Url, parameter, parse_url, scheme_of, split_urls
from eventbus._validation import caught, choice, suggest, unquoted


class WireProtocol(NamedTuple):
    """How other clients speak to a broker, in AsyncAPI's terms."""

    name: str = ""
    """The protocol's name; empty if it is the same as the URL's scheme."""
    version: str = ""
    slashes: bool = False
    """Whether topics are spelled with slashes."""
    queue_topic: Callable[[str], str] = str
    """Gives the address that stands for a queue, from its name."""
    bindings: Callable[[Binding | str, Broker], Mapping[str, Any]] | None = None
    """Gives a channel's `bindings`, from a binding or a queue's name."""


class Scheme(NamedTuple):
    """Describes a URL scheme and its TLS variant. Each transport registers its own."""

    name: str
    port: int
    tls_name: str
    tls_port: int
    options: tuple[str, ...]
    """The `Broker` options that this scheme takes, beside those that every scheme takes."""
    create: Callable[[Broker, str | None], Transport]
    """Imports the broker's library and makes the transport, given the bus's name."""
    conformance: Callable[[Broker, bool], Mapping[str, Any]] = lambda broker, has_store: {}
    """The fields of `testing.Features` that differ from their defaults."""
    problems: Callable[[Broker, Sequence[Url]], list[str]] = lambda broker, urls: []
    """The scheme's own checks of a broker and its URLs. The options may still be of any type."""
    path_has_segments: bool = False
    """False if the path is one name, such as a virtual host, whose slashes are shown as %2F."""
    foreign_queues: bool = True
    """Whether the transport can use a queue without declaring it: `Queue(declare=False)`."""
    aliases: tuple[str, ...] = ()
    """Other clients' names for the scheme. An alias of several schemes is refused as ambiguous."""
    tls_aliases: tuple[str, ...] = ()
    passes_query: bool = False
    """Whether the parts of a query that are no options of `Broker` are sent to the broker."""
    parameters: tuple[str, ...] = ()
    """The query options that only this scheme's URLs may have."""
    translate: Callable[[Sequence[tuple[str, str]], bool], tuple[dict[str, object], list[str]]] = (
        lambda parameters, secure: ({}, [])
    )
    """Turns the values of `parameters` into attributes of a `Broker`, and lists their problems."""
    advice: Mapping[str, str] = {}
    """What to write in place of each option that only other clients take."""
    any_hosts: bool = False
    """Whether a URL may have no host, or several. If `port` is 0, no port is assumed."""
    names_file: bool = False
    """Whether a URL's path names a file."""
    has_transactions: bool = False
    """Whether a broker of this scheme can be a bus's `database`."""
    protocol: Callable[[Broker], WireProtocol] = lambda broker: WireProtocol()


SCHEMES: dict[str, Scheme] = {}
"""Each scheme under both of its names, in the order in which error messages list them."""


FINDERS: list[Callable[[str], Scheme | None]] = []
"""Functions that look for a plugin, called when a URL's scheme is not registered."""


def register(scheme: Scheme) -> None:
    """Let `Broker` accept URLs of this scheme. `eventbus.transports` adds the built-in ones."""
    SCHEMES[scheme.name] = SCHEMES[scheme.tls_name] = scheme


class Endpoint(NamedTuple):
    """One host of a broker."""

    host: str
    port: int
    path: str
    """Percent-decoded, without the leading slash."""
    secure: bool
    label: str
    """The host's URL, with no secret."""


def _endpoint(url: Url) -> Endpoint:
    scheme = SCHEMES[url.scheme]
    secure = url.scheme != scheme.name
    port = url.port or (scheme.tls_port if secure else scheme.port)
    host = f"[{url.host}]" if re.fullmatch(r"[\da-fA-F.]*:[^,]*:[^,\]]*", url.host) else url.host
    path = url.path
    if path and scheme.names_file:
        path = os.path.abspath(os.path.expanduser(path))
    shown = "/" + quote(path, safe="/" if scheme.path_has_segments else "")
    label = f"{url.scheme}://{host}{f':{port}' * bool(port)}{shown * bool(path)}"
    return Endpoint(url.host, port, path, secure, label)


def _spellings() -> dict[str, list[str]]:
    """Each way to write a scheme, with the registered names that it can stand for."""
    found: dict[str, list[str]] = {}
    for name, scheme in SCHEMES.items():
        for alias in scheme.aliases if name == scheme.name else scheme.tls_aliases:
            found.setdefault(alias, []).append(name)
    return found | {name: [name] for name in SCHEMES}


def _read_url(text: object, what: str) -> tuple[Url | None, list[str]]:
    """Parse a URL and list its problems. A scheme's alias becomes its registered name."""
    written = scheme_of(text)
    if written is not None and written not in _spellings():
        for plugin in filter(None, (find(written) for find in FINDERS)):
            register(plugin)
    any_hosts = any(SCHEMES[name].any_hosts for name in _spellings().get(written or "", ()))
    url, problems = parse_url(text, what, SCHEMES, any_hosts=any_hosts)
    if url is None:
        return None, problems
    match _spellings().get(url.scheme):
        case [name]:
            return url._replace(scheme=name), problems
        case None:
            cause = f"has the unknown scheme {url.scheme!r}. {suggest(url.scheme, SCHEMES)}"
        case names:
            fix = f"Write the one that the broker speaks: {', '.join(f'{n}://' for n in names)}."
            cause = f"starts with {url.scheme}://, which does not tell the protocol. {fix}"
    return url, [f"{what} {cause}", *problems]


class NotGiven(str):
    """A default string, which `isinstance` can tell from the same value given by the caller."""


_CLASSIC: Any = NotGiven("classic")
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
_NAMES = ("exchange", "client_id", "private_prefix")
_IN_QUERY = ("failover", *_RANGES, *_NAMES, *_CHOICES)


def _passed_on(url: Url) -> tuple[str, ...]:
    """The parts of a URL's query that are meant for the broker."""
    passes = url.scheme in SCHEMES and SCHEMES[url.scheme].passes_query
    return tuple(part for part in url.query if passes and parameter(part)[0] not in _IN_QUERY)


@dataclass(frozen=True)
class Will:
    """What an MQTT broker publishes if this bus vanishes.

    `data` is encoded by the bus's codec, or as JSON if that cannot take it. Bytes go as they are.
    """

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
    raises one `ConfigError` that lists all that is wrong. URLs that follow the first after a
    semicolon are its `failover`.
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
    queue_type: Literal["classic", "quorum"] = _CLASSIC
    mqtt_version: Literal["5", "3.1.1"] = "5"
    client_id: str | None = None
    will: Will | None = field(default=None, compare=False)
    private_prefix: str = "$eventbus"
    """On MQTT, the topic under which the bus keeps its locks, dead letters and replies."""
    max_frame_size: int | None = None
    max_size: int = 16 * 1024 * 1024
    """The largest body, in bytes."""

    _scheme: str = field(init=False)
    _endpoints: tuple[Endpoint, ...] = field(init=False)
    _logins: tuple[tuple[str | Secret | None, str | Secret | None], ...] = field(init=False)
    _queries: tuple[str, ...] = field(init=False)
    """For each endpoint, the query that is sent to it. It may hold a token, so it never shows."""
    _will: Message | None = field(init=False)
    _wrap_will: Callable[[Message], Message] | None = field(init=False, default=None, compare=False)
    # Only a URL can set these, through its scheme's `translate`.
    _timeout_ms: int | None = field(init=False, default=None)
    _channel_max: int | None = field(init=False, default=None)
    _mechanisms: tuple[str, ...] = field(init=False, default=())

    def __post_init__(self) -> None:
        first, *others = split_urls(self.url, _spellings())
        url, problems = _read_url(first, "The broker's URL")
        self._normalise()
        if url is not None:
            problems += self._merge(url, tuple(others))
        problems += self._value_problems()
        if url is not None and url.scheme in SCHEMES:
            urls, failover_problems = self._with_failovers(url)
            problems += failover_problems + self._scheme_problems(urls)
        raise_problems(problems)
        assert url is not None
        logins = [(other.username or self.username, other.password) for other in urls]
        self._set("_scheme", url.scheme)
        self._set("_endpoints", tuple(map(_endpoint, urls)))
        self._set("_queries", tuple("&".join(_passed_on(one) or _passed_on(url)) for one in urls))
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

    def _url(self, endpoint: Endpoint) -> str:
        """An endpoint's whole URL, with its credentials as they are now. Raises `Refusal`."""
        username, password = self._credentials(endpoint)
        login = quote(username or "", "") + ("" if password is None else f":{quote(password, '')}")
        query = self._queries[self._endpoints.index(endpoint)]
        url = endpoint.label.replace("://", f"://{login}@", 1) if login else endpoint.label
        return f"{url}?{query}" if query else url

    def _without_secrets(self, text: str) -> str:
        """A library's error as one line, without the passwords and the queries of the URLs."""
        secrets = [*self._queries]
        for endpoint, query in zip(self._endpoints, self._queries, strict=True):
            options = map(parameter, query.split("&"))
            secrets += [value for name, value in options if re.search("pass|token|secret", name)]
            with contextlib.suppress(Refusal):
                secrets.append(self._credentials(endpoint)[1] or "")
        for secret in filter(None, secrets):
            text = text.replace(secret, "***").replace(quote(secret, ""), "***")
        return " ".join(text.split())

    def _login_hint(self, endpoint: Endpoint) -> str:
        """What to add to a refused login's message, if the credentials look badly pasted."""
        login = zip(("user name", "password"), self._credentials(endpoint), strict=True)
        return "".join(
            f" The {name} is sent as given, with the quotes, spaces or line break around it."
            for name, text in login
            if text and unquoted(text) != text
        )

    def _with_codec(self, codec: Format, bus_name: str | None) -> Broker:
        """This broker, with its will encoded by the bus's codec. That may run a user's code."""
        if self.will is None or self._will is None or codec.content_type == REFERENCE:
            return self
        try:
            body, content_type = codec.encode(self.will.data)
        except EncodeError:
            return self
        bound = copy.copy(self)
        bound._set("_will", self._will._replace(body=body, content_type=content_type))
        if wrap := codec.wrap:
            bound._set(
                "_wrap_will", lambda will: wrap(will._replace(id=os.urandom(16).hex()), bus_name)
            )
        return bound

    def _without_access(self) -> Broker:
        """This broker with no credential or will, for a bus that only checks and encodes events."""
        bare, count = copy.copy(self), len(self._endpoints)
        for name in ("username", "password", "tls", "will", "_will", "_wrap_will"):
            bare._set(name, None)
        bare._set("url", self._label)
        bare._set("failover", ())
        bare._set("_logins", ((None, None),) * count)
        bare._set("_queries", ("",) * count)
        return bare

    def _next_will(self) -> Message | None:
        """The will for a new connection. An envelope gets a new id, so as to be no duplicate."""
        return self._wrap_will(self._will) if self._will and self._wrap_will else self._will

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

    def _merge(self, url: Url, failover: tuple[object, ...]) -> list[str]:
        """Take the credentials and options that are in the URL, and return their problems."""
        found: dict[str, object] = {"failover": failover} if failover else {}
        scheme, passed = SCHEMES.get(url.scheme), _passed_on(url)
        further, advice = (scheme.parameters, scheme.advice) if scheme else ((), {})
        parameters, problems = [parameter(part) for part in url.query if part not in passed], []
        for name, text in parameters:
            if name in further or not (scheme or name in _IN_QUERY):
                continue
            if name in ("username", "password", "tls", "will"):
                fix = f"Pass it as Broker(url, {name}=...)."
                problems.append(f"{name} cannot be in the URL's query. {fix}")
            elif name not in _IN_QUERY:
                fix = advice.get(name) or suggest(name, (*_IN_QUERY, *further))
                problems.append(f"The URL has the unknown option {name!r}. {fix}")
            elif name in found:
                problems.append(f"The URL gives {name} twice. Keep one.")
            elif name == "failover":
                found[name] = tuple(text.split(","))
            else:
                number = name in _RANGES and text.isascii() and text.isdigit() and len(text) < 20
                found[name] = int(text) if number else text
        if scheme is not None:
            own = [pair for pair in parameters if pair[0] in further]
            translated, own_problems = scheme.translate(own, url.scheme != scheme.name)
            twice = [name for name in translated if name in found]
            problems += own_problems + [f"The URL gives {name} twice. Keep one." for name in twice]
            found |= translated
        for name, value in (found | {"username": url.username, "password": url.password}).items():
            if value is None:
                continue
            if name in _DEFAULTS and self._given(name) and getattr(self, name) != value:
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
        given = self.failover if isinstance(self.failover, tuple) else ()
        texts = [text for one in given for text in split_urls(one, _spellings())]
        for index, text in enumerate(texts):
            what = f"failover[{index}]"
            if isinstance(text, str) and "://" not in text:
                text = f"{first.scheme}://{text}"
            url, url_problems = _read_url(text, what)
            problems += url_problems
            if url is None or url.scheme not in SCHEMES:
                continue
            if set(url.query) - {*first.query, *_passed_on(url)}:
                fix = "Move them to the first URL."
                problems.append(f"{what} has options, but all hosts share them. {fix}")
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
        plain = any(url.scheme != scheme.tls_name for url in urls)
        if self.tls is not None and plain:
            fix = f"Use {scheme.tls_name}://."
            problems.append(f"tls is given, but {scheme.name}:// is not encrypted. {fix}")
        return problems + scheme.problems(self, urls)


_DEFAULTS: dict[str, Any] = {f.name: f.default for f in fields(Broker) if f.init and f.kw_only}
