"""What the calls of an `AsyncBus` return."""

import asyncio
from collections.abc import Awaitable, Generator
from functools import partial
from typing import Any, Generic, Self

from actors.supervision._clock import monotonic
from eventbus._event import Event, Receipt, T
from eventbus._runtime import Core
from eventbus._runtime.subscription import UNSUBSCRIBE_TIMEOUT, Subscription
from eventbus._streams import StreamBase
from eventbus._validation import seconds
from eventbus.aio._waits import OptionalWait, Waits, Wakeup


class AsyncReceipt:
    """Tells when a published event is safe: `await receipt`, or `await receipt.wait(timeout)`."""

    __slots__ = ("_receipt", "_waits")

    def __init__(self, receipt: Receipt, waits: Waits) -> None:
        self._receipt = receipt
        self._waits = waits

    @property
    def id(self) -> str:
        """The event's id."""
        return self._receipt.id

    @property
    def done(self) -> bool:
        """Whether `wait` would return, or raise its failure, at once."""
        return self._receipt.done

    async def wait(self, timeout: float | None = None) -> None:
        """Wait until the event is safe, as `Receipt.wait` does. Cancelled, it still goes out."""
        receipt = self._receipt
        if receipt._check_wait is not None:
            receipt._check_wait()
        while not receipt.done:
            await self._waits.promise(receipt, receipt._next_wait(timeout))
            receipt._check_waited(timeout)
        receipt.wait()

    def __await__(self) -> Generator[Any, None, None]:
        return self.wait().__await__()

    def __repr__(self) -> str:
        return repr(self._receipt)


class AsyncSubscription:
    """A handle on one subscription. As a context manager, it unsubscribes."""

    def __init__(self, subscription: Subscription, waits: Waits) -> None:
        self._subscription = subscription
        self._waits = waits

    @property
    def name(self) -> str:
        """Its name in `status()` and, if it is transient, for `dead_letters`."""
        return self._subscription.name

    async def wait_ready(self, timeout: float | None = None) -> None:
        """Wait until it receives on every broker. Raises `NotReady`, naming the cause."""
        await self._waits.until_deadline(self._subscription._wait_ready, timeout)

    def pause(self) -> Awaitable[None]:
        """Start no more handler calls. It need not be awaited."""
        self._subscription.pause()
        return OptionalWait()

    def resume(self) -> Awaitable[None]:
        """Let handler calls start again after `pause`. It need not be awaited."""
        self._subscription.resume()
        return OptionalWait()

    def resize(self, workers: int) -> Awaitable[None]:
        """Change how many handlers run at once. It need not be awaited."""
        self._subscription.resize(workers)
        return OptionalWait()

    def unsubscribe(self) -> Awaitable[None]:
        """No handler call starts after this. Awaited, it waits up to 5 s for running calls."""
        gone = self._subscription._cancel()
        if self._subscription._runtime.in_own_handler():
            return OptionalWait()
        return OptionalWait(partial(self._waits.promise, gone, UNSUBSCRIBE_TIMEOUT))

    def __await__(self) -> Generator[Any, None, Self]:
        yield from ()
        return self

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.unsubscribe()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.unsubscribe()

    def __repr__(self) -> str:
        return repr(self._subscription)


class AsyncStream(StreamBase, Generic[T]):
    """A `Stream` for `async with` and `async for`. A cancelled read loses no event."""

    def __init__(self, core: Core, address: object, options: dict[str, Any], waits: Waits) -> None:
        super().__init__(core, address, options)
        self._waits = waits

    async def wait_ready(self, timeout: float | None = None) -> None:
        """Wait until it receives on every broker. Raises `NotReady`, naming the cause."""
        await self._waits.until_deadline(self._executor.subscription._wait_ready, timeout)

    async def get(self, timeout: float | None = None) -> Event[T]:
        """The next event. Raises `TimeoutError` if none comes, and `Closed` after the last."""
        if (event := await self._next(timeout)) is None:
            raise self._closed()
        return event

    def close(self) -> Awaitable[None]:
        """Ack the last event that was read, requeue the rest, and end the iteration."""
        return self._close(None)

    aclose = close

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event[T]:
        if (event := await self._next(None)) is None:
            raise StopAsyncIteration
        return event

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        await self._close(error)

    def _close(self, error: BaseException | None) -> Awaitable[None]:
        return AsyncSubscription(self._executor.end(error), self._waits).unsubscribe()

    async def _next(self, timeout: float | None) -> Event[Any] | None:
        executor, deadline = self._executor, monotonic() + seconds(timeout)
        if self._waits.should_yield():
            await asyncio.sleep(0)
        while True:
            with executor.changed:
                if (event := executor.poll()) is not None or executor.ended:
                    return event
                if monotonic() >= deadline:
                    raise self._timed_out(timeout)
                executor.waiting.append(wakeup := Wakeup(self._waits.caller()))
            try:
                await wakeup.wait(deadline - monotonic())
            finally:
                with executor.changed:
                    executor.stop_waiting(wakeup)
