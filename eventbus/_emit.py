"""Inline subscriptions, and `emit`, which calls them on the caller's own thread."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from sys import modules
from time import time
from typing import Any, NamedTuple

from actors import promise as promises
from actors.model import NOWHERE, Delivery, ObjectMessage
from actors.promise import Deadline, Promise
from eventbus import _validation as checks
from eventbus._addresses import GLOBAL_DLQ, addressed, without_classes
from eventbus._codecs import REFERENCE
from eventbus._context import current, emitting
from eventbus._errors import ConfigError, raise_problems
from eventbus._event import Event
from eventbus._executors.annotations import parameter_of
from eventbus._executors.handlers import WeakHandler, check_handler, data_layer
from eventbus._executors.middleware import Function, chained, is_async
from eventbus._options import Middleware, SubscribeOptions
from eventbus._runtime import Core
from eventbus._runtime.brokers import is_system
from eventbus._runtime.runtime import Runtime
from eventbus._runtime.subscription import SubscribeCall, Subscription
from eventbus._topics import is_slashed, matches, parse_pattern, parse_topic, spelled

_CACHED = 4096
_ONLY_AWAITED = (
    "is async def, or has such middleware, and only `await bus.emit(...)` on an AsyncBus can call "
    "that. Use an AsyncBus, make it plain, or leave out inline=True."
)


class _Receiver:
    """One inline subscription's handler, inside its middleware."""

    remove: Callable[[], Promise]

    def __init__(
        self,
        name: str,
        patterns: Sequence[tuple[str, bool]],
        handler: Function,
        layers: Sequence[Middleware],
        *,
        takes_data: bool,
        once: bool,
    ) -> None:
        self.name = name
        self.patterns = patterns
        """Each pattern in the dotted spelling, and whether it was written with slashes."""
        self.takes_data = takes_data and not layers
        """Whether `call` is given the data, so that no event need be made."""
        layers = (*layers, data_layer(handler)) if takes_data and layers else layers
        self.awaitable = _awaitable(handler, layers)
        asynchronous = any(map(is_async, (handler, *layers)))
        self.call = self._refuse if asynchronous else chained(handler, layers)
        self.paused = self.ended = False
        self._calls_left = [None] if once else None
        self.always = not once
        """Whether `emit` may call without asking `claim`: not `once`, ended or ever paused."""

    def claim(self) -> bool:
        """Whether to call the handler now. With `once`, only one caller ever gets True."""
        if self.paused or self.ended:
            return False
        if self._calls_left is not None:
            try:
                self._calls_left.pop()
            except IndexError:
                return False
            self.remove()
        return True

    def pause(self, paused: bool) -> None:
        """Have `emit` skip this handler, or call it again."""
        self.paused, self.always = paused, False

    def end(self) -> None:
        """Allow no more calls. This takes no lock, so the garbage collector may call it."""
        self.ended, self.always = True, False

    def _refuse(self, _: object) -> None:
        raise ConfigError(f"The inline subscription {self.name!r} {_ONLY_AWAITED}")


class _TopicMatch(NamedTuple):
    """The topic of an address given to `emit`, and the receivers whose patterns match it."""

    topic: str
    receivers: tuple[tuple[_Receiver, str], ...]
    """Each receiver, with the topic spelled as its pattern is."""


class _TopicMatchCache(dict[object, _TopicMatch]):
    """The matches of recently emitted addresses. Any change of subscriptions replaces the cache."""

    def __init__(self, receivers: Sequence[_Receiver] = ()) -> None:
        self.receivers = receivers

    def resolve(self, given: object, data: object) -> tuple[_TopicMatch, object]:
        """Return an address's match, and the data to pass on. Raises `ConfigError`."""
        address, sent = addressed(given, data)
        if not isinstance(address, str):
            raise ConfigError(
                "emit takes a topic such as 'orders.created', or an instance of a class with a "
                f"@topic, not {address!r}. For a queue or an exchange, use publish."
            )
        key = given if sent is data else type(given)
        if (known := self.get(key)) is not None:
            return known, sent
        topic, found = parse_topic(address), []
        for receiver in self.receivers:
            slash = next((s for pattern, s in receiver.patterns if matches(pattern, topic)), None)
            if slash is not None and not receiver.ended:
                found.append((receiver, spelled(topic, slash)))
        if len(self) >= _CACHED:
            self.clear()
        match = self[key] = _TopicMatch(topic, tuple(found))
        return match, sent


