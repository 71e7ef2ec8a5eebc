"""The transports, one folder each, and the modules that several of them share.

Importing this package registers the built-in URL schemes, and loads no broker's library.
"""

from actors.ports import Transport
from eventbus._broker import SCHEMES, Broker, register
from eventbus.transports import amqp, amqp1, mqtt

for _scheme in (amqp.AMQP, mqtt.MQTT, mqtt.WEBSOCKET, amqp1.AMQP1):
    register(_scheme)


def transport_for(broker: Broker, bus_name: str | None) -> Transport:
    """Load the broker's library, and make its transport."""
    return SCHEMES[broker._scheme].create(broker, bus_name)
