"""The Worker actors: each makes one handler call at a time, and is started when first needed."""

from __future__ import annotations

from time import monotonic
from typing import TYPE_CHECKING, Protocol

from actors.messages import Work
from actors.supervision import Actor, Ref

if TYPE_CHECKING:
    from collections.abc import Callable

    from actors.subscription.control import Lease, SubscriptionControl


class Runner(Protocol):
    """Makes the calls for one Worker. A handler's errors are outcomes, and never leave it."""

    def run(self, lease: Lease) -> None:
        """Work through a lease, on the Worker's thread."""

    def abort(self) -> bool:
        """From another thread, end the running call. Returns False if that cannot be done."""

    def close(self) -> None:
        """The Worker is ending."""


class Worker(Actor):
    """Keeps its thread for life, so what a handler stores in thread-locals stays."""

    def __init__(self, runner: Runner) -> None:
        super().__init__()
        self.runner = runner

    def on_receive(self, message: object) -> None:
        if not isinstance(message, Work):
            raise TypeError(f"Worker has no case for {message!r}")
        began = monotonic()
        self.runner.run(message.lease)
        message.lease.finish(monotonic() - began)

    def on_stop(self) -> None:
        self.runner.close()


class WorkerExecutor:
    """A `Executor` of Workers, supervised by the Subscription: one that ends is replaced at
    need.
    """

    def __init__(
        self, control: SubscriptionControl, parent: Ref, make_runner: Callable[[], Runner]
    ) -> None:
        self._control = control
        self._parent = parent
        self._make_runner = make_runner
        self._idle: list[Worker] = []
        self._busy: dict[Lease, Worker] = {}

    def run(self, lease: Lease) -> None:
        """See `Executor.run`."""
        if self._idle:
            worker = self._idle.pop()
        else:
            worker = Worker(self._make_runner())
            worker.spawn(self._parent)
        self._busy[lease] = worker
        worker.ref.tell(Work(lease))

    def finished(self, lease: Lease) -> None:
        """See `Executor.finished`."""
        worker = self._busy.pop(lease, None)
        if worker is not None and worker.ref.is_alive():
            self._idle.append(worker)
        while len(self._idle) > self._control.workers:
            self._idle.pop(0).stop()

    def abort(self, lease: Lease) -> bool:
        """See `Executor.abort`."""
        worker = self._busy.get(lease)
        return worker is None or worker.runner.abort()

    def exited(self, ref: Ref) -> None:
        """See `Executor.exited`."""
        self._idle = [worker for worker in self._idle if worker.ref is not ref]
        for lease, worker in self._busy.items():
            if worker.ref is ref:
                lease.finish(0.0)

    def drain(self) -> None:
        """See `Executor.drain`. Workers take their leases at once, so none waits."""

    def close(self) -> None:
        """See `Executor.close`."""
        for worker in self._busy.values():
            worker.stop()
            worker.runner.abort()
        for worker in self._idle:
            worker.stop()
        deadline = monotonic() + 2.0
        for worker in self._idle:
            worker.join(max(deadline - monotonic(), 0))
