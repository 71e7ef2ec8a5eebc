"""Inspecting and changing a backend's queues, and listing and moving their dead letters."""

from collections.abc import Callable, Sequence
from itertools import islice

from msgspec.structs import replace

from actors import headers as reserved
from actors.model import Message, QueueSpec
from actors.ports import (
    ALL_LETTERS,
    AdminOperation,
    AdminResult,
    CountDelayed,
    Inspect,
    ListDead,
    MoveDead,
    QueueInfo,
    Unbind,
)
from eventbus._errors import ConfigError
from eventbus.transports.backend import BackendEvent, Claim, _codec
from eventbus.transports.backend._connection import BackendConnection

_MOVED_AT_ONCE = 200
_NO_EVENT = BackendEvent("", b"")


class BackendAdmin:
    """Performs an admin operation on one connection. It calls `sent` after each moved batch."""

    def __init__(
        self, connection: BackendConnection, names: _codec.QueueNames, sent: Callable[[], None]
    ) -> None:
        self._calling = connection.calling
        self._names = names
        self._sent = sent

    def perform(self, operation: AdminOperation) -> AdminResult:
        """Do `Transport.perform`."""
        assert not isinstance(operation, CountDelayed)
        if isinstance(operation, Inspect):
            return self._inspect(operation)
        if isinstance(operation, Unbind):
            return self._unbind(*operation)
        if isinstance(operation, ListDead):
            return self._list(operation)
        if isinstance(operation, MoveDead):
            return self._move(operation)
        with self._calling() as backend:
            backend.delete(self._names.of(operation.queue))
            backend.delete(_codec.dead_letters_of(operation.queue))
        return 0

    def _inspect(self, operation: Inspect) -> list[QueueInfo]:
        specs: Sequence[QueueSpec] = operation.queues
        asked = [name for s in specs for name in (self._names.of(s), _codec.dead_letters_of(s))]
        with self._calling() as backend:
            told = backend.inspect(None if operation.survey else asked)
        if told is None:
            return [QueueInfo(spec.name) for spec in specs]
        by_name, found = {info.name: info for info in told}, []
        for spec in dict.fromkeys(filter(None, map(_codec.spec_of, by_name))):
            live = by_name.get(self._names.of(spec)) or QueueInfo("", 0, 0, 0, 0, ())
            dead = by_name.get(_codec.dead_letters_of(spec)) or QueueInfo("", 0)
            found.append(replace(live, name=spec.name, dead=dead.waiting))
        return found

    def _unbind(self, spec: QueueSpec, pattern: str) -> int:
        if not self._inspect(Inspect((spec,))):
            raise LookupError(spec.name)
        with self._calling() as backend:
            done = backend.unbind(self._names.of(spec), pattern)
        if not done:
            raise ConfigError(
                f"{type(backend).__name__} has no unbind method, so {spec.name!r} keeps its "
                "patterns. Move its members to a group with a new name."
            )
        return 0

    def _list(self, operation: ListDead) -> list[Message]:
        """A backend can only show the first letters, so it is asked for ever more of them."""
        spec, limit, only = operation
        found: list[Message] = []
        seen, count = 0, limit
        while True:
            with self._calling() as backend:
                events = backend.peek(_codec.dead_letters_of(spec), count)
            letters = (_codec.decode_letter(event, spec) for event in events[seen:])
            found += islice(filter(only.matches, letters), limit - len(found))
            if len(found) == limit or len(events) < count:
                return found
            seen, count = count, 8 * count

    def _move(self, operation: MoveDead) -> int:
        """Move dead letters. Claims all first, so a replay that fails again is not repeated."""
        spec, action, only = operation
        name, chosen, others = self._names.of(spec), list[Claim](), list[Claim]()
        while True:
            with self._calling() as backend:
                backend.maintain()
                if not (claims := backend.fetch({_codec.dead_letters_of(spec): _MOVED_AT_ONCE})):
                    break
            for claim in claims:
                wanted = only == ALL_LETTERS or only.matches(
                    _codec.decode_letter(claim.event, spec)
                )
                kept = wanted and action == "replay"  # Only these still need their bodies.
                bare = Claim(claim.queue, claim.number, claim.event if kept else _NO_EVENT)
                (chosen if wanted else others).append(bare)
        with self._calling() as backend:
            backend.settle((), others)
        for start in range(0, len(chosen), _MOVED_AT_ONCE):
            part = chosen[start : start + _MOVED_AT_ONCE]
            with self._calling() as backend:
                backend.maintain()
                if action == "replay":
                    letters = (_codec.decode_letter(claim.event, spec) for claim in part)
                    backend.send([_codec.encode(reserved.replayed(one), name) for one in letters])
                backend.settle(part, ())
            self._sent()
        return len(chosen)
