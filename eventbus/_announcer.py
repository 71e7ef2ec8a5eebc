"""Publishes a bus's changes of state as events, on the topics `$bus.#`."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from actors.health import ComponentState, Readiness, all_ready
from actors.model import TOPIC, Message, Outgoing
from actors.ports import UNBOUNDED
from actors.promise import Promise
from eventbus._codecs import resolve
from eventbus._executors.invoke import HandlerInvoker
from eventbus._runtime import waiting
from eventbus._runtime.brokers import SYSTEM
from eventbus._runtime.runtime import Runtime
from eventbus._status import Components, bridge_states


class Announcer:
    """Publishes changes of state on `$bus.#`, on the thread of the actor that made the change."""

    def __init__(self, runtime: Runtime, new_id: Callable[[], str]) -> None:
        self._runtime = runtime
        self._new_id = new_id
        self._lock = threading.RLock()
        self._up: set[str] = set()
        """The keys of the subscriptions that were last announced as up."""
        self._bridges: dict[tuple[str, str], tuple[bool, str]] = {}
        self._ready = False
        runtime.on_change.append(self._changed)
        runtime.on_stopped += self._up.clear, self._bridges.clear

    def follow(self, invoker: HandlerInvoker) -> None:
        """Announce when a subscription's breaker opens or closes."""
        invoker.announce_breaker = lambda name, text, opened: self._publish(
            f"breaker.{'open' if opened else 'closed'}", name, True, text
        )

    def _changed(self, component: ComponentState | None) -> None:
        runtime = self._runtime
        if (health := runtime.health) is None:
            return
        with self._lock:
            if component is not None:
                self._announce_component(component, health.components)
            if runtime.brokers.connectors and runtime.running:
                self._announce_bridges(health.components.copy())
            ready = runtime.running and all_ready(health.unready.copy().values())
            if ready != self._ready:
                self._ready = ready
                why = "ready" if ready else component.message if component else runtime.state
                self._publish("ready" if ready else "unready", None, ready, why)

    def _announce_component(self, component: ComponentState, components: Components) -> None:
        ready, message, specs = component.ready, component.message, self._runtime.plan.subscriptions
        if component.role == "Connection":
            if component.broker != SYSTEM:
                self._publish(
                    f"connection.{'up' if ready else 'down'}",
                    waiting.shown(component.key),
                    ready,
                    message,
                )
            return
        spec = specs.get(component.subscription or "")
        if spec is None or spec.kind != "handler":
            return
        if not ready:
            self._up.discard(spec.key)
            self._publish("subscription.down", spec.name, ready, message)
        elif spec.key not in self._up and not waiting.first_unready(
            waiting.subscription_keys(spec, components), components
        ):
            if len(self._up) > 2 * len(specs) + 100:
                self._up.intersection_update(specs)
            self._up.add(spec.key)
            self._publish("subscription.up", spec.name, ready, message)

    def _announce_bridges(self, components: Components) -> None:
        before = self._bridges.copy()
        self._bridges.clear()
        sections = bridge_states(self._runtime, components)
        for kind, section in zip(("connector", "forwarder"), sections, strict=True):
            for name, status in section.items():
                now = self._bridges[kind, name] = status.ready, status.message
                undecided = status.state in (Readiness.STARTING, Readiness.RESTARTING)
                if now != before.get((kind, name)) and not undecided:
                    self._publish(f"{kind}.{'up' if status.ready else 'down'}", name, *now)

    def _publish(self, topic: str, name: str | None, ready: bool, text: str) -> None:
        text = text.encode(errors="replace").decode()
        body, content_type = resolve("json").encode({"name": name, "ready": ready, "message": text})
        message = Message(f"$bus.{topic}", body, content_type, self._new_id(), time.time())
        outgoing = Outgoing(TOPIC, message._replace(persist=False), Promise())
        self._runtime.brokers.system.producer.put(outgoing, UNBOUNDED)
