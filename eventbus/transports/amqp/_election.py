"""Elects one bus for each schedule: the one whose connection holds an exclusive queue."""

import contextlib
import hashlib

from actors.ports import Outage, Refusal
from actors.supervision import Setback
from actors.supervision._clock import monotonic
from eventbus._broker import Broker
from eventbus.transports._network import Dialer
from eventbus.transports.amqp import _blocking, _frames
from eventbus.transports.amqp._frames import AmqpCall, CloseReason
from eventbus.transports.amqp._session import AmqpSession, JobResult
from eventbus.transports.amqp._topology import Topology

PREFIX = "eventbus.schedule."
_TIMEOUT = 3.0


class AmqpElection:
    """The `Election` for AMQP 0-9-1. It has its own connection, whose end frees its queues."""

    def __init__(self, broker: Broker, topology: Topology, name: str) -> None:
        self._broker, self._topology, self._name = broker, topology, name
        self._session: AmqpSession | None = None

    def leads(self, name: str) -> bool:
        """Ask the broker each time, since only its answer shows that the connection still lives."""
        result = self._ask(_frames.declare_queue(self._queue(name), {}, exclusive=True))
        if isinstance(result, CloseReason) and not result.is_locked():
            raise Refusal(
                f"The broker refuses the queue that elects one replica for it: {result.text}. "
                "Grant the permissions of bus.topology(), or give the bus a database."
            )
        return not isinstance(result, CloseReason)

    def resign(self, name: str) -> None:
        if self._session is not None:
            with contextlib.suppress(Setback):  # The end of the connection frees it too.
                self._ask(_frames.delete_queue(self._queue(name)))

    def keep_alive(self) -> None:
        if self._session is not None:
            try:
                self._session.turn()
            except Setback:
                self._drop()

    def close(self) -> None:
        if self._session is not None:
            _blocking.disconnect(self._session.connection)
            self._session = None

    def _queue(self, name: str) -> str:
        digest = hashlib.sha256(f"{self._topology.exchange.name} {name}".encode())
        return PREFIX + digest.hexdigest()[:32]

    def _ask(self, call: AmqpCall) -> JobResult:
        if self._session is None:
            dialer = Dialer(self._broker)
            dialer.timeout = _TIMEOUT
            connection = _blocking.connect(self._broker, dialer, self._name)
            self._session = AmqpSession(connection, self._topology, lambda _: None)
        connection, results = self._session.connection, list[JobResult]()
        with contextlib.ExitStack() as failing:
            failing.callback(self._drop)
            self._session.ask([call], results.append)
            if not connection.run_until(lambda: results, monotonic() + _TIMEOUT):
                raise Outage(f"{connection.login.label} did not answer within {_TIMEOUT:.0f} s.")
            failing.pop_all()
        return results[0]

    def _drop(self) -> None:
        if self._session is not None:
            self._session.connection.close()
            self._session = None
