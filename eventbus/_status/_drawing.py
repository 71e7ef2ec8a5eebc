"""A tree of lines, as `str(status)` and the command show it."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from actors.values import EMPTY
from eventbus._wording import printable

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


def _lines(node: Node, first: str, rest: str) -> Iterator[str]:
    counters = ", ".join(f"{name} {n:,}" for name, n in sorted(node.counters.items()) if n)
    yield first + printable(node.text + (f" ({counters})" if counters else ""))
    for at, child in enumerate(node.children, 1):
        last = at == len(node.children)
        yield from _lines(
            child, rest + ("└─ " if last else "├─ "), rest + ("   " if last else "│  ")
        )
