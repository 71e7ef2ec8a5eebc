"""The messages between the bus's actors, in the order in which an event meets them.

Each is a frozen value. It holds data, specs and references to actors, and the only thing in it
that can change is a promise. The Tracer's own messages are in `tracer.py`.
"""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from pyrsistent.typing import PMap

from actors.model import (
    Change,
    DeadLetterCause,
    Delivery,
    GroupMember,
    Job,
    Message,
    Origin,
    Outgoing,
    Row,
    Value,
)
from actors.plan import CrashLogSpec, Spec
from actors.promise import Failure, Promise, ValuePromise
from actors.supervision import Ref, Setback

# To the bus's supervisor. Each promise is resolved once the actors that must go have ended.


class Apply(NamedTuple):
    """Add a spec to the Plan, or replace the one of its name."""

    spec: Spec
    done: Promise


class RemoveBroker(NamedTuple):
    """Remove from the Plan a broker that no subscription uses."""

    name: str
    done: Promise


class RemoveSubscriptions(NamedTuple):
    """Remove these subscriptions from the Plan, or with None all of them."""

    keys: tuple[str, ...] | None
    done: Promise


class Rebind(NamedTuple):
    """Change a subscription's `patterns`. The supervisor passes the message on to its Channels.

    The promise is resolved once what is published afterwards will find the queue so bound.
    """

    key: str
    patterns: tuple[str, ...]
    done: Promise


# To the Store


class Write(NamedTuple):
    """Commit a change, and release the bytes that were claimed for it."""

    change: Change
    claimed: int
    done: Promise


class Read(NamedTuple):
    """Read the first rows with `after < seq <= through`."""

    stored_queue: str
    after: int
    through: int
    limit: int
    rows: ValuePromise[tuple[Row, ...]]


# To the publisher actor. An `Outgoing` is one too.


class Flush(NamedTuple):
    """Resolve the promise when every earlier event is confirmed."""

    promise: Promise
    final: bool = False
    """Also resolve it when the broker is away, and a stop would lose no persistent event."""


class Hold(NamedTuple):
    """Send nothing published since this consumer was subscribed, until its queue is bound."""

    key: str
    first: bool


class Release(NamedTuple):
    """Stop waiting for a consumer."""

    key: str
    for_good: bool


class Shed(NamedTuple):
    """Make room by dropping events that other brokers have confirmed."""


class Committed(NamedTuple):
    """The store has answered for the oldest batch that it was given."""

    failure: Failure | None


class Fetched(NamedTuple):
    """The store has read the next events to send, which were not kept in memory."""

    result: tuple[Row, ...] | Failure


class Attach(NamedTuple):
    """This Channel is ready to publish."""

    channel: Ref


class Detach(NamedTuple):
    """This Channel has ended. `blame` is the broker's complaint, if a publish was the cause."""

    channel: Ref
    blame: str | None


class Down(NamedTuple):
    """The broker cannot be reached for now."""


class Answered(NamedTuple):
    """The broker has confirmed these events, or with a `failure` declined them."""

    seqs: tuple[int, ...]
    failure: Failure | None


# To a Channel


class Send(NamedTuple):
    """Publish these events, which the publisher actor knows by `seqs`."""

    seqs: tuple[int, ...]
    batch: tuple[Outgoing, ...]


class Opened(NamedTuple):
    """The broker has declared and bound all that the channel needs."""


class Bound(NamedTuple):
    """The broker has answered a `Bind`, perhaps with a refusal."""

    refusal: str | None


class MeasureUnsent(NamedTuple):
    """Ask how many written bytes have yet to reach the broker; None if the system does not say.

    The Channel passes the message on to its Connection.
    """

    unsent: ValuePromise[int | None]


class Confirmed(NamedTuple):
    """The broker has confirmed the publishes with these numbers."""

    numbers: tuple[int, ...]


class Declined(NamedTuple):
    """The publish with this number has failed for good."""

    number: int
    failure: Failure


class AwaitingDestination(NamedTuple):
    """These publishes wait for their own address, and should hold up no others.

    The Channel passes the message on to the publisher actor, with the events' `seqs` as numbers.
    """

    numbers: tuple[int, ...]


class Delivered(NamedTuple):
    """The broker has delivered a batch. The Channel passes the message on to its Subscription."""

    deliveries: tuple[Delivery, ...]


class Capped(NamedTuple):
    """This Channel's window cannot grow past `window`. The Channel tells its Subscription."""

    handle: "ChannelHandle"
    window: int


class BrokerBehind(NamedTuple):
    """Whether the broker is late with an answer on this Channel, which tells its Subscription."""

    handle: "ChannelHandle"
    behind: bool


class OverPrefetch(NamedTuple):
    """This Channel holds more than its window, and other members could take the rest.

    The Channel passes the message on to its Subscription.
    """

    handle: "ChannelHandle"


