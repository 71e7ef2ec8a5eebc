"""Events for calling a handler with no bus."""

import contextlib
import time
import uuid
from typing import Any

from actors.messages import Decided
from actors.model import NOWHERE, Delivery, ObjectMessage
from eventbus._addresses import addressed, key_of
from eventbus._codecs import resolve
from eventbus._errors import EncodeError, raise_problems
from eventbus._event import Event
from eventbus._headers import freeze
from eventbus._options import PublishOptions, unknown_options
from eventbus._topics import parse_topic

_FIELDS = (
    *("body", "content_type", "id", "time", "headers", "correlation_id", "reply_to", "priority"),
    *("type", "attempt", "redelivered", "retained", "subscription", "transaction", "key"),
)


class _NoSettler:
    """Lets a handler settle an event that no queue holds."""

    def decide(self, decision: Decided) -> None:
        pass


def make_event(topic: object, data: object = None, **fields: Any) -> Event[Any]:
    """An `Event` that holds the data itself. `fields` are its other attributes, such as `attempt`.

    An instance of a class with a `@topic` can stand for both topic and data. Settling does nothing.
    """
    raise_problems(unknown_options("make_event", fields, known=_FIELDS))
    name: Any
    name, data = addressed(topic, data)
    key = fields["key"] if "key" in fields else key_of(topic, data)
    body, content_type = b"", None
    with contextlib.suppress(EncodeError):
        body, content_type = resolve("json").encode(data)
    field = fields.get
    message = ObjectMessage(
        parse_topic(name),
        field("body", body),
        field("content_type", content_type),
        field("id", uuid.uuid4().hex),
        field("time", time.time()),
        freeze(field("headers")),
        field("correlation_id"),
        field("reply_to"),
        attempt=field("attempt", 1),
        properties=PublishOptions(
            priority=field("priority"), type=field("type"), key=key
        ).properties(),
    )
    delivery = Delivery(NOWHERE, 0, message, field("redelivered", False))
    delivery = delivery._replace(retained=field("retained", False))
    return Event(
        str.__str__(name),
        data,
        delivery,
        0,
        _NoSettler(),
        field("subscription"),
        (),
        field("transaction"),
    )
