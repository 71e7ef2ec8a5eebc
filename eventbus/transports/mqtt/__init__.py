"""MQTT 5 and 3.1.1 on paho, over TCP, TLS and WebSockets.

This module describes the schemes and imports no library. Start reading at `_transport`.
"""

from collections.abc import Sequence
from typing import Any

from actors.ports import Transport
from eventbus._broker import Broker, Scheme, Url


def create(broker: Broker, bus_name: str | None) -> Transport:
    """Import paho, and make the transport for one broker."""
    from eventbus.transports.mqtt._transport import MqttTransport

    return MqttTransport(broker, bus_name)


def _conformance(broker: Broker, has_store: bool) -> dict[str, Any]:
    needs_v5 = ("sharing", "properties", "ttl", "mandatory", "prefetch")
    return {
        **dict.fromkeys(needs_v5, broker.mqtt_version == "5"),
        **dict.fromkeys(("exchanges", "limits", "free_acks"), False),
        "retain": True,
        "parking": has_store,
        "ttl_step": 1.0,
    }


def _path_problems(broker: Broker, urls: Sequence[Url]) -> list[str]:
    if any(url.path for url in urls):
        return [f"{urls[0].scheme}:// takes no path. Remove it, or use ws:// for WebSockets."]
    return []


WEBSOCKET = Scheme(
    name="ws",
    port=80,
    tls_name="wss",
    tls_port=443,
    options=("mqtt_version", "client_id", "will"),
    create=create,
    conformance=_conformance,
    path_has_segments=True,
    foreign_queues=False,
)
MQTT = WEBSOCKET._replace(
    name="mqtt", port=1883, tls_name="mqtts", tls_port=8883, problems=_path_problems
)
