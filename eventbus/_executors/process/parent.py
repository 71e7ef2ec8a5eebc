"""The parent's side: starts a child, makes calls in it, and serves its requests."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from queue import SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING, Any

from actors import promise as promises
from actors.messages import Decided, Raised
from actors.model import EMPTY, DeadLetterCause, Outgoing, ToQueue
from actors.supervision._threads import Thread
from eventbus._context import HandlerContext, current
from eventbus._errors import BusError, Closed, ConfigError, EncodeError, Full, Reject
from eventbus._event import Event
from eventbus._executors.invoke import Invoker, describe
from eventbus._executors.process.protocol import (
    FIX,
    Answer,
    CallRequest,
    Done,
    Pipe,
    PublishRequest,
    Resolved,
    Settle,
    Thrown,
    named,
    pack,
    setup_for,
    unpack,
)
from eventbus._runtime.brokers import adapter
from eventbus._runtime.publish import Receipt
from eventbus._runtime.queues import ResolvedQueue

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from actors.subscription.control import Job, Lease, SubscriptionControl

log = logging.getLogger("eventbus")

_LONGEST_START = 120.0
_GRACE = 1.5
_MOST_FALSE_STARTS = 3


class _Unstartable(Exception):
    """No child can take the call."""


class _NotBegun(Exception):
    """The child was gone before it had the call, so the call costs no attempt."""


class ProcessRunner:
    """A `Runner`. Its child is started when first needed, and again after it has died."""

    def __init__(self, invoker: Invoker, control: SubscriptionControl) -> None:
        self._invoker = invoker
        self._control = control
        self._handler_context = HandlerContext(control)
        self._child: RequestServer | None = None
        self._aborted = False

    def run(self, lease: Lease) -> None:
        """See `Runner.run`."""
        current.set(self._handler_context)
        self._aborted, false_starts = False, 0
        while self._control.open and lease.jobs and not self._aborted:
            try:
                child = self._child or self._start()
                if self._control.open and (jobs := self._take(lease)):
                    self._attempt(child, lease, jobs)
                    false_starts = 0
            except _NotBegun:
                how = self._end_child()
                if (false_starts := false_starts + 1) == _MOST_FALSE_STARTS:
                    self._fail_unstarted(lease, f"It {how}, {false_starts} times in a row.")
                    return
            except _Unstartable as error:
                self._end_child()
                self._fail_unstarted(lease, str(error), *getattr(error, "__notes__", ()))
        if self._aborted:
            self._end_child()

    def abort(self) -> bool:
        """See `Runner.abort`."""
        self._aborted = True
        if (child := self._child) is not None:
            child.process.kill()
        return True

    def close(self) -> None:
        """See `Runner.close`."""
        self._end_child(_GRACE)

    def _start(self) -> RequestServer:
        invoker, deadline = self._invoker, monotonic() + _LONGEST_START
        try:
            process = Process()
        except OSError as error:
            raise _Unstartable(describe(error)) from None
        self._child = child = RequestServer(process, self._handler_context, invoker)
        try:
            batch = self._control.policy.batch is not None
            setup = setup_for([invoker.handler, *invoker.middleware], batch=batch)
        except Exception as error:
            raise _Unstartable(f"{describe(error)}. Give it a name of its own. {FIX}") from None
        try:
            process.calls.send(pack(setup))
            while not process.calls.wait(0.1):
                if self._control.closing or self._aborted:
                    raise _NotBegun
                if monotonic() > deadline:
                    raise _Unstartable(f"Importing the handler took over {_LONGEST_START:g} s.")
            thrown: Thrown | None = unpack(process.calls.receive())
        except EOFError:
            raise _NotBegun from None
        if thrown is not None:
            hint = f". Is the handler importable? {FIX}" if thrown.is_a(AttributeError) else ""
            failure = _Unstartable(f"{thrown.lineage[0][1]}: {thrown.text}{hint}")
            failure.add_note(thrown.trace)
            raise failure
        return child

    def _end_child(self, grace: float = 0) -> str:
        child, self._child = self._child, None
        return "ended" if child is None else fate(child.dismiss(grace))

    def _take(self, lease: Lease) -> list[Job]:
        if self._control.policy.batch is not None:
            return lease.take_all()
        try:
            return [lease.jobs.popleft()]
        except IndexError:
            return []

    def _fail_unstarted(self, lease: Lease, why: str, trace: str = "") -> None:
        if self._control.open and (jobs := self._take(lease)):
            text = f"The worker process could not start. {why}"
            log.error("Subscription %r: %s%s", self._control.name, text, trace and f"\n{trace}")
            self._control.post(
                Raised(tuple(job[0] for job in jobs), DeadLetterCause("failed", text), "retry")
            )

    def _attempt(self, child: RequestServer, lease: Lease, jobs: Sequence[Job]) -> None:
        invoker, handler_context = self._invoker, self._handler_context
        watch = invoker.watch(jobs)
        error: BaseException | DeadLetterCause | None = None
        outcome: object = None
        try:
            if events := invoker.events(jobs, handler_context):
                carrier = {} if watch is None else watch.carrier()
                outcome, error = self._call(child, lease, events, carrier)
        except _NotBegun:
            lease.jobs.extendleft(reversed(jobs))
            raise
        finally:
            lease.running = None
            if watch is not None:
                watch.end(error)
            if outcome is not None:
                self._control.items.append(outcome)
            handler_context.calling = 0
            child.receipts.clear()
        if child.process.ended.is_set():
            self._end_child()

    def _call(
        self, child: RequestServer, lease: Lease, events: list[Event[Any]], carrier: dict[str, str]
    ) -> tuple[object, BaseException | DeadLetterCause | None]:
        """The outcome of one call, and what went wrong in it."""
        invoker, handler_context, pipe = self._invoker, self._handler_context, child.process.calls
        handler_context.calling = serials = tuple(event._serial for event in events)
        try:
            frame = pack(CallRequest([_portable(event) for event in events], carrier))
        except Exception as cause:
            error = EncodeError(f"The event cannot be pickled for a worker process: {cause}")
            return invoker.raised(events, error, handler_context), error
        if self._control.policy.manual:
            child.unsettled.update(serials)
        lease.running, begun = (serials, monotonic()), False
        try:
            pipe.send(frame)
            begun = not pipe.receive()
            answer: Done | Thrown = unpack(pipe.receive())
        except EOFError:
            child.unsettled.difference_update(serials)
            if not begun and not self._aborted:
                raise _NotBegun from None
            return self._died(child, events)
        except Exception as cause:
            answer = Thrown.of(cause)
        lease.running = None
        if isinstance(answer, Done):
            handler_context.receipts.extend(child.pending_publishes(answer.pending_publishes))
            return invoker.returned(events, answer.value, handler_context), None
        child.unsettled.difference_update(serials)
        return self._raised(events, answer)

    def _died(
        self, child: RequestServer, events: list[Event[Any]]
    ) -> tuple[Raised, DeadLetterCause]:
        serials, status = tuple(event._serial for event in events), child.process.reap()
        if self._aborted:  # A timeout has had its verdict already, and a stop costs no attempt.
            cause = DeadLetterCause(
                "timeout", "The worker process was killed, as its call took too long."
            )
            return Raised(serials, cause, "requeue"), cause
        cause = DeadLetterCause("failed", f"The worker process {fate(status)}.")
        log.error(
            "The handler of %r failed on event %r (%r, attempt %d): %s",
            *(self._control.name, events[0].id, events[0].topic, events[0].attempt, cause.error),
        )
        return Raised(serials, cause, "retry"), cause

    def _raised(self, events: list[Event[Any]], thrown: Thrown) -> tuple[Raised, BaseException]:
        error, retry = _stand_in(thrown), self._invoker.options.retry
        outcome = self._invoker.raised(events, error, self._handler_context)
        if retry and outcome.cause.reason == "failed" and outcome.then == "give_up":
            outcome = outcome._replace(then="retry" if thrown.is_a(retry.on) else "give_up")
        return outcome, error


def _portable(event: Event[Any]) -> Any:
    message = event._delivery.message
    return event.topic, event.data, message, event.redelivered, event.retained, event._serial


def _stand_in(thrown: Thrown) -> BaseException:
    """An exception with the name, the text and the traceback of the child's."""
    base = next((kind for kind in (Reject, Full, Closed) if thrown.is_a(kind)), Exception)
    module, name = thrown.lineage[0]
    kind = type(name.rpartition(".")[2], (base,), {"__module__": module, "__qualname__": name})
    error: BaseException = kind(thrown.text)
    error.add_note(f"In the worker process:\n{thrown.trace}")
    return error


