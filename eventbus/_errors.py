"""The exceptions of the bus."""

from collections.abc import Iterable
from typing import Any

from actors.promise import Failure


class BusError(Exception):
    """The base of every error of the bus."""


class ConfigError(BusError, ValueError):
    """An argument or a setting is wrong. `problems` lists all that was found."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n  - ".join((f"{len(self.problems)} problems:", *self.problems))


class UnknownOption(ConfigError, TypeError):
    """A call was given a keyword that it does not have, for which Python raises `TypeError`."""


class EncodeError(BusError):
    """The data or a header cannot be encoded."""


class TooLarge(BusError):
    """The body or the headers are over a limit."""


class Full(BusError):
    """There was no room for the event in time. It was not accepted."""


class NoTransaction(Full):
    """A handler's transaction could not begin. As with `Full`, its event is not to blame."""


class Refused(BusError):
    """The broker did not take the event."""


class Unroutable(Refused):
    """Nobody listens, and the event was mandatory or a request."""


class NotReady(BusError):
    """A connection or a subscription is not live."""


class Unsent(BusError):
    """The bus stopped with `events` that are neither confirmed nor stored."""

    def __init__(self, message: str, events: Iterable[Any] = ()) -> None:
        super().__init__(message)
        self.events: tuple[Any, ...] = tuple(events)


class Closed(BusError):
    """The bus is stopped, has failed, or belongs to the process that this one was forked from."""


class RemoteError(BusError):
    """The handler of a request failed its last attempt."""


class StoreError(BusError):
    """The store file cannot be opened, read or written."""


class Reject(BusError):
    """Raise this in a handler to dead-letter its event without retries."""


_BY_KIND: dict[str, type[BusError]] = {
    "unroutable": Unroutable,
    "store": StoreError,
    "closed": Closed,
}


def error_for(failure: Failure) -> BusError:
    """The exception that tells a caller about a failure."""
    return _BY_KIND.get(failure.kind, Refused)(failure.text)


def raise_problems(problems: Iterable[str]) -> None:
    """Raise one `ConfigError` that lists these problems, if there are any."""
    if found := tuple(dict.fromkeys(problems)):
        raise ConfigError(*found)
