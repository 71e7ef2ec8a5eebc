"""The groups and queues that a bus knows of, and whether their users agree."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

from actors.values import Source
from eventbus._errors import ConfigError

if TYPE_CHECKING:
    from collections.abc import Callable

    from eventbus._subscribing._places import Place

Identity = tuple[str, str]


class Directory:
    """Its callers hold the engine's lock."""

    def __init__(self, changed: Callable[[], None]) -> None:
        self.known: dict[Identity, Place] = {}
        """Whatever was subscribed to, declared or published to, and not deleted since."""
        self.declared: dict[Identity, str] = {}
        """The key in the Plan of each declaration."""
        self._members: dict[Identity, set[int]] = {}
        self._changed = changed

    def agreed(self, place: Place, *, subscribing: bool) -> Place:
        """The place, with the limits that it inherits. Raises `ConfigError` if it disagrees."""
        identity, source = place.identity, place.source
        if not source.dedicated or identity not in self.known:
            return place
        known, in_use = self.known[identity].source, self.in_use(identity)
        rivals = in_use and subscribing and source.kind == "group" and identity not in self.declared
        inherits = (in_use and not rivals) or identity in self.declared or source.kind == "queue"
        if inherits and source.owned and _limits(source) == _limits(Source(*source[:2])):
            source = source._replace(**_limits(known))
        if in_use or identity in self.declared:
            differences = [
                f"{field}={value!r} here and {_limits(known)[field]!r} there"
                for field, value in _limits(source).items()
                if value != _limits(known)[field] and source.owned and known.owned
            ]
            if source.kind == known.kind and set(source.bindings) != set(known.bindings):
                here, there = ([b.key for b in one.bindings] for one in (source, known))
                differences.append(f"the patterns are {here} here and {there} there")
            if differences:
                raise ConfigError(
                    f"{source.name!r} is in use in this bus already, and its users share its "
                    f"events, so they must agree: {'; '.join(differences)}. Use another name."
                )
        return place._replace(source=source)

    def note(self, place: Place) -> None:
        """Remember a group or a queue."""
        old = self.known.get(place.identity)
        # A queue address may be a way to send to a group, which stays a group.
        if old is None or (old != place and old.source.kind in ("queue", place.source.kind)):
            self.known[place.identity] = place
            self._changed()

    def in_use(self, identity: Identity) -> bool:
        """Whether a subscription of this bus takes from it."""
        return identity in self._members

    def join(self, identity: Identity) -> int:
        """The lowest member number that is free."""
        members = self._members.setdefault(identity, set())
        members.add(member := next(n for n in itertools.count() if n not in members))
        return member

    def leave(self, identity: Identity, member: int) -> None:
        """Undo `join`."""
        self._members[identity].discard(member)
        if not self._members[identity]:
            del self._members[identity]


def _limits(source: Source) -> dict[str, Any]:
    return {f: getattr(source, f) for f in ("limit", "max_bytes", "overflow", "arguments")}
