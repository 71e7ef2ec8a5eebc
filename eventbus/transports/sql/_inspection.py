"""The queries that tell what the queues hold. None of them writes, or locks a row."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from typing import Any

import msgspec

from actors.ports import QueueInfo
from eventbus.transports.backend._codec import partition_name
from eventbus.transports.sql._dialect import as_json

CONSUMER = "consumer:"
"""In a member's `wants`, this comes before the name of a queue for each subscription to it."""


def inspect(
    run: Callable[..., list[Any]], queues: Collection[str] | None, dead_members: Collection[str]
) -> list[QueueInfo]:
    """Do `Backend.inspect`."""

    def select(query: str, column: str = "queue") -> list[Any]:
        chosen = "true" if queues is None else f"{column} IN ({{each :names}})"
        names, dead = as_json([*(queues or ()), *groups]), as_json([*dead_members])
        return run(query.replace("{chosen}", chosen), names=names, dead=dead)

    groups: dict[str, str] = {}
    """The queue that each partition belongs to."""
    counts = "SELECT name, partitions FROM {t}queues WHERE {chosen} AND partitions IS NOT NULL"
    for name, count in select(counts, "name"):
        groups.update({partition_name(name, partition): name for partition in range(count)})

    patterns: dict[str, list[str]] = defaultdict(list)
    bound = "SELECT name, pattern FROM {t}queues LEFT JOIN {t}bindings ON queue = name"
    for name, pattern in select(bound + " WHERE {chosen}", "name"):
        patterns[name] += [] if pattern is None else [pattern]
    consumers = Counter[str]()
    for member, wants in run("SELECT id, wants FROM {t}members"):
        consumers.update(() if member in dead_members else msgspec.json.decode(wants))
    waiting, ages = Counter[str](), dict[str, float]()
    # Only a running bus releases what a dead member held, and there may be none.
    free = "owner IS NULL OR owner IN ({each :dead})" if dead_members else "owner IS NULL"
    for name, count, age in select(
        "SELECT queue, count(*), {now} - min(created) FROM {t}deliveries WHERE {chosen} "
        f"AND ({free}) AND (expires IS NULL OR expires > {{now}}) GROUP BY queue"
    ):
        queue = groups.get(name, name)
        waiting[queue] += count
        ages[queue] = max(age, ages.get(queue, 0.0))
    parked = "SELECT queue, count(*) FROM {t}timers WHERE scope IS NULL AND queue IS NOT NULL"
    retrying = Counter(dict(select(parked + " AND {chosen} GROUP BY queue")))
    return [
        QueueInfo(
            name,
            waiting[name],
            retrying[name],
            consumers=consumers[CONSUMER + name],
            patterns=tuple(patterns[name]),
            oldest=ages.get(name),
        )
        for name in {*patterns, *waiting, *retrying}
    ]
