"""A forwarder's `Handler`: it puts copies in an inlet, and has the originals wait for them."""

from __future__ import annotations

import logging
import threading
from time import monotonic
from typing import TYPE_CHECKING

from actors import ticket as tickets
from actors.messages import Expired, Raised, Returned, Secured
from actors.ports import UNBOUNDED
from actors.values import EMPTY, TOPIC, Failure, Flaw, Message, Outgoing, ToQueue
from actors.worker import WorkerCrew
from eventbus import _checks as checks
from eventbus._codecs import REFERENCE
from eventbus._errors import BusError
from eventbus._links import adapter
from eventbus._status import Forwarding
from eventbus._topics import matches

if TYPE_CHECKING:
    from collections.abc import Hashable, Sequence

    from actors.desk import Desk
    from actors.effects import Verdict
    from actors.lease import Crew, Lease
    from actors.plan import Link
    from actors.supervision import Ref
    from actors.values import Delivery, Target
    from eventbus.bridges._layout import Way

log = logging.getLogger("eventbus")

PATH = "eventbus-path"
"""The forwarders that an event has passed, joined by commas. Brokers store it."""
MOST_HOPS = 16
_ROOM_WAIT = 0.1
_LOG_EVERY = 10.0
_TOPICS = 4096
_new = tuple.__new__


class CopyTicket(tickets.Ticket):
    """The source still has the original, so the copy may be shed, and is never `Unsent`."""

    _whole = tickets.Ticket()
    tickets.resolve(_whole)


