"""The AMQP 1.0 addresses of the bus's queues, topics and exchanges. No I/O."""

from functools import lru_cache
from typing import TypeAlias
from urllib.parse import quote, unquote

from actors.model import QueueSpec, Target, ToExchange, ToQueue, ToReply, ToRetry
from actors.promise import Failure

NO_EXCHANGES = "Over AMQP 1.0 only RabbitMQ has exchanges. Use a topic or a Queue."
CREATE_IT = "AMQP 1.0 declares nothing: create it on the broker."

_QUEUES, _EXCHANGES = "/queues/", "/exchanges/"

ManagementCall: TypeAlias = tuple[str, str, object]
"""The method, path and body of a request to RabbitMQ's management node, as in HTTP."""
ReplyNodes: TypeAlias = dict[str, str | Failure]
"""Tells the driver that publishes requests where the consuming driver receives replies.

It holds the broker's name for the node of each reply queue, "" while there is none, or a refusal.
"""


@lru_cache(2048)
def _quoted(word: str) -> str:
    return quote(word, safe="")


def queue(name: str) -> str:
    """RabbitMQ's address for a queue."""
    return _QUEUES + _quoted(name)


def queue_name(address: str) -> str:
    """The queue at an address of RabbitMQ's. Any other address stays as it is."""
    return unquote(address[len(_QUEUES) :]) if address.startswith(_QUEUES) else address


def of_reply(reply_to: str) -> str:
    """RabbitMQ's address for a `reply_to`, which in the bus, as in AMQP 0-9-1, names a queue."""
    return reply_to if reply_to.startswith((_QUEUES, _EXCHANGES)) else queue(reply_to)


def of_exchange(name: str, key: str) -> str:
    """RabbitMQ's address for an exchange and a routing key."""
    return f"{_EXCHANGES}{_quoted(name)}/{_quoted(key)}" if key else _EXCHANGES + _quoted(name)


def of_target(target: Target, topic: str, exchange: str, *, rabbit: bool) -> tuple[str, str]:
    """The address, and the topic that a receiver will infer. Raises `ValueError` if it has none."""
    if isinstance(target, ToQueue | ToRetry):  # Nothing is parked here, so a retry has no delay.
        name = target.queue.name
        return queue(name) if rabbit else name, name
    if isinstance(target, ToReply):
        return of_reply(target.address) if rabbit else target.address, topic
    if isinstance(target, ToExchange):
        if not rabbit:
            raise ValueError(NO_EXCHANGES.rstrip("."))
        exchange = target.name
    if not rabbit:
        return topic, topic
    if len(topic.encode()) > 255:
        raise ValueError("RabbitMQ allows a topic 255 bytes")
    return of_exchange(exchange, topic), topic


def of_queue(spec: QueueSpec, *, rabbit: bool) -> list[str | None]:
    """The addresses to attach to. None asks the broker for a temporary node."""
    if spec.kind == "replies":
        return [None]
    if rabbit:
        return [queue(spec.name) if spec.dedicated else None]
    return [binding.key for binding in spec.bindings] or [spec.name]


def subscription_name(group: str, pattern: str) -> str:
    """The name of a group's durable subscription to one pattern, which Artemis stores."""
    return f"{_quoted(group)}:{_quoted(pattern)}"


def lookup_call(name: str) -> ManagementCall:
    """The call that describes a queue."""
    return "GET", queue(name), None


def binding_calls(name: str, spec: QueueSpec, exchange: str) -> list[ManagementCall]:
    """The calls that give the queue `name` its bindings. The broker reports a missing exchange."""
    calls: list[ManagementCall] = []
    for key, bound, match in spec.bindings:
        ends = {"source": bound.name if bound else exchange, "destination_queue": name}
        calls.append(("POST", "/bindings", {**ends, "binding_key": key, "arguments": match}))
    return calls


def unbinding_call(name: str, key: str, exchange: str) -> ManagementCall:
    """The call that removes a binding of the queue `name`, which has no arguments."""
    ends = f"src={_quoted(exchange)};dstq={_quoted(name)}"
    return "DELETE", f"/bindings/{ends};key={_quoted(key)};args=", None


def what_to_provision(spec: QueueSpec, exchange: str) -> str:
    """The fix for a group or a queue that RabbitMQ does not have."""
    bindings = " and ".join(
        f"to the exchange {(bound.name if bound else exchange)!r} with the key {key!r}"
        for key, bound, _ in spec.bindings
    )
    bind = f", and bind it {bindings}" if bindings else ""
    return f"AMQP 1.0 declares nothing: create the queue {spec.name!r} on the broker{bind}."
