"""A bus that is described in a TOML file: loading it, building it and reloading it."""

import contextlib
import json
import math
import os
import re
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import fields, replace
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from actors.promise import Promise
from eventbus import _validation as checks
from eventbus._addresses import Group, Queue
from eventbus._broker import Broker, Will
from eventbus._credentials import Secret, Tls, absolute_path
from eventbus._errors import BusError, ConfigError, raise_problems
from eventbus._runtime import Core
from eventbus._runtime.brokers import BrokerRegistry, brokers_of
from eventbus._runtime.queues import QueueRegistry
from eventbus._validation import caught, suggest
from eventbus.bridges import Address, Connector, Forwarder, _rules
from eventbus.bridges._rules import INVALID, at, place_of
from eventbus.storage import Store
from eventbus.telemetry import Telemetry

B = TypeVar("B", bound="ConfigurableBus")


class ConfigurableBus(Protocol):
    """What applying a file needs of a `Bus`, which is a layer above this module."""

    _core: Core

    def configure(self, *, connectors: Any = None, forwarders: Any = None) -> None: ...

    def declare(self, *addresses: Queue | Group) -> None: ...


_FIXED = ("name", "broker", "store", "listen", "codec", "max_pending", "confirm")
_SECTIONS = ("connectors", "queues", "groups", "forwarders")
_CODECS = ("json", "msgpack", "text", "bytes", "cloudevents")
_BROKER = tuple(one.name for one in fields(Broker) if one.init)
_TLS = tuple(one.name for one in fields(Tls) if one.name != "context")
_KEYWORDS = ("confirm", "codec", "direction", "topology", "queue_type", "unroutable", "expose")
"""The keys whose values are fixed words, which may be written in any case."""
_KINDS = {str: "text", dict: "a table", list: "a list", bool: "true or false", int: "a number"}

_MAX_BYTES = 4 << 20
_MAX_PARTS = 256
"""The most parts of a dotted key, for which tomllib takes quadratic time. No topic has as many."""
_PART = r"""\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DOTTED = re.compile(f"(?:{_PART}){{1,{_MAX_PARTS - 1}}}+({_PART})?")


class Settings(NamedTuple):
    """The checked settings of a file."""

    name: str | None = None
    broker: tuple[Broker, ...] = ()
    store: Store | None = None
    listen: tuple[str, int] | None = None
    codec: str = "json"
    max_pending: int = 10_000
    confirm: Literal["all", "any"] = "all"
    connectors: tuple[Connector, ...] = ()
    queues: tuple[Queue, ...] = ()
    groups: tuple[Group, ...] = ()
    forwarders: tuple[Forwarder, ...] = ()

    def store_warnings(self) -> list[str]:
        """A warning for each queue in which events wait for a forwarder in memory alone."""
        exposed = [one for connector in self.connectors for one in _rules.exposures(connector)]
        names = [one.local.name for one in self.forwarders]
        names += (
            f"{self.name or 'eventbus'}.{one.name}" for one in exposed if one.direction == "out"
        )
        return [
            f"{name!r} is an in-process queue that forwards with no store, so the events that wait "
            'in it are lost when the process ends. Add store = "events.db", or a broker.'
            for name in dict.fromkeys(names)
            if not self.broker and self.store is None
        ]

    @property
    def declared(self) -> dict[str, Queue | Group]:
        """The file's queues and groups, by name."""
        return {one.name: one for section in (self.queues, self.groups) for one in section}

    def tls_warnings(self) -> list[str]:
        """Problems with certificate files. They are warnings, as the bridge may run elsewhere."""
        several = len(self.broker) > 1
        brokers: dict[str, object] = {
            f"broker[{n}]" if several else "broker": one for n, one in enumerate(self.broker)
        }
        for index, connector in enumerate(self.connectors):
            brokers[place_of("connectors", index, connector.name)] = connector.broker
        return [
            warning
            for place, broker in brokers.items()
            if isinstance(broker, Broker) and broker.tls
            for warning in at(f"{place}.tls", broker.tls._file_problems())
        ]


