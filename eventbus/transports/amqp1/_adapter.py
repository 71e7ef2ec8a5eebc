"""One AMQP 1.0 broker as the bus sees it, with the checks that run on a caller's thread."""

from __future__ import annotations

from typing import TYPE_CHECKING

from actors.ports import Delete, Features
from actors.values import ToQueue
from eventbus._errors import ConfigError, raise_problems
from eventbus.transports._amqp_limits import check_sendable
from eventbus.transports.amqp1._addresses import ReplyNodes
from eventbus.transports.amqp1._wire import Amqp1Wire

if TYPE_CHECKING:
    from collections.abc import Sequence

    from actors.ports import Errand, Host, Wire
    from actors.values import Message, Outgoing, Source
    from eventbus._brokers._broker import Broker


class Amqp1Adapter:
    """See `Adapter`."""

    features = Features("amqp", parking=False, dead_letters=False, prefers_store=True)
    carries_properties = True

    def __init__(self, broker: Broker, bus_name: str | None) -> None:
        self._broker = broker
        self._name = bus_name or "eventbus"
        self._max_size = broker.max_size
        self._replies = ReplyNodes({}, {})

    def lane(self, source: Source) -> str:
        return ""

    def wire(self, host: Host, source: Source | None) -> Wire:
        role = "publish" if source is None else "consume"
        return Amqp1Wire(self._broker, self._replies, f"{self._name} ({role})", host)

    def perform(self, errand: Errand) -> Sequence[Message] | int:
        name = errand.source.name
        if isinstance(errand, Delete):
            raise ConfigError(f"AMQP 1.0 cannot delete {name!r}. Remove it on the broker.")
        raise ConfigError(
            f"Over AMQP 1.0 the dead letters of {name!r} are rejected to the broker. To keep "
            "them in the bus, give it a store."
        )

    def reply_address(self, token: str) -> str:
        """A stand-in: each request goes out with the name that the broker has given the node."""
        name = f"eventbus.replies.{token}"
        self._replies.addresses.setdefault(name, "")
        return name

    def source_problems(self, source: Source) -> list[str]:
        asked = {
            "limit": source.limit,
            "max_bytes": source.max_bytes,
            "arguments": source.arguments,
        }
        return [
            f"AMQP 1.0 declares nothing, so {source.name!r} cannot be given {option}. Leave that "
            "out, and set it on the broker."
            for option, value in asked.items()
            if value
        ]

    def check(self, outgoing: Outgoing) -> None:
        target, message = outgoing.target, outgoing.message
        check_sendable(message, self._max_size)
        if isinstance(target, ToQueue):
            raise_problems(self.source_problems(target.source))
