"""The reserved headers, in which retries and dead letters carry their topic, attempt and cause.

These names are stored on brokers and in store files, so they never change.
"""

from typing import Any

from pyrsistent import pmap

from actors.model import EMPTY, DeadLetterCause, Message

TOPIC = "eventbus-topic"
ATTEMPT = "eventbus-attempt"
DEAD_GROUP = "eventbus-dead-group"
DEAD_REASON = "eventbus-dead-reason"
DEAD_ERROR = "eventbus-dead-error"
DEAD_ATTEMPTS = "eventbus-dead-attempts"
_CAUSE = (DEAD_GROUP, DEAD_REASON, DEAD_ERROR, DEAD_ATTEMPTS)
_MAX_ERROR = 1000


def wire_headers(message: Message, routed_as: str) -> dict[str, Any]:
    """The headers to send, given the key or topic that the message travels under."""
    headers = {} if message.headers is EMPTY else dict(message.headers.items())
    if routed_as != message.topic:
        headers[TOPIC] = message.topic
    if message.attempt:
        headers[ATTEMPT] = message.attempt
    return headers


def from_wire(message: Message, headers: dict[str, Any]) -> Message:
    """Undo `wire_headers`: give a received message its headers, topic and attempt."""
    topic = headers.pop(TOPIC, None)
    attempt = count(headers.pop(ATTEMPT, 0))
    return message._replace(
        topic=topic if isinstance(topic, str) else message.topic,
        headers=pmap(headers) if headers else EMPTY,
        attempt=attempt,
    )


def as_dead(message: Message, group: str, dead_cause: DeadLetterCause, attempts: int) -> Message:
    """The dead letter for a message: it says why, and no longer expires."""
    # MQTT brokers disconnect a client for a control character in a property.
    error = "".join(c if c.isprintable() else " " for c in dead_cause.error[:_MAX_ERROR])
    cause = dict(zip(_CAUSE, (group, dead_cause.reason, error, attempts), strict=True))
    return message._replace(
        headers=message.headers.update(cause), persist=True, expires=None, retain=False, attempt=0
    )


def replayed(message: Message) -> Message:
    """A dead letter as the event that it was, ready for a first attempt."""
    headers = {name: value for name, value in message.headers.items() if name not in _CAUSE}
    return message._replace(headers=pmap(headers) if headers else EMPTY, attempt=1)


def count(value: object) -> int:
    """A counter from a header, which MQTT turns to text and other clients may spoil."""
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 10:
        return int(value)
    return value if isinstance(value, int) and 0 <= value < 10**9 else 0