def load(path: str | os.PathLike[str]) -> Settings:
    """Read and check a file, without connecting or reading a secret. Raises `ConfigError`."""
    file = absolute_path(path, "The configuration")
    reader = TableReader(os.path.dirname(file))
    settings = reader.settings(_read_toml(file))
    name, connectors, forwarders = settings.name, settings.connectors, settings.forwarders
    own = [broker for broker in settings.broker if broker is not INVALID]
    raise_problems(reader.problems + _rules.problems_of(connectors, forwarders, own))

    # Ask each transport whether it can do what the file wants of it.
    brokers = BrokerRegistry(own, name, 1, lambda *_: Promise(), stored=settings.store is not None)
    brokers = _rules.with_connectors(brokers, connectors, forwarders)
    registry, problems = QueueRegistry(), []
    for section in ("queues", "groups"):
        for index, address in enumerate(getattr(settings, section)):
            try:
                queue = _rules.resolve_address(address, brokers, registry)
            except ConfigError as error:
                problems += at(f"{section}[{index}] ({address.name})", error.problems)
            else:
                registry.note(queue)
                registry.declared[queue.identity] = address.name
    resolve = partial(_rules.resolve_forwarders, connectors, forwarders)
    problems += caught(lambda: resolve(brokers, registry, name))
    raise_problems(problems)
    return settings


def build(cls: Callable[..., B], settings: Settings, telemetry: Telemetry | None = None) -> B:
    """The bus for these settings, not yet started."""
    bus = cls(
        settings.broker or None,
        name=settings.name,
        store=settings.store,
        codec=settings.codec,
        max_pending=settings.max_pending,
        confirm=settings.confirm,
        telemetry=telemetry,
        connectors=settings.connectors,
    )
    bus.declare(*settings.declared.values())
    bus.configure(forwarders=settings.forwarders)
    return bus


def reload(bus: ConfigurableBus, old: Settings, new: Settings) -> None:
    """Bring a bus that was built from `old` to `new`. A `ConfigError` means no change."""
    before, after = old.declared, new.declared
    changed = [key for key in _FIXED if getattr(old, key) != getattr(new, key)]
    raised = {name: one for name, one in after.items() if _is_raised(before.get(name, one), one)}
    changed += [
        f"The {type(one).__name__.lower()} {name!r}"
        for name, one in before.items()
        if after.get(name, one) != one and name not in raised
    ]
    subscriber, brokers = bus._core.subscriber, bus._core.runtime.brokers
    problems = [f"{what} has changed, which needs a restart." for what in changed]
    for name, one in raised.items():
        broker = _rules.resolve_address(one, brokers, QueueRegistry()).brokers[0]
        if broker.transport.features.database is not None:
            problems.append(
                f"The limit of {name!r} has changed, which needs a restart. A database keeps a "
                "limit that is left out, so to lift one, give a very high one."
            )
        elif not broker.in_process:
            problems.append(
                f"The limit of {name!r} cannot be raised, also by a restart: the broker fixes it "
                "when the queue is made. Give the queue a new name and drain the old one, as "
                "'Changing a group' in the manual shows: deleting it would lose every event that "
                "waits in it. A limit that is set only by a policy can be changed at any time."
            )
    raise_problems(problems)
    added = [one for name, one in after.items() if name not in before]
    removed = [one for name, one in before.items() if name not in after]
    with bus._core.runtime.lock:
        wanted = _rules.with_connectors(brokers, new.connectors, new.forwarders)
        for address in added:
            _rules.resolve_address(address, wanted, subscriber.registry)
        dropped = [queue for one in removed for queue in subscriber.dedicated(one, "declare")]
    # A forwarder states its queue's limit whenever it adds to it, so those that do must end first.
    meanwhile = [
        replace(one, local=before[one.local.name]) if one.local.name in raised else one
        for one in new.forwarders
        if one.local.name not in raised or one.direction == "out"
    ]
    bus.configure(connectors=new.connectors, forwarders=meanwhile)
    if raised:
        with bus._core.runtime.lock:
            for address in raised.values():
                (queue,) = subscriber.dedicated(address, "declare")
                bus._core.runtime.remove_subscription(
                    subscriber.registry.declared.pop(queue.identity)
                )
                subscriber.registry.note(queue)
        bus.declare(*raised.values())
        bus.configure(forwarders=new.forwarders)
    bus.declare(*added)
    for queue in dropped:
        with contextlib.suppress(ConfigError):  # The program itself has subscribed to it.
            subscriber.undeclare(queue)


