"""An actor-based event bus: in this process, on RabbitMQ, on MQTT and on SQL databases."""

from typing import TYPE_CHECKING

from eventbus import _clash  # noqa: F401 (it must come first)
from eventbus._addresses import Exchange, Group, Queue, topic
from eventbus._broker import Broker, Will
from eventbus._bus import Bus, current_bus
from eventbus._codecs import Codec
from eventbus._control_plane import ControlPlaneManager
from eventbus._credentials import Secret, Tls
from eventbus._errors import (
    BusError,
    Closed,
    ConfigError,
    EncodeError,
    Full,
    NotReady,
    Refused,
    Reject,
    RemoteError,
    StoreError,
    TooLarge,
    Unroutable,
    Unsent,
)
from eventbus._event import DeadLetter, Defer, Event, QueueInfo, Receipt
from eventbus._options import Batch, Breaker, Retry
from eventbus._runtime.subscription import Subscription
from eventbus._schedule import Schedule
from eventbus._status import Status
from eventbus._streams import Stream
from eventbus.bridges import Address, Connector, Forwarder
from eventbus.storage import Store
from eventbus.telemetry import Telemetry

if TYPE_CHECKING:
    from eventbus._router import Router

__all__ = [
    "Address",
    "Batch",
    "Breaker",
    "Broker",
    "Bus",
    "BusError",
    "Closed",
    "Codec",
    "ConfigError",
    "Connector",
    "ControlPlaneManager",
    "DeadLetter",
    "Defer",
    "EncodeError",
    "Event",
    "Exchange",
    "Forwarder",
    "Full",
    "Group",
    "NotReady",
    "Queue",
    "QueueInfo",
    "Receipt",
    "Refused",
    "Reject",
    "RemoteError",
    "Retry",
    "Router",
    "Schedule",
    "Secret",
    "Status",
    "Store",
    "StoreError",
    "Stream",
    "Subscription",
    "Telemetry",
    "Tls",
    "TooLarge",
    "Unroutable",
    "Unsent",
    "Will",
    "current_bus",
    "topic",
]

if not TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept any mistyped name.

    def __getattr__(name: str) -> object:
        if name != "Router":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from eventbus._router import Router

        return Router

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
