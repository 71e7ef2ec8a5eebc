"""Actors that do as they are told, and a record of what happened to them."""

import threading

from actors.supervision import Actor, Backoff, Budget, Child, Supervisor
from tests.support import wait_until

AT_ONCE = Backoff(first=0, most=0)
TIMEOUT = 20


class Puppet(Actor):
    """Calls what it is sent, raises what is an exception, and records everything else."""

    def __init__(self, log, name="actor", needs=(), starting=None, stopping=None):
        super().__init__()
        self.log, self.name, self.needs = log, name, needs
        self._starting, self._stopping = starting, stopping
        self.got = []
        self.interrupted = threading.Event()

    def on_start(self):
        if self._starting:
            self._starting(self)
        self.log.append(f"+{self.name}")

    def on_receive(self, message):
        if isinstance(message, BaseException):
            raise message
        if callable(message):
            return message(self)
        self.got.append(message)
        return message

    def on_stop(self):
        if self._stopping:
            self._stopping(self)
        self.log.append(f"-{self.name}")

    def interrupt(self):
        self.interrupted.set()


class Watcher(Supervisor):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.started, self.exits, self.removed = [], [], []
        self.failure = None

    def on_child_started(self, name, ref):
        self.started.append(name)

    def on_child_exit(self, name, error, *, asked):
        self.exits.append((name, error, asked))

    def on_child_removed(self, name):
        self.removed.append(name)

    def on_failure(self, exception_type, exception_value, traceback):
        self.failure = exception_value

    def running(self, *names):
        return wait_until(lambda: all(map(self.child, names)), TIMEOUT, lambda: self.started)

    def settle(self):
        """Return once all that was sent so far is handled, and the turn after it is over."""
        for _ in range(2):
            proxy = self.ref.proxy()
            proxy.failure.get(timeout=TIMEOUT)


class Stage:
    def __init__(self):
        self.log = []
        self.actors = []

    def child(self, name, *, starting=None, stopping=None, **options):
        def make(*needs):
            return Puppet(self.log, name, needs, starting, stopping)

        return Child(name, make, **{"backoff": AT_ONCE, **options})

    def spawn(self, actor, parent=None):
        self.actors.append(actor)
        actor.spawn(parent)
        return actor

    def puppet(self, parent=None, **options):
        return self.spawn(Puppet(self.log, **options), parent)

    def supervise(self, *children, **options):
        return self.spawn(Watcher(children, **{"budget": Budget(100), **options}))

    def expect(self, text):
        """Wait for exactly these starts and stops, in this order, since the last call."""
        wanted = text.split()
        wait_until(lambda: len(self.log) >= len(wanted), TIMEOUT, lambda: self.log)
        assert self.log == wanted
        self.log.clear()

    def close(self):
        for actor in self.actors:
            actor.stop()
        assert all(actor.join(TIMEOUT) for actor in self.actors)
