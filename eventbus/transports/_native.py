"""Keeps what only one protocol can express, such as a header's exact type, for later copies.

It is kept as MessagePack in `Properties.native`. Any client can forge the header in which other
protocols pass it on, so a transport checks each part before it sends it.
"""

from typing import TypeVar

import msgspec

from actors.model import Properties

MOST_BYTES = 16 * 1024


class Native(msgspec.Struct, frozen=True, array_like=True):
    """The base of each protocol's record. Brokers and stores keep its tag and its fields' order."""

    def packed(self) -> bytes | None:
        """The value for `Properties.native`. None if it is too large to travel as a header."""
        data = msgspec.msgpack.encode(self)
        return data if len(data) <= MOST_BYTES else None


N = TypeVar("N", bound=Native)


def unpacked(properties: Properties, kind: type[N]) -> N | None:
    """The record of this kind, unless there is none or it is another protocol's."""
    if properties.native is None:
        return None
    try:
        return msgspec.msgpack.decode(properties.native, type=kind)
    except (ValueError, RecursionError):
        return None
