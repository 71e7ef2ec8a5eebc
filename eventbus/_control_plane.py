"""A front on `Bus` for services that think in channels of bytes."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

from eventbus._broker import Broker
from eventbus._bus import Bus
from eventbus._errors import ConfigError, EncodeError
from eventbus._event import Event, Receipt
from eventbus._runtime.subscribe import Subscription


class _Channel(NamedTuple):
    subscription: Subscription
    callbacks: list[Callable[[bytes], object]]
    persist: bool


class ControlPlaneManager:
    """Channels are topics, and payloads are bytes. Safe from any thread, and from callbacks."""

    def __init__(
        self, brokers: str | Broker | Sequence[str | Broker] | None, name: str | None = None
    ) -> None:
        self.bus = Bus(brokers, name=name, codec="bytes")
        """The bus underneath, for `wait_ready`, `status` and dead letters."""
        self._lock = threading.Lock()
        self._channels: dict[str, _Channel] = {}

    def connect(self) -> None:
        """Return at once, and keep connecting in the background."""
        self.bus.start()

    def disconnect(self) -> None:
        """Let callbacks finish, send what is pending, and close. Channels stay for `connect`."""
        self.bus.stop()

    def is_connected(self) -> bool:
        """Whether every broker and every channel is live."""
        return self.bus.status().ready

    def publish_message(self, channel: str, payload: bytes | str, persist: bool = True) -> Receipt:
        """Send in the background; text goes as UTF-8. Without `persist`, it is fire and forget."""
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
        """Call each callback with each payload. With `persist`, they collect while this is away.

        Adding a channel again adds callbacks.
        """
        added = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
        if not added or not all(map(callable, added)):
            raise ConfigError(f"callbacks must be functions of the payload, not {callbacks!r}.")
        if any(map(inspect.iscoroutinefunction, added)):
            raise ConfigError(
                "A channel's callbacks are never awaited. For async def, use Bus.subscribe."
            )
        if persist and self.bus.name is None:
            raise ConfigError(
                "A persistent channel is found again by the service's name. "
                "Use ControlPlaneManager(brokers, name='my-service')."
            )
        with self._lock:
            if (known := self._channels.get(channel)) is None:
                subscription = self.bus.subscribe(
                    channel, _calling(added), persist=bool(persist), codec="bytes"
                )
                self._channels[channel] = _Channel(subscription, added, bool(persist))
            elif known.persist != bool(persist):
                raise ConfigError(
                    f"The channel {channel!r} has persist={known.persist}. Give the same here, or "
                    "remove the channel first."
                )
            else:
                known.callbacks.extend(added)

    def remove_subscription_channel(self, channel: str) -> bool:
        """Stop its callbacks, and return whether it had any. A persistent one keeps collecting."""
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


def _calling(callbacks: list[Callable[[bytes], object]]) -> Callable[[Any], None]:
    def call_all(event: Event[Any]) -> None:
        # A callback that fails must not cost the others their message.
        errors = []
        for callback in callbacks.copy():
            try:
                callback(event.body)
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0] if len(errors) == 1 else ExceptionGroup("Callbacks failed", errors)

    return call_all
