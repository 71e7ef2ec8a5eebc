"""Keeps what only one protocol can express, such as a header's exact type, for later copies.

The record is kept as MessagePack in `Properties.native`. Other protocols pass it on in a header
that any client can forge, so a transport checks each part before sending it.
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
    """Decode `properties.native`. None if it is missing, malformed or another protocol's."""
    if properties.native is None:
        return None
    try:
        return msgspec.msgpack.decode(properties.native, type=kind)
    except (ValueError, RecursionError):
        return None