def _is_raised(old: Queue | Group, new: Queue | Group) -> bool:
    """Whether `new` differs from `old` only in limits that are higher, or gone."""
    pairs = (old.limit, new.limit), (old.max_bytes, new.max_bytes)
    higher = all((after or math.inf) >= (before or math.inf) for before, after in pairs)
    return old != new and higher and replace(old, limit=new.limit, max_bytes=new.max_bytes) == new


def _read_toml(path: str) -> dict[str, Any]:
    """Parse a file in any Unicode encoding and with any line ends. Raises `ConfigError`."""
    try:
        with open(path, "rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(
            f"{path} cannot be read: {error.strerror}. Check its path and permissions."
        ) from None
    if len(raw) > _MAX_BYTES:
        raise ConfigError(f"{path} is too large for a configuration. Check its path.")
    text = raw.decode(json.detect_encoding(raw), errors="replace").lstrip("\ufeff")
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    if any(_DOTTED.findall(text)):
        raise ConfigError(f"{path} has a key of over {_MAX_PARTS} dotted parts. Check its path.")
    try:
        tables, why = tomllib.loads(text), None
        shown = repr(tables)
    except (ValueError, RecursionError) as error:
        tables, why = {}, str(error)  # The error holds the text, so it must not be our context.
    if why is not None:
        raise ConfigError(f"{path} is not valid TOML: {why}.{_hint(text, why)}")
    if not tables:
        raise ConfigError(f"{path} has no settings. Check that it was saved in full.")
    # Bytes of some other code page do no harm in a comment. In a value they would be a guess.
    if "\ufffd" in shown:
        raise ConfigError(f"{path} has a value that is not UTF-8 text. Save the file as UTF-8.")
    return tables


def _hint(text: str, why: str) -> str:
    if "\\" in why or "hex value" in why:
        return " Write a path with backslashes in single quotes: 'C:\\certs\\ca.pem'."
    if any(quote in text for quote in "\u201c\u201d\u2018\u2019"):
        return " Replace curly quotes with straight ones."
    if "\xa0" in text:
        return " Replace no-break spaces with plain ones."
    return " Text goes in quotes, and true and false are lower case." * ("Invalid value" in why)


def parse_listen(value: object) -> tuple[str, int]:
    """The host and port to serve on, from a file or an option. With no host it is loopback."""
    host, _, port = str(value).strip().rpartition(":")
    bracketed = host.startswith("[") and host.endswith("]")
    host = host[1:-1] if bracketed else host
    fits = host.isprintable() and not set(host) & set("/ @[]" if bracketed else "/ @[]:")
    if fits and port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 65_536:
        return host or "127.0.0.1", int(port)
    raise ConfigError("Give PORT or HOST:PORT to listen on, such as 9464 or 127.0.0.1:9464.")


def _name_in(table: Mapping[str, Any]) -> object:
    return next((value for key, value in table.items() if key.lower() == "name"), None)


