"""The transports, one folder each, and the modules that several of them share.

Importing this package registers the built-in URL schemes, and loads no broker's library.
"""

from functools import partial

from actors.ports import Transport
from eventbus._broker import FINDERS, SCHEMES, Broker, Scheme, register
from eventbus._errors import ConfigError
from eventbus.transports import amqp, amqp1, mqtt, sql
from eventbus.transports.backend import Backend, BackendEvent, BackendQueue, Claim

__all__ = ["Backend", "BackendEvent", "BackendQueue", "Claim"]

_ENTRY_POINTS = "eventbus.transports"


def transport_for(broker: Broker, bus_name: str | None) -> Transport:
    """Load the broker's library, and make its transport."""
    return SCHEMES[broker._scheme].create(broker, bus_name)


def _find_plugin(name: str) -> Scheme | None:
    """The scheme that an installed package offers under this name. Raises `ConfigError`."""
    from importlib.metadata import entry_points

    for entry in entry_points(group=_ENTRY_POINTS, name=name):
        try:
            kind = entry.load()
        except Exception as error:
            raise ConfigError(
                f"The transport for {name}:// cannot be loaded from {entry.value}: {error!r}. "
                "Check how its package is installed."
            ) from error
        if not (isinstance(kind, type) and issubclass(kind, Backend)):
            raise ConfigError(
                f"The entry point for {name}:// must name a subclass of "
                f"eventbus.transports.Backend, and names {entry.value}."
            )
        features = {"exchanges": False, "limits": kind.keeps_limits}
        return Scheme(
            name=name,
            port=0,
            tls_name=name,
            tls_port=0,
            options=(),
            create=partial(_adapt, kind),
            conformance=lambda broker, has_store: features,  # noqa: B023
            problems=_plugin_problems,
            path_has_segments=True,
            foreign_queues=False,
            passes_query=True,
            any_hosts=True,
        )
    return None


def _plugin_problems(broker: Broker, urls: object) -> list[str]:
    given = [name for name in ("tls", "failover") if broker._given(name)]
    return [f"This transport takes no {name}=. Put its options in the URL." for name in given]


def _adapt(kind: type[Backend], broker: Broker, bus_name: str | None) -> Transport:
    from eventbus.transports.backend._transport import BackendTransport

    return BackendTransport(broker, kind)


for _scheme in (amqp.AMQP, mqtt.MQTT, mqtt.WEBSOCKET, amqp1.AMQP1, sql.POSTGRESQL, sql.SQLITE):
    register(_scheme)
FINDERS.append(_find_plugin)
