"""All kinds of fault with their shares, and those that break links, processes and brokers."""

import contextlib
import time

from tests.campaign.cast import HEARTBEAT
from tests.campaign.holdups import Holdups
from tests.campaign.injector import BROKER_TROUBLE
from tests.campaign.stage import Stage
from tests.support.ports import is_listening

SHARES = {
    "cut": 13.7,
    "cut_mid_frame": 8,
    "cut_one_side": 3,
    "outage": 6,
    "delay": 7,
    "silence": 6,
    "long_silence": 1,
    "crash_actor": 21,
    "crash_supervisor": 1,
    "kill_process": 5,
    "resubscribe": 7,
    "tap": 6,
    "delete_queue": 4,
    "memory_alarm": 1.5,
    "restart_mosquitto": 1,
    "kill_rabbit": 0.5,
    "hung_key": 0.4,
    "hot_key": 0.4,
    "crowded_key": 0.2,
    "full_store": 1,
    "fatal_event": 0.8,
    "suspend": 2,
    "clean_restart": 1.5,
    "consumer_timeout": 0.5,
    "delivery_limit": 0.3,
    "expires": 0.4,
    "reject_publish": 0.4,
    "mqtt_acl": 0.4,
}
"""Of a hundred faults."""


class Faults(Holdups):
    def __init__(self, stage: Stage, seed: int, count: int, without=()) -> None:
        shares = SHARES
        if len(stage.nodes) > 1:  # It has no classic queue that could expire.
            shares, without = {**SHARES, "kill_rabbit": 3}, (*without, "expires")
        super().__init__(stage, seed, count, {k: v for k, v in shares.items() if k not in without})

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
            with contextlib.suppress(*BROKER_TROUBLE):  # A queue may go by itself meanwhile.
                queues = sorted(vhost.queues().items())
                chosen = self._pick(
                    n for n, row in queues if row["exclusive"] or row["auto_delete"]
                )
                vhost.delete_queue(chosen or "")
                name = chosen
            if name:
                yield f"rabbit {name}"

    def memory_alarm(self):
        if self._pick(["rabbit"]):
            node = self._random.choice(self._stage.nodes)
            yield f"rabbit {node.node}"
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
        node = stage.nodes[0] if self._pick(["rabbit"]) and self._rabbit_may_go() else None
        if node and len(stage.nodes) > 1:
            node, queue = None, self._random.choice(("keyed", "plain"))
            with contextlib.suppress(*BROKER_TROUBLE):
                leader = stage.vhost.queues()[queue]["leader"]
                node = next((one for one in stage.nodes if one.node == leader), None)
        if node:
            yield f"rabbit {node.node}"
            with self._claim("rabbit"):
                node.kill()
                yield self._random.uniform(0, 2)
                node.start(wait=False)
                while node.running and not is_listening(node.port):
                    yield 0.5
                node.start()
                stage.quicken(node)
                yield 3
