"""Judges the history of a campaign on a partitioned group. It has no I/O."""

import hashlib
import math
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from eventbus import Group
from tests.campaign.checker import Life
from tests.campaign.strikes import StrikeChecker

PARTITIONS = 8
GROUP = Group("accounts", "entries", partitions=PARTITIONS)
KEYS = {
    key: hashlib.sha256(key.encode()).digest()[0] % PARTITIONS
    for key in (f"key-{number}" for number in range(40))
}
"""Each with its partition. The data of a key's events are 0, 1, 2 and so on."""
WORKERS = 3
CLEAN = ("stop", "leave", "pause")
"""The faults that excuse nothing."""
RECOVERY = 30
"""How many seconds the group has to recover."""
_NOTICED = 1.0
"""How long after a fault is mended its victim may not have noticed what it has lost."""


class Call(NamedTuple):
    life: str
    began: float


@dataclass
class Harm:
    kind: str
    victim: str
    began: float
    ended: float = math.inf

    @property
    def to_server(self) -> bool:
        return not self.victim.startswith("owner-")


class PartitionChecker(StrikeChecker):
    """An event is in flight from when it is safe until a call of it has succeeded."""

    def __init__(self) -> None:
        super().__init__()
        self.next: Counter[str] = Counter()
        """For each key, its first event that is not handled."""
        self.recovered = True
        self._life, self._now = "", 0.0
        self._handled: dict[tuple[str, int], Call] = {}
        """The latest call of each event that succeeded."""
        self._first: dict[tuple[str, int], Call] = {}
        self._sent: dict[tuple[str, int], float] = {}
        self._safe: dict[tuple[str, int], float] = {}
        self._running: dict[str, list[Call]] = defaultdict(list)
        self._harms: list[Harm] = []
        self._killed: set[str] = set()
        self._late: Counter[tuple[str, float]] = Counter()
        """The late calls of each life, by the start of the suspension that explains them."""
        self._last_caller: dict[int, str] = {}
        self._calm_since = 0.0
        self._shares: dict[str, list[int] | None] = {}
        self._progressed: set[int] = set()
        self._recoveries: list[float] = []

    def take(self, life: str, entry: list) -> None:
        self._life, self._now = life, entry[1]
        super().take(life, entry)

    def conclude(self) -> None:
        super().conclude()
        for event in sorted(self.in_flight):
            self._flag("lost", f"{event} was safe, and was never handled")
        for name in ("handled", "changes of owner"):
            if not self.counts[name]:
                self._flag("nothing tested", f"0 {name}")

    def summary(self) -> str:
        times = self._recoveries or [math.nan]
        return (
            f"{len(self._recoveries)} recoveries: median {statistics.median(times):.1f} s, "
            f"longest {max(times):.1f} s\n{super().summary()}"
        )

    # Faults.

    def _on_fault(self, life: Life, kind: str, victim: str) -> None:
        super()._on_fault(life, kind, victim)
        harm = Harm(kind, victim, self._now)
        # A kill excuses only the life that it ends.
        if kind not in CLEAN and (harm.to_server or not kind.startswith("kill")):
            self._harms.append(harm)

    def _on_mended(self, life: Life, kind: str, victim: str) -> None:
        for harm in self._harms:
            if (harm.kind, harm.victim, harm.ended) == (kind, victim, math.inf):
                harm.ended = self._now
                break

    def _on_killed(self, life: Life, name: str) -> None:
        self._killed.add(name)

    def _on_dying(self, life: Life) -> None:
        self.counts["kills of a new owner"] += not life.doomed
        life.doomed = True
        self._killed.add(self._life)

    def _harms_to(self, life: str, since: float) -> list[Harm]:
        """What has harmed a member, its links or a server, at any time from then on."""
        role = life.partition(".")[0]
        return [
            harm
            for harm in self._harms
            if harm.ended + _NOTICED >= since and (harm.to_server or harm.victim.split()[0] == role)
        ]

    def _is_excused(self, call: Call) -> bool:
        return call.life in self._killed or bool(self._harms_to(*call))

    def _may_be_sent_twice(self, event: tuple[str, int]) -> bool:
        safe = self._safe.get(event, math.inf)
        return any(harm.began <= safe for harm in self._harms_to("", self._sent[event]))

    # Events.

    def _on_sent(self, life: Life, events: list) -> None:
        for key, n in events:
            self._sent.setdefault((key, n), self._now)

    def _on_safe(self, life: Life, events: list) -> None:
        for key, n in events:
            self._safe[key, n] = self._now
            if (key, n) not in self._handled:
                self.in_flight.add(f"{key}/{n}")

    def _on_began(self, life: Life, key: str, n: int, redelivered: bool) -> None:
        event, call = (key, n), Call(self._life, self._now)
        what = f"{call.life} began {key}/{n} at {call.began:.3f}"
        if n > self.next[key] and event not in self._first:
            self._flag("order", f"{what}, before {self.next[key]} was handled")
        self._check_overlap(key, call, what)
        if (earlier := self._handled.get(event)) is not None:
            self.counts["handled again"] += 1
            if not (self._is_excused(earlier) or self._may_be_sent_twice(event)):
                self._flag("repeated", f"{what}, and {earlier.life} had handled it unharmed")
        first = self._first.setdefault(event, call)
        if first.life != call.life and not redelivered and not self._may_be_sent_twice(event):
            self._check_late(first, call, what)
        if self._last_caller.setdefault(KEYS[key], call.life) != call.life:
            self._last_caller[KEYS[key]] = call.life
            self.counts["changes of owner"] += 1
            self.counts["changes of owner while all faults were clean"] += not (
                self._harms or self._killed
            )

    def _check_overlap(self, key: str, call: Call, what: str) -> None:
        running = self._running[key] = [c for c in self._running[key] if c.life not in self._killed]
        for other in running:
            if other.life != call.life and (self._is_excused(other) or self._is_excused(call)):
                self.counts["overlaps with a member that was suspended or cut off"] += 1
            else:
                self._flag("overlap", f"{what}, during a call of {other.life}")
        running.append(call)

    def _check_late(self, first: Call, call: Call, what: str) -> None:
        """It was the first to get this event, and begins it after a later owner has."""
        for harm in self._harms_to(*call):
            if harm.kind.startswith("suspend"):
                # Each worker may have been stopped between its look at the lease and its call.
                self._late[call.life, harm.began] += 1
                if self._late[call.life, harm.began] <= WORKERS:
                    return
        # A server that has crashed may have forgotten that it had delivered the event.
        if not self._harms_to("", first.began):
            self._flag("late call", f"{what}, after {first.life} had taken it over")

    def _on_ended(self, life: Life, key: str, n: int, succeeded: bool) -> None:
        call = next((c for c in self._running[key] if c.life == self._life), None)
        if call is not None:
            self._running[key].remove(call)
        if not succeeded:
            self.counts["failed calls"] += 1
            return
        if (key, n) not in self._handled:
            self.counts["handled"] += 1
            self.in_flight.discard(f"{key}/{n}")
            self._progressed.add(KEYS[key])
        self._handled[key, n] = call or Call(self._life, self._now)
        while (key, self.next[key]) in self._handled:
            self.next[key] += 1

    # Recovery.

    def _on_calm(self, life: Life, members: list[str]) -> None:
        """From now on these members run unharmed."""
        self.recovered, self._calm_since = False, self._now
        self._shares, self._progressed = dict.fromkeys(members), set()

    def _on_holds(self, life: Life, held: list[int]) -> None:
        if not self.recovered and self._life in self._shares:
            self._shares[self._life] = held
            if self._problem() is None:
                self.recovered = True
                self._recoveries.append(self._now - self._calm_since)

    def _on_calm_over(self, life: Life) -> None:
        if not self.recovered and (problem := self._problem()):
            self._flag(problem[0], f"at {self._now:.3f}, {problem[1]}")
        self.recovered = True

    def _problem(self) -> tuple[str, str] | None:
        shares, every = [held or [] for held in self._shares.values()], list(range(PARTITIONS))
        if sorted(partition for held in shares for partition in held) != every:
            return "not one owner", f"the members held {self._shares}"
        if max(map(len, shares)) - min(map(len, shares)) > 1:
            return "uneven", f"the members held {self._shares}"
        if idle := set(every) - self._progressed:
            return "stalled", f"no new event of partitions {sorted(idle)} had been handled"
        return None
