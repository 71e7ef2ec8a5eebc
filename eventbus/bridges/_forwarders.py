"""The forwarders of one bus: each is a subscription, which rests while its target is away."""

from __future__ import annotations

import logging
import threading
import zlib
from typing import NamedTuple

from actors.health import ComponentState
from actors.promise import Promise, resolve, when_resolved
from actors.subscription.control import SubscriptionControl
from eventbus._options import SubscribeOptions
from eventbus._runtime import Core
from eventbus._runtime.runtime import BusState
from eventbus._runtime.subscribe import Subscription
from eventbus.bridges import Forwarder
from eventbus.bridges._relay import Relay
from eventbus.bridges._rules import Way

log = logging.getLogger("eventbus")

_SHEDS = 11
"""Each takes a tenth of the most that an outbox holds."""


class Running(NamedTuple):
    """A forwarder that is in the Plan."""

    forwarder: Forwarder
    relay: Relay
    subscription: Subscription

    @property
    def control(self) -> SubscriptionControl:
        """Its subscription's."""
        return self.subscription._control


class Forwarders:
    """`add` and `remove` need the runtime's lock."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._runtime = runtime = core.runtime
        self._lock = threading.RLock()
        self.running: dict[str, Running] = {}
        self._leaving: list[Running] = []
        runtime.on_change.insert(0, self._changed)  # Before the change is announced.
        runtime.on_starting.append(self._renew)
        runtime.on_stopping.append(self._disown)
        runtime.on_stopped.append(self._follow_targets)

    def add(self, forwarder: Forwarder, way: Way) -> None:
        """Start one."""
        runtime, subscriber = self._runtime, self._core.subscriber
        name = forwarder.name
        if way.queue is not None and forwarder.direction == "in":
            self._core.publisher.know(way.queue)
        relay = Relay(name, forwarder._connector, way, self._mark(forwarder), runtime.confirm_all)
        subscription = subscriber.attach(
            "forwarder",
            f"forwarder {name}",
            [way.source],
            relay.policy,
            SubscribeOptions(),
            lambda _: relay,
        )
        self.running[name] = Running(forwarder, relay, subscription)
        self._follow_targets()

    def remove(self, name: str) -> Promise:
        """End one. The promise says when its copies are answered and the rest is given back."""
        one = self.running.pop(name)
        resolve(one.relay.disowned)
        gone = one.subscription._cancel()
        self._leaving.append(one)
        when_resolved(gone, lambda: self._leaving.remove(one))
        self._follow_targets()
        return gone

    def _changed(self, component: ComponentState | None) -> None:
        if (self.running or self._leaving) and (component is None or component.broker is not None):
            self._follow_targets()

    def _renew(self) -> None:
        for one in self.running.values():
            one.relay.disowned = Promise()

    def _disown(self) -> None:
        for one in list(self.running.values()):
            resolve(one.relay.disowned)

    def _follow_targets(self) -> None:
        with self._lock:
            for one in list(self.running.values()):
                away = self._is_cut_off(one)
                if away != one.control.paused:
                    one.control.pause(away)
                if away and self._runtime.state is BusState.STOPPING:
                    self._give_up_waiting(one)
            for one in filter(self._is_cut_off, self._leaving.copy()):
                self._withdraw(one)

    def _is_cut_off(self, one: Running) -> bool:
        health, targets = self._runtime.health, one.relay.targets
        if health is None:
            return False
        outbound = (health.unready.get(f"{name}/out") for name in targets)
        away = sum(component is not None and not component.starting for component in outbound)
        return away > 0 if self._runtime.confirm_all else away == len(targets)

    def _give_up_waiting(self, one: Running) -> None:
        brokers = self._runtime.brokers
        in_memory = brokers.main == (brokers.local,) and not brokers.stored
        if in_memory and not one.control.closing:
            log.warning(
                "Forwarder %r stops while its connector is away. What waits in %r is only in "
                "memory; with a store it would outlive the process.",
                *(one.forwarder.name, one.forwarder.local.name),
            )
        one.control.close()
        self._withdraw(one)

    def _withdraw(self, one: Running) -> None:
        """Take back the copies that wait for an absent broker. The source has their originals."""
        resolve(one.relay.disowned)
        for name in one.relay.targets:
            if (broker := self._runtime.client(name)) is not None:
                for _ in range(_SHEDS):
                    broker.producer.shed()

    def _mark(self, forwarder: Forwarder) -> str:
        """Its name in paths: the same after a restart, and another where one file serves twice."""
        from socket import gethostname

        brokers = self._runtime.brokers
        names = [
            *(broker.name for broker in brokers.main if not broker.in_process),
            forwarder._connector,
        ]
        where = [
            gethostname(),
            self._runtime.name,
            *(brokers.settings[name]._label for name in names),
        ]
        what = [forwarder.local.name, forwarder._rest, forwarder.direction]
        return f"{forwarder.name}@{zlib.crc32(ascii(where + what).encode()):08x}"