class CountMembers(NamedTuple):
    """Ask whether a Channel's queue has other consumers. The Channel asks its Connection."""

    handle: "ChannelHandle"


class MembersCounted(NamedTuple):
    """The answer to `CountMembers`. The Channel passes the message on to its Subscription."""

    handle: "ChannelHandle"
    others: bool


class Members(NamedTuple):
    """The members of a partitioned group, sorted by name. `me` is the name of this Channel's."""

    me: str
    members: tuple[GroupMember, ...]
    until: float
    """Before this time on `time.monotonic`, no other member starts on this one's partitions."""


class HandOver(NamedTuple):
    """Give up a partition. Its Channel adds its handle, and passes this to the Subscription."""

    handle: "ChannelHandle | None"


class HandedOver(NamedTuple):
    """The answer to `HandOver`: all that had begun is settled, and the Channel may close."""


class Ended(NamedTuple):
    """The channel is over: for this reason, or with None because it was asked to close."""

    reason: Setback | None


class Settled(NamedTuple):
    """What the Subscription decided about these tags."""

    acks: tuple[int, ...]
    requeues: tuple[int, ...]
    rejects: tuple[int, ...]


# To a Connection


class ChannelHandle(Origin, frozen=True):
    """One incarnation of a Channel, as a driver sees it. Its methods only send it messages."""

    channel: Ref
    window: int = 0
    """How many unsettled deliveries the channel takes at first. This may be 0."""
    member: Ref | None = None
    """For a partition's Channel, the Channel of the member that owns the partition."""

    def opened(self) -> None:
        """Report that the broker has declared and bound all that the channel needs."""
        self.channel.tell(Opened())

    def bound(self, refusal: str | None = None) -> None:
        """Report that a binding is changed, or that the broker refused. The channel goes on."""
        self.channel.tell(Bound(refusal))

    def deliver(self, deliveries: Iterable[Delivery]) -> None:
        """Pass on all that one read brought, in order. This may come before `opened`."""
        self.channel.tell(Delivered(tuple(deliveries)))

    def shared(self) -> None:
        """Report that the channel holds more than its window, and its queue has other consumers."""
        self.channel.tell(OverPrefetch(self))

    def counted(self, *, others: bool) -> None:
        """Report whether the queue has other consumers. Say False if the broker does not tell."""
        self.channel.tell(MembersCounted(self, others))

    def capped(self, window: int) -> None:
        """Report that the channel's window cannot grow past this."""
        self.channel.tell(Capped(self, window))

    def behind(self, behind: bool) -> None:
        """Report that the broker is late with an answer that deliveries wait behind, or no more."""
        self.channel.tell(BrokerBehind(self, behind))

    def members(self, me: str, members: Iterable[GroupMember], until: float) -> None:
        """Report the members of a partitioned group, as in `Members`. Call this at each change."""
        self.channel.tell(Members(me, tuple(sorted(members)), until))

    def confirm(self, numbers: Iterable[int]) -> None:
        """Report that these publishes are safe, or were handed over if they do not persist."""
        self.channel.tell(Confirmed(tuple(numbers)))

    def decline(self, number: int, failure: Failure) -> None:
        """Report that this publish has failed for good. The channel goes on."""
        self.channel.tell(Declined(number, failure))

    def defer(self, numbers: Iterable[int]) -> None:
        """Report that these publishes wait for their address, so that others are sent meanwhile."""
        self.channel.tell(AwaitingDestination(tuple(numbers)))

    def ended(self, reason: Setback | None = None) -> None:
        """Report the end of the channel, not of its connection. With no reason, answers `close`."""
        self.channel.tell(Ended(reason))


class Open(NamedTuple):
    """Open a channel on the broker."""

    handle: ChannelHandle


class Publish(NamedTuple):
    """Publish these events, numbered from `first`."""

    handle: ChannelHandle
    first: int
    batch: tuple[Outgoing, ...]


class Acks(NamedTuple):
    """Settlements, folded into as few frames as the protocol allows."""

    requeues: tuple[int, ...]
    rejects: tuple[int, ...]
    through: int
    """Ack this tag and every unsettled one before it; 0 for none."""
    singles: tuple[int, ...]
    """Acks beyond a tag that is still open. Where acks keep their order, they only free credit."""


class Acknowledge(NamedTuple):
    """Send these settlements to the broker."""

    handle: ChannelHandle
    acks: Acks


class Resize(NamedTuple):
    """Change a channel's prefetch window. The Subscription sends this through the Channel."""

    handle: ChannelHandle
    window: int


class Bind(NamedTuple):
    """Bind a pattern to a queue that rebinds, or unbind it if it is not `wanted`."""

    handle: ChannelHandle
    pattern: str
    wanted: bool


class Close(NamedTuple):
    """Close a channel. A Channel that has crashed names the last tag that it passed on."""

    handle: ChannelHandle
    last_tag: int | None = None