class Relay(Forwarding):
    """The `Handler`, and the `Runner` of its one Worker. One worker keeps the events in order."""

    def __init__(self, name: str, connector: str, way: Way, mark: str, confirm_all: bool) -> None:
        super().__init__(name, connector, tuple(link.name for link in way.links))
        self._mark = mark
        self._first_hop = EMPTY.set(PATH, mark)
        self._target: Target = TOPIC if way.queue is None else ToQueue(way.queue.source)
        self._needed = len(way.links) if confirm_all else 1
        self._collects = [binding.key for binding in way.source.source.bindings]
        self._pattern = way.pattern
        # A queue's events have no topic but its name, so one with no wildcard gives them theirs.
        exact = way.pattern is not None and not {"*", "#"}.intersection(way.pattern.split("."))
        self._topic = way.pattern if exact and not self._collects else None
        self._matching: set[str] = set()
        self._lock = threading.Lock()
        self._logged: dict[str, float] = {}
        self.aim(way.links)

    def aim(self, links: tuple[Link, ...]) -> None:
        """Publish on these links, which are the same ones as before but for their transports."""
        probe = Outgoing(self._target, Message("probe", b""), CopyTicket(), mandatory=True)
        returns = not any(checks.caught(lambda: adapter(to).check(probe)) for to in links)  # noqa: B023
        self._aim = links, returns, not all(adapter(link).carries_properties for link in links)

    def run(self, lease: Lease) -> None:
        """See `Runner.run`. What it leaves in the lease comes again, in order."""
        desk, take, target = lease.desk, lease.jobs.popleft, self._target
        links, mandatory, bare = self._aim
        checkers = [adapter(link).check for link in links]
        put = links[0].inlet.put if len(links) == 1 else self._put_on_all
        serials: list[int] = []
        sent: list[tickets.Ticket] = []
        waiting = None
        while desk.open:
            try:
                job = serial, delivery = take()
            except IndexError:
                break
            copy = self._copy(delivery[2], bare)
            if type(copy) is not Message:
                desk.post(
                    Raised((serial,), copy, "give_up") if type(copy) is Flaw else Expired(serial)
                )
                continue
            outgoing = _new(Outgoing, (target, copy, ticket := CopyTicket(), mandatory, False))
            try:
                for check in checkers:
                    check(outgoing)
            except BusError as error:
                desk.post(Raised((serial,), Flaw("refused", str(error)), "give_up"))
                continue
            if not put(outgoing):
                lease.jobs.appendleft(job)
                waiting = outgoing
                break
            serials.append(serial)
            sent.append(ticket)
        if sent:
            self._guard(desk, tuple(serials), sent)
        if waiting is not None:
            for link in links:
                link.inlet.wait_for_room(waiting, 0, _ROOM_WAIT)

    def _copy(self, message: Message, bare: bool) -> Message | Flaw | None:
        """What to send, or why not. None for an event that has expired."""
        (
            topic, body, kind, id_, time, headers, correlation_id,
            reply_to, _, expires, _, attempt, encoding,
        ) = message  # fmt: skip
        if topic not in self._matching and (flaw := self._mismatch(topic)):
            return flaw
        if expires is not None and expires <= monotonic():
            return None
        if kind is REFERENCE:
            return Flaw("refused", "An object handed over by reference cannot leave the process.")
        path = None if headers is EMPTY else headers.get(PATH)
        if not isinstance(path, str) or not path:
            marked = self._first_hop if headers is EMPTY else headers.set(PATH, self._mark)
        elif not attempt and (flaw := self._loop(path)):  # A replay is meant to go on.
            return flaw
        else:
            marked = headers.set(PATH, f"{path},{self._mark}")
        topic = self._topic or topic
        if bare:
            if headers is not EMPTY or correlation_id or reply_to or expires:
                self._warn("bare", "MQTT 3.1.1 carries only bodies, so headers are left behind.")
            return Message(topic, body, kind, id_, time)
        # It always persists: a broker does not answer for an event that does not.
        return _new(
            Message,
            (
                topic,
                body,
                kind,
                id_,
                time,
                marked,
                correlation_id,
                reply_to,
                True,
                expires,
                False,
                0,
                encoding,
            ),
        )

    def _mismatch(self, topic: str) -> Flaw | None:
        if self._collects and not any(matches(pattern, topic) for pattern in self._collects):
            return Flaw("unmatched", f"The topic {topic!r} matches none of {self._collects}.")
        if self._pattern and not self._topic and not matches(self._pattern, topic):
            return Flaw("unmatched", f"The topic {topic!r} is outside {self._pattern!r}.")
        if len(self._matching) >= _TOPICS:
            self._matching.clear()
        self._matching.add(topic)
        return None

    def _loop(self, path: str) -> Flaw | None:
        hops = path.split(",")
        if self._mark in hops:
            return Flaw(
                "rejected", f"A loop: it has passed this forwarder already, by {path:.500}."
            )
        if len(hops) >= MOST_HOPS:
            return Flaw(
                "rejected", f"A loop: it has passed {MOST_HOPS} forwarders, by {path:.500}."
            )
        return None

    def _put_on_all(self, outgoing: Outgoing, reserve: int = 0) -> bool:
        links = self._aim[0]
        full = [link for link in links if not link.inlet.wait_for_room(outgoing, reserve, 0)]
        if len(links) - len(full) < self._needed:
            return False
        shares = {link: CopyTicket() for link in links if link not in full}
        tickets.combine(outgoing.ticket, list(shares.values()), self._needed)
        for link, share in shares.items():
            share._whole = CopyTicket._whole
            link.inlet.put(outgoing._replace(ticket=share), UNBOUNDED)
        return True

    def _guard(self, desk: Desk, serials: tuple[int, ...], sent: list[tickets.Ticket]) -> None:
        """One guard stands for all the copies, which is far cheaper than one for each. Those that
        fail are taken out from under it before it is resolved.
        """
        guard, unanswered = tickets.Ticket(), sent.copy()
        desk.post(Returned(serials, (guard,)))

        def look() -> None:
            while unanswered:
                if (last := unanswered.pop())._outcome is None:
                    tickets.when_resolved(last, look)
                    return
            failed = [
                Secured((serial,), ticket._outcome)
                for serial, ticket in zip(serials, sent, strict=True)
                if type(ticket._outcome) is Failure
            ]
            for failure in failed:
                desk.post(failure)
            self._count("forwarded", len(sent) - len(failed))
            tickets.resolve(guard)

        look()

    def _count(self, counter: str, count: int) -> None:
        with self._lock:
            self.counters[counter] += count

    def _warn(self, about: str, text: str) -> None:
        now = monotonic()
        if now >= self._logged.get(about, now):
            self._logged[about] = now + _LOG_EVERY
            log.warning("Forwarder %r: %s", self.name, text)

    def gave_up(self, delivery: Delivery, flaw: Flaw) -> None:
        """See `Handler.gave_up`."""
        counter = "looped" if flaw.reason == "rejected" else "failed"
        self._count(counter, 1)
        fate = "is a dead letter"
        if delivery.flow.terms.graveyard == "owner":
            fate = "is rejected to its broker, which drops it unless its queue keeps dead letters"
        self._warn(counter, f"event {delivery.message.id!r} {fate}. {flaw.error!r}")

    def identify(self, message: Message) -> Hashable | None:
        """See `Handler.identify`."""
        return message.id and (message.id, message.topic)

    def crew(self, desk: Desk, parent: Ref) -> Crew:
        """See `Handler.crew`."""
        return WorkerCrew(desk, parent, lambda: self)

    def key(self, delivery: Delivery) -> Hashable | Flaw:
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
