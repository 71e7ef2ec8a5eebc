"""The in-process transport with no actor around it, so that a test decides what happens when."""

from collections import Counter, deque
from types import SimpleNamespace

from actors.messages import Acks, Delivered
from actors.model import TOPIC, Binding, Message, Outgoing, QueueSpec
from actors.promise import Failure, Promise
from eventbus.transports.memory import MemoryTransport
from tests.support.handles import handle_for

STOPPED = Failure("closed", "stopped")
DISK_FULL = Failure("store", "disk full")


def spec(kind, name, *patterns, **options):
    return QueueSpec(kind, name, tuple(map(Binding, patterns)), **options)


class SteppedStore:
    """A real store file, which serves a request only when it is told to."""

    def __init__(self, storage):
        self.storage = storage
        self.inventory = storage.open()
        self.requests = deque()
        self.mailbox = SimpleNamespace(append=self.requests.append, wake=lambda: None)
        self.roomy = True

    def has_room(self, size):
        return self.roomy

    def claim(self, size):
        return size

    def write(self, change, done):
        self.requests.append(self.write_request(change, done, 0))

    def write_request(self, change, done, claimed):
        def serve(fail):
            fail = fail and change.put
            if not fail:
                self.storage.commit([change])
            if done is not None:
                done(DISK_FULL if fail else None)

        return serve

    def read(self, stored_queue, after, through, limit, done):
        self.requests.append(lambda _: done(self.storage.read(stored_queue, after, through, limit)))

    def step(self, fail=False):
        if self.requests:
            self.requests.popleft()(fail)

    def finish(self):
        while self.requests:
            self.step()


class Tap:
    """A channel, and all that it was told."""

    def __init__(self, rig, spec, window):
        self.rig = rig
        self.deliveries = []
        self.news = []
        self.handle = handle_for(spec, window, self._told)
        rig.driver.open(self.handle)

    def _told(self, message):
        if isinstance(message, Delivered):
            self.deliveries += message.deliveries
        else:
            self.news.append(message)

    def take(self):
        self.rig.driver.turn()
        taken, self.deliveries = self.deliveries, []
        return taken

    def bodies(self):
        return [delivery.message.body for delivery in self.take()]

    def settle(self, *acks, through=0, requeues=(), rejects=()):
        self.rig.driver.settle(self.handle, Acks(requeues, rejects, through, acks))


class Rig:
    """Also the driver's `DriverListener`."""

    def __init__(self, *specs, store=None):
        self.transport = MemoryTransport()
        self.producer = self.transport.producer
        self.wakes = 0
        self.drops = Counter()
        self.driver = None
        self.start(*specs, store=store)

    def start(self, *specs, store=None):
        for each in specs:
            self.producer.expect(f"{each.name} {each.member} {each.dead}", each)
        self.producer.open(store)
        self.reconnect()

    def reconnect(self):
        if self.driver is not None:
            self.driver.disconnect(graceful=False)
        self.driver = self.transport.driver(self, None)
        self.driver.connect()
        self.driver.turn()

    def tap(self, spec, window=1000):
        return Tap(self, spec, window)

    def put(self, body=b"", topic="t", target=TOPIC, reserve=0, mandatory=False, **fields):
        """The promise, or None if there was no room."""
        outgoing = Outgoing(target, Message(topic, body, **fields), Promise(), mandatory)
        return outgoing.promise if self.producer.put(outgoing, reserve) else None

    def probe(self):
        answers = []
        self.driver.probe(answers.append)
        self.driver.turn()
        return answers[0]

    def wake(self):
        self.wakes += 1

    def set_blocked(self, why):
        pass

    def dropped(self, count, reason):
        self.drops[reason] += count
