"""The adapters to brokers, one folder each. Private: `Broker` chooses among them by its scheme.

The modules beside the folders hold what several adapters share.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Protocol

from actors.ports import Transport

if TYPE_CHECKING:
    from actors.model import Outgoing, QueueSpec
    from eventbus._broker import Broker

_FOLDERS = {
    "amqp": "amqp",
    "amqps": "amqp",
    "mqtt": "mqtt",
    "mqtts": "mqtt",
    "ws": "mqtt",
    "wss": "mqtt",
    "amqp1": "amqp1",
    "amqp1s": "amqp1",
}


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
    folder = import_module(f"{__name__}.{_FOLDERS[broker._scheme]}")
    adapter: Adapter = folder.create(broker, bus_name)
    return adapter
