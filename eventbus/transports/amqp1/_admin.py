"""Inspecting queues, which over AMQP 1.0 only RabbitMQ's management node allows. It blocks."""

from functools import partial

from actors.ports import Inspect, Outage, QueueInfo
from actors.supervision._clock import monotonic
from eventbus._broker import Broker
from eventbus.transports._amqp_common import CLOSE_TIMEOUT
from eventbus.transports._network import Dialer
from eventbus.transports.amqp1 import _topology
from eventbus.transports.amqp1._connection import NOT_FOUND, Amqp1Connection, log_in
from eventbus.transports.amqp1._management import ManagementClient, ManagementResult

_REPLY_TIMEOUT = 30.0
_AT_ONCE = 16


def inspect(broker: Broker, name: str, operation: Inspect) -> list[QueueInfo]:
    """Do `Inspect`, on a new connection of this name."""
    dialer, names = Dialer(broker), [spec.name for spec in operation.queues]
    connection = dialer.first(partial(log_in, broker, dialer, name))
    answers: dict[str, ManagementResult] = {}
    try:
        for start in range(0, len(names) if connection.rabbit else 0, _AT_ONCE):
            answers |= _look_up(connection, names[start : start + _AT_ONCE])
        connection.close(monotonic() + CLOSE_TIMEOUT)
    finally:
        connection.release()
    found = []
    for queue in names:
        if isinstance(answer := answers.get(queue, {}), dict):
            waiting, consumers = (answer.get(key) for key in ("message_count", "consumer_count"))
            found.append(QueueInfo(queue, _number(waiting), consumers=_number(consumers)))
        elif answer.name != NOT_FOUND:
            found.append(QueueInfo(queue))
    return found


def _look_up(connection: Amqp1Connection, names: list[str]) -> dict[str, ManagementResult]:
    answers: dict[str, ManagementResult] = {}
    for name in names:
        if (session := connection.session()) is None:
            raise Outage(f"{connection.endpoint.label} allows no session.")
        call = _topology.lookup_call(name)
        ManagementClient(connection, session, [call], partial(answers.__setitem__, name))

    def answered() -> bool:
        connection.dispatch()
        connection.write()
        return len(answers) == len(names)

    connection.exchange_until(answered, monotonic() + _REPLY_TIMEOUT)
    if connection.ended:
        raise connection.outage()
    if len(answers) < len(names):
        raise Outage(f"{connection.endpoint.label} did not answer within {_REPLY_TIMEOUT:.0f} s.")
    return answers


def _number(value: object) -> int | None:
    return int(value) if isinstance(value, int) else None
