"""The part of the `Backend` that both databases share: queues, members, limits and maintenance."""

import contextlib
import os
import re
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

from actors.ports import Outage, QueueInfo, Refusal
from actors.supervision._clock import monotonic
from eventbus._broker import Broker
from eventbus.transports.backend import Backend, BackendEvent, BackendQueue, Claim
from eventbus.transports.backend._codec import TRANSIENT, DelayedEvent, hash_of, partition_name
from eventbus.transports.sql import _inspection, _timers
from eventbus.transports.sql._dialect import COLUMNS, Dialect, as_json
from eventbus.transports.sql._leases import SqlLeases
from eventbus.transports.sql._schema import VERSION

OUTBOXES = "queue:$outbox."
"""The prefix of outbox queues. Only one member at a time takes from each, to keep its order."""
EXPIRED = "The other members took this one for dead, and have taken back its events."
_MAINTAIN_EVERY = 5.0
_SWEEP_EVERY = 60.0
_TAKE_OVER_EVERY = 1.0
_INBOX_BATCH, _INBOX_SECONDS = 5000, 0.25
_LEAST_POLL = 0.01
"""Timers that are due close together share one poll."""
_NOTIFY_WITHIN = 1.0
"""Polling finds a timer that is due later than this."""
_SPECIAL_QUEUES = """SELECT name, max_events, max_bytes, overflow_to, partitions FROM {t}queues
    WHERE coalesce(max_events, max_bytes, partitions) IS NOT NULL ORDER BY name"""

Rows: TypeAlias = list[Any]


class SharedState(NamedTuple):
    """What the connections of one bus to one database share."""

    broker: Broker
    dialect: Dialect
    abandoned: set[str]
    """The members whose connections were lost. The next connection frees their rows at once."""
    timer_holds: list[Callable[[], bool]]
    """While any of these returns true, the timers that are due are left to wait."""


