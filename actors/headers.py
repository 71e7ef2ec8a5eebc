"""The reserved headers, and the functions that write and read them.

Retries and dead letters carry their topic, attempt and cause in these headers. Any message carries
in them the properties that its protocol has no place for.

These names are stored on brokers and in store files, so they never change.
"""

import contextlib
import hashlib
import math
import time
from functools import lru_cache
from typing import Any, get_args
from urllib.parse import quote, unquote

from pyrsistent import pmap

from actors.model import EMPTY, DeadLetterCause, Message, Properties, Reason

TOPIC = "eventbus-topic"
ATTEMPT = "eventbus-attempt"
DEAD_GROUP = "eventbus-dead-group"
DEAD_REASON = "eventbus-dead-reason"
DEAD_ERROR = "eventbus-dead-error"
DEAD_ATTEMPTS = "eventbus-dead-attempts"
DEAD_TIME = "eventbus-dead-time"
DEAD_TRACEBACK = "eventbus-dead-traceback"
"""Percent-encoded, so that it is printable ASCII."""
PRIORITY = "eventbus-priority"
TYPE = "eventbus-type"
APP_ID = "eventbus-app-id"
USER_ID = "eventbus-user-id"
"""Used only in a store, since a broker would not check it against the publisher's login."""
NATIVE = "eventbus-native"
DUE = "eventbus-due"
KEY = "eventbus-key"
HASH_BITS = tuple(f"eventbus-hash-{bit}" for bit in range(8))
"""For routing on RabbitMQ: each of these headers has one bit of `key_hash`, as "0" or "1"."""
PATH = "eventbus-path"
"""Lists the forwarders that an event has passed, with commas."""
HANDED_BACK = "eventbus-handed-back"
"""The first and last times that members with no pattern for an event gave it back to the group."""
CONSUMED = frozenset(
    (TOPIC, ATTEMPT, PRIORITY, TYPE, APP_ID, USER_ID, NATIVE, DUE, KEY, *HASH_BITS)
)
"""The headers that are removed from a received message. An application cannot use these names."""
MOST_PRIORITY = 255
REASONS: tuple[Reason, ...] = get_args(Reason)
MOST_PARTITIONS = 1 << len(HASH_BITS)
_CAUSE = (DEAD_GROUP, DEAD_REASON, DEAD_ERROR, DEAD_ATTEMPTS)
_DETAILS = (DEAD_TIME, DEAD_TRACEBACK)
"""The headers of the cause that older releases do not know, and so leave on a replayed event."""
_MAX_ERROR = 1000
_TRACEBACK_START, _TRACEBACK_END = 2000, 6000
_PRINTABLE = "".join(map(chr, range(32, 127)))


@lru_cache(4096)
def key_hash(key: str) -> int:
    """The first byte of a key's SHA-256. Its partition is this, modulo the group's count."""
    return hashlib.sha256(key.encode()).digest()[0]


def hash_headers(number: int, bits: int = len(HASH_BITS)) -> dict[str, str]:
    """The headers for the lowest bits of a hash, or of a partition's number."""
    return {name: "01"[number >> bit & 1] for bit, name in enumerate(HASH_BITS[:bits])}


def wire_headers(message: Message, routed_as: str) -> dict[str, Any]:
    """The headers to send, given the key or topic that the message travels under."""
    headers = {} if message.headers is EMPTY else dict(message.headers.items())
    if routed_as != message.topic:
        headers[TOPIC] = message.topic
    if message.attempt:
        headers[ATTEMPT] = message.attempt
    if message.properties.due is not None:
        headers[DUE] = repr(message.properties.due)
    if message.properties.key is not None:
        headers[KEY] = message.properties.key
    return headers


def property_headers(properties: Properties) -> dict[str, Any]:
    """The headers that carry these properties, except for the user id."""
    priority = None if properties.priority is None else str(properties.priority)
    found = {
        PRIORITY: priority,
        TYPE: properties.type,
        APP_ID: properties.app_id,
        NATIVE: properties.native,
        DUE: None if properties.due is None else repr(properties.due),
        KEY: properties.key,
    }
    return {name: value for name, value in found.items() if value is not None}


