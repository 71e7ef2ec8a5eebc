"""The client ids, private topics and topic filters of groups and queues.

Brokers store these names, so they never change.
"""

import hashlib
import re
from collections.abc import Iterable
from typing import NamedTuple

from actors.model import QueueSpec
from eventbus._topics import from_slashed, slashed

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


class PrivateTopics:
    """Names the sessions, and the topics that the bus keeps for itself under a `private_prefix`.

    Client ids leave the prefix out, so a group keeps its session and its events when that changes.
    """

    def __init__(self, prefix: str) -> None:
        self.root = f"{prefix}/"
        self.replies = f"{prefix}/~replies/"
        # By default they are outside, because Mosquitto shares no topic that starts with a dollar.
        self.queues = "eventbus-queue/" if prefix == "$eventbus" else f"{prefix}/~queues/"
        self.reserved = ("$eventbus", "$share", "eventbus-queue", from_slashed(prefix))
        """The dotted topics at and under which nobody may publish or subscribe."""
        needed = [f"{self.root}#"] + [f"{self.queues}#"] * (not self.queues.startswith(self.root))
        self.advice = (
            f"Allow {' and '.join(map(repr, needed))} for this user (in Mosquitto's acl_file: "
            f"{' and '.join(f'topic readwrite {one}' for one in needed)}), or give every bus a "
            "private_prefix that the broker allows, such as "
            "Broker(url, private_prefix='myapp/eventbus')."
        )
        """What to do about a broker that refuses these topics."""

    def primary(self, name: str) -> MqttSession:
        """The first session of a group or a queue."""
        return MqttSession(f"eventbus:{word(name)}", f"{self.root}{word(name)}/home")

    def member(self, name: str, who: str) -> MqttSession:
        """The session of a member that found the primary one taken. `who` holds a colon."""
        return MqttSession(f"eventbus:{word(name)}:{who}", f"{self.root}{word(name)}/{who}")

    def dead(self, name: str) -> MqttSession:
        """The session that keeps the dead letters of a group or a queue."""
        return self.member(name, "dead")

    def all_locks(self, name: str) -> str:
        """The filter that matches the locks of all the sessions of a group or a queue."""
        return f"{self.root}{word(name)}/+"

    def members(self, name: str, locks: Iterable[str]) -> list[MqttSession]:
        """The members' sessions that these lock topics belong to, without the primary one."""
        last_words = (lock.split("/")[-1] for lock in sorted(locks))
        return [self.member(name, who) for who in last_words if ":" in who]

    def publisher(self, client_id: str) -> MqttSession:
        """The session of the connection that publishes, where the user has chosen its client id."""
        return MqttSession(client_id, f"{self.root}~clients/{word(client_id)}")

    def queue(self, name: str) -> str:
        """The topic of a queue's events."""
        return self.queues + word(name)

    def filters_of(self, spec: QueueSpec) -> list[str]:
        """The filters that bring a subscription's events, before any sharing."""
        if spec.dead:
            return []
        if spec.kind == "replies":
            return [spec.name]
        if spec.kind == "queue":
            return [f"{self.queue(spec.name)}/#"]
        return cover(binding.key for binding in spec.bindings)

    def split(self, topic: str) -> tuple[bool, list[str]] | None:
        """Parse a private topic into whether it is a queue's, and its words after the prefix.

        Returns None for any other topic. Topics under the default prefix are always private: other
        buses use them, and a session may hold older events.
        """
        for start in (self.queues, self.root, DEFAULT.queues, DEFAULT.root):
            if topic.startswith(start):
                return start in (self.queues, DEFAULT.queues), topic[len(start) :].split("/")
        return None


DEFAULT = PrivateTopics("$eventbus")


def is_end_marker(topic: str) -> bool:
    """Whether this is the topic of an event that only shows where the dead letters end."""
    _, found, scan_id = topic.rpartition(f"/in{END}")
    return bool(found) and "/" not in scan_id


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
    return _overlap(unshared(one).split("/"), unshared(other).split("/"))


def shared(text: str, share: str) -> str:
    """A filter as a shared subscription. Mosquitto shares nothing that starts with a dollar."""
    return text if text.startswith("$") else f"$share/{share}/{text}"


def is_shared(text: str) -> bool:
    """Whether a filter is a shared subscription."""
    return text.startswith("$share/")


def unshared(text: str) -> str:
    """A filter without the words that make it a shared subscription."""
    return text.split("/", 2)[-1] if is_shared(text) else text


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
