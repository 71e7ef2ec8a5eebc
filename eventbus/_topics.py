"""Topics and patterns: their two spellings, and matching exactly as RabbitMQ does.

The dotted spelling is canonical: it is the AMQP routing key. A character that one side cannot hold
is percent-encoded there. So that nothing else reads as that code, `%2E` in turn becomes `%252E`,
and so on; any other `%` stays as it is. That makes the mapping one to one.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

from eventbus._errors import ConfigError

T = TypeVar("T", bound=Hashable)

MAX_BYTES = 255
_MAX_COVER_STATES = 1000

# Control characters and Unicode's non-characters, which make MQTT brokers disconnect.
_UNFIT = "\x00-\x1f\x7f-\x9f\ufdd0-\ufdef" + "".join(
    chr(plane << 16 | last) for plane in range(17) for last in (0xFFFE, 0xFFFF)
)
_UNFIT_CODES = (
    "[01][0-9A-F]|7F|C2%[89][0-9A-F]|EF%B7%[9A][0-9A-F]"
    "|(?:EF|F0%[9AB]F|F[123]%[89AB]F|F4%8F)%BF%B[EF]"
)
UNFIT = re.compile(f"[{_UNFIT}\ud800-\udfff]")
"""Finds a character that no topic, id or name may hold."""
_SPECIAL = re.compile(f"[./+*#{_UNFIT}]|%(?:25)*(?:2[3ABEF]|{_UNFIT_CODES})")
_NOT_PLAIN = re.compile(f"[%/+*#{_UNFIT}\ud800-\udfff]")
_SWAPPED = {"*": "%2A", "%2A": "*"}
"""A star and its code swap between spellings, as only MQTT takes a star literally."""


def _escape(token: str) -> str:
    """Add one level of percent-encoding: `.` gives `%2E`, and that gives `%252E`."""
    return "%25" + token[1:] if token[0] == "%" else "%" + token.encode().hex("%").upper()


def _unescape(token: str) -> str:
    """Remove one level of percent-encoding, if there is one."""
    if token[0] != "%":
        return token
    if token.startswith("%25"):
        return "%" + token[3:]
    return bytes.fromhex(token.replace("%", "")).decode()


def _is_dot(token: str) -> bool:
    return token == "." or token.endswith("2E")


def _to_slashed(found: re.Match[str]) -> str:
    token = found[0]
    if token == "*" or token.endswith("2A"):
        return _SWAPPED.get(token, token)
    if token == ".":
        return "/"
    return _unescape(token) if _is_dot(token) else _escape(token)


def _to_dotted(found: re.Match[str]) -> str:
    token = found[0]
    if token == "*" or token.endswith("2A"):
        return _SWAPPED.get(token, token)
    return _escape(token) if _is_dot(token) else _unescape(token)


def is_slashed(text: str) -> bool:
    """Whether a topic or pattern is written the MQTT way."""
    return "/" in text or text == "+"


def from_slashed(topic: str) -> str:
    """The dotted form of an MQTT topic or filter, even if it has no slash."""
    if "%" not in topic and "*" not in topic and "+" not in topic:
        return topic.replace(".", "%2E").replace("/", ".")
    return ".".join("*" if w == "+" else _SPECIAL.sub(_to_dotted, w) for w in topic.split("/"))


def slashed(dotted: str, pattern: bool = False) -> str:
    """MQTT's spelling of a dotted topic, or with `pattern` of a dotted pattern."""
    if pattern:
        wild = {"*": "+", "#": "#"}
        return "/".join(wild.get(word) or slashed(word) for word in dotted.split("."))
    if _NOT_PLAIN.search(dotted) is None:
        return dotted.replace(".", "/")
    return _SPECIAL.sub(_to_slashed, dotted)


def dotted(topic: str) -> str:
    """The dotted form of a topic or pattern in either spelling. Checks nothing."""
    if is_slashed(topic):
        return from_slashed(topic)
    if "%" in topic and "." not in topic:
        # A lone word has no slash spelling to fall back on, so it takes those codes itself.
        return _SPECIAL.sub(lambda m: m[0] if _is_dot(m[0]) else _unescape(m[0]), topic)
    return topic


def spelled(topic: str, slash: bool) -> str:
    """A dotted topic as `event.topic` shows it, so that `parse_topic` gives the same topic back.

    That is the spelling asked for, unless only the other one can name this topic.
    """
    if _NOT_PLAIN.search(topic) is None:
        if slash or ".." in topic or topic[:1] == "." or topic[-1:] == ".":
            return topic.replace(".", "/")
        return topic
    if "." in topic:
        choices = (slashed(topic), topic) if slash else (topic, slashed(topic))
    else:
        choices = (topic, _SPECIAL.sub(lambda m: m[0] if _is_dot(m[0]) else _escape(m[0]), topic))
    for text in choices:
        if _problem(text, pattern=False) is None and dotted(text) == topic:
            return text
    # Only the slash spelling fits, and it shows a bare star, so `parse_topic` will refuse it.
    return slashed(topic)


def parse_topic(text: object, field: str = "topic") -> str:
    """The dotted form of a topic to publish to. Raises `ConfigError`."""
    return _parse(text, field, pattern=False)


def parse_pattern(text: object, field: str = "pattern") -> str:
    """The dotted form of a pattern to subscribe to. Raises `ConfigError`."""
    return _parse(text, field, pattern=True)


