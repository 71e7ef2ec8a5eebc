"""The parent's side: starts a worker process, makes calls in it, and serves its requests."""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from queue import SimpleQueue
from typing import Any

from actors import promise as promises
from actors.messages import Decided, Raised
from actors.model import DeadLetterCause
from actors.subscription.control import Lease, SubscriptionControl
from actors.subscription.worker import NoRoom, Runner
from actors.supervision._clock import monotonic
from actors.supervision._threads import Thread, simple_queue
from eventbus._context import HandlerContext, RelayingBus, current
from eventbus._errors import BusError, EncodeError
from eventbus._event import Receipt
from eventbus._executors.invoke import Call, Invoker, caught, describe
from eventbus._executors.process import logs, protocol
from eventbus._executors.process.protocol import FIX
from eventbus._executors.process.slices import MOST_JOBS, Slice
from eventbus._executors.tracebacks import formatted

_SLOW_START = 8.0
_LONGEST_START = 120.0
_GRACE = 1.5
_MOST_FAILED_STARTS = 3
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM)


class _Unstartable(Exception):
    """No worker process can take the call."""


class _NotBegun(Exception):
    """The worker process was gone before it had the call, so the call costs no attempt."""


class ProcessRunner(Runner):
    """A `Runner` whose worker process is started when first needed, and again after it has died."""

    def __init__(
        self,
        invoker: Invoker,
        callables: Sequence[Callable[..., Any]],
        control: SubscriptionControl,
        bus: RelayingBus,
    ) -> None:
        self._invoker = invoker
        self._callables = callables
        """The handler, then its middleware."""
        self._control = control
        self._bus = bus
        self._context = HandlerContext(control)
        self._server: RequestServer | None = None
        self._log_settings = logs.SettingsWatcher()
        self._aborted = False
        self._starting_since: float | None = None
        self._ahead = 0
        """How many jobs to send behind a call. It grows while calls need nothing of the parent."""

    def run(self, lease: Lease) -> None:
        current.set(self._context)
        self._aborted, failed_starts = False, 0
        while self._control.may_call and lease.jobs and not self._aborted:
            try:
                server = self._server or self._start()
                following = self._slice(lease)
                if (call := self._invoker.begin(lease, self._context)) is not None:
                    self._call(server, call, following)
                    failed_starts = 0
                if server.process.ended.is_set():
                    self._end_child()
            except _NotBegun:
                how = self._end_child()
                if (failed_starts := failed_starts + 1) == _MOST_FAILED_STARTS:
                    self._fail_unstarted(
                        lease, _Unstartable(f"It {how}, {failed_starts} times in a row.")
                    )
                    return
            except _Unstartable as error:
                self._end_child()
                self._fail_unstarted(lease, error)
        if self._aborted:
            self._end_child()

    def abort(self) -> bool:
        self._aborted = True
        if (server := self._server) is not None:
            server.process.kill()
        return True

    def obstacle(self) -> str | None:
        if (since := self._starting_since) is not None and monotonic() - since > _SLOW_START:
            return "A worker process is still in its initializer, or still imports the handler."
        return None

    def close(self) -> None:
        self._end_child(_GRACE)

    def _start(self) -> RequestServer:
        deadline = monotonic() + _LONGEST_START
        try:
            process = ChildProcess()
        except OSError as error:
            if error.errno in _SHORTAGES:
                raise NoRoom(str(error)) from None
            raise _Unstartable(describe(error)) from None
        self._server = server = RequestServer(process, self._control, self._context, self._bus)
        try:
            log_settings = self._log_settings.read()
            setup = protocol.setup_for(self._callables, self._invoker, self._bus, log_settings)
        except Exception as error:
            raise _Unstartable(f"{describe(error)}. Give it a name of its own. {FIX}") from None
        self._starting_since = monotonic()
        try:
            process.calls.send(protocol.pack(setup))
            while not process.calls.wait(0.1):
                if self._control.closing or self._aborted:
                    raise _NotBegun
                if monotonic() > deadline:
                    raise _Unstartable(f"Importing the handler took over {_LONGEST_START:g} s.")
            thrown: protocol.Thrown | NoRoom | None = protocol.unpack(process.calls.receive())
        except EOFError:
            raise _NotBegun from None
        finally:
            self._starting_since = None
        if isinstance(thrown, NoRoom):
            self._end_child()
            raise thrown
        if thrown is not None:
            hint = ""
            if thrown.is_a(AttributeError):
                hint = f". Is the handler importable? {FIX}"
            elif self._invoker.options.initializer is None:
                hint = " If its module needs setting up first, give subscribe an initializer."
            failure = _Unstartable(f"{thrown.mro[0][1]}: {thrown.text}{hint}")
            failure.add_note(thrown.trace)
            raise failure
        return server

    def _end_child(self, grace: float = 0) -> str:
        """End the worker process, if there is one, and return how it ended, in words."""
        server, self._server = self._server, None
        return "ended" if server is None else _describe_exit(server.close(grace))

    def _fail_unstarted(self, lease: Lease, error: _Unstartable) -> None:
        if jobs := lease.take(every=self._invoker.batch):
            text = f"The worker process could not start. {error}"
            cause = DeadLetterCause("failed", text, None, caught(error), formatted(error))
            serials, counted = tuple(job[0] for job in jobs), self._invoker.counts_any_failure
            self._control.mailbox.put(Raised(serials, cause, "retry", counted))
            if counted:
                lease.cut_short()

    def _slice(self, lease: Lease) -> Slice:
        invoker = self._invoker
        traced = (observer := invoker.observer()) is not None and observer.traces
        singly = invoker.must_begin or traced or invoker.options.settle == "manual"
        return Slice(invoker, lease, self._context, 0 if singly or lease.recalled else self._ahead)

    def _call(self, server: RequestServer, call: Call, following: Slice) -> None:
        pipe, serials, options = server.process.calls, call.context.calling, self._invoker.options
        ahead, self._ahead = self._ahead, 0
        try:
            events = [protocol.pack_event(event) for event in call.events]
        except Exception as cause:
            call.raised(EncodeError(f"The event cannot be pickled for a worker process: {cause}"))
            return
        server.receipts.clear()
        if options.settle == "manual":
            server.unsettled.update(serials)
        carrier = call.observer.carrier() if call.observer else {}
        server.loan, server.asked, log_settings = following, False, self._log_settings.changed()
        lent = following.lend(call, server.process.permits)
        observer = self._invoker.observer() if lent else None
        request = protocol.CallRequest(
            events, carrier, log_settings, lent, self._control.owns_until, observer is not None
        )
        begun, starts = False, ()
        try:
            try:
                pipe.send(protocol.pack(request))
                begun = not pipe.receive()
                if request.timed:
                    starts = protocol.unpack(pipe.receive())
                if not (frame := pipe.receive()) and not server.asked:
                    self._ahead = min(2 * ahead + 1, MOST_JOBS)
            finally:
                following.recall()  # From here on, `call` is the last one that has begun.
                server.loan = None
                if observer is not None:
                    following.record(call, observer, starts)
            answer = protocol.unpack(frame) if frame else protocol.Done(None, ())
        except EOFError:
            server.unsettled.difference_update(serials)
            if not begun and not self._aborted:
                call.put_back()
                raise _NotBegun from None
            self._died(call, server.process.reap())
            return
        except Exception as cause:
            answer = protocol.Thrown.of(cause)
        if isinstance(answer, protocol.Done):
            self._context.receipts.extend(server.receipts_of(answer.publishes))
            call.returned(answer.value)
        else:
            server.unsettled.difference_update(serials)
            call.raised(answer.as_exception(), answer.is_a)

    def _died(self, call: Call, status: int) -> None:
        if self._aborted:  # A timeout has been decided already, and a stop costs no attempt.
            text = "The worker process was killed, as its call took too long."
            call.failed(DeadLetterCause("timeout", text), "requeue")
            return
        text = f"The worker process {_describe_exit(status)}."
        call.failed(DeadLetterCause("failed", text), "retry")


