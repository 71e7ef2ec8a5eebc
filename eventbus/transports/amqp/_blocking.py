"""What the operations that block on a connection of their own have in common."""

import contextlib
import re
from collections.abc import Callable, Sequence

from actors.model import Message, Target
from actors.ports import Outage, Refusal
from actors.supervision import Setback
from actors.supervision._clock import monotonic
from eventbus._broker import Broker
from eventbus.transports._amqp_common import CLOSE_TIMEOUT
from eventbus.transports._network import Dialer
from eventbus.transports.amqp import _kombu
from eventbus.transports.amqp._batch_publisher import BatchPublisher
from eventbus.transports.amqp._connection import (
    TOO_FEW_CHANNELS,
    AmqpChannel,
    AmqpConnection,
    Listener,
)
from eventbus.transports.amqp._frames import CloseReason
from eventbus.transports.amqp._session import AmqpSession
from eventbus.transports.amqp._topology import Topology

_DOWN = re.compile("home node|process is stopped|has crashed|failed to perform")
"""RabbitMQ's words for a queue that is down, to which it gives the reply code of a missing one."""


def is_missing(reason: CloseReason) -> bool:
    """Whether a refusal says that a queue does not exist."""
    return reason.is_not_found() and not _DOWN.search(reason.text)


def connect(broker: Broker, dialer: Dialer, name: str) -> AmqpConnection:
    """Open a connection on which an alarm of the broker raises `Outage`."""
    return AmqpConnection(_kombu.connect(broker, dialer, name), _raise_if_blocked)


def _raise_if_blocked(why: str | None) -> None:
    if why:
        raise Outage(why)


def disconnect(connection: AmqpConnection) -> None:
    """Close a connection, properly if the broker answers. Never raises."""
    with contextlib.closing(connection), contextlib.suppress(Setback):
        connection.close_gracefully(monotonic() + CLOSE_TIMEOUT)


def open_channel(connection: AmqpConnection, listener: Listener) -> AmqpChannel:
    """Open a channel, or raise `Refusal`."""
    if (channel := connection.open(listener)) is None:
        raise Refusal(TOO_FEW_CHANNELS)
    return channel


class BlockingPublisher:
    """Publishes, and waits for the confirms. `wait` blocks until its argument returns true."""

    def __init__(
        self,
        connection: AmqpConnection,
        topology: Topology,
        wait: Callable[[Callable[[], object]], None],
    ) -> None:
        self._wait = wait
        self._publisher = BatchPublisher(AmqpSession(connection, topology, lambda _: None))
        self._raise_if_ended()

    def send(self, target: Target, messages: Sequence[Message]) -> dict[int, str]:
        """Publish the messages in order. Returns why some failed, by index."""
        failures: list[dict[int, str]] = []
        self._publisher.send(target, messages, failures.append)
        self._wait(lambda: failures)
        self._raise_if_ended()
        return failures[0]

    def _raise_if_ended(self) -> None:
        if self._publisher.ended:
            raise self._publisher.ended