class SqlBackend(Backend, SqlLeases):
    """One connection. It becomes a member when it first claims rows or owns a queue."""

    keeps_limits = True
    for_update = ""
    """The clause that locks the rows of a query. `skip_locked` also skips rows that are locked."""
    skip_locked = ""
    idle_poll = Backend.poll_interval
    """The `poll_interval` while no timer is due sooner."""

    def __init__(self, shared: SharedState, *, listens: bool) -> None:
        super().__init__(shared.broker._label)
        self.shared = shared
        self.member: str | None = None
        self.wants: Collection[str] = ()
        """The queues of its last fetch."""
        self.consumers: Sequence[str] = ()
        """An entry for each subscription on this connection, stored beside `wants`."""
        self._listens = listens
        self._claimed = 0
        """An upper bound on the number of rows that this member owns."""
        self._outboxes: set[str] = set()
        self._take_over_at = self._sweep_at = 0.0
        self._maintain_at = monotonic() + 1

    @abstractmethod
    def open(self) -> None:
        """Open the connection, and look at no table."""

    @abstractmethod
    def disconnect(self) -> None:
        """Close the connection, in whatever state it is."""

    @abstractmethod
    def installed_version(self) -> int:
        """The version of the tables, or 0 if there are none."""

    @abstractmethod
    def run_migrations(self) -> None:
        """Bring the tables up to date, whoever else is trying to."""

    @abstractmethod
    def _route(self, topics: Collection[str]) -> Iterable[tuple[str, str]]:
        """A (topic, queue) pair for each queue that collects one of these topics."""

    @abstractmethod
    def _insert(self, table: str, rows: Sequence[tuple[str | None, BackendEvent]]) -> None:
        """Add events to these queues, in "deliveries" or in "timers"."""

    @abstractmethod
    def _release_timers(self) -> None:
        """Move some of the timers that are due to their queues."""

    @abstractmethod
    def _claim(self, wanted: Mapping[str, int]) -> list[Claim]:
        """Claim rows for `fetch`, and call `_poll_by`. Releases timers first if `_may_release`."""

    @abstractmethod
    def _settle(self, queues: Mapping[str, tuple[list[int], list[int]]]) -> None:
        """Given (done, returned) row numbers for each queue, delete the first, free the second."""

    @abstractmethod
    def _enrol(self, member: str) -> None:
        """Add a member that is alive."""

    @abstractmethod
    def _dead_members(self) -> Iterable[str]:
        """The members that seem to have died."""

    @abstractmethod
    def _is_dead(self, member: str) -> bool:
        """In a transaction that has locked its row, whether a member is still dead."""

    @abstractmethod
    def _save_wants(self) -> bool:
        """Write `wants` and `consumers` to its member's row. False if that must wait."""

    def _wake_others(self) -> None:
        """Notify other connections that rows have become free to claim."""

    @property
    def _may_release(self) -> bool:
        return not any(hold() for hold in self.shared.timer_holds)

    def _poll_by(self, seconds: float | None) -> None:
        """Set `poll_interval` from the seconds until the first timer, or None if there is none."""
        wait = self.idle_poll if seconds is None else max(seconds, _LEAST_POLL)
        self.poll_interval = min(wait, self.idle_poll)

    def connect(self) -> None:
        self.open()
        self.check_tables(migrate=self.shared.broker.topology == "declare")
        # A table that is missing or forbidden must show before the bus says that it is ready.
        self.run("SELECT 1 FROM {t}deliveries, {t}timers, {t}members, {t}bindings LIMIT 0")
        for member in self.shared.abandoned.copy():
            self._remove_member(member)

    def check_tables(self, *, migrate: bool) -> int:
        """Make or upgrade the tables, or only look. Returns the version that they had."""
        version = found = self.installed_version()
        if version < VERSION and migrate:
            self.run_migrations()
            version = self.installed_version()
        if problem := version_problem(version, self.shared):
            raise Refusal(problem)
        return found

    def declare(self, queues: Sequence[BackendQueue]) -> None:
        known: dict[str, tuple[Any, set[str]]] = {}
        for name, pattern, *settings in self.run(
            """SELECT name, pattern, member, max_events, max_bytes, overflow_to
            FROM {t}queues LEFT JOIN {t}bindings ON queue = name WHERE name IN ({each :names})""",
            names=as_json([queue.name for queue in queues]),
        ):
            known.setdefault(name, (settings, set()))[1].update([pattern] * (pattern is not None))
        changed = [queue for queue in queues if not self._is_declared(queue, known)]
        if any(queue.transient for queue in changed):
            self.join()
        with self.writing() if changed else contextlib.nullcontext():
            for queue in sorted(changed, key=lambda one: one.name):
                self._write_queue(queue)

    def delete(self, queue: str) -> None:
        with self.writing():
            self._delete(queue)

    def send(self, events: Sequence[BackendEvent]) -> Collection[int]:
        delayed = [event for event in events if type(event) is DelayedEvent]
        routed = (e for e in events if e.queue is None and type(e) is not DelayedEvent)
        routes: dict[str, list[str]] = {event.topic: [] for event in routed}
        rows: list[tuple[str, BackendEvent]] = []
        unrouted = []
        with self.writing():
            for topic, queue in self._route(routes.keys()) if routes else ():
                routes[topic].append(queue)
            for index, event in enumerate(events):
                if type(event) is DelayedEvent:
                    continue
                if queues := routes[event.topic] if event.queue is None else (event.queue,):
                    rows += [(queue, event) for queue in queues]
                else:
                    unrouted.append(index)
            if now := [row for row in rows if not row[1].delay]:
                special = self.run(_SPECIAL_QUEUES)
                counts = {row[0]: row[-1] for row in special if row[-1]}
                self._insert("deliveries", _in_partitions(now, counts) if counts else now)
                written = {queue for queue, _ in now}
                self._trim([row for row in special if row[0] in written])
            if later := [row for row in rows if row[1].delay]:
                self._insert("timers", later)
            self._delay(delayed)
        timers = (*delayed, *(event for _, event in later))
        if now or any(event.delay < _NOTIFY_WITHIN for event in timers):
            self._wake_others()
        return unrouted

    def fetch(self, wanted: Mapping[str, int]) -> Sequence[Claim]:
        self.join()
        if others := [name for name in wanted if name.startswith(OUTBOXES)]:
            self._take_over({*others} - self._outboxes)
            wanted = {
                n: room for n, room in wanted.items() if n not in others or n in self._outboxes
            }
        self._claimed += 1  # If the answer is lost, it may own rows that it has not seen.
        claims = self._claim(wanted) if wanted else []
        self._claimed += len(claims) - 1
        return claims

    def settle(self, done: Sequence[Claim], returned: Sequence[Claim]) -> None:
        queues: dict[str, tuple[list[int], list[int]]] = {}
        for side, claims in enumerate((done, returned)):
            for name in {claim.queue for claim in claims}:
                queues.setdefault(name, ([], []))
            for claim in claims:
                queues[claim.queue][side].append(claim.number)
        if queues:
            self._settle(queues)
        self._claimed -= len(done) + len(returned)
        if returned:
            self._wake_others()

    def peek(self, queue: str, count: int) -> Sequence[BackendEvent]:
        rows = self.run(
            f"SELECT {COLUMNS} FROM {{t}}deliveries WHERE queue = :queue AND owner IS NULL "
            "ORDER BY seq LIMIT :count",
            queue=queue,
            count=count,
        )
        return [
            BackendEvent(topic, body, id, kind, sent and float(sent), rest)
            for topic, body, id, kind, sent, rest in rows
        ]

    def inspect(self, queues: Collection[str] | None) -> Sequence[QueueInfo]:
        return _inspection.inspect(self.run, queues, {*self._dead_members()})

    def unbind(self, queue: str, pattern: str) -> bool:
        binding = "WHERE queue = :queue AND pattern = :pattern"
        with self.writing():
            self.run(f"DELETE FROM {{t}}bindings {binding}", queue=queue, pattern=pattern)
        return True

    def _note_consumers(self, queues: Sequence[str]) -> bool:
        self.consumers = [_inspection.CONSUMER + name for name in queues]
        self.wants = {*self.wants}.intersection(queues)
        self.join()
        return self._save_wants()

    def has_waiting(self, queue: str) -> bool:
        waiting = "SELECT 1 FROM {t}deliveries WHERE queue = :queue AND owner IS NULL LIMIT 1"
        return bool(self.run(waiting, queue=queue))

    def has_other_consumers(self, queue: str) -> bool:
        others = self.run("SELECT wants FROM {t}members WHERE id <> :id", id=self.member or "")
        names = as_json(queue), as_json(_inspection.CONSUMER + queue)
        found = any(name in wants for (wants,) in others for name in names)
        return found and not queue.startswith(OUTBOXES)

    def maintain(self) -> float:
        if not self._listens and self._maintain_at <= monotonic():
            self._maintain_at = monotonic() + _MAINTAIN_EVERY
            self._maintain_tables()
        return _MAINTAIN_EVERY if self._listens else self._maintain_at - monotonic()

    def close(self) -> None:
        try:
            if self.member is not None:
                self.shared.abandoned.add(self.member)
                self._remove_member(self.member, owns_rows=self._claimed > 0)
        finally:
            self.disconnect()

    def join(self) -> None:
        """Become a member, unless it is one."""
        if self.member is None:
            self.member = os.urandom(8).hex()
            self._enrol(self.member)

    def remove_dead(self, members: Iterable[str]) -> None:
        """Remove members and free their claims, unless they turn out to be alive."""
        for member in members:
            if member != self.member:
                self._remove_member(member, only_if_dead=True)

    def _delay(self, events: list[DelayedEvent]) -> None:
        if any(event.replaces for event in events):
            events.sort(key=attrgetter("id"))  # So that publishers take their locks in one order.
        for replaces, run in groupby(events, attrgetter("replaces")):
            if not replaces:
                self._insert("timers", [(event.queue, event) for event in run])
                continue
            for event in {event.id: event for event in run}.values():
                for template, values in _timers.adding(event, self.shared.dialect):
                    self.run(template, **values)

    def _remove_member(
        self, member: str, *, owns_rows: bool = True, only_if_dead: bool = False
    ) -> None:
        with self.writing():
            # The lock waits for a claim that is under way, and keeps out later ones. A silent
            # member's claim may take long to end, so the others skip it and try again later.
            lock = self.skip_locked if only_if_dead else self.for_update
            found = self.run(f"SELECT 1 FROM {{t}}members WHERE id = :id {lock}", id=member)
            if found and (not only_if_dead or self._is_dead(member)):
                owned = "FROM {t}queues WHERE member = :id"
                for (queue,) in self.run(f"SELECT name {owned} AND transient", id=member):
                    self._delete(queue)
                self.run("UPDATE {t}queues SET member = NULL WHERE member = :id", id=member)
                if owns_rows:
                    give_back = "SET owner = NULL, returned_to = queue WHERE owner = :id"
                    self.run(f"UPDATE {{t}}deliveries {give_back}", id=member)
                for table in ("leases", "group_members"):
                    self.run(f"DELETE FROM {{t}}{table} WHERE member = :id", id=member)
                self.run("DELETE FROM {t}members WHERE id = :id", id=member)
        if not only_if_dead:
            self.shared.abandoned.discard(member)
        if found and owns_rows:
            self._wake_others()

    def _is_declared(self, queue: BackendQueue, known: Mapping[str, tuple[Any, set[str]]]) -> bool:
        if queue.name not in known:
            return False
        (member, *limits), patterns = known[queue.name]
        wanted = [queue.limit, queue.max_bytes, queue.overflow_to]
        if (queue.limit or queue.max_bytes) and limits != wanted:
            return False
        if queue.transient:
            return member == self.member and patterns == {*queue.patterns}
        return patterns.issuperset(queue.patterns)

    def _write_queue(self, queue: BackendQueue) -> None:
        name, member = queue.name, self.member if queue.transient else None
        self.run(
            "INSERT INTO {t}queues (name, transient) VALUES (:name, :transient) "
            "ON CONFLICT DO NOTHING",
            name=name,
            transient=queue.transient,
        )
        if queue.transient:
            self.run("UPDATE {t}queues SET member = :id WHERE name = :name", id=member, name=name)
            self.run("DELETE FROM {t}bindings WHERE queue = :name", name=name)
        if queue.limit or queue.max_bytes:
            self.run(
                "UPDATE {t}queues SET max_events = :events, max_bytes = :bytes, "
                "overflow_to = :overflow WHERE name = :name",
                events=queue.limit,
                bytes=queue.max_bytes,
                overflow=queue.overflow_to,
                name=name,
            )
        for pattern in queue.patterns:
            self.run(
                "INSERT INTO {t}bindings (pattern, queue, prefix, regex) "
                "VALUES (:pattern, :name, :prefix, :regex) ON CONFLICT DO NOTHING",
                **_matcher(pattern),
                pattern=pattern,
                name=name,
            )

    def _delete(self, queue: str) -> None:
        # An outbox is only emptied. Without its row, a second consumer could join the first.
        delete = "DELETE FROM {t}queues WHERE name = :name RETURNING partitions"
        gone = [] if queue.startswith(OUTBOXES) else self.run(delete, name=queue)
        if gone and gone[0][0]:
            names = as_json([partition_name(queue, partition) for partition in range(gone[0][0])])
            self.run("DELETE FROM {t}deliveries WHERE queue IN ({each :names})", names=names)
        # Timers have no index by queue, and a transient queue has no timers.
        timers = [] if queue.startswith(TRANSIENT) else ["timers"]
        for table in ("bindings", "deliveries", "crashes", *timers):
            self.run(f"DELETE FROM {{t}}{table} WHERE queue = :name", name=queue)

    def _take_over(self, outboxes: set[str]) -> None:
        """Become the only consumer of each of these outboxes that has none."""
        if not outboxes or monotonic() < self._take_over_at:
            return
        self._take_over_at = monotonic() + _TAKE_OVER_EVERY
        free = "WHERE name IN ({each :names}) AND member IS NULL"
        if self.run(f"SELECT 1 FROM {{t}}queues {free}", names=(names := as_json([*outboxes]))):
            take = f"UPDATE {{t}}queues SET member = :id {free} RETURNING name"
            self._outboxes.update(name for (name,) in self.run(take, id=self.member, names=names))

    def _trim(self, special: Rows) -> None:
        """Move or drop the oldest events of those `_SPECIAL_QUEUES` that are over a limit."""
        for name, events, size, overflow, _ in special:
            if events is size is None:
                continue
            waiting = "WHERE queue = :name AND owner IS NULL"
            newest_over = self.run(
                f"""SELECT seq FROM (
                    SELECT seq, count(*) OVER newer AS events, sum(length(body)) OVER newer AS bytes
                    FROM {{t}}deliveries {waiting}
                    WINDOW newer AS (ORDER BY seq DESC ROWS UNBOUNDED PRECEDING)
                ) AS sums WHERE events > :events OR bytes > :bytes LIMIT 1""",
                events=events or 2**62,
                bytes=size or 2**62,
                name=name,
            )
            move = "UPDATE {t}deliveries SET queue = :to, returned_to = :to, expires = NULL"
            action = "DELETE FROM {t}deliveries" if overflow is None else move
            for (seq,) in newest_over:
                self.run(f"{action} {waiting} AND seq <= :seq", name=name, seq=seq, to=overflow)

    def _maintain_tables(self) -> None:
        """Do the upkeep that is needed even if nobody consumes. Steps read before they write."""
        self.remove_dead(self._dead_members())
        if self._may_release:
            self._release_timers()
        # What a transaction publishes is not counted against the limits at once.
        self._trim(self.run(_SPECIAL_QUEUES))
        old, deadline = "FROM {t}inbox WHERE expires < {now}", monotonic() + _INBOX_SECONDS
        while monotonic() < deadline and self.run(f"SELECT 1 {old} LIMIT 1"):
            batch = f"SELECT queue, event {old} LIMIT {_INBOX_BATCH} {self.skip_locked}"
            self.run(f"DELETE FROM {{t}}inbox WHERE (queue, event) IN ({batch})")
        if self._sweep_at <= monotonic():
            self._sweep_at = monotonic() + _SWEEP_EVERY
            # A reply, or a commit, may come after its transient queue has gone.
            strays = """FROM {t}deliveries WHERE queue >= 'transient:' AND queue < 'transient;'
                AND created < {now} - 600 AND queue NOT IN (SELECT name FROM {t}queues)"""
            for rows in (strays, "FROM {t}crashes WHERE expires < {now}"):
                if self.run(f"SELECT 1 {rows} LIMIT 1"):
                    self.run(f"DELETE {rows}")


