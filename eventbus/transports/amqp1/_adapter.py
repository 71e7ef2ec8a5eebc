"""One AMQP 1.0 broker as the bus sees it, with the checks that run on a caller's thread."""

from __future__ import annotations

from typing import TYPE_CHECKING

from actors.ports import Delete, TransportFeatures
from actors.values import ToQueue
from eventbus._errors import ConfigError, raise_problems
from eventbus.transports._amqp_limits import check_sendable
from eventbus.transports.amqp1._addresses import ReplyNodes
from eventbus.transports.amqp1._driver import Amqp1Driver

if TYPE_CHECKING:
    from collections.abc import Sequence

    from actors.ports import AdminOperation, ConnectionDriver, DriverListener
    from actors.values import Message, Outgoing, QueueSpec
    from eventbus._brokers._broker import Broker


class Amqp1Adapter:
    """See `Adapter`."""

    features = TransportFeatures("amqp", parking=False, dead_letters=False, prefers_store=True)
    carries_properties = True

    def __init__(self, broker: Broker, bus_name: str | None) -> None:
        self._broker = broker
        self._name = bus_name or "eventbus"
        self._max_size = broker.max_size
        self._replies = ReplyNodes({}, {})

    def connection_name(self, spec: QueueSpec) -> str:
        return ""

    def driver(self, listener: DriverListener, spec: QueueSpec | None) -> ConnectionDriver:
        role = "publish" if spec is None else "consume"
        return Amqp1Driver(self._broker, self._replies, f"{self._name} ({role})", listener)

    def perform(self, operation: AdminOperation) -> Sequence[Message] | int:
        name = operation.queue.name
        if isinstance(operation, Delete):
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

    def queue_problems(self, spec: QueueSpec) -> list[str]:
        asked = {
            "limit": spec.limit,
            "max_bytes": spec.max_bytes,
            "arguments": spec.arguments,
        }
        return [
            f"AMQP 1.0 declares nothing, so {spec.name!r} cannot be given {option}. Leave that "
            "out, and set it on the broker."
            for option, value in asked.items()
            if value
        ]

    def check(self, outgoing: Outgoing) -> None:
        target, message = outgoing.target, outgoing.message
        check_sendable(message, self._max_size)
        if isinstance(target, ToQueue):
            raise_problems(self.queue_problems(target.queue))
