"""Makes a Worker's calls in its child process."""

from __future__ import annotations

import logging
from time import monotonic
from typing import TYPE_CHECKING, Any

from actors.messages import Raised
from actors.values import DeadLetterCause
from eventbus._errors import Closed, EncodeError, Full, Reject
from eventbus._event import Event
from eventbus._handling._context import HandlerContext, current
from eventbus._handling._invoker import describe
from eventbus._handling._processes._loading import FIX, setup_for
from eventbus._handling._processes._pipe import CallRequest, Done, Thrown, pack, unpack
from eventbus._handling._processes._process import Process, fate
from eventbus._handling._processes._request_server import RequestServer

if TYPE_CHECKING:
    from collections.abc import Sequence

    from actors.control import SubscriptionControl
    from actors.lease import Job, Lease
    from eventbus._handling._invoker import Invoker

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
