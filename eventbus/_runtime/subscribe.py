"""From `subscribe`, `declare` and `delete` to changes in the Plan."""

from __future__ import annotations

import itertools
from collections import deque
from time import monotonic
from typing import TYPE_CHECKING, Any, Self

from actors import promise as promises
from actors.messages import WAKE
from actors.plan import ConsumerSpec, SubscriptionSpec
from actors.subscription.control import KEPT_LETTERS, SubscriptionControl
from actors.subscription.flow_control import widest
from eventbus import _executors
from eventbus import _validation as checks
from eventbus._addresses import GLOBAL_DLQ, Exchange, Group, Queue
from eventbus._codecs import resolve
from eventbus._context import in_handler
from eventbus._errors import Closed, ConfigError, raise_problems
from eventbus._executors.decode import Decoding, EventDecoder, data_type
from eventbus._executors.invoke import Invoker
from eventbus._options import MOST_WORKERS, Options
from eventbus._runtime.brokers import adapter
from eventbus._runtime.loops import LoopProvider
from eventbus._runtime.queues import Located, QueueRegistry, ResolvedQueue, locate
from eventbus._runtime.waiting import wait_ready
from eventbus._status import subscription_status

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

    from actors.model import Message
    from actors.plan import Policy
    from actors.promise import Promise
    from eventbus._codecs import Format
    from eventbus._executors.invoke import Answers
    from eventbus._runtime.lifecycle import Engine
    from eventbus._status import PartStatus

_DECLARE_TIMEOUT = 5.0