class Emitter:
    """The inline subscriptions of one bus. Thread-safe, and `emit` takes no lock."""

    def __init__(self, core: Core) -> None:
        self.subscribed: dict[_Receiver, SubscribeCall] = {}
        self._core = core
        self._bus = core.subscriber.defaults.bus
        self._new_id = core.publisher.new_id
        self._matches = _TopicMatchCache()

    def subscribe(
        self, address: object, handler: Function, options: SubscribeOptions, *, can_await: bool
    ) -> Subscription:
        """Check and add an inline subscription."""
        texts, classes = without_classes(address)
        layers = *self._core.subscriber.defaults.middleware, *options.middleware
        raise_problems(
            options.problems()
            + checks.caught(partial(_patterns, texts))
            + checks.caught(partial(check_handler, handler, layers))
        )
        raise_problems(_order_problems(handler, layers, can_await))
        takes_data = parameter_of(handler, batch=False, classes=classes.values()).takes_data
        handler = WeakHandler.of(handler) if options.weak else handler
        patterns = _patterns(texts)
        with self._core.runtime.lock:
            self.subscribed = {r: one for r, one in self.subscribed.items() if not r.ended}
            label, names = ",".join(patterns)[:60], {receiver.name for receiver in self.subscribed}
            numbered = (f"{label}~{n}" for n in itertools.count(2))
            name = next(one for one in itertools.chain([label], numbered) if one not in names)
            receiver = _Receiver(
                name,
                [*patterns.values()],
                handler,
                layers,
                takes_data=takes_data,
                once=options.once,
            )
            if isinstance(handler, WeakHandler):
                handler.on_collected = receiver.end
            receiver.remove = partial(self._remove, receiver)
            subscription = InlineSubscription(self._core.runtime, receiver)
            self.subscribed[receiver] = SubscribeCall(address, handler, options, subscription)
            self._matches = _TopicMatchCache(tuple(self.subscribed))
        return subscription

    def _remove(self, receiver: _Receiver) -> Promise:
        """End a subscription, and let go of its handler."""
        receiver.end()
        receiver.remove = promises.resolved  # Break the cycle that keeps the handler alive.
        with self._core.runtime.lock:
            self.subscribed.pop(receiver, None)
            self._matches = _TopicMatchCache(tuple(self.subscribed))
        return promises.resolved()

    def emit(self, address: Any, data: object) -> list[Any]:
        """Do `Bus.emit`."""
        try:
            if data is None and type(address) is not str:
                (topic, receivers), data = self._matches[type(address)], address
            else:
                topic, receivers = self._matches[address]
        except (KeyError, TypeError):
            (topic, receivers), data = self._matches.resolve(address, data)
        if not receivers:
            return []
        delivery = Delivery(
            NOWHERE, 0, ObjectMessage(topic, data, REFERENCE, self._new_id(), time())
        )
        observer = self._core.publisher.observer() if "opentelemetry" in modules else None
        results, errors = [], []
        token = emitting.set((self._bus, current.get()))
        try:
            for one, shown in receivers:
                if one.always or one.claim():
                    given = (
                        data if one.takes_data else Event(shown, data, delivery, 0, None, one.name)
                    )
                    try:
                        if observer is None:
                            results.append(one.call(given))
                        else:
                            with observer.inline_call(one.name, delivery):
                                results.append(one.call(given))
                    except Exception as error:
                        errors.append(error)
        finally:
            emitting.reset(token)
        return _unless_failed(topic, results, errors) if errors else results

    async def emit_async(self, address: object, data: object) -> list[Any]:
        """Do `AsyncBus.emit`."""
        match, data = self._matches.resolve(address, data)
        message = ObjectMessage(match.topic, data, REFERENCE, self._new_id(), time())
        delivery = Delivery(NOWHERE, 0, message)
        observer = self._core.publisher.observer() if "opentelemetry" in modules else None
        results, errors = [], []
        token = emitting.set((self._bus, current.get()))
        try:
            for one, shown in match.receivers:
                if one.claim():
                    given = (
                        data if one.takes_data else Event(shown, data, delivery, 0, None, one.name)
                    )
                    try:
                        with (
                            observer.inline_call(one.name, delivery) if observer else nullcontext()
                        ):
                            results.append(await one.awaitable(given))
                    except Exception as error:
                        errors.append(error)
        finally:
            emitting.reset(token)
        return _unless_failed(match.topic, results, errors)


