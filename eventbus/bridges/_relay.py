"""A forwarder's `Handler`: it puts copies in an inlet, and has the originals wait for them."""

from __future__ import annotations

import logging
import threading
from time import monotonic
from typing import TYPE_CHECKING

from actors import ticket as tickets
from actors.messages import Expired, Raised, Returned, Secured
from actors.policy import Policy
from actors.ports import UNBOUNDED
from actors.supervision import Backoff
from actors.values import TOPIC, Failure, Flaw, Message, Outgoing, ToQueue
from actors.worker import WorkerCrew
from eventbus import _checks as checks
from eventbus._brokers._links import adapter
from eventbus._errors import BusError
from eventbus._status._picture import Forwarding
from eventbus.bridges._copier import Copier

if TYPE_CHECKING:
    from collections.abc import Hashable, Sequence

    from actors.desk import Desk
    from actors.effects import Verdict
    from actors.lease import Crew, Job, Lease
    from actors.plan import Link
    from actors.supervision import Ref
    from actors.values import Delivery, Target
    from eventbus.bridges._layout import Way

log = logging.getLogger("eventbus")

# These waits are too short to be parked, so a forwarder declares no retry queues on any broker.
_POLICY = Policy(attempts=5, backoff=Backoff(0.2, 0.48, 2.0), refusal="refused")
_WINDOW = 1000
_ROOM_WAIT = 0.1
_LOG_EVERY = 10.0


class CopyTicket(tickets.Ticket):
    """Tells a copy from a published event: the source still has its original."""


class Relay(Forwarding):
    """The `Handler`, and the `Runner` of its one Worker. One worker keeps the events in order."""

    def __init__(self, name: str, connector: str, way: Way, mark: str, confirm_all: bool) -> None:
        # What has been fetched no longer counts against a limit, so fetch little beside one.
        limit = way.source.source.limit
        window = _WINDOW if limit is None else min(max(limit // 10, min(limit, 10)), _WINDOW)
        super().__init__(name, connector, tuple(link.name for link in way.links))
        self.policy = _POLICY._replace(prefetch=window, dedupe=len(way.source.links) > 1)
        self.disowned = tickets.Ticket()
        """Once it is resolved, outboxes may shed the copies, and none of them is `Unsent`."""
        self._copier = Copier(way, mark, self._stripped)
        self._target: Target = TOPIC if way.queue is None else ToQueue(way.queue.source)
        self._needed = len(way.links) if confirm_all else 1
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
        copy_of, disowned = self._copier.copy, self.disowned
        links, mandatory, bare = self._aim
        checkers = [adapter(link).check for link in links]
        put = links[0].inlet.put if len(links) == 1 else self._put_on_all
        jobs: list[Job] = []
        sent: list[tickets.Ticket] = []
        waiting = None
        while desk.open:
            try:
                job = take()
            except IndexError:
                break
            copy = copy_of(job[1].message, bare)
            if type(copy) is not Message:
                self._pass_over(desk, job, copy if type(copy) is Flaw else None)
                continue
            ticket = CopyTicket()
            ticket._whole = disowned
            outgoing = Outgoing(target, copy, ticket, mandatory)
            try:
                for check in checkers:
                    check(outgoing)
            except BusError as error:
                self._pass_over(desk, job, Flaw("refused", str(error)))
                continue
            if not put(outgoing):
                lease.jobs.appendleft(job)
                waiting = outgoing
                break
            jobs.append(job)
            sent.append(ticket)
        if sent:
            self._guard(desk, jobs, sent)
        if waiting is not None:
            for link in links:
                link.inlet.wait_for_room(waiting, 0, _ROOM_WAIT)

    def _pass_over(self, desk: Desk, job: Job, flaw: Flaw | None) -> None:
        """Nothing is sent for this event. With no flaw, it has expired."""
        desk.post(Expired(job[0]) if flaw is None else Raised((job[0],), flaw, "give_up"))

    def _put_on_all(self, outgoing: Outgoing, reserve: int = 0) -> bool:
        links, whole = self._aim[0], outgoing.ticket
        full = [link for link in links if not link.inlet.wait_for_room(outgoing, reserve, 0)]
        if len(links) - len(full) < self._needed:
            return False
        shares = {link: CopyTicket() for link in links if link not in full}
        tickets.combine(whole, list(shares.values()), self._needed)

        def cover() -> None:
            # Once enough brokers have it, an absent one's share may be shed like any other's.
            for share in shares.values():
                share._whole = whole if tickets.outcome(whole) is tickets.SAFE else whole._whole

        cover()
        tickets.when_resolved(whole, cover)
        for link, share in shares.items():
            link.inlet.put(outgoing._replace(ticket=share), UNBOUNDED)
        return True

    def _guard(self, desk: Desk, jobs: list[Job], sent: list[tickets.Ticket]) -> None:
        """One guard stands for all the copies, which is far cheaper than one for each. Those that
        fail are taken out from under it before it is resolved.
        """
        guard, unanswered = tickets.Ticket(), sent.copy()
        desk.post(Returned(tuple([job[0] for job in jobs]), (guard,)))

        def look() -> None:
            while unanswered:
                if (last := unanswered.pop())._outcome is None:
                    tickets.when_resolved(last, look)
                    return
            confirmed = len(sent)
            for job, ticket in zip(jobs, sent, strict=True):
                if type(outcome := ticket._outcome) is Failure:
                    confirmed -= 1
                    desk.post(Secured((job[0],), outcome))
            with self._lock:
                self.counters["forwarded"] += confirmed
            tickets.resolve(guard)

        look()

    def _stripped(self) -> None:
        self._warn("bare", "MQTT 3.1.1 carries only bodies, so headers are left behind.")

    def _warn(self, about: str, text: str) -> None:
        now = monotonic()
        if now >= self._logged.get(about, now):
            self._logged[about] = now + _LOG_EVERY
            log.warning("Forwarder %r: %s", self.name, text)

    def gave_up(self, delivery: Delivery, flaw: Flaw) -> None:
        """See `Handler.gave_up`."""
        counter = "looped" if flaw.reason == "rejected" else "failed"
        with self._lock:
            self.counters[counter] += 1
        self._warn(counter, f"event {delivery.message.id!r} is a dead letter. {flaw.error!r}")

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
