"""The program of a worker process: it loads the handler, then makes one call after another."""

from __future__ import annotations

import contextlib
import fcntl
import inspect
import itertools
import os
import signal
import socket
import sys
import threading
from functools import cache, partial
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakKeyDictionary

from actors import promise as promises
from actors.model import Delivery
from actors.ports import NOWHERE
from actors.promise import Promise
from eventbus._context import HandlerContext, current
from eventbus._errors import EncodeError
from eventbus._event import Event
from eventbus._executors.middleware import chained, is_async
from eventbus._executors.process.protocol import (
    Answer,
    BusName,
    CallRequest,
    Done,
    Loader,
    Pipe,
    PublishRequest,
    Resolved,
    Settle,
    Thrown,
    flush_output,
    name_of,
    pack,
    unpack,
)
from eventbus._runtime.backpressure import Admission, Later
from eventbus._runtime.brokers import adapter

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from collections.abc import Awaitable, Callable, Iterator, Sequence

    from actors.messages import Decided
    from actors.model import Outgoing
    from actors.plan import BrokerClient
    from actors.subscription.control import SubscriptionControl
    from eventbus._executors.middleware import Call
    from eventbus._runtime.lifecycle import Engine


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


def as_plain(handler: Call, middleware: Sequence[Callable[..., Any]]) -> Call:
    """Each layer gets a `call_next` of its own kind."""
    for layer in reversed(middleware):
        if is_async(layer):
            handler = partial(_through_async, layer, partial(_awaited, handler))
        else:
            handler = chained(partial(_completed, handler), (layer,))
    return partial(_completed, handler)


async def _through_async(layer: Callable[..., Any], inner: object, event: object) -> object:
    return await layer(event, inner)


def _completed(function: Callable[[Any], object], event: object) -> object:
    value = function(event)
    if not inspect.isawaitable(value):
        return value
    import asyncio

    value, error = asyncio.run_coroutine_threadsafe(_caught(value), _loop()).result()
    if error is not None:
        raise error
    return value


async def _awaited(function: Callable[[Any], Any], event: object) -> object:
    import asyncio

    value = function(event) if is_async(function) else await asyncio.to_thread(function, event)
    return await _result_of(value) if inspect.isawaitable(value) else value


async def _result_of(awaitable: Awaitable[object]) -> object:
    """An `async def` layer may return the next one's coroutine, which has done nothing yet."""
    value = await awaitable
    while inspect.iscoroutine(value):
        value = await value
    return value


async def _caught(awaitable: Awaitable[object]) -> tuple[object, BaseException | None]:
    try:
        return await _result_of(awaitable), None
    except BaseException as error:  # A `SystemExit` would end the loop.
        return None, error


@cache
def _loop() -> AbstractEventLoop:
    """One for the life of the process, so that a handler can keep its clients."""
    from eventbus._executors.loop import OwnLoop

    return OwnLoop().portal.loop


class Parent:
    """Safe from any thread. A request returns once the parent has acted, so their order holds."""

    def __init__(self, pipe: Pipe, pid: int) -> None:
        self.handler_context = HandlerContext(
            cast("SubscriptionControl", None)
        )  # The control is in the parent.
        self.handler_context.relay = self.publish
        self._pipe = pipe
        self._pid = pid
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._asked: dict[int, Promise] = {}
        self._errors: dict[int, Exception] = {}
        self._pending: dict[int, Promise] = {}
        self._relayed: WeakKeyDictionary[Promise, int] = WeakKeyDictionary()
        self._names: WeakKeyDictionary[Engine, BusName] = WeakKeyDictionary()
        threading.Thread(target=self._listen, name="Parent", daemon=True).start()

    def publish(
        self, engine: Engine, copies: list[tuple[BrokerClient, Outgoing]], timeout: float | None
    ) -> None:
        """See `HandlerContext.relay`."""
        brokers = tuple(broker for broker, _ in copies)
        names = None if brokers == engine.brokers.main else tuple(broker.name for broker in brokers)
        # The copy for the plainest protocol suits them all.
        _, outgoing = min(copies, key=lambda copy: adapter(copy[0]).carries_properties)
        if engine not in self._names:
            self._names[engine] = name_of(engine)
        if isinstance(timeout, Later):  # No other call runs on a child's loop, so it may wait.
            timeout = None
        target, message, promise = outgoing.target, outgoing.message, outgoing.promise
        number = self._relayed[promise] = next(self._numbers)
        self._pending[number] = promise
        try:
            bus = self._names[engine]
            self._ask(
                number, PublishRequest(bus, names, target, message, outgoing.mandatory, timeout)
            )
        except BaseException:
            self._pending.pop(number, None)
            raise

    def decide(self, decision: Decided) -> None:
        """See `Settler.decide`."""
        calling = self.handler_context.calling
        running = isinstance(calling, tuple) and decision.serial in calling
        self._ask(
            next(self._numbers), Settle(decision, self.pending_publishes() if running else ())
        )

    def pending_publishes(self) -> tuple[int, ...]:
        """What the parent must see safe. Publishes on a bus that runs here are waited for now."""
        numbers = []
        for receipt in self.handler_context.pending_publishes():
            if (number := self._relayed.get(receipt)) is None:
                receipt.wait()
            else:
                numbers.append(number)
        return tuple(numbers)

    def _ask(self, number: int, request: PublishRequest | Settle) -> None:
        try:
            frame = number.to_bytes(8) + pack(request)
        except Exception as error:
            raise EncodeError(f"The data cannot be pickled for the parent: {error}") from error
        answered = self._asked[number] = Promise()
        with self._lock:
            self._pipe.send(frame)
        promises.wait(answered, None)
        if number in self._errors:
            raise self._errors.pop(number)

    def _listen(self) -> None:
        # A fork of the parent may keep the pipes open after the parent has gone.
        with contextlib.suppress(EOFError):
            while os.getppid() == self._pid:
                if self._pipe.wait(1):
                    self._hear(unpack(self._pipe.receive()))
        os.killpg(0, signal.SIGKILL)

    def _hear(self, message: Answer | Resolved) -> None:
        if isinstance(message, Resolved):
            promises.resolve(self._pending.pop(message.number, Promise()), message.outcome)
            return
        if message.error is not None:
            self._errors[message.number] = message.error
        promises.resolve(self._asked.pop(message.number))