class Probe(NamedTuple):
    """Ask when the broker has more to deliver. The answer is that of `ConnectionDriver.probe`."""

    due: ValuePromise[float | None]


# To a Subscription


class Joined(NamedTuple):
    """A Channel has started, and will deliver."""

    handle: ChannelHandle


class Lost(NamedTuple):
    """A Channel has ended, and its tags mean nothing any more."""

    handle: ChannelHandle
    failed: bool


class Classified(NamedTuple):
    """The Classifier has found the keys and ids of the oldest batch that it was sent."""

    deliveries: tuple[Delivery, ...]


class Succeeded(Value, frozen=True, gc=False):
    """The call for this event returned, and all that it published is safe: the usual ack."""

    serial: int


class Returned(NamedTuple):
    """The call for these events returned. Their acks must wait for these publishes."""

    serials: tuple[int, ...]
    publishes: tuple[Promise, ...]


class Raised(NamedTuple):
    """The call for these events failed, could not be made, or has deferred them."""

    serials: tuple[int, ...]
    cause: DeadLetterCause
    then: Literal["retry", "give_up", "requeue", "no_room", "defer"]
    """"no_room" is a requeue because the handler could not publish or begin a transaction."""
    counted: bool = False
    """Whether the subscription's circuit breaker counts this failure."""
    delay: float = 0.0
    """For how many seconds the events are deferred."""


class Expired(NamedTuple):
    """This event's ttl ran out before its call."""

    serial: int


class Decided(NamedTuple):
    """The application has called `ack`, `nack` or `reject`; or its inbox has the event already."""

    serial: int
    verb: Literal["ack", "nack", "reject", "duplicate"]
    multiple: bool = False
    requeue: bool = False
    reason: str = ""
    publishes: tuple[Promise, ...] = ()
    """What the running call had published, which an ack must wait for."""


class PublishConfirmed(NamedTuple):
    """A publish that the acks of these events were waiting for has its outcome."""

    serials: tuple[int, ...]
    failure: Failure | None


class Republished(NamedTuple):
    """The retry or dead letter that takes the place of this event has its outcome."""

    serial: int
    failure: Failure | None


class Notified(NamedTuple):
    """The answer to `Notify`: `on_dead` has returned, and what it published has its outcome."""

    serial: int


class Finished(NamedTuple):
    """Nothing more of this lease will be started, and nothing of it runs."""

    lease: int
    busy: float
    """How many seconds the lease's calls took."""


class NoWorker(NamedTuple):
    """The system has no thread, process or descriptor left for this lease's worker."""

    lease: int
    why: str


class EarlierCallEnded(NamedTuple):
    """A call of an earlier subscription has ended, and frees the keys held under these serials."""

    serials: tuple[int, ...]


class CrashesRead(NamedTuple):
    """The answer to `ReadCrashes`: the counts above 0 by fingerprint, or None if it has failed."""

    counts: PMap[str, int] | None
    refusal: str | None
    """Why the counts cannot be kept anywhere, if that is the failure."""


class CrashCountWritten(NamedTuple):
    """The answer to `CallBegins`: this lease may run."""

    lease: int


class Replayed(NamedTuple):
    """Handle again these dead letters of a transient subscription."""

    messages: tuple[Message, ...]


class Overdue(NamedTuple):
    """A timer: this lease is slow, or its call may have timed out."""

    lease: int


class Due(NamedTuple):
    """A timer: this event has waited out its backoff."""

    serial: int


class Wake(NamedTuple):
    """See what can run now: the control has changed, or a wait for a batch or rate is over."""


class Recovered(NamedTuple):
    """The deliveries that an ended Subscription could not give back, for its successor.

    These are the deliveries that a worker has begun, and those of transient queues.
    """

    jobs: tuple[Job, ...]
    retry_deadlines: PMap[int, float]
    """By serial, when the retry of each delivery that waits for one is due, on `time.monotonic`."""
    open: frozenset[int]
    """The serials of the deliveries that wait to be settled by hand."""
    decided: frozenset[int]
    """The serials that need no more handling, listed so that their keys are released."""


# To the CrashCounter


class ReadCrashes(NamedTuple):
    """Ask how often the process has died in the calls of a queue's events."""

    subscription: Ref
    log: CrashLogSpec


class CallBegins(NamedTuple):
    """Raise these crash counts by one until the lease ends. A repeat replaces the first message."""

    subscription: Ref
    lease: int
    log: CrashLogSpec
    counts: PMap[str, int]
    alone: bool
    """Whether the call must wait until no other call of the bus that runs alone is running."""


class CallEnded(NamedTuple):
    """Set these crash counts. The lease is over, unless it is given as 0, for none."""

    subscription: Ref
    lease: int
    log: CrashLogSpec
    counts: PMap[str, int]


# To a Worker


class Work(NamedTuple):
    """Make the calls of this lease."""

    lease: int


class Notify(NamedTuple):
    """Give this dead letter to the application's `on_dead`."""

    serial: int
    letter: Message
