"""Which event loop runs a bus's coroutines. It imports asyncio only once there is one."""

from __future__ import annotations

import threading
from contextvars import Context
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from eventbus._executors.loop import OwnLoop, Portal
    from eventbus._runtime.lifecycle import Engine


class LoopProvider:
    """The loop that an `AsyncBus` lends, or else one of the bus's own that ends with it."""

    def __init__(self, engine: Engine) -> None:
        self.lent: Portal | None = None
        self.context = Context()
        """The context variables of whoever lent the loop."""
        self._engine = engine
        self._own: OwnLoop | None = None
        self._lock = threading.Lock()
        engine.on_stopped.append(self._close)

    def portal(self) -> Portal:
        """The way to the loop, from any thread."""
        if self.lent is not None:
            return self.lent
        with self._lock:
            if self._own is None:
                from eventbus._executors.loop import OwnLoop

                self._engine.started()  # Nothing would end a loop that began after the stop.
                self._own = OwnLoop()
            return self._own.portal

    def variables(self, subscribed: Context, lender: Context) -> Context:
        """The variables for a handler that was subscribed when `context` was `lender`."""
        merged = subscribed.copy()
        if self.context is not lender:
            for variable, value in self.context.items():
                merged.run(variable.set, value)
        return merged

    def _close(self) -> None:
        with self._lock:
            own, self._own = self._own, None
        if own is not None:
            own.close()
