"""The faults that hold events up while every link and broker stays up."""

import contextlib
import itertools
import signal

from tests.campaign.cast import PARKED, ROLES, TAPPED, Role
from tests.campaign.history import record
from tests.campaign.injector import Injector
from tests.campaign.progress import REPORT_WITHIN

_LONG = REPORT_WITHIN + 3
"""Long enough for the checker to find a stall that is not reported."""
_BURSTS = itertools.count(1)
_RABBIT_UP = "rabbit must stay up"


class Holdups(Injector):
    def hung_key(self):
        """A call outlasts its timeout, with too few events behind it to stop other keys."""
        return self._block_key("hang", self._random.randrange(1200, 4000))

    def hot_key(self):
        return self._block_key("slow", self._random.randrange(1200, 3000))

    def crowded_key(self):
        """A call outlasts its timeout, with more events behind it than a subscription will hold."""
        return self._block_key("hang", 11_000, until_reported=True)

    def _block_key(self, act: str, count: int, until_reported: bool = False):
        # One at a time, and until it has drained: RabbitMQ is slow meanwhile, for everybody.
        role = self._pick_whole(lambda role: role.name in TAPPED)
        if role and "a key" not in self._busy:
            yield role.name
            # Other faults restart the checker's clocks, so most of these are left in peace.
            claims = self._whole(role) if self._random.random() < 0.7 else [(role, "holdup")]
            with self._claim("a key", *claims):
                reported = self._reported(role)
                burst = yield from self._burst(role.name, act, count)
                yield from self._await(lambda: until_reported and reported(), _LONG)
                self._stage.release(burst)
                yield from self._drained(burst, timeout=120)

    def full_store(self):
        """A publisher whose broker is away, or one that outruns its own handlers."""
        if role := self._pick_whole(lambda role: role.store):
            yield role.name
            links = self._stage.links[role].get("rabbit", ())
            with self._claim(*self._whole(role)):
                for link in links:
                    link.refuse()
                    link.cut()
                stream = "plain" if links else "local"
                burst = yield from self._burst(stream, "fill", 10_000, role)
                for link in links:
                    link.accept()
                yield from self._drained(burst)

    def fatal_event(self):
        """Its handler kills the whole process, each time."""
        fits = (*TAPPED, "local")
        if role := self._pick_whole(lambda role: role.name in fits and self._mortal(role)):
            yield role.name
            with self._claim(*self._whole(role)):
                by = role if role.job == "local" else ROLES["publisher"]
                burst = self._order_burst(role.name, "fatal", 1, by)
                fatal = self._stage.checker.fatal
                yield from self._await(lambda: fatal.get((role.name, burst, 0)) is False, 120)

    def suspend(self):
        """At times for longer than a heartbeat, a timeout, and the wait before a stall."""
        if role := self._pick(self._roles()):
            yield role.name
            with self._claim(role):
                _, process = self._stage.running[role]
                process.signal(signal.SIGSTOP)
                yield self._random.choice((0.5, 1, 3, 7))
                process.signal(signal.SIGCONT)

    def clean_restart(self):
        """By SIGTERM, on a quorum queue. Nothing excuses a key that is out of order afterwards."""
        stage = self._stage
        fits = TAPPED if len(stage.nodes) > 1 else ("quorum",)
        role = self._pick_whole(lambda role: role.name in fits and self._mortal(role))
        if role and stage.life(role).ready and "rabbit" not in self._busy:
            yield role.name
            with self._claim(*self._whole(role), (role, _RABBIT_UP)):
                life, process = stage.running[role]
                record(stage.history, "stopping", life)
                process.signal(signal.SIGTERM)
                yield from self._await(lambda: not process.running, 40)
                if process.running or process.wait():
                    status = "none after 40 s" if process.running else process.wait()
                    stage.flag("exit", f"{life} got SIGTERM, and its status is {status}")
                    process.kill()
                yield from self._await(lambda: stage.running[role][0] != life, 10)
                yield from self._await(lambda: stage.life(role).ready, 30)

    def consumer_timeout(self):
        """RabbitMQ closes the channel of a call that hangs, again and again."""
        role = self._pick_whole(lambda role: role.name in TAPPED)
        if role and "rabbit" not in self._busy:
            yield role.name
            with self._claim(*self._whole(role), (role, _RABBIT_UP)):
                with self._policy(f"^{role.name}$", {"consumer-timeout": 1000}):
                    burst = yield from self._burst(role.name, "hang", 50)
                    yield self._random.uniform(3, 5)
                self._stage.release(burst)
                yield from self._drained(burst)

    def delivery_limit(self):
        """Dead letters on a quorum queue are listed more often than the policy allows."""

        def harm(role, stream):
            limit = self._policy(f"^{stream}", {"delivery-limit": 2})
            # In an alarm no letter can be copied, and each listing counts towards the limit.
            with self._claim("rabbit"), limit, self._keeping_dead(role):
                burst = yield from self._burst(stream, "reject", 10)
                yield from self._drained(burst, dead=False)
                life = self._stage.life(role)
                listings = life.listings + 5
                self._stage.order(role, "list_dead", stream, 5)
                yield from self._await(lambda: life.listings >= listings, 30)
            yield from self._drained(burst)

        return self._on_parked(harm, PARKED if len(self._stage.nodes) > 1 else PARKED[1:])

    def expires(self):
        """The queues of retries and dead letters have no consumer, so they count as unused.

        The bus renews a quorum queue only once a minute, so this is for classic ones.
        """

        def harm(role, stream):
            with self._policy(rf"^{stream}\.", {"expires": 4000}), self._keeping_dead(role):
                retried = yield from self._burst(stream, "fail", 10)
                rejected = yield from self._burst(stream, "reject", 10)
                yield 7
            yield from self._drained(retried)
            yield from self._drained(rejected)

        return self._on_parked(harm, PARKED[:1])

    def reject_publish(self):
        """The queue of dead letters is full. Then retries come back to a queue that is."""

        def harm(role, stream):
            full = {"max-length": 0, "overflow": "reject-publish"}
            with self._policy(rf"^{stream}\.dead$", full):
                reported = self._reported(role)
                rejected = yield from self._burst(stream, "reject", 5)
                yield from self._await(reported, _LONG)
            yield from self._drained(rejected)
            retried = yield from self._burst(stream, "fail", 10)
            with self._policy(f"^{stream}$", full):
                yield 4
            yield from self._drained(retried)

        return self._on_parked(harm)

    def _on_parked(self, harm, streams=PARKED):
        role = self._pick_whole(lambda role: role.streams[-1] in streams)
        if role and self._stage.life(role).ready and "rabbit" not in self._busy:
            yield role.name
            with self._claim(*self._whole(role), (role, _RABBIT_UP)):
                yield from harm(role, role.streams[-1])

    def mqtt_acl(self):
        """Mosquitto takes nothing on the bus's private topics, so no dead letter can be kept."""
        stage = self._stage
        if self._pick(["mosquitto"]) and (far := self._pick_whole(lambda role: role.name == "far")):
            yield "mosquitto"
            with self._claim("mosquitto", *self._whole(far)):
                reported = self._reported(far)
                stage.allow_private_topics(False)
                yield 0.5
                burst = yield from self._burst("bridged", "reject", 3)
                # Acks keep their order, so these use up the window behind the rejected ones.
                yield from self._burst("bridged", "handle", 1100)
                yield from self._await(reported, _LONG)
                stage.allow_private_topics(True)
                yield from self._drained(burst)

    def _rabbit_may_go(self) -> bool:
        return not any((role, _RABBIT_UP) in self._busy for role in ROLES.values())

    def _whole(self, role: Role) -> list[object]:
        """What to claim so that no other fault touches a program."""
        return [role, (role, "holdup"), *((role, kind) for kind in self._stage.links[role])]

    def _pick_whole(self, fits) -> Role | None:
        return self._pick(r for r in self._roles(fits) if self._busy.isdisjoint(self._whole(r)))

    def _reported(self, role: Role):
        """A condition: the program has reported a stall from now on."""
        life = self._stage.life(role)
        before = life.stalls
        return lambda: life.stalls > before

    def _order_burst(self, stream: str, act: str, count: int, by: Role) -> str:
        burst = f"{self._stage.running[by][0]}.{next(_BURSTS)}"
        if act == "hang":
            record(self._stage.history, "hung", burst, True)
        self._stage.order(by, "burst", burst, stream, act, count)
        return burst

    def _burst(self, stream: str, act: str, count: int, by: Role = ROLES["publisher"]):
        """Have events of one key published, and wait until they are safe. Returns their source."""
        burst = self._order_burst(stream, act, count, by)
        yield from self._await(lambda: burst in self._stage.checker.bursts, 60)
        return burst

    def _drained(self, burst: str, dead: bool = True, timeout: float = 2 * _LONG):
        """Wait until each event of a burst is handled or dead; or, with `dead` off, rejected."""
        progress = self._stage.checker.progress
        yield from self._await(lambda: not progress.has_waiting(burst, dead), timeout)

    @contextlib.contextmanager
    def _keeping_dead(self, role: Role):
        self._stage.order(role, "take_dead", False)
        yield
        self._stage.order(role, "take_dead", True)

    @contextlib.contextmanager
    def _policy(self, pattern: str, definition: dict):
        node, vhost = self._stage.nodes[0], self._stage.vhost.name
        name = f"campaign-{next(_BURSTS)}"
        policy = {"vhost": vhost, "name": name, "pattern": pattern, "apply-to": "queues"}
        node.import_definitions({"policies": [policy | {"definition": definition, "priority": 0}]})
        yield
        node.eval(f'rabbit_policy:delete(<<"{vhost}">>, <<"{name}">>, <<"tests">>)')
