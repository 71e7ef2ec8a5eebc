"""The store: a SQLite file in which events outlive the process."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from eventbus._errors import raise_problems


@dataclass(frozen=True)
class Store:
    """A SQLite file in which pending events survive the process. One bus holds it at a time.

    When it holds about `max_bytes`, `publish` waits until events have left it. Handlers may go
    somewhat past it, since their publishes are what lets their own events leave.
    """

    path: str | os.PathLike[str]
    max_bytes: int = 1 << 30
    _file: str = field(init=False, repr=False, compare=False)
    """Absolute, so that a daemon which changes its directory still finds its events."""

    def __post_init__(self) -> None:
        raise_problems(_problems(self.path, self.max_bytes))
        object.__setattr__(self, "_file", os.path.abspath(os.path.expanduser(self.path)))


def _problems(path: object, max_bytes: object) -> Iterator[str]:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        yield f"A store needs the path of a file, such as 'events.db', not {path!r}."
    elif text == ":memory:":
        yield "A store is a file, so it cannot be ':memory:'. For a bus in memory, leave it out."
    if not isinstance(max_bytes, int) or isinstance(max_bytes, bool) or max_bytes < 1:
        yield f"A store's max_bytes must be a whole number above 0, not {max_bytes!r}."
