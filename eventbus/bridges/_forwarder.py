"""A running forwarder: it publishes a copy of each event, and then acks the original."""

import logging
import threading
import zlib
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import takewhile
from time import monotonic

from actors import promise as promises
from actors.messages import PublishConfirmed
from actors.model import EMPTY, TOPIC, DeadLetterCause, Delivery, Message, Outgoing, Target, ToQueue
from actors.plan import Policy
from actors.ports import UNBOUNDED, BrokerClient
from actors.promise import Failure, Promise
from actors.subscription.control import Executor, Lease, SubscriptionControl
from actors.subscription.worker import Runner, WorkerExecutor
from actors.supervision import Backoff, Ref
from eventbus import _validation as checks
from eventbus._codecs import REFERENCE
from eventbus._context import HandlerContext
from eventbus._errors import BusError
from eventbus._event import Event, Receipt, Settler
from eventbus._executors.invoke import Invoker
from eventbus._options import Batch, SubscribeOptions
from eventbus._runtime import Core
from eventbus._runtime.runtime import BusState, Runtime
from eventbus._status import Forwarding
from eventbus._topics import matches
from eventbus.bridges import Forwarder
from eventbus.bridges._rules import ResolvedForwarder

log = logging.getLogger("eventbus")

PATH = "eventbus-path"
"""The header that lists the forwarders that an event has passed, with commas. Brokers store it."""
MOST_HOPS = 16
# These waits are too short to be parked, so a forwarder declares no retry queues on any broker.
_POLICY = Policy(attempts=5, backoff=Backoff(0.2, 0.48, 2.0), refusal="refused")
_WINDOW = 1000
_ROOM_WAIT = 0.1
_LOG_EVERY = 10.0
_CACHED_TOPICS = 4096
_SHEDS = 11
"""Each drops a tenth of the most that a publish buffer holds."""
_BY_REFERENCE = DeadLetterCause(
    "refused", "An object handed over by reference cannot leave the process."
)


class CopyPromise(Promise):
    """The promise of a forwarded copy. One that is unsent is not lost: its queue still has it."""


