"""Packs: the rows of one commit, kept many to a record.

A pack holds rows of one stored queue from one block of consecutive numbers. Its data is written
once. Two
masks, with a bit for each number of the block, say which of its rows are live and which are gone,
and the pack is deleted with its last live row.
"""

from __future__ import annotations

import zlib
from collections import defaultdict
from typing import TYPE_CHECKING, NamedTuple

from eventbus.storage._records import decode_rows, encode_rows

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Sequence

    from actors.ports import Row

BLOCK = 60
"""A mask must fit SQLite's signed 64 bits."""

_MOST_BYTES = 32 << 10
"""A single row may keep a whole pack in the file, so packs stay small."""

_CRC_STEP = 5 << 10


class Damage(Exception):
    """The file does not hold what was written to it."""


class Pack(NamedTuple):
    stored_queue: str
    block: int
    live: int
    gone: int
    size: int
    """The bytes of all its bodies, gone or not."""
    checksum: int
    data: bytes

    def verify(self) -> None:
        shapes = (str, int, int, int, int, int, bytes)
        if (
            tuple(map(type, self)) != shapes
            or self.live & self.gone
            or self.checksum
            != _seal(self.stored_queue, self.block, self.live | self.gone, self.size, self.data)
        ):
            raise Damage("a record of events does not match its checksum")

    @property
    def last(self) -> int:
        return self.block * BLOCK + self.live.bit_length() - 1

    def rows(self, after: int = 0, through: int | None = None) -> list[Row]:
        base = self.block * BLOCK
        mask = self.live & span(self.block, after, self.last if through is None else through)
        return decode_rows(self.data, lambda seq: mask >> (seq - base) & 1)


def pack(stored_queue: str, rows: Sequence[Row]) -> Iterator[Pack]:
    start = 0
    while start < len(rows):
        block = rows[start].seq // BLOCK
        base = block * BLOCK
        end, live, size = start, 0, 0
        for row in rows[start : start + BLOCK]:
            bit, weight = row.seq - base, len(row.message.body)
            if not 0 <= bit < BLOCK or (live and size + weight > _MOST_BYTES):
                break
            live |= 1 << bit
            size += weight
            end += 1
        data = encode_rows(rows[start:end])
        yield Pack(
            stored_queue, block, live, 0, size, _seal(stored_queue, block, live, size, data), data
        )
        start = end


def masks(seqs: Iterable[int]) -> dict[int, int]:
    """The mask of these numbers in each of their blocks."""
    found: dict[int, int] = defaultdict(int)
    for seq in seqs:
        found[seq // BLOCK] |= 1 << seq % BLOCK
    return found


def span(block: int, after: int, through: int) -> int:
    """The mask of a block's numbers with `after < seq <= through`."""
    low = min(max(after + 1 - block * BLOCK, 0), BLOCK)
    high = min(max(through + 1 - block * BLOCK, 0), BLOCK)
    return ((1 << high) - 1) & ~((1 << low) - 1)


def checksum(label: str, data: bytes) -> int:
    crc = zlib.crc32(label.encode())
    if len(data) > 2 * _MOST_BYTES:
        return zlib.crc32(data, crc)
    # For more than a step zlib gives up the GIL, and a busy publisher then keeps it for 5 ms.
    view = memoryview(data)
    for start in range(0, len(data), _CRC_STEP):
        crc = zlib.crc32(view[start : start + _CRC_STEP], crc)
    return crc


def _seal(stored_queue: str, block: int, mask: int, size: int, data: bytes) -> int:
    return checksum(f"{stored_queue} {block} {mask} {size}", data)
