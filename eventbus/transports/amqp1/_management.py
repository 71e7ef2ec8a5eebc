"""Questions to RabbitMQ's management node, the only way to bind a temporary queue in AMQP 1.0."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any, NamedTuple

import proton

from eventbus.transports.amqp1 import _decoder, _encoder
from eventbus.transports.amqp1._switchboard import NOT_FOUND, DetachReason

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from actors.values import Binding
    from eventbus.transports.amqp1._switchboard import LinkDispatcher

_NODE = "/management"


class ManagementCall(NamedTuple):
    """One request, in the manner of HTTP."""

    method: str
    path: str
    body: object = None


def binding_calls(queue: str, bindings: Iterable[Binding], exchange: str) -> list[ManagementCall]:
    """Each exchange is looked up by the broker, which says so if it is missing."""
    return [
        ManagementCall(
            "POST",
            "/bindings",
            {
                "source": bound.name if bound else exchange,
                "destination_queue": queue,
                "binding_key": key,
                "arguments": match,
            },
        )
        for key, bound, match in bindings
    ]


class ManagementClient:
    """Makes calls one at a time on a pair of links, detaches, and reports the first fault."""

    def __init__(
        self,
        dispatcher: LinkDispatcher,
        session: Any,
        calls: Iterable[ManagementCall],
        done: Callable[[DetachReason | None], None],
    ) -> None:
        self._dispatcher = dispatcher
        self._calls = deque(calls)
        self._done: Callable[[DetachReason | None], None] | None = done
        self._asked = False
        name = dispatcher.name()
        self._sender, self._receiver = session.sender(name), session.receiver(name)
        for link in (self._sender, self._receiver):
            link.source.address = link.target.address = _NODE
            link.snd_settle_mode = proton.Link.SND_SETTLED
            link.properties = {proton.symbol("paired"): True}
            dispatcher.attach(link, self)
        self._receiver.handle(len(self._calls))

    def on_attached(self, link: Any) -> None:
        """See `LinkOwner`."""

    def on_activity(self, link: Any) -> None:
        """See `LinkOwner`."""
        while self._done and (received := self._dispatcher.receive(self._receiver)):
            received[0].settle()
            self._asked = False
            status, text = _decoder.answer(received[1])
            if not status.startswith("2"):
                self._finish(DetachReason(NOT_FOUND if status == "404" else status, text))
            elif not self._calls:
                self._finish(None)
        if self._done and not self._asked and self._sender.credit > 0:
            self._asked = True
            delivery = self._sender.delivery(str(len(self._calls)))
            self._sender.stream(_encoder.call(len(self._calls), *self._calls.popleft()))
            self._sender.advance()
            delivery.settle()

    def on_detached(self, link: Any, fault: DetachReason) -> None:
        """See `LinkOwner`."""
        self._finish(fault)

    def _finish(self, fault: DetachReason | None) -> None:
        done, self._done = self._done, None
        if done is not None:
            self._sender.close()
            self._receiver.close()
            del self._sender, self._receiver
            done(fault)
