"""Chains a handler with its middleware, and inspects such functions, plain or `async def`."""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

Function: TypeAlias = Callable[[Any], object]


def chained(handler: Function, middleware: Sequence[Callable[..., Any]]) -> Function:
    """The handler inside its middleware, the first of which is outermost."""
    for layer in reversed(middleware):
        handler = partial(_through, layer, handler)
    return handler


def is_async(function: object) -> bool:
    """Whether calling a function gives a coroutine, as far as can be told beforehand."""
    return _is(inspect.iscoroutinefunction, function)


def is_generator(function: object) -> bool:
    """Whether a function is a generator, plain or async, so that a call runs none of its code."""
    return _is(inspect.isgeneratorfunction, function) or _is(inspect.isasyncgenfunction, function)


def signature_of(function: Callable[..., object], *, follow_wrapped: bool) -> inspect.Signature:
    """As `inspect.signature`, with annotations as text if one names what does not exist."""
    signature = partial(inspect.signature, function, follow_wrapped=follow_wrapped)
    if sys.version_info >= (3, 14):  # Annotations are evaluated only now.
        from annotationlib import Format

        try:
            return signature()
        except Exception:
            return signature(annotation_format=Format.STRING)
    return signature()


def takes_arguments(
    function: Callable[..., object], count: int, *, follow_wrapped: bool = False
) -> bool:
    """Whether a function can be called with `count` arguments. False only if it surely cannot.

    By default this ignores what a decorator wraps, as the decorator may supply arguments.
    """
    try:
        signature = signature_of(function, follow_wrapped=follow_wrapped)
    except (TypeError, ValueError):  # Some built-ins do not tell.
        return True
    try:
        signature.bind(*[None] * count)
    except TypeError:
        return False
    return True


def _through(layer: Callable[..., object], inner: Function, event: object) -> object:
    return layer(event, inner)


def _is(kind: Callable[[object], bool], function: object) -> bool:
    while isinstance(function, partial):
        function = function.func
    return kind(function) or kind(type(function).__call__)
