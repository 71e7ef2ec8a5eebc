"""Logs what becomes of a subscription's failed attempts, and sums up a flood of similar ones."""

import logging
import traceback
from collections import Counter
from contextvars import Context
from typing import NamedTuple

from actors.log import log_event
from actors.model import DeadLetterCause, Delivery
from actors.supervision import Actor

MOST_ALIKE = 10
SUM_UP_AFTER = 10.0
"""In a period of this many seconds, only `MOST_ALIKE` similar failures get a record each."""


class SumUp(NamedTuple):
    """A timer. The actor answers it by calling `FailureLog.sum_up`."""


class _Kind(NamedTuple):
    """What similar failures have in common."""

    level: int
    fate: str
    error: str
    place: tuple[str, int] | None
    """The file and line at which the exception was raised."""
    most: int
    """How many such failures get a record each. An overflow is no event's fault, so it gets one."""


class FailureLog:
    """Logs one subscription's failures, on its actor's thread.

    Only a dead letter, or an exception that came after its event was settled, is an ERROR.
    """

    def __init__(self, name: str, actor: Actor) -> None:
        self._name = name
        self._actor = actor
        self._counts: Counter[_Kind] = Counter()

    def failed(self, delivery: Delivery, cause: DeadLetterCause, delay: float | None) -> None:
        """Log that an event will be retried after a delay, or with None that it is put back."""
        if delay is None:
            self._log(logging.WARNING, delivery, cause, "is put back")
        else:
            self._log(logging.WARNING, delivery, cause, "will be retried", f" in {delay:.1f} s")

    def gave_up(self, delivery: Delivery, cause: DeadLetterCause) -> None:
        """Log that an event is a dead letter."""
        self._log(logging.ERROR, delivery, cause, f"is a dead letter ({cause.reason})")

    def late(self, delivery: Delivery, cause: DeadLetterCause, *, timed_out: bool) -> None:
        """Log that a handler has raised after its event was settled or had timed out."""
        if not timed_out:
            self._log(logging.ERROR, delivery, cause, "was settled already")
        elif cause.caught and isinstance(cause.caught.exception, Exception):  # Not cancelled.
            self._log(logging.WARNING, delivery, cause, "had timed out already")

    def sum_up(self) -> None:
        """End the period, with one record for each kind of failure that was left out."""
        counts, self._counts = self._counts, Counter()
        for kind, count in counts.items():
            if count > kind.most:
                text = "Subscription %r had %d more failures with %s in %g s. Each event %s."
                values = self._name, count - kind.most, kind.error, SUM_UP_AFTER, kind.fate
                log_event(kind.level, None, self._name, text, *values)

    def _log(
        self, level: int, delivery: Delivery, cause: DeadLetterCause, fate: str, when: str = ""
    ) -> None:
        error, variables = cause.caught or (None, Context())
        if not self._counts:
            self._actor.after(SUM_UP_AFTER, SumUp())
        most = 1 if cause.reason == "overflow" else MOST_ALIKE
        kind = _Kind(level, fate, cause.error_type or repr(cause.reason), _place(error), most)
        self._counts[kind] += 1
        if self._counts[kind] > most:
            return
        event = delivery.unwrapped or delivery.message
        event = event._replace(attempt=delivery.message.attempt)
        text = "Subscription %r failed on event %r (%r, attempt %d), which %s: %r"
        values = self._name, event.id, event.topic, event.attempt or 1, fate + when
        variables.copy().run(
            log_event, level, event, self._name, text, *values, cause.error[:200], error=error
        )


def _place(error: BaseException | None) -> tuple[str, int] | None:
    frames = [] if error is None else list(traceback.walk_tb(error.__traceback__))
    return (frames[-1][0].f_code.co_filename, frames[-1][1]) if frames else None