_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[6:7]; import actors; "
    "ours, sys.path[:] = sys.argv[1:6], sys.argv[7:]; "
    "from eventbus._executors.process.child import main; main(*map(int, ours))"
)
_ACTORS_PATH = os.path.dirname(os.path.dirname(promises.__file__))
"""The folder in which this process found `actors`. `sys.path` may now lead to another first."""


class ChildProcess:
    """One worker process. It is a new interpreter, as a fork would inherit other threads' locks.

    It leads a session of its own, so a terminal's Ctrl-C does not reach it, and whatever it starts
    can be killed with it.
    """

    def __init__(self) -> None:
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            pipes, fds = [], []
            for _ in range(2):
                near, far = socket.socketpair()
                pipes.append(protocol.Pipe(ours.enter_context(near)))
                fds.append(theirs.enter_context(far).fileno())
            lifeline, self._lifeline = os.pipe()
            theirs.callback(os.close, lifeline)
            ours.callback(os.close, self._lifeline)
            self.permits = os.pipe()
            """The pipe that `slices` describes. Both processes read from it."""
            for fd in self.permits:
                ours.callback(os.close, fd)
            os.set_blocking(self.permits[0], False)
            fds += lifeline, self.permits[0]
            python = [sys.executable, *["-O"] * sys.flags.optimize, "-c", _PROGRAM]
            self._child = subprocess.Popen(
                [*python, *map(str, (*fds, os.getpid(), _ACTORS_PATH, *sys.path))],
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
        """Kill the process and its group, from any thread, without waiting."""
        with self._lock:
            if not self._killed:  # Only once: after it is reaped, its id may be another's.
                self._killed = True
                with contextlib.suppress(OSError):
                    os.killpg(self.pid, signal.SIGKILL)
                os.close(self._lifeline)

    def reap(self) -> int:
        """Kill what is left of the process, and wait. Returns its status, or minus a signal."""
        self.kill()
        status = self._child.wait()
        self.calls.shut()
        self.requests.shut()
        self.ended.set()
        return status

    def close_calls(self) -> None:
        """Close the descriptors that calls are made with."""
        self.calls.close()
        for fd in self.permits:
            os.close(fd)


def _describe_exit(status: int) -> str:
    """An exit status in words."""
    if status >= 0:
        return f"exited with status {status}"
    try:
        return f"was killed by {signal.Signals(-status).name}"
    except ValueError:
        return f"was killed by signal {-status}"


class RequestServer:
    """Does in the parent what a worker process asks for: it publishes, settles events and logs.

    It has threads of its own, since the process may settle an event long after its call. If they
    cannot start, it ends the process and raises `NoRoom`.
    """

    def __init__(
        self,
        process: ChildProcess,
        control: SubscriptionControl,
        context: HandlerContext,
        bus: RelayingBus,
    ) -> None:
        self.process = process
        self.receipts: dict[int, Receipt] = {}
        """The receipts of the running call's publishes, by the number of the request."""
        self.unsettled: set[int] = set()
        """The serials of the events that the worker process has yet to settle manually."""
        self.loan: Slice | None = None
        """The jobs that were sent ahead, to follow the running call."""
        self.asked = False
        """Whether the process has made a request since the running call was sent."""
        self._control = control
        self._context = context
        self._bus = bus
        self._outgoing: SimpleQueue[protocol.Answer | protocol.Resolved | None] = simple_queue()
        # Receipts resolve on the actors' threads, which must never wait for a process.
        self._writer = Thread(target=self._write, name="RequestServer", daemon=True)
        self._reader = Thread(target=self._serve, name="RequestServer", daemon=True)
        try:
            self._writer.start()
            self._reader.start()
        except RuntimeError as error:
            self._outgoing.put(None)
            process.reap()
            process.close_calls()
            process.requests.close()
            raise NoRoom(str(error)) from None

    def receipts_of(self, numbers: Iterable[int]) -> tuple[Receipt, ...]:
        """The receipts of these requests, unless they were safe at once."""
        return tuple(r for number in numbers if (r := self.receipts.get(number)) is not None)

    def close(self, grace: float = 0) -> int:
        """End the process, and give back the events that it kept. Returns its exit status."""
        self.process.calls.shut()
        self.process.ended.wait(grace)
        status = self.process.reap()
        self.process.close_calls()
        self._reader.join(1)
        self._give_back()
        return status

    def _serve(self) -> None:
        current.set(self._context)
        try:
            with contextlib.suppress(EOFError):
                while True:
                    frame = self.process.requests.receive()
                    self._answer(int.from_bytes(frame[:8]), frame[8:])
        finally:
            self.process.reap()
            if not self._context.calling:  # Otherwise the Worker fails its call first.
                self._give_back()
            self._outgoing.put(None)
            self._writer.join()
            self.process.requests.close()

    def _answer(self, number: int, frame: bytes) -> None:
        failure: BusError | None = None
        cancelled = False
        if (loan := self.loan) is not None:
            loan.recall()  # The calls before this one are over, and no settlement may include them.
        self.asked = True
        try:
            match protocol.unpack(frame):
                case protocol.PublishRequest(bus, event):
                    self._follow(number, protocol.find_bus(bus, self._bus).publish_relayed(event))
                case protocol.CancelRequest(bus, id):
                    cancelled = protocol.find_bus(bus, self._bus).cancel(id)
                case protocol.SettleRequest(decision, publishes):
                    self._settle(decision._replace(publishes=self.receipts_of(publishes)))
                case protocol.LogRequest() as request:
                    logs.handle(request)
        except Exception as error:
            failure = error if isinstance(error, BusError) else BusError(describe(error))
        self._outgoing.put(protocol.Answer(number, failure, cancelled))

    def _write(self) -> None:
        with contextlib.suppress(EOFError):
            while (message := self._outgoing.get()) is not None:
                self.process.requests.send(protocol.pack(message))

    def _follow(self, number: int, receipt: Receipt) -> None:
        if self._context.calling and promises.outcome(receipt) is not promises.SAFE:
            self.receipts[number] = receipt
        send = self._outgoing.put
        promises.when_resolved(
            receipt, lambda: send(protocol.Resolved(number, promises.failure(receipt)))
        )

    def _settle(self, decision: Decided) -> None:
        self._control.send(decision)
        self.unsettled.discard(decision.serial)
        if decision.multiple:
            self.unsettled.difference_update(
                [serial for serial in self.unsettled.copy() if serial < decision.serial]
            )

    def _give_back(self) -> None:
        for serial in sorted(self.unsettled.copy()):
            self._settle(Decided(serial, "nack", requeue=True))
