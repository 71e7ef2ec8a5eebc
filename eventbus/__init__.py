"""An actor-based event bus: in this process, on RabbitMQ and on MQTT."""

from eventbus._addresses import Exchange, Group, Queue
from eventbus._brokers._broker import Broker, Will
from eventbus._brokers._secret import Secret
from eventbus._brokers._tls import Tls
from eventbus._bus import Bus
from eventbus._codecs import Codec
from eventbus._control_plane import ControlPlaneManager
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
from eventbus._event import DeadLetter, Event
from eventbus._publishing._receipt import Receipt
from eventbus._reactive._streams import Stream
from eventbus._status._picture import Status
from eventbus._subscribing._options import Batch, Retry
from eventbus._subscribing._subscription import Subscription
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
