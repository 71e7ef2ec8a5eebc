"""A running forwarder: it publishes a copy of each event, and then acks the original."""

import logging
import threading
import zlib
from collections.abc import Sequence
from functools import lru_cache, partial
from time import time
from typing import Any, TypeAlias

from pyrsistent.typing import PMap

from actors import promise as promises
from actors.cloudevents import binary_attributes
from actors.headers import PATH
from actors.health import BrokerKeys
from actors.log import WarningLimiter
from actors.messages import PublishConfirmed
from actors.model import (
    EMPTY,
    NO_PROPERTIES,
    TOPIC,
    DeadLetterCause,
    Delivery,
    Message,
    Outgoing,
    Target,
    ToQueue,
)
from actors.plan import Policy
from actors.ports import UNBOUNDED, BrokerClient
from actors.promise import Promise
from actors.publisher.buffer import CopyPromise
from actors.subscription.control import Executor, Lease, SubscriptionControl
from actors.subscription.worker import Runner, WorkerExecutor
from actors.supervision import Backoff, Ref
from actors.supervision._clock import monotonic
from eventbus._codecs import REFERENCE
from eventbus._context import HandlerContext
from eventbus._errors import BusError
from eventbus._event import Event, Receipt, Settler
from eventbus._executors.invoke import Invoker
from eventbus._options import Batch, SubscribeOptions
from eventbus._runtime import Core
from eventbus._runtime.runtime import BusState, Runtime
from eventbus._status import Forwarding
from eventbus._topics import MAX_BYTES, matches
from eventbus.bridges import Forwarder
from eventbus.bridges._resender import Resender
from eventbus.bridges._rules import Exposure, ResolvedForwarder, reports_unroutable

log = logging.getLogger("eventbus")

_MAX_HOPS = 16
# These waits are too short to be parked, so a forwarder declares no retry queues on any broker.
_POLICY = Policy(attempts=5, backoff=Backoff(0.2, 0.48, 2.0), refusal="refused")
_WINDOW = 1000
_ROOM_WAIT = 0.1
_CACHED_TOPICS = 4096
_SHEDS = 11
"""How many calls of `shed` empty a publish buffer. Each drops a tenth of its capacity."""
_NO_ROOM = (
    "Its target is full, so events wait at the source. Consume that queue, or raise the limit that "
    "it has reached: its own, the store's max_bytes or max_pending."
)
_BODIES_ONLY = "MQTT 3.1.1 carries only bodies, so properties and headers are left behind."
_BY_REFERENCE = DeadLetterCause(
    "refused", "An object handed over by reference cannot leave the process."
)


_Addressing: TypeAlias = tuple[str, str, PMap[str, Any], str | None]
"""How the events of one topic are copied: the copy's topic, the hop to add to `PATH`, the copy's
headers if the event has none, and the last hop by which an echo is recognised."""


class _ForwarderExecutor(WorkerExecutor):
    """Runs a forwarder's one Worker, and beside it a Resender."""

    def __init__(
        self, forwarder: "RunningForwarder", control: SubscriptionControl, parent: Ref
    ) -> None:
        super().__init__(control, parent, lambda: forwarder)
        self._forwarder = forwarder
        self._resender: Resender | None = None

    def run(self, lease: Lease) -> None:
        if self._resender is None or not self._resender.ref.is_alive():
            self._resender = self._forwarder.new_resender()
            try:
                self._resender.spawn(self._parent)
            except RuntimeError as error:
                lease.decline(f"No thread can be started: {error}.")
                lease.finish(0.0)
                return
        super().run(lease)

    def obstacle(self) -> str | None:
        if self._resender is not None and (refusal := self._resender.refusal):
            return f"Its target takes no events, so they wait at the source. {refusal.text}"
        return _NO_ROOM if self._forwarder.lacks_room else None

    def drain(self) -> None:
        if self._resender is not None:
            self._resender.withdraw()

    def close(self) -> None:
        super().close()
        if self._resender is not None and self._resender.ref.is_alive():
            self._resender.stop()
            self._resender.join(1.0)


