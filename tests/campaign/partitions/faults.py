"""The faults of a partitioned group: some of those of `bank`, and more. They come in rounds."""

import contextlib
import os
import signal

from tests.campaign.bank.faults import BankFaults
from tests.campaign.history import record
from tests.campaign.injector import BROKER_TROUBLE
from tests.campaign.partitions.checker import CLEAN, GROUP, PARTITIONS, RECOVERY
from tests.campaign.partitions.stage import MEMBERS, PartitionStage
from tests.support.ports import is_listening

_ROUND = 6
"""After so many faults, the group must show that it recovers."""
_MEMBERS = {
    **dict.fromkeys(CLEAN, 10),
    "kill_member": 8,
    "kill_owners": 8,
    "kill_in_hand_over": 8,
    "suspend_member": 5,
    "suspend_member_long": 3,
}
_LINKS = {"cut": 8, "cut_mid_frame": 5, "cut_one_side": 3, "outage": 4, "silence": 4}
_LINKS |= {"silence_long": 3}
_AMQP = {**_MEMBERS, **_LINKS, "close_channel": 6}
_RABBIT = {**_AMQP, "kill_rabbit": 1, "restart_rabbit": 0.5}
_SHARES = {
    "classic": _RABBIT,
    "quorum": _RABBIT,
    "cluster": {**_AMQP, "lose_node": 0.5, "lose_busiest_node": 1.5},
    "postgres": {**_MEMBERS, **_LINKS, "kill_postgres": 2, "terminate_backend": 3},
    "sqlite": _MEMBERS,
}
_LONG = 5, 7.5
"""Seconds in which a broker misses a member's heartbeats."""
_CLOSE_CHANNEL = """length([
    rabbit_channel:do(proplists:get_value(channel_pid, C), {{'basic.ack', 1000000000, false}})
    || C <- rabbit_amqqueue:consumers_all(<<"{}">>),
    element(4, proplists:get_value(queue_name, C)) =:= <<"{}">>
])"""
"""An ack for no delivery makes RabbitMQ close that channel, and leave its connection open."""


