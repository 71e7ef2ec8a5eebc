"""An event's headers on their way out and in, and what a dead letter's say. No I/O."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from actors import headers as reserved_headers
from actors.values import DeadLetterCause, Reason
from eventbus.transports._rabbit_headers import DEATHS, escape, forget_history, restore

if TYPE_CHECKING:
    from actors.values import Message

_CAUSES: dict[object, tuple[Reason, str]] = {
    "maxlen": ("overflow", "The queue was full, and this was its oldest event."),
    "delivery_limit": ("failed", "The broker delivered it as often as its queue allows."),
    "rejected": ("rejected", "A consumer rejected it."),
}
_UNEXPLAINED = DeadLetterCause("rejected", "Another client put it among the dead letters.")


def outbound(message: Message, routed_as: str, *, copy: bool) -> dict[str, Any]:
    """The headers to send."""
    headers = reserved_headers.wire_headers(message, routed_as)
    if headers:
        escape(headers)
        if copy:
            # The broker drops a message whose history makes a retry look like a cycle.
            forget_history(headers)
    return headers


def inbound(message: Message, headers: dict[str, Any]) -> Message:
    """A received message with its headers."""
    if (life := restore(headers)) is not None:
        message = message._replace(expires=time.monotonic() + life)
    return reserved_headers.from_wire(message, headers)


def exhume(
    message: Message, headers: dict[str, Any]
) -> tuple[Message, DeadLetterCause | None, int] | None:
    """What came from a queue of dead letters: the event, the cause if the broker sent it there,
    and the attempts that it had. None for an event that merely expired.
    """
    deaths = headers.get(DEATHS)
    death = deaths[0] if isinstance(deaths, tuple) and deaths else None
    forget_history(headers)
    if not isinstance(death, Mapping):
        return inbound(message, headers), None, 0
    reason = death.get("reason")
    if reason == "expired":
        return None
    keys = death.get("routing-keys")
    if isinstance(keys, tuple) and keys and isinstance(keys[0], str):
        message = message._replace(topic=keys[0])
    message = inbound(message, headers)
    cause = DeadLetterCause(*_CAUSES.get(reason, _UNEXPLAINED))
    attempt = max(message.attempt, 1)
    return message, cause, attempt - 1 if reason == "maxlen" else attempt


def dead_letter(
    message: Message, headers: dict[str, Any], dead_cause: DeadLetterCause | None, group: str
) -> Message | None:
    """The same in the form of `reserved_headers.as_dead`, whoever made it. `cause` is what parsing
    found.
    """
    found = exhume(message, headers)
    if found is None:
        return None
    message, cause, attempts = found
    if cause is None and reserved_headers.DEAD_REASON in message.headers:
        return message
    return reserved_headers.as_dead(message, group, cause or dead_cause or _UNEXPLAINED, attempts)
