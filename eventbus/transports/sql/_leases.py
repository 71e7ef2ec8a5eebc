"""Partitioned groups in the tables: their counts, their members, and the leases on partitions."""

import contextlib
import os
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from actors.model import GroupMember
from eventbus.transports.backend._partitions import PartitionLeases
from eventbus.transports.sql._dialect import as_json


class SqlLeases(PartitionLeases):
    """`SqlBackend`'s mixin for partitions. Its rows name `member`, and are removed with it."""

    member: str | None

    @abstractmethod
    def run(self, template: str, **parameters: object) -> list[Any]:
        """Execute one statement."""

    @abstractmethod
    def writing(self) -> contextlib.AbstractContextManager[object]:
        """A block that runs in one write transaction."""

    @abstractmethod
    def join(self) -> None:
        """Become a member, unless it is one."""

    def agree_on_counts(self, wanted: Mapping[str, int | None]) -> Mapping[str, int | None]:
        query = "SELECT name, partitions FROM {t}queues WHERE name IN ({each :names})"
        found = dict(self.run(query, names=as_json([*wanted])))
        for name, count in wanted.items():
            if count is not None and name not in found:
                add = (
                    "INSERT INTO {t}queues (name, transient, partitions) VALUES (:name, false, :n)"
                )
                self.run(f"{add} ON CONFLICT DO NOTHING", name=name, n=count)
                found.update(self.run(query, names=as_json([name])))
            if count is not None and found.get(name) == count:
                self._partition_early_events(name)
        return {name: count for name, count in found.items() if count != wanted[name]}

    def set_member(self, queue: str, name: str, *, active: bool | None) -> None:
        self.join()
        self.run(
            "DELETE FROM {t}group_members WHERE queue = :queue AND name = :name"
            if active is None
            else "INSERT INTO {t}group_members VALUES (:queue, :name, :id, :active) "
            "ON CONFLICT (queue, name) DO UPDATE SET active = :active",
            queue=queue,
            name=name,
            id=self.member,
            active=active,
        )

    def members(self, queues: Collection[str]) -> Mapping[str, list[GroupMember]]:
        held: defaultdict[tuple[str, str, bool], set[int]] = defaultdict(set)
        for queue, name, active, partition in self.run(
            """SELECT queue, name, active, partition
            FROM {t}group_members LEFT JOIN {t}leases USING (queue, name)
            WHERE queue IN ({each :queues})""",
            queues=as_json([*queues]),
        ):
            held[queue, name, bool(active)].update([partition] * (partition is not None))
        members = defaultdict(list)
        for (queue, name, active), partitions in held.items():
            members[queue].append(GroupMember(name, active, frozenset(partitions)))
        return members

    def acquire(self, queue: str, partition: int, name: str) -> str | None:
        rows = self.run(
            """INSERT INTO {t}leases SELECT :queue, :partition, :name, id, :token
            FROM {t}members WHERE id = :id ON CONFLICT DO NOTHING RETURNING token""",
            queue=queue,
            partition=partition,
            name=name,
            id=self.member,
            token=os.urandom(8).hex(),
        )
        return str(rows[0][0]) if rows else None

    def release(self, token: str) -> None:
        self.run("DELETE FROM {t}leases WHERE token = :token", token=token)

    def _partition_early_events(self, queue: str) -> None:
        """Move to their partitions the events that were written before the queue had any."""
        if self.run("SELECT 1 FROM {t}deliveries WHERE queue = :queue LIMIT 1", queue=queue):
            self.run(
                """UPDATE {t}deliveries SET returned_to = NULL, queue = queue || coalesce(
                    (SELECT {partition} FROM {t}queues WHERE name = :queue), ''
                ) WHERE queue = :queue AND owner IS NULL""",
                queue=queue,
            )
