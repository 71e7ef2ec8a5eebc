"""Wording that errors and status share."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Iterable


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


def counted(count: int, noun: str) -> str:
    """Such as "1 event" and "2,000 events"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
