"""The Channel actors. Each holds one channel's numbers or tags, and ends with its Connection."""

import logging
from collections import deque
from typing import Any, NamedTuple

from actors import messages
from actors import promise as promises
from actors.headers import HANDED_BACK
from actors.health import HealthRegistry, Readiness
from actors.model import Capabilities, QueueSpec
from actors.plan import ConsumerSpec
from actors.ports import BrokerClient, Outage, Poisoned
from actors.subscription.control import IDLE_UNUSED, IDLE_USED, SubscriptionControl
from actors.supervision import Actor, Ref, Timer

log = logging.getLogger("eventbus")

_REBIND_AFTER = 4.0


class Channel(Actor):
    """Opens its channel on the broker when it starts, and has it closed before it stops."""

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
        self._handle = messages.ChannelHandle(broker.name, queue, self.ref)
        self._last_tag = 0
        self._closing = self._closed = False

    def on_start(self) -> None:
        self._connection.tell(messages.Open(self._handle))

    def on_receive(self, message: object) -> None:
        match message:
            case messages.Opened():
                if not self._closing:
                    self._opened()
            case messages.Ended(None) if self._closing:
                self._closed = True
                self.stop()
            case messages.Ended(reason):
                if not self._closed:
                    # Many channels share a connection's reason, and each raise would lengthen it.
                    raise (reason or Outage("The broker ended the channel.")).with_traceback(None)
            case _:
                raise TypeError(f"{type(self).__name__} has no case for {message!r}")

    def on_shutdown(self) -> None:
        self.on_turn()
        self._close()

    def _close(self) -> None:
        if not self._closing:
            self._closing = True
            self._connection.tell(messages.Close(self._handle))
        if not self._connection.is_alive():
            self.stop()

    def on_stop(self) -> None:
        if not self._closing:
            self._health.set_restarting(self._key)
        self._report_end()
        if not self._closing:
            self._connection.tell(messages.Close(self._handle, self._last_tag))

    def _opened(self) -> None:
        self._health.set(self._key, Readiness.READY, "open")

    def _report_end(self) -> None:
        """Tell the actor that uses this channel that it is over, before the driver forgets it."""


class PublishChannel(Channel):
    """Numbers what the publisher actor sends, and tells it which events the broker confirms."""

    def __init__(
        self,
        key: str,
        broker: BrokerClient,
        health: HealthRegistry,
        connection: Ref,
        publisher: Ref,
    ) -> None:
        super().__init__(key, broker, None, connection, health)
        self._publisher = publisher
        self._next = 1
        self._seqs: dict[int, int] = {}

    def on_receive(self, message: object) -> None:
        match message:
            case messages.Send(seqs, batch):
                first, self._next = self._next, self._next + len(seqs)
                self._seqs.update(zip(range(first, self._next), seqs, strict=True))
                self._connection.tell(messages.Publish(self._handle, first, batch))
            case messages.MeasureUnsent():
                self._connection.tell(message)
            case messages.Confirmed(numbers):
                self._publisher.tell(messages.Answered(tuple(map(self._seqs.pop, numbers)), None))
            case messages.Declined(number, failure):
                self._publisher.tell(messages.Answered((self._seqs.pop(number),), failure))
            case messages.AwaitingDestination(numbers):
                self._publisher.tell(
                    messages.AwaitingDestination(tuple(map(self._seqs.__getitem__, numbers)))
                )
            case _:
                super().on_receive(message)

    def _opened(self) -> None:
        self._publisher.tell(messages.Attach(self.ref))
        super()._opened()

    def _report_end(self) -> None:
        blame = str(self.error) if isinstance(self.error, Poisoned) else None
        self._publisher.tell(messages.Detach(self.ref, blame))


class DeclareChannel(Channel):
    """Keeps a queue declared and bound. Later publishes wait until the queue is bound."""

    hibernate_after = IDLE_UNUSED

    def on_shutdown(self) -> None:
        self.hibernate_after = IDLE_USED  # Or the broker's answer would need another new thread.
        super().on_shutdown()

    def _opened(self) -> None:
        self._broker.producer.admit(self._key)
        super()._opened()