class InlineSubscription(Subscription):
    """The handle of an inline subscription, which has no actor."""

    def __init__(self, runtime: Runtime, receiver: _Receiver) -> None:
        self._runtime = runtime
        self._name = receiver.name
        self._receiver = receiver
        self._cancel = receiver.remove

    def pause(self) -> None:
        """Have `emit` skip this subscription. No events are kept for it."""
        self._receiver.pause(True)

    def resume(self) -> None:
        """Undo `pause`."""
        self._receiver.pause(False)

    def resize(self, workers: int) -> None:
        """Raise `ConfigError`, as an inline subscription has no workers."""
        raise ConfigError("An inline subscription runs on the thread that emits, and has no pool.")

    @property
    def _paused(self) -> bool:
        return self._receiver.paused

    def _wait_ready(self, deadline: Deadline) -> None:
        pass


def _patterns(address: object) -> dict[str, tuple[str, bool]]:
    """For each pattern of an address, its dotted spelling and whether it has slashes."""
    texts: Sequence[Any] = address if isinstance(address, list | tuple) else [address]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise ConfigError(
            "An inline subscription has no queue. Its address must be a pattern such as "
            f"'orders.#', a class with a @topic, or a list of those, and is {address!r}."
        )
    patterns = {str.__str__(text): (parse_pattern(text), is_slashed(text)) for text in texts}
    for text, (dotted, _) in patterns.items():
        if is_system(dotted) or text == GLOBAL_DLQ:
            raise ConfigError(f"Nothing emits on {text!r}. Leave out inline=True.")
    return patterns


def _order_problems(handler: Function, layers: Sequence[Middleware], can_await: bool) -> list[str]:
    """Why a handler and its layers cannot run inline, where plain code cannot await."""
    kinds = [is_async(one) for one in (*layers, handler)]
    if any(kinds) and not can_await:
        return [f"The inline handler {handler!r} {_ONLY_AWAITED}"]
    if kinds != sorted(kinds, reverse=True):
        return [
            f"The inline handler {handler!r} has plain middleware around an async def, which could "
            "not wait for it without a thread. Make that middleware async def."
        ]
    return []


def _awaitable(handler: Function, layers: Sequence[Middleware]) -> Callable[[Any], Any]:
    """A coroutine function that calls a handler inside its middleware, the async ones outermost."""
    outer = [layer for layer in layers if is_async(layer)]
    inner = partial(_awaited, chained(handler, layers[len(outer) :]))
    return partial(_awaited, chained(inner, outer)) if outer else inner


async def _awaited(function: Function, given: object) -> object:
    value = function(given)
    while inspect.iscoroutine(value):
        value = await value
    return value


def _unless_failed(topic: str, results: list[Any], errors: list[Exception]) -> list[Any]:
    if errors:
        calls = checks.counted(len(results) + len(errors), "inline handler")
        raise ExceptionGroup(f"{len(errors)} of {calls} failed on {topic!r}", errors)
    return results
