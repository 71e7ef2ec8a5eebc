"""What the connections to one broker know in common, and remember from one to the next."""

from __future__ import annotations

import os
import secrets
from time import monotonic
from typing import TYPE_CHECKING

from actors.ports import Refusal
from actors.supervision import Backoff
from eventbus.transports.mqtt._names import word

if TYPE_CHECKING:
    from actors.supervision import Setback
    from actors.values import Source
    from eventbus._broker import Broker
    from eventbus.transports.mqtt._client import Hangup

_TAKEN_OVER = 0x8E
_FIGHT_SECONDS = 15.0
_CLOSES_IN_A_FIGHT = 4


class Taken(Refusal):
    """Another client is using a client id that this one needs."""

    backoff = Backoff(first=3.0, most=4.0)


class Memory:
    """Shared by threads: each entry has one writer, or may be lost without harm."""

    def __init__(self, broker: Broker, bus_name: str | None) -> None:
        self.broker = broker
        self.v5 = broker.mqtt_version == "5"
        self.opened: dict[str, Source] = {}
        """By lane, the sources that have had their retained events."""
        self.inboxes: dict[tuple[str, bool], tuple[str, float]] = {}
        """By name and `dead`, the inbox of a session that exists, and until when to believe so."""
        self.unechoed = 0
        """How many marks in a row the broker has not given back."""
        self.stalls: tuple[object, int] = (None, 0)
        """The oldest unanswered event at the last hang-up, and at how many in a row it was."""
        self._prefix = broker.client_id or f"eventbus:~{word(bus_name or '')}"
        self._random = secrets.token_hex(6)
        self._closes: dict[str, list[float]] = {}

    @property
    def token(self) -> str:
        """Tells this bus from all others, its copies in forked processes too."""
        return f"{self._random}-{os.getpid()}"

    def client_id(self, ending: str | None = None) -> str:
        """An id for a connection without a lasting session: a new one, unless `ending` is given."""
        return f"{self._prefix}:{ending or secrets.token_hex(8)}"

    def judge(self, client_id: str, hangup: Hangup, *, guess: bool) -> Setback:
        """What the end of a connection means. One takeover is an outage, and more are a fight.

        Most brokers just close the older connection. With `guess`, such closes are counted too.
        """
        told = hangup.code == _TAKEN_OVER
        if not told and not (guess and hangup.orderly and hangup.code is None):
            self._closes.pop(client_id, None)
            return hangup
        now = monotonic()
        closes = [at for at in self._closes.get(client_id, ()) if at > now - _FIGHT_SECONDS]
        self._closes[client_id] = closes = [*closes[-_CLOSES_IN_A_FIGHT:], now]
        if len(closes) < (2 if told else _CLOSES_IN_A_FIGHT):
            return hangup
        return Taken(
            f"{hangup} That keeps happening, so another client {'is' if told else 'seems to be'} "
            f"taking over the client id {client_id!r}. Give each process a client_id of its own."
        )
