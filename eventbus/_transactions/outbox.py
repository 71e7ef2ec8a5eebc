"""The outbox: a queue in the database, whose events one bus at a time passes on in order."""

from collections.abc import Sequence
from functools import partial

from actors import promise as promises
from actors.messages import Expired, Raised, Succeeded
from actors.model import EMPTY, TOPIC, DeadLetterCause, Message, Outgoing, QueueSpec, undelayed
from actors.plan import Policy
from actors.ports import UNBOUNDED, BrokerClient
from actors.promise import Failure, Promise
from actors.stall import STALL_AFTER
from actors.subscription.control import Executor, InvokerPort, Lease, SubscriptionControl
from actors.subscription.worker import Runner, WorkerExecutor
from actors.supervision import Ref
from actors.supervision._clock import monotonic
from eventbus._errors import BusError, ConfigError
from eventbus._options import SubscribeOptions
from eventbus._runtime import Core
from eventbus._runtime.backpressure import Copy
from eventbus._runtime.queues import ResolvedQueue
from eventbus._runtime.runtime import Runtime
from eventbus._runtime.waiting import shown
from eventbus.storage._records import decode_target, encode_target

_DESTINATION = "eventbus-outbox"
"""The header with the connector or None, the target, and `mandatory`. A plain topic has none."""
_POLICY = Policy(batch=500, prefetch=1000, prefetch_shrinks=True)
_POLL = 0.1
_LAST_CONFIRMS = 1.0
"""How long a stop waits for confirms. Unconfirmed events stay in the database."""
_SHEDS = 11
"""How many calls of `shed` empty a publish buffer. Each drops a tenth of its capacity."""


def queue_of(bus_name: str | None) -> QueueSpec:
    """The outbox of the buses of one name."""
    return QueueSpec("queue", f"$outbox.{bus_name or ''}")


def addressed(copies: Sequence[Copy], main: Sequence[BrokerClient]) -> Message:
    """The message to store in the outbox, with its destination in a header if it needs one."""
    # The copy for the plainest protocol suits them all.
    broker, outgoing = min(copies, key=lambda copy: copy[0].transport.carries_properties)
    connector, message = None if broker in main else broker.name, outgoing.message
    if _DESTINATION in message.headers:
        raise ConfigError(f"The header {_DESTINATION!r} is the bus's own. Choose another name.")
    target = undelayed(outgoing.target)
    if connector is None and target is TOPIC and not outgoing.mandatory:
        return message
    destination = connector, encode_target(target), outgoing.mandatory
    return message._replace(headers=message.headers.set(_DESTINATION, destination))


def attach(core: Core, database: BrokerClient, spec: QueueSpec) -> ResolvedQueue:
    """Have a bus pass on its outbox whenever it runs."""
    queue = ResolvedQueue((database,), spec)
    with core.runtime.lock:
        relay = partial(_OutboxHandler, core.runtime)
        core.subscriber.attach("outbox", "$outbox", [queue], _POLICY, SubscribeOptions(), relay)
    return queue


class _OutboxHandler(InvokerPort):
    def __init__(self, runtime: Runtime, name: str) -> None:
        self._runtime = runtime

    def executor(self, control: SubscriptionControl, parent: Ref) -> Executor:
        return WorkerExecutor(control, parent, partial(_Relay, self._runtime))


class _Relay(Runner):
    """Publishes a batch, and waits for the brokers' answers. A refused event is a dead letter."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._sent: list[Promise] = []
        self._waiting_since: float | None = None
        self._aborted = False

    def run(self, lease: Lease) -> None:
        jobs, send = lease.take(every=True), lease.control.mailbox.append
        self._sent = [pass_on(self._runtime, delivery.message) for _, delivery in jobs]
        self._waiting_since, closed_at = monotonic(), None
        while not all(promises.wait(one, _POLL) for one in self._sent):
            closed_at = closed_at or (monotonic() if lease.control.closing else None)
            if closed_at is not None and monotonic() - closed_at > _LAST_CONFIRMS:
                self.abort()
        self._waiting_since = None
        for job, sent in zip(jobs, self._sent, strict=True):
            failure = promises.failure(sent)
            if self._aborted or (failure and failure.kind == "closed" and lease.control.closing):
                lease.jobs.append(job)
            elif failure is None:
                send(Succeeded(job[0]))
            elif failure.kind == "expired":
                send(Expired(job[0]))
            else:
                send(Raised((job[0],), DeadLetterCause("refused", failure.text), "give_up"))
        self._sent, self._aborted = [], False

    def abort(self) -> bool:
        self._aborted = True
        _withdraw(self._runtime, self._sent)
        return True

    def obstacle(self) -> str | None:
        since = self._waiting_since
        if since is None or monotonic() - since < STALL_AFTER:
            return None
        slow = [shown(one.name) for one in self._runtime.clients() if one.producer.pending]
        return f"What the outbox has passed on to {slow} is not confirmed, so later events wait."


def _withdraw(runtime: Runtime, sent: Sequence[Promise]) -> None:
    """Take unconfirmed events out of the publish buffers, since the database still has them.

    A stop must not wait for them or call them unsent. A buffer sheds what is safe elsewhere.
    """
    for promise in sent:
        promises.resolve(promise)
    for broker in runtime.clients():
        for _ in range(_SHEDS * bool(broker.producer.pending)):
            broker.producer.shed()


def unaddressed(message: Message) -> tuple[str | None, Outgoing]:
    """Undo `addressed`: the connector, if there is one, and the event. Raises `BusError`."""
    message = message._replace(attempt=0)  # A replay has one.
    if _DESTINATION not in message.headers:
        return None, Outgoing(TOPIC, message, Promise())
    try:
        connector, target, mandatory = message.headers[_DESTINATION]
        target = decode_target(target) or TOPIC
    except (TypeError, ValueError):
        raise BusError(f"Its header {_DESTINATION!r} names no destination.") from None
    message = message._replace(headers=message.headers.remove(_DESTINATION) or EMPTY)
    return connector, Outgoing(target, message, Promise(), mandatory)


def pass_on(runtime: Runtime, message: Message) -> Promise:
    """Hand an `addressed` event to its brokers, even if full. The promise has their answer."""
    whole = Promise()
    try:
        connector, outgoing = unaddressed(message)
        brokers = runtime.brokers.main if connector is None else [runtime.client(connector)]
        copies = [_copy(runtime, broker, connector, outgoing) for broker in brokers]
    except BusError as error:
        promises.resolve(whole, Failure("refused", str(error)))
        return whole
    needed = len(copies) if runtime.confirm_all else 1
    promises.combine(whole, [copy.promise for _, copy in copies], needed)
    for broker, copy in copies:
        if len(copies) > needed and not broker.producer.wait_for_room(copy, 0, 0):
            broker.producer.shed()
        broker.producer.put(copy, UNBOUNDED)
    return whole


def _copy(
    runtime: Runtime, broker: BrokerClient | None, connector: str | None, event: Outgoing
) -> Copy:
    if broker is None:
        raise BusError(f"This bus has no connector {connector!r}. Add it, and replay the event.")
    broker.transport.check(event)
    stored = broker.in_process and runtime.brokers.stored
    return broker, event._replace(promise=Promise(), spool=stored)
