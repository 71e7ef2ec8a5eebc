"""Which of the parent's buses a child means, when it publishes on its own copy of one."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from eventbus._core import Core
from eventbus._errors import Closed
from eventbus._handling._processes._pipe import BusName, parents_name
from eventbus._requests._answerer import Answerer

if TYPE_CHECKING:
    from eventbus._handling._invoker import Invoker
    from eventbus._life._engine import Engine


def name_of(engine: Engine) -> BusName:
    """In the child."""
    variables = [
        (parents_name(module_name), name)
        for module_name, module in sys.modules.copy().items()
        for name, value in dict(getattr(module, "__dict__", {})).items()
        if (core := _core_of(value)) is not None and core.engine is engine
    ]
    return BusName(tuple(dict.fromkeys(variables)), _brokers_of(engine))


def named(bus: BusName, invoker: Invoker) -> Core:
    """In the parent: the started bus in the same global variable, or else the handler's own."""
    for module, name in bus.variables:
        core = _core_of(getattr(sys.modules.get(module), name, None))
        if core is not None and core.engine.state != "new":
            return core
    own = invoker.answers.core if isinstance(invoker.answers, Answerer) else None
    if own is None or bus.brokers not in ((), _brokers_of(own.engine)):
        raise Closed(
            "The handler published on a bus that runs neither in its worker process nor in the "
            "parent. Keep that bus in a global variable, and start it in the parent."
        )
    return own


def _core_of(value: Any) -> Core | None:
    """The parts of a bus, or of a front on one. None for any other value, which is not touched."""
    if not any(str(kind.__module__).startswith("eventbus.") for kind in type(value).__mro__):
        return None
    core = getattr(getattr(value, "_bus", value), "_core", None)
    return core if isinstance(core, Core) else None


def _brokers_of(engine: Engine) -> tuple[str, ...]:
    """Where a bus publishes, without secrets."""
    return tuple(
        engine.brokers.settings[one.name]._label for one in engine.brokers.main if one.buffer
    )
