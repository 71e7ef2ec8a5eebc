"""The program of a worker process: it loads the handler, then makes one call after another."""

from __future__ import annotations

import contextlib
import fcntl
import importlib
import inspect
import io
import itertools
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import cache, partial
from types import ModuleType
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from actors import promise as promises
from actors.messages import Decided
from actors.model import NOWHERE, Delivery
from actors.promise import Promise, ValuePromise
from eventbus._context import HandlerContext, RelayedEvent, RelayingBus, ThisProcess, current
from eventbus._errors import EncodeError
from eventbus._event import Event
from eventbus._executors.loop import LoopThread
from eventbus._executors.middleware import Function, chained, is_async
from eventbus._executors.process import protocol

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


def main(calls_fd: int, requests_fd: int, lifeline: int, parent_pid: int) -> None:
    """Serve until the parent hangs up."""
    _tie_to_parent(lifeline)
    pipes = [protocol.Pipe(socket.socket(fileno=fd)) for fd in (calls_fd, requests_fd)]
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


def _serve(pipe: protocol.Pipe, parent: Parent) -> None:
    setup = protocol.unpack(pipe.receive())
    sys.argv, loader, context = setup.argv, Loader(setup), parent.context
    ThisProcess.is_worker = True
    try:
        handler, *middleware = loader.load(setup.callables)
        chain = as_plain(handler, middleware)
    except BaseException as error:
        pipe.send(protocol.pack(protocol.Thrown.of(error)))
        return
    current.set(context)
    ThisProcess.parent = parent
    pipe.send(protocol.pack(None))
    while True:
        frame = pipe.receive()
        pipe.send(b"")
        try:
            answer = _call(chain, loader.load(frame), parent, batch=setup.batch)
        except BaseException as error:
            answer = protocol.pack(protocol.Thrown.of(error))
        context.calling = ()
        context.receipts.clear()
        for stream in (sys.stdout, sys.stderr):  # Or a later kill would lose what was printed.
            with contextlib.suppress(Exception):
                stream.flush()
        pipe.send(answer)


def _call(
    chain: Callable[[Any], object], call: protocol.CallRequest, parent: Parent, *, batch: bool
) -> bytes:
    events = [
        Event(topic, data, Delivery(NOWHERE, 0, message, redelivered, retained), serial, parent)
        for topic, data, message, redelivered, retained, serial in call.events
    ]
    parent.context.calling = tuple(event._serial for event in events)
    with _traced(call.carrier):
        value = chain(events if batch else events[0])
    done = protocol.Done(
        value if not batch and events[0].reply_to else None, parent.pending_publishes()
    )
    try:
        return protocol.pack(done)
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


def as_plain(handler: Function, middleware: Sequence[Callable[..., Any]]) -> Function:
    """A handler and its middleware as one plain function. Each layer gets a `call_next` of its
    kind.
    """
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
    return LoopThread().caller.loop


class Parent:
    """The parent, as the worker sees it: it takes publishes and settlements from any thread.

    A request returns once the parent has acted, so their order holds.
    """

    def __init__(self, pipe: protocol.Pipe, pid: int) -> None:
        self.context = HandlerContext(None)
        self._pipe = pipe
        self._pid = pid
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._asked: dict[int, ValuePromise[Exception | None]] = {}
        self._pending: dict[int, Promise] = {}
        self._relayed: WeakKeyDictionary[Promise, int] = WeakKeyDictionary()
        self._names: WeakKeyDictionary[RelayingBus, protocol.BusName] = WeakKeyDictionary()
        threading.Thread(target=self._listen, name="Parent", daemon=True).start()

    def publish(self, bus: RelayingBus, event: RelayedEvent, receipt: Promise) -> None:
        """Have the parent publish an event, as `ParentProcess.publish` says."""
        if bus not in self._names:
            self._names[bus] = protocol.name_of(bus)
        number = self._relayed[receipt] = next(self._numbers)
        self._pending[number] = receipt
        try:
            self._ask(number, protocol.PublishRequest(self._names[bus], event))
        except BaseException:
            self._pending.pop(number, None)
            raise

    def decide(self, decision: Decided) -> None:
        """Have the parent settle an event."""
        pending = self.pending_publishes() if decision.serial in self.context.calling else ()
        self._ask(next(self._numbers), protocol.SettleRequest(decision, pending))

    def pending_publishes(self) -> tuple[int, ...]:
        """What the parent must see safe. Publishes on a bus that runs here are waited for now."""
        numbers = []
        for receipt in self.context.pending_publishes():
            if (number := self._relayed.get(receipt)) is None:
                receipt.wait()
            else:
                numbers.append(number)
        return tuple(numbers)

    def _ask(self, number: int, request: protocol.PublishRequest | protocol.SettleRequest) -> None:
        try:
            frame = number.to_bytes(8) + protocol.pack(request)
        except Exception as error:
            raise EncodeError(f"The data cannot be pickled for the parent: {error}") from error
        answer = self._asked[number] = ValuePromise()
        with self._lock:
            self._pipe.send(frame)
        promises.wait(answer, None)
        if answer.value is not None:
            raise answer.value

    def _listen(self) -> None:
        # A fork of the parent may keep the pipes open after the parent has gone.
        with contextlib.suppress(EOFError):
            while os.getppid() == self._pid:
                match protocol.unpack(self._pipe.receive()) if self._pipe.wait(1) else None:
                    case protocol.Answer(number, error):
                        self._asked.pop(number).fulfil(error)
                    case protocol.Resolved(number, failure):
                        promises.resolve(self._pending.pop(number, Promise()), failure or True)
        os.killpg(0, signal.SIGKILL)


class Loader:
    """Unpickles in a child. The parent's script runs only if something refers to it."""

    def __init__(self, setup: protocol.Setup) -> None:
        self._files = dict(setup.files)

    def load(self, frame: bytes) -> Any:
        """What the parent has packed."""
        return _FromParent(frame, self._import).load()

    def _import(self, name: str) -> None:
        if name in sys.modules and name not in self._files:
            return
        file = self._files.pop(name, None)
        with _importing_handler():
            if name == "__main__" and file is not None:
                _execute((protocol.CHILD_MAIN, name), *file)
                return
            try:
                importlib.import_module(name)
            except ModuleNotFoundError as error:
                if file is None or not f"{name}.".startswith(f"{error.name}."):
                    raise
                _execute((name,), *file)


class _FromParent(pickle.Unpickler):
    def __init__(self, frame: bytes, prepare: Callable[[str], None]) -> None:
        super().__init__(io.BytesIO(frame))
        self._prepare = prepare

    def find_class(self, module: str, name: str) -> Any:
        self._prepare(module)
        found: Any = sys.modules[module]
        for part in name.split("."):
            found = getattr(found, part)
        return found


def _execute(names: Sequence[str], path: str, package: str | None) -> None:
    module = ModuleType(names[0])
    module.__file__, module.__package__ = path, package
    sys.modules.update(dict.fromkeys(names, module))
    with open(path, "rb") as source:
        code = compile(source.read(), path, "exec", dont_inherit=True)
    exec(code, vars(module))


@contextlib.contextmanager
def _importing_handler() -> Iterator[None]:
    ThisProcess.importing_handler = True
    try:
        yield
    finally:
        ThisProcess.importing_handler = False
