"""Judges stalls: each must be reported within 10 s, and none may be reported without a cause.

Safe events wait in lines, one for each way that they can take. A line has a clock for each program
on its way, and it is stalled in silence when all of them have reached 10 s.

| a program's report                          | its clock                                         |
| ------------------------------------------- | ------------------------------------------------- |
| its part of the way is not ready            | all start again                                   |
| ready, but its broker confirms no beacon    | stands still                                      |
| ready                                       | gains a tick, less the time it waited for a CPU   |

They also start again when an event is done that may have been ahead of the line's oldest. Later
events are no progress, so one event that is left behind is found as a whole queue is. Nor is a
repeat, except the first of an event that an earlier process handled: its ack may have been lost.
"""

import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Collection

from tests.campaign.cast import CAST, KEYED, TICK, Role, is_burst, role_of

REPORT_WITHIN = 10
CROWD = 5000
"""With this many events behind it, a blocked key may stop the others."""
_BROKER_SILENT = 2
"""A broker that has confirmed no beacon for this long is away, blocked or starved."""

_HIDDEN = {"cut_one_side", "silence", "long_silence", "kill_rabbit"}
"""Faults that hold events up until a heartbeat fails or a leader is elected."""
_CAUSES = {
    *("outage", "silence", "long_silence", "memory_alarm", "kill_rabbit", "restart_mosquitto"),
    *("full_store", "consumer_timeout", "reject_publish", "mqtt_acl"),
}
"""Faults after which their victim may report a stall. A crowded key is judged by its count."""
_BLOCKED_KEYS = {"hung_key", "hot_key", "crowded_key"}
"""Each ack that passes thousands of held events is slow in RabbitMQ, which then holds back every
connection that publishes to that queue. So these are causes for its publishers."""


class _Line:
    """Events of one stream that take the same way, oldest first."""

    def __init__(self, way: dict[Role, tuple[str, ...]], source: str | None) -> None:
        self.way = way
        """For each program, the parts of it that the events need."""
        self.burst = source
        self.events: OrderedDict[tuple[str, int], float] = OrderedDict()
        """Each with the time at which it began to wait."""
        self.clocks: dict[Role, float] = dict.fromkeys(way, 0.0)
        self._excused_until = -math.inf

    def restart(self, excused_until: float = -math.inf) -> None:
        self.clocks = dict.fromkeys(self.way, 0.0)
        self._excused_until = max(self._excused_until, excused_until)

    def may_follow(self, since: float) -> bool:
        """Whether its oldest event may be behind one that has waited since then.

        What came while the way was not ready can reach the queue in any order.
        """
        return since <= max(next(iter(self.events.values())), self._excused_until)


