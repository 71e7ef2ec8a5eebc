"""The programs of a campaign. A stream is a topic, and the group of that name that takes it."""

from typing import Literal, NamedTuple

HEARTBEAT = 2
TICK = 0.25
"""Seconds between beacons, and between a program's reports of `ready`."""
KEYS = 8
MAX_CRASHES = 3


class Role(NamedTuple):
    name: str
    job: Literal["publisher", "pool", "bridge", "local"]
    """A local program has no broker. It publishes to one queue, and from there to a second."""
    broker: Literal["rabbit", "mosquitto", None]
    streams: tuple[str, ...]
    """A publisher takes these in turn, so a repeat gives a stream a larger share."""
    killed: Literal["never", "early", "always"] = "early"
    """Only a long life shows whether a program leaks."""
    share: float = 0
    """A publisher's part of all events."""
    store: bool = False
    traced: bool = False
    quorum: bool = False
    """Its queues are quorum queues even on one node."""


_MIX = ("plain",) * 11 + ("keyed",) * 7 + ("quorum",) * 3 + ("bridged",) * 3 + ("forked",)
TAPPED = ("keyed", "quorum")
"""The keyed streams on RabbitMQ. Each has one role, of the same name, behind a wiretap."""
KEYED = (*TAPPED, "mqtt")
"""Each of these groups has one member, as order by key holds only within a process."""
PARKED = ("parked", "parked_quorum")
"""Their retries wait on the broker. They have events only while a policy is tried on them."""
CAST = (
    Role("plain-1", "pool", "rabbit", ("plain", "parked"), killed="never", traced=True),
    Role("plain-2", "pool", "rabbit", ("plain",), killed="always"),
    Role("keyed", "pool", "rabbit", ("keyed", "forked")),
    Role("quorum", "pool", "rabbit", ("quorum",), killed="always", quorum=True),
    Role("parked", "pool", "rabbit", ("parked_quorum",), quorum=True),
    Role("far", "pool", "mosquitto", ("mqtt", "bridged")),
    Role("bridge", "bridge", "rabbit", ("bridged",)),
    Role("publisher", "publisher", "rabbit", _MIX, killed="never", share=0.5),
    Role("stored", "publisher", "rabbit", _MIX, share=0.38, store=True),
    Role("sensor", "publisher", "mosquitto", ("mqtt",), share=0.1),
    Role("local", "local", None, ("local",), killed="always", share=0.02, store=True),
)
ROLES = {role.name: role for role in CAST}


def role_of(life: str) -> Role:
    """A life is one process, named after its role and its number: `keyed.3`."""
    return ROLES[life.partition(".")[0]]


def is_burst(source: str) -> bool:
    """An event's source is a life, or a burst that a fault has ordered of one: `publisher.1.7`.

    All the events of a burst have one key, which no other event has.
    """
    return source.count(".") == 2
