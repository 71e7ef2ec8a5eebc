"""The client ids, private topics and topic filters of groups and queues.

Brokers store these names, so they never change.
"""

import hashlib
import re
from collections.abc import Iterable
from typing import NamedTuple

from actors.model import QueueSpec
from eventbus._topics import slashed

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
    """A session's client id, which only one connection may use at a time."""

    id: str
    lock: str
    """The topic of its client id lock."""

    @property
    def direct_topic(self) -> str:
        """The topic that reaches this session and no other."""
        return f"{self.lock}/in"


def word(name: str) -> str:
    """Escape a name into one short word that every broker takes in a topic or a client id."""
    text = _NOT_PLAIN.sub(lambda found: "%" + found[0].encode().hex("%").upper(), name)
    if len(text) <= _LONGEST_WORD:
        return text
    return f"{text[: _LONGEST_WORD - 25]}~{hashlib.sha256(name.encode()).hexdigest()[:24]}"


def primary(name: str) -> MqttSession:
    """The first session of a group or a queue."""
    return MqttSession(f"eventbus:{word(name)}", f"{PRIVATE}{word(name)}/home")


def member(name: str, who: str) -> MqttSession:
    """The session of a member that found the primary one taken. `who` holds a colon."""
    return MqttSession(f"eventbus:{word(name)}:{who}", f"{PRIVATE}{word(name)}/{who}")


def dead(name: str) -> MqttSession:
    """The session that keeps the dead letters of a group or a queue."""
    return member(name, "dead")


def all_locks(name: str) -> str:
    """The filter that matches the locks of all the sessions of a group or a queue."""
    return f"{PRIVATE}{word(name)}/+"


def members(name: str, locks: Iterable[str]) -> list[MqttSession]:
    """The members' sessions, other than the primary one, that have these lock topics."""
    return [member(name, who) for lock in sorted(locks) if ":" in (who := lock.split("/")[-1])]


def publisher(client_id: str) -> MqttSession:
    """The session of the connection that publishes, where the user has chosen its client id."""
    return MqttSession(client_id, f"{PRIVATE}~clients/{word(client_id)}")


def queue(name: str) -> str:
    """The topic of a queue's events."""
    return QUEUES + word(name)


def is_end(topic: str) -> bool:
    """Whether this is the topic of an event that only shows where the dead letters end."""
    return f"/in{END}" in topic


def filters_of(spec: QueueSpec) -> list[str]:
    """The filters that bring a subscription's events, before any sharing."""
    if spec.dead:
        return []
    if spec.kind == "replies":
        return [spec.name]
    if spec.kind == "queue":
        return [f"{queue(spec.name)}/#"]
    return cover(binding.key for binding in spec.bindings)


def cover(patterns: Iterable[str]) -> list[str]:
    """Filters that let through all that the dotted patterns match, and each topic only once.

    A broker may send a copy for each filter that matches, each to another member of a group, so
    filters that overlap are joined into a wider one.
    """
    filters: list[list[str]] = []
    for pattern in sorted(patterns):
        words = slashed(pattern, pattern=True).split("/")
        if "#" in words:
            words = words[: words.index("#") + 1]
        while other := next((other for other in filters if _overlap(words, other)), None):
            filters.remove(other)
            words = _join(words, other)
        filters.append(words)
    return ["/".join(words) for words in filters]


def overlap(one: str, other: str) -> bool:
    """Whether some topic passes both filters, shared or not. A topic is a filter too."""
    return _overlap(_words(one), _words(other))


def shared(text: str, share: str) -> str:
    """A filter as a shared subscription. Mosquitto shares nothing that starts with a dollar."""
    return text if text.startswith("$") else f"$share/{share}/{text}"


def is_shared(text: str) -> bool:
    """Whether a filter is a shared subscription."""
    return text.startswith("$share/")


def _words(text: str) -> list[str]:
    words = text.split("/")
    return words[2:] if is_shared(text) and len(words) > 2 else words


def _overlap(one: list[str], other: list[str]) -> bool:
    if one[0].startswith("$") != other[0].startswith("$"):
        return False  # No wildcard stands for a first word that starts with a dollar.
    for mine, theirs in zip(one, other, strict=False):
        if "#" in (mine, theirs):
            return True
        if mine != theirs and "+" not in (mine, theirs):
            return False
    return one[len(other) :] + other[len(one) :] in ([], ["#"])


def _join(one: list[str], other: list[str]) -> list[str]:
    words: list[str] = []
    for mine, theirs in zip(one, other, strict=False):
        if "#" in (mine, theirs):
            return [*words, "#"]
        words.append(mine if mine == theirs else "+")
    return words if len(one) == len(other) else [*words, "#"]
