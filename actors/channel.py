"""The Channel actors: each holds one flow's protocol state, and never outlives its connection."""

from __future__ import annotations

from typing import TYPE_CHECKING

from actors.acks import Tags
from actors.messages import (
    Acknowledge,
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
from actors.ports import Flow, Outage, Poisoned
from actors.supervision import Actor, Ref

if TYPE_CHECKING:
    from actors.board import Board
    from actors.desk import Desk
    from actors.plan import Feed, Link
    from actors.ports import Terms
    from actors.values import Source

IDLE_UNUSED = 0.02
IDLE_USED = 5.0
"""How long the actors of a subscription keep their threads, before and after its first event."""


class Channel(Actor):
    """Opens its flow when it starts, and has the wire close it before it stops."""

    def __init__(
        self, key: str, link: Link, source: Source | None, connection: Ref, board: Board
    ) -> None:
        super().__init__()
        self._key = key
        self._link = link
        self._connection = connection
        self._board = board
        self._flow = Flow(link.name, source, 0, self.ref.tell)
        self._closing = False

    def on_start(self) -> None:
        self._connection.tell(Open(self._flow))

    def on_receive(self, message: object) -> None:
        match message:
            case Opened():
                if not self._closing:
                    self._opened()
            case Ended(cause):
                if cause is not None or not self._closing:
                    # Many flows share a connection's cause, and each raise would lengthen it.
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
            self._board.doubt(self._key)
        self._left()
        self._close()

    def _left(self) -> None:
        """Tell the other side that the flow is over, before the wire forgets it."""

    def _opened(self) -> None:
        self._board.set(self._key, True, "open")

    def _close(self) -> None:
        if not self._closing:
            self._closing = True
            self._connection.tell(Close(self._flow))


class PublishChannel(Channel):
    """Numbers what the Outbox sends, and turns the broker's numbers back into the Outbox's."""

    def __init__(self, key: str, link: Link, connection: Ref, outbox: Ref, board: Board) -> None:
        super().__init__(key, link, None, connection, board)
        self._outbox = outbox
        self._next = 1
        self._seqs: dict[int, int] = {}

    def on_receive(self, message: object) -> None:
        match message:
            case Send(seqs, batch):
                first, self._next = self._next, self._next + len(seqs)
                self._seqs.update(zip(range(first, self._next), seqs, strict=True))
                self._connection.tell(Publish(self._flow, first, batch))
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
        self._link.inlet.admit(self._key)
        super()._opened()


class ConsumeChannel(DeclareChannel):
    """Hands a source's deliveries to the Subscription, and its settlements to the broker.

    It writes to the Subscription's desk, where nothing is lost if that actor has just ended.
    """

    def __init__(
        self,
        feed: Feed,
        link: Link,
        terms: Terms,
        connection: Ref,
        desk: Desk,
        board: Board,
    ) -> None:
        super().__init__(feed.key, link, feed.source, connection, board)
        self._desk = desk
        self._flow.terms = terms._replace(keyed=desk.policy.keyed)
        self._flow.window = desk.window if desk.open else 0
        self._tags = Tags(ordered=link.transport.features.ordered_acks)
        self._settled: list[Settled] = []
        self._reached = 0

    def on_start(self) -> None:
        self._desk.post(Joined(self._flow, self.ref))
        super().on_start()

    def on_receive(self, message: object) -> None:
        match message:
            case Delivered(deliveries):
                self.hibernate_after = IDLE_USED
                if deliveries:
                    self._desk.send(message)
                    self._reached = deliveries[-1].tag
                self._flow.moving.pop()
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
            self._connection.tell(Acknowledge(self._flow, planned, len(batches)))

    def _left(self) -> None:
        self._flow.reached = self._reached
        self._desk.send(Lost(self._flow, failed=self.error is not None))
