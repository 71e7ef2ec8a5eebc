"""The in-process transport with no actor around it, so that a test decides what happens when."""

from collections import Counter, deque

from actors.messages import Acks, Delivered
from actors.ports import Flow
from actors.ticket import Ticket
from actors.values import TOPIC, Binding, Failure, Message, Outgoing, Source
from eventbus.transports.local import LocalTransport

STOPPED = Failure("closed", "stopped")
DISK_FULL = Failure("store", "disk full")


def source(kind, name, *patterns, **options):
    return Source(kind, name, tuple(map(Binding, patterns)), **options)


class SteppedShelves:
    """A real store file, which serves a request only when it is told to."""

    def __init__(self, storage):
        self.storage = storage
        self.inventory = storage.open()
        self.requests = deque()
        self.roomy = True

    def has_room(self, size):
        return self.roomy

    def claim(self, size):
        return size

    def write(self, change, done, claimed=0):
        def serve(fail):
            fail = fail and change.put
            if not fail:
                self.storage.commit([change])
            if done is not None:
                done(DISK_FULL if fail else None)

        self.requests.append(serve)

    def read(self, shelf, after, through, limit, done):
        self.requests.append(lambda _: done(self.storage.read(shelf, after, through, limit)))

    def step(self, fail=False):
        if self.requests:
            self.requests.popleft()(fail)

    def finish(self):
        while self.requests:
            self.step()


class Tap:
    """A flow, and all that it was told."""

    def __init__(self, rig, source, window):
        self.rig = rig
        self.deliveries = []
        self.news = []
        self.flow = Flow("", source, window, self._told)
        rig.wire.open(self.flow)

    def _told(self, message):
        if isinstance(message, Delivered):
            self.deliveries += message.deliveries
        else:
            self.news.append(message)

    def take(self):
        self.rig.wire.turn()
        taken, self.deliveries = self.deliveries, []
        return taken

    def bodies(self):
        return [delivery.message.body for delivery in self.take()]

    def settle(self, *acks, through=0, requeues=(), rejects=()):
        self.rig.wire.settle(self.flow, Acks(requeues, rejects, through, acks))


class Rig:
    """Also the wire's `Host`."""

    def __init__(self, *sources, shelves=None):
        self.transport = LocalTransport()
        self.inlet = self.transport.inlet
        self.wakes = 0
        self.drops = Counter()
        self.wire = None
        self.start(*sources, shelves=shelves)

    def start(self, *sources, shelves=None):
        for each in sources:
            self.inlet.expect(f"{each.name} {each.member} {each.dead}", each)
        self.inlet.open(shelves)
        self.reconnect()

    def reconnect(self):
        if self.wire is not None:
            self.wire.disconnect(graceful=False)
        self.wire = self.transport.wire(self, None)
        self.wire.connect()
        self.wire.turn()

    def tap(self, source, window=1000):
        return Tap(self, source, window)

    def put(self, body=b"", topic="t", target=TOPIC, reserve=0, mandatory=False, **fields):
        """The ticket, or None if there was no room."""
        outgoing = Outgoing(target, Message(topic, body, **fields), Ticket(), mandatory)
        return outgoing.ticket if self.inlet.put(outgoing, reserve) else None

    def probe(self):
        answers = []
        self.wire.probe(answers.append)
        self.wire.turn()
        return answers[0]

    def wake(self):
        self.wakes += 1

    def hindered(self, why):
        pass

    def dropped(self, count, reason):
        self.drops[reason] += count
