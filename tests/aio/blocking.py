"""An `AsyncBus` behind blocking methods, so that the conformance suite can drive it."""

import asyncio
import functools
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

from eventbus.aio import AsyncBus, AsyncReceipt, AsyncSubscription


class Loop:
    """A user's event loop, on a thread."""

    def __init__(self):
        self.loop = asyncio.new_event_loop()
        self.loop.set_default_executor(ThreadPoolExecutor(200))
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()

    def call(self, function, *given, **named):
        async def call():
            value = function(*given, **named)
            if inspect.isawaitable(value) and not isinstance(value, AsyncSubscription):
                value = await value
            handle = isinstance(value, AsyncReceipt | AsyncSubscription)
            return Blocking(value, self) if handle else value

        if threading.current_thread() is self._thread:
            raise RuntimeError("A blocking call on the loop would never return.")
        return asyncio.run_coroutine_threadsafe(call(), self.loop).result()

    def close(self):
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()


class Blocking:
    def __init__(self, inner, loop):
        self._inner = inner
        self._loop = loop

    def __getattr__(self, name):
        value = getattr(self._inner, name)
        return functools.partial(self._loop.call, value) if callable(value) else value

    def __enter__(self):
        self._loop.call(self._inner.__aenter__)
        return self

    def __exit__(self, *error):
        self._loop.call(self._inner.__aexit__, *error)


class BlockingBus(Blocking):
    """Its handlers become coroutines, except where a test is about threads or processes."""

    def __init__(self, loop, broker, **options):
        super().__init__(AsyncBus(broker, **options), loop)

    def subscribe(self, address, handler, **options):
        plain = callable(handler) and not inspect.iscoroutinefunction(handler)
        if plain and not (options.get("timeout") or options.get("processes")):
            handler = _as_coroutine(handler)
        return self._loop.call(self._inner.subscribe, address, handler, **options)

    def on(self, address, **options):
        return lambda handler: (self.subscribe(address, handler, **options), handler)[1]


def _as_coroutine(handler):
    async def coroutine(event):
        return await asyncio.to_thread(handler, event)

    coroutine.__wrapped__ = handler
    return coroutine
