"""Judges a history. It has no clock, process or socket, and takes entries in order of time."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from statistics import median

from tests.campaign.cast import HEARTBEAT, KEYED, KEYS, TICK

DEAF_TICKS = int((3 * HEARTBEAT + 3) / TICK)
"""How long `ready` may be true with nothing heard: three heartbeats, and slack for a busy host."""
LONG_LIFE = 300
AFTERMATH = 90
"""For how long a fault explains a redelivery."""
_SAFE, _HANDLED, _DEAD = 1, 2, 4


@dataclass
class Life:
    """One process, from its start to its end."""

    ready: bool = False
    message: str = "no report yet"
    finished: bool = False
    doomed: bool = False
    """Its supervisor was crashed, so it should end."""
    deaf_ticks: int = 0
    deaf_since: int = 0
    """How many beacons had been sent when it last heard one, or was not ready."""
    unsubscribed: dict[int, float] = field(default_factory=dict)
    usage: list[tuple[float, ...]] = field(default_factory=list)

    def quarters(self) -> list[list[float]]:
        """The median megabytes, threads and sockets, each for the four quarters of its life."""
        size = len(self.usage)
        parts = [self.usage[size * n // 4 : size * (n + 1) // 4] for n in range(4)]
        return [[median(row[column] for row in part) for part in parts] for column in (1, 2, 3)]

    @property
    def age(self) -> float:
        return self.usage[-1][0] - self.usage[0][0] if len(self.usage) >= 4 else 0


class Checker:
    def __init__(self, broker_of=lambda life: "rabbit") -> None:
        self.lives: dict[str, Life] = defaultdict(Life)
        self.counts: Counter[str] = Counter()
        self.crashes: Counter[str] = Counter()
        self.reasons: Counter[str] = Counter()
        self.violations: dict[str, list[str]] = defaultdict(list)
        self.owed = 0
        """Safe events that are neither handled nor dead-lettered so far."""
        self._broker_of = broker_of
        self._beacons: Counter[str] = Counter()
        self._fates: dict[tuple[str, str], bytearray] = defaultdict(bytearray)
        self._latest: dict[tuple[str, str, int], int] = {}
        self._disorder: dict[tuple[str, str, int], str] = {}
        self._last_fault = float("-inf")

    def take(self, life: str, entry: list) -> None:
        kind, *fields = entry
        getattr(self, f"_on_{kind}")(life, *fields)

    def flag(self, kind: str, detail: str) -> None:
        self.violations[kind].append(detail)

    def conclude(self) -> None:
        for detail in self._disorder.values():
            self.flag("order", detail)
        for (stream, source), fates in self._fates.items():
            for n, fate in enumerate(fates):
                if fate == _SAFE:
                    self.flag("lost", f"{stream} event {n} of {source}")
        for name, life in self.lives.items():
            if life.age >= LONG_LIFE:
                for what, values in zip(("MB", "threads", "sockets"), life.quarters(), strict=True):
                    if values[3] > values[1] * 1.25 + 10:
                        self.flag("leak", f"{name} grew from {values[1]:g} to {values[3]:g} {what}")

    def _mark(self, stream: str, source: str, n: int, bit: int) -> int:
        fates = self._fates[stream, source]
        if n >= len(fates):
            fates.extend(bytes(n + 1024 - len(fates)))
        before = fates[n]
        fates[n] |= bit
        self.owed += (fates[n] == _SAFE) - (before == _SAFE)
        return before

    def _on_safe(self, life, time, source, streams):
        for stream, numbers in streams.items():
            self.counts["safe"] += len(numbers)
            for n in numbers:
                self._mark(stream, source, n, _SAFE)

    def _on_handled(self, life, time, stream, source, n, redelivered, subscription, began):
        self._on_tapped(life, time, subscription, began)
        excused = redelivered and time < self._last_fault + AFTERMATH
        if self._mark(stream, source, n, _HANDLED) & _HANDLED:
            self.counts["repeated"] += 1
            if excused:  # What came late was a publisher's second copy, and this is the first.
                self._disorder.pop((stream, source, n), None)
            return
        self.counts["handled"] += 1
        if stream not in KEYED:
            return
        latest = self._latest.get(key := (stream, source, n % KEYS), -1)
        if n > latest:
            self._latest[key] = n
        elif excused:
            # A broker keeps a dead connection's events until it notices, and hands out later ones.
            self.counts["redelivered after a later event of their key"] += 1
        else:
            self._disorder[stream, source, n] = f"{stream} event {n} of {source}, at {time:.3f}"

    def _on_tapped(self, life, time, subscription, began):
        ended = self.lives[life].unsubscribed.get(subscription)
        if ended is not None and began > ended:
            self.flag("late call", f"{life} at {began:.3f}, unsubscribed at {ended:.3f}")

    def _on_unsubscribed(self, life, time, subscription):
        self.lives[life].unsubscribed[subscription] = time

    def _on_dead(self, life, time, stream, source, n, reason):
        if not self._mark(stream, source, n, _DEAD) & _DEAD:
            self.reasons[reason] += 1

    def _on_beacon(self, life, time, broker):
        self._beacons[broker] += 1

    def _on_heard(self, name, time):
        life = self.lives[name]
        life.deaf_ticks, life.deaf_since = 0, self._beacons[self._broker_of(name)]

    def _on_status(self, name, time, ready, live, message):
        life = self.lives[name]
        if not live and not life.doomed and message != life.message:
            self.flag("not live", f"{name} at {time:.3f}: {message}")
        life.ready, life.message = ready, message
        life.deaf_ticks += 1
        missed = self._beacons[self._broker_of(name)] - life.deaf_since
        lied = ready and min(life.deaf_ticks, missed) > DEAF_TICKS
        if lied:
            self.flag("ready but deaf", f"{name} missed {missed} beacons, until {time:.3f}")
        if lied or not ready:
            self._on_heard(name, time)

    def _on_usage(self, life, time, *figures):
        self.lives[life].usage.append((time, *figures))

    def _on_crashed(self, life, time, kind):
        self.crashes[kind] += 1
        self.lives[life].doomed |= kind == "BusSupervisor"

    def _on_refused(self, life, time, error):
        self.counts[f"receipts that raised {error}"] += 1

    def _on_finished(self, life, time):
        self.lives[life].finished = True

    def _on_error(self, life, time, text):
        self.flag("error", f"{life} at {time:.3f}: {text}")

    def _on_fault(self, life, time, kind, victim):
        self._last_fault = time
