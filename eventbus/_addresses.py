"""`Queue`, `Group` and `Exchange`: the addresses other than topics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from eventbus import _validation as checks
from eventbus._errors import raise_problems
from eventbus._headers import freeze
from eventbus._topics import parse_pattern

GLOBAL_DLQ = "!!GLOBAL_DLQ"


@dataclass(frozen=True)
class Queue:
    """A durable point-to-point queue. Past a limit, its oldest events become dead letters.

    With `declare=False` it is somebody else's, and is used as its owner declared it.
    """

    name: str
    limit: int | None = None
    max_bytes: int | None = None
    declare: bool = True
    arguments: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        problems = checks.name("A Queue's name", self.name) + _limit_problems(self)
        if not self.declare and (self.limit or self.max_bytes or self.arguments):
            problems.append(
                f"Queue {self.name!r} has declare=False, so its owner sets its limits and "
                "arguments. Leave them out."
            )
        problems += _table_problems("arguments", self.arguments)
        raise_problems(problems)
        object.__setattr__(self, "arguments", freeze(self.arguments) or None)


@dataclass(frozen=True)
class Group:
    """What `group=name` makes: a durable queue that collects the events that match."""

    name: str
    pattern: str | Sequence[str]
    limit: int | None = None
    max_bytes: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.pattern, list):
            object.__setattr__(self, "pattern", tuple(self.pattern))
        problems = checks.name("A Group's name", self.name) + _limit_problems(self)
        patterns = self.pattern if isinstance(self.pattern, tuple) else (self.pattern,)
        for pattern in patterns or ("",):
            # What follows a connector's name is spelled in its own way, so the bus checks that.
            if not isinstance(pattern, str) or "/" not in pattern:
                problems += checks.caught(lambda: parse_pattern(pattern))  # noqa: B023
        raise_problems(problems)


@dataclass(frozen=True)
class Exchange:
    """An AMQP exchange. `key` routes or binds; `match` binds to a headers exchange."""

    name: str
    type: Literal["direct", "fanout", "topic", "headers"]
    key: str = ""
    match: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        problems = checks.name("An Exchange's name", self.name)
        problems += checks.choice("type", self.type, ("direct", "fanout", "topic", "headers"))
        key = self.key
        if not isinstance(key, str) or not key.isprintable() or len(key.encode()) > 255:
            problems.append(f"key must be printable text of at most 255 bytes, and is {key!r}.")
        if self.match is not None and self.type != "headers":
            problems.append(f"match needs a headers exchange. On a {self.type} exchange, use key.")
        raise_problems(problems + _table_problems("match", self.match))
        match = freeze(self.match)
        raise_problems(checks.choice("x-match", match.get("x-match", "all"), ("all", "any")))
        object.__setattr__(self, "match", match or None)


def _table_problems(field: str, table: object) -> list[str]:
    if table is None or isinstance(table, Mapping):
        return []
    return [f"{field} must be a mapping such as {{'name': 'value'}}, not {type(table).__name__}."]


def _limit_problems(address: Queue | Group) -> list[str]:
    limits = {"limit": address.limit, "max_bytes": address.max_bytes}
    return [p for field, n in limits.items() if n is not None for p in checks.whole(field, n)]
