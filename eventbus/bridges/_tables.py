"""From TOML's tables to the bus's own values, noting each problem with its place."""

from __future__ import annotations

import os
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from eventbus._addresses import Group, Queue
from eventbus._brokers._broker import Broker, Will
from eventbus._brokers._secret import Secret
from eventbus._brokers._tls import Tls
from eventbus._errors import BusError, ConfigError
from eventbus._wording import suggest
from eventbus.bridges._model import Address, Connector, Forwarder
from eventbus.bridges._rules import TOLD, at, place_of
from eventbus.storage import Store

if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterator, Mapping

_BROKER = tuple(one.name for one in fields(Broker) if one.init)
_QUEUE = ("limit", "max_bytes", "declare", "arguments")
_WORDS = ("confirm", "codec", "direction", "topology", "queue_type")
"""Keys whose values are words of ours, in which case means nothing."""
_KINDS = {str: "text", dict: "a table", list: "a list", bool: "true or false", int: "a number"}


def parse_listen(value: object) -> tuple[str, int]:
    """The host and port to serve on, from a file or an option. With no host it is loopback."""
    host, _, port = str(value).strip().rpartition(":")
    bracketed = host.startswith("[") and host.endswith("]")
    host = host[1:-1] if bracketed else host
    fits = host.isprintable() and not set(host) & set("/ @[]" if bracketed else "/ @[]:")
    if fits and port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 65_536:
        return host or "127.0.0.1", int(port)
    raise ConfigError("Give PORT or HOST:PORT to listen on, such as 9464 or 127.0.0.1:9464.")


