"""The faults of each set-up. Each records that it `struck` only once it has seen that it did."""

import signal

import psutil

from tests.campaign.bank.stage import BankStage
from tests.campaign.history import record
from tests.campaign.injector import Injector
from tests.support.ports import is_listening

_PROCESSES = {
    "kill_member": 8,
    "kill_member_before_commit": 4,
    "kill_member_after_commit": 6,
    "kill_publisher": 5,
    "kill_publisher_before_commit": 3,
    "kill_publisher_after_commit": 3,
    "suspend_member": 4,
    "suspend_publisher": 3,
}
_POSTGRES = {
    **_PROCESSES,
    "kill_postgres": 3,
    "terminate_backend": 14,
    "terminate_all_backends": 4,
    "cut": 14,
    "cut_mid_frame": 14,
    "cut_one_side": 4,
    "outage": 5,
    "silence": 5,
}
SHARES = {"postgres": _POSTGRES, "sqlite": _PROCESSES, "outbox": {**_POSTGRES, "kill_rabbit": 0.5}}
"""For each set-up, the weight of each kind of fault."""


class BankFaults(Injector):
    shares = SHARES

    def __init__(self, stage: BankStage, seed: int, count: int, without=()) -> None:
        known = self.shares[stage.setup]
        shares = {kind: share for kind, share in known.items() if kind not in without}
        super().__init__(stage, seed, count, shares)

    def _struck(self, kind: str) -> None:
        record(self._stage.history, "struck", kind)

    def _victim(self, kind: str):
        job = "pool" if "member" in kind else "publisher"
        return self._pick(self._roles(lambda role: role.job == job))

    def kill_member(self):
        return self._kill("kill_member")

    def kill_publisher(self):
        return self._kill("kill_publisher")

    def _kill(self, kind: str):
        if role := self._victim(kind):
            yield role.name
            process = self._stage.running[role][1]
            self._stage.kill(role)
            if process.wait() == -signal.SIGKILL:
                self._struck(kind)
            yield self._random.uniform(0, 0.5)
            self._stage.start(role)

    def kill_member_before_commit(self):
        return self._kill_at_commit("kill_member_before_commit")

    def kill_member_after_commit(self):
        return self._kill_at_commit("kill_member_after_commit")

    def kill_publisher_before_commit(self):
        return self._kill_at_commit("kill_publisher_before_commit")

    def kill_publisher_after_commit(self):
        return self._kill_at_commit("kill_publisher_after_commit")

    def _kill_at_commit(self, kind: str):
        """Chance seldom hits these moments, so the process sends SIGKILL to itself."""
        stage = self._stage
        if role := self._victim(kind):
            yield role.name
            with self._claim(role):
                doomed = stage.running[role]
                stage.order(role, "die", kind)
                yield from self._await(lambda: stage.running[role] is not doomed, 10)
                if stage.running[role] is doomed:
                    stage.kill(role)
                    stage.start(role)

    def suspend_member(self):
        return self._suspend("suspend_member")

    def suspend_publisher(self):
        return self._suspend("suspend_publisher")

    def _suspend(self, kind: str, *seconds: float):
        """For a time in this range. By default PostgreSQL often takes it for dead."""
        if role := self._victim(kind):
            yield role.name
            with self._claim(role):
                process = self._stage.running[role][1]
                status = psutil.Process(process.pid).status
                process.signal(signal.SIGSTOP)
                yield from self._await(lambda: status() == psutil.STATUS_STOPPED, 5)
                if status() == psutil.STATUS_STOPPED:
                    self._struck(kind)
                yield self._random.uniform(*(seconds or (0.2, 5 if self._stage.postgres else 2.5)))
                process.signal(signal.SIGCONT)

    def kill_postgres(self):
        if self._pick(["postgres"]):
            yield "postgres"
            with self._claim("postgres"):
                server = self._stage.postgres
                server.kill()
                self._struck("kill_postgres")
                yield self._random.uniform(0, 0.5)
                server.start(wait=False)
                yield from self._await(self._postgres_answers, 60)
                server.start()
                yield 1

    def _postgres_answers(self) -> bool:
        try:
            return bool(self._stage.ledger.query("SELECT 1"))
        except self._stage.ledger.errors:
            return False

    def kill_rabbit(self):
        if self._pick(["rabbit"]):
            yield "rabbit"
            with self._claim("rabbit"):
                node = self._stage.rabbit
                node.kill()
                self._struck("kill_rabbit")
                node.start(wait=False)
                yield from self._await(lambda: is_listening(node.port), 100)
                node.start()
                yield 3

    def terminate_backend(self):
        database = self._stage.database
        if self._pick(["postgres"]) and (pid := self._pick(sorted(database.backends()))):
            yield f"postgres {pid}"
            if database.query("SELECT pg_terminate_backend(%s)", [pid])[0][0]:
                self._struck("terminate_backend")

    def terminate_all_backends(self):
        if self._pick(["postgres"]):
            yield "postgres"
            if self._stage.database.terminate_backends():
                self._struck("terminate_all_backends")

    def _on_link(self, kind: str, harm):
        """`harm` is a generator. It gets a proxy with open links, and a function to call."""
        links = self._stage.links
        victim = self._pick(
            (role, server)
            for role in self._roles(lambda role: role not in self._busy)
            for server, (link,) in links[role].items()
            if link.connections and server not in self._busy
        )
        if victim:
            role, server = victim
            yield f"{role.name} to {server}"
            with self._claim(victim):
                yield from harm(links[role][server][0], lambda: self._struck(kind))

    def cut(self, kind="cut", **options):
        def harm(link, struck):
            link.cut(**options)
            struck()
            yield 0

        return self._on_link(kind, harm)

    def cut_one_side(self):
        return self.cut("cut_one_side", keep_server_side=True)

    def cut_mid_frame(self):
        def harm(link, struck):
            accepted = link.accepted
            link.cut_after(self._random.randrange(1, 3000))
            yield from self._await(lambda: link.accepted > accepted, 3)
            if link.accepted > accepted:  # It has had to connect again.
                struck()

        return self._on_link("cut_mid_frame", harm)

    def outage(self):
        def harm(link, struck):
            link.refuse()
            link.cut()
            struck()
            yield self._random.uniform(0.1, 1.5)
            link.accept()

        return self._on_link("outage", harm)

    def silence(self):
        def harm(link, struck):
            link.silence(self._random.choice(("up", "down", "both")))
            struck()
            yield self._random.uniform(0.2, 4)
            link.resume()

        return self._on_link("silence", harm)