class Subscriber:
    """Safe from any thread."""

    def __init__(
        self,
        engine: Engine,
        name: str | None,
        codec: Format,
        middleware: Sequence[Callable[..., Any]],
    ) -> None:
        self._engine = engine
        self._name = name
        self._format = codec
        self._middleware = middleware
        self._keys = (f"${n}" for n in itertools.count(1))
        self._takers: dict[str, SubscriptionControl] = {}
        """The subscriptions to all dead letters."""
        self._numbers: dict[str, int] = {}
        self.loops = LoopProvider(engine)
        self.registry = QueueRegistry(self._registry_changed)
        self.controls: dict[str, SubscriptionControl] = {}
        self.letters: dict[str, deque[Message]] = {}
        """The dead letters of transient subscriptions, by name."""
        self.on_invoker: Callable[[Invoker], None] = lambda _: None
        """Told of each new handler, before its first call."""
        self.on_registry_change: Callable[[], None] = lambda: None

    def subscribe(
        self,
        address: object,
        handler: Callable[[Any], object],
        options: Options,
        answers: Answers | None,
        make_executor: _executors.ExecutorFactory | None = None,
    ) -> Subscription:
        """See `Bus.subscribe`. `make_executor` is for a caller that runs the handler in its own
        way.
        """
        engine, problems = self._engine, options.problems()
        engine.check_open()
        if not callable(handler):
            problems.append(f"The handler must be a function of the event, and is {handler!r}.")
        takes_dead = address == GLOBAL_DLQ
        try:
            located = self._locate(address, options)
        except ConfigError as error:
            raise ConfigError(*error.problems, *problems) from None
        raise_problems(problems)
        make_executor = make_executor or _executors.choose(
            handler, options, self._middleware, self.loops
        )
        wanted = data_type(handler, batch=options.batch is not None)
        decoding = self._decoding(located, options)
        decoder = EventDecoder(decoding._replace(data_type=wanted, lenient=takes_dead))

        def invoker(name: str) -> Invoker:
            replies = None if takes_dead else answers
            made = Invoker(
                name, handler, options, decoder, self._middleware, replies, make_executor
            )
            self.on_invoker(made)
            return made

        with engine.lock:
            engine.check_open()
            resolved_queues = [
                self.registry.agreed(resolved, subscribing=True)
                for resolved in located.resolved_queues
            ]
            policy = options.policy(
                dedupe=any(len(resolved.brokers) > 1 for resolved in resolved_queues),
                remote=takes_dead or any(p.brokers[0].buffer is not None for p in resolved_queues),
                limit=min((p.queue.limit for p in resolved_queues if p.queue.limit), default=None),
            )
            return self.attach(
                located.label, resolved_queues, policy, options, invoker, takes_dead=takes_dead
            )

    def attach(
        self,
        label: str,
        resolved_queues: Sequence[ResolvedQueue],
        policy: Policy,
        options: Options,
        handler: Callable[[str], Any],
        *,
        takes_dead: bool = False,
    ) -> Subscription:
        """Put a subscription in the Plan, given its `Handler` by name. Hold the engine's lock."""
        name, key = self._free_name(label), next(self._keys)
        shared = [resolved for resolved in resolved_queues if resolved.queue.dedicated]
        if options.persist and any(self._is_implied(resolved, options) for resolved in shared):
            raise ConfigError(
                f"This bus has a subscription with persist=True to {label!r} already, and the two "
                "would share its events. Give each its own group=."
            )
        members = {resolved.identity: self.registry.join(resolved.identity) for resolved in shared}
        try:
            tuned = [
                self._tuned(p, name, policy, options, members.get(p.identity))
                for p in resolved_queues
            ]
            control = SubscriptionControl(key, name, policy, handler(name), options.workers)
        except BaseException:
            self._leave(members)
            raise
        self.controls[name] = control
        if not shared:
            control.letters = self.letters.setdefault(name, deque(maxlen=KEPT_LETTERS))
        if takes_dead:
            self._takers[key] = control
        consumers = self._dead_consumers(key) if takes_dead else self._consumers(key, tuned)
        self._engine.listen(SubscriptionSpec(key, tuple(consumers), control))
        for resolved in shared:
            self.registry.note(resolved)
        return Subscription(self._engine, control, lambda: self._cancel(control, members))

    def declare(self, addresses: Sequence[object]) -> None:
        """See `Bus.declare`."""
        self.begin_declaring(addresses)()

    def begin_declaring(self, addresses: Sequence[object]) -> Callable[[], object]:
        """Change the Plan at once. What it returns waits for the brokers."""
        engine, keys = self._engine, []
        engine.check_open()
        resolved_queues = [
            resolved for address in addresses for resolved in self.dedicated(address, "declare")
        ]
        with engine.lock:
            for given in resolved_queues:
                resolved = self.registry.agreed(given, subscribing=False)
                quiet = resolved._replace(queue=resolved.queue._replace(consume=False))
                self._check(quiet)
                if resolved.identity not in self.registry.declared:
                    key = self.registry.declared[resolved.identity] = next(self._keys)
                    consumers = tuple(self._consumers(key, [quiet]))
                    engine.listen(SubscriptionSpec(key, consumers, None))
                    self.registry.note(resolved)
                    keys += [consumer.key for consumer in consumers]
            runtime = engine.runtime
        if runtime is None:
            return lambda: None
        # Others may publish as soon as the wait ends. Only an absent broker is not waited for.
        unready = runtime.health.unready
        return lambda: runtime.wait_until(
            lambda: not any(k in unready and unready[k].message == "starting" for k in keys),
            monotonic() + _DECLARE_TIMEOUT,
        )

    def dedicated(self, address: object, verb: str) -> tuple[ResolvedQueue, ...]:
        """The places of a `Queue` or a `Group`."""
        if not isinstance(address, Queue | Group):
            hint = "An exchange is declared when it is used. " * isinstance(address, Exchange)
            raise ConfigError(f"{hint}{verb} takes a Queue or a Group, not {address!r}.")
        return locate(address, Options(), self._engine.brokers, self._name).resolved_queues

    def retire(self, resolved: ResolvedQueue) -> list[Promise]:
        """Stop declaring a place that is to be deleted. The promises say when its channels are
        over.
        """
        with self._engine.lock:
            if self.registry.in_use(resolved.identity):
                raise ConfigError(
                    f"{resolved.queue.name!r} has a subscription in this bus, which would declare "
                    "it again. Unsubscribe first."
                )
            key = self.registry.declared.pop(resolved.identity, None)
            ended = [self._engine.unlisten(key)] if key else []
            self.registry.known.pop(resolved.identity, None)
            self.on_registry_change()
            return [promise for promise in ended + self._refresh_takers() if promise is not None]

    def know(self, resolved: ResolvedQueue) -> ResolvedQueue:
        """A queue that is published to, with the limits that this bus has given it."""
        if self._engine.state == "forked":
            return resolved
        with self._engine.lock:
            resolved = self.registry.agreed(resolved, subscribing=False)
            self.registry.note(resolved)
            return resolved

    def _locate(self, address: object, options: Options) -> Located:
        if address != GLOBAL_DLQ:
            return locate(address, options, self._engine.brokers, self._name)
        if options.group or options.persist or options.limit or options.overflow:
            raise ConfigError(
                f"{GLOBAL_DLQ!r} takes dead letters from where they are kept already. "
                "Leave out group, persist, limit and overflow."
            )
        return Located((), (), GLOBAL_DLQ)

    def _decoding(self, located: Located, options: Options) -> Decoding:
        brokers = [broker for resolved in located.resolved_queues for broker in resolved.brokers]
        bare = not all(adapter(broker).carries_properties for broker in brokers)
        own, forced = self._format, None if options.codec is None else resolve(options.codec)
        if (
            bare
            and (forced or own).wrap is None
            and any(len(p.brokers) > 1 for p in located.resolved_queues)
        ):
            raise ConfigError(
                "MQTT 3.1.1 carries no ids, so the copies from several brokers cannot be told "
                "apart. Use mqtt_version='5', or Bus(codec='cloudevents')."
            )
        assumed = own if bare and own.name not in ("json", "cloudevents") else None
        queues = frozenset(p.queue.name for p in located.resolved_queues if p.queue.kind == "queue")
        return Decoding(located.patterns, forced, (own,), assumed, queues=queues)

    def _is_implied(self, resolved: ResolvedQueue, options: Options) -> bool:
        named = options.group is not None or resolved.queue.kind == "queue"
        return not named and self.registry.in_use(resolved.identity)

    def _tuned(
        self,
        resolved: ResolvedQueue,
        name: str,
        policy: Policy,
        options: Options,
        member: int | None,
    ) -> ResolvedQueue:
        queue = resolved.queue._replace(prefetch=widest(policy, options.workers))
        if member is None:
            queue = queue._replace(name=name if queue.kind == "transient" else queue.name)
        else:
            queue = queue._replace(member=member, delays=policy.parked_steps())
        if queue.prefetch > 65_535 and resolved.brokers[0].buffer is not None:
            raise ConfigError("On a broker, prefetch is at most 65,535.")
        self._check(resolved := resolved._replace(queue=queue))
        return resolved

    def _check(self, resolved: ResolvedQueue) -> None:
        raise_problems(
            p for broker in resolved.brokers for p in adapter(broker).queue_problems(resolved.queue)
        )

    def _consumers(
        self, key: str, resolved_queues: Sequence[ResolvedQueue]
    ) -> Iterator[ConsumerSpec]:
        for brokers, queue in resolved_queues:
            kept = None
            for broker in brokers:
                retry_store, there = self._engine.brokers.kept(broker, queue)
                apart = (
                    retry_store is not broker and queue.dedicated and queue.owned and queue.consume
                )
                if apart and kept is None:
                    only_copies = there._replace(bindings=(), limit=None, max_bytes=None)
                    kept = ConsumerSpec(
                        f"{key}/{brokers[0].name}/kept", retry_store.name, only_copies
                    )
                    yield kept
                yield ConsumerSpec(
                    f"{key}/{broker.name}", broker.name, queue, kept if apart else None
                )

    def _dead_consumers(self, key: str) -> Iterator[ConsumerSpec]:
        consumers = {}
        for brokers, queue in self.registry.known.values():
            for broker, there in (self._engine.brokers.kept(one, queue) for one in brokers):
                if queue.owned and broker.transport.features.dead_letters:
                    consumer_key = f"{key}/{broker.name}/{there.name}"
                    consumers[consumer_key] = ConsumerSpec(
                        consumer_key, broker.name, there._replace(dead=True)
                    )
        return iter(consumers.values())

    def _registry_changed(self) -> None:
        self.on_registry_change()
        self._refresh_takers()

    def _refresh_takers(self) -> list[Promise | None]:
        return [
            self._engine.listen(SubscriptionSpec(key, tuple(self._dead_consumers(key)), control))
            for key, control in self._takers.items()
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
        self, control: SubscriptionControl, members: dict[tuple[str, str], int]
    ) -> Promise | None:
        if self._engine.state == "forked":
            return None
        with self._engine.lock:
            if self.controls.get(control.name) is not control:
                return None
            del self.controls[control.name]
            self._takers.pop(control.key, None)
            self._leave(members)
            gone = self._engine.unlisten(control.key)
            if not control.letters and not control.component.counters["in_flight"]:
                self.letters.pop(control.name, None)
            return gone

    def _leave(self, members: dict[tuple[str, str], int]) -> None:
        for identity, member in members.items():
            self.registry.leave(identity, member)


