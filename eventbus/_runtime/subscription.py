"""The handle that `subscribe` returns."""

from collections.abc import Callable
from typing import NamedTuple, Self

from actors import promise as promises
from actors.promise import Deadline, Promise
from actors.subscription.control import SubscriptionControl
from eventbus import _validation as checks
from eventbus._errors import raise_problems
from eventbus._executors.middleware import Function
from eventbus._options import MOST_WORKERS, SubscribeOptions
from eventbus._runtime.queues import Identity
from eventbus._runtime.runtime import BusState, Runtime
from eventbus._runtime.waiting import wait_subscribed

UNSUBSCRIBE_TIMEOUT = 5.0


class Subscription:
    """A handle on one subscription. Safe from any thread; as a context manager, it unsubscribes."""

    def __init__(
        self,
        runtime: Runtime,
        name: str,
        control: SubscriptionControl,
        cancel: Callable[[], Promise],
    ) -> None:
        self._runtime = runtime
        self._name = name
        self._control = control
        self._cancel = cancel

    @property
    def name(self) -> str:
        """The subscription's name in `status()` and, if it is transient, for `dead_letters`."""
        return self._name

    def wait_ready(self, timeout: float | None = None) -> None:
        """Wait until the subscription receives on every broker. `NotReady` names the cause."""
        self._wait_ready(Deadline(checks.seconds(timeout)))

    def pause(self) -> None:
        """Start no more handler calls. Events wait in the queue."""
        self._own_control().pause(True)

    def resume(self) -> None:
        """Undo `pause`."""
        self._own_control().pause(False)

    def resize(self, workers: int) -> None:
        """Change how many handlers run at once. Running calls finish."""
        raise_problems(checks.whole("workers", workers, MOST_WORKERS))
        self._own_control().resize(workers)

    def unsubscribe(self) -> None:
        """End the subscription: no call starts after this. A dedicated queue keeps its events.

        Outside a handler, it waits up to 5 s for running calls to finish and be settled.
        """
        gone = self._cancel()
        if not self._runtime.in_own_handler():
            promises.wait(gone, UNSUBSCRIBE_TIMEOUT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.unsubscribe()

    def __repr__(self) -> str:
        return f"<Subscription {self.name!r}>"

    @property
    def _paused(self) -> bool:
        return self._control.paused

    def _wait_ready(self, deadline: Deadline) -> None:
        wait_subscribed(self._runtime, self._control.key, self._name, deadline)

    def _own_control(self) -> SubscriptionControl:
        if self._runtime.state is BusState.FORKED:
            self._runtime.check_open()
        return self._control


class SubscribeCall(NamedTuple):
    """A call of `subscribe` that is still in force."""

    address: object
    handler: Function
    options: SubscribeOptions
    subscription: Subscription
    groups: frozenset[Identity] = frozenset()
