"""The reserved headers. Retries and dead letters carry their topic, attempt and cause in them, and
any message the properties that its protocol has no place for.

These names are stored on brokers and in store files, so they never change.
"""

import contextlib
import math
from typing import Any

from pyrsistent import pmap

from actors.model import EMPTY, DeadLetterCause, Message, Properties

TOPIC = "eventbus-topic"
ATTEMPT = "eventbus-attempt"
DEAD_GROUP = "eventbus-dead-group"
DEAD_REASON = "eventbus-dead-reason"
DEAD_ERROR = "eventbus-dead-error"
DEAD_ATTEMPTS = "eventbus-dead-attempts"
PRIORITY = "eventbus-priority"
TYPE = "eventbus-type"
APP_ID = "eventbus-app-id"
USER_ID = "eventbus-user-id"
"""Only in a store. On a broker, nobody would vouch for it."""
NATIVE = "eventbus-native"
DUE = "eventbus-due"
PATH = "eventbus-path"
"""Lists the forwarders that an event has passed, with commas."""
CONSUMED = frozenset((TOPIC, ATTEMPT, PRIORITY, TYPE, APP_ID, USER_ID, NATIVE, DUE))
"""Those that a received message loses, so that an application cannot use their names."""
MOST_PRIORITY = 255
_CAUSE = (DEAD_GROUP, DEAD_REASON, DEAD_ERROR, DEAD_ATTEMPTS)
_MAX_ERROR = 1000


def wire_headers(message: Message, routed_as: str) -> dict[str, Any]:
    """The headers to send, given the key or topic that the message travels under."""
    headers = {} if message.headers is EMPTY else dict(message.headers.items())
    if routed_as != message.topic:
        headers[TOPIC] = message.topic
    if message.attempt:
        headers[ATTEMPT] = message.attempt
    if message.properties.due is not None:
        headers[DUE] = repr(message.properties.due)
    return headers


def property_headers(properties: Properties) -> dict[str, Any]:
    """The properties as headers, but for the user id."""
    priority = None if properties.priority is None else str(properties.priority)
    found = {
        PRIORITY: priority,
        TYPE: properties.type,
        APP_ID: properties.app_id,
        NATIVE: properties.native,
        DUE: None if properties.due is None else repr(properties.due),
    }
    return {name: value for name, value in found.items() if value is not None}


def take_properties(properties: Properties, headers: dict[str, Any]) -> Properties:
    """Undo `property_headers`: remove those headers, and add what they say to `properties`."""
    found: dict[str, Any] = {}
    headers.pop(USER_ID, None)
    if PRIORITY in headers:
        found["priority"] = min(count(headers.pop(PRIORITY)), MOST_PRIORITY)
    if (due := moment(headers.pop(DUE, None))) is not None:
        found["due"] = due
    for name, field, kind in (
        (TYPE, "type", str),
        (APP_ID, "app_id", str),
        (NATIVE, "native", bytes),
    ):
        if isinstance(value := headers.pop(name, None), kind):
            found[field] = value
    return properties._replace(**found) if found else properties


def from_wire(message: Message, headers: dict[str, Any]) -> Message:
    """Give a received message its headers, and the topic, attempt and properties among them."""
    if CONSUMED.isdisjoint(headers):
        return message._replace(headers=pmap(headers) if headers else EMPTY)
    topic = headers.pop(TOPIC, None)
    attempt = count(headers.pop(ATTEMPT, 0))
    properties = take_properties(message.properties, headers)
    return message._replace(
        topic=topic if isinstance(topic, str) else message.topic,
        headers=pmap(headers) if headers else EMPTY,
        attempt=attempt,
        properties=properties,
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


def moment(value: object) -> float | None:
    """A time from a header, where it is text so that no protocol rounds it."""
    with contextlib.suppress(ValueError):
        if isinstance(value, str) and math.isfinite(seconds := float(value)):
            return seconds
    return None


def count(value: object) -> int:
    """A counter from a header, which MQTT turns to text and other clients may spoil."""
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 10:
        return int(value)
    return value if isinstance(value, int) and 0 <= value < 10**9 else 0
