"""For the tests of programs that use the bus, and of transports."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from eventbus.testing._bus import TestBus
    from eventbus.testing.conformance import Conformance, Features

__all__ = ["Conformance", "Features", "TestBus"]

# The conformance suite needs pytest, and `TestBus` does not.
_HOMES = {"Conformance": "conformance", "Features": "conformance", "TestBus": "_bus"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