_PROGRAM = (
    "import sys; ours, sys.path[:] = sys.argv[1:5], sys.argv[5:]; "
    "from eventbus._executors.process.child import main; main(*map(int, ours))"
)


class Process:
    """A new interpreter, because a fork would inherit the locks that other threads hold.

    It leads a session of its own, so a terminal's Ctrl-C does not reach it, and whatever it starts
    can be killed with it.
    """

    def __init__(self) -> None:
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            pipes, fds = [], []
            for _ in range(2):
                near, far = socket.socketpair()
                pipes.append(Pipe(ours.enter_context(near)))
                fds.append(theirs.enter_context(far).fileno())
            lifeline, self._lifeline = os.pipe()
            theirs.callback(os.close, lifeline)
            ours.callback(os.close, self._lifeline)
            fds.append(lifeline)
            python = [sys.executable, *["-O"] * sys.flags.optimize, "-c", _PROGRAM]
            self._child = subprocess.Popen(
                [*python, *map(str, (*fds, os.getpid(), *sys.path))],
                stdin=subprocess.DEVNULL,
                pass_fds=fds,
                start_new_session=True,
            )
            ours.pop_all()
        self.calls, self.requests = pipes
        self.pid = self._child.pid
        self.ended = threading.Event()
        self._lock = threading.Lock()
        self._killed = False

    def kill(self) -> None:
        """From any thread, without waiting."""
        with self._lock:
            if not self._killed:  # Only once: after it is reaped, its id may be another's.
                self._killed = True
                with contextlib.suppress(OSError):
                    os.killpg(self.pid, signal.SIGKILL)
                os.close(self._lifeline)

    def reap(self) -> int:
        """Kill what is left of it, and wait. Returns its exit status, or minus a signal."""
        self.kill()
        status = self._child.wait()
        self.calls.shut()
        self.requests.shut()
        self.ended.set()
        return status


