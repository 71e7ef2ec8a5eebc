"""A bus that is described in a TOML file: loading it, building it and reloading it."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

from actors.promise import Promise
from eventbus import _checks as checks
from eventbus._brokers._links import BrokerRegistry, brokers_of
from eventbus._brokers._secret import absolute_path
from eventbus._errors import ConfigError, raise_problems
from eventbus._subscribing._registry import QueueRegistry
from eventbus.bridges._layout import draft, place_for, ways_of
from eventbus.bridges._rules import TOLD, at, problems_of
from eventbus.bridges._tables import TableReader
from eventbus.bridges._text import read_toml

if TYPE_CHECKING:
    from eventbus._addresses import Group, Queue
    from eventbus._brokers._broker import Broker
    from eventbus._bus import Bus
    from eventbus.bridges._model import Connector, Forwarder
    from eventbus.storage import Store
    from eventbus.telemetry import Telemetry

B = TypeVar("B", bound="Bus")

_FIXED = ("name", "broker", "store", "listen", "codec", "max_pending", "confirm")
_SECTIONS = ("connectors", "queues", "groups", "forwarders")
_CODECS = ("json", "msgpack", "text", "bytes", "cloudevents")


class Settings(NamedTuple):
    """What a file says, checked."""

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

    @property
    def declared(self) -> dict[str, Queue | Group]:
        """Its queues and groups, by name."""
        return {one.name: one for section in (self.queues, self.groups) for one in section}


def load(path: str | os.PathLike[str]) -> Settings:
    """Connects to nothing and reads no secret. Raises one `ConfigError` with every problem."""
    file = absolute_path(path, "The configuration")
    reader = TableReader(os.path.dirname(file))
    top = reader.table("", read_toml(file), (*_FIXED, *_SECTIONS))
    settings = Settings(**_read_options(reader, top), **_read_sections(reader, top))
    own = [broker for broker in settings.broker if broker is not TOLD]
    raise_problems(reader.problems + problems_of(settings.connectors, settings.forwarders, own))
    _check_transports(settings)
    return settings


def build(cls: type[B], settings: Settings, telemetry: Telemetry | None = None) -> B:
    """The bus, not yet started."""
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


def bus_from_file(cls: type[B], path: str | os.PathLike[str]) -> B:
    """See `Bus.from_file`."""
    return build(cls, load(path))


def reload(bus: Bus, old: Settings, new: Settings) -> None:
    """Bring a bus that was built from `old` to `new`. A `ConfigError` means no change."""
    before, after = old.declared, new.declared
    changed = [key for key in _FIXED if getattr(old, key) != getattr(new, key)]
    changed += [
        f"The {type(one).__name__.lower()} {name!r}"
        for name, one in before.items()
        if after.get(name, one) != one
    ]
    raise_problems(f"{what} has changed, which needs a restart." for what in changed)
    subscriber, brokers = bus._core.subscriber, bus._core.engine.brokers
    added = [one for name, one in after.items() if name not in before]
    with bus._core.engine.lock:
        drafted = draft(brokers, new.connectors, new.forwarders)
        for address in added:
            place_for(address, drafted, subscriber.registry)
        dropped = [
            place
            for name in before.keys() - after.keys()
            for place in subscriber.dedicated(before[name], "declare")
        ]
    bus.configure(connectors=new.connectors, forwarders=new.forwarders)
    bus.declare(*added)
    for place in dropped:
        with contextlib.suppress(ConfigError):  # The program itself has subscribed to it.
            subscriber.retire(place)


def _read_options(reader: TableReader, top: dict[str, Any]) -> dict[str, Any]:
    options = {key: top[key] for key in _FIXED if key in top}
    reader.problems += checks.name("name", options.get("name", "-"))
    reader.problems += checks.choice("codec", options.get("codec", "json"), _CODECS)
    reader.problems += checks.whole("max_pending", options.get("max_pending", 1))
    reader.problems += checks.choice("confirm", options.get("confirm", "all"), ("all", "any"))
    for key, read in (("store", reader.store), ("listen", reader.listen)):
        if key in options:
            options[key] = read(options[key])
    if isinstance(given := options.get("broker"), list):
        brokers = tuple(reader.broker(f"broker[{n}]", one) for n, one in enumerate(given))
        options["broker"] = brokers
        if TOLD not in brokers:
            reader.make("broker", brokers_of, brokers)
    elif given is not None:
        options["broker"] = (reader.broker("broker", given),)
    return options


def _read_sections(reader: TableReader, top: dict[str, Any]) -> dict[str, Any]:
    each = {section: list(reader.each(section, top.get(section, []))) for section in _SECTIONS}
    found = {"connectors": [reader.connector(*pair) for pair in each["connectors"]]}
    declared: dict[str, Any] = {}
    for section, read in (("queues", reader.queue), ("groups", reader.group)):
        found[section] = []
        for place, table in each[section]:
            name, address = read(place, table)
            found[section].append(address)
            if isinstance(name, str):
                if name in declared:
                    reader.note(place, f"another queue or group is named {name!r}. Rename one.")
                declared.setdefault(name, address)
    forwarders = tuple(reader.forwarder(*pair, declared) for pair in each["forwarders"])
    return {"forwarders": forwarders} | {section: tuple(made) for section, made in found.items()}


def _check_transports(settings: Settings) -> None:
    """Ask each transport whether it can do what the file wants of it."""
    stored, problems = settings.store is not None, []
    own = BrokerRegistry(settings.broker, settings.name, 1, lambda *_: Promise(), stored=stored)
    brokers = draft(own, settings.connectors, settings.forwarders)
    directory = QueueRegistry(lambda: None)
    for section in ("queues", "groups"):
        for index, address in enumerate(getattr(settings, section)):
            try:
                place = place_for(address, brokers, directory)
            except ConfigError as error:
                problems += at(f"{section}[{index}] ({address.name})", error.problems)
            else:
                directory.note(place)
                directory.declared[place.identity] = address.name
    problems += checks.caught(
        lambda: ways_of(settings.forwarders, brokers, directory, settings.name)
    )
    raise_problems(problems)
