"""MQTT 5 and 3.1.1 on paho, over TCP, TLS and WebSockets.

`_adapter` hands out the drivers. One event goes through these, from left to right:

    out:  _publisher, _encoder, _window, _client, _stream
    in:   _stream, _client, _consumer, _intake, _decoder

`_packets`, `_properties` and `_headers` are the bytes of an event; paho, in `_engine`, has the
other packets. Connecting blocks, and is apart from that path: `_sessions` finds a source's session,
`_locks` takes turns at its client id, and `_subscribing` gives it its `_filters`. `_declarer` makes
sessions that nobody consumes from yet, and `_dead` works on the one that holds dead letters.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from eventbus.transports.mqtt._transport import MqttAdapter

if TYPE_CHECKING:
    from eventbus._broker import Broker
    from eventbus.transports import Adapter


def create(broker: Broker, bus_name: str | None) -> Adapter:
    """The transport for one broker."""
    return MqttAdapter(broker, bus_name)
