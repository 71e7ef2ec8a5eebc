"""From `subscribe`, `declare` and `delete` to changes in the Plan."""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

from actors import promise as promises
from actors.log import DEFERRED
from actors.model import Message, QueueSpec
from actors.plan import ConsumerSpec, CrashLogSpec, Policy, SubscriptionSpec
from actors.promise import Deadline, Promise
from actors.subscription.control import KEPT_LETTERS, InvokerPort, Lease, SubscriptionControl
from actors.subscription.flow_control import largest_window
from actors.supervision._threads import Thread
from eventbus import _executors as executors
from eventbus import _validation as checks
from eventbus._addresses import GLOBAL_DLQ, Exchange, Group, Queue, without_classes
from eventbus._codecs import resolve
from eventbus._context import RelayingBus, check_may_wait_for
from eventbus._errors import ConfigError, raise_problems
from eventbus._executors.annotations import function_of
from eventbus._executors.decode import Decoding
from eventbus._executors.handlers import (
    Composite,
    WeakHandler,
    check_handler,
    fit,
    functions_of,
    on_dead_problems,
)
from eventbus._executors.invoke import ExecutorFactory, HandlerInvoker, OnceInvoker, Replier
from eventbus._executors.loop import LoopProvider
from eventbus._executors.middleware import Function
from eventbus._options import Middleware, OnDead, SubscribeOptions
from eventbus._runtime import host
from eventbus._runtime.publish import NO_DATABASE
from eventbus._runtime.queues import Identity, QueueRegistry, ResolvedAddress, ResolvedQueue, locate
from eventbus._runtime.runtime import BusState, Runtime
from eventbus._runtime.subscription import SubscribeCall, Subscription

log = logging.getLogger("eventbus")

_DECLARE_TIMEOUT = 5.0


class HandlerDefaults(NamedTuple):
    """What a bus gives all its handlers."""

    bus: object
    middleware: Sequence[Middleware]
    on_dead: OnDead | None


