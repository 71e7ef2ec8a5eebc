"""The callers' side of the tree: it changes the Plan, and does all the waiting."""

from __future__ import annotations

import math
import threading
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal

from actors import ticket as tickets
from actors.board import Board, Part
from actors.connection import ErrandConnection
from actors.messages import Follow, Probe
from actors.plan import Feed, Link, Listening, Plan, Service, changed_feeds
from actors.store import StoreActor, StoreFront
from actors.ticket import Ticket
from actors.tree import BusSupervisor, outbound_parts
from actors.values import Failure

if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterable, Sequence

    from actors.ports import Errand, Storage, Transport
    from actors.values import Outgoing

_RECHECK = 0.01
_PROBE_TIMEOUT = 2.0
_LAST_WORD = 3.0


def left(deadline: float) -> float:
    """The seconds until a deadline, in the range that locks accept."""
    return min(max(deadline - monotonic(), 0.0), 1e9)


def wait_for_all(pending: Iterable[Ticket], deadline: float) -> Failure | Literal[True] | None:
    """`SAFE` if all are, the first failure, or None at the deadline."""
    for ticket in pending:
        if (outcome := tickets.wait(ticket, left(deadline))) is not tickets.SAFE:
            return outcome
    return tickets.SAFE


def perform(transport: Transport, errand: Errand, timeout: float) -> Any:
    """The result of an errand. Raises what the transport raised, or `TimeoutError`."""
    results: list[Any] = []
    actor = ErrandConnection(transport, errand, results.append)
    actor.spawn()
    if not actor.join(timeout):
        raise TimeoutError(f"The broker did not finish within {timeout:g} s.")
    if isinstance(results[0], Exception):
        raise results[0]
    return results[0]


