"""MQTT 5 and 3.1.1 on paho, over TCP, TLS and WebSockets.

This module describes the schemes and does not import paho. Start reading at `_transport`.
"""

from collections.abc import Sequence
from typing import Any

from actors.ports import Transport
from eventbus._broker import Broker, Scheme, Will, WireProtocol
from eventbus._topics import dotted, parse_topic, slashed
from eventbus._url import Url
from eventbus._validation import caught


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


def private_prefix(broker: Broker) -> str:
    """The broker's `private_prefix`, spelled with slashes. Raises `ConfigError`."""
    return slashed(parse_topic(broker.private_prefix.strip().rstrip("/"), "private_prefix"))


def _protocol(broker: Broker) -> WireProtocol:
    from eventbus.transports.mqtt._topology import PrivateTopics

    topics = PrivateTopics(private_prefix(broker))
    return WireProtocol("mqtt", broker.mqtt_version, slashes=True, queue_topic=topics.queue)


def _prefix_problems(broker: Broker, urls: Sequence[Url]) -> list[str]:
    given = broker.private_prefix
    if not broker._given("private_prefix") or not (isinstance(given, str) and given):
        return []  # `Broker` reports what is not text.
    if problems := caught(lambda: private_prefix(broker)):
        return problems
    prefix, will = private_prefix(broker), broker.will
    if (first := prefix.partition("/")[0]) in ("$share", "$SYS", "eventbus-queue"):
        return [f"private_prefix cannot start with {first!r}, which is reserved. Choose another."]
    if isinstance(will, Will) and f"{slashed(dotted(will.topic))}/".startswith(f"{prefix}/"):
        return [f"The will's topic is under the private_prefix {prefix!r}. Choose another."]
    return []


def _tcp_problems(broker: Broker, urls: Sequence[Url]) -> list[str]:
    problems = _prefix_problems(broker, urls)
    if any(url.path for url in urls):
        problems += [f"{urls[0].scheme}:// takes no path. Remove it, or use ws:// for WebSockets."]
    return problems


WEBSOCKET = Scheme(
    name="ws",
    port=80,
    tls_name="wss",
    tls_port=443,
    options=("mqtt_version", "client_id", "will", "private_prefix"),
    create=create,
    conformance=_conformance,
    problems=_prefix_problems,
    path_has_segments=True,
    foreign_queues=False,
    passes_query=True,
    protocol=_protocol,
)
MQTT = WEBSOCKET._replace(
    name="mqtt",
    port=1883,
    tls_name="mqtts",
    tls_port=8883,
    problems=_tcp_problems,
    aliases=("tcp",),
    tls_aliases=("mqtt+ssl", "mqtt+tls", "ssl", "tls"),
    passes_query=False,
)
