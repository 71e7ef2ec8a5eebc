"""`ControlPlaneManager`: a simpler interface to a `Bus`, with channels and byte payloads."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeAlias

from actors.health import Readiness
from actors.model import MatchedDelivery
from actors.ports import LoginRefusal
from eventbus import _validation as checks
from eventbus._broker import Broker
from eventbus._bus import Bus
from eventbus._errors import ConfigError, EncodeError, raise_problems
from eventbus._event import Event, Receipt
from eventbus._executors.middleware import is_async, takes_arguments
from eventbus._options import SubscribeOptions
from eventbus._runtime.subscription import UNSUBSCRIBE_TIMEOUT, Subscription
from eventbus._runtime.waiting import components_of
from eventbus._topics import Trie

Callback: TypeAlias = Callable[[bytes], object] | Callable[[bytes, Any, dict[str, Any]], object]

_SHARED_NAME = "channels"
_SHARED_OPTIONS = SubscribeOptions(persist=False, codec="bytes")


@dataclass(eq=False)
class _SubscriptionChannel:
    """A channel that was added. It has its own subscription, or a pattern in the shared one."""

    number: int
    """A sequence number, so that channels are called in the order in which they were added."""
    handlers: list[Callable[[Event[Any]], object]]
    persist: bool
    queue_name: str | None
    subscription: Subscription | None = None
    pattern: str | None = None
    removed: bool = False

    def __post_init__(self) -> None:
        self.calling = threading.RLock()
        """The lock that the shared subscription holds while it calls this channel's callbacks."""


class ControlPlaneManager:
    """Sends and receives bytes on channels, which are topics. Thread-safe, also in callbacks.

    With `ordered`, callbacks run one at a time, and the transient channels share one queue, which
    keeps the order in which one publisher sent.
    """

    def __init__(
        self,
        brokers: str | Broker | Sequence[str | Broker] | None,
        name: str | None = None,
        ordered: bool = False,
    ) -> None:
        self.bus = Bus(brokers, name=name, codec="bytes")
        """The bus underneath, for `wait_ready`, `status` and dead letters."""
        self._ordered = bool(ordered)
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._channels: dict[str, _SubscriptionChannel] = {}
        self._shared: Subscription | None = None
        self._patterns: Trie[_SubscriptionChannel] = Trie()
        self._turn, self._next_turn = threading.Lock(), threading.Lock()

    def connect(self, timeout: float | None = None) -> None:
        """Start the bus, which keeps connecting in the background.

        With a `timeout`, wait until every broker and channel is live, or raise `NotReady`.
        """
        checks.seconds(timeout)
        self.bus.start()
        if timeout is not None:
            self.bus.wait_ready(timeout)

    def disconnect(self) -> None:
        """Let callbacks finish, send what is pending, and close. Channels stay for `connect`."""
        self.bus.stop()

    def is_connected(self) -> bool:
        """Whether every broker and every channel is live."""
        return self.bus.status().ready

    def considered_unrecoverable(self) -> bool:
        """Whether a broker refuses the login, or only a restart can help the bus.

        A network outage never counts as unrecoverable.
        """
        return not self.bus.status().live or any(
            one.state is Readiness.REFUSED and issubclass(one.cause, LoginRefusal)
            for one in components_of(self.bus._runtime).values()
            if one.role == "Connection"
        )

    def publish_message(
        self,
        channel: str,
        payload: bytes | str,
        persist: bool = True,
        content_type: str | None = None,
        headers: Mapping[str, Any] | None = None,
    ) -> Receipt:
        """Send a payload in the background, text as UTF-8. Without `persist`, it may be lost."""
        if isinstance(payload, str):
            try:
                payload = payload.encode()
            except UnicodeEncodeError as error:
                raise EncodeError(f"The payload is not valid text: {error.reason}.") from None
        return self.bus.publish(
            channel, payload, persist=persist, content_type=content_type, headers=headers
        )

    def add_subscription_channel(
        self,
        channel: str,
        callbacks: Callback | Iterable[Callback],
        persist: bool = False,
        queue_name: str | None = None,
    ) -> None:
        """Call each callback with each payload of a channel. Adding it again adds callbacks.

        A callback that needs three arguments also gets the content type and the headers. With
        `persist`, a group keeps the payloads that come while this service is down. `queue_name`
        names that group, and implies `persist`.
        """
        given = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
        if not given or not all(map(callable, given)):
            raise ConfigError(f"callbacks must be functions of the payload, not {callbacks!r}.")
        raise_problems([] if queue_name is None else checks.name("queue_name", queue_name))
        handlers, persist = list(map(_handler_for, given)), bool(persist or queue_name)
        key = _with_plus(channel)
        with self._lock:
            if (known := self._channels.get(key)) is not None:
                if known.persist != persist or queue_name not in (None, known.queue_name):
                    raise ConfigError(
                        f"The channel {channel!r} has persist={known.persist} and queue_name="
                        f"{known.queue_name!r}. Give the same here, or remove the channel first."
                    )
                known.handlers.extend(handlers)
                return
            added = _SubscriptionChannel(next(self._numbers), handlers, persist, queue_name)
            added.pattern = self._shared_pattern(key) if self._ordered and not persist else None
            if added.pattern is None:
                added.subscription = self._subscribe(key, added)
                self._channels[key] = added
                return
            self._channels[key] = added
            self._patterns.add(added.pattern, added)
            wait = self._rebind()
        wait()

    def remove_subscription_channel(self, channel: str) -> bool:
        """Unsubscribe, and return whether it was added. A persistent channel keeps collecting."""
        with self._lock:
            if (known := self._channels.pop(_with_plus(channel), None)) is None:
                return False
            known.removed = True
            if known.pattern is not None:
                self._patterns.remove(known.pattern, known)
                wait = self._rebind()
        if known.subscription is not None:
            known.subscription.unsubscribe()
            return True
        wait()
        if known.calling.acquire(timeout=UNSUBSCRIBE_TIMEOUT):
            known.calling.release()
        return True

    def __enter__(self) -> Self:
        self.connect()
        return self

    def __exit__(self, *error: Any) -> None:
        self.bus.__exit__(*error)

    def _subscribe(self, address: str, channel: _SubscriptionChannel) -> Subscription:
        persist, group = channel.persist, channel.queue_name
        if persist and group is None and self.bus.name is None:
            fix = "Use ControlPlaneManager(brokers, name='my-service'), or give queue_name=."
            raise ConfigError(f"A persistent channel is found again by the service's name. {fix}")
        handler = partial(self._on_own_event, channel)
        return self.bus.subscribe(address, handler, group=group, persist=persist, codec="bytes")

    def _shared_pattern(self, address: str) -> str | None:
        """Check a channel, create the shared subscription if need be, and return the pattern.

        Returns None for a channel that cannot share it, as it is not on the bus's own brokers:
        `$bus.#`, for example.
        """
        runtime, subscriber = self.bus._runtime, self.bus._subscriber
        runtime.check_open()
        queues, patterns, _ = subscriber.locate(address, _SHARED_OPTIONS)
        if len(patterns) != 1 or queues[0].brokers != runtime.brokers.main:
            return None
        queues[0].check()
        self._shared = self._shared or subscriber.subscribe(
            subscriber.unbound(_SHARED_NAME),
            self._on_shared_event,
            _SHARED_OPTIONS,
            self.bus._responder,
        )
        return patterns[0].dotted

    def _rebind(self) -> Callable[[], object]:
        assert self._shared is not None
        patterns = dict.fromkeys(one.pattern for one in self._channels.values() if one.pattern)
        return self.bus._subscriber.rebind(self._shared, patterns)

    def _on_own_event(self, channel: _SubscriptionChannel, event: Event[Any]) -> None:
        if not self._ordered:
            _raise(_call(channel, event))
            return
        with self._in_turn():
            if channel.removed:  # While this waited for its turn. Its group keeps the event.
                event.nack()
            else:
                _raise(_call(channel, event))

    def _on_shared_event(self, event: Event[Any]) -> None:
        delivery, errors = event._delivery, list[Exception]()
        with self._in_turn():
            with self._lock:
                channels = self._patterns.match(delivery.message.topic)
            # With several brokers, the bus has kept only one of all the copies that have its id.
            only_copy = len(self.bus._runtime.brokers.main) > 1 and event.id is not None
            if isinstance(delivery, MatchedDelivery) and not only_copy:
                channels = {one for one in channels if one.pattern in delivery.patterns}
            for channel in sorted(channels, key=lambda one: one.number):
                with channel.calling:
                    errors += () if channel.removed else _call(channel, event)
        _raise(errors)

    @contextlib.contextmanager
    def _in_turn(self) -> Iterator[None]:
        # The next in line holds `_next_turn`, so that a busy subscription cannot overtake it.
        with self._next_turn:
            self._turn.acquire()
        try:
            yield
        finally:
            self._turn.release()


