"""Requests and their replies: answering one, sending one, and the queues that replies come by."""

import contextlib
import itertools
import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from time import time
from typing import Any, NamedTuple

from actors import promise as promises
from actors.log import log_event
from actors.messages import Succeeded
from actors.model import (
    EMPTY,
    DeadLetterCause,
    Delivery,
    Message,
    ObjectMessage,
    Outgoing,
    QueueSpec,
    ToReply,
)
from actors.plan import ConsumerSpec, Policy, SubscriptionSpec
from actors.ports import UNBOUNDED, BrokerClient
from actors.promise import Deadline, Promise
from actors.subscription.control import Executor, InvokerPort, Lease, SubscriptionControl
from actors.supervision import Ref
from actors.supervision._clock import monotonic
from eventbus import _validation as checks
from eventbus._addresses import addressed, key_of
from eventbus._codecs import REFERENCE, resolve
from eventbus._context import check_may_wait_for, current, overfilled, parent_process
from eventbus._errors import Closed, ConfigError, Full, RemoteError, error_for, raise_problems
from eventbus._event import Event, Receipt
from eventbus._executors.decode import Decoding, EventDecoder
from eventbus._headers import freeze
from eventbus._options import LONGEST_DELAY, PublishOptions
from eventbus._runtime import Core

ERROR_HEADER = "eventbus-error"
_WINDOW = 1000
_SHORTEST_TTL = 1e-6
_CACHED_DECODERS = 256
_STOPPED = "The bus stopped before the request was answered."


class Responder:
    """The `Replier` of one bus. Each reply goes back by the broker that its request came by."""

    def __init__(self, core: Core) -> None:
        self._runtime = core.runtime
        self._publisher = core.publisher

    def reply(self, request: Delivery, value: object) -> None:
        sent = self._send(request, value, EMPTY)
        if (context := current.get()) is not None:
            # The request is acked once its reply is out, even if that fails: nobody may be waiting.
            context.receipts.append(out := Receipt())
            promises.when_resolved(sent, lambda: promises.resolve(out))

    def reply_error(self, request: Delivery, text: str) -> None:
        line = "".join(c if c.isprintable() else " " for c in text[:1000])
        try:
            self._send(request, line, freeze({ERROR_HEADER: line}))
        except Exception as error:
            asked, text = request.message, "The error of request %r could not be sent back"
            log_event(logging.ERROR, asked, None, text, asked.id, error=error)

    def _broker_of(self, request: Delivery) -> BrokerClient:
        brokers, origin = self._runtime.brokers, request.origin
        broker = self._runtime.client(origin.broker)
        if broker is not None and not broker.in_process:
            return broker
        # A retry may come from the store, where a connector's queues have its name as a prefix.
        prefix, slash, _ = origin.queue.name.partition("/") if origin.queue else ("", "", "")
        if slash and (connector := brokers.connectors.get(prefix)) is not None:
            return connector.broker
        return broker if broker is not None and brokers.main[0].in_process else brokers.main[0]

    def _send(self, request: Delivery, value: object, headers: Any) -> Promise:
        asked, form, broker = request.message, self._runtime.codec, self._broker_of(request)
        if headers is not EMPTY and form.wrap is None:
            form = resolve("json")
        body, kind = form.encode(value)
        make, id = ObjectMessage if kind is REFERENCE else Message, self._publisher.new_id()
        message = make(
            "", body, kind, id, time(), headers, asked.correlation_id or asked.id, None, False
        )
        outgoing = Outgoing(ToReply(asked.reply_to or ""), message, Promise())
        broker.producer.put(self._publisher.adapt_for_broker(broker, outgoing, form), UNBOUNDED)
        return outgoing.promise


class ReplyQueue(NamedTuple):
    """The queue that receives this bus's replies on one broker."""

    broker: str
    address: str
    key: str
    """The key of its subscription in the Plan."""
    ended: Promise


class PendingRequest(NamedTuple):
    """A request that has been sent. Cancel its future to stop waiting."""

    reply: Future[Delivery]
    decoder: EventDecoder
    queues: list[ReplyQueue]
    failures: dict[str, BaseException]
    """The error of each broker that is known to bring no reply."""

    def result(self) -> Any:
        """Decode the reply, which has come, on the caller's thread. Raises if it is an error."""
        delivery = self.reply.result()
        if (text := delivery.message.headers.get(ERROR_HEADER)) is not None:
            raise RemoteError(str(text))
        if delivery.message.expires is not None:
            delivery = delivery._replace(message=delivery.message._replace(expires=None))
        event = delivery.cause or self.decoder.event(0, delivery, None)
        if isinstance(event, Event):
            return event.data
        raise RemoteError(f"The answer cannot be read: {event and event.error}")


