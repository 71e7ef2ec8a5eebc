"""The content types that the bus sends, and how it classifies those that it receives."""

import re
from encodings.aliases import aliases

JSON = "application/json"
TEXT = "text/plain; charset=utf-8"
BYTES = "application/octet-stream"
MSGPACK = "application/msgpack"
CLOUDEVENTS = "application/cloudevents+json"
REFERENCE = "application/x-eventbus-reference"

_CHARSET = re.compile(r';\s*charset\s*=\s*"?([^\s";]+)', re.IGNORECASE)
_CHARSETS = frozenset(
    name
    for name in (*aliases.values(), "koi8_u", "cp874")
    if not name.endswith(("_codec", "rot_13"))
)


def media_type(content_type: str | None) -> str:
    """A content type in lower case and without its parameters, or "" if there is none."""
    return (content_type or "").partition(";")[0].strip().lower()


def is_json(media: str) -> bool:
    return media.endswith(("/json", "+json", "/x-json"))


def is_msgpack(media: str) -> bool:
    return media.endswith(("/msgpack", "+msgpack", "/x-msgpack", "/vnd.msgpack"))


def is_pickle(media: str) -> bool:
    return media.endswith(("pickle", "python-serialize", "python-serialise"))


def charset(content_type: str | None) -> str | None:
    """Python's name for the declared character set, UTF-8 if there is none, None if unknown."""
    found = _CHARSET.search(content_type or "")
    return known_charset(found[1]) if found else "utf_8"


def known_charset(name: str) -> str | None:
    """Python's name for a character set, or None if this is not one.

    The name comes from the network, so it must not reach codecs such as punycode, whose time is
    quadratic, nor Python's cache of failed look-ups, which has no bound.
    """
    name = name.strip().lower().replace("-", "_")
    name = aliases.get(name, name)
    return name if name in _CHARSETS else None
