"""Text for people: a tree, a count, and words that are safe on a terminal."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from actors.values import EMPTY

if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping


class Node(NamedTuple):
    """One line, and those under it."""

    text: str
    children: tuple[Node, ...] = ()
    counters: Mapping[str, float] = EMPTY


def draw(root: Node) -> str:
    """The tree. Counters at 0 are left out, and a broker's words cannot steer a terminal."""
    return "\n".join(_lines(root, "", ""))


def printable(text: str) -> str:
    """The text, with control characters escaped."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    """Such as "1 event" and "2,000 events"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _lines(node: Node, first: str, rest: str) -> Iterator[str]:
    counters = ", ".join(f"{name} {n:,}" for name, n in sorted(node.counters.items()) if n)
    yield first + printable(node.text + (f" ({counters})" if counters else ""))
    for at, child in enumerate(node.children, 1):
        last = at == len(node.children)
        yield from _lines(
            child, rest + ("└─ " if last else "├─ "), rest + ("   " if last else "│  ")
        )
