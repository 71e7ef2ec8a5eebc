"""A handler and its middleware, plain or async, as one plain function for a child to call."""

from __future__ import annotations

import inspect
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from eventbus._handling._layers import chained, is_async

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from collections.abc import Awaitable, Callable, Sequence

    from eventbus._handling._layers import Call


def as_plain(handler: Call, middleware: Sequence[Callable[..., Any]]) -> Call:
    """Each layer gets a `call_next` of its own kind."""
    for layer in reversed(middleware):
        if is_async(layer):
            handler = partial(_through_async, layer, partial(_awaited, handler))
        else:
            handler = chained(partial(_completed, handler), (layer,))
    return partial(_completed, handler)


async def _through_async(layer: Callable[..., Any], inner: object, event: object) -> object:
    return await layer(event, inner)


def _completed(function: Callable[[Any], object], event: object) -> object:
    value = function(event)
    if not inspect.isawaitable(value):
        return value
    import asyncio

    value, error = asyncio.run_coroutine_threadsafe(_caught(value), _loop()).result()
    if error is not None:
        raise error
    return value


async def _awaited(function: Callable[[Any], Any], event: object) -> object:
    import asyncio

    value = function(event) if is_async(function) else await asyncio.to_thread(function, event)
    return await _result_of(value) if inspect.isawaitable(value) else value


async def _result_of(awaitable: Awaitable[object]) -> object:
    """An `async def` layer may return the next one's coroutine, which has done nothing yet."""
    value = await awaitable
    while inspect.iscoroutine(value):
        value = await value
    return value


async def _caught(awaitable: Awaitable[object]) -> tuple[object, BaseException | None]:
    try:
        return await _result_of(awaitable), None
    except BaseException as error:  # A `SystemExit` would end the loop.
        return None, error


@cache
def _loop() -> AbstractEventLoop:
    """One for the life of the process, so that a handler can keep its clients."""
    from eventbus._handling._portal import OwnLoop

    return OwnLoop().portal.loop
