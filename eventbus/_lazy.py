"""Classes that public annotations name, each imported only when an annotation is resolved.

Write `_lazy.Observable` in a module that has `from __future__ import annotations`.
"""

from importlib import import_module
from types import GenericAlias
from typing import TYPE_CHECKING

_MODULES = {
    "MeterProvider": "opentelemetry.metrics",
    "MetricProducer": "opentelemetry.sdk.metrics.export",
    "Observable": "reactivex",
    "SSLContext": "ssl",
    "TracerProvider": "opentelemetry.trace",
}

if TYPE_CHECKING:
    from ssl import SSLContext as SSLContext

    from opentelemetry.metrics import MeterProvider as MeterProvider
    from opentelemetry.sdk.metrics.export import MetricProducer as MetricProducer
    from opentelemetry.trace import TracerProvider as TracerProvider
    from reactivex import Observable as Observable
else:

    def __getattr__(name: str) -> type:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            return getattr(import_module(_MODULES[name]), name)
        except (ImportError, AttributeError):  # What is not installed has no instances to describe.
            return type(name, (), {"__class_getitem__": classmethod(GenericAlias)})
