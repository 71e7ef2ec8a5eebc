"""What a forwarder sends for an event, or why it sends nothing. Has no thread or socket."""

from __future__ import annotations

from time import monotonic
from typing import TYPE_CHECKING

from actors.values import EMPTY, DeadLetterCause, Message
from eventbus._codecs import REFERENCE
from eventbus._topics import matches

if TYPE_CHECKING:
    from collections.abc import Callable

    from eventbus.bridges._layout import Way

PATH = "eventbus-path"
"""The forwarders that an event has passed, joined by commas. Brokers store it."""
MOST_HOPS = 16
_TOPICS = 4096


class Copier:
    """Used on the forwarder's one Worker."""

    def __init__(self, way: Way, mark: str, on_stripped: Callable[[], None]) -> None:
        self._mark = mark
        self._on_stripped = on_stripped
        self._first_hop = EMPTY.set(PATH, mark)
        self._collects = [binding.key for binding in way.source.queue.bindings]
        self._pattern = way.pattern
        # A queue's events have no topic but its name, so one with no wildcard gives them theirs.
        exact = way.pattern is not None and not {"*", "#"}.intersection(way.pattern.split("."))
        self._topic = way.pattern if exact and not self._collects else None
        self._matching: set[str] = set()

    def copy(self, message: Message, bare: bool) -> Message | DeadLetterCause | None:
        """None for an event that has expired. A `bare` target carries only topics and bodies."""
        topic, headers, expires = message.topic, message.headers, message.expires
        if topic not in self._matching and (cause := self._mismatch(topic)):
            return cause
        if expires is not None and expires <= monotonic():
            return None
        if message.content_type is REFERENCE:
            return DeadLetterCause(
                "refused", "An object handed over by reference cannot leave the process."
            )
        path = None if headers is EMPTY else headers.get(PATH)
        if not isinstance(path, str) or not path:
            marked = self._first_hop if headers is EMPTY else headers.set(PATH, self._mark)
        elif not message.attempt and (cause := self._loop(path)):
            return cause  # A replay, which has an attempt, is meant to go on.
        else:
            marked = headers.set(PATH, f"{path},{self._mark}")
        topic = self._topic or topic
        if bare:
            if headers is not EMPTY or message.correlation_id or message.reply_to or expires:
                self._on_stripped()
            return Message(topic, message.body, message.content_type, message.id, message.time)
        # It always persists: a broker does not answer for an event that does not.
        return message._replace(topic=topic, headers=marked, persist=True, retain=False, attempt=0)

    def _mismatch(self, topic: str) -> DeadLetterCause | None:
        if self._collects and not any(matches(pattern, topic) for pattern in self._collects):
            return DeadLetterCause(
                "unmatched", f"The topic {topic!r} matches none of {self._collects}."
            )
        if self._pattern and not self._topic and not matches(self._pattern, topic):
            return DeadLetterCause(
                "unmatched", f"The topic {topic!r} is outside {self._pattern!r}."
            )
        if len(self._matching) >= _TOPICS:
            self._matching.clear()
        self._matching.add(topic)
        return None

    def _loop(self, path: str) -> DeadLetterCause | None:
        hops = path.split(",")
        if self._mark in hops:
            passed = "this forwarder already"
        elif len(hops) >= MOST_HOPS:
            passed = f"{MOST_HOPS} forwarders"
        else:
            return None
        return DeadLetterCause("rejected", f"A loop: it has passed {passed}, by {path:.500}.")
