"""The transports, one folder each, and the modules that several of them share.

Importing this package registers the built-in URL schemes, and loads no broker's library.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol, cast

from actors.ports import Transport
from eventbus._broker import SCHEMES, Broker, register
from eventbus.transports import amqp, amqp1, mqtt

if TYPE_CHECKING:
    from actors.model import Outgoing, QueueSpec

for _scheme in (amqp.AMQP, mqtt.MQTT, mqtt.WEBSOCKET, amqp1.AMQP1):
    register(_scheme)


class Adapter(Transport, Protocol):
    """A transport, with the checks that run on the caller's thread."""

    @property
    def carries_properties(self) -> bool:
        """Whether ids, headers and content types travel beside the body."""

    def queue_problems(self, spec: QueueSpec) -> list[str]:
        """What it cannot promise about a source: a sentence for each, with the fix."""

    def check(self, outgoing: Outgoing) -> None:
        """Raise `ConfigError`, `EncodeError` or `TooLarge` for what it cannot send as asked.

        This runs for every publish. An id, time or content type that cannot travel is no error
        here, since the bus sets those unasked.
        """

    def reply_address(self, token: str) -> str:
        """The name for a source of replies, which is also the `reply_to` of requests."""


def adapter_for(broker: Broker, bus_name: str | None) -> Adapter:
    """Load the broker's library, and make its transport."""
    return cast("Adapter", SCHEMES[broker._scheme].create(broker, bus_name))
