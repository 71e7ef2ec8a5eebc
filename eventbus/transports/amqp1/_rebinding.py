"""The channel that consumes a queue whose patterns change."""

from typing import Any

from actors.model import Binding, Delivery, MatchedDelivery
from actors.ports import Outage
from eventbus.transports.amqp1 import _topology
from eventbus.transports.amqp1._connection import NO_SESSIONS, ErrorCondition
from eventbus.transports.amqp1._consumer import Amqp1Consumer
from eventbus.transports.amqp1._management import ManagementClient, ManagementResult


class RebindingConsumer(Amqp1Consumer):
    """A consumer whose patterns change: bindings of one queue on RabbitMQ, and links elsewhere."""

    _changing: str | None = None
    """The address of the link that is being attached or detached."""

    def open(self) -> None:
        if self._rabbit:
            super().open()
        else:
            self._on_ready({})

    def bind(self, pattern: str, wanted: bool) -> None:
        """Change one binding, in a session of its own, since a refusal may end the session."""
        if self._closing:
            return
        if (session := self._connection.session()) is None:
            self.close(Outage(NO_SESSIONS))
        elif self._rabbit:
            name = _topology.queue_name(next(iter(self._receivers.values())).address)
            spec = self._spec._replace(bindings=(Binding(pattern),))
            calls = _topology.binding_calls(name, spec, self._exchange)
            if not wanted:
                calls = [_topology.unbinding_call(name, pattern, self._exchange)]
            ManagementClient(self._connection, session, calls, self._on_changed)
        elif wanted:
            self._changing = pattern
            self._attach(session, pattern)
        else:
            self._changing = pattern
            next(link for link, its in self._receivers.items() if its.address == pattern).close()

    def on_attached(self, link: Any) -> None:
        if self._rabbit:
            super().on_attached(link)
        else:
            self._on_changed({})

    def on_detached(self, link: Any, error: ErrorCondition) -> None:
        if self._closing or self._receivers[link].address != self._changing:
            super().on_detached(link, error)
        else:
            self._drop(link)
            self._on_changed(error)

    def _on_changed(self, result: ManagementResult) -> None:
        self._changing = None
        self._update_credit()
        self._handle.bound(result.text if isinstance(result, ErrorCondition) else None)

    def _deliver(self, deliveries: list[Delivery], address: str) -> None:
        if not self._rabbit:
            deliveries = [MatchedDelivery.of(one, (address,)) for one in deliveries]
        super()._deliver(deliveries, address)