def _with_plus(channel: str) -> str:
    """Rewrite each `*` level of a slashed channel as `+`, the bus's wildcard for one word."""
    if not isinstance(channel, str) or "/" not in channel:
        return channel
    return "/".join("+" if level == "*" else level for level in channel.split("/"))


def _handler_for(callback: Callable[..., object]) -> Callable[[Event[Any]], object]:
    """A function of the event that calls a callback with the arguments that it needs."""
    if is_async(callback):
        fix = "For async def, use Bus.subscribe."
        raise ConfigError(f"A channel's callbacks are never awaited. {fix}")
    one, three = takes_arguments(callback, 1), takes_arguments(callback, 3)
    if not (one or three):
        forms = "(payload), or (payload, content_type, headers)"
        raise ConfigError(f"A callback takes {forms}, and {callback!r} takes neither.")
    if one and three:  # A decorator that passes on any arguments needs what its function needs.
        wrapped_takes = partial(takes_arguments, callback, follow_wrapped=True)
        one = wrapped_takes(1) or not wrapped_takes(3)
    if one:
        return lambda event: callback(event.body)
    return lambda event: callback(event.body, event.content_type, dict(event.headers))


def _call(channel: _SubscriptionChannel, event: Event[Any]) -> list[Exception]:
    """Call all of a channel's callbacks, and return their errors.

    A callback that fails must not cost the others their message.
    """
    errors = []
    for handler in channel.handlers.copy():
        try:
            handler(event)
        except Exception as error:
            errors.append(error)
    return errors


def _raise(errors: list[Exception]) -> None:
    if errors:
        raise errors[0] if len(errors) == 1 else ExceptionGroup("Callbacks failed", errors)
