"""What routes a partitioned group's events to its partitions on RabbitMQ, with no plugin. No I/O.

    NAME.partitions.16        a headers exchange, which is bound in place of the group's queue
    NAME.partition.3of16      a queue for each partition, bound to it for the bits of its number
    NAME.unkeyed              its alternate exchange, which gives partition 0 what has no such bits
    NAME                      a queue that passes on to that exchange at once what is sent to it. As
                              it names the count, members that disagree cannot declare it
    NAME.members              a queue on which each member has a consumer, so that they can be
                              counted; and a fanout, by which they tell each other what they hold
    NAME.lock.3.0             an exclusive queue, while a member has that partition

Brokers store these names and arguments, so they never change.
"""

from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

from actors.headers import HASH_BITS, hash_headers
from eventbus.transports.amqp import _frames
from eventbus.transports.amqp._frames import AmqpCall, CloseReason

COUNTS = tuple(1 << bits for bits in range(len(HASH_BITS) + 1))


class PartitionRouter(NamedTuple):
    """The exchanges and queues of one partitioned group."""

    group: str
    partitions: int

    @property
    def exchange(self) -> str:
        """The exchange that takes all the group's events."""
        return f"{self.group}.partitions.{self.partitions}"

    @property
    def members(self) -> str:
        """The name of both the queue and the exchange of its members."""
        return f"{self.group}.members"

    def queue(self, partition: int) -> str:
        """The queue of one partition."""
        return f"{self.group}.partition.{partition}of{self.partitions}"

    def queues(self) -> list[str]:
        """The queues of all partitions."""
        return [*map(self.queue, range(self.partitions))]

    def lock(self, partition: int, generation: int) -> str:
        """The exclusive queue that is one partition's lock."""
        return f"{self.group}.lock.{partition}.{generation}"

    def exchanges(self) -> Iterator[tuple[str, str, dict[str, Any]]]:
        """The name, type and arguments of each exchange."""
        yield self._unkeyed, "fanout", {}
        yield self.exchange, "headers", {"alternate-exchange": self._unkeyed}
        yield self.members, "fanout", {}

    def bindings(self, only: int | None = None) -> Iterator[tuple[str, str, dict[str, Any]]]:
        """The queue, exchange and arguments of each binding: of all partitions, or of one."""
        bits = self.partitions.bit_length() - 1
        for partition in range(self.partitions) if only is None else [only]:
            match = {"x-match": "all", **hash_headers(partition, bits)}
            yield self.queue(partition), self.exchange, match
        if not only:
            yield self.queue(0), self._unkeyed, {}

    def declare(self, only: int | None = None) -> list[AmqpCall]:
        """The calls that declare the exchanges and bindings. The queues must exist already."""
        calls = [_frames.declare_exchange(*one[:2], arguments=one[2]) for one in self.exchanges()]
        return calls + [
            _frames.bind_queue(q, to, "", match) for q, to, match in self.bindings(only)
        ]

    @property
    def _unkeyed(self) -> str:
        return f"{self.group}.unkeyed"


def existing_count(group: str) -> Generator[AmqpCall, CloseReason | None, int | None]:
    """Find how many partitions a group has on the broker, as a `Comparison` does."""
    if (yield _frames.find_exchange(PartitionRouter(group, 1).members)) is None:
        for count in COUNTS:
            if (yield _frames.find_exchange(PartitionRouter(group, count).exchange)) is None:
                return count
    return None
