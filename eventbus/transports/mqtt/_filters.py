"""From the bus's patterns to MQTT's filters. Pure."""

from __future__ import annotations

from typing import TYPE_CHECKING

from eventbus._topics import slashed

if TYPE_CHECKING:
    from collections.abc import Iterable


def cover(patterns: Iterable[str]) -> list[str]:
    """Filters that let through all that the dotted patterns match, and each topic only once.

    A broker may send a copy for each filter that matches, each to another member of a group, so
    filters that overlap are joined into a wider one.
    """
    filters: list[list[str]] = []
    for pattern in sorted(patterns):
        words = slashed(pattern, pattern=True).split("/")
        if "#" in words:
            words = words[: words.index("#") + 1]
        while other := next((other for other in filters if _overlap(words, other)), None):
            filters.remove(other)
            words = _join(words, other)
        filters.append(words)
    return ["/".join(words) for words in filters]


def overlap(one: str, other: str) -> bool:
    """Whether some topic passes both filters, shared or not. A topic is a filter too."""
    return _overlap(_words(one), _words(other))


def shared(text: str, share: str) -> str:
    """The filter for one of several members. Mosquitto shares nothing that starts with a dollar."""
    return text if text.startswith("$") else f"$share/{share}/{text}"


def is_shared(text: str) -> bool:
    """Whether `shared` has changed it."""
    return text.startswith("$share/")


def _words(text: str) -> list[str]:
    words = text.split("/")
    return words[2:] if is_shared(text) and len(words) > 2 else words


def _overlap(one: list[str], other: list[str]) -> bool:
    if one[0].startswith("$") != other[0].startswith("$"):
        return False  # No wildcard stands for a first word that starts with a dollar.
    for mine, theirs in zip(one, other, strict=False):
        if "#" in (mine, theirs):
            return True
        if mine != theirs and "+" not in (mine, theirs):
            return False
    return one[len(other) :] + other[len(one) :] in ([], ["#"])


def _join(one: list[str], other: list[str]) -> list[str]:
    words: list[str] = []
    for mine, theirs in zip(one, other, strict=False):
        if "#" in (mine, theirs):
            return [*words, "#"]
        words.append(mine if mine == theirs else "+")
    return words if len(one) == len(other) else [*words, "#"]
