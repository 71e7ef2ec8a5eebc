"""Keeps the counts of `max_crashes` in a queue beside the one that is consumed.

Each write is one message, and the last message that names an event has its count.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeVar

import msgspec

from actors.model import Message, QueueSpec, ToQueue
from actors.ports import Outage, Refusal
from actors.supervision import Setback
from actors.supervision._clock import monotonic
from eventbus._broker import Broker
from eventbus.transports._network import Dialer
from eventbus.transports.amqp import _blocking, _frames, _properties
from eventbus.transports.amqp._connection import AmqpConnection, Listener
from eventbus.transports.amqp._frames import AmqpCall, CloseReason
from eventbus.transports.amqp._topology import Topology, crash_queue

T = TypeVar("T")

_TIMEOUT = 3.0
_LOCK_POLL = 0.02
_MOST_RACES = 10
"""A refusal that comes so many times in a row, with no other consumer in sight, is permanent."""
_EXPIRY = 7 * 86_400
_CONTENT_TYPE = "application/vnd.eventbus.crashes+json"


class AmqpCrashLog:
    """The `CrashLog` for AMQP 0-9-1. It has a connection of its own while it is in use."""

    _publisher: _blocking.BlockingPublisher

    def __init__(self, broker: Broker, topology: Topology, name: str) -> None:
        self._broker, self._topology, self._name = broker, topology, name
        self._connection: AmqpConnection | None = None
        self._deadline = 0.0

    def read(self, queue: QueueSpec) -> Mapping[str, int]:
        return self._run(partial(self._read, crash_queue(queue).name))

    def write(self, queue: QueueSpec, counts: Mapping[str, int]) -> None:
        log, body = crash_queue(queue), msgspec.json.encode(dict(counts))
        # It need not outlast the broker, and a transient message is confirmed sooner.
        expires = monotonic() + _EXPIRY
        message = Message(log.name, body, _CONTENT_TYPE, persist=False, expires=expires)

        def write(_: AmqpConnection) -> None:
            if failures := self._publisher.send(ToQueue(log), [message]):
                raise _cannot_count(log.name, failures[0])

        self._run(write)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            _blocking.disconnect(connection)

    def _run(self, operation: Callable[[AmqpConnection], T]) -> T:
        self._deadline = monotonic() + _TIMEOUT
        while True:
            is_new = self._connection is None
            connection = self._connection or self._connect()
            try:
                return operation(connection)
            except Setback as setback:
                if isinstance(setback, Refusal):
                    self.close()
                connection.close()
                self._connection = None
                # An old connection may have missed its heartbeats, or outlived its token.
                if is_new or monotonic() >= self._deadline:
                    raise

    def _connect(self) -> AmqpConnection:
        dialer = Dialer(self._broker)
        dialer.timeout = max(_TIMEOUT / len(self._broker._endpoints), 1.0)
        connection = self._connection = _blocking.connect(self._broker, dialer, self._name)
        self._deadline = max(self._deadline, monotonic() + dialer.timeout)
        wait = partial(self._wait, connection)
        self._publisher = _blocking.BlockingPublisher(connection, self._topology, wait)
        return connection

    def _wait(self, connection: AmqpConnection, done: Callable[[], object]) -> None:
        if monotonic() >= self._deadline or not connection.run_until(done, self._deadline):
            raise Outage(f"{connection.login.label} did not answer within {_TIMEOUT:.0f} s.")

    def _read(self, name: str, connection: AmqpConnection) -> dict[str, int]:
        new_reader = partial(_LogReader, connection, name, partial(self._wait, connection))
        races = 0
        while True:
            reader = new_reader()
            counts = reader.read()
            if (reason := reader.refused) is None:
                return counts
            if reason.is_not_found() and self._topology.mode == "declare":
                return {}
            # A queue in exclusive use has the reply code of a missing permission.
            races = 0 if new_reader().sees_consumer() else races + 1
            if not reason.is_forbidden() or races == _MOST_RACES:
                raise _cannot_count(name, f"{reason.text}.")
            if monotonic() + 10 * _LOCK_POLL >= self._deadline:
                raise Outage(f"Another consumer holds the queue {name!r}.")
            time.sleep(_LOCK_POLL)


class _LogReader(Listener):
    """Goes once through a log as its exclusive consumer, so that no other member hides a part."""

    def __init__(
        self, connection: AmqpConnection, name: str, wait: Callable[[Callable[[], object]], None]
    ) -> None:
        self.refused: CloseReason | None = None
        self._out, self._name, self._wait = connection.out, name, wait
        self._channel = _blocking.open_channel(connection, self)
        self._writes: list[dict[str, int]] = []
        self._closed = False

    def read(self) -> dict[str, int]:
        """Return the counts above 0, and remove the writes that no longer matter."""
        self._call(_frames.consume_exclusively(self._name))
        while _frames.ready_count(self._call(_frames.find_queue(self._name))):
            pass
        # A channel answers before it passes on what the queue gave it meanwhile.
        self._call(_frames.SYNC)
        if not self._closed:
            self._out.extend(_frames.ack(self._channel.number, n) for n in _obsolete(self._writes))
            self._channel.close()  # The rest go back to their places.
            self._wait(lambda: self._closed)
        counts = {event: count for write in self._writes for event, count in write.items()}
        return {event: count for event, count in counts.items() if count > 0}

    def sees_consumer(self) -> bool:
        """Whether the log has a consumer. This closes the channel, so `read` cannot follow."""
        replies = self._call(_frames.find_queue(self._name))
        self._channel.close()
        return any(map(_frames.consumer_count, replies))

    def on_content(self, method: bytes, properties: bytes, body: bytes) -> None:
        if _properties.decode_properties(properties).content_type == _CONTENT_TYPE:
            try:
                self._writes.append(msgspec.json.decode(body, type=dict[str, int]))
            except ValueError:
                self._writes.append({})
        else:
            raise Refusal(f"The queue {self._name!r} holds other messages. Remove or move them.")

    def on_closed(self, reason: CloseReason | None) -> None:
        self._closed, self.refused = True, reason

    def _call(self, call: AmqpCall) -> list[bytes]:
        replies = [] if self._closed else self._channel.call([call])
        self._wait(lambda: replies or self._closed)
        return replies


def _obsolete(writes: Sequence[Mapping[str, int]]) -> Iterator[int]:
    """Give the positions, from 1, of the writes without which all counts stay the same."""
    last = {event: tag for tag, write in enumerate(writes, 1) for event in write}
    kept: set[str] = set()
    for tag, write in enumerate(writes, 1):
        if any(last[event] == tag and (count or event in kept) for event, count in write.items()):
            kept.update(write)
        else:
            yield tag


def _cannot_count(name: str, why: str) -> Refusal:
    return Refusal(
        f"Crashes cannot be counted in the queue {name!r}: {why} Provide that queue and the rights "
        "to it, as bus.topology() shows, or give max_crashes=None."
    )
