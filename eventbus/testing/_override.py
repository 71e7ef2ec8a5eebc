"""Turns an application's own bus into a test bus for one block.

The application's modules hold that very object, so it stays, and its class and attributes are
swapped. The handles of its subscriptions and schedules are treated alike.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import TracebackType
from typing import Any

from eventbus._bus import Bus
from eventbus._errors import ConfigError
from eventbus._executors.handlers import WeakHandler
from eventbus._runtime.runtime import BusState
from eventbus._runtime.subscription import SubscribeCall
from eventbus.aio import AsyncBus
from eventbus.testing._aio import AsyncTestBus
from eventbus.testing._bus import TestBus


class Override:
    """What `override` returns: a context manager, and for an `AsyncBus` an async one too."""

    def __init__(self, bus: Bus | AsyncBus) -> None:
        if not isinstance(bus, Bus | AsyncBus):
            raise ConfigError(f"override takes a Bus or an AsyncBus, not {bus!r}.")
        self._bus: Any = bus.blocking if isinstance(bus, AsyncBus) else bus
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> TestBus:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_as_test_bus(self._bus))
            started: TestBus = stack.enter_context(self._bus)
            self._stack = stack.pop_all()
        return started

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._stack.__exit__(kind, error, trace)

    async def __aenter__(self) -> AsyncTestBus:
        if self._bus._owner is self._bus:
            raise ConfigError("`async with override(...)` is for an AsyncBus. Use plain `with`.")
        with contextlib.ExitStack() as stack:
            stack.enter_context(_as_test_bus(self._bus))
            started: AsyncTestBus = await self._bus._owner.__aenter__()
            self._stack = stack.pop_all()
        return started

    async def __aexit__(self, *failure: Any) -> None:
        with self._stack:
            await self._bus._owner.__aexit__(*failure)


def override(bus: Bus | AsyncBus) -> Override:
    """Run a bus that is not started, with its handlers and schedules, as a `TestBus` in a block.

    It has no broker, store, connector or forwarder meanwhile, and is as before afterwards. With
    `async with`, an `AsyncBus` is an `AsyncTestBus` on the running loop.
    """
    return Override(bus)


@contextlib.contextmanager
def _as_test_bus(bus: Bus) -> Iterator[None]:
    if bus._runtime.state not in (BusState.NEW, BusState.STOPPED):
        raise ConfigError(
            "override needs a bus that is not started, and this one is. Start it under "
            "`if __name__ == '__main__':` or in your server's hook, and not at import."
        )
    owner, name, settings = bus._owner, bus.name, bus._settings
    subscribed, declared = _subscribed(bus), [*bus._subscriber.declared.values()]
    with contextlib.ExitStack() as stack:
        stack.enter_context(_restored(bus, TestBus))
        vars(bus).pop("_emitter", None)
        timing = vars(bus).pop("_timing", None)
        scheduled = [*timing.scheduler.handles.values()] if timing and timing.scheduler else []
        TestBus.__init__(bus, name=name, **settings)  # type: ignore[arg-type]
        if isinstance(owner, AsyncBus):
            stack.enter_context(_restored(owner, AsyncTestBus))
            owner._wrap(bus)
        bus.declare(*declared)
        for spec, schedule in scheduled:
            stack.enter_context(_restored(schedule, type(schedule)))
            vars(schedule).update(vars(bus._timing.schedule(spec)))
        for address, handler, options, subscription, _ in subscribed:
            function = handler.target() if isinstance(handler, WeakHandler) else handler
            if function is not None:
                copy = bus._subscribe(address, function, options)
                if subscription._paused:
                    copy.pause()
                stack.enter_context(_restored(subscription, type(copy)))
                vars(subscription).update(vars(copy))
        function = None  # So that a weak handler can be collected.
        yield


def _subscribed(bus: Bus) -> list[SubscribeCall]:
    inline = [one for receiver, one in bus._emitter.subscribed.items() if not receiver.ended]
    return [*bus._subscriber.subscribed.values(), *inline]


@contextlib.contextmanager
def _restored(target: object, mixin: type) -> Iterator[None]:
    """Make `target` an instance of `mixin` for a block, then restore its class and attributes."""
    kind, attributes = type(target), vars(target).copy()
    if not issubclass(kind, mixin):
        # If it is not our own class, the application has a subclass with methods to keep.
        own = issubclass(mixin, kind)
        target.__class__ = mixin if own else type(kind.__name__, (kind, mixin), {})
    try:
        yield
    finally:
        if (published := getattr(target, "published", None)) is not None:
            attributes["published"] = published  # A test may look at it after the block.
        target.__class__ = kind
        vars(target).clear()
        vars(target).update(attributes)
