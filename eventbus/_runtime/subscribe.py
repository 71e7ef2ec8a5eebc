"""From `subscribe`, `declare` and `delete` to changes in the Plan."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, Self

from actors import promise as promises
from actors.model import Message
from actors.plan import ConsumerSpec, Policy, SubscriptionSpec
from actors.promise import Deadline, Promise
from actors.subscription.control import KEPT_LETTERS, Handler, SubscriptionControl
from actors.subscription.flow_control import largest_window
from eventbus import _executors as executors
from eventbus import _validation as checks
from eventbus._addresses import GLOBAL_DLQ, Exchange, Group, Queue
from eventbus._codecs import resolve
from eventbus._context import RelayingBus, in_handler
from eventbus._errors import ConfigError, raise_problems
from eventbus._executors.decode import Decoding, EventDecoder, data_type
from eventbus._executors.invoke import ExecutorFactory, HandlerInvoker, Replier
from eventbus._executors.loop import LoopProvider
from eventbus._options import MOST_WORKERS, SubscribeOptions
from eventbus._runtime.queues import Identity, QueueRegistry, ResolvedAddress, ResolvedQueue, locate
from eventbus._runtime.runtime import BusState, Runtime
from eventbus._runtime.waiting import wait_subscribed

_DECLARE_TIMEOUT = 5.0
UNSUBSCRIBE_TIMEOUT = 5.0


class Subscription:
    """A handle on one subscription. Safe from any thread; as a context manager, it unsubscribes."""

    def __init__(
        self,
        runtime: Runtime,
        name: str,
        control: SubscriptionControl,
        cancel: Callable[[], Promise],
    ) -> None:
        self._runtime = runtime
        self._name = name
        self._control = control
        self._cancel = cancel

    @property
    def name(self) -> str:
        """Its name in `status()` and, if it is transient, for `dead_letters`."""
        return self._name

    def wait_ready(self, timeout: float | None = None) -> None:
        """Wait until it receives on every broker. Raises `NotReady`, naming the cause."""
        self._wait_ready(Deadline(checks.seconds(timeout)))

    def pause(self) -> None:
        """Start no more handler calls. Events wait in the queue."""
        self._own_control().pause(True)

    def resume(self) -> None:
        """Undo `pause`."""
        self._own_control().pause(False)

    def resize(self, workers: int) -> None:
        """Change how many handlers run at once. Running calls finish."""
        raise_problems(checks.whole("workers", workers, MOST_WORKERS))
        self._own_control().resize(workers)

    def unsubscribe(self) -> None:
        """No handler call starts after this. A dedicated queue stays, with its events.

        Outside a handler, it waits up to 5 s for running calls to finish and be settled.
        """
        gone = self._cancel()
        if not in_handler():
            promises.wait(gone, UNSUBSCRIBE_TIMEOUT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.unsubscribe()

    def __repr__(self) -> str:
        return f"<Subscription {self.name!r}>"

    def _wait_ready(self, deadline: Deadline) -> None:
        wait_subscribed(self._runtime, self._control.key, self._name, deadline)

    def _own_control(self) -> SubscriptionControl:
        if self._runtime.state is BusState.FORKED:
            self._runtime.check_open()
        return self._control


class Subscriber:
    """Checks subscriptions and declarations, and puts their specs in the Plan. Thread-safe."""

    def __init__(
        self,
        runtime: Runtime,
        registry: QueueRegistry,
        publisher: RelayingBus,
        middleware: Sequence[Callable[..., Any]],
    ) -> None:
        self.registry = registry
        self.loops = LoopProvider(runtime.started)
        self.controls: dict[str, SubscriptionControl] = {}
        """Those of the application's subscriptions and forwarders, by name."""
        self.dead_letters: dict[str, deque[Message]] = {}
        """The dead letters of transient subscriptions, by name."""
        self.on_invoker: list[Callable[[HandlerInvoker], None]] = []
        """Told of each new handler, before its first call."""
        self._runtime = runtime
        self._publisher = publisher
        self._middleware = middleware
        self._keys = (f"${n}" for n in itertools.count(1))
        self._global_dlq: set[str] = set()
        """The keys of the subscriptions to all dead letters."""
        self._global_dlq_updates: list[Promise] = []
        """The promises of the last change to their consumers."""
        self._numbers: dict[str, int] = {}
        registry.on_change.append(self._update_global_dlq)
        runtime.on_stopped.append(self.loops.close)

    def subscribe(
        self,
        address: object,
        handler: Callable[[Any], object],
        options: SubscribeOptions,
        replier: Replier | None = None,
        make_executor: ExecutorFactory | None = None,
    ) -> Subscription:
        """Check and add a subscription. `make_executor` is for a caller that makes the calls."""
        runtime, problems, dead = self._runtime, options.problems(), address == GLOBAL_DLQ
        runtime.check_open()
        if not callable(handler):
            problems.append(f"The handler must be a function of the event, and is {handler!r}.")
        try:
            resolved = self.locate(address, options)
        except ConfigError as error:
            raise ConfigError(*error.problems, *problems) from None
        raise_problems(problems)
        factory = make_executor or self._choose_executor(handler, options)
        wanted = data_type(handler, batch=options.batch is not None)
        decoding = self._decoding(resolved, options)._replace(data_type=wanted, lenient=dead)
        decoder = EventDecoder(decoding)

        def make_invoker(name: str) -> HandlerInvoker:
            invoker = HandlerInvoker(name, decoder, options, factory, None if dead else replier)
            for callback in self.on_invoker:
                callback(invoker)
            return invoker

        with runtime.lock:
            runtime.check_open()
            queues = [self.registry.agreed(one, subscribing=True) for one in resolved.queues]
            policy = options.policy(
                dedupe=any(len(one.brokers) > 1 for one in queues),
                remote=dead or not all(one.brokers[0].in_process for one in queues),
                limit=min((one.queue.limit for one in queues if one.queue.limit), default=None),
            )
            return self.attach("handler", resolved.label, queues, policy, options, make_invoker)

    def attach(
        self,
        kind: Literal["handler", "forwarder"],
        label: str,
        queues: Sequence[ResolvedQueue],
        policy: Policy,
        options: SubscribeOptions,
        make_handler: Callable[[str], Handler],
    ) -> Subscription:
        """Put a subscription in the Plan; with no queues, to all dead letters. Hold the lock."""
        name, key = self._free_name(label), next(self._keys)
        shared = [one for one in queues if one.queue.dedicated]
        implied = options.persist and options.group is None
        if implied and any(
            q.queue.kind == "group" and self.registry.in_use(q.identity) for q in shared
        ):
            raise ConfigError(
                f"This bus has a subscription with persist=True to {label!r} already, and the two "
                "would share its events. Give each its own group=."
            )
        members = {one.identity: self.registry.join(one.identity) for one in shared}
        try:
            tuned = [
                _tuned(q, name, policy, options.workers, members.get(q.identity)) for q in queues
            ]
            consumers = self._consumers(key, tuned) if queues else self._dead_letter_consumers(key)
            spec = SubscriptionSpec(key, kind, tuple(consumers), name, policy)
            control = SubscriptionControl(spec, make_handler(name), options.workers)
        except BaseException:
            self._leave(members)
            raise
        self.controls[name] = control
        if not shared:
            control.dead_letters = self.dead_letters.setdefault(name, deque(maxlen=KEPT_LETTERS))
        if not queues:
            self._global_dlq.add(key)
        self._runtime.set_subscription(spec, control)
        for one in shared:
            self.registry.note(one)
        return Subscription(
            self._runtime, name, control, lambda: self._cancel(name, control, members)
        )

    def declare(self, addresses: Sequence[object]) -> Callable[[], object]:
        """Put declarations in the Plan. The function that it returns waits for the brokers."""
        runtime, keys = self._runtime, []
        runtime.check_open()
        queues = [one for address in addresses for one in self.dedicated(address, "declare")]
        with runtime.lock:
            for given in queues:
                resolved = self.registry.agreed(given, subscribing=False)
                unconsumed = resolved._replace(queue=resolved.queue._replace(consume=False))
                unconsumed.check()
                if resolved.identity not in self.registry.declared:
                    key = self.registry.declared[resolved.identity] = next(self._keys)
                    consumers = tuple(self._consumers(key, [unconsumed]))
                    runtime.set_subscription(SubscriptionSpec(key, "declaration", consumers))
                    self.registry.note(resolved)
                    keys += [consumer.key for consumer in consumers]
            health = runtime.health
        # Others may publish as soon as the wait ends. Only an absent broker is not waited for.
        return lambda: (
            health
            and health.wait_until(
                lambda: not any(map(health.is_starting, keys)), Deadline(_DECLARE_TIMEOUT)
            )
        )

    def undeclare(self, resolved: ResolvedQueue) -> list[Promise]:
        """Forget a queue that is to be deleted. The promises say when its channels are closed."""
        with self._runtime.lock:
            if self.registry.in_use(resolved.identity):
                raise ConfigError(
                    f"{resolved.queue.name!r} has a subscription in this bus, which would declare "
                    "it again. Unsubscribe first."
                )
            key = self.registry.declared.pop(resolved.identity, None)
            ended = [self._runtime.remove_subscription(key)] if key else []
            self.registry.forget(resolved.identity)
            return ended + self._global_dlq_updates

    def dedicated(self, address: object, verb: str) -> tuple[ResolvedQueue, ...]:
        """Resolve a `Queue` or a `Group`. `verb` names the call, for the error about any other."""
        if not isinstance(address, Queue | Group):
            hint = "An exchange is declared when it is used. " * isinstance(address, Exchange)
            raise ConfigError(f"{hint}{verb} takes a Queue or a Group, not {address!r}.")
        return self.locate(address, SubscribeOptions()).queues

    def locate(self, address: object, options: SubscribeOptions) -> ResolvedAddress:
        """Resolve an address to subscribe to. Raises `ConfigError`."""
        if address != GLOBAL_DLQ:
            return locate(address, options, self._runtime.brokers, self._runtime.name)
        if options.group or options.persist or options.limit or options.overflow:
            raise ConfigError(
                f"{GLOBAL_DLQ!r} takes dead letters from where they are kept already. "
                "Leave out group, persist, limit and overflow."
            )
        return ResolvedAddress((), (), GLOBAL_DLQ)

    def _choose_executor(
        self, handler: Callable[[Any], object], options: SubscribeOptions
    ) -> ExecutorFactory:
        executors.check_handler(handler, self._middleware)
        if options.processes:
            return executors.in_worker_processes(handler, self._middleware, self._publisher)
        return executors.in_this_process(handler, self._middleware, self.loops)

    def _decoding(self, resolved: ResolvedAddress, options: SubscribeOptions) -> Decoding:
        queues, own = resolved.queues, self._runtime.codec
        bare = not all(b.transport.carries_properties for one in queues for b in one.brokers)
        forced = None if options.codec is None else resolve(options.codec)
        if bare and (forced or own).wrap is None and any(len(one.brokers) > 1 for one in queues):
            raise ConfigError(
                "MQTT 3.1.1 carries no ids, so the copies from several brokers cannot be told "
                "apart. Use mqtt_version='5', or Bus(codec='cloudevents')."
            )
        assumed = own if bare and own.name not in ("json", "cloudevents") else None
        names = frozenset(one.queue.name for one in queues if one.queue.kind == "queue")
        return Decoding(resolved.patterns, forced, (own,), assumed, queues=names)

    def _consumers(self, key: str, queues: Sequence[ResolvedQueue]) -> Iterator[ConsumerSpec]:
        """A consumer for each queue on each broker, and one where the store keeps its retries."""
        for brokers, queue in queues:
            retries = None
            for broker in brokers:
                store, there = self._runtime.brokers.retry_queue(broker, queue)
                apart = store is not broker and queue.dedicated and queue.owned and queue.consume
                if apart and retries is None:
                    unbound = there._replace(bindings=(), limit=None, max_bytes=None)
                    retries = ConsumerSpec(f"{key}/{brokers[0].name}/kept", store.name, unbound)
                    yield retries
                yield ConsumerSpec(
                    f"{key}/{broker.name}", broker.name, queue, retries if apart else None
                )

    def _dead_letter_consumers(self, key: str) -> Iterator[ConsumerSpec]:
        consumers = {}
        for brokers, queue in self.registry.known.values():
            for store, there in (self._runtime.brokers.retry_queue(b, queue) for b in brokers):
                if queue.owned and store.transport.features.dead_letters:
                    own = f"{key}/{store.name}/{there.name}"
                    consumers[own] = ConsumerSpec(own, store.name, there._replace(dead=True))
        return iter(consumers.values())

    def _update_global_dlq(self) -> None:
        specs = [self._runtime.plan.subscriptions[key] for key in self._global_dlq]
        self._global_dlq_updates = [
            self._runtime.set_subscription(
                spec._replace(consumers=tuple(self._dead_letter_consumers(spec.key)))
            )
            for spec in specs
        ]

    def _free_name(self, label: str) -> str:
        name = label
        while name in self.controls:
            self._numbers[label] = number = self._numbers.get(label, 1) + 1
            name = f"{label}~{number}"
        if name == label:
            self._numbers.pop(label, None)
        return name

    def _cancel(
        self, name: str, control: SubscriptionControl, members: dict[Identity, int]
    ) -> Promise:
        if self._runtime.state is BusState.FORKED:
            return promises.resolved()
        with self._runtime.lock:
            if self.controls.get(name) is not control:
                return promises.resolved()
            del self.controls[name]
            self._global_dlq.discard(control.key)
            self._leave(members)
            gone = self._runtime.remove_subscription(control.key)
            if not control.dead_letters and not control.counters["in_flight"]:
                self.dead_letters.pop(name, None)
            return gone

    def _leave(self, members: dict[Identity, int]) -> None:
        for identity, member in members.items():
            self.registry.leave(identity, member)


def _tuned(
    resolved: ResolvedQueue, name: str, policy: Policy, workers: int, member: int | None
) -> ResolvedQueue:
    """The queue with what one subscription asks of it, checked. A transient one has no `member`."""
    queue = resolved.queue._replace(prefetch=largest_window(policy, workers))
    if member is None:
        queue = queue._replace(name=name)
    else:
        queue = queue._replace(member=member, delays=policy.parked_steps())
    if queue.prefetch > 65_535 and not resolved.brokers[0].in_process:
        raise ConfigError("On a broker, prefetch is at most 65,535.")
    (resolved := resolved._replace(queue=queue)).check()
    return resolved
