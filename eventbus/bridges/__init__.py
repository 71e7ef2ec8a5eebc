"""Connectors to brokers that others run, and forwarders that move events to and from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from eventbus._addresses import Group, Queue
from eventbus._broker import Broker
from eventbus._errors import ConfigError
from eventbus._runtime.brokers import is_system
from eventbus._topics import covers, dotted


@dataclass(frozen=True)
class Address:
    """A range of a connector's topics and queue names. Give either a pattern or a prefix.

    `pattern` matches whole words, with `*` and `#`. `prefix` is plain text that a name starts with.
    With `expose`, every client of the bus's own broker can use its topics, under the connector's
    name: to send ("out"), to receive ("in"), or for both.
    """

    name: str
    pattern: str | None = None
    prefix: str | None = None
    expose: Literal["out", "in", "both"] | None = None

    @property
    def _topics(self) -> str:
        """The dotted pattern that `expose` covers. Brokers route by whole words only."""
        return dotted(self.pattern) if self.pattern else ".".join([*_words(self.prefix), "#"])

    def _covers(self, text: str) -> bool:
        if self.pattern is not None:
            return covers(dotted(self.pattern), dotted(text))
        prefix = self.prefix or ""
        return text.startswith(prefix) or dotted(text).startswith(dotted(prefix))


@dataclass(frozen=True)
class Connector:
    """A broker that somebody else runs. `name/...` reaches it, within its `addresses`."""

    name: str
    broker: str | Broker = field(repr=False)
    addresses: Sequence[Address]

    def __post_init__(self) -> None:
        given: object = self.addresses
        if isinstance(given, Address | list):
            addresses = (given,) if isinstance(given, Address) else tuple(given)
            object.__setattr__(self, "addresses", addresses)

    def _check(self, text: str) -> None:
        """Raise `ConfigError` unless this topic, pattern or name is within the addresses."""
        if not text:
            raise ConfigError(f"'{self.name}/' needs a topic or a name after the slash.")
        if is_system(dotted(text)):
            raise ConfigError(f"The topics $bus.# stay in the process. Leave out '{self.name}/'.")
        if not any(address._covers(text) for address in self.addresses):
            ranges = ", ".join(
                f"prefix {one.prefix!r}" if one.pattern is None else f"pattern {one.pattern!r}"
                for one in self.addresses
            )
            raise ConfigError(
                f"{text!r} is outside the addresses of the connector {self.name!r}: {ranges}. "
                "Stay inside one of them, or add an Address."
            )


@dataclass(frozen=True)
class Forwarder:
    """Moves events between a queue or group of this bus and an address on a connector.

    The topic of each copy loses the words of `strip_prefix`, and then gains those of `add_prefix`.
    `remote` names topics as the remote broker sees them. `unroutable` says what to do when nobody
    listens to a copy's topic, and `stamp` gives an event the id and the time that it lacks.
    """

    name: str
    local: Queue | Group
    remote: str | Queue
    direction: Literal["in", "out"]
    strip_prefix: str | None = None
    add_prefix: str | None = None
    unroutable: Literal["dead_letter", "wait", "drop"] = "dead_letter"
    stamp: bool = False

    @property
    def _remote_text(self) -> str:
        return self.remote if isinstance(self.remote, str) else self.remote.name

    @property
    def _connector(self) -> str:
        return self._remote_text.partition("/")[0]

    @property
    def _remote_name(self) -> str:
        """The remote pattern or queue name, without the connector's name."""
        return self._remote_text.partition("/")[2]

    @property
    def _remote_patterns(self) -> Sequence[str]:
        """The dotted patterns of its remote end. There are none if that is a queue."""
        return [dotted(self._remote_name)] if isinstance(self.remote, str) else []

    @property
    def _consumed(self) -> Sequence[str]:
        """The dotted patterns that the forwarder subscribes to, or none if it consumes a queue."""
        if self.direction == "in":
            return self._remote_patterns
        given = self.local.pattern if isinstance(self.local, Group) else ()
        return [dotted(given)] if isinstance(given, str) else list(map(dotted, given))

    @property
    def _fixed_topic(self) -> str | None:
        """The topic of every copy, if the source is a queue and `remote` has no wildcard.

        A queue's events may have no topic of their own.
        """
        patterns = () if self._consumed else self._remote_patterns
        return next((one for one in patterns if {"*", "#"}.isdisjoint(one.split("."))), None)

    @property
    def _prefixes(self) -> tuple[list[str], list[str]]:
        """The words of `strip_prefix` and of `add_prefix`."""
        return _words(self.strip_prefix), _words(self.add_prefix)

    @property
    def _opposite(self) -> str | None:
        """The name of the forwarder whose copies come back to this one as echoes."""
        return None


def _words(prefix: str | None) -> list[str]:
    """The words of a prefix in either spelling, which may end in its separator."""
    return dotted(prefix.removesuffix(".")).removesuffix(".").split(".") if prefix else []
