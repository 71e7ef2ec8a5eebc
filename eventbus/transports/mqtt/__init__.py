"""MQTT 5 and 3.1.1 on paho, over TCP, TLS and WebSockets.

`_adapter` hands out three wires: `_publisher`, `_consumer` and `_declarer`. They reach the broker
through `_sessions`, which takes turns at client ids by `_marks`, and drive a `_client` each.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from eventbus.transports.mqtt._adapter import MqttAdapter

if TYPE_CHECKING:
    from eventbus._broker import Broker
    from eventbus.transports import Adapter


def create(broker: Broker, bus_name: str | None) -> Adapter:
    """The transport for one broker."""
    return MqttAdapter(broker, bus_name)
