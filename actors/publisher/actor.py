"""The publisher actor actor: accepted, unconfirmed events, in order, with their receipts."""

from __future__ import annotations

import logging
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from actors import promise as promises
from actors.messages import (
    Answered,
    Attach,
    Committed,
    Detach,
    Down,
    Fetched,
    Flush,
    Hold,
    Release,
    Send,
    Shed,
    Wake,
)
from actors.model import Failure, Outgoing, ToDead, ToReply, ToRetry
from actors.ports import Change, Row
from actors.publisher.backlog import WINDOW
from actors.supervision import Actor, Ref

if TYPE_CHECKING:
    from collections.abc import Sequence

    from actors.health import HealthRegistry
    from actors.publisher.buffer import PublishBuffer

log = logging.getLogger("eventbus")

_COPIES = frozenset((ToRetry, ToDead, ToReply))
_EXPIRED = Failure("expired", "The event's ttl ran out before the broker could take it.")
_LOST = Failure("lost", "The connection ended, and an event with persist=False is not sent again.")
_REREAD_AFTER = 5.0
_ABSENT_AFTER = 1.0
"""A connected broker that answers sooner is only slow, and none of its events is shed."""


class _Reread(NamedTuple):
    pass


class PublisherActor(Actor):
    """Feeds the publishing Channel from the publish buffer, by way of the store if there is one."""

    def __init__(self, key: str, buffer: PublishBuffer, health: HealthRegistry) -> None:
        super().__init__()
        self._key = key
        self._buffer = buffer
        self._backlog = buffer.backlog
        self._health = health
        self._counters = health.counters(key)
        self._channel: Ref | None = None
        self._may_read = True
        self._stalled_since: float | None = None

    def on_start(self) -> None:
        self._buffer.attach(self.ref)
        self._rewind(None)

    def on_receive(self, message: object) -> None:
        match message:
            case Wake():
                pass
            case Answered(seqs, failure):
                self._stalled_since = None
                self._finish(seqs, failure)
            case Attach(channel):
                self._read_mailbox()  # A `Down` there is about an earlier connection.
                self._rewind(None)
                self._channel, self._buffer.down = channel, False
            case Detach(channel, blame):
                if channel is self._channel:
                    self._rewind(blame)
            case _Reread():
                self._may_read = True
            case _:
                raise TypeError(f"Outbox has no case for {message!r}")

    def on_turn(self) -> None:
        self._read_mailbox()
        self._send()
        if self._buffer.store is not None:
            self._fetch()
        self._buffer.count(self._backlog.held)
        if self._buffer.flushes:
            self._answer_flushes()

    def on_stop(self) -> None:
        self._read_mailbox()

    def _read_mailbox(self) -> None:
        self._buffer.serve(Outgoing, self._accept, self._obey)

    def _obey(self, message: object) -> None:
        match message:
            case Flush():
                self._buffer.flushes.append((self._backlog.mark, message))
            case Hold(key, first):
                self._backlog.hold(key, first=first)
            case Release(key, for_good):
                self._backlog.release(key, for_good=for_good)
            case Committed(failure):
                self._committed(failure)
            case Fetched(rows, failure):
                self._fetched(rows, failure)
            case Down():
                self._buffer.down = True
                for seq in self._backlog.stored:
                    promises.resolve(self._backlog.entries[seq].promise)
            case Shed():
                self._shed()

    def _shed(self) -> None:
        self._stalled_since = since = self._stalled_since or monotonic()
        if self._buffer.down or monotonic() - since >= _ABSENT_AFTER:
            shed, _ = self._backlog.finish(self._backlog.shed(self._buffer.limit // 10 + 1))
            self._counters["shed"] += len(shed)
            for entry in shed:
                promises.resolve(entry.promise, Failure("lost", "Confirmed by another broker."))

    def _accept(self, batch: list[Outgoing]) -> None:
        buffer, store = self._buffer, self._buffer.store
        with buffer.counting:
            buffer.taken -= len(batch)
            if not _COPIES.isdisjoint([type(entry.target) for entry in batch]):
                for entry in batch:
                    if type(entry.target) in _COPIES:
                        self._backlog.accept_copy(entry)
                batch = [entry for entry in batch if type(entry.target) not in _COPIES]
            seqs = self._backlog.accept(batch, commit=store is not None)
        self._counters["published"] += len(batch)
        if store is not None:
            rows = tuple(
                Row(seq, entry.message, entry.target, entry.mandatory)
                for seq, entry in zip(seqs, batch, strict=True)
                if entry.spool
            )
            change = Change(put=((buffer.stored_queue, rows),) if rows else ())
            store.write(
                change, lambda failure: buffer.post(Committed(failure)), buffer.take_claim()
            )

    def _committed(self, failure: Failure | None) -> None:
        entries = self._backlog.committed(saved=not failure, keep_mandatory=not self._buffer.down)
        self._resolve(entries, failure)

    def _fetch(self) -> None:
        buffer, gap = self._buffer, self._backlog.gap()
        if gap and buffer.store and self._channel and self._may_read and not buffer.fetching:
            buffer.fetching = gap

            def done(result: Sequence[Row] | Failure) -> None:
                if isinstance(result, Failure):
                    buffer.post(Fetched((), result))
                else:
                    buffer.post(Fetched(tuple(result), None))

            buffer.store.read(buffer.stored_queue, gap.after, gap.through, 2 * WINDOW, done)

    def _fetched(self, rows: Sequence[Row], failure: Failure | None) -> None:
        asked, self._buffer.fetching = self._buffer.fetching, None
        if failure is not None:
            self._may_read = False
            self.after(_REREAD_AFTER, _Reread())
            self._health.set(self._key, False, failure.text)
        elif asked is not None:
            self._backlog.fetched(asked, rows)
            self._health.set(self._key, True, "running")

    def _send(self) -> None:
        while self._channel is not None and (seqs := self._backlog.launch()):
            batch = tuple(map(self._backlog.entries.__getitem__, seqs))
            if any([entry.message.expires for entry in batch]):  # noqa: C419 (a list is quicker)
                now, entries = monotonic(), self._backlog.entries
                late = [seq for seq in seqs if (entries[seq].message.expires or now) < now]
                self._finish(late, _EXPIRED)
                seqs = [seq for seq in seqs if seq in entries]
                batch = tuple(map(entries.__getitem__, seqs))
            if seqs:
                self._channel.tell(Send(tuple(seqs), batch))

    def _rewind(self, blame: str | None) -> None:
        self._channel = None
        culprit, lost = self._backlog.rewind(blame=blame is not None)
        self._finish(culprit, Failure("refused", blame or ""))
        self._finish(lost, Failure("refused", blame) if blame and len(lost) == 1 else _LOST)

    def _finish(self, seqs: Sequence[int], failure: Failure | None) -> None:
        if failure is not None and failure is not _EXPIRED:
            # Whoever was told that the event is safe cannot be told otherwise: keep it.
            promised = [
                seq
                for seq in seqs
                if seq in self._backlog.stored
                and promises.outcome(self._backlog.entries[seq].promise) is promises.SAFE
            ]
            for seq in promised:
                self._dead_letter(seq, failure)
        entries, rows = self._backlog.finish(seqs)
        if rows and self._buffer.store is not None:
            self._buffer.store.write(
                Change(remove=((self._buffer.stored_queue, tuple(rows)),)), None
            )
        if failure is None:
            self._counters["confirmed"] += len(entries)
        self._resolve(entries, failure)

    def _dead_letter(self, seq: int, failure: Failure) -> None:
        buffer, store = self._buffer, self._buffer.store
        self._backlog.stored.discard(seq)
        grave = buffer.dead_letter(buffer.broker, self._backlog.entries[seq], failure)

        def remove_row() -> None:
            if store is not None and promises.outcome(grave) is promises.SAFE:
                store.write(Change(remove=((buffer.stored_queue, (seq,)),)), None)

        promises.when_resolved(grave, remove_row)

    def _resolve(self, entries: Sequence[Outgoing], failure: Failure | None) -> None:
        if failure is not None and entries:
            self._counters["failed"] += len(entries)
            first = entries[0].message
            more = f" and {len(entries) - 1} more" if len(entries) > 1 else ""
            log.warning(
                "Event %r on %r%s did not reach %s: %s",
                *(first.id, first.topic, more, self._buffer.broker, failure.text),
            )
        for entry in entries:
            promises.resolve(entry.promise, failure or promises.SAFE)

    def _answer_flushes(self) -> None:
        buffer, oldest = self._buffer, self._backlog.oldest()
        at_rest = buffer.down and any(flush.final for _, flush in buffer.flushes)
        at_rest = at_rest and not self._backlog.unsafe()
        for mark, flush in buffer.flushes:
            if mark <= oldest or (flush.final and at_rest):
                promises.resolve(flush.promise)
        buffer.flushes = [
            pair for pair in buffer.flushes if promises.outcome(pair[1].promise) is None
        ]
