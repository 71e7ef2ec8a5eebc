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
    killed: Literal["never", "early", "always"] = "early"
    """Only a long life shows whether a program leaks."""
    share: float = 0
    """A publisher's part of all events."""
    store: bool = False
    traced: bool = False


_MIX = ("plain",) * 12 + ("keyed",) * 9 + ("bridged",) * 3 + ("forked",)
KEYED = ("keyed", "mqtt")
"""Each of these groups has one member, as order by key holds only within a process."""
CAST = (
    Role("plain-1", "pool", "rabbit", ("plain",), killed="never", traced=True),
    Role("plain-2", "pool", "rabbit", ("plain",), killed="always"),
    Role("keyed", "pool", "rabbit", ("keyed", "forked")),
    Role("far", "pool", "mosquitto", ("mqtt", "bridged")),
    Role("bridge", "bridge", "rabbit", ("bridged",)),
    Role("publisher", "publisher", "rabbit", _MIX, killed="never", share=0.5),
    Role("stored", "publisher", "rabbit", _MIX, share=0.4, store=True),
    Role("sensor", "publisher", "mosquitto", ("mqtt",), share=0.1),
)
_BY_NAME = {role.name: role for role in CAST}


def role_of(life: str) -> Role:
    """A life is one process, named after its role and its number: `keyed.3`."""
    return _BY_NAME[life.partition(".")[0]]
