"""AMQP 1.0. Proton's engine keeps the protocol's state, and is driven here on a dialled socket.

From the bottom up: `_types`, `_encoder` and `_decoder` turn values into bytes and back;
`_addresses` says what a broker calls things; `_peer` and `_login` make a connection, which
`_switchboard` shares out; `_publisher` and `_consumer` do the work of `_driver`.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from eventbus._errors import ConfigError

if TYPE_CHECKING:
    from eventbus._broker import Broker
    from eventbus.transports import Adapter


def create(broker: Broker, bus_name: str | None) -> Adapter:
    """The transport for one broker."""
    try:
        import_module("proton")
    except ImportError as error:
        raise ConfigError(
            f"{broker._scheme}:// needs python-qpid-proton, which cannot be imported ({error}). "
            "Install it with: pip install 'eventbus-actors[amqp1]'"
        ) from None
    from eventbus.transports.amqp1._transport import Amqp1Adapter

    return Amqp1Adapter(broker, bus_name)