class _ReplyHandler(InvokerPort, Executor):
    """Hands replies to requesters on the Subscription's thread: too quick to need a Worker."""

    def __init__(self, received: Callable[[Delivery], None]) -> None:
        self._received = received

    def executor(self, control: SubscriptionControl, parent: Ref) -> Executor:
        return self

    def run(self, lease: Lease) -> None:
        began = monotonic()
        for serial, delivery in lease.take(every=True):
            self._received(delivery)
            lease.control.mailbox.append(Succeeded(serial))
        lease.finish(monotonic() - began)

    def gave_up(self, delivery: Delivery, cause: DeadLetterCause) -> None:
        self._received(delivery._replace(cause=cause))


class Requester:
    """Sends requests, and matches replies to them by correlation id. Thread-safe."""

    def __init__(self, core: Core) -> None:
        self.waiting: dict[str, PendingRequest] = {}
        self._runtime = core.runtime
        self._publisher = core.publisher
        self._queues: dict[str, ReplyQueue] = {}
        """Each broker's reply queue, opened by its first request and ended when the bus stops."""
        self._token: str | None = None
        """Part of each reply address: new for each run, so that forks of a bus never share one."""
        self._numbers = itertools.count(1)
        self._decoders: dict[object, EventDecoder] = {}
        core.runtime.on_stopped.append(self._stopped)

    def request(
        self,
        address: object,
        data: object,
        timeout: float | None,
        headers: Mapping[str, Any] | None,
        reply_type: object,
    ) -> Any:
        """Send a request, and block until its reply comes."""
        deadline = self.deadline(timeout)
        pending = self.send(address, data, deadline, headers, reply_type, wait_for_room=True)
        try:
            pending.reply.exception(deadline.left())
        except TimeoutError:
            raise self.timed_out(address, data, deadline) from None
        finally:
            pending.reply.cancel()
        return pending.result()

    def deadline(self, timeout: float | None) -> Deadline:
        """Check a request's timeout, and return its deadline. Raises `ConfigError`."""
        if timeout is not None:
            raise_problems(checks.number("timeout", timeout))
        return Deadline(checks.seconds(timeout))

    def send(
        self,
        address: object,
        data: object,
        deadline: Deadline,
        headers: Mapping[str, Any] | None,
        reply_type: object,
        *,
        wait_for_room: bool,
    ) -> PendingRequest:
        """Publish a request. If there is no room for it, its reply fails with `Full`."""
        key, (address, data) = key_of(address, data), addressed(address, data)
        self._check_started()
        route, decoder = self._publisher.route(address), self._decoder(reply_type)
        check_may_wait_for(route.brokers, "A request")
        queues, token = self._reply_queues(route.brokers), self._publisher.new_id()
        pending = self.waiting[token] = PendingRequest(Future(), decoder, queues, {})
        pending.reply.add_done_callback(lambda _: self.waiting.pop(token, None))
        alone = len(queues) == 1
        try:
            # Each broker has its own reply address. The id tells handlers that it is one event.
            for broker, queue in zip(route.brokers, queues, strict=True):
                if promises.outcome(queue.ended):  # It ended before this request was in `waiting`.
                    self._queue_ended(queue)
                    continue
                # It must expire when its caller gives up, however long it took to get here.
                left = max(deadline.left(), _SHORTEST_TTL)
                room_timeout = None if deadline.timeout == math.inf else left
                options = PublishOptions(
                    persist=False,
                    headers=headers,
                    id=token,
                    correlation_id=token,
                    mandatory=True,
                    ttl=None if left > LONGEST_DELAY else left,
                    timeout=room_timeout if wait_for_room and alone else 0,
                    key=key,
                    reply_to=queue.address,
                )
                try:
                    to = address if alone else route._replace(brokers=(broker,))
                    self._follow(token, broker.name, self._publisher.publish(to, data, options))
                except Full as error:
                    self._failed_on(token, broker.name, error)
        except BaseException:
            pending.reply.cancel()
            raise
        return pending

    def timed_out(self, address: object, data: object, deadline: Deadline) -> TimeoutError:
        """The error for a request that nobody answered, with the cause if one is known."""
        health, (address, _) = self._runtime.health, addressed(address, data)
        unready = health.unready.copy().values() if health else ()
        cause = next((one.message for one in unready if not one.starting), None)
        hint = f"The bus is not ready: {cause}" if cause else "Its handler is slow, busy or away."
        if overfilled.get() is not None and not cause:
            hint += " If a coroutine made this call without await, it blocked the loop meanwhile."
        return TimeoutError(
            f"The request to {address!r} has no answer after {deadline.timeout:g} s. {hint}"
        )

    def _check_started(self) -> None:
        if not self._runtime.running and parent_process() is not None:
            raise ConfigError(
                "A handler with processes=True cannot make a request through its parent's bus. "
                "Use threads, or start another Bus in the child."
            )
        if not self._runtime.in_own_handler():
            self._runtime.check_open()
        self._runtime.started()

    def _reply_queues(self, brokers: Sequence[BrokerClient]) -> list[ReplyQueue]:
        # Under the lock, or a queue could be opened on a connector that `configure` is removing.
        with self._runtime.lock:
            self._runtime.started()
            for broker in brokers:
                if not broker.in_process and broker.name not in self._runtime.brokers.settings:
                    raise ConfigError(f"The connector {broker.name!r} was removed. Add it again.")
            return [self._reply_queue(broker) for broker in brokers]

    def _reply_queue(self, broker: BrokerClient) -> ReplyQueue:
        """Find or open a broker's reply queue. Later publishes there wait until it is bound."""
        runtime, token = self._runtime, self._token or os.urandom(16).hex()
        self._token, address = token, broker.transport.reply_address(token)
        known = self._queues.get(broker.name)
        if known is not None and known.key in runtime.plan.subscriptions:
            if known.address == address:
                return known
            runtime.remove_subscription(known.key)  # The connector has moved to another protocol.
        queue, key = (
            QueueSpec("replies", address, prefetch=_WINDOW),
            f"$replies{next(self._numbers)}",
        )
        raise_problems(broker.transport.queue_problems(queue))
        consumer = ConsumerSpec(f"{key}/{broker.name}", broker.name, queue)
        spec = SubscriptionSpec(key, "replies", (consumer,), "replies", Policy(prefetch=_WINDOW))
        control = SubscriptionControl(spec, _ReplyHandler(self._received), workers=1)
        runtime.set_subscription(spec, control)
        opened = self._queues[broker.name] = ReplyQueue(broker.name, address, key, control.drained)
        promises.when_resolved(opened.ended, lambda: self._queue_ended(opened))
        return opened

    def _decoder(self, reply_type: object) -> EventDecoder:
        with contextlib.suppress(KeyError, TypeError):
            return self._decoders[reply_type]
        decoder = EventDecoder(Decoding(known=(self._runtime.codec,), data_type=reply_type))
        if len(self._decoders) < _CACHED_DECODERS:
            with contextlib.suppress(TypeError):
                self._decoders[reply_type] = decoder
        return decoder

    def _follow(self, token: str, broker: str, receipt: Receipt) -> None:
        def resolved() -> None:
            # A request in flight when the connection broke may have arrived, and be answered.
            if (failure := promises.failure(receipt)) and failure.kind not in ("lost", "expired"):
                self._failed_on(token, broker, error_for(failure))

        promises.when_resolved(receipt, resolved)

    def _received(self, delivery: Delivery) -> None:
        """Resolve the request that a reply is for, if any. Runs on the replies' Subscription."""
        if (pending := self.waiting.get(delivery.message.correlation_id or "")) is not None:
            with contextlib.suppress(InvalidStateError):  # Cancelled, or another came first.
                pending.reply.set_result(delivery)

    def _failed_on(self, token: str, broker: str, error: BaseException) -> None:
        if (pending := self.waiting.get(token)) is not None:
            pending.failures.setdefault(broker, error)
            if len(pending.failures) == len(pending.queues):
                _fail(pending, next(iter(pending.failures.values())))

    def _queue_ended(self, queue: ReplyQueue) -> None:
        text = _STOPPED
        if self._runtime.running:
            text = (
                f"The connector {queue.broker!r} was removed, or moved to another protocol, "
                "before the request was answered."
            )
        for token, pending in self.waiting.copy().items():
            if queue in pending.queues:
                self._failed_on(token, queue.broker, Closed(text))

    def _stopped(self) -> None:
        self._token = None
        for pending in self.waiting.copy().values():
            _fail(pending, Closed(_STOPPED))


def _fail(pending: PendingRequest, error: BaseException) -> None:
    with contextlib.suppress(InvalidStateError):
        pending.reply.set_exception(error)
