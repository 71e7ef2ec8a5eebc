"""The adapter, which ties the in-process broker to the bus's ports."""

from __future__ import annotations

from typing import TYPE_CHECKING

from actors.ports import Features
from eventbus._errors import ConfigError
from eventbus.transports.local._errands import Errands
from eventbus.transports.local._hub import Hub
from eventbus.transports.local._inlet import LocalInlet
from eventbus.transports.local._wire import LocalWire

if TYPE_CHECKING:
    from collections.abc import Sequence

    from actors.ports import Errand, Host, Wire
    from actors.values import Message, Outgoing, Source


class LocalTransport:
    """Lives as long as its bus. Events enter by `inlet`, so no wire of it publishes."""

    features = Features(system="eventbus")
    carries_properties = True

    def __init__(self) -> None:
        self._hub = Hub()
        self._errands = Errands(self._hub)
        self.inlet = LocalInlet(self._hub)

    def lane(self, source: Source) -> str:
        return ""

    def wire(self, host: Host, source: Source | None) -> Wire:
        return LocalWire(self._hub, host)

    def perform(self, errand: Errand) -> Sequence[Message] | int:
        return self._errands.perform(errand)

    def source_problems(self, source: Source) -> list[str]:
        return []

    def check(self, outgoing: Outgoing) -> None:
        if outgoing.message.retain:
            raise ConfigError(
                "retain=True needs an MQTT broker: the in-process bus keeps no last event for a "
                "topic. Leave it out, or declare a Group to collect events for later."
            )

    def reply_address(self, token: str) -> str:
        return f"eventbus.replies.{token}"
