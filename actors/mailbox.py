"""An inbox for what comes one event at a time."""

from __future__ import annotations

from collections import deque
from itertools import groupby, repeat
from typing import TYPE_CHECKING, Any

from actors.messages import WAKE

if TYPE_CHECKING:
    from collections.abc import Callable

    from actors.supervision import Ref


class SharedMailbox:
    """Ordered messages for one actor, which is woken once for all that gather.

    It belongs to the Plan and not to the actor, so nothing on it is lost in a restart.
    """

    def __init__(self) -> None:
        self.items: deque[Any] = deque()
        self._reader: Ref | None = None
        self._notified = False

    def post(self, item: object) -> None:
        """Add a message, from any thread."""
        self.items.append(item)
        if not self._notified:
            self.notify()

    def notify(self) -> None:
        """Wake the reader."""
        self._notified = True
        if (reader := self._reader) is not None:
            reader.tell(WAKE)

    def attach(self, reader: Ref) -> None:
        """Name the actor that reads from now on. It must `take` at every turn."""
        self._reader = reader

    def take(self) -> list[Any]:
        """All that is there, for the reader."""
        self._notified = False
        return list(map(deque.popleft, repeat(self.items, len(self.items))))

    def serve(
        self, bulk: type, on_run: Callable[[list[Any]], None], on_other: Callable[[Any], None]
    ) -> None:
        """Take all that is there, and pass it on in order: items of type `bulk` in runs.

        If that raises, what was not reached stays for the next reader.
        """
        items, served = self.take(), 0
        try:
            for kind, group in groupby(items, type):
                if kind is bulk:
                    served += len(run := list(group))
                    on_run(run)
                else:
                    for item in group:
                        served += 1
                        on_other(item)
        except BaseException:
            self.items.extendleft(reversed(items[served:]))
            raise
