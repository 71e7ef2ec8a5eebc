"""From a call of `publish` to a broker's producer, all on the caller's thread.

An event is first prepared: its address is resolved and its data encoded. It is then sent, by the
fast route if it can be handed over as it is, and otherwise by the general one.
"""

import contextlib
import itertools
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from sys import modules
from time import time
from typing import Any, cast

from actors import promise as promises
from actors.log import in_log_handler, log_event
from actors.model import (
    EMPTY,
    NO_PROPERTIES,
    TOPIC,
    Delayed,
    Message,
    ObjectMessage,
    Outgoing,
    Target,
    ToExchange,
    ToQueue,
    undelayed,
)
from actors.ports import BrokerClient
from actors.supervision._clock import monotonic
from actors.supervision._fork import check_fork, same_process
from actors.supervision._threads import release_if_held
from eventbus import _validation as checks
from eventbus._addresses import GLOBAL_DLQ, KEY_FIELD, Exchange, Queue, addressed, key_of
from eventbus._codecs import REFERENCE, Format, resolve
from eventbus._context import RelayedEvent, ThisProcess, current, parent_process
from eventbus._errors import BusError, ConfigError, EncodeError, error_for, raise_problems
from eventbus._event import Receipt
from eventbus._headers import check_text, freeze
from eventbus._options import LONGEST_DELAY, NO_OPTIONS, PublishOptions
from eventbus._runtime.backpressure import Backpressure, Copy
from eventbus._runtime.brokers import is_system
from eventbus._runtime.hooks import PublishObserver, Route, Timers, TransactionWriter
from eventbus._runtime.queues import QueueRegistry, ResolvedQueue, resolve_queue
from eventbus._runtime.runtime import BusState, Runtime
from eventbus._topics import parse_topic

_BYTES = tuple(f"{byte:02x}" for byte in range(256))
_CACHED_ROUTES = 4096
MOST_TOPICS = 4096
NO_DATABASE = (
    "This bus has no database. Use a postgresql:// or sqlite:// broker, or beside another broker "
    "give Bus(database=URL)."
)