class PartitionFaults(BankFaults):
    """Half of the clean faults come first, in rounds of their own."""

    shares = _SHARES

    def __init__(self, stage: PartitionStage, seed: int, count: int, without=()) -> None:
        super().__init__(stage, seed, count, without)
        self._clean = sum(kind in CLEAN for kind in self.deck) // 2
        self._dealt = 0
        self._resting = False

    def inject(self) -> None:
        if self._resting:
            return
        if self._dealt >= _ROUND:
            self.rest()
            return
        before = len(self.deck)
        super().inject([kind for kind in self.deck if kind in CLEAN or not self._clean])
        if len(self.deck) < before:
            self._dealt += _ROUND if self._clean == 1 else 1
            self._clean = max(self._clean - 1, 0)

    def rest(self) -> None:
        """Deal no fault until the group has recovered."""
        self._advance(self._recover(), "rest", "")

    def _recover(self):
        stage, self._resting = self._stage, True
        yield from self._await(lambda: not self._active, 240)
        record(stage.history, "calm", [life for life, _ in stage.running.values()])
        stage.read()
        yield from self._await(lambda: stage.checker.recovered, RECOVERY)
        if not stage.checker.recovered:
            stage.dump_stacks()
        record(stage.history, "calm_over")
        self._resting, self._dealt = False, 0

    def _victim(self, kind: str = ""):
        """Two members are always left alone, so that partitions have somewhere to go."""
        free = [role for role in self._roles() if role not in self._busy]
        return self._pick(free) if len(free) > 2 else None

    # Clean faults.

    def stop(self):
        stage = self._stage
        if role := self._victim():
            yield role.name
            life, process = stage.running.pop(role)
            process.signal(signal.SIGTERM)
            self._struck("stop")
            yield from self._await(lambda: not process.running, 40)
            if process.running or process.wait():
                status = "none after 40 s" if process.running else process.wait()
                stage.flag("exit", f"{life} got SIGTERM, and its status is {status}")
            stage.running[role] = life, process
            stage.kill(role)
            yield self._random.uniform(0, 0.7)
            stage.start(role)

    def leave(self):
        return self._order_for_a_while("leave", "join")

    def pause(self):
        return self._order_for_a_while("pause", "resume")

    def _order_for_a_while(self, kind: str, undo: str):
        if role := self._victim():
            yield role.name
            with self._claim(role):
                self._stage.order(role, kind)
                self._struck(kind)
                yield self._random.uniform(0.05, 1.5)
                self._stage.order(role, undo)

    # Members.

    def kill_owners(self):
        """Kill a member, and up to two others just as they take over from it or each other."""
        stage, dice = self._stage, self._random
        free = [role for role in self._roles() if role not in self._busy]
        if len(free) < 3:
            return
        first, *heirs = dice.sample(free, 3)
        yield first.name
        with self._claim(first, *heirs):
            for role in heirs:
                stage.order(role, "die", 2, dice.choice((0, 0.005, 0.02, 0.3)))
            yield 0.1
            stage.kill(first)
            self._struck("kill_owners")
            yield dice.uniform(0.3, 1)
            stage.start(first)
            yield 2.2  # The others are out of danger before they can be stopped.

    def kill_in_hand_over(self):
        """A member is told to leave. It is killed as it does, or another as it takes over."""
        stage, dice = self._stage, self._random
        free = [role for role in self._roles() if role not in self._busy]
        if len(free) < 3:
            return
        giver, taker = dice.sample(free, 2)
        yield giver.name
        with self._claim(giver, taker):
            if dice.random() < 0.5:
                stage.order(taker, "die", 1, dice.uniform(0, 0.02))
                yield 0.05
            stage.order(giver, "leave")
            yield dice.uniform(0, 0.1)
            stage.kill(giver)
            self._struck("kill_in_hand_over")
            stage.start(giver)
            yield 1.3

    def suspend_member(self):
        return self._suspend("suspend_member", 0.1, 2)

    def suspend_member_long(self):
        return self._suspend("suspend_member_long", *_LONG)

    def silence_long(self):
        def harm(link, struck):
            link.silence(self._random.choice(("up", "down", "both")))
            struck()
            yield self._random.uniform(*_LONG)
            link.resume()

        return self._on_link("silence_long", harm)

    # Servers.

    def close_channel(self):
        stage = self._stage
        if name := self._pick(stage.nodes):
            yield f"{name} channel"
            queue = f"{GROUP.name}.partition.{self._random.randrange(PARTITIONS)}of{PARTITIONS}"
            with contextlib.suppress(*BROKER_TROUBLE):
                if stage.nodes[name].eval(_CLOSE_CHANNEL.format(stage.vhost.name, queue), 5):
                    self._struck("close_channel")

    def restart_rabbit(self):
        if self._pick(["rabbit"]):
            yield "rabbit"
            with self._claim("rabbit"):
                node = self._stage.rabbit
                os.kill(node.pid, signal.SIGTERM)
                self._struck("restart_rabbit")
                yield from self._await(lambda: not node.running, 60)
                yield from self._bring_back(node)

    def lose_node(self):
        return self._lose("lose_node", self._random.choice([*self._stage.nodes]))

    def lose_busiest_node(self):
        """The one to which most members are connected, and which so has most of the locks."""
        links = self._stage.links

        def connections(name: str) -> int:
            return sum(links[role][name][0].connections for role in MEMBERS)

        return self._lose("lose_busiest_node", max(self._stage.nodes, key=connections))

    def _lose(self, kind: str, name: str):
        """The group must recover without the node. Other faults go on while that comes back."""
        if self._pick(["cluster"]):
            yield name
            with self._claim("cluster", name):
                node = self._stage.nodes[name]
                node.kill()
                self._struck(kind)
                yield from self._recover()
                yield from self._bring_back(node)

    def _bring_back(self, node):
        node.start(wait=False)
        yield from self._await(lambda: is_listening(node.port), 100)
        node.start()
        yield 2
