"""One member of a partitioned group. It obeys a file of orders."""

import logging
import os
import random
import signal
import time

from eventbus import Broker, Bus, Retry
from tests.campaign.cast import TICK
from tests.campaign.chores import Chores
from tests.campaign.partitions.broken import BROKEN
from tests.campaign.partitions.checker import GROUP, WORKERS

_RETRY = Retry(attempts=1000, delay=0.05, max_delay=0.1)
_FAILING = 0.03
_CALL = 0.01, 0.07
"""The least and the most seconds that a call takes."""


class FailsOnPurpose(Exception):
    pass


class Program(Chores):
    def __init__(self, settings):
        super().__init__(settings)
        for name in settings["broken"]:
            BROKEN[name]()
        self.dice = random.Random(f"{settings['seed']} {self.life}")
        first, *others = [url for (url,) in settings["urls"].values()] or [settings["sqlite"]]
        self.bus = Bus(Broker(first, failover=others, **settings["options"]), name=self.job)
        logging.getLogger("eventbus").addFilter(_is_news)

    def run(self):
        self.on_join()
        self.bus.start()
        self.begin(self.report)
        self.begin(self.report_share)
        self.begin(self.obey)
        self.bus.run()

    def handle(self, event):
        self.record("began", event.key, event.data, event.redelivered)
        time.sleep(self.dice.uniform(*_CALL))
        succeeds = self.dice.random() > _FAILING
        self.record("ended", event.key, event.data, succeeds)
        if not succeeds:
            raise FailsOnPurpose

    def held(self):
        status = self.bus.status().subscriptions.get(self.subscription.name)
        return set(status.partitions.held if status and status.partitions else ())

    def report_share(self):
        while True:
            self.record("holds", sorted(self.held()))
            time.sleep(TICK)

    def on_join(self):
        self.subscription = self.bus.subscribe(GROUP, self.handle, workers=WORKERS, retry=_RETRY)

    def on_leave(self):
        self.subscription.unsubscribe()

    def on_pause(self):
        self.subscription.pause()

    def on_resume(self):
        self.subscription.resume()

    def on_die(self, seconds, delay):
        """If it gains a partition within these seconds, it kills itself this long after."""

        def watch():
            deadline, before = time.monotonic() + seconds, self.held()
            while time.monotonic() < deadline:
                if (held := self.held()) - before:
                    time.sleep(delay)
                    self.record("dying")
                    os.kill(os.getpid(), signal.SIGKILL)
                before = held
                time.sleep(0.004)

        self.begin(watch)


def _is_news(entry):
    return not (entry.exc_info and entry.exc_info[0] is FailsOnPurpose)


if __name__ == "__main__":
    Program.main()
