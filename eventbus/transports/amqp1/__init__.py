"""AMQP 1.0. Qpid Proton's engine keeps the protocol's state, and is driven here on a socket.

This module describes the scheme and imports no library. Start reading at `_transport`.
"""

from importlib import import_module

from actors.ports import Transport
from eventbus._broker import Broker, Scheme
from eventbus._errors import ConfigError
from eventbus.transports import _amqp_url


def create(broker: Broker, bus_name: str | None) -> Transport:
    """Import Proton, and make the transport for one broker."""
    try:
        import_module("proton")
    except ImportError as error:
        raise ConfigError(
            f"{broker._scheme}:// needs python-qpid-proton, which cannot be imported ({error}). "
            "Install it with: pip install 'eventbus-actors[amqp1]'"
        ) from None
    from eventbus.transports.amqp1._transport import Amqp1Transport

    return Amqp1Transport(broker, bus_name)


def _conformance(broker: Broker, has_store: bool) -> dict[str, bool]:
    missing = dict.fromkeys(("topics", "wildcards", "groups", "declares", "limits"), False)
    return missing | {"dead_letters": has_store, "parking": has_store}


AMQP1 = Scheme(
    name="amqp1",
    port=5672,
    tls_name="amqp1s",
    tls_port=5671,
    options=("exchange", "topology", "max_frame_size"),
    create=create,
    conformance=_conformance,
    aliases=("tcp",),
    tls_aliases=("amqp+ssl", "ssl", "tls"),
    parameters=_amqp_url.PARAMETERS,
    translate=_amqp_url.translate,
    advice=_amqp_url.ADVICE,
)
