"""Computes when a schedule ticks. It has no clock and no I/O.

Times are whole microseconds since the epoch, so that replicas agree on each tick exactly.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import takewhile
from typing import Any, Literal, NamedTuple

from eventbus import _validation as checks
from eventbus._errors import ConfigError, raise_problems

SECOND = 1_000_000
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SHORTEST = 0.001
_LOOKS_BACK = (60, 3600, 86_400, 32 * 86_400, 367 * 86_400, 100 * 366 * 86_400)
"""The ever longer spans, in seconds, in which `latest` searches for a tick."""


def as_datetime(moment: int) -> datetime:
    """Convert microseconds since the epoch to a `datetime` in UTC."""
    return _EPOCH + timedelta(microseconds=moment)


class Recurrence(ABC):
    """The ticks of a schedule. Databases keep its `str`, to tell when it has changed."""

    @abstractmethod
    def ticks(self, after: int) -> Iterator[int]:
        """Yield every tick later than `after`, in order."""

    def between(self, after: int, through: int) -> Iterator[int]:
        """Yield the ticks later than `after`, up to and including `through`."""
        return takewhile(through.__ge__, self.ticks(after))

    def latest(self, after: int, through: int) -> int | None:
        """The last tick that `between` would yield, found without going through them all."""
        for seconds in _LOOKS_BACK:
            if found := max(
                self.between(max(after, through - seconds * SECOND), through), default=0
            ):
                return found
        return None


@dataclass(frozen=True)
class _Every(Recurrence):
    interval: int

    def ticks(self, after: int) -> Iterator[int]:
        return iter(range((after // self.interval + 1) * self.interval, 2**63, self.interval))

    def __str__(self) -> str:
        return f"every {self.interval / SECOND}"


@dataclass(frozen=True)
class _Cron(Recurrence):
    expression: str
    zone: tzinfo

    def ticks(self, after: int) -> Iterator[int]:
        from cronsim import CronSim

        # In the hour that repeats when clocks go back, CronSim may start with a tick that is past.
        for local in CronSim(self.expression, as_datetime(after).astimezone(self.zone)):
            if (tick := round(local.timestamp()) * SECOND) > after:
                yield (after := tick)

    def __str__(self) -> str:
        return f"cron {self.expression} {self.zone}"


class ScheduleSpec(NamedTuple):
    """The arguments of `Bus.schedule`."""

    address: object
    data: object
    name: str
    recurrence: Recurrence
    missed: Literal["latest", "skip", "all"]

    @classmethod
    def of(
        cls, address: object, data: object, name: Any, cron: Any, every: Any, tz: Any, missed: Any
    ) -> ScheduleSpec:
        """Check the arguments, and build the spec. Raises `ConfigError`."""
        problems = checks.name("name", name)
        problems += checks.choice("missed", missed, ("latest", "skip", "all"))
        raise_problems(problems + checks.caught(lambda: _recurrence(cron, every, tz)))
        return cls(address, data, name, _recurrence(cron, every, tz), missed)


def _recurrence(cron: object, every: Any, tz: object) -> Recurrence:
    zone = _zone(tz)
    if (cron is None) == (every is None):
        raise ConfigError("A schedule needs either cron='0 3 * * *' or every=60, and not both.")
    if cron is not None:
        return _cron(cron, zone)
    if (interval := checks.delay("every", every)) < _SHORTEST:
        raise ConfigError(f"every must be at least {_SHORTEST} seconds, and is {every!r}.")
    return _Every(round(interval * SECOND))


def _cron(expression: object, zone: tzinfo) -> Recurrence:
    from cronsim import CronSimError

    cron, why = _Cron(" ".join(str(expression).upper().split()), zone), "No date matches it"
    try:
        if next(cron.ticks(round(datetime.now(UTC).timestamp()) * SECOND), None) is not None:
            return cron
    except CronSimError as error:
        why = str(error)
    raise ConfigError(
        f"cron cannot be {expression!r}: {why}. Give minute, hour, day, month and weekday, such as "
        "'30 2 * * MON-FRI'."
    )


def _zone(tz: object) -> tzinfo:
    from zoneinfo import ZoneInfo

    if isinstance(tz, tzinfo):
        return tz
    try:
        return UTC if tz == "UTC" else ZoneInfo(str(tz))
    except (LookupError, ValueError, OSError):
        raise ConfigError(
            f"tz cannot be {tz!r}. Give a name such as 'Europe/Berlin'. If this system has no "
            "time zones, install them with: pip install tzdata"
        ) from None
