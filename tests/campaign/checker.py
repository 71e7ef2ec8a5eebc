"""Judges a history. It has no clock, process or socket, and takes entries in order of time."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tests.campaign import usage
from tests.campaign.cast import HEARTBEAT, KEYED, TICK, role_of
from tests.campaign.order import Order
from tests.campaign.progress import Progress

EMPTY_TICKS = int((3 * HEARTBEAT + 3) / TICK)
"""How long `ready` may be true with nothing heard: three heartbeats, and slack for a busy host."""
_SAFE, _HANDLED, _DEAD, _ORDERED, _REJECTED = 1, 2, 4, 8, 16
_FATE = _SAFE | _HANDLED | _DEAD


@dataclass
class Life:
    """One process, from its start to its end."""

    ready: bool = False
    message: str = "no report yet"
    finished: bool = False
    doomed: bool = False
    """Its supervisor was crashed, or an event kills it, so it should end."""
    stopping: bool = False
    stalls: int = 0
    listings: int = 0
    """How often it has tried to list dead letters."""
    empty_ticks: Counter[str] = field(default_factory=Counter)
    """For each source, the reports of `ready` in a row between which it missed something."""
    confirmed: dict[str, int] = field(default_factory=dict)
    """How much each source had confirmed, at its last report."""
    inherited: dict[tuple[str, str], int] = field(default_factory=dict)
    """For each stream and source, the highest number that was handled before this life began."""
    repeated: set[tuple[str, str, int]] = field(default_factory=set)
    """Those of such events that it has handled again."""
    unsubscribed: dict[int, float] = field(default_factory=dict)
    samples: list[usage.Usage] = field(default_factory=list)
    born: float | None = None
    age: float = 0


class Checker:
    """Keeps a byte for each event, and more only for those that are on their way."""

    def __init__(self) -> None:
        self._highest: dict[tuple[str, str], int] = {}
        """For each stream and source, the highest number that was handled."""
        self.lives: dict[str, Life] = defaultdict(lambda: Life(inherited=dict(self._highest)))
        self.faults: Counter[str] = Counter()
        self.counts: Counter[str] = Counter()
        self.crashes: Counter[str] = Counter()
        self.reasons: Counter[str] = Counter()
        self.violations: dict[str, list[str]] = defaultdict(list)
        self.order = Order(self._flag)
        self.progress = Progress(self._flag)
        self.bursts: set[str] = set()
        """Those that are published to their end."""
        self.fatal: dict[tuple[str, str, int], bool] = {}
        """The events that have killed a process, and whether each may do so again."""
        self._stopping: set[str] = set()
        """The roles that are in a clean stop."""
        self.owed = 0
        """Safe events that are neither handled nor dead-lettered so far."""
        self._confirmed: Counter[str] = Counter()
        """By source: a stream, or a broker for its beacons."""
        self._fates: dict[tuple[str, str], bytearray] = defaultdict(bytearray)

    def take(self, life: str, entry: list) -> None:
        kind, *fields = entry
        getattr(self, f"_on_{kind}")(life, *fields)

    def conclude(self) -> None:
        self.order.conclude()
        for (stream, source), fates in self._fates.items():
            for n, fate in enumerate(fates):
                if fate & _FATE == _SAFE:
                    self._flag("lost", f"{stream} event {n} of {source}")
        for (stream, source, n), at_large in self.fatal.items():
            if at_large:
                self._flag("crash loop", f"{stream} event {n} of {source} is no dead letter")
        for name, life in self.lives.items():
            if life.age >= usage.SHORTEST_LIFE:
                for growth in usage.growth(life.samples):
                    self._flag("leak", f"{name} grew {growth}")

    def _flag(self, kind: str, detail: str) -> None:
        self.violations[kind].append(detail)

    def _mark(self, stream: str, source: str, n: int, bit: int) -> bool:
        """Returns whether that is news."""
        fates = self._fates[stream, source]
        if n >= len(fates):
            fates.extend(bytes(n + 1024 - len(fates)))
        before = fates[n]
        fates[n] |= bit
        self.owed += (fates[n] & _FATE == _SAFE) - (before & _FATE == _SAFE)
        return not before & bit

    def _has(self, stream: str, source: str, n: int, bits: int) -> bool:
        fates = self._fates[stream, source]
        return n < len(fates) and bool(fates[n] & bits)

    def _on_safe(self, life, time, streams, burst=None):
        source = burst or life
        for stream, numbers in streams.items():
            self.counts["safe"] += len(numbers)
            self._confirmed[stream] += not (role_of(life).store or burst)
            for n in numbers:
                self._mark(stream, source, n, _SAFE)
                if not self._has(stream, source, n, _HANDLED | _DEAD | _REJECTED):
                    self.progress.waits(time, stream, source, n)

    def _on_published(self, life, time, burst, full):
        self.bursts.add(burst)
        self.counts["stores filled"] += full

    def _on_hung(self, life, time, burst, hangs):
        self.progress.hung(burst, hangs)

    def _on_fatal(self, life, time, stream, source, n):
        self.lives[life].doomed = True
        self.counts["deaths by an event"] += 1
        self.fatal.setdefault((stream, source, n), True)

    def _on_spared(self, life, time, stream, source, n, deaths):
        self.fatal[stream, source, n] = False
        self._flag("crash loop", f"{stream} event {n} of {source} ran again after {deaths} deaths")

    def _on_called(self, life, time, stream, source, n, outcome, redelivered, subscription, began):
        self._on_tapped(life, time, subscription, began)
        self.lives[life].empty_ticks[stream] = 0
        if outcome == "handled":
            self._handled(self.lives[life], stream, source, n, redelivered)
        elif outcome == "rejected" and not self._has(stream, source, n, _REJECTED | _DEAD):
            self._mark(stream, source, n, _REJECTED)
            self.progress.rejected(time, stream, source, n)
        if stream not in KEYED:
            return
        self.order.called(life, stream, source, n, began, time)
        if outcome != "failed" and self._mark(stream, source, n, _ORDERED):
            self.counts["keyed"] += 1
            self.order.first(stream, source, n, redelivered, began)
        else:
            self.order.again(stream, source, n, redelivered)

    def _handled(self, life: Life, stream: str, source: str, n: int, redelivered: bool) -> None:
        if self._mark(stream, source, n, _HANDLED):
            self.counts["handled"] += 1
            self._highest[stream, source] = max(n, self._highest.get((stream, source), n))
            self.progress.done(stream, source, n)
            return
        self.counts["repeated"] += 1
        inherited = redelivered and n <= life.inherited.get((stream, source), -1)
        if inherited and (stream, source, n) not in life.repeated:
            life.repeated.add((stream, source, n))
            self.progress.redone(stream, source)

    def _on_sent(self, life, time, connection, events, stream="keyed"):
        for source, n in events:
            if not self._has(stream, source, n, _ORDERED):
                self.order.sent(time, connection, stream, source, n)

    def _on_closed(self, life, time, connection, closer=None):
        """`closer` is the role whose connection it was, unless a fault has cut it."""
        self.order.closed(time, connection, closer in self._stopping)

    def _on_stopping(self, _, time, life):
        self.lives[life].stopping = True
        self._stopping.add(role_of(life).name)

    def _on_tapped(self, life, time, subscription, began):
        ended = self.lives[life].unsubscribed.get(subscription)
        if ended is not None and began > ended:
            self._flag("late call", f"{life} at {began:.3f}, unsubscribed at {ended:.3f}")

    def _on_unsubscribed(self, life, time, subscription):
        self.lives[life].unsubscribed[subscription] = time

    def _on_dead(self, life, time, stream, source, n, reason):
        self.reasons[reason] += self._mark(stream, source, n, _DEAD)
        self.progress.dead(stream, source, n)
        name, at_large = f"{stream} event {n} of {source}", self.fatal.get((stream, source, n))
        if at_large is None:
            if reason == "crashed":
                self._flag("blamed", f"{name} killed no process, and is dead as crashed")
            return
        self.fatal[stream, source, n] = False
        if reason != "crashed":
            self._flag("crash loop", f"{name} killed its process, and is dead as {reason}")

    def _on_listed(self, life, time):
        self.lives[life].listings += 1

    def _on_stalled(self, life, time, text):
        self.lives[life].stalls += 1
        self.progress.reported(time, life, text)

    def _on_beacon(self, life, time, broker):
        self._confirmed[broker] += 1
        self.progress.beacon(time, broker)

    def _on_heard(self, life, time):
        self.lives[life].empty_ticks[role_of(life).broker] = 0

    def _on_status(self, name, time, ready, live, message, parts=(), cpu=1):
        life, role = self.lives[name], role_of(name)
        if life.born is None:
            self._stopping.discard(role.name)
        self.progress.status(time, role, () if life.born is None else parts, cpu)
        if not live and not life.doomed and message != life.message:
            self._flag("not live", f"{name} at {time:.3f}: {message}")
        life.ready, life.message = ready, message
        life.born = time if life.born is None else life.born
        life.age = time - life.born
        # A pool's other streams come by way of a bridge or a child process, which may be away.
        for source in (role.broker, *role.streams[: role.job == "pool"]):
            life.empty_ticks[source] += cpu * (
                life.confirmed.get(source, 0) < self._confirmed[source]
            )
            life.confirmed[source] = self._confirmed[source]
            lied = ready and life.empty_ticks[source] > EMPTY_TICKS
            if lied:
                self._flag("false readiness", f"{name} heard nothing of {source} until {time:.3f}")
            if lied or not ready:
                life.empty_ticks[source] = 0

    def _on_usage(self, life, time, *figures):
        self.lives[life].samples.append(usage.Usage(*figures))

    def _on_crashed(self, life, time, kind):
        self.crashes[kind] += 1
        self.lives[life].doomed |= kind == "BusSupervisor"

    def _on_refused(self, life, time, error):
        self.counts[f"receipts that raised {error}"] += 1

    def _on_finished(self, life, time):
        self.lives[life].finished = True

    def _on_violation(self, life, time, kind, detail):
        self._flag(kind, detail)

    def _on_fault(self, life, time, kind, victim):
        self.faults[kind] += 1
        self.progress.fault(time, kind, victim)

    def _on_mended(self, life, time, kind, victim):
        self.progress.mended(time, kind, victim)
