"""Trace context in headers, through the global propagator."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from opentelemetry import propagate
from opentelemetry.context import Context

from actors.values import EMPTY

if TYPE_CHECKING:
    from pyrsistent.typing import PMap

NO_CONTEXT = Context()


def carrier_of(context: Context | None) -> dict[str, str]:
    """A context, or the current one, as headers."""
    carrier: dict[str, str] = {}
    propagate.inject(carrier, context)
    return carrier


def context_in(headers: PMap[str, Any]) -> Context:
    """The context that came with an event. Propagators take only text, under lower-case names."""
    if headers is EMPTY:
        return NO_CONTEXT
    carrier = {}
    for name, value in headers.iteritems():
        if isinstance(value, str):
            carrier[name.lower()] = value
        elif isinstance(value, bytes):
            carrier[name.lower()] = value.decode(errors="replace")
    try:
        return propagate.extract(carrier, NO_CONTEXT)
    except Exception:  # Anybody may have written these headers.
        return NO_CONTEXT