class ConsumeChannel(DeclareChannel):
    """Hands a queue's deliveries to the Subscription, and its settlements to the broker.

    It sends to the Subscription's mailbox, where nothing is lost if that actor has just ended.
    """

    def __init__(
        self,
        spec: ConsumerSpec,
        broker: BrokerClient,
        capabilities: Capabilities,
        connection: Ref,
        control: SubscriptionControl,
        health: HealthRegistry,
    ) -> None:
        super().__init__(spec.key, broker, spec.queue, connection, health)
        self._control = control
        window = control.window if control.open else 0
        self._handle = self._handle._replace(capabilities=capabilities, window=window)
        self._folder = AckFolder(ordered=broker.transport.features.ordered_acks)
        self._settled: list[messages.Settled] = []
        self._is_group = spec.queue.kind == "group"

    def on_start(self) -> None:
        self._control.mailbox.put(messages.Joined(self._handle))
        super().on_start()

    def on_receive(self, message: object) -> None:
        match message:
            case messages.Delivered(deliveries):
                self.hibernate_after = IDLE_USED
                if deliveries:
                    self._control.send(_as_published(message) if self._is_group else message)
                    self._last_tag = deliveries[-1].tag
            case (
                messages.OverPrefetch()
                | messages.Capped()
                | messages.BrokerBehind()
                | messages.MembersCounted()
            ):
                self._control.send(message)
            case messages.Settled():
                self._settled.append(message)
            case messages.Resize() | messages.CountMembers():
                self._connection.tell(message)
            case _:
                super().on_receive(message)

    def on_turn(self) -> None:
        if self._settled:
            acks: list[int] = []
            requeues: list[int] = []
            rejects: list[int] = []
            for batch in self._settled:
                acks += batch.acks
                requeues += batch.requeues
                rejects += batch.rejects
            self._settled.clear()
            folded = self._folder.settle(acks, requeues, rejects)
            self._connection.tell(messages.Acknowledge(self._handle, folded))

    def _report_end(self) -> None:
        self._control.send_lost(messages.Lost(self._handle, failed=self.error is not None))


def _as_published(batch: messages.Delivered) -> messages.Delivered:
    """The batch, without the header by which members hand events back to their group."""
    if not [d for d in batch.deliveries if d.message.attempt and HANDED_BACK in d.message.headers]:
        return batch
    from actors.subscription.unmatched import without_hand_back_headers

    return without_hand_back_headers(batch)


class _BindAgain(NamedTuple):
    """A timer: ask again for the patterns that the broker has refused."""


class RebindChannel(ConsumeChannel):
    """Consumes a queue whose patterns change, and binds and unbinds them one at a time.

    A refused pattern keeps the Channel from being ready, but the events of the others still come.
    """

    def __init__(self, patterns: tuple[str, ...], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._wanted = dict.fromkeys(patterns)
        self._bound: set[str] = set()
        self._refused: dict[str, str] = {}
        self._asked: messages.Bind | None = None
        self._waiting: list[promises.Promise] = []
        self._is_open = False
        self._retry: Timer | None = None

    def on_receive(self, message: object) -> None:
        match message:
            case messages.Rebind(_, patterns, done):
                self._wanted = dict.fromkeys(patterns)
                self._refused = {p: why for p, why in self._refused.items() if p in self._wanted}
                self._waiting.append(done)
            case messages.Bound(refusal) if self._asked is not None:
                (_, pattern, wanted), self._asked = self._asked, None
                if not wanted:
                    self._bound.remove(pattern)
                elif refusal is None:
                    self._bound.add(pattern)
                elif pattern in self._wanted:
                    self._refused[pattern] = refusal
            case _BindAgain():
                self._retry = None
                self._refused.clear()
            case _:
                super().on_receive(message)
                return
        self._advance()

    def _opened(self) -> None:
        self._is_open = True
        self._advance()

    def _advance(self) -> None:
        """Ask for the next change of a binding. If none is left, report the Channel's state."""
        if self._closing or not self._is_open:
            self._answer()  # Publishes are held back until a Channel has opened.
            return
        if self._asked is not None:
            return
        missing = (p for p in self._wanted if p not in self._bound and p not in self._refused)
        if pattern := next(iter(self._bound - self._wanted.keys()), None) or next(missing, None):
            self._asked = messages.Bind(self._handle, pattern, pattern in self._wanted)
            self._connection.tell(self._asked)
            return
        if not self._refused:
            super()._opened()
        else:
            pattern, refusal = min(self._refused.items())
            why = f"The broker refused {pattern!r}: {refusal}. Check what this user may read."
            self._broker.producer.admit(self._key)
            if self._health.set(self._key, Readiness.REFUSED, why):
                log.warning("%s: %s", self._broker.name, why)
            self._retry = self._retry or self.after(_REBIND_AFTER, _BindAgain())
        self._answer()

    def _answer(self) -> None:
        while self._waiting:
            promises.resolve(self._waiting.pop())


class AckFolder:
    """Folds one channel's settlements, in any order, into few acks that its protocol allows."""

    def __init__(self, *, ordered: bool) -> None:
        self._ordered = ordered
        self._listed = 0
        """The tags after this one are all open, and are not in `_open` or `_order`."""
        self._open: set[int] = set()
        self._order: deque[int] = deque()

    def settle(self, acks: list[int], requeues: list[int], rejects: list[int]) -> messages.Acks:
        """Fold these settlements into the `Acks` to send. Each tag must be settled only once."""
        still_open, order, after = self._open, self._order, self._listed
        if not (still_open or requeues or rejects):
            through = after + len(acks)
            if acks and acks == list(range(after + 1, through + 1)):
                self._listed = through
                return messages.Acks((), (), through, ())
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
            return messages.Acks(tuple(requeues), tuple(rejects), max(acks, default=0), ())
        before = [tag for tag in acks if tag < first_open]
        singles = tuple(tag for tag in acks if tag > first_open)
        if self._ordered:
            return messages.Acks(tuple(requeues), (), first_open - 1 if before else 0, singles)
        return messages.Acks(tuple(requeues), tuple(rejects), max(before, default=0), singles)
