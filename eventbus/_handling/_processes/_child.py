"""The program of a worker process: it loads the handler, then makes one call after another."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import socket
import sys
from typing import TYPE_CHECKING, Any

from actors.ports import NOWHERE
from actors.values import Delivery
from eventbus._errors import EncodeError
from eventbus._event import Event
from eventbus._handling._context import current
from eventbus._handling._processes._chain import as_plain
from eventbus._handling._processes._loading import Loader
from eventbus._handling._processes._parent import Parent
from eventbus._handling._processes._pipe import (
    CallRequest,
    Done,
    Pipe,
    Thrown,
    flush_output,
    pack,
    unpack,
)
from eventbus._publishing._admission import Admission

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator


def main(calls_fd: int, requests_fd: int, lifeline: int, parent_pid: int) -> None:
    """Serve until the parent hangs up."""
    _tie_to_parent(lifeline)
    pipes = [Pipe(socket.socket(fileno=fd)) for fd in (calls_fd, requests_fd)]
    for fd in (calls_fd, requests_fd, lifeline):
        os.set_inheritable(fd, False)
    for pipe in pipes:  # The parent learns of our death when these close.
        os.register_at_fork(after_in_child=pipe.close)
    with contextlib.suppress(EOFError):
        _serve(pipes[0], Parent(pipes[1], parent_pid))


def _tie_to_parent(lifeline: int) -> None:
    # A service manager may signal every process of a service. The parent decides when we end.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    if sys.platform == "linux":
        # The kernel kills our group when the pipe closes, even if a handler never frees the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _serve(pipe: Pipe, parent: Parent) -> None:
    setup = unpack(pipe.receive())
    sys.argv, loader, handler_context = setup.argv, Loader(setup), parent.handler_context
    try:
        handler, *middleware = loader.load(setup.callables)
        chain = as_plain(handler, middleware)
    except BaseException as error:
        pipe.send(pack(Thrown.of(error)))
        return
    current.set(handler_context)
    Admission.outer_context = handler_context
    pipe.send(pack(None))
    while True:
        frame = pipe.receive()
        pipe.send(b"")
        try:
            answer = _call(chain, loader.load(frame), parent, batch=setup.batch)
        except BaseException as error:
            answer = pack(Thrown.of(error))
        handler_context.calling = 0
        handler_context.receipts.clear()
        flush_output()
        pipe.send(answer)


def _call(
    chain: Callable[[Any], object], call: CallRequest, parent: Parent, *, batch: bool
) -> bytes:
    events = [
        Event(topic, data, Delivery(NOWHERE, 0, message, redelivered, retained), serial, parent)
        for topic, data, message, redelivered, retained, serial in call.events
    ]
    parent.handler_context.calling = tuple(event._serial for event in events)
    with _traced(call.carrier):
        value = chain(events if batch else events[0])
    done = Done(value if not batch and events[0].reply_to else None, parent.pending_publishes())
    try:
        return pack(done)
    except Exception as error:
        raise EncodeError(f"The answer cannot be pickled for the parent: {error}") from error


@contextlib.contextmanager
def _traced(carrier: dict[str, str]) -> Iterator[None]:
    if not carrier:
        yield
        return
    from opentelemetry import context, propagate

    token = context.attach(propagate.extract(carrier))
    try:
        yield
    finally:
        context.detach(token)