class TableReader:
    """Each method gives a value, or `TOLD` after it has noted why there is none."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.problems: list[str] = []

    def note(self, place: str, problem: str) -> Any:
        """Gives `TOLD`."""
        self.problems.append(f"{place}: {problem}" if place else problem)
        return TOLD

    def wrong(self, place: str, value: object, wanted: str) -> Any:
        """Names only the kind of the value, which may be a misplaced secret."""
        kind = _KINDS.get(type(value), f"a {type(value).__name__}")
        return TOLD if value is TOLD else self.note(place, f"must be {wanted}, and is {kind}.")

    def table(
        self, place: str, table: Mapping[str, Any], keys: Collection[str], *needed: str
    ) -> dict[str, Any]:
        """The known keys, in lower case. One that is needed and missing is `TOLD`."""
        found: dict[str, Any] = {}
        for written, value in table.items():
            key = written.lower()
            if key not in keys:
                self.note(place, f"the key {written[:40]!r} is unknown. {suggest(key, keys)}")
            elif key in found:
                self.note(place, f"the key {key!r} is given twice. Keep one.")
            else:
                found[key] = value.lower() if key in _WORDS and isinstance(value, str) else value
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
            name = next((value for key, value in item.items() if key.lower() == "name"), None)
            yield place_of(section, index, name), item

    def make(self, place: str, kind: Callable[..., Any], *given: Any, **options: Any) -> Any:
        """Call a constructor. It checks the other options even if some are `TOLD`."""
        if TOLD in given:
            return TOLD
        known = {key: value for key, value in options.items() if value is not TOLD}
        try:
            made = kind(*given, **known)
        except BusError as error:
            problems = error.problems if isinstance(error, ConfigError) else (str(error),)
            self.problems += at(place, problems)
            return TOLD
        return made if len(known) == len(options) else TOLD

    def path(self, place: str, value: object) -> Any:
        """Relative to the file."""
        if not isinstance(value, str):
            return self.wrong(place, value, "a path")
        if not value or "-----BEGIN" in value or not value.isprintable():
            return self.note(place, "must be the path of a file, on one line.")
        text = os.path.expanduser(value.replace("\\", os.sep))
        return os.path.normpath(os.path.join(self._folder, text))

    def secret(self, place: str, value: object) -> Any:
        """Text, or where to find it. Reads nothing."""
        if isinstance(value, str):
            return value
        if not isinstance(value, dict) or len(value) != 1:
            return self.wrong(place, value, 'text, { env = "NAME" } or { file = "path" }')
        where = self.table(place, value, ("env", "file"))
        if "file" in where:
            return self.make(place, Secret.file, self.path(f"{place}.file", where["file"]))
        return self.make(place, Secret.env, where.get("env", TOLD))

    def broker(self, place: str, value: object) -> Any:
        """A URL, or a table with `url` and options."""
        if isinstance(value, str):
            return self.make(place, Broker, value)
        if not isinstance(value, dict):
            return self.wrong(place, value, "a URL, or a table with url and options")
        return self._broker(place, self.table(place, value, _BROKER, "url"))

    def _broker(self, place: str, options: dict[str, Any]) -> Any:
        readers = {"username": self.secret, "password": self.secret}
        for key, read in (readers | {"tls": self._tls, "will": self._will}).items():
            if key in options:
                options[key] = read(f"{place}.{key}", options[key])
        url = options.pop("url")
        if not isinstance(url, str):
            return self.wrong(f"{place}.url", url, "text")
        return self.make(place, Broker, url, **options)

    def _tls(self, place: str, value: object) -> Any:
        if not isinstance(value, dict):
            return self.wrong(place, value, 'a table, such as { ca_cert = "ca.pem" }')
        files = {
            key: (self.path if isinstance(one, str) else self.secret)(f"{place}.{key}", one)
            for key, one in self.table(place, value, [one.name for one in fields(Tls)]).items()
        }
        return TOLD if TOLD in files.values() else self.make(place, Tls, **files)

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

    def listen(self, value: object) -> Any:
        """See `parse_listen`."""
        return self.make("listen", parse_listen, value)

    def connector(self, place: str, table: Mapping[str, Any]) -> Connector:
        """Its parts may be `TOLD`."""
        keys = ("name", "addresses", *_BROKER)
        options = self.table(place, table, keys, "name", "url", "addresses")
        name, listed, before = options.pop("name"), options.pop("addresses"), len(self.problems)
        addresses = [
            Address(**self.table(where, one, ("name", "pattern", "prefix"), "name"))
            for where, one in self.each(f"{place}.addresses", listed)
        ]
        unread = not addresses and (listed is TOLD or len(self.problems) > before)
        return Connector(name, self._broker(place, options), TOLD if unread else addresses)

    def queue(self, place: str, table: Mapping[str, Any], key: str = "name") -> tuple[Any, Any]:
        """Its name, and the `Queue`."""
        options = self.table(place, table, (key, *_QUEUE), key)
        if not isinstance(options.get("declare", True), bool):
            options["declare"] = self.wrong(f"{place}.declare", options["declare"], "true or false")
        name = options.pop(key)
        return name, self.make(place, Queue, name, **options)

    def group(self, place: str, table: Mapping[str, Any]) -> tuple[Any, Any]:
        """Its name, and the `Group`."""
        keys = ("name", "pattern", "limit", "max_bytes")
        options = self.table(place, table, keys, "name", "pattern")
        name = options.pop("name")
        return name, self.make(place, Group, name, options.pop("pattern"), **options)

    def forwarder(
        self, place: str, table: Mapping[str, Any], declared: Mapping[str, Any]
    ) -> Forwarder:
        """Its parts may be `TOLD`."""
        keys = ("name", "local", "remote", "direction")
        options = self.table(place, table, keys, *keys)
        local, remote = options["local"], options["remote"]
        if not isinstance(local, str):
            local = self.wrong(f"{place}.local", local, "the name of a queue or a group")
        elif local in declared:
            local = declared[local]
        else:
            fix = suggest(local, declared) if declared else "Add it."
            local = self.note(
                place, f"local {local!r} is in neither [[queues]] nor [[groups]]. {fix}"
            )
        if isinstance(remote, dict):
            remote = self.queue(f"{place}.remote", remote, "queue")[1]
        elif not isinstance(remote, str):
            remote = self.wrong(f"{place}.remote", remote, 'a pattern or { queue = "east/jobs" }')
        return Forwarder(options["name"], local, remote, options["direction"])