class Runtime:
    """One run of a bus, from `start` to `stop`. Safe from any thread."""

    def __init__(
        self,
        plan: Plan,
        storage: Storage | None,
        on_change: Callable[[Part], None],
        on_failure: Callable[[str], None],
    ) -> None:
        self.board = board = Board(on_change)
        self.shelves = shelves = None if storage is None else StoreFront(storage)
        if shelves is not None:
            store = Service("Store", lambda: StoreActor(shelves, board))
            plan = plan.set(services=plan.services.append(store))
        self.plan = plan
        self._on_failure = on_failure
        self._lock = threading.RLock()
        self._ending = False
        self._unsent: dict[str, Sequence[Outgoing]] = {}
        for service in plan.services:
            board.add(Part(service.role.lower(), service.role))
        for listening in plan.subscriptions.values():
            self._prepare(None, listening)
        for link in plan.links.values():
            self._open(link)
        self._supervisor = BusSupervisor(plan, board, self._ended)

    def start(self) -> None:
        """Start the tree. What was put in an inlet until now waits there."""
        self._supervisor.spawn()

    def add_service(self, service: Service) -> None:
        """Add an actor that the whole bus shares. The bus is ready without it."""
        with self._lock:
            part = self.board.parts[service.role.lower()] = Part(service.role.lower(), service.role)
            part.ready = True
            self._follow(self.plan.set(services=self.plan.services.append(service)))

    def set_link(self, link: Link) -> Ticket:
        """Add a link, or give one a new transport. Its inlet, and all that is pending, stay."""
        with self._lock:
            if link.name not in self.plan.links:
                self._open(link)
            return self._follow(self.plan.with_link(link), links=(link.name,))

    def remove_link(self, name: str) -> Ticket:
        """End the actors of a link that no subscription uses. The caller closes its inlet."""
        with self._lock:
            return self._follow(self.plan.without_link(name), links=(name,))

    def listen(self, listening: Listening) -> Ticket:
        """Add a subscription or a declaration, or change its feeds."""
        with self._lock:
            if not self._ending:
                self._prepare(self.plan.subscriptions.get(listening.key), listening)
            return self._follow(self.plan.with_listening(listening), keys=(listening.key,))

    def unlisten(self, key: str) -> Ticket:
        """Let running calls finish, then end a subscription. The ticket says when it has ended."""
        gone = Ticket()
        with self._lock:
            listening = self.plan.subscriptions.get(key)
            for feed in listening.feeds if listening else ():
                self._forget(feed)

        def remove() -> None:
            with self._lock:
                ended = self._follow(self.plan.without_listening(key), keys=(key,))
            tickets.when_resolved(ended, lambda: tickets.resolve(gone))

        if listening is not None and listening.desk is not None and not self._ending:
            tickets.when_resolved(listening.desk.close(), remove)
        else:
            remove()
        return gone

    def flush(self, links: Iterable[Link], *, final: bool = False) -> list[Ticket]:
        """A ticket for each link, resolved when all that it has accepted is confirmed."""
        pending = []
        for link in links:
            pending.append(ticket := Ticket())
            if link.gate is not None:
                link.gate.flush(ticket, final=final)
            else:
                link.inlet.flush(ticket)
        return pending

    def wait_until(self, condition: Callable[[], object], deadline: float) -> bool:
        """Wait for something on the board. Returns False at the deadline, or if the tree fails."""
        board = self.board
        with board.changed:
            while not (board.fatal or condition()) and (rest := left(deadline)):
                board.changed.wait(min(rest, tickets.SPELL))
            return not board.fatal and bool(condition())

    def wait_idle(
        self,
        flush: Callable[[float], bool],
        links: Collection[str],
        deadline: float,
        horizon: float = math.inf,
    ) -> bool:
        """Wait until no work is left on these links that is due by `horizon`.

        Work moves in a circle: inlet, broker, Subscription, inlet. So the bus is idle only if no
        Subscription has worked during one whole look at the rest.
        """
        board = self.board

        def resting() -> bool:
            return all(due > horizon for due in board.busy.values())

        while self.wait_until(resting, deadline):
            rests = board.rests
            if not flush(deadline):
                return False
            due = self._probe(links, deadline)
            with board.changed:
                if (due is None or due > horizon) and board.rests == rests and resting():
                    return True
                if monotonic() >= deadline:
                    return False
                if board.rests == rests:
                    board.changed.wait(min(left(deadline), _RECHECK))
        return False

    def drain(self, listenings: Iterable[Listening]) -> list[Ticket]:
        """Stop the intake of these. The tickets say when their running calls are settled."""
        return [listening.desk.close() for listening in listenings if listening.desk is not None]

    def end(self, grace: float) -> dict[str, Sequence[Outgoing]]:
        """End every actor. Returns, for each link, what is neither confirmed nor stored."""
        with self._lock:
            # All at once: the supervisor's own order would take them one by one.
            keys = tuple(self.plan.subscriptions)
            gone = self._follow(self.plan.set(subscriptions=Plan().subscriptions), keys=keys)
            self._ending = True
        grace += len(keys) / 200
        supervisor = self._supervisor
        try:
            in_time = self.board.fatal or tickets.wait(gone, grace)
            if not (in_time and supervisor.shutdown(grace)):
                # Channels wait for a silent broker. This ends them without its answer.
                supervisor.stop()
                supervisor.join(_LAST_WORD)
        finally:
            supervisor.stop()  # After Ctrl-C, too, no actor may be left running.
            self._release(Failure("closed", "The bus was stopped before the event was safe."))
        return self._unsent

    def _follow(
        self, plan: Plan, links: tuple[str, ...] = (), keys: tuple[str, ...] = ()
    ) -> Ticket:
        done = Ticket()
        if self._ending:
            tickets.resolve(done)
        else:
            self.plan = plan
            self._supervisor.ref.tell(Follow(plan, links, keys, done))
        return done

    def _open(self, link: Link) -> None:
        for part in outbound_parts(link):
            self.board.add(part)
        link.inlet.open(self.shelves)

    def _prepare(self, old: Listening | None, new: Listening) -> None:
        """What must hold before `subscribe` returns: not ready, and later publishes wait."""
        if old is None and new.desk is not None:
            new.desk.begin(self.board)
        ended, started = changed_feeds(old, new)
        for feed in ended:
            self._forget(feed)
        for feed in started:
            self.board.add(Part(feed.key, "Channel", feed.link))
            self.plan.links[feed.link].inlet.expect(feed.key, feed.source)

    def _forget(self, feed: Feed) -> None:
        if (link := self.plan.links.get(feed.link)) is not None:
            link.inlet.forget(feed.key)

    def _probe(self, links: Collection[str], deadline: float) -> float | None:
        """When these links next have something to deliver."""
        intakes = self.board.intakes.copy()
        if self._is_deaf(intakes):
            return 0.0
        answers: list[float | None] = []
        pending = []
        for link, connection in intakes.values():
            if link in links:
                pending.append(ticket := Ticket())

                def answer(due: float | None, ticket: Ticket = ticket) -> None:
                    answers.append(due)
                    tickets.resolve(ticket)

                connection.tell(Probe(answer))
        # Even with no time left, an idle bus gets the moment that it takes to say so.
        patience = min(max(left(deadline), 0.1), _PROBE_TIMEOUT)
        if wait_for_all(pending, monotonic() + patience) is None or self._is_deaf(intakes):
            return 0.0
        return min((due for due in answers if due is not None), default=None)

    def _is_deaf(self, intakes: Collection[str]) -> bool:
        """Whether events may wait in this process for an actor that is starting or restarting.

        Behind an Outbox, the flush has waited for feeds that are still opening.
        """
        board = self.board
        direct = {name for name, link in self.plan.links.items() if link.gate is None}
        if any(f"{name}/in" in board.parts and f"{name}/in" not in intakes for name in direct):
            return True
        with board.changed:
            return any(
                (part.role == "Channel" and part.link in direct and not part.refused)
                or (part.role == "Subscription" and part.key not in board.wedged)
                for part in board.unready.values()
            )

    def _ended(self, why: str) -> None:
        with self._lock:
            expected, self._ending = self._ending, True
        if not expected:
            text = f"The bus has failed: {why}. Restart the process."
            self.board.fail(text)
            self._on_failure(text)
            self._release(Failure("closed", text))
            for listening in self.plan.subscriptions.values():
                if listening.desk is not None:
                    tickets.resolve(listening.desk.close())

    def _release(self, failure: Failure) -> None:
        with self._lock:
            links = [link for name, link in self.plan.links.items() if name not in self._unsent]
            self._unsent.update((link.name, ()) for link in links)
            shelves, self.shelves = self.shelves, None
        for link in links:
            self._unsent[link.name] = link.inlet.close(failure)
        if shelves is not None:
            shelves.storage.close()
