"""Keeping a deeply nested body from overflowing the C stack.

msgspec counts on the interpreter to stop it. From Python 3.12 that always works; before, it does
only while the program leaves the recursion limit low.
"""

from __future__ import annotations

import re
import sys
from itertools import accumulate
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from collections.abc import Callable

T = TypeVar("T")

_DEEPEST = 1000
_SAFE_RECURSION_LIMIT = 5000
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_STEPS = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_STRING = re.compile(rb'"[^"]*"?')

_NOT_CONTAINERS = bytes((*range(0x80), *range(0xA0, 0xDC), *range(0xE0, 0x100)))
# For msgpack's tags from 0xC4 to 0xDF: the width of a length field, and further bytes to skip.
_WIDTHS = (1, 2, 4, 1, 2, 4, *[0] * 15, 1, 2, 4, 2, 4, 2, 4)
_EXTRAS = (0, 0, 0, 1, 1, 1, 4, 8, 1, 2, 4, 8, 1, 2, 4, 8, 2, 3, 5, 9, 17, *[0] * 7)


def guarded(
    decode: Callable[[bytes], T], too_deep: Callable[[bytes], bool]
) -> Callable[[bytes], T]:
    """`decode` itself where the interpreter protects it, else `decode` behind a check."""
    if sys.version_info[:2] > (3, 11) or sys.getrecursionlimit() <= _SAFE_RECURSION_LIMIT:
        return decode

    def checked(body: bytes) -> T:
        if len(body) > _DEEPEST and too_deep(body):
            raise RecursionError(f"The body is nested over {_DEEPEST} deep.")
        return decode(body)

    return checked


def deep_json(body: bytes) -> bool:
    """Whether a parser would go too deep in it."""
    bare = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    depths = accumulate(map(_STEPS.__getitem__, _STRING.sub(b"", bare)))
    return any(map(_DEEPEST.__lt__, depths))


def deep_msgpack(body: bytes) -> bool:
    """Whether a parser would go too deep in it."""
    if len(body.translate(None, _NOT_CONTAINERS)) <= _DEEPEST:
        return False
    unread = [1]  # For each open container.
    at = 0
    while unread and at < len(body):
        tag = body[at]
        at += 1
        items = 0
        if 0x80 <= tag < 0xA0:
            items = (tag & 0x0F) * (2 if tag < 0x90 else 1)
        elif 0xA0 <= tag < 0xC0:
            at += tag & 0x1F
        elif 0xC4 <= tag < 0xE0:
            width = _WIDTHS[tag - 0xC4]
            length = int.from_bytes(body[at : at + width])
            at += width + _EXTRAS[tag - 0xC4]
            if tag < 0xDC:
                at += length
            else:
                items = length * (1 if tag < 0xDE else 2)
        unread[-1] -= 1
        unread.append(items)
        if len(unread) > _DEEPEST + 2:
            return True
        while unread and not unread[-1]:
            unread.pop()
    return False
