"""From a call of `publish` to a producer. All of it runs on the publisher's thread."""

from __future__ import annotations

import itertools
import logging
import os
from sys import modules
from time import time
from typing import TYPE_CHECKING, Any, Protocol

from actors import promise as promises
from actors.values import EMPTY, Failure, Message, ObjectMessage, Outgoing
from eventbus._codecs import REFERENCE, resolve
from eventbus._errors import EncodeError, error_for
from eventbus._handling._context import current
from eventbus._publishing._admission import Admission
from eventbus._publishing._fitting import carrying, detailed, fitted
from eventbus._publishing._receipt import Receipt
from eventbus._publishing._room import Later
from eventbus._publishing._routes import Routes

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    from actors.plan import BrokerClient
    from eventbus._codecs import Codec, Format
    from eventbus._life._engine import Engine
    from eventbus._subscribing._queues import ResolvedQueue

log = logging.getLogger("eventbus")

_BYTES = tuple(f"{byte:02x}" for byte in range(256))


class Sending(Protocol):
    """Telemetry's view of one publish."""

    carrier: dict[str, str]
    """Its context, as headers."""

    def end(self, outcome: object) -> None:
        """With its promise's outcome, or what the call raised. Never blocks or raises."""


class PublishObserver(Protocol):
    """Telemetry's view of a publisher."""

    def begin(self, broker: BrokerClient, outgoing: Outgoing, relayed: bool) -> Sending:
        """An event is about to be checked and sent. Never blocks or raises.

        One that a child process has `relayed` has its caller's context in its headers.
        """


class Publisher:
    """Safe from any thread."""

    def __init__(
        self,
        engine: Engine,
        name: str | None,
        codec: Format,
        max_pending: int,
        know: Callable[[ResolvedQueue], ResolvedQueue],
    ) -> None:
        self._engine = engine
        self._name = name
        self._format = codec
        self.admission = Admission(engine, max_pending)
        self._stored = engine.brokers.stored
        self.routes = Routes(engine.brokers, know)
        self.observer: Callable[[], PublishObserver | None] = lambda: None
        """Gives None while telemetry is off, as it is until OpenTelemetry is imported."""
        self._seed()
        engine.on_fork.append(self._seed)

    def new_id(self) -> str:
        """32 hex digits: random for this bus and process, then a count."""
        return next(self._ids)

    def publish(
        self,
        address: object,
        data: object,
        persist: bool = True,
        headers: Mapping[str, Any] | None = None,
        id: str | None = None,
        correlation_id: str | None = None,
        codec: str | Codec | None = None,
        content_type: str | None = None,
        mandatory: bool = False,
        ttl: float | None = None,
        retain: bool = False,
        timeout: float | None = None,
        reply_to: str | None = None,
    ) -> Receipt:
        """See `Bus.publish`. This is the hottest path of the library."""
        try:
            route = self.routes.known[address]
        except (KeyError, TypeError):
            route = self.routes.find(address)
        form = self._format if codec is None else resolve(codec)
        try:
            if type(data) is dict and (fast := form.fast) is not None:
                body, kind = fast(data), form.content_type
            else:
                body, kind = form.encode(data)
        except EncodeError:
            raise
        except Exception:
            body, kind = form.encode(data)  # It says what is wrong, and where.
        receipt = Receipt()
        receipt.id = own_id = next(self._ids)
        persist = not not persist  # noqa: SIM208 (quicker than a call)
        message = (ObjectMessage if kind is REFERENCE else Message)(
            route.topic, body, kind, own_id, time(), EMPTY, None, reply_to, persist, None, retain
        )
        if not (headers is None and ttl is None and id is correlation_id is content_type is None):
            message = detailed(message, headers, id, correlation_id, content_type, ttl)
            receipt.id = message.id or own_id
        observer = self.observer() if "opentelemetry" in modules else None
        patient = (timeout is None or type(timeout) is Later) and self._engine.running
        plain = patient and observer is None and form.wrap is None
        if plain and (offer := route.offer) is not None and not retain and offer(message):
            receipt._outcome = True
            return receipt
        outgoing = Outgoing(route.target, message, receipt, mandatory, persist and self._stored)
        if observer is not None:
            explicit = id is not None or content_type is not None
            sending = observer.begin(route.brokers[0], outgoing, False)
            self._send_watched(sending, route.brokers, outgoing, form, explicit, timeout)
        elif plain and route.put and route.check and kind is not REFERENCE:
            route.check(outgoing)
            if not route.put(outgoing):
                self.send(route.brokers, outgoing, timeout)
        else:
            explicit = id is not None or content_type is not None
            self._send_any(route.brokers, outgoing, form, explicit, timeout)
        if receipt._outcome is not True:
            self.follow(receipt, route.brokers, persist)
        return receipt

    def send(
        self, brokers: Sequence[BrokerClient], outgoing: Outgoing, timeout: float | None
    ) -> None:
        """Hand an event that is checked and ready to these links, or raise `Full` or `Closed`."""
        self.admission.admit([(broker, outgoing) for broker in brokers], timeout)

    def send_relayed(
        self, brokers: Sequence[BrokerClient], event: Outgoing, timeout: float | None
    ) -> None:
        """As `send`, for what a child process has published. Its span is made here."""
        if "opentelemetry" in modules and (observer := self.observer()) is not None:
            sending = observer.begin(brokers[0], event, True)
            self._send_watched(sending, brokers, event, resolve("bytes"), False, timeout)
        else:
            self.send(brokers, event, timeout)

    def follow(self, receipt: Receipt, brokers: Sequence[BrokerClient], persist: bool) -> None:
        """See to an event that was not safe at once."""
        outcome = receipt._outcome
        if isinstance(outcome, Failure):
            if outcome.kind == "closed":
                raise error_for(outcome)
            if brokers[0].buffer is None:
                log.warning("Event %r was not accepted: %s", receipt.id, outcome.text)
                if (runtime := self._engine.runtime) is not None:
                    runtime.health.turned_down += 1
        handler_context = current.get()
        if handler_context is not None and handler_context.calling and persist:
            handler_context.receipts.append(receipt)

    def _send_any(
        self,
        brokers: Sequence[BrokerClient],
        outgoing: Outgoing,
        form: Format,
        explicit: bool,
        timeout: float | None,
    ) -> None:
        self.admission.admit(
            [(broker, fitted(self._name, broker, outgoing, form, explicit)) for broker in brokers],
            timeout,
        )

    def _send_watched(
        self,
        sending: Sending,
        brokers: Sequence[BrokerClient],
        outgoing: Outgoing,
        form: Format,
        explicit: bool,
        timeout: float | None,
    ) -> None:
        promise = outgoing.promise
        try:
            copies = [
                (broker, carrying(self._name, sending.carrier, broker, outgoing, form, explicit))
                for broker in brokers
            ]
            self.admission.admit(copies, timeout)
        except BaseException as error:
            sending.end(error)
            raise
        if promise._outcome is not None:
            sending.end(promise._outcome)
        elif type(timeout) is Later:
            promises.when_resolved(promise, lambda: sending.end(timeout.error or promise._outcome))
        else:
            promises.when_resolved(promise, lambda: sending.end(promise._outcome))

    def _seed(self) -> None:
        # All in C, so that threads need no lock. Formatting a number takes twice as long.
        self._ids = map("".join, itertools.product([os.urandom(10).hex()], *[_BYTES] * 6))
