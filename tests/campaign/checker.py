"""Judges a history. It has no clock, process or socket, and takes entries in order of time."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tests.campaign import usage
from tests.campaign.cast import HEARTBEAT, KEYED, TICK, role_of
from tests.campaign.order import Order

DEAF_TICKS = int((3 * HEARTBEAT + 3) / TICK)
"""How long `ready` may be true with nothing heard: three heartbeats, and slack for a busy host."""
_SAFE, _HANDLED, _DEAD, _ORDERED = 1, 2, 4, 8
_FATE = _SAFE | _HANDLED | _DEAD


@dataclass
class Life:
    """One process, from its start to its end."""

    ready: bool = False
    message: str = "no report yet"
    finished: bool = False
    doomed: bool = False
    """Its supervisor was crashed, so it should end."""
    deaf_ticks: Counter[str] = field(default_factory=Counter)
    """For each source, the reports of `ready` in a row between which it missed something."""
    confirmed: dict[str, int] = field(default_factory=dict)
    """How much each source had confirmed, at its last report."""
    unsubscribed: dict[int, float] = field(default_factory=dict)
    samples: list[usage.Usage] = field(default_factory=list)
    born: float | None = None
    age: float = 0


class Checker:
    """Keeps a byte for each event, and more only for those that are on their way."""

    def __init__(self) -> None:
        self.lives: dict[str, Life] = defaultdict(Life)
        self.faults: Counter[str] = Counter()
        self.counts: Counter[str] = Counter()
        self.crashes: Counter[str] = Counter()
        self.reasons: Counter[str] = Counter()
        self.violations: dict[str, list[str]] = defaultdict(list)
        self.order = Order(self._flag)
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

    def _on_safe(self, life, time, streams):
        for stream, numbers in streams.items():
            self.counts["safe"] += len(numbers)
            self._confirmed[stream] += not role_of(life).store
            for n in numbers:
                self._mark(stream, life, n, _SAFE)

    def _on_called(self, life, time, stream, source, n, outcome, redelivered, subscription, began):
        self._on_tapped(life, time, subscription, began)
        self.lives[life].deaf_ticks[stream] = 0
        if outcome == "handled":
            self.counts["handled" if self._mark(stream, source, n, _HANDLED) else "repeated"] += 1
        if stream not in KEYED:
            return
        self.order.called(life, stream, source, n, began, time)
        if outcome != "failed" and self._mark(stream, source, n, _ORDERED):
            self.counts["keyed"] += 1
            self.order.first(stream, source, n, redelivered, began)
        else:
            self.order.again(stream, source, n, redelivered)

    def _on_sent(self, life, time, connection, events):
        for source, n in events:
            fates = self._fates["keyed", source]
            if n >= len(fates) or not fates[n] & _ORDERED:
                self.order.sent(time, connection, source, n)

    def _on_closed(self, life, time, connection):
        self.order.closed(time, connection)

    def _on_tapped(self, life, time, subscription, began):
        ended = self.lives[life].unsubscribed.get(subscription)
        if ended is not None and began > ended:
            self._flag("late call", f"{life} at {began:.3f}, unsubscribed at {ended:.3f}")

    def _on_unsubscribed(self, life, time, subscription):
        self.lives[life].unsubscribed[subscription] = time

    def _on_dead(self, life, time, stream, source, n, reason):
        self.reasons[reason] += self._mark(stream, source, n, _DEAD)

    def _on_beacon(self, life, time, broker):
        self._confirmed[broker] += 1

    def _on_heard(self, life, time):
        self.lives[life].deaf_ticks[role_of(life).broker] = 0

    def _on_status(self, name, time, ready, live, message):
        life, role = self.lives[name], role_of(name)
        if not live and not life.doomed and message != life.message:
            self._flag("not live", f"{name} at {time:.3f}: {message}")
        life.ready, life.message = ready, message
        life.born = time if life.born is None else life.born
        life.age = time - life.born
        # A pool's other streams come by way of a bridge or a child process, which may be away.
        for source in (role.broker, *role.streams[: role.job == "pool"]):
            life.deaf_ticks[source] += life.confirmed.get(source, 0) < self._confirmed[source]
            life.confirmed[source] = self._confirmed[source]
            lied = ready and life.deaf_ticks[source] > DEAF_TICKS
            if lied:
                self._flag("ready but deaf", f"{name} heard nothing of {source} until {time:.3f}")
            if lied or not ready:
                life.deaf_ticks[source] = 0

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
