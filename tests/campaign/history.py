"""Files of JSON lines, each written by one call, so that `kill -9` loses none that was written."""

import heapq
import os
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec


def record(path: str | Path, kind: str, *fields: object) -> None:
    """Append `[kind, time, *fields]`. The monotonic clock is the same in every process."""
    file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        os.write(file, msgspec.json.encode((kind, time.monotonic(), *fields)) + b"\n")
    finally:
        os.close(file)


class Tail:
    """Reads what has been added to a file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def read(self) -> list[list]:
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                lines = file.read().rpartition(b"\n")
        except FileNotFoundError:
            return []
        self._offset += len(lines[0]) + len(lines[1])
        return [_decode(line) for line in lines[0].splitlines()]


def replay(folder: Path) -> Iterator[tuple[str, list]]:
    """The entries of all histories in order of time, each with the name of its file."""

    def entries(path: Path) -> Iterator[tuple[str, list]]:
        life = path.stem
        with path.open("rb") as file:
            yield from ((life, _decode(line)) for line in file if line.endswith(b"\n"))

    return heapq.merge(*map(entries, folder.glob("*.history")), key=lambda pair: pair[1][1])


def _decode(line: bytes) -> list:
    try:
        return msgspec.json.decode(line)
    except msgspec.DecodeError:  # A kill can tear a write at the edge of a page.
        return msgspec.json.decode(line[line.rindex(b'["') :])
