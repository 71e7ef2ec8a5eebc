"""One process of a campaign: it plays a role of the cast, and obeys a file of orders."""

import contextlib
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
from eventbus import Broker, BusError, Closed, Full, Group, Queue, Retry, Store
from tests.campaign import handlers, usage
from tests.campaign.broken import bus_for
from tests.campaign.cast import HEARTBEAT, KEYED, KEYS, MAX_CRASHES, PARKED, TAPPED, TICK, role_of
from tests.campaign.history import Tail, record
from tests.campaign.starvation import Starvation

_PADDING = "x" * 200
_BULK = "x" * 50_000
_STORE_BYTES = 8 << 20
_FIRST, _SECOND = Queue("first"), Queue("second")


class StallRecorder(logging.Handler):
    """A stall is told from other reasons not to be ready by its warning."""

    def __init__(self, history):
        super().__init__(logging.WARNING)
        self.history = history

    def emit(self, entry):
        if " is stalled: " in (text := entry.getMessage()):
            record(self.history, "stalled", text)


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
        logging.getLogger().addHandler(StallRecorder(self.history))
        self.bus = bus_for(role.name, settings["broken"])(
            role.broker and self.broker(role.broker),
            name=role.name,
            store=Store(folder / f"{role.name}.db", _STORE_BYTES) if role.store else None,
            telemetry=telemetry() if role.traced else None,
            **(self.bridge() if role.job == "bridge" else {}),
        )

    def broker(self, kind):
        url, *failover = self.settings["urls"][kind]
        options = {"failover": failover} if failover else {}
        if failover or self.role.quorum:
            options["queue_type"] = "quorum"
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
        chores = [self.report, self.obey] + [self.publish] * bool(self.role.share)
        if self.role.job != "publisher":
            self.on_take_dead(True)
        elif self.role.broker == "rabbit":
            self.bus.declare(Group("plain", "work.plain"))
        if self.role.job == "local":
            relay = partial(handlers.relay, self.bus, _SECOND)
            self.subscriptions["relay"] = None, self.bus.subscribe(_FIRST, relay)
        for stream in self.role.streams if self.role.job in ("pool", "local") else ():
            self.subscribe(stream)
        self.bus.start()
        for chore in chores:
            self.begin(chore)
        self.bus.run()

    def begin(self, chore):
        threading.Thread(target=self.guarded, args=(chore,), daemon=True).start()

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
            _SECOND if stream == "local" else f"work.{stream}",
            partial(handlers.work, self.history, number),
            group=None if stream == "local" else stream,
            workers=2 if stream == "forked" else 4,
            processes=stream == "forked",
            key=handlers.key if stream in KEYED else None,
            retry=Retry(attempts=3, delay=2 if stream in PARKED else 0.05),
            timeout=2 if stream in TAPPED else None,
            max_crashes=5 if self.role.broker == "mosquitto" else MAX_CRASHES,
        )
        self.subscriptions[stream] = number, subscription

    def unsubscribe(self, name):
        number, subscription = self.subscriptions.pop(name)
        subscription.unsubscribe()
        self.record("unsubscribed", number)

    def report(self):
        starvation, cpu = Starvation(), 1
        for tick in itertools.count():
            cpu = starvation.cpu() if tick % 4 == 3 else cpu
            status = self.bus.status()
            parts = self.ready_parts(status)
            self.record("status", status.ready, status.live, status.message, parts, cpu)
            if tick % 40 == 19 and status.ready:  # Between connections it holds less.
                self.record("usage", *usage.measure())
            time.sleep(TICK)

    def ready_parts(self, status):
        ready = {
            name
            for name, (_, subscription) in self.subscriptions.copy().items()
            if (part := status.subscriptions.get(subscription.name)) and part.ready
        }
        if self.role.job == "local" and "relay" not in ready:
            ready.discard("local")
        if self.role.job == "bridge" and status.forwarders["ship"].ready:
            ready.add("bridged")
        return sorted(ready) + ["bus"] * status.ready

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

    def on_take_dead(self, take):
        if take:
            handler = partial(handlers.record_dead_letter, self.history)
            self.subscriptions["dead"] = None, self.bus.subscribe("!!GLOBAL_DLQ", handler)
        else:
            self.subscriptions.pop("dead")[1].unsubscribe()

    def on_list_dead(self, stream, times):
        for _ in range(times):
            with contextlib.suppress(BusError, TimeoutError):
                self.bus.dead_letters(stream)
            self.record("listed")

    def on_burst(self, *arguments):
        self.begin(partial(self.burst, *arguments))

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
                    receipt = self.send(data, timeout=0.2)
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

    def burst(self, source, stream, act, count):
        """Publish events of one key. Those that fill a store end when it is full."""
        waiting, full = deque(), False
        padding, timeout = (_BULK, 0) if act == "fill" else ("", None)
        for n in range(0, count * KEYS, KEYS):
            data = {"stream": stream, "source": source, "n": n, "act": act, "_": padding}
            try:
                waiting.append((self.send(data, timeout), stream, n))
            except Full:
                full = True
                break
            if n % (100 * KEYS) == 0:
                self.note_safe(waiting, source)
        while waiting:
            time.sleep(0.02)
            self.note_safe(waiting, source)
        self.record("published", source, full)

    def send(self, data, timeout):
        address = _FIRST if self.role.job == "local" else f"work.{data['stream']}"
        return self.bus.publish(address, data, timeout=timeout)

    def note_safe(self, waiting, burst=None):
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
            self.record("safe", safe, burst)


def telemetry():
    from opentelemetry.sdk.trace import TracerProvider, sampling

    return eventbus.Telemetry(TracerProvider(sampling.TraceIdRatioBased(0.01)))


if __name__ == "__main__":
    logging.Formatter.formatTime = lambda *_: f"{time.monotonic():.3f}"
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    faulthandler.register(signal.SIGUSR1)
    Program(json.loads(sys.argv[1])).run()
