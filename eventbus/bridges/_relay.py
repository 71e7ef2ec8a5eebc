"""A forwarder's `Handler`: it puts copies in a producer, and has the originals wait for them."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from time import monotonic

from actors import promise as promises
from actors.messages import PublishConfirmed
from actors.model import EMPTY, TOPIC, DeadLetterCause, Delivery, Message, Outgoing, Target, ToQueue
from actors.plan import Policy
from actors.ports import UNBOUNDED, BrokerClient
from actors.promise import Failure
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
from eventbus._status import Forwarding
from eventbus._topics import matches
from eventbus.bridges._rules import Way

log = logging.getLogger("eventbus")

# These waits are too short to be parked, so a forwarder declares no retry queues on any broker.
_POLICY = Policy(attempts=5, backoff=Backoff(0.2, 0.48, 2.0), refusal="refused")
_WINDOW = 1000
_ROOM_WAIT = 0.1
_LOG_EVERY = 10.0


class CopyPromise(promises.Promise):
    """Tells a copy from a published event: the source still has its original."""


class Relay(Invoker, Forwarding, Runner):
    """A forwarder's `Invoker`, and the `Runner` of its one Worker, which keeps events in order.

    A call's events hold the copies to send, and making the call is putting them in the producer.
    """

    def __init__(self, name: str, connector: str, way: Way, mark: str, confirm_all: bool) -> None:
        options = SubscribeOptions(batch=Batch())  # A call takes all that its lease holds.
        super().__init__(name, self._copy, options, self._make_worker)
        self.connector = connector
        self.targets = tuple(broker.name for broker in way.brokers)
        self.counters = dict.fromkeys(("forwarded", "failed", "looped"), 0)
        # What has been fetched no longer counts against a limit, so fetch little beside one.
        limit = way.source.queue.limit
        window = _WINDOW if limit is None else min(max(limit // 10, min(limit, 10)), _WINDOW)
        self.policy = _POLICY._replace(prefetch=window, dedupe=len(way.source.brokers) > 1)
        self.disowned = promises.Promise()
        """Once it is resolved, publish buffers may shed the copies, and none is `Unsent`."""
        self._copier = Copier(way, mark, self._stripped)
        self._target: Target = TOPIC if way.queue is None else ToQueue(way.queue.queue)
        self._needed = len(way.brokers) if confirm_all else 1
        self._lock = threading.Lock()
        self._logged: dict[str, float] = {}
        self.aim(way.brokers)

    def aim(self, brokers: tuple[BrokerClient, ...]) -> None:
        """Publish to these brokers, which are the same as before but for their transports."""
        probe = Outgoing(self._target, Message("probe", b""), CopyPromise(), mandatory=True)
        returns = not any(checks.caught(partial(to.transport.check, probe)) for to in brokers)
        self._aim = brokers, returns, not all(to.transport.carries_properties for to in brokers)

    def run(self, lease: Lease) -> None:
        context = HandlerContext(lease.control)
        if (call := self.begin(lease, context)) is None:
            return
        brokers, copies = self._aim[0], [event.data for event in call.events]
        put = brokers[0].producer.put if len(brokers) == 1 else self._put_on_all
        sent = [outgoing.promise for outgoing in takewhile(put, copies)]
        if len(sent) < len(copies):
            call.put_back(len(sent))
        if sent:
            serials = call.context.calling
            context.receipts.append(all_sent := Receipt())
            call.returned()
            self._follow(lease.control, serials, sent, all_sent)
        for broker in brokers if len(sent) < len(copies) else ():
            broker.producer.wait_for_room(copies[len(sent)], 0, _ROOM_WAIT)

    def _make_worker(self, _: Invoker, control: SubscriptionControl, parent: Ref) -> Executor:
        return WorkerExecutor(control, parent, lambda: self)

    def _copy(
        self, serial: int, delivery: Delivery, _: Settler
    ) -> Event[Outgoing] | DeadLetterCause | None:
        """Decode a delivery to the copy that is to be sent for it."""
        brokers, mandatory, bare = self._aim
        if not isinstance(copy := self._copier.copy(delivery.message, bare), Message):
            return copy
        promise = CopyPromise()
        promise._whole = self.disowned
        outgoing = Outgoing(self._target, copy, promise, mandatory)
        try:
            for broker in brokers:
                broker.transport.check(outgoing)
        except BusError as error:
            return DeadLetterCause("refused", str(error))
        return Event(copy.topic, outgoing, delivery, serial)

    def _put_on_all(self, outgoing: Outgoing, reserve: int = 0) -> bool:
        brokers, whole = self._aim[0], outgoing.promise
        full = [
            broker for broker in brokers if not broker.producer.wait_for_room(outgoing, reserve, 0)
        ]
        if len(brokers) - len(full) < self._needed:
            return False
        shares = {broker: CopyPromise() for broker in brokers if broker not in full}
        promises.combine(whole, list(shares.values()), self._needed)

        def cover() -> None:
            # Once enough brokers have it, an absent one's share may be shed like any other's.
            for share in shares.values():
                share._whole = whole if promises.outcome(whole) is promises.SAFE else whole._whole

        cover()
        promises.when_resolved(whole, cover)
        for broker, share in shares.items():
            broker.producer.put(outgoing._replace(promise=share), UNBOUNDED)
        return True

    def _follow(
        self,
        control: SubscriptionControl,
        serials: Sequence[int],
        sent: list[promises.Promise],
        all_sent: promises.Promise,
    ) -> None:
        """Resolve one promise for all the copies, which is far cheaper than a wait for each.

        The events whose copies fail are reported before that, and so are not acked.
        """
        unanswered = sent.copy()

        def check() -> None:
            while unanswered:
                if (last := unanswered.pop())._outcome is None:
                    promises.when_resolved(last, check)
                    return
            confirmed = len(sent)
            for serial, promise in zip(serials, sent, strict=True):
                if type(outcome := promise._outcome) is Failure:
                    confirmed -= 1
                    control.mailbox.put(PublishConfirmed((serial,), outcome))
            with self._lock:
                self.counters["forwarded"] += confirmed
            promises.resolve(all_sent)

        check()

    def _stripped(self) -> None:
        self._warn("bare", "MQTT 3.1.1 carries only bodies, so headers are left behind.")

    def _warn(self, about: str, text: str) -> None:
        now = monotonic()
        if now >= self._logged.get(about, now):
            self._logged[about] = now + _LOG_EVERY
            log.warning("Forwarder %r: %s", self.name, text)

    def gave_up(self, delivery: Delivery, cause: DeadLetterCause) -> None:
        counter = "looped" if cause.reason == "rejected" else "failed"
        with self._lock:
            self.counters[counter] += 1
        self._warn(counter, f"event {delivery.message.id!r} is a dead letter. {cause.error!r}")


PATH = "eventbus-path"
"""The forwarders that an event has passed, joined by commas. Brokers store it."""
MOST_HOPS = 16
_TOPICS = 4096


class Copier:
    """Used on the forwarder's one Worker."""

    def __init__(self, way: Way, mark: str, on_stripped: Callable[[], None]) -> None:
        self._mark = mark
        self._on_stripped = on_stripped
        self._first_hop = EMPTY.set(PATH, mark)
        self._collects = [binding.key for binding in way.source.queue.bindings]
        self._pattern = way.pattern
        # A queue's events have no topic but its name, so one with no wildcard gives them theirs.
        exact = way.pattern is not None and not {"*", "#"}.intersection(way.pattern.split("."))
        self._topic = way.pattern if exact and not self._collects else None
        self._matching: set[str] = set()

    def copy(self, message: Message, bare: bool) -> Message | DeadLetterCause | None:
        """None for an event that has expired. A `bare` target carries only topics and bodies."""
        topic, headers, expires = message.topic, message.headers, message.expires
        if topic not in self._matching and (cause := self._mismatch(topic)):
            return cause
        if expires is not None and expires <= monotonic():
            return None
        if message.content_type is REFERENCE:
            return DeadLetterCause(
                "refused", "An object handed over by reference cannot leave the process."
            )
        path = None if headers is EMPTY else headers.get(PATH)
        if not isinstance(path, str) or not path:
            marked = self._first_hop if headers is EMPTY else headers.set(PATH, self._mark)
        elif not message.attempt and (cause := self._loop(path)):
            return cause  # A replay, which has an attempt, is meant to go on.
        else:
            marked = headers.set(PATH, f"{path},{self._mark}")
        topic = self._topic or topic
        if bare:
            if headers is not EMPTY or message.correlation_id or message.reply_to or expires:
                self._on_stripped()
            return Message(topic, message.body, message.content_type, message.id, message.time)
        # It always persists: a broker does not answer for an event that does not.
        return message._replace(topic=topic, headers=marked, persist=True, retain=False, attempt=0)

    def _mismatch(self, topic: str) -> DeadLetterCause | None:
        if self._collects and not any(matches(pattern, topic) for pattern in self._collects):
            return DeadLetterCause(
                "unmatched", f"The topic {topic!r} matches none of {self._collects}."
            )
        if self._pattern and not self._topic and not matches(self._pattern, topic):
            return DeadLetterCause(
                "unmatched", f"The topic {topic!r} is outside {self._pattern!r}."
            )
        if len(self._matching) >= _TOPICS:
            self._matching.clear()
        self._matching.add(topic)
        return None

    def _loop(self, path: str) -> DeadLetterCause | None:
        hops = path.split(",")
        if self._mark in hops:
            passed = "this forwarder already"
        elif len(hops) >= MOST_HOPS:
            passed = f"{MOST_HOPS} forwarders"
        else:
            return None
        return DeadLetterCause("rejected", f"A loop: it has passed {passed}, by {path:.500}.")
