"""Fits a handler to its address: how its events are decoded, and what it is called with."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from inspect import isbuiltin, ismethod
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

from eventbus import _validation as checks
from eventbus._addresses import without_classes
from eventbus._errors import ConfigError
from eventbus._event import Event
from eventbus._executors.annotations import parameter_of
from eventbus._executors.decode import Decoding, EventDecoder, TopicDecoder
from eventbus._executors.middleware import Function, is_async, is_generator, takes_arguments
from eventbus._options import Middleware

Compose: TypeAlias = Callable[[Function, Sequence[Middleware]], Function]
"""An executor's way of putting a handler inside its middleware."""


class Fitted(NamedTuple):
    """A handler that is ready for an executor."""

    decoder: EventDecoder
    handler: Function
    middleware: tuple[Middleware, ...]


class Composite(ABC):
    """A handler that calls others. An executor has it compose them, and calls the result."""

    def __call__(self, event: object) -> object:
        raise TypeError("A composite handler must be composed before it is called.")

    @abstractmethod
    def functions(self) -> list[Middleware]:
        """The handlers inside this one, and their middleware."""

    @abstractmethod
    def fitted(self, decoding: Decoding, middleware: Sequence[Middleware], batch: bool) -> Fitted:
        """Apply `fit` to each of the handlers inside this one."""

    @abstractmethod
    def blocking(self, compose: Compose, complete: Function) -> Function:
        """Compose the handlers as one plain function. `complete` waits for an awaitable result."""

    @abstractmethod
    def awaitable(self) -> Function:
        """Compose the handlers as one coroutine function. All layers must be `async def`."""


def functions_of(handler: Function, middleware: Sequence[Middleware] = ()) -> list[Middleware]:
    """Every handler and middleware function that a call may run."""
    return [*(handler.functions() if isinstance(handler, Composite) else [handler]), *middleware]


def fit(
    address: object,
    handler: Function,
    decoding: Decoding,
    middleware: Sequence[Middleware],
    *,
    batch: bool,
) -> Fitted:
    """Choose a handler's decoder, and its innermost layer. Raises `ConfigError`."""
    if isinstance(handler, Composite):
        return handler.fitted(decoding, middleware, batch)
    decoders, takes_data = decoders_for(address, handler, decoding, middleware, batch=batch)
    decoder = decoders[0] if len(decoders) == 1 else TopicDecoder(decoding, [decoders])
    return Fitted(decoder, handler, (*middleware, *[data_layer(handler)] * takes_data))


def decoders_for(
    address: object,
    handler: Function,
    decoding: Decoding,
    middleware: Sequence[Middleware],
    *,
    batch: bool,
) -> tuple[list[EventDecoder], bool]:
    """Make a decoder for each class in an address, and one for its other patterns.

    Also returns whether the handler takes the data in place of the event.
    """
    check_handler(handler, middleware)
    _, classes = without_classes(address)
    wanted, takes_data = parameter_of(handler, batch=batch, classes=classes.values())
    decodings = [
        decoding._replace(patterns=(pattern,), data_type=classes[pattern.text])
        for pattern in decoding.patterns
        if pattern.text in classes
    ]
    if (rest := tuple(p for p in decoding.patterns if p.text not in classes)) or not classes:
        decodings.append(decoding._replace(patterns=rest, data_type=wanted))
    return [EventDecoder(one) for one in decodings], takes_data


def check_handler(
    handler: object, middleware: Sequence[Middleware], role: str = "handler", takes: str = "event"
) -> None:
    """Raise `ConfigError` for a function that no executor could call."""
    if not callable(handler):
        raise ConfigError(f"The {role} must be a function of the {takes}, and is {handler!r}.")
    if is_generator(handler):
        raise ConfigError(
            f"The {role} {handler!r} is a generator, so calling it would run none of its code. "
            "Remove the yield."
        )
    if not middleware and not takes_arguments(handler, 1):
        raise ConfigError(
            f"The {role} {handler!r} cannot be called with just the {takes}. "
            "Give it one parameter, and defaults for any others."
        )


def on_dead_problems(function: object) -> list[str]:
    """The problems of an `on_dead` argument, which may be None."""
    check = partial(check_handler, function, (), "on_dead", "DeadLetter")
    return [] if function is None else checks.caught(check)


def data_layer(handler: Function) -> Middleware:
    """The middleware that gives a handler the data in place of the event."""
    return _pass_data_async if is_async(handler) else _pass_data


def data_of(given: Any) -> object:
    """The data of an event or of a batch. What middleware has put in their place stays as it is."""
    if isinstance(given, Event):
        return given.data
    return list(map(data_of, given)) if type(given) is list else given


def _pass_data(given: object, call_next: Function) -> object:
    return call_next(data_of(given))


async def _pass_data_async(given: object, call_next: Callable[[Any], Any]) -> object:
    return await call_next(data_of(given))


class WeakHandler:
    """Calls a function or a method without keeping it, or the method's object, alive."""

    def __init__(self, handler: Function) -> None:
        self.on_collected: Callable[[], object] = lambda: None
        """Called when the handler is garbage-collected: on any thread, and under any lock."""
        refer: Any = weakref.WeakMethod if ismethod(handler) else weakref.ref
        # Such a method is made anew each time that it is named, and so would be gone at once.
        fleeting = isbuiltin(handler) and not isinstance(handler.__self__, ModuleType | None)
        try:
            if fleeting:
                raise TypeError("it is a method of a built-in type")
            self.target: Callable[[], Function | None] = refer(handler, self._collected)
        except TypeError as error:
            raise ConfigError(
                f"weak=True cannot refer to the handler {handler!r}: {error}. Use a function, or "
                "a method of a class that has __weakref__ among any __slots__."
            ) from None

    @staticmethod
    def of(handler: Function) -> "WeakHandler":
        """Wrap a handler, in a `WeakHandler` that is `async def` if the handler is."""
        return (_AsyncWeakHandler if is_async(handler) else WeakHandler)(handler)

    def __call__(self, given: object) -> Any:
        handler = self.target()
        return None if handler is None else handler(given)

    def _collected(self, _: object) -> None:
        self.on_collected()


class _AsyncWeakHandler(WeakHandler):
    async def __call__(self, given: object) -> object:
        awaitable = super().__call__(given)
        return None if awaitable is None else await awaitable