_TIMEOUT = 5.0


class Subscription:
    """A handle on one subscription. Safe from any thread; as a context manager, it unsubscribes."""

    def __init__(
        self,
        engine: Engine,
        control: SubscriptionControl,
        cancel: Callable[[], promises.Promise | None],
    ) -> None:
        self._engine = engine
        self._control = control
        self._cancel = cancel

    @property
    def name(self) -> str:
        """Its name in `status()` and, if it is transient, for `dead_letters`."""
        return self._control.name

    def wait_ready(self, timeout: float | None = None) -> None:
        """Until it receives on every broker. Raises `NotReady`, naming the cause."""
        wait_ready(
            self._engine, timeout, lambda _: self._status().ready, lambda: self._status().message
        )

    def pause(self) -> None:
        """Start no more handler calls. Events wait in the queue."""
        self._own_control().pause(True)

    def resume(self) -> None:
        """Undo `pause`."""
        self._own_control().pause(False)

    def resize(self, workers: int) -> None:
        """Change how many handlers run at once. Running calls finish."""
        raise_problems(checks.whole("workers", workers, MOST_WORKERS))
        self._own_control().workers = workers
        self._control.send(WAKE)

    def unsubscribe(self) -> None:
        """No handler call starts after this. A dedicated queue stays, with its events.

        Outside a handler, it waits up to 5 s for running calls to finish and be settled.
        """
        gone = self._cancel()
        if gone is not None and not in_handler():
            promises.wait(gone, _TIMEOUT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.unsubscribe()

    def __repr__(self) -> str:
        return f"<Subscription {self.name!r}>"

    def _own_control(self) -> SubscriptionControl:
        if self._engine.state == "forked":
            self._engine.check_open()
        return self._control

    def _status(self) -> PartStatus:
        runtime = self._engine.runtime
        subscription = self._engine.plan.subscriptions.get(self._control.key)
        if subscription is None:
            raise Closed(f"{self.name!r} was unsubscribed. Subscribe again.")
        return subscription_status(subscription, runtime.health.components if runtime else {}, None)
