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
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from actors import promise as promises
from actors.messages import Decided
from actors.promise import Promise, ValuePromise
from actors.subscription.worker import NoRoom
from actors.supervision._clock import monotonic
from eventbus._context import HandlerContext, RelayedEvent, RelayingBus, ThisProcess, current
from eventbus._errors import Closed, ConfigError, EncodeError
from eventbus._executors.handlers import Composite, functions_of
from eventbus._executors.invoke import describe
from eventbus._executors.loop import LoopThread
from eventbus._executors.middleware import Function, chained, is_async
from eventbus._executors.process import logs, protocol

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


def main(calls_fd: int, requests_fd: int, lifeline: int, permits: int, parent_pid: int) -> None:
    """Serve until the parent hangs up."""
    _ignore_stop_signals()
    _tie_to_parent(lifeline)
    pipes = [protocol.Pipe(socket.socket(fileno=fd)) for fd in (calls_fd, requests_fd)]
    for fd in (calls_fd, requests_fd, lifeline, permits):
        os.set_inheritable(fd, False)
    for pipe in pipes:  # The parent learns of our death when these close.
        os.register_at_fork(after_in_child=pipe.close)
    with contextlib.suppress(EOFError):
        _serve(pipes[0], permits, Parent(pipes[1], parent_pid))


def _ignore_stop_signals() -> None:
    """Ignore SIGINT and SIGTERM, so that only the parent decides when this process ends.

    A service manager may signal every process of a service. The processes that a handler starts get
    the usual behaviour back: `exec` resets a signal that has a handler, and a fork is reset here.
    """
    usual: dict[int, Any] = {
        signal.SIGINT: signal.default_int_handler,
        signal.SIGTERM: signal.SIG_DFL,
    }
    forking = threading.local()

    def ignore(*_: object) -> None:
        pass

    def block() -> None:  # Or a signal that is sent straight after the fork would be ignored.
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, usual)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def reset() -> None:
        for number, handler in usual.items():
            if signal.getsignal(number) is ignore:
                signal.signal(number, handler)
        unblock()

    for number in usual:
        signal.signal(number, ignore)
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=reset)


def _tie_to_parent(lifeline: int) -> None:
    if sys.platform == "linux":
        # The kernel kills our group when the pipe closes, even if a handler never frees the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _serve(pipe: protocol.Pipe, permits: int, parent: Parent) -> None:
    setup = protocol.unpack(pipe.receive())
    sys.argv, loader, context = setup.argv, Loader(setup), parent.context
    ThisProcess.is_worker = True
    records = logs.RecordSender(setup.logging, parent.log)
    try:
        parent.listen()
        chain = _load(loader, setup)
    except BaseException as error:
        pipe.send(protocol.pack(error if isinstance(error, NoRoom) else protocol.Thrown.of(error)))
        return
    current.set(context)
    parent.copy_bus = cache(partial(_copy_of_bus, loader, setup.bus))
    ThisProcess.parent = parent
    pipe.send(protocol.pack(None))
    call, pid = partial(_call, chain, loader, parent, setup), os.getpid()
    while True:
        request: protocol.CallRequest = pickle.loads(pipe.receive())
        pipe.send(b"")
        if request.logging is not None:
            records.follow(request.logging)
        answer, starts = call(request.events, request.carrier), []
        for event in request.following:
            # A fork that returns from the handler comes here too. It ends at the closed pipe.
            if answer is not None or os.getpid() != pid or not _take_permit(permits, request.until):
                break
            starts.append(monotonic())
            answer = call([event], {})
        if request.timed:
            pipe.send(pickle.dumps(starts))
        pipe.send(answer or b"")


def _take_permit(permits: int, until: float | None) -> bool:
    try:
        return (until is None or monotonic() < until) and bool(os.read(permits, 1))
    except BlockingIOError:
        return False


