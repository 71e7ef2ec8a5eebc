"""Events, dead letters and the status as plain values, for the routes and the commands."""

import base64
from typing import Any

import msgspec
from pyrsistent import thaw

from eventbus._event import DeadLetter, Event
from eventbus._status import Node, Status


def event_as_dict(event: Event[Any]) -> dict[str, Any]:
    """An event as plain values. A body that is not JSON's kind of data is in `data_base64`."""
    fields: dict[str, Any] = {"topic": event.topic}
    try:
        if isinstance(event.data, bytes):
            fields["data"] = event.data.decode()
        else:
            msgspec.json.encode(event.data)
            fields["data"] = event.data
    except (TypeError, ValueError, OverflowError, RecursionError):
        fields["data_base64"] = base64.b64encode(event.body).decode()
    for name in ("id", "time", "content_type", "correlation_id", "reply_to", "retained"):
        fields[name] = getattr(event, name)
    for name in ("priority", "type", "key"):
        if (value := getattr(event, name)) is not None:
            fields[name] = value
    return fields | {"headers": thaw(event.headers)}


def letter_as_dict(letter: DeadLetter) -> dict[str, Any]:
    """A dead letter as plain values. `time` is its event's, and `dead_at` is the letter's own."""
    names = "group", "reason", "error", "attempts", "traceback"
    cause = {name: getattr(letter, name) for name in names}
    return event_as_dict(letter.event) | cause | {"dead_at": letter.time}


def status_as_dict(status: Status) -> dict[str, Any]:
    """The answer of `/status`, which has the tree that `eventbus status` draws."""
    return status.as_dict() | {"tree": [_node_as_dict(node) for node in status._tree]}


def _node_as_dict(node: Node) -> dict[str, Any]:
    children = [_node_as_dict(child) for child in node.children]
    return {"text": node.text, "counters": dict(node.counters), "children": children}
