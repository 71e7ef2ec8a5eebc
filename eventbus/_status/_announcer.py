"""Publishes changes of state on the topics `$bus.#`."""

from __future__ import annotations

import threading
import time
from typing import TYPE_CHECKING

from actors.ports import UNBOUNDED
from actors.promise import Promise
from actors.values import TOPIC, Message, Outgoing
from eventbus._codecs import resolve
from eventbus._status._picture import (
    all_ready,
    bridges_status,
    forwarding,
    shown,
    subscription_status,
)

if TYPE_CHECKING:
    from collections.abc import Callable

    from actors.health import ComponentState
    from eventbus._life._engine import Engine


class Announcer:
    """Runs on the thread of whichever actor made the change, and never blocks it for long."""

    def __init__(self, engine: Engine, new_id: Callable[[], str]) -> None:
        self._engine = engine
        self._new_id = new_id
        self._lock = threading.RLock()
        self._up: set[str] = set()
        self._bridges: dict[tuple[str, str], tuple[bool, str]] = {}
        self._ready = False
        engine.on_change = self._changed
        engine.on_stopped += self._up.clear, self._bridges.clear

    def _changed(self, component: ComponentState | None) -> None:
        engine = self._engine
        if (runtime := engine.runtime) is None:
            return
        with self._lock:
            if (
                component is not None
                and component.role == "Connection"
                and component.broker != "$bus"
            ):
                self._say(
                    f"connection.{'up' if component.ready else 'down'}",
                    shown(component.key),
                    component,
                )
            elif component is not None and (
                one := engine.plan.subscriptions.get(_owner(component))
            ):
                ready = (
                    component.ready
                    and subscription_status(one, runtime.health.components, None).ready
                )
                if one.control and not forwarding(one) and (not ready or one.key not in self._up):
                    self._subscription(one.key, one.control.name, ready, component)
            if engine.brokers.connectors and engine.running:
                self._tell_of_bridges(runtime.health.components.copy())
            ready = engine.running and all_ready(runtime.health.unready.copy().values())
            if ready != self._ready:
                self._ready = ready
                why = "ready" if ready else component.message if component else engine.state
                self._publish("ready" if ready else "unready", None, ready, why)

    def _subscription(self, key: str, name: str, ready: bool, component: ComponentState) -> None:
        if ready:
            if len(self._up) > 2 * len(self._engine.plan.subscriptions) + 100:
                self._up.intersection_update(self._engine.plan.subscriptions)
            self._up.add(key)
            self._say("subscription.up", name, component)
        elif not component.ready:
            self._up.discard(key)
            self._say("subscription.down", name, component)

    def _tell_of_bridges(self, components: dict[str, ComponentState]) -> None:
        told = self._bridges.copy()
        self._bridges.clear()
        sections = bridges_status(self._engine, components, None)
        for kind, section in zip(("connector", "forwarder"), sections, strict=True):
            for name, status in section.items():
                state = self._bridges[kind, name] = status.ready, status.message
                if state != told.get((kind, name)) and not status.message.endswith("starting"):
                    self._publish(f"{kind}.{'up' if status.ready else 'down'}", name, *state)

    def _say(self, topic: str, name: str, component: ComponentState) -> None:
        self._publish(topic, name, component.ready, component.message)

    def _publish(self, topic: str, name: str | None, ready: bool, text: str) -> None:
        text = text.encode(errors="replace").decode()
        body, content_type = resolve("json").encode({"name": name, "ready": ready, "message": text})
        message = Message(f"$bus.{topic}", body, content_type, self._new_id(), time.time())
        outgoing = Outgoing(TOPIC, message._replace(persist=False), Promise())
        self._engine.brokers.system.producer.put(outgoing, UNBOUNDED)


def _owner(component: ComponentState) -> str:
    """The key of the subscription that a part belongs to: its Channels' keys begin with it."""
    return component.key.partition("/")[0]