def _load(loader: Loader, setup: protocol.Setup) -> Function:
    """Call the initializer, import the handler, and start the threads that its calls will need."""
    if (initializer := loader.load(setup.initializer)) is not None:
        try:
            with _importing_handler():
                _completed(lambda _: initializer(), None)
        except NoRoom:
            raise
        except BaseException as error:
            raise RuntimeError(f"The initializer raised {describe(error)}") from error
    handler, *middleware = loader.load(setup.callables)
    layers = functions_of(handler, middleware)
    if any(map(is_async, layers)):
        _loop()
    if any(map(is_async, layers[1:])) and not all(map(is_async, layers)):
        try:
            _completed(partial(_awaited, id), None)  # The loop keeps that thread for plain layers.
        except RuntimeError as error:
            raise NoRoom(str(error)) from None
    return as_plain(handler, middleware)


def _copy_of_bus(loader: Loader, copier: bytes | str) -> object:
    if isinstance(copier, str):
        raise ConfigError(
            f"current_bus() needs the bus's codec in the worker process, and it cannot be pickled "
            f"({copier}). {protocol.FIX}"
        )
    return loader.load(copier)()


def _call(
    chain: Function,
    loader: Loader,
    parent: Parent,
    setup: protocol.Setup,
    frames: list[bytes],
    carrier: dict[str, str],
) -> bytes | None:
    """Make one call. Returns a packed `Done` or `Thrown`, unless there is nothing to tell."""
    context = parent.context
    try:
        events = [protocol.event_of(loader.load(one), parent, setup.subscription) for one in frames]
        context.calling = tuple([event._serial for event in events])
        argument = events if setup.batch else events[0]
        value = _traced(chain, argument, carrier) if carrier else chain(argument)
        replies = not setup.batch and events[0].reply_to
        if not (replies or context.receipts):
            return None
        done = protocol.Done(value if replies else None, parent.pending_publishes())
        try:
            return protocol.pack(done)
        except Exception as error:
            raise EncodeError(f"The answer cannot be pickled for the parent: {error}") from error
    except BaseException as error:
        return protocol.pack(protocol.Thrown.of(error))
    finally:
        context.calling = ()
        context.receipts.clear()
        for stream in (sys.stdout, sys.stderr):  # Or a later kill would lose what was printed.
            try:
                stream.flush()
            except Exception:
                pass


def _traced(chain: Function, argument: object, carrier: dict[str, str]) -> object:
    from opentelemetry import context, propagate

    token = context.attach(propagate.extract(carrier))
    try:
        return chain(argument)
    finally:
        context.detach(token)


def as_plain(handler: Function, middleware: Sequence[Callable[..., Any]]) -> Function:
    """Compose a handler and its layers as a plain function. Each gets its kind of `call_next`."""
    if isinstance(handler, Composite):
        handler = handler.blocking(as_plain, partial(_completed, lambda value: value))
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
    if value is None or not inspect.isawaitable(value):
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
    """Await a value fully: an `async def` layer may return the next layer's coroutine unawaited."""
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
    """The event loop, which lasts as long as the process so that a handler can keep its clients."""
    return LoopThread().caller.loop


