"""What `subscribe` returns."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

from actors import promise as promises
from actors.messages import WAKE
from eventbus import _checks as checks
from eventbus._errors import Closed, raise_problems
from eventbus._handling._context import in_handler
from eventbus._life._waiting import wait_ready
from eventbus._status._picture import subscription_status
from eventbus._subscribing._options import MOST_WORKERS

if TYPE_CHECKING:
    from collections.abc import Callable

    from actors.control import SubscriptionControl
    from eventbus._life._engine import Engine
    from eventbus._status._picture import PartStatus

_TIMEOUT = 5.0


class Subscription:
    """A handle on one subscription. Safe from any thread; as a context manager, it unsubscribes."""

    def __init__(
        self,
        engine: Engine,
        control: SubscriptionControl,
        cancel: Callable[[], promises.Promise | None],
    ) -> None:
        self._engine = engine
        self._control = control
        self._cancel = cancel

    @property
    def name(self) -> str:
        """Its name in `status()` and, if it is transient, for `dead_letters`."""
        return self._control.name

    def wait_ready(self, timeout: float | None = None) -> None:
        """Until it receives on every broker. Raises `NotReady`, naming the cause."""
        wait_ready(
            self._engine, timeout, lambda _: self._status().ready, lambda: self._status().message
        )

    def pause(self) -> None:
        """Start no more handler calls. Events wait in the queue."""
        self._own_control().pause(True)

    def resume(self) -> None:
        """Undo `pause`."""
        self._own_control().pause(False)

    def resize(self, workers: int) -> None:
        """Change how many handlers run at once. Running calls finish."""
        raise_problems(checks.whole("workers", workers, MOST_WORKERS))
        self._own_control().workers = workers
        self._control.send(WAKE)

    def unsubscribe(self) -> None:
        """No handler call starts after this. A dedicated queue stays, with its events.

        Outside a handler, it waits up to 5 s for running calls to finish and be settled.
        """
        gone = self._cancel()
        if gone is not None and not in_handler():
            promises.wait(gone, _TIMEOUT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.unsubscribe()

    def __repr__(self) -> str:
        return f"<Subscription {self.name!r}>"

    def _own_control(self) -> SubscriptionControl:
        if self._engine.state == "forked":
            self._engine.check_open()
        return self._control

    def _status(self) -> PartStatus:
        runtime = self._engine.runtime
        subscription = self._engine.plan.subscriptions.get(self._control.key)
        if subscription is None:
            raise Closed(f"{self.name!r} was unsubscribed. Subscribe again.")
        return subscription_status(subscription, runtime.health.components if runtime else {}, None)
