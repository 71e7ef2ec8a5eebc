"""The publisher actor, which keeps accepted events in order until their broker confirms them."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from actors import messages
from actors import promise as promises
from actors.health import BrokerKeys, HealthRegistry, Readiness
from actors.log import log_event
from actors.model import Change, Outgoing, Row, ToQueue, ToRetry
from actors.promise import Failure, ValuePromise
from actors.publisher.backlog import WINDOW
from actors.publisher.buffer import CopyPromise, PublishBuffer
from actors.stall import CheckProgress, Stall, StallDetector
from actors.supervision import Ref
from actors.supervision._actor import DurableActor, Run
from actors.supervision._clock import monotonic

log = logging.getLogger("eventbus")

_EXPIRED = Failure("expired", "The event's ttl ran out before the broker could take it.")
_LOST = Failure("lost", "The connection ended, and an event with persist=False is not sent again.")
_REREAD_AFTER = 5.0
_ABSENT_AFTER = 1.0
"""For how many seconds a connected broker may be silent before its events can be shed."""
_UNANSWERED = Stall(
    "The broker is connected, but has confirmed no event for 5 s. Check its log, its disk and the "
    "queues that the events go to, and the network."
)


class _Reread(NamedTuple):
    """A timer: try again to read from a store that has failed."""


class _Measured(NamedTuple):
    """The answer to `MeasureUnsent`."""

    unsent: int | None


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
        self._warned_retries: set[tuple[str, str]] = set()
        """The queues whose refused retries have been logged, each with the reason."""
        self._first_shed_request: float | None = None
        subject = f"Publishing to {buffer.broker.removeprefix('$')}"
        self._detector = StallDetector(self, key, subject, health, self._diagnose)
        self._progress = 0
        self._unsent: int | None = 0
        """What the Connection last said about the bytes that have yet to reach the broker."""

    def on_start(self) -> None:
        self._rewind(None)

    def on_receive(self, message: object) -> None:
        match message:
            case Run(events):
                self._accept(events)
            case messages.Answered(seqs, failure):
                self._first_shed_request = None
                self._progress += 1
                self._finish(seqs, failure)
            case messages.AwaitingDestination(seqs):
                self._backlog.exempt_from_window(seqs)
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
                self._resolve(self._backlog.stop_deferring(), None)
            case messages.Shed():
                self._shed()
            case CheckProgress():
                self._check_progress()
            case _Measured(unsent):
                # A large body on a slow link gets no answer for long, but is on its way.
                self._progress += 0 < (unsent or 0) < (self._unsent or 0)
                self._unsent = unsent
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
        self._detector.update(waiting=self._backlog.in_flight > 0, progress=self._progress)

    def _take(self) -> list[Any]:
        return self._buffer.take(super()._take)

    def _check_progress(self) -> None:
        if self._detector.quiet_checks and self._channel is not None:
            unsent: ValuePromise[int | None] = ValuePromise()
            promises.when_resolved(unsent, lambda: self.ref.tell(_Measured(unsent.value)))
            self._channel.tell(messages.MeasureUnsent(unsent))
        self._detector.check()

    def _diagnose(self) -> Stall | None:
        connection = BrokerKeys.of(self._buffer.broker).outbound
        reported = connection in self._health.unready  # Such as in a RabbitMQ alarm.
        may_be_slow = self._unsent is None and self._backlog.sends_large_bodies
        return None if reported or may_be_slow else _UNANSWERED

    def _shed(self) -> None:
        self._first_shed_request = since = self._first_shed_request or monotonic()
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
            self._detector.report(None)
            self._health.set(self._key, Readiness.DOWN, result.text)
        elif asked is not None:
            self._backlog.fetched(asked, result)
            if self._detector.stall is None:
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
        if failure and len(entries) == 1 and type(retry := entries[0].target) is ToRetry:
            if (cause := (retry.queue.name, failure.text)) not in self._warned_retries:
                self._warned_retries.add(cause)
                log.warning("Retries of %r wait in memory: %s", *cause)
        elif failure is not None and entries:
            self._counters["failed"] += len(entries)
            first = entries[0].message
            more = f" and {len(entries) - 1} more" if len(entries) > 1 else ""
            # A forwarder decides what becomes of such a copy, and reports the cause once.
            resent = type(entries[0].target) is ToQueue and failure.unavailable
            reported = type(entries[0].promise) is CopyPromise
            quiet = reported and (resent or failure.kind == "unroutable")
            log_event(
                *(logging.DEBUG if quiet else logging.WARNING, first, None),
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
