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
    """

    name: str
    pattern: str | None = None
    prefix: str | None = None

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
        """Raise `ConfigError` unless a topic, pattern or name may be used on it."""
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
    """Moves events between a queue or group of this bus and an address on a connector."""

    name: str
    local: Queue | Group
    remote: str | Queue
    direction: Literal["in", "out"]

    @property
    def _remote_text(self) -> str:
        return self.remote if isinstance(self.remote, str) else self.remote.name

    @property
    def _connector(self) -> str:
        return self._remote_text.partition("/")[0]

    @property
    def _remote_name(self) -> str:
        """What its remote end is called over there."""
        return self._remote_text.partition("/")[2]
