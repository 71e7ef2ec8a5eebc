"""The handle of a schedule."""

from collections.abc import Callable
from datetime import datetime


class Schedule:
    """What `Bus.schedule` returns."""

    def __init__(
        self, name: str, upcoming: Callable[[], datetime | None], cancel: Callable[[], None]
    ) -> None:
        self.name = name
        self._upcoming = upcoming
        self._cancel = cancel

    @property
    def next(self) -> datetime | None:
        """Its next tick, in UTC. None once it is cancelled."""
        return self._upcoming()

    def cancel(self) -> None:
        """Have this bus begin no more of its ticks. Replicas go on."""
        self._cancel()

    def __repr__(self) -> str:
        return f"<Schedule {self.name!r}, next {self.next}>"