class Subscriber:
    """Checks subscriptions and declarations, and puts their specs in the Plan. Thread-safe."""

    def __init__(
        self,
        runtime: Runtime,
        registry: QueueRegistry,
        publisher: RelayingBus,
        defaults: HandlerDefaults,
    ) -> None:
        self.defaults = defaults
        self.registry = registry
        self.loops = LoopProvider(runtime.started)
        self.controls: dict[str, SubscriptionControl] = {}
        """The controls of the application's subscriptions and forwarders, by name."""
        self.subscribed: dict[str, SubscribeCall] = {}
        """The subscriptions that have a handler, by name."""
        self.declared: dict[Identity, Queue | Group] = {}
        """The addresses that `declare` was given."""
        self.dead_letters: dict[str, deque[Message]] = {}
        """The dead letters of transient subscriptions, by name."""
        self.inbox: Callable[[str, Function, SubscribeOptions], Middleware] | None = None
        """With a database, makes the layer that calls a group's handler in a transaction."""
        self.on_invoker: list[Callable[[HandlerInvoker], None]] = []
        """Called with the invoker of each new handler, before its first call."""
        self._runtime = runtime
        self._publisher = publisher
        self._keys = (f"${n}" for n in itertools.count(1))
        self._global_dlq: set[str] = set()
        """The keys of the subscriptions to all dead letters."""
        self._global_dlq_updates: list[Promise] = []
        """The promises of the last change to the consumers of those subscriptions."""
        self._numbers: dict[str, int] = {}
        self._unfinished: list[tuple[str, Lease]] = []
        """The leases of ended subscriptions whose calls may still run, each with its label."""
        registry.on_change.append(self._update_global_dlq)
        runtime.on_stopped.append(self.loops.close)
        runtime.on_starting.append(self.loops.forget_closed)

    def subscribe(
        self,
        address: object,
        handler: Function,
        options: SubscribeOptions,
        replier: Replier | None = None,
        make_executor: ExecutorFactory | None = None,
    ) -> Subscription:
        """Check and add a subscription. `make_executor` is for a caller that makes the calls."""
        runtime, dead = self._runtime, address == GLOBAL_DLQ
        runtime.check_open()
        resolved = self._checked(address, handler, options)
        if options.on_dead is None:
            options = replace(options, on_dead=self.defaults.on_dead)
        decoding = self._decoding(resolved, options)._replace(lenient=dead)
        layers = *self.defaults.middleware, *options.middleware
        if options.transaction is not None and self.inbox is not None:
            check_handler(handler, layers)
            layers = *layers, self.inbox(resolved.label, handler, options)
        decoder, called, layers = fit(address, handler, decoding, layers, batch=bool(options.batch))
        if options.weak:
            handler = called = WeakHandler.of(handler)
        factory = make_executor or self._choose_executor(called, layers, options)
        settings = decoder, options, factory, None if dead else replier, self.defaults.bus

        with runtime.lock:
            runtime.check_open()
            queues = [
                self.registry.merge_with_known(one, subscribing=True) for one in resolved.queues
            ]
            policy = options.policy(
                dedupe=any(len(one.brokers) > 1 for one in queues),
                remote=dead or not all(one.brokers[0].in_process for one in queues),
                limit=min((one.queue.limit for one in queues if one.queue.limit), default=None),
                partitioned=any(one.queue.partitions for one in queues),
            )._replace(pulled=make_executor is not None)
            make = partial(self._invoker, OnceInvoker if options.once else HandlerInvoker, settings)
            subscription = self.attach("handler", resolved.label, queues, policy, options, make)
            if make_executor is None:
                groups = frozenset(one.identity for one in queues if one.queue.kind == "group")
                self._note(SubscribeCall(address, handler, options, subscription, groups))
            return subscription

    def attach(
        self,
        kind: Literal["handler", "forwarder", "outbox"],
        label: str,
        queues: Sequence[ResolvedQueue],
        policy: Policy,
        options: SubscribeOptions,
        make_handler: Callable[[str], InvokerPort],
    ) -> Subscription:
        """Add a subscription to the Plan. Hold the lock.

        With no `queues`, it is a subscription to all dead letters.
        """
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
            configured = [
                _configured(q, name, policy, options.workers, members.get(q.identity))
                for q in queues
            ]
            consumers = (
                self._consumers(key, configured) if queues else self._dead_letter_consumers(key)
            )
            spec = SubscriptionSpec(key, kind, tuple(consumers), name, policy)
            spec = spec._replace(crash_log=self._crash_log(spec))
            control = SubscriptionControl(spec, make_handler(name), options.workers)
        except BaseException:
            self._leave(members)
            raise
        self.controls[name] = control
        letters = None if shared else self.dead_letters.setdefault(name, deque(maxlen=KEPT_LETTERS))
        control.inherit([lease for own, lease in self._unfinished if own == label], letters)
        if not queues:
            self._global_dlq.add(key)
        self._runtime.set_subscription(spec, control)
        for one in shared:
            self.registry.note(one)
        cancel = partial(self._cancel, name, label, control, members)
        return Subscription(self._runtime, name, control, cancel)

    def unbound(self, label: str) -> ResolvedAddress:
        """The address of a transient queue on the bus's own brokers, for use with `rebind`."""
        queue = ResolvedQueue(self._runtime.brokers.main, QueueSpec("transient", label))
        return ResolvedAddress((queue,), (), label)

    def rebind(self, subscription: Subscription, patterns: Iterable[str]) -> Callable[[], object]:
        """Give a subscription to an `unbound` address these dotted patterns, and no others.

        The function that it returns waits until later publishes will find the queue so bound.
        """
        if self._runtime.state is BusState.FORKED:
            return lambda: None
        done = self._runtime.rebind(subscription._control.key, tuple(patterns))
        return partial(promises.wait, done, _DECLARE_TIMEOUT)

    def declare(self, addresses: Sequence[Queue | Group]) -> Callable[[], object]:
        """Put declarations in the Plan. The function that it returns waits for the brokers."""
        runtime, keys = self._runtime, []
        runtime.check_open()
        queues = [(a, one) for a in addresses for one in self.dedicated(a, "declare")]
        with runtime.lock:
            for address, given in queues:
                resolved = self.registry.merge_with_known(given, subscribing=False)
                unconsumed = resolved._replace(queue=resolved.queue._replace(consume=False))
                unconsumed.check()
                if resolved.identity not in self.registry.declared:
                    key = self.registry.declared[resolved.identity] = next(self._keys)
                    consumers = tuple(self._consumers(key, [unconsumed]))
                    runtime.set_subscription(SubscriptionSpec(key, "declaration", consumers))
                    self.registry.note(resolved)
                    self.declared[resolved.identity] = address
                    keys += [consumer.key for consumer in consumers]
            health = runtime.health
        brokers = [broker for _, one in queues for broker in one.brokers]
        if checks.caught(partial(check_may_wait_for, brokers, "declare")):
            return lambda: None  # They are declared once the caller's transaction has ended.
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
            self.declared.pop(resolved.identity, None)
            return ended + self._global_dlq_updates

    def dedicated(self, address: object, verb: str) -> tuple[ResolvedQueue, ...]:
        """Resolve a `Queue` or a `Group`. `verb` names the call, for the error about any other."""
        if not isinstance(address, Queue | Group):
            hint = "An exchange is declared when it is used. " * isinstance(address, Exchange)
            raise ConfigError(f"{hint}{verb} takes a Queue or a Group, not {address!r}.")
        return self.locate(address, SubscribeOptions()).queues

    def locate(self, address: object, options: SubscribeOptions) -> ResolvedAddress:
        """Resolve an address to subscribe to. Raises `ConfigError`."""
        if isinstance(address, ResolvedAddress):
            return address
        if address != GLOBAL_DLQ:
            return locate(
                without_classes(address)[0], options, self._runtime.brokers, self._runtime.name
            )
        if (
            options.group
            or options.persist
            or options.limit
            or options.overflow
            or options.partitions
        ):
            raise ConfigError(
                f"{GLOBAL_DLQ!r} takes dead letters from where they are kept already. "
                "Leave out group, persist, limit and overflow, and partitions."
            )
        return ResolvedAddress((), (), GLOBAL_DLQ)

    def _checked(
        self, address: object, handler: Function, options: SubscribeOptions
    ) -> ResolvedAddress:
        """Resolve an address, and check it with the handler and options, in one `ConfigError`."""
        problems = options.problems() + on_dead_problems(options.on_dead)
        if options.processes:
            problems += host.needs_unix("processes=True", "Use threads, or run under WSL.")
        if not callable(handler):
            problems += checks.caught(partial(check_handler, handler, ()))
        try:
            resolved = self.locate(address, options)
        except ConfigError as error:
            raise ConfigError(*error.problems, *problems) from None
        if not resolved.queues or resolved.queues[0].queue.dedicated:
            problems += [
                f"{name}=True is for transient and inline subscriptions, and {resolved.label!r} "
                "would go on collecting events. Leave it out, and call unsubscribe."
                for name in ("once", "weak")
                if getattr(options, name)
            ]
        if options.transaction is not None and self.inbox is None:
            problems.append(NO_DATABASE)
        if options.transaction is not None and not any(q.queue.dedicated for q in resolved.queues):
            problems.append(
                "transaction= remembers what a group has handled. Give group=, or a Queue."
            )
        if isinstance(handler, Composite) and len(resolved.queues) > 1:
            problems.append(
                f"The router's group {resolved.label!r} is one queue, and its handlers' addresses "
                "are on different connectors. Use a router for each."
            )
        raise_problems(problems)
        return resolved

    def _choose_executor(
        self, handler: Function, layers: Sequence[Middleware], options: SubscribeOptions
    ) -> ExecutorFactory:
        if options.processes:
            if type(count := options.processes) is int and count > options.workers:
                text = "processes=%d counts as True. For that many processes, give workers=%d too."
                log.warning(text, count, count)
            initializer = options.initializer
            return executors.in_worker_processes(handler, layers, initializer, self._publisher)
        return executors.in_this_process(handler, layers, self.loops)

    def _invoker(
        self, kind: type[HandlerInvoker], settings: tuple[Any, ...], name: str
    ) -> HandlerInvoker:
        invoker = kind(name, *settings)
        if (on_dead := invoker.options.on_dead) is not None:
            from eventbus._executors.on_dead import DeadLetterCaller

            invoker.notify_dead = DeadLetterCaller(on_dead, invoker, self.loops)
        if isinstance(invoker, OnceInvoker):
            invoker.unsubscribe = partial(self._auto_unsubscribe, name, invoker)
        for callback in self.on_invoker:
            callback(invoker)
        return invoker

    def _note(self, new: SubscribeCall) -> None:
        """Record a subscription, and warn if another handler has its group. Hold the lock."""
        name, control = new.subscription.name, new.subscription._control
        for other in self.subscribed.values() if new.groups else ():
            if new.groups & other.groups and _code_of(new.handler) != _code_of(other.handler):
                log.warning(
                    "The subscriptions %r and %r have different handlers, and share the events of "
                    "one group: each event reaches only one of them. To have both get every "
                    "event, give each its own group, or put them on one Router with that group.",
                    *(other.subscription.name, name),
                    extra=DEFERRED,
                )
                break
        self.subscribed[name] = new
        if isinstance(new.handler, WeakHandler):
            end = partial(self._auto_unsubscribe, name, control.invoker)
            new.handler.on_collected = lambda: Thread(
                target=end, name="eventbus-unsubscribe", daemon=True
            ).start()

    def _auto_unsubscribe(self, name: str, handler: InvokerPort) -> None:
        with self._runtime.lock:  # `subscribe` may have yet to return.
            if (one := self.subscribed.get(name)) and one.subscription._control.invoker is handler:
                one.subscription._cancel()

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

    def _crash_log(self, spec: SubscriptionSpec) -> CrashLogSpec | None:
        """Where a subscription's crashes are counted, if anywhere. Raises `ConfigError`."""
        if spec.policy.max_crashes is None:
            return None
        brokers, stored = self._runtime.resources.brokers, self._runtime.brokers.stored
        candidates = [
            one
            for one in spec.consumers
            if stored or (one.queue.owned and brokers[one.broker].transport.crash_log())
        ]
        if not candidates and spec.policy.remote and spec.policy.crash_log_required:
            raise ConfigError(
                f"max_crashes needs a place for its counts, and {spec.name!r} has none on its "
                "broker. Use Bus(store=...), or leave out max_crashes."
            )
        # Other queues hand out nothing again after a crash, or hold dead letters already.
        counted = (one for one in candidates if one.queue.dedicated and not one.queue.dead)
        return next((CrashLogSpec(one.broker, one.queue.name) for one in counted), None)

    def _dead_letter_consumers(self, key: str) -> Iterator[ConsumerSpec]:
        consumers = {}
        for brokers, queue in self.registry.known.values():
            for store, there in (self._runtime.brokers.retry_queue(b, queue) for b in brokers):
                if queue.owned and store.transport.features.dead_letters:
                    own = f"{key}/{store.name}/{there.name}"
                    consumers[own] = ConsumerSpec(
                        own, store.name, there._replace(dead=True, partitions=None)
                    )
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
        self, name: str, label: str, control: SubscriptionControl, members: dict[Identity, int]
    ) -> Promise:
        if self._runtime.state is BusState.FORKED:
            return promises.resolved()
        with self._runtime.lock:
            if self.controls.get(name) is not control:
                return promises.resolved()
            del self.controls[name]
            self.subscribed.pop(name, None)
            self._global_dlq.discard(control.key)
            self._leave(members)
            gone = self._runtime.remove_subscription(control.key)
            self._unfinished = [entry for entry in self._unfinished if entry[1].unfinished]
            self._unfinished += [(label, lease) for lease in control.leases.copy().values()]
            if not control.dead_letters and not control.counters["in_flight"]:
                self.dead_letters.pop(name, None)
            return gone

    def _leave(self, members: dict[Identity, int]) -> None:
        for identity, member in members.items():
            self.registry.leave(identity, member)


def _code_of(handler: Function) -> list[object]:
    """Identify a handler by its code, which closures, partials and bound methods share."""
    functions = map(function_of, functions_of(handler))
    return [id(getattr(one, "__code__", type(one))) for one in functions]


def _configured(
    resolved: ResolvedQueue, name: str, policy: Policy, workers: int, member: int | None
) -> ResolvedQueue:
    """Apply one subscription's settings to a queue, and check it. `member` is None if transient."""
    queue = resolved.queue._replace(prefetch=largest_window(policy, workers))
    if member is None:
        queue = queue._replace(name=name)
    else:
        queue = queue._replace(member=member, delays=policy.parked_steps())
    if queue.prefetch > 65_535 and not resolved.brokers[0].in_process:
        raise ConfigError("On a broker, prefetch is at most 65,535.")
    (resolved := resolved._replace(queue=queue)).check()
    return resolved
