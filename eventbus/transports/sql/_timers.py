"""The statements that add and cancel delayed events, on the bus's or the application's side."""

from typing import Any, TypeAlias

from eventbus.transports.backend._codec import DelayedEvent
from eventbus.transports.sql._dialect import COLUMNS, Dialect

CLOCK_STEP = 0.002
"""SQLite's clock counts milliseconds, and nothing may be early."""
_KEPT = f"queue, due, expires, {COLUMNS}".split(", ")
# Two transactions may replace one id at once, and neither can see or remove the other's row.
_ADD = f"""INSERT INTO {{t}}timers (scope, replaces, {", ".join(_KEPT)}) VALUES (
    :scope, :replaces, :queue, {{now}} + CAST(:delay AS double precision),
    {{now}} + CAST(:ttl AS double precision), :topic, :body, :id, :content_type, :time, :properties
) ON CONFLICT (id, scope) WHERE replaces
DO UPDATE SET {", ".join(f"{name} = excluded.{name}" for name in _KEPT)}"""

Template: TypeAlias = tuple[str, dict[str, Any]]


def cancelling(id: str, scope: str) -> Template:
    """The DELETE for an id, with a row for each event. It waits for one that is being routed."""
    delete = "DELETE FROM {t}timers WHERE id = :id AND scope = :scope RETURNING 1"
    return delete, {"id": id, "scope": scope}


def adding(event: DelayedEvent, dialect: Dialect) -> list[Template]:
    """The statements that add a delayed event, to be run in order in one transaction."""
    values = {name: getattr(event, name) for name in event.__struct_fields__}
    if dialect.vendor == "sqlite":
        values |= {"time": event.time and repr(event.time), "delay": padded(event.delay)}
    before = [cancelling(event.id or "", event.scope)] if event.replaces else []
    return [*before, (_ADD, values)]


def padded(delay: float) -> float:
    """A delay plus `CLOCK_STEP`, so that SQLite's coarse clock never ends it early."""
    return delay and delay + CLOCK_STEP