class Publisher:
    """Encodes events on the caller's thread and queues them for each broker. Thread-safe."""

    copier: Callable[[], Callable[[], object]]
    timers: Callable[[], Timers]

    def __init__(self, runtime: Runtime, registry: QueueRegistry, max_pending: int) -> None:
        self.backpressure = Backpressure(runtime, max_pending)
        self.routes: dict[object, Route] = {}
        """The routes of recently used addresses. Clear it when an address may change meaning."""
        self.published: dict[tuple[str, Target], set[str]] = {}
        """The topics published to, up to `MOST_TOPICS`, by the broker's name and the target."""
        self.forwarded_to: set[str] = set()
        """The names of the brokers to which forwarders publish, on topics that are not known."""
        self.transactions: TransactionWriter | None = None
        self.observer: Callable[[], PublishObserver | None] = lambda: None
        """Gives telemetry's observer, or None while it is off, as before OpenTelemetry's import."""
        frames = traceback.walk_stack(sys._getframe()) if ThisProcess.is_worker else ()
        self.modules = tuple(dict.fromkeys(f.f_globals.get("__name__", "") for f, _ in frames))
        self._runtime = runtime
        self._codec = runtime.codec
        self._registry = registry
        self._stored = runtime.brokers.stored
        self._seed()
        runtime.on_fork.append(self._seed)
        registry.on_change.append(self.routes.clear)

    @property
    def was_started(self) -> bool:
        """Whether the bus has ever been started or stopped."""
        return self._runtime.state is not BusState.NEW

    def broker_labels(self) -> tuple[str, ...]:
        """The URLs of the bus's own brokers, without secrets."""
        return self._runtime.brokers.labels()

    def new_id(self) -> str:
        """Make an event id of 32 hex digits: a random prefix per bus and process, then a count."""
        if not same_process[0]:
            check_fork()
        return next(self._ids)

    def publish(self, address: object, data: object, options: PublishOptions) -> Receipt:
        """Prepare an event and send it, blocking while there is no room."""
        try:
            route, message, receipt = self.prepare(address, data, options)
            if self.transactions and self.transactions.publish(route, message, receipt, options):
                return receipt
            if self.send_fast(route, message, receipt, options):
                return receipt
            with self.sending(route, message, receipt, options) as copies:
                if not self.relay(copies, options.timeout):
                    self.backpressure.send(self.route_delayed(copies), options.timeout)
        except BusError:
            raise
        except BaseException:
            while True:  # No call comes before this `try`, so a second Ctrl-C lands inside it.
                try:
                    self.recover()
                    break
                except KeyboardInterrupt:
                    pass
            raise
        return receipt

    def recover(self) -> None:
        """Free the locks and waiters that a publish left when a signal handler raised inside it."""
        runtime = self._runtime
        if runtime.state is BusState.FORKED:
            return
        release_if_held(runtime.lock)
        if (health := runtime.health) is not None:
            release_if_held(health.changed)
        if (store := runtime.store) is not None:
            store.recover()
        for broker in runtime.clients():
            broker.producer.recover()

    def prepare(
        self, address: object, data: object, options: PublishOptions
    ) -> tuple[Route, Message, Receipt]:
        """Resolve the address, encode the data and check the options. This runs for every event."""
        if not same_process[0]:
            check_fork()
        try:
            try:
                route = self.routes[address]
            except (KeyError, TypeError):
                given, (address, data) = address, addressed(address, data)
                route = self.route(address)
                options = _keyed(options, given, data) if isinstance(given, type) else options
            form = self._codec if options.codec is None else resolve(options.codec)
            try:
                if (kind := form.content_type) is REFERENCE:
                    body: Any = data
                elif type(data) is dict and (fast := form.fast) is not None:
                    body = fast(data)
                else:
                    body, kind = form.encode(data)
            except EncodeError:
                raise
            except Exception:
                body, kind = form.encode(data)  # The slow encoder says what is wrong, and where.
            if type(data) is not dict and hasattr(type(data), KEY_FIELD):
                options = _keyed(options, address, data)
            receipt = Receipt()
            receipt.id = id = next(self._ids)
            make = ObjectMessage if kind is REFERENCE else Message
            message = make(route.topic, body, kind, id, time())
            if options is not NO_OPTIONS:
                if options.transaction is not None and self.transactions is None:
                    raise ConfigError(NO_DATABASE)
                message = _with_options(message, options)
                receipt.id = message.id or id
        except ConfigError as error:
            raise ConfigError(*dict.fromkeys((*error.problems, *options.problems()))) from None
        return route, message, receipt

    def repeat(self, message: Message, first: Receipt, id: str) -> tuple[Message, Receipt]:
        """Copy a prepared, unsent message with a new id and receipt. `first` is its old receipt."""
        receipt = Receipt()
        receipt.id = id
        return message._replace(id=id, time=time()), receipt

    def send_fast(
        self, route: Route, message: Message, receipt: Receipt, options: PublishOptions
    ) -> bool:
        """Send by the fast route: one broker with room, no envelope or span. False if it cannot."""
        broker = route.direct
        if broker is None or not self._runtime.running:
            return False
        if options is not NO_OPTIONS and not _allow_fast_route(route, options):
            return False
        if "opentelemetry" in modules and self.observer() is not None:
            return False
        if not message.retain and route.offer(message):
            receipt._outcome = True  # Nobody else has it yet, so it has no callbacks to run.
            return True
        spool = self._stored and message.persist
        outgoing = Outgoing(route.target, message, receipt, options.mandatory, spool)
        broker.transport.check(outgoing)
        if not broker.producer.put(outgoing):
            return False
        if receipt._outcome is not None or current.get() is not None:
            self._track_receipt(route, message, receipt, message.persist)
        return True

    @contextlib.contextmanager
    def sending(
        self, route: Route, message: Message, receipt: Receipt, options: PublishOptions
    ) -> Iterator[list[Copy]]:
        """Send by the general route: yield a copy for each broker, for the block to hand over."""
        spool = message.persist and self._stored
        outgoing = Outgoing(route.target, message, receipt, options.mandatory, spool)
        observer = self.observer() if "opentelemetry" in modules else None
        watch = observer and observer.begin(route.brokers[0], outgoing, options.relayed)
        form = self._codec if options.codec is None else resolve(options.codec)
        explicit = options.id is not None or options.content_type is not None
        carrier = watch.carrier if watch else {}
        try:
            copies = [
                (b, self._traced(b, outgoing, form, explicit, carrier)) for b in route.brokers
            ]
            if options.delayed:
                due = cast(float, message.properties.due)
                later = Delayed(cast(Any, route.target), due, bool(options.replace))
                copies = [(broker, copy._replace(target=later)) for broker, copy in copies]
            yield copies
        except BaseException as error:
            if watch:
                watch.end(error)
            raise
        if watch:
            promises.when_resolved(receipt, lambda: watch.end(receipt._outcome))
        # A worker process says for itself which publishes its ack must wait for.
        self._track_receipt(route, message, receipt, message.persist and not options.relayed)

    def route_delayed(self, copies: list[Copy]) -> list[Copy]:
        """Redirect a delayed event's copies to where they will wait. Others are unchanged."""
        return (
            self.timers().route_delayed(copies) if type(copies[0][1].target) is Delayed else copies
        )

    def cancel(self, id: str) -> bool:
        """Do `Bus.cancel`, outside any transaction."""
        if not self._runtime.running and (parent := parent_process()) is not None:
            return parent.cancel(self, id)
        return self.timers().cancel(id)

    def relay(self, copies: list[Copy], timeout: float | None) -> bool:
        """In a worker process, have the parent publish for a bus that does not run here."""
        if self._runtime.running or (parent := parent_process()) is None:
            return False
        brokers = tuple(broker for broker, _ in copies)
        names = None if brokers == self._runtime.brokers.main else tuple(b.name for b in brokers)
        # The copy for the plainest protocol suits them all.
        _, outgoing = min(copies, key=lambda copy: copy[0].transport.carries_properties)
        event = RelayedEvent(names, outgoing.target, outgoing.message, outgoing.mandatory, timeout)
        parent.publish(self, event, outgoing.promise)
        return True

    def publish_relayed(self, event: RelayedEvent) -> Receipt:
        """In the parent, publish an event of a worker process. Its span is made here."""
        names, given, message, mandatory, timeout = event
        brokers = self._runtime.brokers.main if names is None else tuple(map(self._client, names))
        if isinstance(target := undelayed(given), ToQueue):
            target = ToQueue(self.register_queue(ResolvedQueue(brokers, target.queue)).queue)
        message, receipt = message._replace(headers=message.headers or EMPTY), Receipt()
        receipt.id = message.id or ""
        options = PublishOptions(codec="bytes", mandatory=mandatory, relayed=True)
        if isinstance(given, Delayed):
            options = options._replace(delay=0, replace=given.replace)
            message = message._replace(properties=message.properties._replace(due=given.due))
        with self.sending(Route(target, "", brokers), message, receipt, options) as copies:
            self.backpressure.send(self.route_delayed(copies), timeout)
        return receipt

    def route(self, address: object) -> Route:
        """Resolve an address. Raises `ConfigError`."""
        if isinstance(address, Route):  # A request goes to each of several brokers by itself.
            return address
        if isinstance(address, str | Queue | Exchange) and (route := self.routes.get(address)):
            return route
        route, codec = self._resolve(address), self._runtime.codec
        portable = codec.content_type is not REFERENCE or route.brokers[0].in_process
        if len(route.brokers) == 1 and codec.wrap is None and portable:
            route = route._replace(direct=route.brokers[0])
            if route.target is TOPIC:
                route = route._replace(offer=route.brokers[0].producer.offer)
        for broker in route.brokers:
            topics = self.published.setdefault((broker.name, route.target), set())
            if len(topics) < MOST_TOPICS:
                topics.add(route.topic)
        if len(self.routes) >= _CACHED_ROUTES:
            self.routes.clear()
        self.routes[address] = route
        return route

    def register_queue(self, resolved: ResolvedQueue) -> ResolvedQueue:
        """Register a queue that is published to. Returns it with the limits that this bus knows."""
        if self._runtime.state is BusState.FORKED:
            return resolved
        with self._runtime.lock:
            self._registry.note(
                resolved := self._registry.merge_with_known(resolved, subscribing=False)
            )
            return resolved

    def adapt_for_broker(
        self, broker: BrokerClient, outgoing: Outgoing, form: Format, explicit: bool = False
    ) -> Outgoing:
        """Put an event in the form that one broker can carry. Raises if there is none."""
        transport = broker.transport
        if form.content_type is REFERENCE and not broker.in_process:
            raise ConfigError(
                "The reference codec hands over the object itself, so it works in this process "
                "only. On a broker, use codec='json'."
            )
        if form.wrap is not None:
            message = form.wrap(outgoing.message, self._runtime.name)
            if not transport.carries_properties:
                message = message._replace(
                    headers=EMPTY, correlation_id=None, reply_to=None, properties=NO_PROPERTIES
                )
            outgoing = outgoing._replace(message=message)
        elif explicit and not transport.carries_properties:
            raise ConfigError(
                "MQTT 3.1.1 cannot carry an id or a content type. Use mqtt_version='5', or "
                "codec='cloudevents', which puts them in the body."
            )
        transport.check(outgoing)
        return outgoing

    def _traced(
        self,
        broker: BrokerClient,
        outgoing: Outgoing,
        form: Format,
        explicit: bool,
        carrier: dict[str, str],
    ) -> Outgoing:
        """As `adapt_for_broker`, with as much of a trace's context as there is room for."""
        while carrier and (form.wrap is not None or broker.transport.carries_properties):
            try:
                traced = outgoing._replace(message=_with_context(outgoing.message, carrier))
                return self.adapt_for_broker(broker, traced, form, explicit)
            except Exception:
                lighter = {name: value for name, value in carrier.items() if name != "baggage"}
                carrier = lighter if lighter != carrier else {}
        return self.adapt_for_broker(broker, outgoing, form, explicit)

    def _track_receipt(
        self, route: Route, message: Message, receipt: Receipt, before_ack: bool
    ) -> None:
        """Report an event that failed at once, and have a handler's ack wait for it."""
        if (outcome := receipt._outcome) is True:
            return
        if outcome is not None and outcome.kind == "closed":
            raise error_for(outcome)
        if outcome is not None and route.brokers[0].in_process:
            if not in_log_handler():  # It would publish this record too, without end.
                text = "Event %r was not accepted: %s"
                log_event(logging.WARNING, message, None, text, receipt.id, outcome.text)
            if (health := self._runtime.health) is not None:
                health.count_failed_publish()
        if before_ack and (context := current.get()) is not None and context.calling:
            context.receipts.append(receipt)

    def _resolve(self, address: object) -> Route:
        brokers = self._runtime.brokers
        if isinstance(address, Queue):
            where, queue = resolved = self.register_queue(resolve_queue(address, brokers))
            resolved.check()
            return Route(ToQueue(queue), queue.name, where)
        if isinstance(address, Exchange):
            where, name = brokers.locate(address.name)
            if address.match:
                raise ConfigError("match is for subscribing. To publish, give headers= instead.")
            return Route(ToExchange(name, address.type), address.key, where)
        if not isinstance(address, str) or address == GLOBAL_DLQ:
            raise ConfigError(
                "The address to publish to must be a topic such as 'orders.created', a Queue, an "
                f"Exchange or an instance of a class with a @topic, and is {address!r}. "
                "For a TypedDict, give the class and then the data."
            )
        where, rest = brokers.locate(address)
        if is_system(topic := parse_topic(rest)):
            raise ConfigError(f"The topic {address!r} is the bus's own. Choose another.")
        return Route(TOPIC, topic, where)

    def _client(self, name: str) -> BrokerClient:
        if (client := self._runtime.client(name)) is None:
            raise ConfigError(f"The parent's bus has no connector {name!r}. Add it.")
        return client

    def _seed(self) -> None:
        # All in C, so that threads need no lock. Formatting a count takes twice as long, but
        # `product` is thread-safe only under the GIL.
        prefix = os.urandom(10).hex()
        if promises.FREE_THREADED:
            self._ids = map(f"{prefix}%012x".__mod__, itertools.count())
        else:
            self._ids = map("".join, itertools.product([prefix], *[_BYTES] * 6))


