"""How telemetry, transactions and delays take part in a publish, and the route that they see."""

import contextlib
from collections.abc import Callable
from typing import Protocol

from actors.model import (
    Delivery,
    Message,
    Outgoing,
    Target,
    Value,
)
from actors.ports import BrokerClient
from eventbus._event import Receipt
from eventbus._options import PublishOptions
from eventbus._runtime.backpressure import Copy


class ObservedPublish(Protocol):
    """Telemetry's view of one publish."""

    carrier: dict[str, str]
    """Its trace context, as headers."""

    def end(self, outcome: object) -> None:
        """It is over, with its promise's outcome or what the call raised. Never blocks or
        raises.
        """


class PublishObserver(Protocol):
    """Telemetry's view of a publisher."""

    def begin(self, broker: BrokerClient, outgoing: Outgoing, relayed: bool) -> ObservedPublish:
        """An event is about to be checked and sent. Never blocks or raises.

        One that a worker process has `relayed` has its caller's context in its headers.
        """

    def inline_call(self, name: str, delivery: Delivery) -> contextlib.AbstractContextManager[None]:
        """Observe the block in which `emit` calls the handler of one inline subscription."""


class Route(Value, frozen=True):
    """What an address to publish to stands for."""

    target: Target
    topic: str
    brokers: tuple[BrokerClient, ...]
    direct: BrokerClient | None = None
    """Its one broker, if that takes the messages of the bus's codec as they are."""
    offer: Callable[[Message], bool] | None = None
    """For a topic in this process, what takes a message with no promise to resolve."""


class TransactionWriter(Protocol):
    """Writes events in the application's transactions, for a bus that has a database."""

    def publish(
        self, route: Route, message: Message, receipt: Receipt, options: PublishOptions
    ) -> bool:
        """Write a prepared event in its transaction. Returns False if it belongs in none."""

    async def publish_async(
        self, route: Route, message: Message, receipt: Receipt, options: PublishOptions
    ) -> bool:
        """As `publish`, on the async kinds of connection too."""

    def cancel(self, id: str, transaction: object) -> bool | None:
        """Remove delayed events in a transaction. Returns None if the call belongs in none."""

    async def cancel_async(self, id: str, transaction: object) -> bool | None:
        """As `cancel`, on the async kinds of connection too."""


class Timers(Protocol):
    """Where delayed events wait."""

    def route_delayed(self, copies: list[Copy]) -> list[Copy]:
        """What to hand over, so that these `Delayed` copies wait. Raises `ConfigError`."""

    def before_cancel(self, id: str, transaction: object) -> None:
        """Wait until all that this bus has published with an id can be removed. It blocks."""

    def cancel(self, id: str) -> bool:
        """Remove the delayed events that have this id. Returns whether there were any."""
