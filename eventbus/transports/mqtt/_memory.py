"""What the connections to one broker know in common, and remember from one to the next."""

from __future__ import annotations

import os
import secrets
from typing import TYPE_CHECKING

from eventbus.transports.mqtt._names import word
from eventbus.transports.mqtt._rivals import Takeovers

if TYPE_CHECKING:
    from actors.values import QueueSpec
    from eventbus._brokers._broker import Broker


class Memory:
    """Shared by threads: each entry has one writer, or may be lost without harm."""

    def __init__(self, broker: Broker, bus_name: str | None) -> None:
        self.broker = broker
        self.v5 = broker.mqtt_version == "5"
        self.opened: dict[str, QueueSpec] = {}
        """By lane, the sources that have had their retained events."""
        self.inboxes: dict[tuple[str, bool], tuple[str, float]] = {}
        """By name and `dead`, the inbox of a session that exists, and until when to believe so."""
        self.unechoed = 0
        """How many marks in a row the broker has not given back."""
        self.stalls: tuple[object, int] = (None, 0)
        """The oldest unanswered event at the last hang-up, and at how many in a row it was."""
        self.takeovers = Takeovers()
        self._prefix = broker.client_id or f"eventbus:~{word(bus_name or '')}"
        self._random = secrets.token_hex(6)

    @property
    def token(self) -> str:
        """Tells this bus from all others, its copies in forked processes too."""
        return f"{self._random}-{os.getpid()}"

    def client_id(self, ending: str | None = None) -> str:
        """An id for a connection without a lasting session: a new one, unless `ending` is given."""
        return f"{self._prefix}:{ending or secrets.token_hex(8)}"