def _allow_fast_route(route: Route, options: PublishOptions) -> bool:
    """Whether the broker can take an event with these options as it is."""
    implicit = options.id is None and options.content_type is None
    carried = implicit or route.brokers[0].transport.carries_properties
    return options.codec is None and carried and not options.delayed


def _keyed(options: PublishOptions, address: object, data: object) -> PublishOptions:
    """The options with the key that the data's class names, unless they have one."""
    key = key_of(address, data) if options.key is None else None
    return options if key is None else options._replace(key=key)


def _with_options(message: Message, options: PublishOptions) -> Message:
    """Check the options of `publish`, and apply them to a message."""
    kind, id, correlation_id, expires = message.content_type, message.id, None, None
    properties, now = options.properties(), message.time or 0.0
    if (due := options.due(now)) is not None:
        properties = properties._replace(due=due)
    if options.ttl is not None:
        raise_problems(checks.number("ttl", options.ttl))
        if options.ttl > LONGEST_DELAY:
            raise ConfigError(f"ttl is at most 30 days: {LONGEST_DELAY:,} seconds.")
        expires = monotonic() + max((due or now) - now, 0) + options.ttl
    if options.content_type is not None and kind is not REFERENCE:
        kind = check_text("content_type", options.content_type)
    if options.id is not None:
        id = check_text("id", options.id)
    if options.correlation_id is not None:
        correlation_id = check_text("correlation_id", options.correlation_id)
    checks.seconds(options.timeout)
    return message._replace(
        content_type=kind,
        id=id,
        headers=freeze(options.headers),
        correlation_id=correlation_id,
        reply_to=options.reply_to,
        persist=bool(options.persist),
        expires=expires,
        retain=options.retain,
        properties=properties,
    )


def _with_context(message: Message, carrier: dict[str, str]) -> Message:
    """Add a trace context to the headers, in place of any that a handler has passed on."""
    if message.headers is not EMPTY:
        stale = {*map(str.lower, carrier), *["tracestate"] * ("traceparent" in carrier)}
        carrier = {k: v for k, v in message.headers.items() if k.lower() not in stale} | carrier
    return message._replace(headers=freeze(carrier))
