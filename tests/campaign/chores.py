"""What the programs of `bank`, `timers` and `partitions` share."""

import faulthandler
import json
import logging
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path

from eventbus import Closed
from tests.campaign.cast import TICK
from tests.campaign.history import Tail, record


class Chores:
    """A program with a history, a file of orders, and threads. A subclass has `bus` and `run`."""

    def __init__(self, settings):
        self.life = settings["life"]
        self.job = self.life.partition("-")[0]
        self.folder = Path(settings["folder"])
        self.record = partial(record, self.folder / f"{self.life}.history")
        self.orders = Tail(self.folder / f"{self.life}.orders")

    @classmethod
    def main(cls):
        logging.Formatter.formatTime = lambda *_: f"{time.monotonic():.3f}"
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        faulthandler.register(signal.SIGUSR1)
        cls(json.loads(sys.argv[1])).run()

    def begin(self, chore, *arguments):
        def guarded():
            try:
                chore(*arguments)
            except Closed:
                pass
            except Exception as error:
                logging.getLogger("campaign").exception("A chore failed")
                self.record("violation", "error", f"{self.life}: {error!r}")

        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        return thread

    def report(self):
        while True:
            status = self.bus.status()
            self.record("status", status.ready, status.message)
            time.sleep(TICK)

    def obey(self):
        while True:
            for order, _, *arguments in self.orders.read():
                getattr(self, f"on_{order}")(*arguments)
            time.sleep(0.05)
