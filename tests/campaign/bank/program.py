"""One publisher of transfers, or one member of both groups. It obeys a file of orders."""

import contextlib
import itertools
import logging
import os
import random
import signal
import threading
import time
from functools import partial

from eventbus import Broker, Retry
from tests.campaign.bank.broken import bus_for
from tests.campaign.bank.ledger import ACCOUNTS, REBATE, Ledger
from tests.campaign.cast import HEARTBEAT
from tests.campaign.chores import Chores

_WRITERS = 2
"""Threads in a publisher, so that events commit in another order than they were written in."""
_PAUSE = 0.15
"""The mean time between two transactions of a writer."""
_RETRY = Retry(attempts=100, delay=0.2, max_delay=1)


class RollBack(Exception):
    """Ends a transaction on purpose."""


class Program(Chores):
    def __init__(self, settings):
        super().__init__(settings)
        self.seed = settings["seed"]
        self.finishing = threading.Event()
        self.writers = []
        self.calls = itertools.count()
        self.fatal = None
        """The fault that is to kill it at its next commit."""
        self.local = threading.local()
        urls = {kind: url for kind, (url,) in settings["urls"].items()}
        url = urls.get("postgres") or settings["sqlite"]
        self.ledger, database = Ledger(url), Broker(url, heartbeat=1)
        # Those of one job are replicas: they have one name, and so one outbox.
        make = partial(bus_for(settings["broken"]), name=self.job)
        if "rabbit" in urls:
            self.bus = make(Broker(urls["rabbit"], heartbeat=HEARTBEAT), database=database)
        else:
            self.bus = make(database)

    def run(self):
        if self.job == "member":
            options = {"workers": 2, "retry": _RETRY, "transaction": self.handling}
            options["max_crashes"] = 50  # Kills are so frequent that five could hit one event.
            self.bus.subscribe("transfers", self.transfer, group="transfers", **options)
            self.bus.subscribe("rebates", self.rebate, group="rebates", **options)
        self.bus.start()
        if self.job == "publisher":
            self.writers = [self.begin(self.write, number) for number in range(_WRITERS)]
        self.begin(self.report)
        self.begin(self.obey)
        self.bus.run()

    def on_die(self, fault):
        self.fatal = fault

    def on_finish(self):
        self.finishing.set()
        for writer in self.writers:
            writer.join()
        self.record("finished")

    def die_if(self, fault):
        if self.fatal == fault:
            self.record("dying", fault)
            os.kill(os.getpid(), signal.SIGKILL)

    # A publisher.

    def write(self, writer):
        dice = random.Random(f"{self.seed} {self.life} {writer}")
        ids = (f"{self.life}/{writer}/{number}" for number in itertools.count())
        while not self.finishing.wait(dice.uniform(0, 2 * _PAUSE)):
            kept = []
            try:
                with self.ledger.begin() as connection:
                    for id in itertools.islice(ids, dice.choice((1, 1, 2, 3, 6))):
                        kept += [id] * self.write_transfer(connection, id, dice)
                    if not self.ledger.is_sqlite and dice.random() < 0.1:
                        time.sleep(dice.uniform(0, 0.3))  # Later transactions commit first.
                    if dice.random() < 0.15:
                        raise RollBack
                    self.die_if("kill_publisher_before_commit")
            except RollBack:
                self.record("rolled_back", "transaction", kept)
            except self.ledger.errors:
                self.record("interrupted", kept)  # Only the database knows if it committed.
            else:
                self.record("committed", kept)
                self.die_if("kill_publisher_after_commit")

    def write_transfer(self, connection, id, dice):
        """Returns whether it stays, as some are rolled back to a savepoint."""
        transfer = id, *dice.sample(range(ACCOUNTS), 2), dice.randrange(2, 1000)
        savepoint = dice.choice((None, None, None, None, "RELEASE", "ROLLBACK TO"))
        if savepoint:
            connection.execute("SAVEPOINT transfer")
        self.ledger.insert(connection, "transfers", *transfer)
        self.bus.publish("transfers", transfer, transaction=connection)
        if savepoint:
            connection.execute(f"{savepoint} SAVEPOINT transfer")
        if savepoint == "ROLLBACK TO":
            self.record("rolled_back", "savepoint", [id])
        return savepoint != "ROLLBACK TO"

    # A member.

    @contextlib.contextmanager
    def handling(self):
        self.local.called = False
        with self.ledger.begin() as connection:
            yield connection
            if self.local.called:
                self.die_if("kill_member_before_commit")
        if self.local.called:
            self.die_if("kill_member_after_commit")  # The event is not acked yet.
        else:
            self.record("duplicate")

    def transfer(self, event):
        id, payer, payee, amount = event.data
        call = f"{self.life}/{next(self.calls)}"
        self.ledger.move(event.transaction, payer, payee, amount)
        self.ledger.insert(event.transaction, "effects", "transfer", id, call)
        self.bus.publish("rebates", (id, payer, payee, call))
        self.end_call(event, "transfers", id)

    def rebate(self, event):
        id, payer, payee, call = event.data
        self.ledger.move(event.transaction, payee, payer, REBATE)
        self.ledger.insert(event.transaction, "effects", "rebate", id, call)
        self.end_call(event, "rebates", id)
        self.record("arrived", id)

    def end_call(self, event, group, id):
        """Some first attempts fail, with all their work done."""
        self.local.called = True
        if event.attempt == 1 and random.Random(f"{self.seed} {group} {id}").random() < 0.05:
            self.record("failed", group)
            raise RollBack


if __name__ == "__main__":
    logging.Formatter.formatException = lambda _, error: repr(error[1])
    Program.main()
