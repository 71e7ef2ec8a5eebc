"""Wording that errors share."""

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