class RunningForwarder(Invoker, Forwarding, Runner):
    """A forwarder's `Invoker`, and the `Runner` of its one Worker, which keeps events in order.

    A call's events hold the copies to send, and making the call is putting them in the producer.
    Making one subscribes it, which needs the runtime's lock.
    """

    def __init__(self, core: Core, resolved: ResolvedForwarder) -> None:
        self.forwarder, source, brokers, queue, self._pattern = resolved
        options = SubscribeOptions(batch=Batch())  # A call takes all that its lease holds.
        super().__init__(self.forwarder.name, self._copy, options, self._make_worker)
        self.connector = self.forwarder._connector
        self.targets = tuple(broker.name for broker in brokers)
        self.counters = dict.fromkeys(("forwarded", "failed", "looped"), 0)
        self.closing = Promise()
        """Once it is resolved, publish buffers may shed the copies, and none is `Unsent`."""
        self._runtime = core.runtime
        self._target: Target = TOPIC if queue is None else ToQueue(queue.queue)
        self._needed = len(brokers) if core.runtime.confirm_all else 1
        self._hop = _hop_name(self.forwarder, core.runtime)
        self._first_hop = EMPTY.set(PATH, self._hop)
        self._collects = [binding.key for binding in source.queue.bindings]
        # A queue's events have no topic but its name, so a pattern with no wildcard gives them one.
        exact = {"*", "#"}.isdisjoint((self._pattern or "#").split("."))
        self._topic = self._pattern if exact and not self._collects else None
        self._mismatch = lru_cache(_CACHED_TOPICS)(self._check_topic)
        self._lock = threading.Lock()
        self._next_warning: dict[str, float] = {}
        self.use_brokers(brokers)
        if queue is not None and self.forwarder.direction == "in":
            core.publisher.register_queue(queue)
        # What has been fetched no longer counts against a limit, so fetch little beside one.
        limit = source.queue.limit
        window = _WINDOW if limit is None else min(max(limit // 10, min(limit, 10)), _WINDOW)
        policy = _POLICY._replace(prefetch=window, dedupe=len(source.brokers) > 1)
        label = f"forwarder {self.name}"
        self.subscription = core.subscriber.attach(
            "forwarder", label, [source], policy, SubscribeOptions(), lambda _: self
        )

    def use_brokers(self, brokers: tuple[BrokerClient, ...]) -> None:
        """Publish to these, which are the same brokers as before but for their transports."""
        probe = Outgoing(self._target, Message("probe", b""), CopyPromise(), mandatory=True)
        mandatory = not any(checks.caught(partial(to.transport.check, probe)) for to in brokers)
        bodies_only = not all(to.transport.carries_properties for to in brokers)
        self._route = brokers, mandatory, bodies_only  # One value, as the Worker may be reading it.

    def follow_targets(self) -> None:
        """Pause while too many targets are down. If it must end meanwhile, withdraw its copies."""
        runtime, control, health = self._runtime, self.subscription._control, self._runtime.health
        unready = [health.unready.get(f"{name}/out") for name in self.targets] if health else []
        down = sum(component is not None and not component.starting for component in unready)
        cut_off = len(self.targets) - down < self._needed
        if cut_off != control.paused:
            control.pause(cut_off)
        if cut_off and runtime.state is BusState.STOPPING and not control.closing:
            if runtime.brokers.main == (runtime.brokers.local,) and not runtime.brokers.stored:
                log.warning(
                    "Forwarder %r stops while its connector is away. What waits in %r is only in "
                    "memory; with a store it would outlive the process.",
                    *(self.name, self.forwarder.local.name),
                )
            control.close()
        if cut_off and control.closing:
            promises.resolve(self.closing)
            for broker in filter(None, map(runtime.client, self.targets)):
                for _ in range(_SHEDS):
                    broker.producer.shed()

    def run(self, lease: Lease) -> None:
        context = HandlerContext(lease.control)
        if (call := self.begin(lease, context)) is None:
            return
        brokers, copies = self._route[0], [event.data for event in call.events]
        put = brokers[0].producer.put if len(brokers) == 1 else self._put_on_all
        sent = [outgoing.promise for outgoing in takewhile(put, copies)]
        if len(sent) < len(copies):
            call.put_back(len(sent))
        if sent:
            serials = call.context.calling
            context.receipts.append(all_sent := Receipt())
            call.returned()
            self._await_confirms(lease, serials, sent, all_sent)
        for broker in brokers if len(sent) < len(copies) else ():
            broker.producer.wait_for_room(copies[len(sent)], 0, _ROOM_WAIT)

    def gave_up(self, delivery: Delivery, cause: DeadLetterCause) -> None:
        counter = "looped" if cause.reason == "rejected" else "failed"
        with self._lock:
            self.counters[counter] += 1
        self._warn(counter, f"event {delivery.message.id!r} is a dead letter. {cause.error!r}")

    def _make_worker(self, _: Invoker, control: SubscriptionControl, parent: Ref) -> Executor:
        return WorkerExecutor(control, parent, lambda: self)

    def _copy(
        self, serial: int, delivery: Delivery, _: Settler
    ) -> Event[Outgoing] | DeadLetterCause | None:
        """Decode a delivery to the copy that is to be sent for it. None if it has expired."""
        message, (brokers, mandatory, bodies_only) = delivery.message, self._route
        topic, headers, expires = self._topic or message.topic, message.headers, message.expires
        if cause := self._mismatch(message.topic):
            return cause
        if expires is not None and expires <= monotonic():
            return None
        if message.content_type is REFERENCE:
            return _BY_REFERENCE
        path = None if headers is EMPTY else headers.get(PATH)
        if not isinstance(path, str) or not path:
            stamped = self._first_hop if headers is EMPTY else headers.set(PATH, self._hop)
        elif not message.attempt and (cause := self._check_loop(path)):
            return cause  # A replay, which has an attempt, is meant to go on.
        else:
            stamped = headers.set(PATH, f"{path},{self._hop}")
        if bodies_only:
            if headers is not EMPTY or message.correlation_id or message.reply_to or expires:
                self._warn("headers", "MQTT 3.1.1 carries only bodies, so headers are left behind.")
            copy = Message(topic, message.body, message.content_type, message.id, message.time)
        else:
            # It always persists: a broker does not answer for an event that does not.
            copy = message._replace(
                topic=topic, headers=stamped, persist=True, retain=False, attempt=0
            )
        outgoing = Outgoing(self._target, copy, CopyPromise(), mandatory)
        outgoing.promise._combined = self.closing
        try:
            for broker in brokers:
                broker.transport.check(outgoing)
        except BusError as error:
            return DeadLetterCause("refused", str(error))
        return Event(topic, outgoing, delivery, serial)

    def _check_topic(self, topic: str) -> DeadLetterCause | None:
        if self._collects and not any(matches(pattern, topic) for pattern in self._collects):
            problem = f"matches none of {self._collects}"
        elif self._pattern and not self._topic and not matches(self._pattern, topic):
            problem = f"is outside {self._pattern!r}"
        else:
            return None
        return DeadLetterCause("unmatched", f"The topic {topic!r} {problem}.")

    def _check_loop(self, path: str) -> DeadLetterCause | None:
        hops = path.split(",")
        if self._hop not in hops and len(hops) < MOST_HOPS:
            return None
        passed = "this forwarder already" if self._hop in hops else f"{MOST_HOPS} forwarders"
        return DeadLetterCause("rejected", f"A loop: it has passed {passed}, by {path:.500}.")

    def _put_on_all(self, outgoing: Outgoing) -> bool:
        with_room = [to for to in self._route[0] if to.producer.wait_for_room(outgoing, 0, 0)]
        if len(with_room) < self._needed:
            return False
        whole, shares = outgoing.promise, [CopyPromise() for _ in with_room]
        promises.combine(whole, shares, self._needed)

        def cover() -> None:
            # Once enough brokers have it, an absent one's share may be shed like any other's.
            for share in shares:
                share._combined = (
                    whole if promises.outcome(whole) is promises.SAFE else whole._combined
                )

        cover()
        promises.when_resolved(whole, cover)
        for broker, share in zip(with_room, shares, strict=True):
            broker.producer.put(outgoing._replace(promise=share), UNBOUNDED)
        return True

    def _await_confirms(
        self, lease: Lease, serials: Sequence[int], sent: list[Promise], all_sent: Promise
    ) -> None:
        """Resolve one promise for all the copies, which is far cheaper than a wait for each.

        The events whose copies fail are reported before that, and so are not acked.
        """
        unanswered, mailbox = sent.copy(), lease.control.mailbox

        def check() -> None:
            while unanswered:
                if (last := unanswered.pop())._outcome is None:
                    promises.when_resolved(last, check)
                    return
            confirmed = len(sent)
            for serial, promise in zip(serials, sent, strict=True):
                if type(outcome := promise._outcome) is Failure:
                    confirmed -= 1
                    mailbox.put(PublishConfirmed((serial,), outcome))
            with self._lock:
                self.counters["forwarded"] += confirmed
            promises.resolve(all_sent)

        check()

    def _warn(self, subject: str, text: str) -> None:
        now = monotonic()
        if now >= self._next_warning.get(subject, now):
            self._next_warning[subject] = now + _LOG_EVERY
            log.warning("Forwarder %r: %s", self.name, text)


def _hop_name(forwarder: Forwarder, runtime: Runtime) -> str:
    """Its name in `PATH`: the same after a restart, but not on two buses that run one file."""
    from socket import gethostname

    remote = runtime.brokers.settings[forwarder._connector]._label
    where = [gethostname(), runtime.name, *runtime.brokers.labels(), remote]
    what = [forwarder.local.name, forwarder._remote_name, forwarder.direction]
    return f"{forwarder.name}@{zlib.crc32(ascii(where + what).encode()):08x}"
