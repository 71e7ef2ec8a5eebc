"""What both AMQP transports refuse to send or to read. No I/O."""

from __future__ import annotations

from typing import TYPE_CHECKING

from eventbus._errors import ConfigError, TooLarge

if TYPE_CHECKING:
    from actors.values import Message

FRAME_SIZE = 128 * 1024
"""RabbitMQ's default, and the most that the bus agrees to unasked."""
LARGEST_BODY = 512 * 1024 * 1024
"""The most that RabbitMQ can be set to take. Up to this, no body that arrives is ever dropped."""
MOST_HEADERS = 160
"""An event's 128, and room for those that the bus and the broker add."""
MOST_DEPTH = 8
"""How many lists and tables may lie within each other in one header."""


class Malformed(ValueError):
    """These bytes break the protocol or a limit."""


def check_sendable(message: Message, max_size: int) -> None:
    """See `Adapter.check`."""
    if len(message.body) > max_size:
        raise TooLarge(
            f"The body has {len(message.body)} bytes, and the limit is {max_size}. Send less, or "
            "raise both Broker(max_size=...) and the broker's limit (RabbitMQ's max_message_size)."
        )
    if message.retain:
        raise ConfigError("retain needs MQTT: AMQP keeps no last event for a topic. Leave it out.")
