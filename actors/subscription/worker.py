"""The actors that run the application's code for a Subscription, which starts them at need."""

from collections.abc import Callable
from time import monotonic
from typing import Protocol

from actors.messages import Classified, Delivered, Work
from actors.subscription.control import IDLE_USED, Executor, Lease, SubscriptionControl
from actors.supervision import Actor, Ref


class Runner(Protocol):
    """Makes the calls for one Worker. A handler's errors are outcomes, and never leave it."""

    def run(self, lease: Lease) -> None:
        """Work through a lease, on the Worker's thread."""

    def abort(self) -> bool:
        """From another thread, end the running call. Returns False if that cannot be done."""
        return False

    def close(self) -> None:
        """The Worker is ending."""
        return


class Worker(Actor):
    """Makes one handler call at a time. It keeps its thread, and so a handler's thread-locals."""

    _runs_user_code = True

    def __init__(self, runner: Runner, control: SubscriptionControl) -> None:
        super().__init__()
        self.runner = runner
        self._control = control

    def on_receive(self, message: object) -> None:
        if not isinstance(message, Work):
            raise TypeError(f"Worker has no case for {message!r}")
        if (lease := self._control.leases.get(message.lease)) is not None:
            began = monotonic()
            self.runner.run(lease)
            lease.finish(monotonic() - began)

    def on_stop(self) -> None:
        self.runner.close()


class WorkerExecutor(Executor):
    """An `Executor` that gives each lease to a Worker, and replaces a Worker that ends."""

    def __init__(
        self, control: SubscriptionControl, parent: Ref, make_runner: Callable[[], Runner]
    ) -> None:
        self._control = control
        self._parent = parent
        self._make_runner = make_runner
        self._idle: list[Worker] = []
        self._busy: dict[Lease, Worker] = {}

    def run(self, lease: Lease) -> None:
        if self._idle:
            worker = self._idle.pop()
        else:
            worker = Worker(self._make_runner(), self._control)
            worker.spawn(self._parent)
        self._busy[lease] = worker
        worker.ref.tell(Work(lease.id))

    def finished(self, lease: Lease) -> None:
        worker = self._busy.pop(lease, None)
        if worker is not None and worker.ref.is_alive():
            self._idle.append(worker)
        while len(self._idle) > self._control.workers:
            self._idle.pop(0).stop()

    def abort(self, lease: Lease) -> bool:
        worker = self._busy.get(lease)
        return worker is None or worker.runner.abort()

    def exited(self, ref: Ref) -> None:
        self._idle = [worker for worker in self._idle if worker.ref is not ref]
        for lease, worker in self._busy.items():
            if worker.ref is ref:
                lease.finish(0.0)

    def close(self) -> None:
        for worker in self._busy.values():
            worker.stop()
            worker.runner.abort()
        for worker in self._idle:
            worker.stop()
        deadline = monotonic() + 2.0
        for worker in self._idle:
            worker.join(max(deadline - monotonic(), 0))


class Classifier(Actor):
    """Decodes deliveries to find their keys and ids, so that a slow decoder holds up no ack."""

    hibernate_after = IDLE_USED
    _runs_user_code = True

    def __init__(self, control: SubscriptionControl, subscription: Ref) -> None:
        super().__init__()
        self._control = control
        self._subscription = subscription

    def on_receive(self, message: object) -> None:
        if not isinstance(message, Delivered):
            raise TypeError(f"Classifier has no case for {message!r}")
        control, classify = self._control, self._control.handler.classify
        # Once it is closing, these only go back to their queue.
        done = tuple(one if control.closing else classify(one) for one in message.deliveries)
        self._subscription.tell(Classified(done))
