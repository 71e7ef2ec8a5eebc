"""Keeps an event's headers apart from those that RabbitMQ writes or obeys. No I/O."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from actors import marks
from actors.values import Flaw, Reason

if TYPE_CHECKING:
    from actors.values import Message

DEATHS = "x-death"
RETURNS = "x-delivery-count"
LIFE_LEFT = "eventbus-ttl"
"""In milliseconds, once a retry is due: its own expiration is taken up by its delay."""
_COUNTS = (RETURNS, "x-acquired-count")
_HISTORY = (
    DEATHS,
    *(
        f"x-{which}-death-{what}"
        for which in ("first", "last")
        for what in ("queue", "reason", "exchange")
    ),
)
# RabbitMQ also routes a message by the keys in these, which would send a retry to other queues.
_ESCAPES = (("CC", "eventbus-cc"), ("BCC", "eventbus-bcc"))
_CAUSES: dict[object, tuple[Reason, str]] = {
    "maxlen": ("overflow", "The queue was full, and this was its oldest event."),
    "delivery_limit": ("failed", "The broker delivered it as often as its queue allows."),
    "rejected": ("rejected", "A consumer rejected it."),
}
_UNEXPLAINED = Flaw("rejected", "Another client put it among the dead letters.")


def outbound(message: Message, routed_as: str, *, copy: bool) -> dict[str, Any]:
    """The headers to send."""
    headers = marks.wire_headers(message, routed_as)
    if headers:
        for name, escape in _ESCAPES:
            if name in headers:
                headers[escape] = headers.pop(name)
        if copy:
            # The broker drops a message whose history makes a retry look like a cycle.
            _remove(headers, _HISTORY)
    return headers


def inbound(message: Message, headers: dict[str, Any]) -> Message:
    """A received message with its headers. Somebody else's dead letter keeps its history."""
    _remove(headers, _COUNTS)
    if marks.ATTEMPT in headers:
        _remove(headers, _HISTORY)
        if isinstance(left := headers.pop(LIFE_LEFT, None), int):
            message = message._replace(expires=time.monotonic() + left / 1000)
    for name, escape in _ESCAPES:
        if escape in headers:
            headers[name] = headers.pop(escape)
    return marks.from_wire(message, headers)


def exhume(message: Message, headers: dict[str, Any]) -> tuple[Message, Flaw | None, int] | None:
    """What came from a queue of dead letters: the event, the cause if the broker sent it there,
    and the attempts that it had. None for an event that merely expired.
    """
    deaths = headers.get(DEATHS)
    death = deaths[0] if isinstance(deaths, tuple) and deaths else None
    _remove(headers, _HISTORY)
    if not isinstance(death, Mapping):
        return inbound(message, headers), None, 0
    reason = death.get("reason")
    if reason == "expired":
        return None
    keys = death.get("routing-keys")
    if isinstance(keys, tuple) and keys and isinstance(keys[0], str):
        message = message._replace(topic=keys[0])
    message = inbound(message, headers)
    cause = Flaw(*_CAUSES.get(reason, _UNEXPLAINED))
    attempt = max(message.attempt, 1)
    return message, cause, attempt - 1 if reason == "maxlen" else attempt


def dead_letter(
    message: Message, headers: dict[str, Any], flaw: Flaw | None, group: str
) -> Message | None:
    """The same in the form of `marks.as_dead`, whoever made it. `flaw` is what parsing found."""
    found = exhume(message, headers)
    if found is None:
        return None
    message, cause, attempts = found
    if cause is None and marks.DEAD_REASON in message.headers:
        return message
    return marks.as_dead(message, group, cause or flaw or _UNEXPLAINED, attempts)


def _remove(headers: dict[str, Any], names: tuple[str, ...]) -> None:
    for name in names:
        headers.pop(name, None)
