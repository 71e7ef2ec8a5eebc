"""The programs of a campaign. A stream is a topic, and the group of that name that takes it."""

from typing import Literal, NamedTuple

HEARTBEAT = 2
TICK = 0.25
"""Seconds between beacons, and between a program's reports of `ready`."""
KEYS = 8


class Role(NamedTuple):
    name: str
    job: Literal["publisher", "pool", "bridge"]
    broker: Literal["rabbit", "mosquitto"]
    streams: tuple[str, ...]
    """A publisher takes these in turn, so a repeat gives a stream a larger share."""
    killed_until: float = 0
    """For what part of the campaign it may be killed. After that it shows whether it leaks."""
    share: float = 0
    """A publisher's part of all events."""
    store: bool = False


_MIX = ("plain",) * 12 + ("keyed",) * 9 + ("bridged",) * 3 + ("forked",)
KEYED = ("keyed", "mqtt")
CAST = (
    Role("plain-1", "pool", "rabbit", ("plain",)),
    Role("plain-2", "pool", "rabbit", ("plain",), killed_until=1),
    Role("keyed", "pool", "rabbit", ("keyed", "forked"), killed_until=0.5),
    Role("far", "pool", "mosquitto", ("mqtt", "bridged"), killed_until=0.5),
    Role("bridge", "bridge", "rabbit", ("bridged",), killed_until=0.5),
    Role("publisher", "publisher", "rabbit", _MIX, share=0.5),
    Role("stored", "publisher", "rabbit", _MIX, killed_until=0.7, share=0.4, store=True),
    Role("sensor", "publisher", "mosquitto", ("mqtt",), killed_until=0.5, share=0.1),
)
