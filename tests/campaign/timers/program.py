"""One publisher of delayed events, or one replica that handles them. With a store it is both."""

import contextlib
import heapq
import itertools
import random
import time
from datetime import UTC, datetime
from functools import partial

from eventbus import Broker, NotReady
from tests.campaign.cast import HEARTBEAT
from tests.campaign.chores import Chores
from tests.campaign.timers.broken import bus_for
from tests.campaign.timers.checker import EVERY, LONGEST_DELAY

_PAUSE = 0.02
"""The mean time between two events of a publisher."""
_RACE = 0.03
"""Half of the cancels come this close to the due time."""


class Program(Chores):
    def __init__(self, settings):
        super().__init__(settings)
        self.setup = settings["setup"]
        self.dice = random.Random(f"{settings['seed']} {self.life}")
        self.to_cancel = []
        """A heap of times, each with the id to cancel then."""
        make = partial(bus_for(settings["broken"]), name=self.job)
        if self.setup == "store":
            self.bus = make(store=self.folder / "store.db")
        else:
            self.bus = make(Broker(settings["url"], heartbeat=HEARTBEAT))

    def run(self):
        if self.job == "replica":
            # Kills are so frequent that five could hit one event.
            self.bus.subscribe("delayed", self.arrive, group="delayed", max_crashes=50)
            if self.setup != "rabbitmq":
                self.bus.subscribe("ticks", self.tick, group="ticks", max_crashes=50)
                self.bus.schedule("ticks", name="tick", every=EVERY, missed="all")
        self.bus.start()
        self.begin(self.report)
        if self.job == "publisher" or self.setup == "store":
            self.begin(self.write)
        self.bus.run()

    def arrive(self, event):
        self.record("arrived", event.id, event.data, time.time())

    def tick(self, event):
        self.record("tick", event.id, time.time())

    def write(self):
        """Publish and cancel until the one order that there is, which is to finish."""
        ids = (f"{self.life}/{number}" for number in itertools.count())
        while not self.orders.read():
            self.publish(next(ids))
            until = time.time() + self.dice.uniform(0, 2 * _PAUSE)
            while self.to_cancel and self.to_cancel[0][0] < until:
                when, id = heapq.heappop(self.to_cancel)
                time.sleep(max(when - time.time(), 0))
                self.cancel(id)
            time.sleep(max(until - time.time(), 0))
        self.record("finished")

    def publish(self, id):
        """The event's data is the earliest time at which it may come."""
        dice = self.dice
        delay = dice.uniform(0.05, LONGEST_DELAY)
        due = time.time() + delay
        # A datetime is rounded to the microsecond.
        when = dice.choice(({"delay": delay}, {"at": datetime.fromtimestamp(due + 1e-6, UTC)}))
        self.bus.publish("delayed", due, id=id, **when).wait(300)
        self.record("safe", id)
        if self.setup != "rabbitmq" and dice.random() < 1 / 3:
            ahead = dice.choice((dice.uniform(0, delay), dice.uniform(-_RACE, _RACE)))
            heapq.heappush(self.to_cancel, (due - ahead, id))

    def cancel(self, id):
        self.record("cancelling", id)
        with contextlib.suppress(NotReady):  # Only the database knows if it is cancelled.
            self.record("cancel_returned", id, self.bus.cancel(id))


if __name__ == "__main__":
    Program.main()
