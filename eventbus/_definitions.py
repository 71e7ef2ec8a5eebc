"""What an operator must provide on a broker for a bus that declares nothing."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from actors.model import TOPIC, QueueSpec, Target
from eventbus._errors import ConfigError
from eventbus._runtime import Core
from eventbus._runtime.publish import MOST_TOPICS


@runtime_checkable
class _Provisioned(Protocol):
    """A transport that can tell an operator what to provide."""

    def definitions(
        self,
        specs: Sequence[QueueSpec],
        published: Mapping[Target, Iterable[str] | None],
        *,
        defers: bool,
        delays: bool,
    ) -> dict[str, Any]: ...


def definitions_of(core: Core, *, delays: bool) -> dict[str, Any]:
    """The definitions that a bus needs, from the first of its brokers that can describe them."""
    runtime = core.runtime
    for broker in runtime.brokers.main:
        if isinstance(transport := broker.transport, _Provisioned):
            break
    else:
        raise ConfigError("topology() describes a RabbitMQ, and this bus has no amqp:// broker.")
    with runtime.lock:
        specs = [spec for spec in runtime.plan.subscriptions.values() if spec.kind != "replies"]
        queues = [
            spec.bound(one.queue)
            for spec in specs
            for one in spec.consumers
            if one.broker == broker.name
        ]
        named = {queue.name for queue in queues}
        queues += [
            queue._replace(consume=False)
            for brokers, queue in core.subscriber.registry.known.values()
            if broker in brokers and queue.name not in named
        ]
    published = {
        target: topics.copy() if len(topics) < MOST_TOPICS else None
        for (name, target), topics in core.publisher.published.copy().items()
        if name == broker.name
    }
    if broker.name in core.publisher.forwarded_to:
        published[TOPIC] = None
    has_database = core.publisher.transactions is not None
    return transport.definitions(
        queues, published, defers=delays, delays=delays and not has_database
    )
