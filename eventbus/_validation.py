"""Checks on arguments, and the wording that error messages share.

A check that returns a list gives the problems that it found, so that one error can name them all.
"""

import math
import sys
from collections.abc import Callable, Collection, Iterable
from datetime import timedelta

from actors.headers import MOST_PARTITIONS
from eventbus._errors import ConfigError

_MAX_NAME = 200
YEAR = 366 * 86_400


def whole(field: str, value: object, most: int = 2**63 - 1) -> list[str]:
    """Check for a whole number from 1 to `most`."""
    if isinstance(value, int) and not isinstance(value, bool) and 1 <= value <= most:
        return []
    bound = "at least 1" if most >= 2**63 - 1 else f"from 1 to {most:,}"
    return [f"{field} must be a whole number, {bound}, and is {value!r}."]


def partitions(field: str, value: object) -> list[str]:
    """Check a group's number of partitions."""
    if type(value) is int and 1 <= value <= MOST_PARTITIONS and value.bit_count() == 1:
        return []
    return [
        f"{field} must be a power of two up to {MOST_PARTITIONS}, such as 16, and is {value!r}."
    ]


def number(field: str, value: object, least: float | None = None) -> list[str]:
    """Check for a finite number: at least `least` if that is given, and otherwise above 0."""
    real = isinstance(value, int | float) and not isinstance(value, bool)
    size = value if real and isinstance(value, int | float) else math.nan
    if abs(size) <= sys.float_info.max and (size > 0 if least is None else size >= least):
        return []
    bound = "above 0" if least is None else f"of at least {least:g}"
    return [f"{field} must be a number {bound}, and is {value!r}."]


def choice(field: str, value: object, choices: Collection[str]) -> list[str]:
    """Check that a value is one of `choices`."""
    if isinstance(value, str) and value in choices:
        return []
    return [f"{field} cannot be {value!r}. {suggest(value, choices)}"]


def name(field: str, value: object) -> list[str]:
    """Check for a name that every broker can give to a queue, with room for a suffix."""
    if not isinstance(value, str) or not value:
        return [f"{field} must be a str that is not empty, and is {value!r}."]
    if not value.isprintable():
        return [f"{field} {value[:40]!r} holds a character that cannot be printed. Remove it."]
    if len(value.encode()) > _MAX_NAME:
        return [f"{field} {value[:40]!r}... is over {_MAX_NAME} bytes long. Shorten it."]
    return []


def caught(check: Callable[[], object]) -> list[str]:
    """Call `check`, and return the problems of the `ConfigError` that it raises, if any."""
    try:
        check()
    except ConfigError as error:
        return list(error.problems)
    return []


def seconds(timeout: float | None) -> float:
    """Check a caller's timeout, and turn None into infinity. Raises `ConfigError`."""
    if timeout is None:
        return math.inf
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout >= 0:
        raise ConfigError(f"timeout must be seconds from 0, or None, and is {timeout!r}.")
    return timeout


def delay(field: str, value: float | timedelta) -> float:
    """Check a delay of up to a year, and return it in seconds. Raises `ConfigError`."""
    wait = value.total_seconds() if isinstance(value, timedelta) else value
    if problems := number(field, wait, 0):
        raise ConfigError(*problems)
    if wait > YEAR:
        raise ConfigError(f"{field} is at most a year: {YEAR:,} seconds. Is {value!r} in seconds?")
    return float(wait)


def suggest(wrong: object, choices: Iterable[str]) -> str:
    """A sentence or two that name the nearest choice, if one is near, and all of them."""
    from difflib import get_close_matches

    names = list(choices)
    near = get_close_matches(wrong.lower(), names, n=1) if isinstance(wrong, str) else []
    listing = f"Use one of: {', '.join(names)}."
    return f"Did you mean {near[0]!r}? {listing}" if near else listing


def printable(text: str) -> str:
    """The text, with control characters escaped."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def unquoted(text: str) -> str:
    """Pasted text, without a byte order mark and without the spaces and quotes around it."""
    text = text.lstrip("\ufeff").strip()
    quoted = text[:1] + text[-1:] in ('""', "''", "\u201c\u201d", "\u2018\u2019")
    return text[1:-1].strip() if quoted else text


def counted(count: int, noun: str) -> str:
    """A count with its noun, such as "1 event" or "2,000 events"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