def take_properties(properties: Properties, headers: dict[str, Any]) -> Properties:
    """Undo `property_headers`: remove those headers, and add what they say to `properties`."""
    found: dict[str, Any] = {}
    headers.pop(USER_ID, None)
    for name in HASH_BITS if HASH_BITS[0] in headers else ():
        headers.pop(name, None)
    if type(headers.get(KEY)) is int:  # Another client may send one as a number.
        headers[KEY] = str(headers[KEY])
    if PRIORITY in headers:
        found["priority"] = min(count(headers.pop(PRIORITY)), MOST_PRIORITY)
    if (due := moment(headers.pop(DUE, None))) is not None:
        found["due"] = due
    for name, field, kind in (
        (TYPE, "type", str),
        (APP_ID, "app_id", str),
        (NATIVE, "native", bytes),
        (KEY, "key", str),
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
    if attempt and DEAD_REASON not in headers:
        for name in _DETAILS:
            headers.pop(name, None)
    properties = take_properties(message.properties, headers)
    return message._replace(
        topic=topic if isinstance(topic, str) else message.topic,
        headers=pmap(headers) if headers else EMPTY,
        attempt=attempt,
        properties=properties,
    )


def as_dead(message: Message, group: str, dead_cause: DeadLetterCause, attempts: int) -> Message:
    """The dead letter for a message that is given up now: it says why, and no longer expires."""
    return dead_since(time.time(), message, group, dead_cause, attempts)


def dead_since(
    at: float | None, message: Message, group: str, dead_cause: DeadLetterCause, attempts: int
) -> Message:
    """As `as_dead`, for a message that was given up at that time, or at an unknown one."""
    # MQTT brokers disconnect a client for a control character in a property.
    error = "".join(c if c.isprintable() else " " for c in dead_cause.error[:_MAX_ERROR])
    headers = {name: value for name, value in message.headers.items() if name not in _DETAILS}
    headers.update(zip(_CAUSE, (group, dead_cause.reason, error, attempts), strict=True))
    if at is not None:
        headers[DEAD_TIME] = repr(float(at))
    if dead_cause.traceback:
        text = dead_cause.traceback.replace("%", "%25").replace("\n", "%0A")
        if not (text.isascii() and text.isprintable()):
            text = quote(text, _PRINTABLE, errors="replace")
        headers[DEAD_TRACEBACK] = shortened(text)
    return message._replace(
        headers=pmap(headers), persist=True, expires=None, retain=False, attempt=0
    )


def shortened(traceback: str) -> str:
    """A traceback cut to at most 8,000 characters, by leaving out its middle."""
    if len(traceback) <= _TRACEBACK_START + _TRACEBACK_END:
        return traceback
    return f"{traceback[:_TRACEBACK_START]} [...] {traceback[7 - _TRACEBACK_END :]}"


def reason_of(letter: Message) -> Reason:
    """Why a dead letter was given up."""
    claimed = letter.headers.get(DEAD_REASON)
    return next((reason for reason in REASONS if reason == claimed), "failed")


def error_of(letter: Message) -> str:
    """The line that describes a dead letter's error."""
    return str(letter.headers.get(DEAD_ERROR, ""))


def time_of(letter: Message) -> float | None:
    """When a dead letter was given up, if it says so."""
    return moment(letter.headers.get(DEAD_TIME))


def traceback_of(letter: Message) -> str | None:
    """The traceback of a dead letter, if it has one."""
    text = letter.headers.get(DEAD_TRACEBACK)
    return unquote(text) if isinstance(text, str) else None


def replayed(message: Message) -> Message:
    """A dead letter as the event that it was, ready for a first attempt."""
    own = (*_CAUSE, *_DETAILS, HANDED_BACK)
    headers = {name: value for name, value in message.headers.items() if name not in own}
    return message._replace(headers=pmap(headers) if headers else EMPTY, attempt=1)


def moment(value: object) -> float | None:
    """Read a time from a header's value, which is text so that no protocol rounds it."""
    with contextlib.suppress(ValueError):
        if isinstance(value, str) and math.isfinite(seconds := float(value)):
            return seconds
    return None


def count(value: object) -> int:
    """Read a count from a header's value, or 0. MQTT turns it to text, and clients may spoil it."""
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 10:
        return int(value)
    return value if isinstance(value, int) and 0 <= value < 10**9 else 0
