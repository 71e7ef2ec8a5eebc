"""Two clients that want one client id: telling that from an outage, and what to say about it."""

from __future__ import annotations

from time import monotonic
from typing import TYPE_CHECKING

from actors.ports import Refusal
from actors.supervision import Backoff
from eventbus.transports.mqtt import _names

if TYPE_CHECKING:
    from actors.supervision import Setback
    from actors.values import QueueSpec
    from eventbus.transports.mqtt._client import Hangup

_TAKEN_OVER = 0x8E
_FIGHT_SECONDS = 15.0
_CLOSES_IN_A_FIGHT = 4


class Taken(Refusal):
    """Another client is using a client id that this one needs."""

    backoff = Backoff(first=3.0, most=4.0)


class Takeovers:
    """Remembers, by client id, the hang-ups that may have been a rival's doing."""

    def __init__(self) -> None:
        self._closes: dict[str, list[float]] = {}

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


def in_use(client_id: str) -> str:
    """What both sides say when two processes want one client id."""
    return (
        f"Another process uses the same client id, {client_id!r}, and one would take over the "
        "other's session. Give each process a client_id of its own, which stays over restarts."
    )


def no_sharing(spec: QueueSpec) -> str:
    """What both sides say when a source has a second member and cannot."""
    return (
        f"Another subscription uses the client id {_names.home(spec.name).id!r}, and one would "
        f"take over the other's session: {spec.name!r} can have only one member without shared "
        "subscriptions. Use workers=, or mqtt_version='5' on a broker that has them."
    )


def dead_in_use(spec: QueueSpec) -> str:
    """What is said when a second client wants the session of the dead letters."""
    return (
        f"A subscription to '!!GLOBAL_DLQ' is taking the dead letters of {spec.name!r}, and MQTT "
        "lets only one client into their session. End that subscription first."
    )
