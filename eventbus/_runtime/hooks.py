"""The hooks by which telemetry, transactions and delays take part in a publish."""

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
    """The trace context of the publish, as headers."""

    def end(self, outcome: object) -> None:
        """End the publish with its promise's outcome or its exception. Never blocks or raises."""


class PublishObserver(Protocol):
    """Telemetry's view of a publisher."""

    def begin(self, broker: BrokerClient, outgoing: Outgoing, relayed: bool) -> ObservedPublish:
        """Begin to observe an event, before it is checked and sent. Never blocks or raises.

        An event that a worker process has `relayed` has its caller's trace context in its headers.
        """

    def inline_call(self, name: str, delivery: Delivery) -> contextlib.AbstractContextManager[None]:
        """Observe the block in which `emit` calls the handler of one inline subscription."""


def _decline(_: Message) -> bool:
    return False


class Route(Value, frozen=True):
    """A resolved address to publish to: its target, topic and brokers."""

    target: Target
    topic: str
    brokers: tuple[BrokerClient, ...]
    direct: BrokerClient | None = None
    """The only broker, if it takes the bus's codec's messages unchanged: the fast route."""
    offer: Callable[[Message], bool] = _decline
    """The producer's `offer`, if the fast route is to try that before `put`."""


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
    """Keeps delayed events until they are due, and cancels them."""

    def route_delayed(self, copies: list[Copy]) -> list[Copy]:
        """Redirect `Delayed` copies to where they will wait. Raises `ConfigError`."""

    def before_cancel(self, id: str, transaction: object) -> None:
        """Block until every event that this bus has published with this id can be removed."""

    def cancel(self, id: str) -> bool:
        """Remove the delayed events that have this id. Returns whether there were any."""
