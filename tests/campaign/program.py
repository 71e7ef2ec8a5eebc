"""One process of a campaign: a publisher, a pool or a bridge, which obeys a file of orders."""

import faulthandler
import itertools
import json
import logging
import signal
import sys
import threading
import time
from collections import deque
from functools import partial
from pathlib import Path

import pykka

import eventbus
from eventbus import Broker, BusError, Closed, Full, Group, Retry
from tests.campaign import handlers, usage
from tests.campaign.broken import bus_for
from tests.campaign.cast import HEARTBEAT, KEYED, TICK, role_of
from tests.campaign.history import Tail, record

_PADDING = "x" * 200


class Program:
    def __init__(self, settings):
        self.settings = settings
        self.role = role = role_of(settings["life"])
        self.life = settings["life"]
        folder = Path(settings["folder"])
        self.history = str(folder / f"{self.life}.history")
        self.record = partial(record, self.history)
        self.orders = Tail(folder / f"{self.life}.orders")
        self.finishing = threading.Event()
        self.numbers = itertools.count()
        self.subscriptions = {}
        self.bus = bus_for(role.name, settings["broken"])(
            self.broker(role.broker),
            name=role.name,
            store=folder / f"{role.name}.db" if role.store else None,
            telemetry=telemetry() if role.traced else None,
            **(self.bridge() if role.job == "bridge" else {}),
        )

    def broker(self, kind):
        url, *failover = self.settings["urls"][kind]
        options = {"queue_type": "quorum", "failover": failover} if failover else {}
        return Broker(url, heartbeat=HEARTBEAT, **options)

    def bridge(self):
        address = eventbus.Address("work", pattern="work.#")
        shipped = Group("shipped", "work.bridged")
        return {
            "connectors": [eventbus.Connector("far", self.broker("mosquitto"), [address])],
            "forwarders": [eventbus.Forwarder("ship", shipped, "far/work.bridged", "out")],
        }

    def run(self):
        self.bus.subscribe("beacon", lambda event: self.record("heard"))
        chores = [self.report, self.obey]
        if self.role.job == "publisher":
            chores.append(self.publish)
            if self.role.broker == "rabbit":
                self.bus.declare(Group("plain", "work.plain"))
        else:
            self.bus.subscribe("!!GLOBAL_DLQ", partial(handlers.bury, self.history))
        for stream in self.role.streams if self.role.job == "pool" else ():
            self.subscribe(stream)
        self.bus.start()
        for chore in chores:
            threading.Thread(target=self.guarded, args=(chore,), daemon=True).start()
        self.bus.run()

    def guarded(self, chore):
        try:
            chore()
        except Closed:
            pass
        except Exception as error:
            logging.getLogger("campaign").exception("A chore failed")
            self.record("violation", "error", f"{self.life}: {error!r}")

    def subscribe(self, stream):
        number = next(self.numbers)
        subscription = self.bus.subscribe(
            f"work.{stream}",
            partial(handlers.work, self.history, number),
            group=stream,
            workers=2 if stream == "forked" else 4,
            processes=stream == "forked",
            key=handlers.key if stream in KEYED else None,
            retry=Retry(attempts=3, delay=0.05),
        )
        self.subscriptions[stream] = number, subscription

    def unsubscribe(self, name):
        number, subscription = self.subscriptions.pop(name)
        subscription.unsubscribe()
        self.record("unsubscribed", number)

    def report(self):
        for tick in itertools.count():
            status = self.bus.status()
            self.record("status", status.ready, status.live, status.message)
            if tick % 40 == 19 and status.ready:  # Between connections it holds less.
                self.record("usage", *usage.measure())
            time.sleep(TICK)

    def obey(self):
        while True:
            for order, _, *arguments in self.orders.read():
                getattr(self, f"on_{order}")(*arguments)
            time.sleep(0.1)

    def on_finish(self):
        self.finishing.set()

    def on_resubscribe(self, dice, pause):
        stream = self.role.streams[dice % len(self.role.streams)]
        self.unsubscribe(stream)
        time.sleep(pause)
        self.subscribe(stream)

    def on_tap(self, pause):
        number = next(self.numbers)
        handler = partial(handlers.tap, self.history, number)
        topic = f"work.{self.role.streams[0]}"
        self.subscriptions["tap"] = number, self.bus.subscribe(topic, handler, workers=2)
        time.sleep(pause)
        self.unsubscribe("tap")

    def on_crash(self, dice, root, so_far):
        """An actor of the kind least crashed so far fails on a message that it has no case for."""
        kinds = {}
        for ref in pykka.ActorRegistry.get_all():
            if ((kind := ref.actor_class.__name__) == "BusSupervisor") == root:
                kinds.setdefault(kind, []).append(ref)
        if kinds:
            kind = min(sorted(kinds), key=lambda kind: so_far.get(kind, 0))
            self.record("crashed", kind)
            kinds[kind][dice % len(kinds[kind])].tell("a crash on purpose")

    def publish(self):
        streams, rate = itertools.cycle(self.role.streams), self.settings["rate"] * self.role.share
        counts = dict.fromkeys(self.role.streams, 0)
        waiting, due = deque(), time.monotonic()
        # Waking costs more than events do, so a slow campaign publishes in fewer bursts.
        pause = min(max(40 / self.settings["rate"], 0.02), 0.4)
        while waiting or not self.finishing.is_set():
            due = max(due, time.monotonic() - 2)
            while due < time.monotonic() and not self.finishing.is_set():
                stream = next(streams)
                data = {"stream": stream, "source": self.life, "n": counts[stream], "_": _PADDING}
                try:
                    receipt = self.bus.publish(f"work.{stream}", data, timeout=0.2)
                except Full:
                    break
                waiting.append((receipt, stream, counts[stream]))
                counts[stream] += 1
                due += 1 / rate
                if counts[stream] % 100 == 0:
                    break
            self.note_safe(waiting)
            time.sleep(pause)
        self.record("finished")

    def note_safe(self, waiting):
        safe = {}
        while waiting and waiting[0][0].done:
            receipt, stream, n = waiting.popleft()
            try:
                receipt.wait(0)
            except BusError as error:
                self.record("refused", type(error).__name__)
            else:
                safe.setdefault(stream, []).append(n)
        if safe:
            self.record("safe", safe)


def telemetry():
    from opentelemetry.sdk.trace import TracerProvider, sampling

    return eventbus.Telemetry(TracerProvider(sampling.TraceIdRatioBased(0.01)))


if __name__ == "__main__":
    logging.Formatter.formatTime = lambda *_: f"{time.monotonic():.3f}"
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    faulthandler.register(signal.SIGUSR1)
    Program(json.loads(sys.argv[1])).run()