def version_problem(version: int, shared: SharedState) -> str | None:
    """Why tables of this version cannot be used, if they cannot."""
    where = f"{shared.broker._label} (schema {shared.dialect.schema!r})"
    if version > VERSION:
        return (
            f"The tables in {where} have version {version}, and this release knows only up to "
            f"{VERSION}. Upgrade eventbus."
        )
    if version < VERSION:
        state = f"have version {version} and must be upgraded" if version else "are missing"
        return f"The bus's tables in {where} {state}. Run `eventbus migrate`, or bus.migrate()."
    return None


def check_still_member(rows: Rows) -> None:
    """Raise unless a query for this member has found it."""
    if not rows:
        raise Outage(EXPIRED)


def _in_partitions(
    rows: list[tuple[str, BackendEvent]], counts: Mapping[str, int]
) -> list[tuple[str, BackendEvent]]:
    """Address each row of a partitioned queue to its partition, as `{partition}` does in SQL."""

    def place(queue: str, event: BackendEvent) -> str:
        number = os.urandom(1)[0] if (own := hash_of(event)) is None else own
        return partition_name(queue, number % counts[queue])

    return [(place(queue, event) if queue in counts else queue, event) for queue, event in rows]


def _matcher(pattern: str) -> dict[str, str | None]:
    """For a pattern with wildcards: how its topics begin, and a regex for a dot and the topic."""
    words = pattern.split(".")
    wild = {"*": r"\.[^.]*", "#": r"(\.[^.]*)*"}
    if (first := next((at for at, word in enumerate(words) if word in wild), None)) is None:
        return {"prefix": None, "regex": None}
    parts = (wild.get(word) or rf"\.{re.escape(word)}" for word in words)
    return {"prefix": ".".join(words[:first]), "regex": f"^{''.join(parts)}$"}