class RunningForwarder(Invoker, Forwarding, Runner):
    """A forwarder's `Invoker`, and the `Runner` of its one Worker, which keeps events in order.

    A call's events hold the copies to send, and making the call is putting them in the producer.
    The constructor subscribes, so hold the runtime's lock.
    """

    def __init__(self, core: Core, resolved: ResolvedForwarder) -> None:
        self.forwarder, source, brokers, queue = resolved
        options = SubscribeOptions(batch=Batch())  # A call takes all that its lease holds.
        super().__init__(self.forwarder.name, self._copy, options, self._make_worker)
        self.connector = self.forwarder._connector
        self.targets = tuple(broker.name for broker in brokers)
        self.counters = dict.fromkeys(("forwarded", "failed", "looped"), 0)
        exposed = isinstance(self.forwarder, Exposure)
        if exposed:
            self.counters["echoes"] = 0
        self._drops = self.forwarder.unroutable == "drop" and queue is None
        if self._drops:
            self.counters["dropped_unroutable"] = 0
        # Subscribers know the copies from several brokers for one event by its id.
        self._stamps = self.forwarder.stamp or (exposed and len(brokers) > 1)
        self._new_id = core.publisher.new_id
        self.closing = Promise()
        """Resolved when the forwarder ends. Its copies may then be shed, and none is `Unsent`."""
        self.lacks_room = False
        """Whether the producer had no room for the last copy."""
        self._runtime = core.runtime
        self._local_name = source.queue.name if exposed else self.forwarder.local.name
        self._target: Target = TOPIC if queue is None else ToQueue(queue.queue)
        self._needed = len(brokers) if core.runtime.confirm_all else 1
        self._hop = _hop_name(self.forwarder, core.runtime)
        self._addressing = lru_cache(_CACHED_TOPICS)(self._address)
        self._collects = [binding.key for binding in source.queue.bindings]
        self._allowed = self.forwarder._remote_patterns if self.forwarder.direction == "out" else ()
        self._topic, self._prefixes = self.forwarder._fixed_topic, self.forwarder._prefixes
        self._lock = threading.Lock()
        self._warnings = WarningLimiter()
        self.use_brokers(brokers)
        if queue is not None and self.forwarder.direction == "in":
            core.publisher.register_queue(queue)
        elif queue is None:
            core.publisher.forwarded_to.update(self.targets)
        # What has been fetched no longer counts against a limit, so fetch little beside one.
        limit = source.queue.limit
        window = _WINDOW if limit is None else min(max(limit // 10, min(limit, 10)), _WINDOW)
        policy = _POLICY._replace(
            prefetch=window, prefetch_shrinks=True, dedupe=len(source.brokers) > 1
        )
        label = f"forwarder {self.name}"
        self.subscription = core.subscriber.attach(
            "forwarder", label, [source], policy, SubscribeOptions(), lambda _: self
        )

    def use_brokers(self, brokers: tuple[BrokerClient, ...]) -> None:
        """Set the target brokers. After a reload they are the same ones, with new transports."""
        # A copy that one broker returns must not be acked while another has yet to confirm it.
        shared = self._drops and len(brokers) > 1
        mandatory = not shared and reports_unroutable(brokers, self._target)
        bodies_only = not all(to.transport.carries_properties for to in brokers)
        self._route = brokers, mandatory, bodies_only  # One value, as the Worker may be reading it.

    def follow_targets(self) -> None:
        """Pause while too many targets are down. If it must end meanwhile, withdraw its copies."""
        runtime, control, health = self._runtime, self.subscription._control, self._runtime.health
        connections = (BrokerKeys.of(name).outbound for name in self.targets)
        unready = [health.unready.get(key) for key in connections] if health else []
        down = sum(component is not None and not component.starting for component in unready)
        cut_off = len(self.targets) - down < self._needed
        if cut_off != control.paused:
            control.pause(cut_off)
        if cut_off:
            self._close_if_stopping()
        if cut_off and control.closing:
            promises.resolve(self.closing)
            for broker in filter(None, map(runtime.client, self.targets)):
                for _ in range(_SHEDS):
                    broker.producer.shed()

    def new_resender(self) -> Resender:
        """Make the Resender through which copies are sent from now on."""
        brokers = self._route[0]  # Their producers stay when they get new transports.
        put = brokers[0].producer.put if len(brokers) == 1 else self._put_on_all
        waits = self.forwarder.unroutable == "wait"
        self._resender = Resender(put, self._close_if_stopping, waits=waits)
        return self._resender

    def run(self, lease: Lease) -> None:
        context = HandlerContext(lease.control)
        if (call := self.begin(lease, context)) is None:
            return
        copies = [event.data for event in call.events]
        sent, answer = self._resender.send(copies)
        self.lacks_room = sent < len(copies)
        if self.lacks_room:
            call.put_back(sent)
        if sent:
            serials = call.context.calling
            context.receipts.append(all_sent := Receipt())
            call.returned()
            promises.when_resolved(
                answer, lambda: self._report(lease, serials, answer.value, all_sent)
            )
        for broker in self._route[0] if sent < len(copies) else ():
            broker.producer.wait_for_room(copies[sent], 0, _ROOM_WAIT)

    def needs_classifying(self, deliveries: Sequence[Delivery]) -> bool:
        return self._stamps

    def classify(self, delivery: Delivery) -> Delivery:
        """Stamp an event as it arrives, so that all its attempts have one id and one time."""
        message = delivery.message
        when = time() if message.time is None else message.time
        id = message.id or (binary_attributes(message.headers) or {}).get("id") or self._new_id()
        return delivery._replace(message=message._replace(id=id, time=when))

    def lacks_pattern(self, delivery: Delivery) -> bool:
        return self._lacks_pattern(delivery.message.topic)

    def gave_up(self, delivery: Delivery, cause: DeadLetterCause) -> None:
        self._count("looped" if cause.reason == "rejected" else "failed")

    def _make_worker(self, _: Invoker, control: SubscriptionControl, parent: Ref) -> Executor:
        return _ForwarderExecutor(self, control, parent)

    def _close_if_stopping(self) -> None:
        """Called while the target takes nothing, so that a stop does not wait for the source."""
        runtime, control = self._runtime, self.subscription._control
        if runtime.state is BusState.STOPPING and not control.closing:
            if runtime.brokers.main == (runtime.brokers.local,) and not runtime.brokers.stored:
                log.warning(
                    "Forwarder %r stops while its connector is away or takes no events. What waits "
                    "in %r is only in memory; with a store it would outlive the process.",
                    *(self.name, self._local_name),
                )
            control.close()

    def _copy(
        self, serial: int, delivery: Delivery, _: Settler
    ) -> Event[Outgoing] | DeadLetterCause | None:
        """Decode a delivery to the copy to send for it. None if it has expired, or is an echo."""
        message, (brokers, mandatory, bodies_only) = delivery.message, self._route
        if isinstance(addressing := self._addressing(message.topic), DeadLetterCause):
            return addressing
        topic, hop, first_hop, echo = addressing
        headers, expires = message.headers, message.expires
        if expires is not None and expires <= monotonic():
            return None
        if message.content_type is REFERENCE:
            return _BY_REFERENCE
        path = None if headers is EMPTY else headers.get(PATH)
        if not isinstance(path, str) or not path:
            onward = first_hop if headers is EMPTY else headers.set(PATH, hop)
        elif echo and path.rpartition(",")[2] == echo:
            self._count("echoes")
            return None
        elif not message.attempt and (cause := _check_loop(hop, path)):
            return cause  # A replay, which has an attempt, is meant to go on.
        else:
            onward = headers.set(PATH, f"{path},{hop}")
        if bodies_only:
            more = message.correlation_id or message.reply_to or expires or message.content_encoding
            if more or headers is not EMPTY or message.properties != NO_PROPERTIES:
                self._warn("headers", _BODIES_ONLY)
            copy = Message(topic, message.body, message.content_type, message.id, message.time)
        else:
            # It always persists: a broker does not answer for an event that does not.
            copy = message._replace(
                topic=topic, headers=onward, persist=True, retain=False, attempt=0
            )
        outgoing = Outgoing(self._target, copy, CopyPromise(), mandatory)
        outgoing.promise._combined = self.closing
        try:
            for broker in brokers:
                broker.transport.check(outgoing)
        except BusError as error:
            return DeadLetterCause("refused", str(error))
        return Event(topic, outgoing, delivery, serial)

    def _address(self, given: str) -> _Addressing | DeadLetterCause:
        """How to address the copies of events on a topic, or why they cannot be forwarded."""
        (strip, add), words = self._prefixes, given.split(".") if given else []
        rest = words[len(strip) :] if words[: len(strip)] == strip else words
        topic = self._topic or ".".join(add + rest)
        if problem := self._mismatch(given, topic):
            return DeadLetterCause("unmatched", f"The topic {given!r} {problem}.")
        hop, echo = self._hop, None
        if opposite := self.forwarder._opposite:
            remote = topic if self.forwarder.direction == "out" else given
            hop, echo = (_exposed_hop(self._runtime, n, remote) for n in (self.name, opposite))
        return topic, hop, EMPTY.set(PATH, hop), echo

    def _lacks_pattern(self, topic: str) -> bool:
        return bool(self._collects) and not any(matches(one, topic) for one in self._collects)

    def _mismatch(self, given: str, topic: str) -> str | None:
        if self._lacks_pattern(given):
            return f"matches none of {self._collects}"
        becomes = f"becomes {topic!r}, which " * (topic != given)
        if becomes and not 0 < len(topic.encode(errors="replace")) <= MAX_BYTES:
            return f"{becomes}is empty, or over {MAX_BYTES} bytes long"
        if self._allowed and not any(matches(pattern, topic) for pattern in self._allowed):
            return f"{becomes}is outside {' and '.join(map(repr, self._allowed))}"
        return None

    def _put_on_all(self, outgoing: Outgoing) -> bool:
        whole = outgoing.promise
        assert isinstance(whole, CopyPromise)
        # A copy that is sent again goes only to the brokers that have refused it.
        given = whole.shares = {} if whole.shares is None else whole.shares
        kept = {name: one for name, one in given.items() if not promises.failure(one)}
        others = [to for to in self._route[0] if to.name not in kept]
        with_room = [to for to in others if to.producer.wait_for_room(outgoing, 0, 0)]
        if len(kept) + len(with_room) < self._needed:
            return False
        given.update((to.name, CopyPromise()) for to in with_room)
        shares = [*kept.values(), *(given[to.name] for to in with_room)]
        promises.combine(whole, shares, self._needed)

        def cover() -> None:
            # Once enough brokers have it, an absent one's share may be shed like any other's.
            for share in shares:
                share._combined = (
                    whole if promises.outcome(whole) is promises.SAFE else whole._combined
                )

        cover()
        promises.when_resolved(whole, cover)
        for broker in with_room:
            broker.producer.put(outgoing._replace(promise=given[broker.name]), UNBOUNDED)
        return True

    def _report(
        self, lease: Lease, serials: Sequence[int], copies: list[Promise], all_sent: Promise
    ) -> None:
        """Settle the events together if all their copies are safe, and otherwise one by one."""
        if not [copy for copy in copies if copy._outcome is not True]:
            self._count("forwarded", len(copies))
            promises.resolve(all_sent)
            return

        def report(serial: int, copy: Promise) -> None:
            if (failure := promises.failure(copy)) is None:
                self._count("forwarded")
            elif self._drops and failure.kind == "unroutable":
                self._count("dropped_unroutable")
                failure = None
            lease.control.mailbox.put(PublishConfirmed((serial,), failure))

        for serial, copy in zip(serials, copies, strict=True):
            promises.when_resolved(copy, partial(report, serial, copy))

    def _count(self, counter: str, count: int = 1) -> None:
        with self._lock:
            self.counters[counter] += count

    def _warn(self, subject: str, text: str) -> None:
        self._warnings.warn(subject, "Forwarder %r: %s", self.name, text)


def _check_loop(hop: str, path: str) -> DeadLetterCause | None:
    hops = path.split(",")
    if hop not in hops and len(hops) < _MAX_HOPS:
        return None
    passed = "this forwarder already" if hop in hops else f"{_MAX_HOPS} forwarders"
    return DeadLetterCause("rejected", f"A loop: it has passed {passed}, by {path:.500}.")


def _exposed_hop(runtime: Runtime, name: str, topic: str) -> str:
    """The name in `PATH` of a forwarder for `expose`, for one remote topic.

    It is the same on all the buses that share its group, as any of them may get the echo. It has
    the topic in it, so that an answer which copies an event's headers is not taken for an echo.
    """
    topic = topic.replace("%2E", ".")  # RabbitMQ's MQTT plugin splits a word at its dots.
    return f"{name}@{zlib.crc32(ascii([runtime.name, topic]).encode()):08x}"


def _hop_name(forwarder: Forwarder, runtime: Runtime) -> str:
    """A forwarder's name in `PATH`. A restart keeps it, and two buses that run one file differ."""
    from socket import gethostname

    remote = runtime.brokers.settings[forwarder._connector]._label
    where = [gethostname(), runtime.name, *runtime.brokers.labels(), remote]
    what = [forwarder.local.name, forwarder._remote_name, forwarder.direction]
    return f"{forwarder.name}@{zlib.crc32(ascii(where + what).encode()):08x}"
