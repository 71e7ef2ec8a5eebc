"""What `publish` returns."""

from __future__ import annotations

from actors import promise as promises
from actors.values import Failure
from eventbus._checks import seconds
from eventbus._errors import error_for


class Receipt(promises.Promise):
    """Tells when a published event is safe."""

    id: str
    """The event's id."""
    _told = False
    """Whether a caller has been given its failure, and so answers for it."""

    @property
    def done(self) -> bool:
        """Whether `wait` would return, or raise its failure, at once."""
        return self._outcome is not None

    def wait(self, timeout: float | None = None) -> None:
        """Return once the event is confirmed by the broker, or committed to the store.

        Raises `Refused`, `Unroutable`, `StoreError`, or `Closed` if the bus stopped first. After
        `TimeoutError` the event may still go out.
        """
        outcome = self._outcome or promises.wait(self, seconds(timeout))
        if outcome is None:
            raise TimeoutError(
                f"Event {self.id!r} is not safe after {timeout:g} s, and may still go out. "
                "bus.status() says what it waits for."
            )
        if isinstance(outcome, Failure):
            self._told = True
            raise error_for(outcome)

    def __repr__(self) -> str:
        outcome = self._outcome
        state = outcome.kind if isinstance(outcome, Failure) else "safe" if outcome else "pending"
        return f"<Receipt {self.id!r} {state}>"
