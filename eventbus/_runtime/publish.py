"""From a call of `publish` to a producer. All of it runs on the publisher's thread."""

from __future__ import annotations

import itertools
import logging
import os
from functools import partial
from sys import modules
from time import monotonic, time
from typing import TYPE_CHECKING, Any, Protocol

from actors import promise as promises
from actors.model import (
    EMPTY,
    TOPIC,
    Failure,
    Message,
    ObjectMessage,
    Outgoing,
    ToExchange,
    ToQueue,
    Value,
)
from eventbus import _validation as checks
from eventbus._addresses import GLOBAL_DLQ, Exchange, Queue
from eventbus._codecs import REFERENCE, resolve
from eventbus._context import current
from eventbus._errors import ConfigError, EncodeError, error_for, raise_problems
from eventbus._headers import check_text, freeze
from eventbus._runtime.backpressure import Admission, Later
from eventbus._runtime.brokers import adapter, is_system
from eventbus._runtime.queues import resolve_queue
from eventbus._topics import parse_topic
from eventbus._validation import seconds
from eventbus.transports.memory._publisher import MemoryProducer

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    from actors.model import Target
    from actors.plan import BrokerClient
    from eventbus._codecs import Codec, Format
    from eventbus._runtime.brokers import BrokerRegistry
    from eventbus._runtime.lifecycle import Engine
    from eventbus._runtime.queues import ResolvedQueue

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


class Receipt(promises.Promise):
    """Tells when a published event is safe."""

    id: str
    """The event's id."""
    _told = False
    """Whether a caller has been given its failure, and so answers for it."""

    @property
    def done(self) -> bool:
        """Whether `wait` would return, or raise its failure, at once."""
        return self._outcome is not None

    def wait(self, timeout: float | None = None) -> None:
        """Return once the event is confirmed by the broker, or committed to the store.

        Raises `Refused`, `Unroutable`, `StoreError`, or `Closed` if the bus stopped first. After
        `TimeoutError` the event may still go out.
        """
        outcome = self._outcome or promises.wait(self, seconds(timeout))
        if outcome is None:
            raise TimeoutError(
                f"Event {self.id!r} is not safe after {timeout:g} s, and may still go out. "
                "bus.status() says what it waits for."
            )
        if isinstance(outcome, Failure):
            self._told = True
            raise error_for(outcome)

    def __repr__(self) -> str:
        outcome = self._outcome
        state = outcome.kind if isinstance(outcome, Failure) else "safe" if outcome else "pending"
        return f"<Receipt {self.id!r} {state}>"


_MOST = 4096


class Route(Value, frozen=True):
    """An address, resolved."""

    target: Target
    topic: str
    brokers: tuple[BrokerClient, ...]
    check: Callable[[Outgoing], None] | None = None
    """With `put`, the short way, for one link that takes a message as it is."""
    put: Callable[[Outgoing], bool] | None = None
    offer: Callable[[Message], bool] | None = None
    """A shorter way yet, for a topic in this process."""


class Routes:
    """Safe from any thread."""

    def __init__(
        self, brokers: BrokerRegistry, know: Callable[[ResolvedQueue], ResolvedQueue]
    ) -> None:
        self.known: dict[object, Route] = {}
        """Recent answers of `find`. It is emptied and never replaced."""
        self._brokers = brokers
        self._know = know

    def find(self, address: object) -> Route:
        """Raises `ConfigError`."""
        if isinstance(address, Route):  # A request goes to each of several brokers by itself.
            return address
        if isinstance(address, str | Queue | Exchange) and (route := self.known.get(address)):
            return route
        target, topic, where = self._locate(address)
        route, producer = Route(target, topic, where), where[0].producer
        if len(where) == 1 and adapter(where[0]).carries_properties:
            offer = (
                producer.offer if target is TOPIC and isinstance(producer, MemoryProducer) else None
            )
            route = route._replace(check=adapter(where[0]).check, put=producer.put, offer=offer)
        if len(self.known) >= _MOST:
            self.known.clear()
        self.known[address] = route
        return route

    def forget(self) -> None:
        """Connectors or queues have changed, and an address may mean something else now."""
        self.known.clear()

    def _locate(self, address: object) -> tuple[Target, str, tuple[BrokerClient, ...]]:
        if isinstance(address, Queue):
            where, queue = self._know(resolve_queue(address, self._brokers))
            raise_problems(p for broker in where for p in adapter(broker).queue_problems(queue))
            return ToQueue(queue), queue.name, where
        if isinstance(address, Exchange):
            where, name = self._brokers.locate(address.name)
            if address.match:
                raise ConfigError("match is for subscribing. To publish, give headers= instead.")
            return ToExchange(name, address.type), address.key, where
        if not isinstance(address, str) or address == GLOBAL_DLQ:
            raise ConfigError(
                "The address to publish to must be a topic such as 'orders.created', a Queue or "
                f"an Exchange, and is {address!r}."
            )
        where, rest = self._brokers.locate(address)
        if is_system(topic := parse_topic(rest)):
            raise ConfigError(f"The topic {address!r} is the bus's own. Choose another.")
        return TOPIC, topic, where


