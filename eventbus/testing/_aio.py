"""The `TestBus` for asyncio."""

from datetime import timedelta
from typing import Any

from eventbus._event import Event
from eventbus.aio import AsyncBus
from eventbus.testing._bus import TestBus


class AsyncTestBus(AsyncBus):
    """An `AsyncBus` with the behaviour and the options of a `TestBus`. It takes no broker."""

    _bus: TestBus

    def __init__(self, *, name: str | None = "test", **options: Any) -> None:
        self._wrap(TestBus(name=name, **options))

    @property
    def published(self) -> list[Event[Any]]:
        """Every event that `publish` accepted, in order, as a subscriber would decode it."""
        return self._bus.published

    async def wait_idle(self, timeout: float | None = 30) -> None:
        """Wait until every event is handled. Then raise the last error of a handler, once."""
        try:
            self._bus._publish_committed()
            await super().wait_idle(timeout)
        finally:
            self._bus._raise_last_error()

    async def advance(self, seconds: float | timedelta) -> None:
        """Let time pass for delayed events, schedules and `Defer`, as `TestBus.advance` does."""
        for _ in self._bus._steps(seconds):
            await self.wait_idle()
