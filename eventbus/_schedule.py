"""The handle of a schedule."""

from collections.abc import Callable
from datetime import datetime


class Schedule:
    """A handle on one schedule, as `Bus.schedule` returns it."""

    def __init__(
        self, name: str, upcoming: Callable[[], datetime | None], cancel: Callable[[], None]
    ) -> None:
        self.name = name
        self._upcoming = upcoming
        self._cancel = cancel

    @property
    def next(self) -> datetime | None:
        """The time of the next tick, in UTC. None once the schedule is cancelled."""
        return self._upcoming()

    def cancel(self) -> None:
        """Stop this bus from beginning further ticks of the schedule. Replicas go on."""
        self._cancel()

    def __repr__(self) -> str:
        return f"<Schedule {self.name!r}, next {self.next}>"