_LONGEST_TTL = 30 * 86_400


def _with_context(message: Message, carrier: dict[str, str]) -> Message:
    """Headers that a handler passes on hold the context of the event before, which gives way."""
    if message.headers is not EMPTY:
        stale = {*carrier, "tracestate"} if "traceparent" in carrier else carrier
        carrier = {k: v for k, v in message.headers.items() if k.lower() not in stale} | carrier
    return message._replace(headers=freeze(carrier))


def detailed(
    message: Message,
    headers: Mapping[str, Any] | None,
    id: str | None,
    correlation_id: str | None,
    content_type: str | None,
    ttl: float | None,
) -> Message:
    """The message with these arguments of `publish`, checked."""
    kind, expires = message.content_type, None
    if ttl is not None:
        raise_problems(checks.number("ttl", ttl))
        if ttl > _LONGEST_TTL:
            raise ConfigError(f"ttl is at most 30 days: {_LONGEST_TTL:,} seconds.")
        expires = monotonic() + ttl
    if content_type is not None and kind is not REFERENCE:
        kind = check_text("content_type", content_type)
    id = message.id if id is None else check_text("id", id)
    if correlation_id is not None:
        correlation_id = check_text("correlation_id", correlation_id)
    return message._replace(
        content_type=kind,
        id=id,
        headers=freeze(headers),
        correlation_id=correlation_id,
        expires=expires,
    )


def carrying(
    name: str | None,
    carrier: dict[str, str],
    broker: BrokerClient,
    outgoing: Outgoing,
    form: Format,
    explicit: bool,
) -> Outgoing:
    """As `fitted`, with as much of a trace's context as there is room for."""
    while carrier and (form.wrap is not None or adapter(broker).carries_properties):
        try:
            traced = outgoing._replace(message=_with_context(outgoing.message, carrier))
            return fitted(name, broker, traced, form, explicit)
        except Exception:
            lighter = {name: value for name, value in carrier.items() if name != "baggage"}
            carrier = lighter if lighter != carrier else {}
    return fitted(name, broker, outgoing, form, explicit)


def fitted(
    name: str | None, broker: BrokerClient, outgoing: Outgoing, form: Format, explicit: bool
) -> Outgoing:
    """The event as one link can carry it. Raises if it cannot."""
    transport, message = adapter(broker), outgoing.message
    if form.content_type is REFERENCE and broker.buffer is not None:
        raise ConfigError(
            "The reference codec hands over the object itself, so it works in this process "
            "only. On a broker, use codec='json'."
        )
    if form.wrap is not None:
        message = form.wrap(message, name)
        if not transport.carries_properties:
            message = message._replace(headers=EMPTY, correlation_id=None, reply_to=None)
        outgoing = outgoing._replace(message=message)
    elif explicit and not transport.carries_properties:
        raise ConfigError(
            "MQTT 3.1.1 cannot carry an id or a content type. Use mqtt_version='5', or "
            "codec='cloudevents', which puts them in the body."
        )
    transport.check(outgoing)
    return outgoing


def with_the_rest(
    first: ConfigError,
    texts: Mapping[str, object],
    codec: str | Codec | None,
    ttl: float | None,
    timeout: float | None,
) -> ConfigError:
    """One error for `first` and all else that is wrong with these arguments."""
    problems = [*first.problems, *checks.caught(partial(checks.seconds, timeout))]
    if codec is not None:
        problems += checks.caught(partial(resolve, codec))
    if ttl is not None:
        problems += checks.number("ttl", ttl)
    for field, text in texts.items():
        if text is not None:
            problems += checks.caught(partial(check_text, field, text))
    return ConfigError(*dict.fromkeys(problems))
