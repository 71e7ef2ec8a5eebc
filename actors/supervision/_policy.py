"""The values that say when and how a child is restarted."""

import enum
import random
from typing import NamedTuple

_JITTER = random.SystemRandom()  # Leaves the application's seeded generator alone.


class Strategy(enum.Enum):
    """Which other children are restarted with a child."""

    ONE_FOR_ONE = "one_for_one"
    """Only the children that name it in their `needs`."""
    ONE_FOR_ALL = "one_for_all"
    REST_FOR_ONE = "rest_for_one"
    """The children that were added after it."""


class Restart(enum.Enum):
    """When a child that has ended is started again."""

    PERMANENT = "permanent"
    """Always."""
    TRANSIENT = "transient"
    """Only after an error."""
    TEMPORARY = "temporary"
    """Never."""


class Backoff(NamedTuple):
    """Waits that grow from `first` to `most` seconds, each cut by up to `jitter` of itself."""

    first: float = 0.01
    most: float = 5.0
    factor: float = 2.0
    jitter: float = 0.5

    def _ceiling(self, failures: int) -> float:
        """The longest wait after this many failures in a row, counted from 1."""
        try:
            return min(self.first * self.factor ** (failures - 1), self.most)
        except OverflowError:
            return self.most if self.first else 0.0

    def _delay(self, failures: int) -> float:
        """A random wait after this many failures in a row."""
        return self._ceiling(failures) * (1 - self.jitter * _JITTER.random())


class Budget(NamedTuple):
    """One child may be restarted this often within this many seconds."""

    restarts: int = 5
    within: float = 10.0
