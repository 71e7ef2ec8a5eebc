"""`ControlPlaneManager`: a simpler interface to a `Bus`, with channels and byte payloads."""

import inspect
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

from eventbus._broker import Broker
from eventbus._bus import Bus
from eventbus._errors import ConfigError, EncodeError
from eventbus._event import Event, Receipt


class _SubscriptionChannel:
    """Subscribes to one topic, and passes each payload to all its callbacks."""

    def __init__(self, bus: Bus, topic: str, callbacks: list[Any], persist: bool) -> None:
        self.callbacks = callbacks
        self.persist = persist
        self.subscription = bus.subscribe(topic, self._call_all, persist=persist, codec="bytes")

    def _call_all(self, event: Event[Any]) -> None:
        # A callback that fails must not cost the others their message.
        errors = []
        for callback in self.callbacks.copy():
            try:
                callback(event.body)
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0] if len(errors) == 1 else ExceptionGroup("Callbacks failed", errors)


class ControlPlaneManager:
    """Sends and receives bytes on channels, which are topics. Thread-safe, also in callbacks."""

    def __init__(
        self, brokers: str | Broker | Sequence[str | Broker] | None, name: str | None = None
    ) -> None:
        self.bus = Bus(brokers, name=name, codec="bytes")
        """The bus underneath, for `wait_ready`, `status` and dead letters."""
        self._lock = threading.Lock()
        self._channels: dict[str, _SubscriptionChannel] = {}

    def connect(self) -> None:
        """Start the bus. It returns at once, and keeps connecting in the background."""
        self.bus.start()

    def disconnect(self) -> None:
        """Let callbacks finish, send what is pending, and close. Channels stay for `connect`."""
        self.bus.stop()

    def is_connected(self) -> bool:
        """Whether every broker and every channel is live."""
        return self.bus.status().ready

    def publish_message(self, channel: str, payload: bytes | str, persist: bool = True) -> Receipt:
        """Send a payload in the background, text as UTF-8. Without `persist`, it may be lost."""
        if isinstance(payload, str):
            try:
                payload = payload.encode()
            except UnicodeEncodeError as error:
                raise EncodeError(f"The payload is not valid text: {error.reason}.") from None
        return self.bus.publish(channel, payload, persist=persist)

    def add_subscription_channel(
        self,
        channel: str,
        callbacks: Callable[[bytes], object] | Iterable[Callable[[bytes], object]],
        persist: bool = False,
    ) -> None:
        """Call each callback with each payload of a channel. Adding it again adds callbacks.

        With `persist`, the broker keeps the payloads that come while this service is down.
        """
        added = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
        if not added or not all(map(callable, added)):
            raise ConfigError(f"callbacks must be functions of the payload, not {callbacks!r}.")
        if any(map(inspect.iscoroutinefunction, added)):
            fix = "For async def, use Bus.subscribe."
            raise ConfigError(f"A channel's callbacks are never awaited. {fix}")
        if persist and self.bus.name is None:
            fix = "Use ControlPlaneManager(brokers, name='my-service')."
            raise ConfigError(f"A persistent channel is found again by the service's name. {fix}")
        with self._lock:
            if (known := self._channels.get(channel)) is None:
                self._channels[channel] = _SubscriptionChannel(
                    self.bus, channel, added, bool(persist)
                )
            elif known.persist != bool(persist):
                fix = "Give the same here, or remove the channel first."
                raise ConfigError(f"The channel {channel!r} has persist={known.persist}. {fix}")
            else:
                known.callbacks.extend(added)

    def remove_subscription_channel(self, channel: str) -> bool:
        """Unsubscribe, and return whether it was added. A persistent channel keeps collecting."""
        with self._lock:
            known = self._channels.pop(channel, None)
        if known is not None:
            known.subscription.unsubscribe()
        return known is not None

    def __enter__(self) -> Self:
        self.connect()
        return self

    def __exit__(self, *error: Any) -> None:
        self.bus.__exit__(*error)
