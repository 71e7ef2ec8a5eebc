"""The actors that run the application's code for a Subscription, which starts them on demand."""

from collections.abc import Callable
from typing import Protocol

from actors import promise as promises
from actors.messages import Classified, Delivered, Notified, Notify, Work
from actors.stall import STALL_AFTER
from actors.subscription.control import IDLE_USED, Executor, Lease, SubscriptionControl
from actors.supervision import Actor, Ref
from actors.supervision._clock import monotonic


class NoRoom(Exception):
    """The system has no thread, process or descriptor left for a worker. No event is to blame."""


class Runner(Protocol):
    """Makes the calls for one Worker. A handler's errors are outcomes, and never leave it."""

    def run(self, lease: Lease) -> None:
        """Work through a lease, on the Worker's thread. Raises `NoRoom` if it cannot go on."""

    def abort(self) -> bool:
        """From another thread, end the running call. Returns False if that cannot be done."""
        return False

    def obstacle(self) -> str | None:
        """From another thread: what holds up the lease, as for `Executor.obstacle`."""
        return None

    def close(self) -> None:
        """The Worker is ending."""
        return


class Worker(Actor):
    """Makes one handler call at a time. It keeps its thread, and so a handler's thread-locals."""

    _runs_user_code = True

    def __init__(self, runner: Runner, control: SubscriptionControl) -> None:
        super().__init__()
        self.runner = runner
        self.declined = False
        """Whether the Worker has declined a lease for lack of resources, and so is not kept."""
        self._control = control

    def on_receive(self, message: object) -> None:
        if not isinstance(message, Work):
            raise TypeError(f"Worker has no case for {message!r}")
        if (lease := self._control.leases.get(message.lease)) is not None:
            began = monotonic()
            try:
                self.runner.run(lease)
            except NoRoom as error:
                self.declined = True
                lease.decline(str(error))
            lease.finish(0.0 if self.declined else monotonic() - began)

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
        self._out_of_threads = False

    def run(self, lease: Lease) -> None:
        try:
            worker = self._idle.pop() if self._idle else self._start_worker()
        except NoRoom as error:
            lease.decline(str(error))
            lease.finish(0.0)
            return
        self._busy[lease] = worker
        worker.ref.tell(Work(lease.id))

    def finished(self, lease: Lease) -> None:
        if (worker := self._busy.pop(lease, None)) is None:
            return
        if worker.declined:  # Such as when there is no thread to serve its worker process.
            self._out_of_threads = True
            worker.stop()
        elif worker.ref.is_alive():
            self._idle.append(worker)
        most = self._control.workers
        if self._out_of_threads and not self._busy:
            # The work may have run out because a hibernating actor cannot get its thread back.
            self._out_of_threads, most = False, 1
        while len(self._idle) > most:
            self._idle.pop(0).stop()

    def abort(self, lease: Lease) -> bool:
        worker = self._busy.get(lease)
        return worker is None or worker.runner.abort()

    def obstacle(self) -> str | None:
        return next(filter(None, (one.runner.obstacle() for one in self._busy.values())), None)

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

    def _start_worker(self) -> Worker:
        worker = Worker(self._make_runner(), self._control)
        try:
            worker.spawn(self._parent)
        except RuntimeError as error:
            self._out_of_threads = True
            raise NoRoom(str(error)) from None
        return worker


class _Helper(Actor):
    """Runs the application's code beside the handler's calls, and has a thread only meanwhile."""

    hibernate_after = IDLE_USED
    _runs_user_code = True
    purpose: str
    hangs: str
    """The cause of the stall if that code does not return."""

    def __init__(self, control: SubscriptionControl, subscription: Ref) -> None:
        super().__init__()
        self._control = control
        self._subscription = subscription
        self._no_room: str | None = None
        """Why no thread could be started for the messages that wait. The parent keeps trying."""
        self._began: float | None = None

    def obstacle(self) -> str | None:
        """What holds up this actor, as the cause of a stall. Safe from any thread."""
        if (why := self._no_room) is not None:
            return f"No thread can be started to {self.purpose}: {why}"
        if (began := self._began) is not None and monotonic() - began > STALL_AFTER:
            return self.hangs
        return None

    def _launch(self, *, fresh: bool = True) -> None:
        if fresh:  # It begins in hibernation, so that `spawn` cannot fail for lack of a thread.
            self._hibernate()
            return
        try:
            super()._launch(fresh=False)
        except RuntimeError as error:
            self._no_room = str(error)
            raise
        self._no_room = None


class Classifier(_Helper):
    """Decodes deliveries to find their keys and ids, so that a slow decoder holds up no ack."""

    purpose = "find its keys and ids"
    hangs = "Its key function or a decoder does not return, so no event can pass."

    def on_receive(self, message: object) -> None:
        if not isinstance(message, Delivered):
            raise TypeError(f"Classifier has no case for {message!r}")
        done = []
        for delivery in message.deliveries:
            self._began = monotonic()
            # Once it is closing, these only go back to their queue.
            closing = self._control.closing
            done.append(delivery if closing else self._control.invoker.classify(delivery))
        self._began = None
        self._subscription.tell(Classified(tuple(done)))


class DeadLetterWorker(_Helper):
    """Calls the application's `on_dead` with one dead letter at a time."""

    purpose = "call its on_dead"
    hangs = (
        "Its on_dead does not return, or what that has published is not confirmed, so the events "
        "that it has given up stay unsettled."
    )

    def on_receive(self, message: object) -> None:
        if not isinstance(message, Notify):
            raise TypeError(f"DeadLetterWorker has no case for {message!r}")
        self._began = monotonic()
        for publish in self._control.invoker.on_dead(self._control, message.letter):
            promises.wait(publish, None)
        self._began = None
        self._subscription.tell(Notified(message.serial))
