"""AMQP 0-9-1, for RabbitMQ. kombu logs in; from then on the socket is driven here, in bulk.

From the bottom up: `_tables`, `_properties`, `_frames`, `_encoder` and `_decoder` turn values into
bytes and back; `_link` is a connection, with its `_heartbeat` and each `_channel`; `_topology` says
what exists on the broker; `_publisher`, `_consumer` and `_watch` do the work of `_driver`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from eventbus.transports.amqp._transport import AmqpAdapter

if TYPE_CHECKING:
    from eventbus._broker import Broker
    from eventbus.transports import Adapter


def create(broker: Broker, bus_name: str | None) -> Adapter:
    """The transport for one broker."""
    return AmqpAdapter(broker, bus_name)
