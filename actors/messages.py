"""Every message between the bus's actors, in the order in which an event meets them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from actors.model import DeadLetterCause, Delivery, Failure, Message, Outgoing
    from actors.plan import Plan
    from actors.ports import Change, ChannelHandle, Row
    from actors.promise import Promise
    from actors.subscription.control import Lease
    from actors.supervision import Ref, Setback


class Wake(NamedTuple):
    """There is something on your mailbox, or on your driver."""


WAKE = Wake()


# To the bus's supervisor


class Follow(NamedTuple):
    """The Plan has changed, in these links and subscriptions."""

    plan: Plan
    brokers: tuple[str, ...] = ()
    subscriptions: tuple[str, ...] = ()
    done: Promise | None = None
    """Resolved once the actors that it no longer names have ended."""


# To the Store


class Write(NamedTuple):
    """See `StoreClient.write`."""

    change: Change
    done: Callable[[Failure | None], None] | None
    claimed: int


class Read(NamedTuple):
    """See `StoreClient.read`."""

    stored_queue: str
    after: int
    through: int
    limit: int
    done: Callable[[Sequence[Row] | Failure], None]


# To the publisher actor


class Flush(NamedTuple):
    """Resolve this when everything before it is confirmed."""

    promise: Promise
    final: bool = False
    """Resolve it also when the broker is away, and stopping would lose nothing that persists."""


class Hold(NamedTuple):
    """Send nothing that came after this source was first expected."""

    key: str
    first: bool


class Release(NamedTuple):
    """Stop waiting for a source."""

    key: str
    for_good: bool


class Shed(NamedTuple):
    """Make room by dropping events that other brokers have confirmed."""


class Committed(NamedTuple):
    """The store has answered for the oldest batch that it was given."""

    failure: Failure | None


class Fetched(NamedTuple):
    """The next spilled rows."""

    rows: tuple[Row, ...]
    failure: Failure | None


class Attach(NamedTuple):
    """This Channel is ready to publish."""

    channel: Ref


class Detach(NamedTuple):
    """This Channel has ended, over something that it published if there is `blame`."""

    channel: Ref
    blame: str | None


class Down(NamedTuple):
    """The broker cannot be reached for now."""


class Answered(NamedTuple):
    """The broker has confirmed these entries, or with a `failure` declined them."""

    seqs: tuple[int, ...]
    failure: Failure | None


# To a Channel


class Send(NamedTuple):
    """Publish these entries of the publisher actor."""

    seqs: tuple[int, ...]
    batch: tuple[Outgoing, ...]


class Opened(NamedTuple):
    """See `ChannelHandle.opened`."""


class Confirmed(NamedTuple):
    """See `ChannelHandle.confirm`."""

    numbers: tuple[int, ...]


class Declined(NamedTuple):
    """See `ChannelHandle.decline`."""

    number: int
    failure: Failure


class Delivered(NamedTuple):
    """See `ChannelHandle.deliver`. The Channel passes it on to the Subscription."""

    deliveries: tuple[Delivery, ...]


class Ended(NamedTuple):
    """See `ChannelHandle.ended`."""

    cause: Setback | None


class Settled(NamedTuple):
    """What the Subscription decided about these tags."""

    acks: tuple[int, ...]
    requeues: tuple[int, ...]
    rejects: tuple[int, ...]


# To a Connection


class Open(NamedTuple):
    """See `ConnectionDriver.open`."""

    handle: ChannelHandle


class Publish(NamedTuple):
    """See `ConnectionDriver.publish`."""

    handle: ChannelHandle
    first: int
    batch: tuple[Outgoing, ...]


class Acks(NamedTuple):
    """Settlements in the form that costs the wire least."""

    requeues: tuple[int, ...]
    rejects: tuple[int, ...]
    through: int
    """Ack this tag and every unsettled one before it; 0 for none."""
    singles: tuple[int, ...]
    """Acks beyond a tag that is still open. Where acks keep their order, they only free credit."""


class Acknowledge(NamedTuple):
    """See `ConnectionDriver.settle`. It stands for `batches` items of `handle.moving`."""

    handle: ChannelHandle
    acks: Acks
    batches: int


class Resize(NamedTuple):
    """See `ConnectionDriver.resize`. The Subscription sends it through the Channel."""

    handle: ChannelHandle
    window: int


class Close(NamedTuple):
    """See `ConnectionDriver.close`."""

    handle: ChannelHandle


class Probe(NamedTuple):
    """See `ConnectionDriver.probe`."""

    answer: Callable[[float | None], None]


# To a Subscription. A plain int also is one: the call with that serial returned, and that is all.


class Joined(NamedTuple):
    """A Channel will deliver on this channel."""

    handle: ChannelHandle
    channel: Ref


class Lost(NamedTuple):
    """This channel has ended, and its tags mean nothing any more."""

    handle: ChannelHandle
    failed: bool


class Returned(NamedTuple):
    """The call for these events returned, having published what the promises stand for."""

    serials: tuple[int, ...]
    promises: tuple[Promise, ...]


class Raised(NamedTuple):
    """The call for these events failed, or could not be made."""

    serials: tuple[int, ...]
    cause: DeadLetterCause
    then: Literal["retry", "give_up", "requeue"]


class Expired(NamedTuple):
    """This event's ttl ran out before its call."""

    serial: int


class Decided(NamedTuple):
    """Somebody settled an event by hand."""

    serial: int
    verb: Literal["ack", "nack", "reject"]
    multiple: bool = False
    requeue: bool = False
    reason: str = ""
    promises: tuple[Promise, ...] = ()


class PublishConfirmed(NamedTuple):
    """A publish that these events were waiting for has its outcome."""

    serials: tuple[int, ...]
    failure: Failure | None


class Republished(NamedTuple):
    """The retry or dead letter that stands in for this event has its outcome."""

    serial: int
    failure: Failure | None


class Finished(NamedTuple):
    """Nothing more of this lease will be started, and nothing of it runs."""

    lease: Lease
    busy: float
    """How many seconds its calls took."""


class Replayed(NamedTuple):
    """Handle again these dead letters of a transient subscription."""

    messages: tuple[Message, ...]


class Overdue(NamedTuple):
    """A timer: this lease is slow, or its call may have timed out."""

    lease: Lease


class Due(NamedTuple):
    """A timer: this event has waited out its backoff."""

    serial: int


# To a Worker


class Work(NamedTuple):
    """Make the calls of this lease."""

    lease: Lease
