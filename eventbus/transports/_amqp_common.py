"""What both AMQP transports share: their limits, RabbitMQ's own headers, and a base driver.

An event may leave by one AMQP and come back by the other, so both must treat those headers alike.
"""

import socket
from collections.abc import Callable, Sequence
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
"""RabbitMQ's default, and the most that the bus agrees to unasked."""
LARGEST_BODY = 512 * 1024 * 1024
"""The most that RabbitMQ can be set to take. Up to this, no body that arrives is ever dropped."""
MOST_HEADERS = 160
"""An event's 128, and room for those that the bus and the broker add."""
MOST_DEPTH = 8
"""How many lists and tables may lie within each other in one header."""

DEATHS = "x-death"
RETURNS = "x-delivery-count"
LIFE_LEFT = "eventbus-ttl"
"""The milliseconds that a retry may live once it is due. Its `expiration` holds its delay."""
_COUNTS = (RETURNS, "x-acquired-count")
_FIRST_DEATH = ("x-first-death-queue", "x-first-death-reason", "x-first-death-exchange")
_LAST_DEATH = ("x-last-death-queue", "x-last-death-reason", "x-last-death-exchange")
_HISTORY = (DEATHS, "x-opt-deaths", *_FIRST_DEATH, *_LAST_DEATH)
# RabbitMQ also routes a message by the keys in these, which would send a retry to other queues.
_ESCAPES = (("CC", "eventbus-cc"), ("BCC", "eventbus-bcc"))


class Malformed(ValueError):
    """These bytes break the protocol or a limit."""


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
    for name, harmless in _ESCAPES:
        if name in headers:
            headers[harmless] = headers.pop(name)


def restore(headers: dict[str, Any]) -> float | None:
    """Undo `escape` and remove the broker's counts, and from a retry its dead-letter history.

    Returns how many seconds a retry has left to live, if it says.
    """
    for name in _COUNTS:
        headers.pop(name, None)
    for name, harmless in _ESCAPES:
        if harmless in headers:
            headers[name] = headers.pop(harmless)
    if reserved_headers.ATTEMPT not in headers:
        return None
    forget_history(headers)
    left = headers.pop(LIFE_LEFT, None)
    return left / 1000 if isinstance(left, int) else None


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
