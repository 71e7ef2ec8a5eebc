"""The parent, as a child sees it: it takes the child's publishes and settlements."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import threading
from typing import TYPE_CHECKING, cast
from weakref import WeakKeyDictionary

from actors import promise as promises
from actors.promise import Promise
from eventbus._brokers._links import adapter
from eventbus._errors import EncodeError
from eventbus._handling._context import HandlerContext
from eventbus._handling._processes._buses import name_of
from eventbus._handling._processes._pipe import (
    Answer,
    BusName,
    PublishRequest,
    Resolved,
    Settle,
    pack,
    unpack,
)
from eventbus._publishing._room import Later

if TYPE_CHECKING:
    from actors.control import SubscriptionControl
    from actors.messages import Decided
    from actors.plan import BrokerClient
    from actors.values import Outgoing
    from eventbus._handling._processes._pipe import Pipe
    from eventbus._life._engine import Engine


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
