"""The private brokers of one run, each started when a comparison first needs it."""

import contextlib
from collections.abc import Iterator
from functools import cached_property

from tests.benchmarks import pika_client
from tests.benchmarks.comparison import Comparison
from tests.benchmarks.pair import Pair
from tests.support import Mosquitto, Postgres, RabbitMQ, free_port, wait_until


class Brokers(contextlib.ExitStack):
    def __init__(self, rabbitmq_version: int) -> None:
        super().__init__()
        self._rabbitmq_version = rabbitmq_version

    @cached_property
    def _rabbitmq(self) -> RabbitMQ:
        broker = self.enter_context(RabbitMQ(self._rabbitmq_version))
        # A new node loads code and grows its heaps, and the first contender would pay for that.
        with broker.vhost() as vhost:
            pika_client.fill(vhost.url, 10_000)
        return broker

    @cached_property
    def _pair(self) -> Pair:
        shovelling = RabbitMQ(self._rabbitmq_version, plugins=["shovel"])
        return Pair(self.enter_context(shovelling), self._rabbitmq)

    @cached_property
    def _postgres(self) -> Postgres:
        # Filling a backlog must not set off a checkpoint that runs on into the measurement.
        return self.enter_context(Postgres(settings={"max_wal_size": "4GB"}))

    @contextlib.contextmanager
    def fresh(self, comparison: Comparison, events: int) -> Iterator[tuple[str | None, list[int]]]:
        """The URL of an empty broker for one measurement, and the ids of its processes."""
        match comparison.broker:
            case None:
                yield None, []
            case "absent":
                yield f"amqp://127.0.0.1:{free_port()}", []
            case "mosquitto":
                with Mosquitto(config=["max_queued_messages 0"]) as broker:
                    yield broker.url, [broker.pid]
            case "postgres":
                with self._postgres.database() as database:
                    yield database.url, [self._postgres.pid]
            case "rabbitmq":
                with self._rabbitmq.vhost() as vhost:
                    yield vhost.url, [self._rabbitmq.pid]
                    if comparison.leaves is not None:
                        expected = comparison.leaves * events

                        def held() -> int:
                            return sum(queue["messages"] for queue in vhost.queues().values())

                        wait_until(
                            lambda: held() == expected,
                            message=lambda: f"RabbitMQ holds {held()} events, not {expected}",
                        )
            case "two rabbitmq":
                with self._pair.fresh() as urls:
                    yield urls, [node.pid for node in self._pair]
            case other:
                raise ValueError(f"{comparison.name} asks for an unknown broker, {other!r}.")
