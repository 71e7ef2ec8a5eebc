"""What `subscribe` returns."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

from actors import ticket as tickets
from actors.messages import WAKE
from eventbus import _checks as checks
from eventbus._errors import Closed, raise_problems
from eventbus._handling._scope import in_handler
from eventbus._life._waiting import wait_ready
from eventbus._status._picture import listening_status
from eventbus._subscribing._options import MOST_WORKERS

if TYPE_CHECKING:
    from collections.abc import Callable

    from actors.desk import Desk
    from eventbus._life._engine import Engine
    from eventbus._status._picture import PartStatus

_PATIENCE = 5.0


class Subscription:
    """A handle on one subscription. Safe from any thread; as a context manager, it unsubscribes."""

    def __init__(
        self, engine: Engine, desk: Desk, cancel: Callable[[], tickets.Ticket | None]
    ) -> None:
        self._engine = engine
        self._desk = desk
        self._cancel = cancel

    @property
    def name(self) -> str:
        """Its name in `status()` and, if it is transient, for `dead_letters`."""
        return self._desk.name

    def wait_ready(self, timeout: float | None = None) -> None:
        """Until it receives on every broker. Raises `NotReady`, naming the cause."""
        wait_ready(
            self._engine, timeout, lambda _: self._status().ready, lambda: self._status().message
        )

    def pause(self) -> None:
        """Start no more handler calls. Events wait in the queue."""
        self._own_desk().pause(True)

    def resume(self) -> None:
        """Undo `pause`."""
        self._own_desk().pause(False)

    def resize(self, workers: int) -> None:
        """Change how many handlers run at once. Running calls finish."""
        raise_problems(checks.whole("workers", workers, MOST_WORKERS))
        self._own_desk().workers = workers
        self._desk.send(WAKE)

    def unsubscribe(self) -> None:
        """No handler call starts after this. A dedicated queue stays, with its events.

        Outside a handler, it waits up to 5 s for running calls to finish and be settled.
        """
        gone = self._cancel()
        if gone is not None and not in_handler():
            tickets.wait(gone, _PATIENCE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.unsubscribe()

    def __repr__(self) -> str:
        return f"<Subscription {self.name!r}>"

    def _own_desk(self) -> Desk:
        if self._engine.state == "forked":
            self._engine.check_open()
        return self._desk

    def _status(self) -> PartStatus:
        runtime = self._engine.runtime
        listening = self._engine.plan.subscriptions.get(self._desk.key)
        if listening is None:
            raise Closed(f"{self.name!r} was unsubscribed. Subscribe again.")
        return listening_status(listening, runtime.board.parts if runtime else {}, None)