def _parse(text: object, field: str, *, pattern: bool) -> str:
    if not isinstance(text, str):
        raise ConfigError(
            f"The {field} must be a str such as 'orders.created', not {type(text).__name__}."
        )
    text = str.__str__(text)  # The text itself, also of an enum's member.
    if not text:
        raise ConfigError(f"The {field} is empty. Give words joined by dots: 'orders.created'.")
    size = len(text)
    if size <= 3 * MAX_BYTES:
        if problem := _problem(text, pattern=pattern):
            raise ConfigError(f"The {field} {text!r} {problem}")
        result = dotted(text)
        size = len(result.encode())
        if size <= MAX_BYTES:
            return result
    raise ConfigError(
        f"The {field} {text[:40]!r}... is too long: the limit is {MAX_BYTES} bytes in the dotted "
        f"spelling, and it has {size} or more. Shorten it, and put the detail in a header."
    )


def _problem(text: str, *, pattern: bool) -> str | None:
    """What is wrong with the spelling of a topic or pattern, as the end of a sentence."""
    if found := UNFIT.search(text):
        return f"holds {found[0]!r}, a control character or one that is not text. Remove it."
    slash = is_slashed(text)
    one, other = ("+", "*") if slash else ("*", "+")
    for word in text.split("/" if slash else "."):
        if not word and not slash:
            return "has an empty word. Remove the extra dot, or use slashes: '/home/door'."
        if word in ("*", "+", "#"):
            if not pattern:
                return f"holds the wildcard {word!r}. Only a subscription's pattern may have one."
            if word == other:
                joint = "slashes" if slash else "dots"
                return f"mixes two spellings. Between {joint}, write {one!r} for {other!r}."
        elif sign := next((sign for sign in (one, "*", "#") if sign in word), None):
            if not pattern:
                return f"holds the wildcard {sign!r} in {word!r}. Remove it."
            return (
                f"has {sign!r} inside the word {word!r}. A wildcard is a whole word: "
                f"{one!r} for one word, '#' for any number."
            )
        elif pattern and word in ("%2A", "%23") and (slash or word == text):
            return f"has the word {word!r}, which AMQP would take for a wildcard. Use {one!r}."
    return None


def _words(key: str) -> list[str]:
    """Split a key as RabbitMQ does: the empty key has no words, while "." has two."""
    return key.split(".") if key else []


def matches(pattern: str, topic: str) -> bool:
    """Whether a dotted pattern matches a dotted topic."""
    wanted, words = _words(pattern), _words(topic)
    at = read = 0
    # Only the latest `#` ever needs to take more words, which keeps this quadratic at worst.
    after_hash = resume = -1
    while read < len(words):
        want = wanted[at] if at < len(wanted) else None
        if want == "#":
            at = after_hash = at + 1
            resume = read
        elif want == "*" or want == words[read]:
            at += 1
            read += 1
        elif after_hash >= 0:
            at = after_hash
            read = resume = resume + 1
        else:
            return False
    return all(want == "#" for want in wanted[at:])


def covers(outer: str, inner: str) -> bool:
    """Whether `outer` matches every topic that `inner` does. Both are dotted patterns.

    Exact, except that it gives up with False on dozens of interleaved wildcards.
    """
    if outer == inner:
        return True
    trie: Trie[bool] = Trie()
    trie.add(outer, True)
    # The hardest word to match for a wildcard of `inner` is one that `outer` does not name, and
    # "*" is such a word. Each state is where `outer` stands after one way of reading `inner`.
    states = {frozenset(_with_hashes([trie]))}
    for word in _words(inner):
        if word != "#":
            states = {frozenset(_step(state, word)) for state in states}
            continue
        fresh = states
        while fresh := {frozenset(_step(state, "*")) for state in fresh} - states:
            states |= fresh
            if len(states) > _MAX_COVER_STATES:
                return False
    return all(any(node.values for node in state) for state in states)


def _with_hashes(nodes: Iterable[Trie[T]]) -> set[Trie[T]]:
    """These nodes, and the nodes reached from them by a `#` that matches no word."""
    reached: set[Trie[T]] = set()
    node: Trie[T] | None
    for node in nodes:
        while node is not None and node not in reached:
            reached.add(node)
            node = node.children.get("#")
    return reached


def _step(nodes: Iterable[Trie[T]], word: str) -> set[Trie[T]]:
    """The nodes that one more word of a topic leads to."""
    reached = []
    for node in nodes:
        if node.loops:
            reached.append(node)
        if (child := node.children.get(word)) is not None:
            reached.append(child)
        if (child := node.children.get("*")) is not None:
            reached.append(child)
    return _with_hashes(reached)


class Trie(Generic[T]):
    """Maps dotted patterns to values, and finds those that match a topic. Not thread-safe.

    Each node stands for one word, and holds the values of the patterns that end there.
    """

    __slots__ = ("children", "loops", "values")

    def __init__(self, *, loops: bool = False) -> None:
        self.children: dict[str, Trie[T]] = {}
        self.values: set[T] = set()
        self.loops = loops
        """Whether this node's word is `#`, which can match one more word and stay here."""

    def __bool__(self) -> bool:
        return bool(self.children or self.values)

    def add(self, pattern: str, value: T) -> None:
        """Add a value under a pattern. Doing so twice is the same as once."""
        node = self
        for word in _words(pattern):
            if word not in node.children:
                node.children[word] = Trie(loops=word == "#")
            node = node.children[word]
        node.values.add(value)

    def remove(self, pattern: str, value: T) -> None:
        """Remove a value from under a pattern, if it is there, and the nodes left empty."""
        path = []
        node = self
        for word in _words(pattern):
            if word not in node.children:
                return
            path.append((node, word))
            node = node.children[word]
        node.values.discard(value)
        for parent, word in reversed(path):
            if not parent.children[word]:
                del parent.children[word]

    def match(self, topic: str) -> set[T]:
        """The values of all patterns that match a dotted topic, in a new set."""
        nodes = _with_hashes([self])
        for word in _words(topic):
            nodes = _step(nodes, word)
            if not nodes:
                break
        return set().union(*[node.values for node in nodes])
