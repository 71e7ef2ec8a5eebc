"""An actor-based event bus: in this process, on RabbitMQ and on MQTT."""

from eventbus._addresses import Exchange, Group, Queue
from eventbus._broker import Broker, Will
from eventbus._bus import Bus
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
from eventbus._event import DeadLetter, Event, Receipt
from eventbus._options import Batch, Retry
from eventbus._runtime.subscribe import Subscription
from eventbus._status import Status
from eventbus._streams import Stream
from eventbus.bridges import Address, Connector, Forwarder
from eventbus.storage import Store
from eventbus.telemetry import Telemetry

__all__ = [
    "Address",
    "Batch",
    "Broker",
    "Bus",
    "BusError",
    "Closed",
    "Codec",
    "ConfigError",
    "Connector",
    "ControlPlaneManager",
    "DeadLetter",
    "EncodeError",
    "Event",
    "Exchange",
    "Forwarder",
    "Full",
    "Group",
    "NotReady",
    "Queue",
    "Receipt",
    "Refused",
    "Reject",
    "RemoteError",
    "Retry",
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
]
