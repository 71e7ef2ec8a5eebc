"""For the tests of programs that use the bus, and of transports."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from eventbus.testing._aio import AsyncTestBus
    from eventbus.testing._bus import TestBus
    from eventbus.testing._events import make_event
    from eventbus.testing._override import override
    from eventbus.testing.conformance import Conformance, Features

__all__ = ["AsyncTestBus", "Conformance", "Features", "TestBus", "make_event", "override"]

# The conformance suite needs pytest, and `TestBus` does not.
_MODULES = {
    "AsyncTestBus": "_aio",
    "Conformance": "conformance",
    "Features": "conformance",
    "TestBus": "_bus",
    "make_event": "_events",
    "override": "_override",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
