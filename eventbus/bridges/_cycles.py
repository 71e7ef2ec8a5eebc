"""Finds forwarders that would hand an event round in a circle. Pure."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

from eventbus._addresses import Group, Queue
from eventbus._topics import dotted
from eventbus.bridges._model import patterns_of

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from eventbus.bridges._model import Forwarder


def cycle_problems(
    forwarders: Sequence[Forwarder], sites: Mapping[str, object], home: set[object]
) -> list[str]:
    """`sites` says which broker each connector reaches, and `home` which are the bus's own."""
    from graphlib import CycleError, TopologicalSorter

    def where(one: Forwarder, *, remote: bool) -> set[object]:
        return {sites[one._connector]} if remote else home

    def consumers(first: Forwarder, second: Forwarder) -> bool:
        sends_out, takes_in = first.direction == "out", second.direction == "in"
        if not where(first, remote=sends_out) & where(second, remote=takes_in):
            return False
        if sends_out and isinstance(first.remote, str):
            wanted = _topics_taken(second)
            sent = _topics_taken(first) or ["#"]
            return any(
                overlap(dotted(first._rest), one) and any(overlap(one, own) for own in sent)
                for one in wanted
            )
        queue = first._rest if sends_out else first.local.name
        if takes_in:
            return isinstance(second.remote, Queue) and second._rest == queue
        return second.local.name == queue

    numbers = range(len(forwarders))
    graph = {j: [i for i in numbers if consumers(forwarders[i], forwarders[j])] for j in numbers}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        circle = [forwarders[index] for index in error.args[1]]
        steps = " -> ".join(f"{one.name} (from {_source_text(one)})" for one in circle[:-1])
        return [
            f"forwarders: they form a cycle: {steps} -> {circle[-1].name}. "
            "Remove one, or keep their addresses apart."
        ]
    return []


def _topics_taken(forwarder: Forwarder) -> list[str]:
    if forwarder.direction == "in":
        return [dotted(forwarder._rest)] if isinstance(forwarder.remote, str) else []
    local = forwarder.local
    return [dotted(text) for text in patterns_of(local)] if isinstance(local, Group) else []


def _source_text(forwarder: Forwarder) -> str:
    return forwarder._remote_text if forwarder.direction == "in" else forwarder.local.name


def overlap(one: str, other: str) -> bool:
    """Whether some topic matches both of two dotted patterns."""
    left, right = one.split("."), other.split(".")

    @cache
    def meet(i: int, j: int) -> bool:
        if i == len(left) or j == len(right):
            return all(word == "#" for word in (*left[i:], *right[j:]))
        if "#" in (left[i], right[j]):
            return meet(i + 1, j) or meet(i, j + 1)
        return (left[i] == right[j] or "*" in (left[i], right[j])) and meet(i + 1, j + 1)

    return meet(0, 0)