class TableReader:
    """Turns TOML tables into settings, and collects every problem on the way.

    A value that has a problem is given as `INVALID`, also inside a connector or a forwarder.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._declared: dict[str, Any] = {}
        self.problems: list[str] = []

    def settings(self, tables: Mapping[str, Any]) -> Settings:
        top = self.table("", tables, (*_FIXED, *_SECTIONS))
        self.problems += checks.name("name", top.get("name", "-"))
        self.problems += checks.choice("codec", top.get("codec", "json"), _CODECS)
        self.problems += checks.whole("max_pending", top.get("max_pending", 1))
        self.problems += checks.choice("confirm", top.get("confirm", "all"), ("all", "any"))
        if "store" in top:
            top["store"] = self.store(top["store"])
        if "listen" in top:
            top["listen"] = self.make("listen", parse_listen, top["listen"])
        if isinstance(given := top.get("broker"), list):
            top["broker"] = tuple(self.broker(f"broker[{n}]", one) for n, one in enumerate(given))
            if INVALID not in top["broker"]:
                self.make("broker", brokers_of, top["broker"])
        elif given is not None:
            top["broker"] = (self.broker("broker", given),)
        each = {section: list(self.each(section, top.get(section, []))) for section in _SECTIONS}
        top["connectors"] = tuple(self.connector(*pair) for pair in each["connectors"])
        top["queues"] = tuple(self.declare(*pair, self.queue) for pair in each["queues"])
        top["groups"] = tuple(self.declare(*pair, self.group) for pair in each["groups"])
        top["forwarders"] = tuple(self.forwarder(*pair) for pair in each["forwarders"])
        return Settings(**top)

    def note(self, place: str, problem: str) -> Any:
        """Record a problem, and return `INVALID`."""
        self.problems.append(f"{place}: {problem}" if place else problem)
        return INVALID

    def wrong(self, place: str, value: object, wanted: str) -> Any:
        """Record a value of the wrong type. It is not shown, as it may be a misplaced secret."""
        kind = _KINDS.get(type(value), f"a {type(value).__name__}")
        return value if value is INVALID else self.note(place, f"must be {wanted}, and is {kind}.")

    def table(
        self, place: str, table: Mapping[str, Any], keys: Collection[str], *needed: str
    ) -> dict[str, Any]:
        """The known keys, in lower case. One that is needed and missing is `INVALID`."""
        found: dict[str, Any] = {}
        for written, value in table.items():
            key = written.lower()
            if key not in keys:
                self.note(place, f"the key {written[:40]!r} is unknown. {suggest(key, keys)}")
            elif key in found:
                self.note(place, f"the key {key!r} is given twice. Keep one.")
            else:
                is_word = key in _KEYWORDS and isinstance(value, str)
                found[key] = value.strip().lower() if is_word else value
        for key in needed:
            if key not in found:
                found[key] = self.note(place, f"the key {key!r} is missing. Add it.")
        return found

    def each(self, section: str, items: object) -> Iterator[tuple[str, dict[str, Any]]]:
        """The tables of a list, with their places."""
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            example = "[{ name = ... }]" if "." in section else f"[[{section}]]"
            self.wrong(section, items, f"a list of tables, written {example}")
            return
        for index, item in enumerate(items):
            yield place_of(section, index, _name_in(item)), item

    def make(self, place: str, kind: Callable[..., Any], *given: Any, **options: Any) -> Any:
        """Call a constructor, and record its problems.

        `INVALID` options are left out, so that the others are still checked.
        """
        if INVALID in given:
            return INVALID
        known = {key: value for key, value in options.items() if value is not INVALID}
        try:
            made = kind(*given, **known)
        except BusError as error:
            problems = error.problems if isinstance(error, ConfigError) else (str(error),)
            self.problems += at(place, problems)
            return INVALID
        return made if len(known) == len(options) else INVALID

    def path(self, place: str, value: object) -> Any:
        """A path, where a relative one starts from the file's folder."""
        if not isinstance(value, str):
            return self.wrong(place, value, "a path")
        if "-----BEGIN" in value:
            return self.note(place, 'is PEM text. Give the path of a file, or { env = "NAME" }.')
        if not value or not value.isprintable():
            return self.note(place, "must be the path of a file, on one line.")
        text = os.path.expanduser(value.replace("\\", os.sep))
        return os.path.normpath(os.path.join(self._folder, text))

    def secret(self, place: str, value: object) -> Any:
        """A secret as text, or as the variable or file to read it from later."""
        if isinstance(value, str):
            return value
        if not isinstance(value, dict) or len(value) != 1:
            return self.wrong(place, value, 'text, { env = "NAME" } or { file = "path" }')
        where = self.table(place, value, ("env", "file"))
        if "file" in where:
            return self.make(place, Secret.file, self.path(f"{place}.file", where["file"]))
        return self.make(place, Secret.env, where.get("env", INVALID))

    def broker(self, place: str, value: object) -> Any:
        """A URL, or a table with `url` and options."""
        if isinstance(value, str):
            return self.make(place, Broker, value)
        if not isinstance(value, dict):
            return self.wrong(place, value, "a URL, or a table with url and options")
        return self._broker(place, self.table(place, value, _BROKER, "url"))

    def _broker(self, place: str, options: dict[str, Any]) -> Any:
        secrets = {"username": self.secret, "password": self.secret}
        for key, read in (secrets | {"tls": self._tls, "will": self._will}).items():
            if key in options:
                options[key] = read(f"{place}.{key}", options[key])
        url = options.pop("url")
        if not isinstance(url, str):
            return self.wrong(f"{place}.url", url, "text")
        return self.make(place, Broker, url, **options)

    def _tls(self, place: str, value: object) -> Any:
        if not isinstance(value, dict):
            return self.wrong(place, value, 'a table, such as { ca_cert = "ca.pem" }')
        options = self.table(place, value, _TLS)
        for key, one in options.items():
            if key not in ("server_name", "alpn"):
                is_path = isinstance(one, str) and key != "key_password"
                options[key] = (self.path if is_path else self.secret)(f"{place}.{key}", one)
        return INVALID if INVALID in options.values() else self.make(place, Tls, **options)

    def _will(self, place: str, value: object) -> Any:
        if not isinstance(value, dict):
            return self.wrong(place, value, 'a table, such as { topic = "status.gone" }')
        options = self.table(place, value, [one.name for one in fields(Will)], "topic")
        return self.make(place, Will, options.pop("topic"), **options)

    def store(self, value: object) -> Any:
        """A path, or a table with `path` and `max_bytes`."""
        given = value if isinstance(value, dict) else {"path": value}
        options = self.table("store", given, ("path", "max_bytes"), "path")
        return self.make("store", Store, self.path("store", options.pop("path")), **options)

    def connector(self, place: str, table: Mapping[str, Any]) -> Connector:
        keys = ("name", "addresses", *_BROKER)
        options = self.table(place, table, keys, "name", "url", "addresses")
        name, listed, before = options.pop("name"), options.pop("addresses"), len(self.problems)
        addresses = [
            Address(**self.table(where, one, ("name", "pattern", "prefix", "expose"), "name"))
            for where, one in self.each(f"{place}.addresses", listed)
        ]
        unread = not addresses and (listed is INVALID or len(self.problems) > before)
        return Connector(name, self._broker(place, options), INVALID if unread else addresses)

    def declare(self, place: str, table: Mapping[str, Any], read: Callable[..., Any]) -> Any:
        """Read a queue or a group, and remember it by name for the forwarders."""
        address = read(place, table)
        if isinstance(name := _name_in(table), str):
            if name in self._declared:
                self.note(place, f"another queue or group is named {name!r}. Rename one.")
            self._declared.setdefault(name, address)
        return address

    def queue(self, place: str, table: Mapping[str, Any], key: str = "name") -> Any:
        options = self.table(place, table, (key, "limit", "max_bytes", "declare", "arguments"), key)
        if not isinstance(options.get("declare", True), bool):
            options["declare"] = self.wrong(f"{place}.declare", options["declare"], "true or false")
        return self.make(place, Queue, options.pop(key), **options)

    def group(self, place: str, table: Mapping[str, Any]) -> Any:
        keys = ("name", "pattern", "limit", "max_bytes")
        options = self.table(place, table, keys, "name", "pattern")
        return self.make(place, Group, options.pop("name"), options.pop("pattern"), **options)

    def forwarder(self, place: str, table: Mapping[str, Any]) -> Forwarder:
        keys = [one.name for one in fields(Forwarder)]
        options = self.table(place, table, keys, "name", "local", "remote", "direction")
        local, remote, declared = options["local"], options["remote"], self._declared
        if not isinstance(local, str):
            local = self.wrong(f"{place}.local", local, "the name of a queue or a group")
        elif local in declared:
            local = declared[local]
        else:
            fix = suggest(local, declared) if declared else "Add it."
            problem = f"local {local!r} is in neither [[queues]] nor [[groups]]. {fix}"
            local = self.note(place, problem)
        if isinstance(remote, dict):
            remote = self.queue(f"{place}.remote", remote, "queue")
        elif not isinstance(remote, str):
            remote = self.wrong(f"{place}.remote", remote, 'a pattern or { queue = "east/jobs" }')
        return Forwarder(**options | {"local": local, "remote": remote})
