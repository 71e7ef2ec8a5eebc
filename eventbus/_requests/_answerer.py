"""The answering side of requests."""

from __future__ import annotations

import logging
from time import time
from typing import TYPE_CHECKING, Any

from actors import promise as promises
from actors.ports import UNBOUNDED
from actors.values import EMPTY, Message, ObjectMessage, Outgoing, ToReply
from eventbus._codecs import REFERENCE, resolve
from eventbus._handling._context import current
from eventbus._headers import freeze
from eventbus._publishing._fitting import fitted
from eventbus._publishing._receipt import Receipt

if TYPE_CHECKING:
    from actors.plan import BrokerClient
    from actors.values import Delivery
    from eventbus._core import Core

log = logging.getLogger("eventbus")

ERROR_HEADER = "eventbus-error"


class Answerer:
    """The `Answers` of one bus. Each goes back by the link that its request came by."""

    def __init__(self, core: Core) -> None:
        self.core = core
        self._engine = core.engine
        self.publisher = core.publisher

    def reply(self, request: Delivery, value: object) -> None:
        """See `Answers.reply`."""
        receipt = self._answer(request, value, EMPTY)
        if (handler_context := current.get()) is not None:
            # The request is acked once its answer is out. Nobody may be waiting for it by then.
            pending_publish = Receipt()
            promises.when_resolved(receipt, lambda: promises.resolve(pending_publish))
            handler_context.receipts.append(pending_publish)

    def reply_error(self, request: Delivery, text: str) -> None:
        """See `Answers.reply_error`."""
        line = "".join(c if c.isprintable() else " " for c in text[:1000])
        try:
            self._answer(request, line, freeze({ERROR_HEADER: line}))
        except Exception:
            log.exception("The error of request %r could not be sent back", request.message.id)

    def _origin(self, request: Delivery) -> BrokerClient:
        brokers, handle = self._engine.brokers, request.handle
        broker = self._engine.plan.brokers.get(handle.broker)
        if broker is not None and broker.buffer is not None:
            return broker
        # It may have come back from a retry in the store, where a connector's have its prefix.
        prefix, slash, _ = handle.queue.name.partition("/") if handle.queue else ("", "", "")
        remote = brokers.connectors.get(prefix) if slash else None
        if remote is not None:
            return remote.broker
        return broker if broker is not None and brokers.main[0].buffer is None else brokers.main[0]

    def _answer(self, request: Delivery, value: object, headers: Any) -> Receipt:
        asked, form, receipt = request.message, self.core.codec, Receipt()
        broker = self._origin(request)
        if headers is not EMPTY and form.wrap is None:
            form = resolve("json")
        body, kind = form.encode(value)
        receipt.id = self.publisher.new_id()
        correlation_id = asked.correlation_id or asked.id
        make = ObjectMessage if kind is REFERENCE else Message
        message = make("", body, kind, receipt.id, time(), headers, correlation_id, None, False)
        outgoing = Outgoing(ToReply(asked.reply_to or ""), message, receipt)
        broker.producer.put(
            fitted(self.core.name, broker, outgoing, form, explicit=False), UNBOUNDED
        )
        return receipt
