"""A proxy that records which keyed events the broker sends on which connection."""

import itertools
import re
import weakref
from pathlib import Path

from tests.campaign.history import record
from tests.support import Proxy

_EVENT = re.compile(rb'"stream":"(?:keyed|quorum)","source":"([\w.]+)","n":(\d+),')
_LONGEST = 90
_numbers = itertools.count(1)


class Wiretap(Proxy):
    """Connections are numbered as they open, across all wiretaps."""

    def __init__(self, target: str, history: Path, stream: str) -> None:
        self._stream = stream
        self._was_cut = weakref.WeakSet()
        self._history = history
        self._taps = weakref.WeakKeyDictionary()
        super().__init__(target)

    def _open_link(self) -> None:
        super()._open_link()
        for link in self._links:
            if link.down not in self._taps:
                self._taps[link.down] = next(_numbers), b""

    def _read(self, flow) -> None:
        before = len(flow.chunks)
        super()._read(flow)
        if flow in self._taps and len(flow.chunks) > before:
            number, rest = self._taps[flow]
            data = rest + flow.chunks[-1][1]
            found = list(_EVENT.finditer(data))
            self._taps[flow] = number, data[found[-1].end() if found else 0 :][-_LONGEST:]
            if found:
                events = [(match[1].decode(), int(match[2])) for match in found]
                record(self._history, "sent", number, events, self._stream)

    def _cut(self, *arguments, **options) -> None:
        self._was_cut.update(self._links)
        super()._cut(*arguments, **options)

    def _drop(self, link, reset: bool) -> None:
        super()._drop(link, reset)
        closer = None if link in self._was_cut else self._stream
        record(self._history, "closed", self._taps[link.down][0], closer)
