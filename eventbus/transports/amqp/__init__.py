"""AMQP 0-9-1, for RabbitMQ. kombu logs in; from then on the socket is driven here, in bulk.

This module describes the scheme and imports no library. Start reading at `_transport`.
"""

from collections.abc import Sequence
from typing import Any

from actors.model import Binding, ToExchange
from actors.ports import Transport
from eventbus._addresses import EXCHANGE_TYPES
from eventbus._broker import Broker, Scheme, WireProtocol
from eventbus._url import Url
from eventbus.transports import _amqp_url

_LEAST_FRAME_SIZE = 8192


def create(broker: Broker, bus_name: str | None) -> Transport:
    """Import kombu, and make the transport for one broker."""
    from eventbus.transports.amqp._transport import AmqpTransport

    return AmqpTransport(broker, bus_name)


def _frame_size_problems(broker: Broker, urls: Sequence[Url]) -> list[str]:
    if isinstance(broker.max_frame_size, int) and broker.max_frame_size < _LEAST_FRAME_SIZE:
        return [
            f"RabbitMQ refuses a max_frame_size or frame_max under {_LEAST_FRAME_SIZE}. Raise it."
        ]
    return []


def _asyncapi_bindings(source: Binding | str, broker: Broker) -> dict[str, Any]:
    vhost, kind = broker._endpoints[0].path or "/", "queue"
    if isinstance(source, str):
        details = {"queue": {"name": source, "vhost": vhost}}
    else:
        exchange, kind = source.exchange or ToExchange(broker.exchange, "topic"), "routingKey"
        typed = {"type": exchange.type} if exchange.type in EXCHANGE_TYPES else {}
        details = {"exchange": {"name": exchange.name, "vhost": vhost, **typed}}
    return {"amqp": {"is": kind, **details, "bindingVersion": "0.3.0"}}


AMQP = Scheme(
    name="amqp",
    port=5672,
    tls_name="amqps",
    tls_port=5671,
    options=("exchange", "topology", "max_frame_size", "queue_type"),
    create=create,
    problems=_frame_size_problems,
    protocol=lambda broker: WireProtocol("amqp", "0.9.1", bindings=_asyncapi_bindings),
    aliases=("pyamqp", "librabbitmq", "tcp"),
    tls_aliases=("amqp+ssl", "ssl", "tls"),
    parameters=(*_amqp_url.PARAMETERS, "channel_max", "auth_mechanism"),
    translate=_amqp_url.translate,
    advice=_amqp_url.ADVICE | {"login_method": "Write auth_mechanism=."},
)