class Parent:
    """The parent, as the worker sees it: any thread may have it publish, settle or log.

    A request returns once the parent has acted, so their order holds.
    """

    copy_bus: Callable[[], object]

    def __init__(self, pipe: protocol.Pipe, pid: int) -> None:
        self.context = HandlerContext(None)
        self._pipe = pipe
        self._pid = pid
        self._lock = threading.RLock()
        self._numbers = itertools.count()
        self._asked: dict[int, ValuePromise[protocol.Answer]] = {}
        self._pending: dict[int, Promise] = {}
        self._relayed: WeakKeyDictionary[Promise, int] = WeakKeyDictionary()
        self._names: WeakKeyDictionary[RelayingBus, protocol.BusName] = WeakKeyDictionary()
        self._listener = threading.Thread(target=self._listen, name="Parent", daemon=True)
        self._sender: threading.Thread | None = None
        self._own_pid = os.getpid()

    def listen(self) -> None:
        """Start the thread that reads the parent's answers. Raises `NoRoom`."""
        try:
            self._listener.start()
        except RuntimeError as error:
            raise NoRoom(str(error)) from None

    def log(self, request: protocol.LogRequest) -> bool:
        """Have the parent handle a log record. Returns False if it cannot be asked from here."""
        # A signal handler or a finaliser may log on a thread that the answer depends on.
        needed = threading.current_thread() in (self._listener, self._sender)
        if needed or sys.is_finalizing() or not self._listener.is_alive():
            return False
        self._ask(next(self._numbers), request)
        return True

    def publish(self, bus: RelayingBus, event: RelayedEvent, receipt: Promise) -> None:
        """Have the parent publish an event, as `ParentProcess.publish` says."""
        number = self._relayed[receipt] = next(self._numbers)
        self._pending[number] = receipt
        try:
            self._ask(number, protocol.PublishRequest(self._name_of(bus), event))
        except BaseException:
            self._pending.pop(number, None)
            raise

    def cancel(self, bus: RelayingBus, id: str) -> bool:
        """Have the parent cancel delayed events."""
        return self._ask(next(self._numbers), protocol.CancelRequest(self._name_of(bus), id))

    def decide(self, decision: Decided) -> None:
        """Have the parent settle an event."""
        pending = self.pending_publishes() if decision.serial in self.context.calling else ()
        self._ask(next(self._numbers), protocol.SettleRequest(decision, pending))

    def pending_publishes(self) -> tuple[int, ...]:
        """The numbers of the relayed publishes that must be safe before the parent acks.

        Publishes on a bus that runs in this process are waited for here.
        """
        numbers = []
        for receipt in self.context.pending_publishes():
            if (number := self._relayed.get(receipt)) is None:
                receipt.wait()
            else:
                numbers.append(number)
        return tuple(numbers)

    def _name_of(self, bus: RelayingBus) -> protocol.BusName:
        if bus not in self._names:
            self._names[bus] = protocol.name_of(bus)
        return self._names[bus]

    def _ask(self, number: int, request: object) -> bool:
        if os.getpid() != self._own_pid:
            raise Closed("A fork of a worker process cannot use the bus. Do that in the handler.")
        try:
            frame = number.to_bytes(8) + protocol.pack(request)
        except Exception as error:
            raise EncodeError(f"The data cannot be pickled for the parent: {error}") from error
        answer = self._asked[number] = ValuePromise()
        with self._lock:
            self._sender = threading.current_thread()
            try:
                self._pipe.send(frame)
            finally:
                self._sender = None
        promises.wait(answer, None)
        if answer.value.error is not None:
            raise answer.value.error
        return answer.value.cancelled

    def _listen(self) -> None:
        # A fork of the parent may keep the pipes open after the parent has gone.
        with contextlib.suppress(EOFError):
            while os.getppid() == self._pid:
                match protocol.unpack(self._pipe.receive()) if self._pipe.wait(1) else None:
                    case protocol.Answer(number) as answer:
                        self._asked.pop(number).fulfil(answer)
                    case protocol.Resolved(number, failure):
                        promises.resolve(self._pending.pop(number, Promise()), failure or True)
        os.killpg(0, signal.SIGKILL)


class Loader:
    """Unpickles in a child. The parent's script runs only if something refers to it."""

    def __init__(self, setup: protocol.Setup) -> None:
        self._files = dict(setup.files)

    def load(self, frame: bytes) -> Any:
        """Unpickle a frame from the parent, importing the modules that it names."""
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
    if package and (stem := Path(path).stem) not in ("__main__", "__init__"):
        # `multiprocessing` imports it by this name, so that its relative imports work.
        module.__spec__ = ModuleSpec(f"{package}.{stem}", None, origin=path)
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
