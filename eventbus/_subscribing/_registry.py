"""The groups and queues that a bus knows of, and whether their users agree."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

from actors.values import QueueSpec
from eventbus._errors import ConfigError

if TYPE_CHECKING:
    from collections.abc import Callable

    from eventbus._subscribing._queues import ResolvedQueue

Identity = tuple[str, str]


class QueueRegistry:
    """Its callers hold the engine's lock."""

    def __init__(self, changed: Callable[[], None]) -> None:
        self.known: dict[Identity, ResolvedQueue] = {}
        """Whatever was subscribed to, declared or published to, and not deleted since."""
        self.declared: dict[Identity, str] = {}
        """The key in the Plan of each declaration."""
        self._members: dict[Identity, set[int]] = {}
        self._changed = changed

    def agreed(self, resolved: ResolvedQueue, *, subscribing: bool) -> ResolvedQueue:
        """The place, with the limits that it inherits. Raises `ConfigError` if it disagrees."""
        identity, queue = resolved.identity, resolved.queue
        if not queue.dedicated or identity not in self.known:
            return resolved
        known, in_use = self.known[identity].queue, self.in_use(identity)
        rivals = in_use and subscribing and queue.kind == "group" and identity not in self.declared
        inherits = (in_use and not rivals) or identity in self.declared or queue.kind == "queue"
        if inherits and queue.owned and _limits(queue) == _limits(QueueSpec(*queue[:2])):
            queue = queue._replace(**_limits(known))
        if in_use or identity in self.declared:
            differences = [
                f"{field}={value!r} here and {_limits(known)[field]!r} there"
                for field, value in _limits(queue).items()
                if value != _limits(known)[field] and queue.owned and known.owned
            ]
            if queue.kind == known.kind and set(queue.bindings) != set(known.bindings):
                here, there = ([b.key for b in one.bindings] for one in (queue, known))
                differences.append(f"the patterns are {here} here and {there} there")
            if differences:
                raise ConfigError(
                    f"{queue.name!r} is in use in this bus already, and its users share its "
                    f"events, so they must agree: {'; '.join(differences)}. Use another name."
                )
        return resolved._replace(queue=queue)

    def note(self, resolved: ResolvedQueue) -> None:
        """Remember a group or a queue."""
        old = self.known.get(resolved.identity)
        # A queue address may be a way to send to a group, which stays a group.
        if old is None or (old != resolved and old.queue.kind in ("queue", resolved.queue.kind)):
            self.known[resolved.identity] = resolved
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


def _limits(queue: QueueSpec) -> dict[str, Any]:
    return {f: getattr(queue, f) for f in ("limit", "max_bytes", "overflow", "arguments")}
