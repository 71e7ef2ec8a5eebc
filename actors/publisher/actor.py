"""The publisher actor: accepted, unconfirmed events, in order, with their receipts."""

import logging
from collections.abc import Sequence
from time import monotonic
from typing import Any, NamedTuple

from actors import messages
from actors import promise as promises
from actors.health import HealthRegistry, Readiness
from actors.model import Change, Outgoing, Row
from actors.promise import Failure
from actors.publisher.backlog import WINDOW
from actors.publisher.buffer import PublishBuffer
from actors.supervision import Ref
from actors.supervision._actor import DurableActor, Run

log = logging.getLogger("eventbus")

_EXPIRED = Failure("expired", "The event's ttl ran out before the broker could take it.")
_LOST = Failure("lost", "The connection ended, and an event with persist=False is not sent again.")
_REREAD_AFTER = 5.0
_ABSENT_AFTER = 1.0
"""A connected broker that answers sooner is only slow, and none of its events is shed."""


class _Reread(NamedTuple):
    """A timer: try again to read from a store that has failed."""


class PublisherActor(DurableActor):
    """Sends a broker the events in its publish buffer, and resolves their promises.

    With a store, an event is committed there first. The backlog belongs to the buffer, since an
    accepted event has no other place to go back to when this actor ends.
    """

    batched = Outgoing

    def __init__(self, key: str, buffer: PublishBuffer, health: HealthRegistry) -> None:
        super().__init__(buffer.mailbox)
        self._key = key
        self._buffer = buffer
        self._backlog = buffer.backlog
        self._health = health
        self._counters = health.counters(key)
        self._channel: Ref | None = None
        self._may_read = True
        self._stalled_since: float | None = None

    def on_start(self) -> None:
        self._rewind(None)

    def on_receive(self, message: object) -> None:
        match message:
            case Run(events):
                self._accept(events)
            case messages.Answered(seqs, failure):
                self._stalled_since = None
                self._finish(seqs, failure)
            case messages.Committed(failure):
                saved, keep = failure is None, not self._buffer.down
                self._resolve(self._backlog.committed(saved=saved, keep_mandatory=keep), failure)
            case messages.Fetched(result):
                self._fetched(result)
            case messages.Flush():
                self._backlog.flushes.append((self._backlog.next_seq, message))
            case messages.Hold(key, first):
                self._backlog.hold(key, first=first)
            case messages.Release(key, for_good):
                self._backlog.release(key, for_good=for_good)
            case messages.Attach(channel):
                self._rewind(None)
                self._channel, self._buffer.down = channel, False
            case messages.Detach(channel, blame):
                if channel is self._channel:
                    self._rewind(blame)
            case messages.Down():
                self._buffer.down = True
                for seq in self._backlog.stored:
                    promises.resolve(self._backlog.entries[seq].promise)
            case messages.Shed():
                self._shed()
            case _Reread():
                self._may_read = True
            case _:
                raise TypeError(f"The publisher actor has no case for {message!r}")

    def on_turn(self) -> None:
        self._send()
        self._fetch()
        self._buffer.update_room()
        if self._backlog.flushes:
            self._answer_flushes()

    def _take(self) -> list[Any]:
        return self._buffer.take(super()._take)

    def _shed(self) -> None:
        self._stalled_since = since = self._stalled_since or monotonic()
        if self._buffer.down or monotonic() - since >= _ABSENT_AFTER:
            shed, _ = self._backlog.finish(self._backlog.shed(self._buffer.limit // 10 + 1))
            self._counters["shed"] += len(shed)
            for entry in shed:
                promises.resolve(entry.promise, Failure("lost", "Confirmed by another broker."))

    def _accept(self, batch: Sequence[Outgoing]) -> None:
        buffer, store = self._buffer, self._buffer.store
        seqs = buffer.enter_backlog(batch)
        self._counters["published"] += len(seqs)
        if store is not None:
            rows = tuple(
                Row(seq, entry.message, entry.target, entry.mandatory)
                for seq in seqs
                if (entry := self._backlog.entries[seq]).spool
            )
            change = Change(put=((buffer.stored_queue, rows),) if rows else ())
            put = buffer.mailbox.put
            store.write(
                change, lambda failure: put(messages.Committed(failure)), buffer.take_claim()
            )

    def _fetch(self) -> None:
        """Read from the store the events that are next to be sent, if they are not in memory."""
        buffer, backlog = self._buffer, self._backlog
        if buffer.store is None or backlog.fetching or not (self._channel and self._may_read):
            return
        if (gap := backlog.gap()) is not None:
            backlog.fetching = gap

            def done(rows: Sequence[Row] | Failure) -> None:
                buffer.mailbox.put(
                    messages.Fetched(rows if isinstance(rows, Failure) else tuple(rows))
                )

            buffer.store.read(buffer.stored_queue, gap.after, gap.through, 2 * WINDOW, done)

    def _fetched(self, result: Sequence[Row] | Failure) -> None:
        asked, self._backlog.fetching = self._backlog.fetching, None
        if isinstance(result, Failure):
            self._may_read = False
            self.after(_REREAD_AFTER, _Reread())
            self._health.set(self._key, Readiness.DOWN, result.text)
        elif asked is not None:
            self._backlog.fetched(asked, result)
            self._health.set(self._key, Readiness.READY)

    def _send(self) -> None:
        while self._channel is not None and (seqs := self._backlog.sendable()):
            batch = tuple(map(self._backlog.entries.__getitem__, seqs))
            if any([entry.message.expires for entry in batch]):  # noqa: C419 (a list is quicker)
                now, entries = monotonic(), self._backlog.entries
                late = [seq for seq in seqs if (entries[seq].message.expires or now) < now]
                self._finish(late, _EXPIRED)
                seqs = [seq for seq in seqs if seq in entries]
                batch = tuple(map(entries.__getitem__, seqs))
            if seqs:
                self._channel.tell(messages.Send(tuple(seqs), batch))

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
        letter = buffer.dead_letter(buffer.broker, self._backlog.entries[seq], failure)

        def remove_row() -> None:
            if store is not None and promises.outcome(letter) is promises.SAFE:
                store.write(Change(remove=((buffer.stored_queue, (seq,)),)), None)

        promises.when_resolved(letter, remove_row)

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
        backlog, oldest = self._backlog, self._backlog.oldest()
        may_stop = self._buffer.down and any(flush.final for _, flush in backlog.flushes)
        may_stop = may_stop and not backlog.unsafe()
        waiting = []
        for seq, flush in backlog.flushes:
            if seq <= oldest or (flush.final and may_stop):
                promises.resolve(flush.promise)
            else:
                waiting.append((seq, flush))
        backlog.flushes = waiting