def fate(status: int) -> str:
    """An exit status in words."""
    if status >= 0:
        return f"exited with status {status}"
    try:
        return f"was killed by {signal.Signals(-status).name}"
    except ValueError:
        return f"was killed by signal {-status}"


class RequestServer:
    """Has a thread of its own, since a child may settle an event long after its call."""

    def __init__(self, process: Process, handler_context: HandlerContext, invoker: Invoker) -> None:
        self.process = process
        self.receipts: dict[int, Receipt] = {}
        """What the running call has published, by the number of its request."""
        self.unsettled: set[int] = set()
        """The serials that only this child can settle."""
        self._handler_context = handler_context
        self._invoker = invoker
        self._outgoing: SimpleQueue[Answer | Resolved | None] = SimpleQueue()
        self._writer: Thread | None = None
        self._reader = Thread(target=self._serve, name="Attendant", daemon=True)
        self._reader.start()

    def pending_publishes(self, numbers: Iterable[int]) -> tuple[Receipt, ...]:
        """The receipts of these publishes."""
        return tuple(r for number in numbers if (r := self.receipts.get(number)) is not None)

    def dismiss(self, grace: float = 0) -> int:
        """End the child, and give back the events that it kept. Returns its exit status."""
        self.process.calls.shut()
        self.process.ended.wait(grace)
        status = self.process.reap()
        self.process.calls.close()
        self._reader.join(1)
        self._give_back()
        return status

    def _serve(self) -> None:
        current.set(self._handler_context)
        try:
            with contextlib.suppress(EOFError):
                while True:
                    frame = self.process.requests.receive()
                    self._answer(int.from_bytes(frame[:8]), frame[8:])
        finally:
            self.process.reap()
            if not self._handler_context.calling:  # Otherwise the Worker fails its call first.
                self._give_back()
            self._outgoing.put(None)
            if self._writer is not None:
                self._writer.join()
            self.process.requests.close()

    def _answer(self, number: int, frame: bytes) -> None:
        if self._writer is None:
            # Receipts resolve on the actors' threads, which must never wait for a child.
            self._writer = Thread(target=self._write, name="Attendant", daemon=True)
            self._writer.start()
        failure: BusError | None = None
        try:
            match unpack(frame):
                case PublishRequest() as request:
                    self._publish(number, request)
                case Settle(decision, pending_publishes):
                    self._settle(
                        decision._replace(promises=self.pending_publishes(pending_publishes))
                    )
        except Exception as error:
            failure = error if isinstance(error, BusError) else BusError(describe(error))
        self._outgoing.put(Answer(number, failure))

    def _write(self) -> None:
        with contextlib.suppress(EOFError):
            while (message := self._outgoing.get()) is not None:
                self.process.requests.send(pack(message))

    def _settle(self, decision: Decided) -> None:
        self._handler_context.control.send(decision)
        self.unsettled.discard(decision.serial)
        if decision.multiple:
            self.unsettled.difference_update(
                [serial for serial in self.unsettled.copy() if serial < decision.serial]
            )

    def _give_back(self) -> None:
        for serial in sorted(self.unsettled.copy()):
            self._settle(Decided(serial, "nack", requeue=True))

    def _publish(self, number: int, request: PublishRequest) -> None:
        core, target, message = named(request.bus, self._invoker), request.target, request.message
        engine, publisher, brokers = core.engine, core.publisher, core.engine.brokers.main
        if request.brokers is not None:
            if missing := [name for name in request.brokers if name not in engine.plan.brokers]:
                raise ConfigError(f"The parent's bus has no connector {missing[0]!r}. Add it.")
            brokers = tuple(engine.plan.brokers[name] for name in request.brokers)
        if isinstance(target, ToQueue):
            target = ToQueue(core.subscriber.know(ResolvedQueue(brokers, target.queue)).queue)
        message = message._replace(headers=message.headers or EMPTY)
        receipt = Receipt()
        receipt.id = message.id or ""
        spool = message.persist and engine.brokers.stored
        outgoing = Outgoing(target, message, receipt, request.mandatory, spool)
        for broker in brokers:
            adapter(broker).check(outgoing)
        publisher.send_relayed(brokers, outgoing, request.timeout)
        publisher.follow(receipt, brokers, persist=False)  # The child says what guards its event.
        if self._handler_context.calling and receipt._outcome is not promises.SAFE:
            self.receipts[number] = receipt
        tell = self._outgoing.put
        promises.when_resolved(receipt, lambda: tell(Resolved(number, receipt._outcome or True)))
