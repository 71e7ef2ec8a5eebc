"""Client ids and private topics. Brokers store them, so they never change."""

from __future__ import annotations

import hashlib
import re
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from collections.abc import Iterable

PRIVATE = "$eventbus/"
REPLIES = "$eventbus/~replies/"
QUEUES = "eventbus-queue/"
"""Outside `$eventbus`, because Mosquitto cannot share a topic that starts with a dollar."""
WRAPPED = "/wrapped"
"""Ends the topic of an event that is in an envelope."""
END = "/end-"
"""In the topic of an empty event that shows where the dead letters end. Every reader skips it."""

_LONGEST_WORD = 64
_NOT_PLAIN = re.compile("[^A-Za-z0-9_-]")


class MqttSession(NamedTuple):
    """A client id that only one connection may use at a time."""

    id: str
    lock: str
    """The topic that says who is using it."""

    @property
    def inbox(self) -> str:
        """The topic that reaches it alone."""
        return f"{self.lock}/in"


def word(name: str) -> str:
    """A name as one short word that every broker takes, in a topic or in a client id."""
    text = _NOT_PLAIN.sub(lambda found: "%" + found[0].encode().hex("%").upper(), name)
    if len(text) <= _LONGEST_WORD:
        return text
    return f"{text[: _LONGEST_WORD - 25]}~{hashlib.sha256(name.encode()).hexdigest()[:24]}"


def home(name: str) -> MqttSession:
    """The first session of a group or a queue."""
    return MqttSession(f"eventbus:{word(name)}", f"{PRIVATE}{word(name)}/home")


def member(name: str, who: str) -> MqttSession:
    """The session of a member that found the first one taken. `who` holds a colon."""
    return MqttSession(f"eventbus:{word(name)}:{who}", f"{PRIVATE}{word(name)}/{who}")


def dead(name: str) -> MqttSession:
    """The session that keeps the dead letters of a group or a queue."""
    return member(name, "dead")


def roster(name: str) -> str:
    """The filter for the marks of all its sessions."""
    return f"{PRIVATE}{word(name)}/+"


def members(name: str, reserved_headers: Iterable[str]) -> list[MqttSession]:
    """The sessions beside the first one that these marks' topics stand for."""
    return [
        member(name, who)
        for lock in sorted(reserved_headers)
        if ":" in (who := lock.split("/")[-1])
    ]


def publisher(client_id: str) -> MqttSession:
    """The connection that publishes, where the user has named it."""
    return MqttSession(client_id, f"{PRIVATE}~clients/{word(client_id)}")


def queue(name: str) -> str:
    """The topic of a queue's events."""
    return QUEUES + word(name)


def is_end(topic: str) -> bool:
    """Whether this is the topic of an event that only shows where the dead letters end."""
    return f"/in{END}" in topic
