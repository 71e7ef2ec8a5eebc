"""A handler and its middleware, plain or async, as one plain function for a child to call."""

from __future__ import annotations

import inspect
from functools import cache, partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from collections.abc import Awaitable, Callable, Sequence


def chained(
    handler: Callable[[Any], object], middleware: Sequence[Callable[..., Any]]
) -> Callable[[Any], object]:
    """Each layer gets a `call_next` of its own kind."""
    for layer in reversed(middleware):
        inner = partial(_awaited if _is_async(layer) else _completed, handler)
        handler = partial(_through_async if _is_async(layer) else _through, layer, inner)
    return partial(_completed, handler)


def _is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def _through(layer: Callable[..., Any], inner: Callable[[Any], object], event: object) -> object:
    return layer(event, inner)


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

    value = function(event) if _is_async(function) else await asyncio.to_thread(function, event)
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
