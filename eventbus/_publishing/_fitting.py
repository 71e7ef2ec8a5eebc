"""Gives a message its optional properties, and the form in which a link can carry it."""

from __future__ import annotations

from time import monotonic
from typing import TYPE_CHECKING, Any

from actors.values import EMPTY, Message, Outgoing
from eventbus import _checks as checks
from eventbus._brokers._links import adapter
from eventbus._codecs import REFERENCE
from eventbus._errors import ConfigError, raise_problems
from eventbus._headers import check_text, freeze

if TYPE_CHECKING:
    from collections.abc import Mapping

    from actors.plan import BrokerClient
    from eventbus._codecs import Format

_LONGEST_TTL = 30 * 86_400


def _with_context(message: Message, carrier: dict[str, str]) -> Message:
    """Headers that a handler passes on hold the context of the event before, which gives way."""
    if message.headers is not EMPTY:
        stale = {*carrier, "tracestate"} if "traceparent" in carrier else carrier
        carrier = {k: v for k, v in message.headers.items() if k.lower() not in stale} | carrier
    return message._replace(headers=freeze(carrier))


def detailed(
    message: Message,
    headers: Mapping[str, Any] | None,
    id: str | None,
    correlation_id: str | None,
    content_type: str | None,
    ttl: float | None,
) -> Message:
    """The message with these arguments of `publish`, checked."""
    kind, expires = message.content_type, None
    if ttl is not None:
        raise_problems(checks.number("ttl", ttl))
        if ttl > _LONGEST_TTL:
            raise ConfigError(f"ttl is at most 30 days: {_LONGEST_TTL:,} seconds.")
        expires = monotonic() + ttl
    if content_type is not None and kind is not REFERENCE:
        kind = check_text("content_type", content_type)
    id = message.id if id is None else check_text("id", id)
    if correlation_id is not None:
        correlation_id = check_text("correlation_id", correlation_id)
    return message._replace(
        content_type=kind,
        id=id,
        headers=freeze(headers),
        correlation_id=correlation_id,
        expires=expires,
    )


def carrying(
    name: str | None,
    carrier: dict[str, str],
    broker: BrokerClient,
    outgoing: Outgoing,
    form: Format,
    explicit: bool,
) -> Outgoing:
    """As `fitted`, with as much of a trace's context as there is room for."""
    while carrier and (form.wrap is not None or adapter(broker).carries_properties):
        try:
            traced = outgoing._replace(message=_with_context(outgoing.message, carrier))
            return fitted(name, broker, traced, form, explicit)
        except Exception:
            lighter = {name: value for name, value in carrier.items() if name != "baggage"}
            carrier = lighter if lighter != carrier else {}
    return fitted(name, broker, outgoing, form, explicit)


def fitted(
    name: str | None, broker: BrokerClient, outgoing: Outgoing, form: Format, explicit: bool
) -> Outgoing:
    """The event as one link can carry it. Raises if it cannot."""
    transport, message = adapter(broker), outgoing.message
    if form.content_type is REFERENCE and broker.buffer is not None:
        raise ConfigError(
            "The reference codec hands over the object itself, so it works in this process "
            "only. On a broker, use codec='json'."
        )
    if form.wrap is not None:
        message = form.wrap(message, name)
        if not transport.carries_properties:
            message = message._replace(headers=EMPTY, correlation_id=None, reply_to=None)
        outgoing = outgoing._replace(message=message)
    elif explicit and not transport.carries_properties:
        raise ConfigError(
            "MQTT 3.1.1 cannot carry an id or a content type. Use mqtt_version='5', or "
            "codec='cloudevents', which puts them in the body."
        )
    transport.check(outgoing)
    return outgoing
