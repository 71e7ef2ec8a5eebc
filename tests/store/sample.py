"""What the sample store file holds. `python -m tests.store.sample` makes one for a new format.

The file of a released format is never made again: later releases must go on opening it.
"""

import time
from pathlib import Path

from pyrsistent import pmap

from actors.headers import as_dead
from actors.model import (
    TOPIC,
    Binding,
    Change,
    DeadLetterCause,
    Message,
    QueueSpec,
    Row,
    ToExchange,
    ToQueue,
)
from eventbus import Store
from eventbus.storage._sqlite import VERSION, SqliteStorage

DEADLINE = 4_000_000_000.0
"""Seconds since the epoch."""

SOURCES = {
    "billing": QueueSpec(
        "group",
        "billing",
        (
            Binding("orders.#"),
            Binding("", ToExchange("regions", "headers"), pmap({"x-match": "any", "eu": True})),
        ),
        limit=500,
        max_bytes=1 << 20,
        overflow="dead_letter",
    ),
    "jobs": QueueSpec("queue", "jobs"),
}
REMOVED = (1, 2, 70)
"""The numbers in `queue:billing` that were acked."""


def path(version):
    return Path(__file__).with_name(f"format-{version}.db")


def order(number):
    return Message("orders.created", b'{"id":%d}' % number, "application/json", f"{number:032x}")


def stored_queues(deadline):
    """All rows, given `DEADLINE` on the monotonic clock."""
    everything = Message(
        topic="prüfung.完了",
        body=bytes(range(256)),
        content_type="application/octet-stream",
        id="every-field",
        time=1_700_000_000.25,
        headers=pmap(
            {"text": "é", "int": -(2**63), "float": 0.5, "bool": True, "none": None}
            | {"bytes": b"\xff", "nested": (1, pmap({"a": (b"", "")}))}
        ),
        correlation_id="c",
        reply_to="r",
        expires=deadline,
        retain=True,
        attempt=3,
        content_encoding="identity",
    )
    foreign = QueueSpec("queue", "theirs", owned=False, arguments=pmap({"x-max-priority": 5}))
    dead = as_dead(
        order(200), "billing", DeadLetterCause("failed", "ValueError: no such customer"), 5
    )
    dead = dead._replace(headers=dead.headers.remove("eventbus-dead-time"))  # Optional in format 1.
    return {
        "queue:billing": tuple(Row(n, order(n)) for n in range(1, 101)),
        "dead:billing": (Row(1, dead),),
        "retry:queue:billing": (Row(7, order(300)._replace(attempt=2), due=deadline),),
        "queue:jobs": (Row(1, Message("jobs", b"")),),
        "out:sample": (
            Row(1, everything, TOPIC, mandatory=True),
            Row(2, order(400), ToExchange("regions", "headers")),
            Row(4, order(500), ToQueue(foreign)),
        ),
    }


if __name__ == "__main__":
    if path(VERSION).exists():
        raise SystemExit(f"{path(VERSION)} exists.")
    storage = SqliteStorage(Store(path(VERSION)))
    storage.open()
    rows = stored_queues(DEADLINE - time.time() + time.monotonic())
    storage.commit(
        [
            Change(put=tuple(rows.items()), notes=tuple(SOURCES.items())),
            Change(remove=(("queue:billing", REMOVED),)),
        ]
    )
    storage.close()