class Progress:
    def __init__(self, flag: Callable[[str, str], None]) -> None:
        self.reports: Counter[str] = Counter()
        """The stalls that were reported, by their likeliest cause."""
        self._flag = flag
        self._lines: dict[str, dict[str, _Line]] = defaultdict(dict)
        """By stream, and then by "direct", "stored", "dead" or the name of a burst."""
        self._hung: set[str] = set()
        self.beacons: dict[str, float] = {}
        """When each broker last confirmed one. Without them no clock runs."""
        self._causes: dict[tuple[str, str], float] = {}
        """Until when each kind of fault lasted, for each victim."""
        self._lasting: Counter[tuple[str, str]] = Counter()

    def waits(self, time: float, stream: str, source: str, n: int) -> None:
        """An event is safe, and not yet handled."""
        self._line(stream, _line_name(source), role_of(source)).events[source, n] = time

    def done(self, stream: str, source: str, n: int) -> None:
        """An event is handled, rejected or dead."""
        lines, name = self._lines[stream], _line_name(source)
        if (line := lines.get(name)) is None or (since := line.events.get((source, n))) is None:
            self._advance(stream, name, math.inf)  # Done before its receipt, so ahead of none.
            return
        self._advance(stream, name, since)
        self._remove(stream, name, source, n)

    def redone(self, stream: str, source: str) -> None:
        """An event that an earlier process handled is handled again. It was ahead of all others."""
        self._advance(stream, _line_name(source), -math.inf)

    def rejected(self, time: float, stream: str, source: str, n: int) -> None:
        """From now on it waits to become a dead letter."""
        self.done(stream, source, n)
        self._line(stream, "dead", None).events.setdefault((source, n), time)

    def dead(self, stream: str, source: str, n: int) -> None:
        self.done(stream, source, n)
        if (line := self._lines[stream].get("dead")) and (source, n) in line.events:
            if line.may_follow(line.events[source, n]):
                line.restart()
            self._remove(stream, "dead", source, n)

    def hung(self, burst: str, hangs: bool) -> None:
        """The events behind a call that hangs may wait for it."""
        (self._hung.add if hangs else self._hung.discard)(burst)

    def has_waiting(self, burst: str, dead: bool) -> bool:
        """Whether any of its events waits for a call or, if `dead`, to become a dead letter."""
        return any(
            burst in lines
            or (dead and "dead" in lines and any(s == burst for s, _ in lines["dead"].events))
            for lines in self._lines.values()
        )

    def beacon(self, time: float, broker: str) -> None:
        if self._is_silent(time, broker) and broker in self.beacons:
            self._causes["slow broker", broker] = time
        self.beacons[broker] = time

    def fault(self, time: float, kind: str, victim: str) -> None:
        victim = victim.partition(" ")[0]
        self._lasting[kind, victim] += 1
        if kind in _HIDDEN:
            for _, line in self._all_lines():
                if any(_is_victim(role, victim) for role in line.way):
                    line.restart(time)

    def mended(self, time: float, kind: str, victim: str) -> None:
        victim = victim.partition(" ")[0]
        self._lasting[kind, victim] -= 1
        for cause in _causes_of(kind, victim):
            self._causes[cause] = time

    def status(self, time: float, role: Role, ready: Collection[str], cpu: float) -> None:
        """A program says which parts are ready. `cpu` is 1 unless it has waited for a processor."""
        for stream, line in self._all_lines():
            if role not in line.way:
                continue
            if self._crowded(stream):
                self._causes["crowded_key", role.name] = time
            if line.burst in self._hung or any(part not in ready for part in line.way[role]):
                line.restart(time)
            elif not self._is_silent(time, role.broker):
                line.clocks[role] += TICK * cpu
                if min(line.clocks.values()) > REPORT_WITHIN:
                    self._stalled_in_silence(time, stream, line)

    def reported(self, time: float, life: str, text: str) -> None:
        """A program has logged a stall."""
        role = role_of(life)
        causes = {cause: time for fault in +self._lasting for cause in _causes_of(*fault)}
        if self._is_silent(time, role.broker):
            causes["slow broker", role.broker] = time - _BROKER_SILENT
        recent = {
            kind: until
            for (kind, victim), until in sorted((self._causes | causes).items(), key=lambda p: p[1])
            if _is_victim(role, victim) and until >= time - REPORT_WITHIN
        }
        if role.job == "pool" and any(map(self._crowded, role.streams)):
            recent["crowded_key"] = math.inf
        cause = max(recent, key=recent.get, default=None)
        self.reports[f"after {cause}" if cause else "with no cause"] += 1
        if cause is None:
            self._flag("false stall", f"{life} at {time:.3f}: {text}")

    def _advance(self, stream: str, name: str, since: float) -> None:
        """Restart the lines that may have waited for an event of this line, and of this age."""
        lines = self._lines[stream]
        # One busy key is no reason for the others to wait, unless it is crowded.
        alone = is_burst(name) and stream in KEYED and not self._crowded(stream)
        # A dead letter that is refused blocks its key. That is no stall while others go on.
        blocked = "dead" in lines and self._refuses_dead_letters(lines["dead"])
        for key, other in lines.items():
            behind = other.may_follow(since) and (key == name or not alone)
            if any(other.clocks.values()) and (blocked or behind):
                other.restart()

    def _line(self, stream: str, name: str, publisher: Role | None) -> _Line:
        if (line := self._lines[stream].get(name)) is None:
            way = {r: (stream,) for r in CAST if stream in r.streams and r.job != "publisher"}
            if publisher is None:
                way = {role: (stream, "dead") for role in way if role.job != "bridge"}
            elif publisher.store and publisher.job == "publisher":
                way[publisher] = ("bus",)
            line = self._lines[stream][name] = _Line(way, name if is_burst(name) else None)
        return line

    def _all_lines(self) -> list[tuple[str, _Line]]:
        return [(stream, line) for stream, lines in self._lines.items() for line in lines.values()]

    def _remove(self, stream: str, name: str, source: str, n: int) -> None:
        events = self._lines[stream][name].events
        del events[source, n]
        if not events:
            del self._lines[stream][name]

    def _crowded(self, stream: str) -> bool:
        bursts = (line for line in self._lines[stream].values() if line.burst)
        return stream in KEYED and sum(len(line.events) for line in bursts) >= CROWD

    def _refuses_dead_letters(self, line: _Line) -> bool:
        return any(
            self._lasting["reject_publish", role.name] or self._lasting["mqtt_acl", role.broker]
            for role in line.way
        )

    def _is_silent(self, time: float, broker: str | None) -> bool:
        return broker is not None and time - self.beacons.get(broker, -math.inf) > _BROKER_SILENT

    def _stalled_in_silence(self, time: float, stream: str, line: _Line) -> None:
        name = next(name for name, one in self._lines[stream].items() if one is line)
        (source, n), since = next(iter(line.events.items()))
        what = "to be dead-lettered " if name == "dead" else ""
        self._flag(
            "silent stall",
            f"{stream} event {n} of {source}, the oldest of {len(line.events):,}, "
            f"waited {what}from {since:.3f} to {time:.3f}",
        )
        del self._lines[stream][name]  # So that each is named once.


def _line_name(source: str) -> str:
    return source if is_burst(source) else "stored" if role_of(source).store else "direct"


def _causes_of(kind: str, victim: str) -> list[tuple[str, str]]:
    if kind in _BLOCKED_KEYS:
        publishers = (role for role in CAST if role.job == "publisher" and victim in role.streams)
        return [("a blocked key slowed the broker", role.name) for role in publishers]
    return [(kind, victim)] if kind in _CAUSES else []


def _is_victim(role: Role, victim: str) -> bool:
    return victim in (role.name, role.broker) or (role.job == "bridge" and victim == "mosquitto")
