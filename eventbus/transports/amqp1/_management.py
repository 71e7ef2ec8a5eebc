"""A client of RabbitMQ's management node, which binds queues and describes them."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import proton

from eventbus.transports.amqp1 import _codec, _topology
from eventbus.transports.amqp1._connection import (
    NOT_FOUND,
    Amqp1Connection,
    ErrorCondition,
    LinkOwner,
)

ManagementResult: TypeAlias = dict[Any, Any] | ErrorCondition
"""The body of the last answer, or the first error."""


class ManagementClient(LinkOwner):
    """Calls RabbitMQ's management node in turn, up to the first error."""

    def __init__(
        self,
        connection: Amqp1Connection,
        session: Any,
        calls: Iterable[_topology.ManagementCall],
        done: Callable[[ManagementResult], None],
    ) -> None:
        self._connection = connection
        self._calls = deque(calls)
        self._done: Callable[[ManagementResult], None] | None = done
        self._awaiting_answer = False
        name = next(connection.link_names)
        self._sender, self._receiver = session.sender(name), session.receiver(name)
        for link in (self._sender, self._receiver):
            link.source.address = link.target.address = "/management"
            link.snd_settle_mode = proton.Link.SND_SETTLED
            link.properties = {proton.symbol("paired"): True}
            connection.attach(link, self)
        self._receiver.flow(len(self._calls))

    def on_activity(self, link: Any) -> None:
        while self._done and (received := self._connection.receive(self._receiver)):
            received[0].settle()
            self._awaiting_answer = False
            status, text, fields = _codec.decode_management_answer(received[1])
            if not status.startswith("2"):
                self._finish(ErrorCondition(NOT_FOUND if status == "404" else status, text))
            elif not self._calls:
                self._finish(fields)
        if self._done and not self._awaiting_answer and self._sender.credit > 0:
            self._awaiting_answer = True
            delivery = self._sender.delivery(str(len(self._calls)))
            self._sender.stream(
                _codec.encode_management_call(len(self._calls), *self._calls.popleft())
            )
            self._sender.advance()
            delivery.settle()

    def on_detached(self, link: Any, error: ErrorCondition) -> None:
        self._finish(error)

    def _finish(self, result: ManagementResult) -> None:
        done, self._done = self._done, None
        if done is not None:
            self._sender.close()
            self._receiver.close()
            del self._sender, self._receiver
            done(result)
