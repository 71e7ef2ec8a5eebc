"""A forwarder's `Handler`: it puts copies in a producer, and has the originals wait for them."""

from __future__ import annotations

import logging
import threading
from time import monotonic
from typing import TYPE_CHECKING

from actors import promise as promises
from actors.messages import Expired, PublishConfirmed, Raised, Returned
from actors.model import EMPTY, TOPIC, DeadLetterCause, Failure, Message, Outgoing, ToQueue
from actors.plan import Policy
from actors.ports import UNBOUNDED
from actors.subscription.worker import WorkerExecutor
from actors.supervision import Backoff
from eventbus import _validation as checks
from eventbus._codecs import REFERENCE
from eventbus._errors import BusError
from eventbus._runtime.brokers import adapter
from eventbus._status import Forwarding
from eventbus._topics import matches

if TYPE_CHECKING:
    from collections.abc import Callable, Hashable, Sequence

    from actors.model import Delivery, Target
    from actors.plan import BrokerClient
    from actors.subscription.control import Executor, Job, Lease, SubscriptionControl
    from actors.subscription.tracker import Verdict
    from actors.supervision import Ref
    from eventbus.bridges._rules import Way

log = logging.getLogger("eventbus")

# These waits are too short to be parked, so a forwarder declares no retry queues on any broker.
_POLICY = Policy(attempts=5, backoff=Backoff(0.2, 0.48, 2.0), refusal="refused")
_WINDOW = 1000
_ROOM_WAIT = 0.1
_LOG_EVERY = 10.0


class CopyPromise(promises.Promise):
    """Tells a copy from a published event: the source still has its original."""


class Relay(Forwarding):
    """The `Handler`, and the `Runner` of its one Worker. One worker keeps the events in order."""

    def __init__(self, name: str, connector: str, way: Way, mark: str, confirm_all: bool) -> None:
        # What has been fetched no longer counts against a limit, so fetch little beside one.
        limit = way.source.queue.limit
        window = _WINDOW if limit is None else min(max(limit // 10, min(limit, 10)), _WINDOW)
        super().__init__(name, connector, tuple(broker.name for broker in way.brokers))
        self.policy = _POLICY._replace(prefetch=window, dedupe=len(way.source.brokers) > 1)
        self.disowned = promises.Promise()
        """Once it is resolved, outboxes may shed the copies, and none of them is `Unsent`."""
        self._copier = Copier(way, mark, self._stripped)
        self._target: Target = TOPIC if way.queue is None else ToQueue(way.queue.queue)
        self._needed = len(way.brokers) if confirm_all else 1
        self._lock = threading.Lock()
        self._logged: dict[str, float] = {}
        self.aim(way.brokers)

    def aim(self, brokers: tuple[BrokerClient, ...]) -> None:
        """Publish on these links, which are the same ones as before but for their transports."""
        probe = Outgoing(self._target, Message("probe", b""), CopyPromise(), mandatory=True)
        returns = not any(checks.caught(lambda: adapter(to).check(probe)) for to in brokers)  # noqa: B023
        self._aim = (
            brokers,
            returns,
            not all(adapter(broker).carries_properties for broker in brokers),
        )

    def run(self, lease: Lease) -> None:
        """See `Runner.run`. What it leaves in the lease comes again, in order."""
        control, take, target = lease.control, lease.jobs.popleft, self._target
        copy_of, disowned = self._copier.copy, self.disowned
        brokers, mandatory, bare = self._aim
        checkers = [adapter(broker).check for broker in brokers]
        put = brokers[0].producer.put if len(brokers) == 1 else self._put_on_all
        jobs: list[Job] = []
        sent: list[promises.Promise] = []
        waiting = None
        while control.open:
            try:
                job = take()
            except IndexError:
                break
            copy = copy_of(job[1].message, bare)
            if type(copy) is not Message:
                self._pass_over(control, job, copy if type(copy) is DeadLetterCause else None)
                continue
            promise = CopyPromise()
            promise._whole = disowned
            outgoing = Outgoing(target, copy, promise, mandatory)
            try:
                for check in checkers:
                    check(outgoing)
            except BusError as error:
                self._pass_over(control, job, DeadLetterCause("refused", str(error)))
                continue
            if not put(outgoing):
                lease.jobs.appendleft(job)
                waiting = outgoing
                break
            jobs.append(job)
            sent.append(promise)
        if sent:
            self._await_publishes(control, jobs, sent)
        if waiting is not None:
            for broker in brokers:
                broker.producer.wait_for_room(waiting, 0, _ROOM_WAIT)

    def _pass_over(
        self, control: SubscriptionControl, job: Job, cause: DeadLetterCause | None
    ) -> None:
        """Nothing is sent for this event. With no dead-letter cause, it has expired."""
        control.post(Expired(job[0]) if cause is None else Raised((job[0],), cause, "give_up"))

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

    def _await_publishes(
        self, control: SubscriptionControl, jobs: list[Job], sent: list[promises.Promise]
    ) -> None:
        """One guard stands for all the copies, which is far cheaper than one for each. Those that
        fail are taken out from under it before it is resolved.
        """
        pending_publish, unanswered = promises.Promise(), sent.copy()
        control.post(Returned(tuple([job[0] for job in jobs]), (pending_publish,)))

        def look() -> None:
            while unanswered:
                if (last := unanswered.pop())._outcome is None:
                    promises.when_resolved(last, look)
                    return
            confirmed = len(sent)
            for job, promise in zip(jobs, sent, strict=True):
                if type(outcome := promise._outcome) is Failure:
                    confirmed -= 1
                    control.post(PublishConfirmed((job[0],), outcome))
            with self._lock:
                self.counters["forwarded"] += confirmed
            promises.resolve(pending_publish)

        look()

    def _stripped(self) -> None:
        self._warn("bare", "MQTT 3.1.1 carries only bodies, so headers are left behind.")

    def _warn(self, about: str, text: str) -> None:
        now = monotonic()
        if now >= self._logged.get(about, now):
            self._logged[about] = now + _LOG_EVERY
            log.warning("Forwarder %r: %s", self.name, text)

    def gave_up(self, delivery: Delivery, cause: DeadLetterCause) -> None:
        """See `Handler.gave_up`."""
        counter = "looped" if cause.reason == "rejected" else "failed"
        with self._lock:
            self.counters[counter] += 1
        self._warn(counter, f"event {delivery.message.id!r} is a dead letter. {cause.error!r}")

    def identify(self, message: Message) -> Hashable | None:
        """See `Handler.identify`."""
        return message.id and (message.id, message.topic)

    def executor(self, control: SubscriptionControl, parent: Ref) -> Executor:
        """See `Handler.executor`."""
        return WorkerExecutor(control, parent, lambda: self)

    def key(self, delivery: Delivery) -> Hashable | DeadLetterCause:
        """See `Handler.key`. A forwarder has no keys."""
        return None

    def observed(self) -> bool:
        """See `Handler.observed`."""
        return False

    def settled(self, verdicts: Sequence[Verdict], decided: float) -> None:
        """See `Handler.settled`."""

    def abort(self) -> bool:
        """See `Runner.abort`. A run ends within moments by itself."""
        return False

    def close(self) -> None:
        """See `Runner.close`."""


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
