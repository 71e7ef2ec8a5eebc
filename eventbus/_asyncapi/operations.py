"""Lists what a bus receives and sends: its subscriptions, forwarders, schedules and queues."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from actors.model import EMPTY, Binding, QueueSpec, Target, ToExchange, ToQueue
from actors.plan import SubscriptionSpec
from eventbus._addresses import addressed, without_classes
from eventbus._codecs import Format
from eventbus._errors import ConfigError
from eventbus._executors.decode import Decoding, TopicDecoder
from eventbus._executors.group import GroupHandler
from eventbus._executors.handlers import WeakHandler
from eventbus._executors.invoke import HandlerInvoker
from eventbus._executors.middleware import Function
from eventbus._runtime import Core
from eventbus._runtime.brokers import SYSTEM
from eventbus._topics import covers, dotted
from eventbus.bridges._cycles import copies_of
from eventbus.bridges._forwarder import RunningForwarder

Source = Binding | str
"""A pattern, a key on an exchange, or as text the name of a queue."""


class Operation(NamedTuple):
    """One use of one address."""

    action: Literal["receive", "send"] | None
    """What the bus does at the address. None if it only declares it."""
    brokers: Sequence[str]
    address: Source
    data_type: object = None
    codec: Format | None = None
    """None stands for the bus's own codec."""
    handler: Function | None = None
    answers: bool = False
    extensions: Mapping[str, Any] = EMPTY
    """What AsyncAPI has no field for, by the name that follows `x-eventbus-`."""


def operations_of(core: Core) -> Iterator[Operation]:
    """Every operation, in the order in which the program has added them. Hold the lock."""
    for control in core.subscriber.controls.values():
        spec = core.runtime.plan.subscriptions[control.key]
        if isinstance(control.invoker, HandlerInvoker):
            yield from _handled(core, spec, control.invoker)
        elif isinstance(control.invoker, RunningForwarder):
            yield from _forwarded(spec, control.invoker)
    yield from _scheduled(core)
    for identity, address in core.subscriber.declared.items():
        classes = without_classes(address)[1]
        brokers, queue = core.subscriber.registry.known[identity]
        types = {dotted(core.runtime.brokers.locate(t)[1]): kind for t, kind in classes.items()}
        for source in _sources(queue):
            kind = types.get(source.key) if isinstance(source, Binding) else None
            yield Operation(None, [broker.name for broker in brokers], source, kind)


def _sources(queue: QueueSpec) -> Sequence[Source]:
    return [queue.name] if queue.kind == "queue" else queue.bindings


def _received(spec: SubscriptionSpec) -> Iterator[Operation]:
    """A subscription's receive operations, leaving out retries, dead letters and `$bus` topics."""
    retries = {one.retry_store.key for one in spec.consumers if one.retry_store}
    brokers: dict[QueueSpec, list[str]] = {}
    for one in spec.consumers:
        if one.key not in retries and one.broker != SYSTEM and not one.queue.dead:
            brokers.setdefault(spec.bound(one.queue), []).append(one.broker)
    for queue, names in brokers.items():
        group: dict[str, object] = {"group": queue.name} if queue.kind == "group" else {}
        group |= {"partitions": queue.partitions} if queue.partitions else {}
        for source in _sources(queue):
            yield Operation("receive", names, source, extensions=group)


def _handled(core: Core, spec: SubscriptionSpec, invoker: HandlerInvoker) -> Iterator[Operation]:
    """An operation for each address of each handler. A router's group has several handlers."""
    call, decoder = core.subscriber.subscribed.get(spec.name), invoker.decoder
    handler = call.handler if call else None  # A stream has none.
    if isinstance(handler, WeakHandler):
        handler = handler.target()
    handlers = [handler]
    if isinstance(handler, GroupHandler):
        handlers = [member.handler for member in handler.members]
    decoders = decoder._handlers if isinstance(decoder, TopicDecoder) else [[decoder]]
    answers = invoker.replier is not None and not invoker.batch

    received = list(_received(spec))
    places: dict[object, list[Operation]] = {}
    for operation in received:
        if isinstance(source := operation.address, Binding):
            places.setdefault(source.key, []).append(operation)

    def read_by(decoding: Decoding) -> Iterator[Operation]:
        if not decoding.patterns:
            yield from received
        for pattern in decoding.patterns:
            connector, slash, _ = pattern.text.partition("/")
            remote = core.runtime.brokers.connectors.get(connector) if slash else None
            broker = remote.broker if remote else core.runtime.brokers.main[0]
            yield from (one for one in places.get(pattern.dotted, ()) if broker.name in one.brokers)

    for function, own in zip(handlers, decoders, strict=True):
        for decoding in (one.decoding for one in own):
            for operation in read_by(decoding):
                yield operation._replace(
                    data_type=decoding.data_type,
                    codec=decoding.forced,
                    handler=function,
                    answers=answers,
                )


def _forwarded(spec: SubscriptionSpec, running: RunningForwarder) -> Iterator[Operation]:
    name = {"forwarder": running.forwarder.name}
    for operation in _received(spec):
        yield operation._replace(extensions={**operation.extensions, **name})
    targets: list[Source] = [_target(running._target, "")]
    if not isinstance(running._target, ToQueue):
        # Each copy matches every one of these sets of patterns, so the narrowest says the most.
        sets = sorted(map(sorted, copies_of(running.forwarder) or [frozenset[str]()]))
        narrowest = max(sets, key=lambda own: sum(_is_within(own, other) for other in sets))
        targets = [Binding(pattern) for pattern in narrowest]
    for target in targets:
        yield Operation("send", running.targets, target, extensions=name)


def _is_within(patterns: Sequence[str], others: Sequence[str]) -> bool:
    return all(any(covers(other, one) for other in others) for one in patterns)


def _scheduled(core: Core) -> Iterator[Operation]:
    timing = vars(core.subscriber.defaults.bus).get("_timing")  # Asking for it would make one.
    for spec, _ in timing.scheduler.handles.copy().values() if timing and timing.scheduler else ():
        address, data = addressed(spec.address, spec.data)
        try:
            route = core.publisher.route(address)
        except ConfigError:  # Its connector no longer allows the address, as `status` reports.
            continue
        kind = spec.address if isinstance(spec.address, type) else type(data)
        yield Operation(
            "send",
            [broker.name for broker in route.brokers],
            _target(route.target, route.topic),
            None if data is None else kind,
            extensions={"schedule": {"name": spec.name, "ticks": str(spec.recurrence)}},
        )


def _target(target: Target, topic: str) -> Source:
    if isinstance(target, ToQueue):
        return target.queue.name
    return Binding(topic, target if isinstance(target, ToExchange) else None)
