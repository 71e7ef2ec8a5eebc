"""What both AMQP transports share: their limits, RabbitMQ's own headers, and a base driver.

An event may leave by one AMQP and come back by the other, so both must treat those headers alike.
"""

import socket
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from actors import headers as reserved_headers
from actors.messages import Acks, ChannelHandle
from actors.model import Message, Outgoing
from actors.ports import DriverListener
from eventbus._broker import Broker
from eventbus._errors import ConfigError, TooLarge
from eventbus.transports._network import Dialer

CLOSE_TIMEOUT = 1.0
FRAME_SIZE = 128 * 1024
"""RabbitMQ's default frame size, and the bus's limit unless `max_frame_size` is given."""
LARGEST_BODY = 512 * 1024 * 1024
"""The largest body that RabbitMQ can be set to take. No received body up to this is dropped."""
MOST_HEADERS = 160
"""The limit on a received message's headers: an event's 128, and what the bus and broker add."""
MOST_DEPTH = 8
"""How many lists and tables may lie within each other in one header."""

DEATHS = "x-death"
RETURNS = "x-delivery-count"
LIFE_LEFT = "eventbus-ttl"
"""The milliseconds that a retry or a delayed event may live once it is due."""
RETRY_DUE = "eventbus-retry-due"
"""When a retry in a classic retry queue is due, and after a space its attempt. That tells it from
the header of an earlier wait, which release 0.1.0 passes on."""
DELAY_BITS = tuple(f"eventbus-delay-{bit}" for bit in range(28))
"""A delayed event has one of these for each level of its ladder in which it is to wait."""
ROUTING_HEADERS = frozenset((*DELAY_BITS, *reserved_headers.HASH_BITS))
"""The headers that only steer a message on the broker. They do not count towards `MOST_HEADERS`."""
_COUNTS = (RETURNS, "x-acquired-count")
_FIRST_DEATH = ("x-first-death-queue", "x-first-death-reason", "x-first-death-exchange")
_LAST_DEATH = ("x-last-death-queue", "x-last-death-reason", "x-last-death-exchange")
_HISTORY = (DEATHS, "x-opt-deaths", *_FIRST_DEATH, *_LAST_DEATH)
BROKER_HEADERS = frozenset((*_COUNTS, *_HISTORY))
# RabbitMQ also routes a message by the keys in these, which would send a retry to other queues.
_ESCAPES = {"CC": "eventbus-cc", "BCC": "eventbus-bcc"}
_ADDED = (reserved_headers.TOPIC, reserved_headers.ATTEMPT, reserved_headers.PATH)
_ANNOTATIONS = {name: f"x-opt-{name}" for name in _ADDED}
_ANNOTATIONS_BACK = {new: old for old, new in _ANNOTATIONS.items()}
_RESTORED = {new: old for old, new in _ESCAPES.items()} | _ANNOTATIONS_BACK


class Malformed(ValueError):
    """Received bytes break the protocol or a limit."""


def check_sendable(message: Message, max_size: int) -> None:
    """Raise `TooLarge` or `ConfigError` for a message that AMQP cannot send as asked."""
    if len(message.body) > max_size:
        raise TooLarge(
            f"The body has {len(message.body)} bytes, and the limit is {max_size}. Send less, or "
            "raise both Broker(max_size=...) and the broker's limit (RabbitMQ's max_message_size)."
        )
    if message.retain:
        raise ConfigError("retain needs MQTT: AMQP keeps no last event for a topic. Leave it out.")


def escape(headers: dict[str, Any]) -> None:
    """Rename the headers that the broker would obey."""
    _rename(headers, _ESCAPES)


def stamp_hash(headers: dict[str, Any]) -> None:
    """Add the headers by which RabbitMQ finds the partition of an event that has a key."""
    if (key := headers.get(reserved_headers.KEY)) is not None:
        headers |= reserved_headers.hash_headers(reserved_headers.key_hash(key))


def to_annotations(headers: dict[str, Any]) -> None:
    """Rename the headers that a copy adds, so that AMQP 1.0 sends them outside the bare message."""
    _rename(headers, _ANNOTATIONS)


def from_annotations(headers: dict[str, Any]) -> None:
    """Undo `to_annotations`."""
    _rename(headers, _ANNOTATIONS_BACK)


def _rename(headers: dict[str, Any], names: Mapping[str, str]) -> None:
    for old, new in names.items():
        if old in headers:
            headers[new] = headers.pop(old)


def restore(headers: dict[str, Any]) -> float | None:
    """Give received headers their own names back, and remove the broker's delivery counts.

    Only a retry or a delayed event also loses the broker's record of dead-lettering, and the
    headers that steered its wait.

    Returns how many seconds a retry or a delayed event has left to live, if it says.
    """
    for name in _COUNTS:
        headers.pop(name, None)
    if not _RESTORED.keys().isdisjoint(headers):
        _rename(headers, _RESTORED)
    is_retry = reserved_headers.ATTEMPT in headers
    if not (is_retry or reserved_headers.DUE in headers):
        return None
    forget_history(headers)
    headers.pop(RETRY_DUE, None)
    for name in headers.keys() & DELAY_BITS:
        del headers[name]
    if not isinstance(left := headers.pop(LIFE_LEFT, None), int):
        return None
    due = None if is_retry else reserved_headers.moment(headers[reserved_headers.DUE])
    return left / 1000 - (0 if due is None else max(time.time() - due, 0))


def forget_history(headers: dict[str, Any]) -> None:
    """Remove the broker's record of dead-lettering."""
    for name in _HISTORY:
        headers.pop(name, None)


class AmqpDriverBase:
    """The part of `ConnectionDriver` that hands each call to a publisher or a consumer."""

    def __init__(self, broker: Broker, name: str, listener: DriverListener) -> None:
        self._broker, self._name, self._listener = broker, name, listener
        self._dialer = Dialer(broker)
        self._socket: socket.socket | None = None
        self._publishers: dict[ChannelHandle, Any] = {}
        self._consumers: dict[ChannelHandle, Any] = {}

    def abort(self) -> None:
        self._dialer.abort()

    def fileno(self) -> int | None:
        return self._socket.fileno() if self._socket else None

    def publish(self, handle: ChannelHandle, first: int, batch: Sequence[Outgoing]) -> None:
        if publisher := self._publishers.get(handle):
            publisher.publish(first, batch)

    def settle(self, handle: ChannelHandle, acks: Acks) -> None:
        if consumer := self._consumers.get(handle):
            consumer.settle(acks)

    def resize(self, handle: ChannelHandle, window: int) -> None:
        if consumer := self._consumers.get(handle):
            consumer.resize(window)

    def count_members(self, handle: ChannelHandle) -> None:
        if consumer := self._consumers.get(handle):
            consumer.count_members()

    def bind(self, handle: ChannelHandle, pattern: str, wanted: bool) -> None:
        if consumer := self._consumers.get(handle):
            consumer.bind(pattern, wanted)

    def close(self, handle: ChannelHandle, last_tag: int | None = None) -> None:
        if channel := self._consumers.get(handle) or self._publishers.get(handle):
            channel.close()

    def probe(self, answer: Callable[[float | None], None]) -> None:
        consumers = list(self._consumers.values())
        dues: list[float | None] = []

        def on_due(due: float | None) -> None:
            dues.append(due)
            if len(dues) == len(consumers):
                answer(min((due for due in dues if due is not None), default=None))

        for consumer in consumers:
            consumer.probe(on_due)
        if not consumers:
            answer(None)
