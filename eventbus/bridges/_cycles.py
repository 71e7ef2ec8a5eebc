"""Works out which topics can pass a forwarder, and whether any can come back to it."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import TypeAlias

from eventbus._addresses import Queue
from eventbus.bridges import Forwarder

Topics: TypeAlias = frozenset[frozenset[str]]
"""The topics that match some dotted pattern in each of these sets."""

_ALL: Topics = frozenset({frozenset({"#"})})
_NONE: Topics = frozenset({frozenset()})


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


def copies_of(forwarder: Forwarder, topics: Topics = _ALL) -> Topics | None:
    """The topics that a forwarder's copies of `topics` may have. None if it copies none of them."""
    if exact := forwarder._fixed_topic:
        return frozenset({frozenset({exact})})
    topics = frozenset(
        frozenset(new for pattern in patterns for new in _rewritten(forwarder, pattern))
        for patterns in _narrowed(topics, forwarder._consumed)
    )
    if forwarder.direction == "out":
        topics = _narrowed(topics, forwarder._remote_patterns)
    return topics if all(topics) else None


def cycle_problems(
    forwarders: Sequence[Forwarder], reaches: Mapping[str, object], own: set[object]
) -> list[str]:
    """Describe the first cycle among the forwarders, if there is one.

    `reaches` has the broker of each connector, and `own` has the bus's own brokers.
    """

    def feeds(first: Forwarder, second: Forwarder) -> bool:
        sends_out, takes_in = first.direction == "out", second.direction == "in"
        targets = {reaches[first._connector]} if sends_out else own
        if targets.isdisjoint({reaches[second._connector]} if takes_in else own):
            return False
        if not isinstance(first.remote if sends_out else first.local, Queue):
            return bool(second._consumed) and first.name != second._opposite
        queue = first._remote_name if sends_out else first.local.name
        if takes_in:
            return isinstance(second.remote, Queue) and second._remote_name == queue
        return second.local.name == queue

    fed = {id(one): [other for other in forwarders if feeds(one, other)] for one in forwarders}
    for start in forwarders:
        if cycle := _cycle_from(start, fed):
            steps = "".join(f"{one.name} (from {_source(one)}) -> " for one in cycle)
            fix = "Remove one, or keep their addresses apart."
            return [f"forwarders: they form a cycle: {steps}{start.name}. {fix}"]
    return []


def _cycle_from(start: Forwarder, fed: Mapping[int, list[Forwarder]]) -> list[Forwarder] | None:
    """The forwarders of a cycle through `start`, round which some event can go twice."""
    paths, seen = [([start], copies_of(start) or _NONE)], set()
    while paths:
        path, topics = paths.pop()
        for one in fed[id(path[-1])]:
            if (onward := copies_of(one, topics)) is None or (id(one), onward) in seen:
                continue
            if one is start and _can_pass(path[1:], onward):
                return path
            if one not in path:
                seen.add((id(one), onward))
                paths.append(([*path, one], onward))
    return None


def _can_pass(forwarders: Sequence[Forwarder], topics: Topics) -> bool:
    for one in forwarders:
        topics = copies_of(one, topics) or _NONE
    return all(topics)


def _source(forwarder: Forwarder) -> str:
    return forwarder._remote_text if forwarder.direction == "in" else forwarder.local.name


def _narrowed(topics: Topics, patterns: Sequence[str]) -> Topics:
    """The topics that also match one of the patterns. With no patterns, all the topics."""
    if not patterns:
        return topics
    kept = (p for p in patterns if all(any(overlap(p, q) for q in known) for known in topics))
    return topics | {frozenset(kept)}


def _rewritten(forwarder: Forwarder, pattern: str) -> Iterator[str]:
    """Patterns that cover a pattern's topics once `strip_prefix` and `add_prefix` are applied."""
    (strip, add), words = forwarder._prefixes, pattern.split(".")
    places = {0}  # Where in the pattern a topic can stand, after the words that are stripped.
    for word in strip:
        for at, own in enumerate(words):
            if at in places and own == "#":
                places.add(at + 1)
        matching = (at for at, own in enumerate(words) if at in places and own in (word, "*", "#"))
        places = {at + (words[at] != "#") for at in matching}
    if words[: len(strip)] != strip:
        places.add(0)  # Some topics have no such prefix.
    return (".".join(rest) for at in places if (rest := add + words[at:]))
