"""The faults. Each is a generator: it does its harm, yields how long that lasts, and mends it.

It first yields the name of its victim, or ends at once if there is none just now.
"""

import contextlib
import random
import subprocess
import time

from tests.campaign.cast import HEARTBEAT
from tests.campaign.history import record
from tests.campaign.stage import Stage
from tests.support.ports import is_listening

SHARES = {
    "cut": 16,
    "cut_mid_frame": 8,
    "cut_one_side": 3,
    "outage": 6,
    "delay": 8,
    "silence": 6,
    "long_silence": 1,
    "crash_actor": 25,
    "crash_supervisor": 1,
    "kill_process": 5,
    "resubscribe": 7,
    "tap": 7,
    "delete_queue": 4,
    "memory_alarm": 1.5,
    "restart_mosquitto": 1,
    "kill_rabbit": 0.5,
}
"""Of a hundred faults."""
_BROKER_TROUBLE = (RuntimeError, AssertionError, KeyError, subprocess.TimeoutExpired)


class Faults:
    """The seed fixes the deck of faults. Their victims also depend on what is busy at the time."""

    def __init__(self, stage: Stage, seed: int, count: int, without=()) -> None:
        self.early = True
        self._stage = stage
        self._random = random.Random(seed)
        self._busy: set[object] = set()
        self._active: dict[object, float] = {}
        kinds = [kind for kind in SHARES if kind not in without]
        shares = {**SHARES, "kill_rabbit": 3} if len(stage.nodes) > 1 else SHARES
        weights = [shares[kind] for kind in kinds]
        self.deck = kinds + self._random.choices(kinds, weights, k=max(count - len(kinds), 0))
        self._random.shuffle(self.deck)
        del self.deck[count:]

    @property
    def mended(self) -> bool:
        return not self._active

    def inject(self) -> None:
        """Begin the first fault of the deck that has a victim."""
        for at, kind in enumerate(self.deck):
            fault = getattr(self, kind)()
            if (victim := next(fault, None)) is not None:
                del self.deck[at]
                record(self._stage.history, "fault", kind, victim)
                self._advance(fault)
                return

    def mend(self) -> None:
        for fault, due in list(self._active.items()):
            if due <= time.monotonic():
                self._advance(fault)

    def _advance(self, fault) -> None:
        self._active.pop(fault, None)
        if (wait := next(fault, None)) is not None:
            self._active[fault] = time.monotonic() + wait

    @contextlib.contextmanager
    def _claim(self, victim):
        self._busy.add(victim)
        try:
            yield
        finally:
            self._busy.discard(victim)

    def _pick(self, candidates):
        free = [one for one in candidates if one not in self._busy]
        return self._random.choice(free) if free else None

    def _on_link(self, harm, lasts=(0, 0), mend=lambda link: None):
        links = self._stage.links
        if victim := self._pick((role, kind) for role in links for kind in links[role]):
            role, kind = victim
            yield f"{role.name} to {kind}"
            with self._claim(victim):
                for link in links[role][kind]:
                    harm(link)
                yield self._random.uniform(*lasts)
                for link in links[role][kind]:
                    mend(link)

    def cut(self):
        return self._on_link(lambda link: link.cut())

    def cut_mid_frame(self):
        count = self._random.randrange(1, 3000)
        return self._on_link(lambda link: link.cut_after(count))

    def cut_one_side(self):
        return self._on_link(lambda link: link.cut(keep_server_side=True))

    def outage(self):
        return self._on_link(
            lambda one: (one.refuse(), one.cut()), (0.1, 1.5), lambda one: one.accept()
        )

    def delay(self):
        seconds = self._random.uniform(0.005, 0.15)
        return self._on_link(lambda link: link.delay(seconds), (0.5, 2), lambda link: link.delay(0))

    def silence(self, lasts=(0.2, 2.5)):
        way = self._random.choice(("up", "down", "both"))
        return self._on_link(lambda link: link.silence(way), lasts, lambda link: link.resume())

    def long_silence(self):
        """Long enough for the checker to catch a bus that stays ready through it."""
        return self.silence((3 * HEARTBEAT + 4, 3 * HEARTBEAT + 6))

    def _roles(self, fits=lambda role: True):
        stage = self._stage
        return [
            r for r in stage.running if fits(r) and stage.life(r).age and not stage.life(r).doomed
        ]

    def _mortal(self, role) -> bool:
        return role.killed == "always" or (role.killed == "early" and self.early)

    def _order(self, fits, *order):
        if role := self._pick(self._roles(fits)):
            yield role.name
            self._stage.order(role, *order)

    def crash_actor(self):
        dice, so_far = self._random.getrandbits(30), self._stage.checker.crashes
        return self._order(lambda role: True, "crash", dice, False, so_far)

    def resubscribe(self):
        dice, pause = self._random.getrandbits(30), self._random.uniform(0, 0.3)
        return self._order(lambda role: role.job == "pool", "resubscribe", dice, pause)

    def tap(self):
        return self._order(lambda role: True, "tap", self._random.uniform(0, 0.5))

    def crash_supervisor(self):
        """The bus must fail as a whole, so that `run` raises and the process is restarted."""
        stage = self._stage
        if role := self._pick(self._roles(self._mortal)):
            yield role.name
            with self._claim(role):
                doomed, deadline = stage.running[role], time.monotonic() + 60
                stage.order(role, "crash", 0, True, {})
                while stage.running[role] is doomed:
                    if time.monotonic() > deadline:
                        stage.flag("exit", f"{doomed[0]} outlived its supervisor by 60 s")
                        stage.kill(role)
                        stage.start(role)
                    yield 0.2

    def kill_process(self):
        if role := self._pick(self._roles(self._mortal)):
            yield role.name
            self._stage.kill(role)
            yield self._random.uniform(0, 0.5)
            self._stage.start(role)

    def delete_queue(self):
        if self._pick(["rabbit"]):
            vhost, name = self._stage.vhost, None
            with contextlib.suppress(*_BROKER_TROUBLE):  # A queue may go by itself meanwhile.
                queues = sorted(vhost.queues().items())
                chosen = self._pick(
                    n for n, row in queues if row["exclusive"] or row["auto_delete"]
                )
                vhost.delete_queue(chosen or "")
                name = chosen
            if name:
                yield name

    def memory_alarm(self):
        if self._pick(["rabbit"]):
            node = self._random.choice(self._stage.nodes)
            yield node.node
            with self._claim("rabbit"):
                node.memory_alarm(True)
                yield self._random.uniform(0.3, 2)
                node.memory_alarm(False)

    def restart_mosquitto(self):
        """By SIGTERM: Mosquitto confirms what is only in its memory, and saves that as it ends."""
        if self._pick(["mosquitto"]):
            yield "mosquitto"
            with self._claim("mosquitto"):
                self._stage.mosquitto.stop()
                yield self._random.uniform(0, 1)
                self._stage.mosquitto.start()

    def kill_rabbit(self):
        """In a cluster, the node that leads one of the quorum queues."""
        stage = self._stage
        node = stage.nodes[0] if self._pick(["rabbit"]) else None
        if node and len(stage.nodes) > 1:
            node, queue = None, self._random.choice(("keyed", "plain"))
            with contextlib.suppress(*_BROKER_TROUBLE):
                leader = stage.vhost.queues()[queue]["leader"]
                node = next((one for one in stage.nodes if one.node == leader), None)
        if node:
            yield node.node
            with self._claim("rabbit"):
                node.kill()
                yield self._random.uniform(0, 2)
                node.start(wait=False)
                while node.running and not is_listening(node.port):
                    yield 0.5
                node.start()
                yield 3
