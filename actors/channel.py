"""The Channel actors: each holds one channel's protocol state, and never outlives its
connection.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

from actors.messages import (
    Acknowledge,
    Acks,
    Answered,
    Attach,
    Close,
    Confirmed,
    Declined,
    Delivered,
    Detach,
    Ended,
    Joined,
    Lost,
    Open,
    Opened,
    Publish,
    Resize,
    Send,
    Settled,
)
from actors.ports import ChannelHandle, Outage, Poisoned
from actors.supervision import Actor, Ref

if TYPE_CHECKING:
    from actors.health import HealthRegistry
    from actors.model import QueueSpec
    from actors.plan import BrokerClient, ConsumerSpec
    from actors.ports import Capabilities
    from actors.subscription.control import SubscriptionControl

IDLE_UNUSED = 0.02
IDLE_USED = 5.0
"""How long the actors of a subscription keep their threads, before and after its first event."""


class Channel(Actor):
    """Opens its channel when it starts, and has the driver close it before it stops."""

    def __init__(
        self,
        key: str,
        broker: BrokerClient,
        queue: QueueSpec | None,
        connection: Ref,
        health: HealthRegistry,
    ) -> None:
        super().__init__()
        self._key = key
        self._broker = broker
        self._connection = connection
        self._health = health
        self._handle = ChannelHandle(broker.name, queue, 0, self.ref.tell)
        self._closing = False

    def on_start(self) -> None:
        self._connection.tell(Open(self._handle))

    def on_receive(self, message: object) -> None:
        match message:
            case Opened():
                if not self._closing:
                    self._opened()
            case Ended(cause):
                if cause is not None or not self._closing:
                    # Many channels share a connection's cause, and each raise would lengthen it.
                    raise (cause or Outage("The broker ended the channel.")).with_traceback(None)
                self.stop()
            case _:
                raise TypeError(f"{type(self).__name__} has no case for {message!r}")

    def on_shutdown(self) -> None:
        self.on_turn()
        self._close()
        if not self._connection.is_alive():
            self.stop()

    def on_stop(self) -> None:
        if not self._closing:
            self._health.doubt(self._key)
        self._left()
        self._close()

    def _left(self) -> None:
        """Tell the other side that the channel is over, before the driver forgets it."""

    def _opened(self) -> None:
        self._health.set(self._key, True, "open")

    def _close(self) -> None:
        if not self._closing:
            self._closing = True
            self._connection.tell(Close(self._handle))


class PublishChannel(Channel):
    """Numbers what the publisher actor sends, and turns the broker's numbers back into the
    publisher actor's.
    """

    def __init__(
        self, key: str, broker: BrokerClient, connection: Ref, outbox: Ref, health: HealthRegistry
    ) -> None:
        super().__init__(key, broker, None, connection, health)
        self._outbox = outbox
        self._next = 1
        self._seqs: dict[int, int] = {}

    def on_receive(self, message: object) -> None:
        match message:
            case Send(seqs, batch):
                first, self._next = self._next, self._next + len(seqs)
                self._seqs.update(zip(range(first, self._next), seqs, strict=True))
                self._connection.tell(Publish(self._handle, first, batch))
            case Confirmed(numbers):
                self._outbox.tell(Answered(tuple(map(self._seqs.pop, numbers)), None))
            case Declined(number, failure):
                self._outbox.tell(Answered((self._seqs.pop(number),), failure))
            case _:
                super().on_receive(message)

    def _left(self) -> None:
        blame = str(self.error) if isinstance(self.error, Poisoned) else None
        self._outbox.tell(Detach(self.ref, blame))

    def _opened(self) -> None:
        self._outbox.tell(Attach(self.ref))
        super()._opened()


class DeclareChannel(Channel):
    """Keeps a source declared and bound. Later publishes wait until it is."""

    hibernate_after = IDLE_UNUSED

    def _opened(self) -> None:
        self._broker.producer.admit(self._key)
        super()._opened()


class ConsumeChannel(DeclareChannel):
    """Hands a source's deliveries to the Subscription, and its settlements to the broker.

    It writes to the Subscription's control, where nothing is lost if that actor has just ended.
    """

    def __init__(
        self,
        consumer: ConsumerSpec,
        broker: BrokerClient,
        capabilities: Capabilities,
        connection: Ref,
        control: SubscriptionControl,
        health: HealthRegistry,
    ) -> None:
        super().__init__(consumer.key, broker, consumer.queue, connection, health)
        self._control = control
        self._handle.capabilities = capabilities._replace(keyed=control.policy.keyed)
        self._handle.window = control.window if control.open else 0
        self._tags = Tags(ordered=broker.transport.features.ordered_acks)
        self._settled: list[Settled] = []
        self._reached = 0

    def on_start(self) -> None:
        self._control.post(Joined(self._handle, self.ref))
        super().on_start()

    def on_receive(self, message: object) -> None:
        match message:
            case Delivered(deliveries):
                self.hibernate_after = IDLE_USED
                if deliveries:
                    self._control.send(message)
                    self._reached = deliveries[-1].tag
                self._handle.moving.pop()
            case Settled():
                self._settled.append(message)
            case Resize():
                self._connection.tell(message)
            case _:
                super().on_receive(message)

    def on_turn(self) -> None:
        if self._settled:
            batches, self._settled = self._settled, []
            acks: list[int] = []
            requeues: list[int] = []
            rejects: list[int] = []
            for batch in batches:
                acks += batch.acks
                requeues += batch.requeues
                rejects += batch.rejects
            planned = self._tags.settle(acks, requeues, rejects)
            self._connection.tell(Acknowledge(self._handle, planned, len(batches)))

    def _left(self) -> None:
        self._handle.reached = self._reached
        self._control.send(Lost(self._handle, failed=self.error is not None))


class Tags:
    """The delivery tags of one channel. Has no thread, clock or socket."""

    def __init__(self, *, ordered: bool) -> None:
        self._ordered = ordered
        self._listed = 0
        """The tags after this one are all open, and are not in `_open` or `_order`."""
        self._open: set[int] = set()
        self._order: deque[int] = deque()

    def settle(self, acks: list[int], requeues: list[int], rejects: list[int]) -> Acks:
        """What to tell the broker. Each tag is settled once."""
        still_open, order, after = self._open, self._order, self._listed
        if not (still_open or requeues or rejects):
            through = after + len(acks)
            if acks and acks == list(range(after + 1, through + 1)):
                self._listed = through
                return Acks((), (), through, ())
        self._listed = max(after, *acks, *requeues, *rejects, 0)
        still_open.update(range(after + 1, self._listed + 1))
        order.extend(range(after + 1, self._listed + 1))
        still_open.difference_update(acks, requeues, rejects)
        if self._ordered:
            # Such a protocol has no word for a reject, and its tag must not block those after it.
            acks, rejects = acks + rejects, []
        if not still_open:
            order.clear()
        elif len(order) > 2 * len(still_open) + 1000:
            order = self._order = deque(sorted(still_open))
        while order and order[0] not in still_open:
            order.popleft()
        first_open = order[0] if order else self._listed + 1
        if not order and not self._ordered:
            return Acks(tuple(requeues), tuple(rejects), max(acks, default=0), ())
        before = [tag for tag in acks if tag < first_open]
        singles = tuple(tag for tag in acks if tag > first_open)
        if self._ordered:
            return Acks(tuple(requeues), (), first_open - 1 if before else 0, singles)
        return Acks(tuple(requeues), tuple(rejects), max(before, default=0), singles)
