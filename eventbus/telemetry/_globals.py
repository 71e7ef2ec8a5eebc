"""OpenTelemetry's global providers, and all else that is read through its private names.

The providers are read at every publish, and their public getters need an import and take
microseconds while none is set. The other values have no public getter.
"""

import os
from sys import modules
from typing import Any
from weakref import WeakKeyDictionary, WeakMethod

_TRACE, _METRICS = "opentelemetry.trace", "opentelemetry.metrics._internal"

depth_methods: WeakKeyDictionary[object, WeakMethod[Any]] = WeakKeyDictionary()
"""The method that reads each bus's queues, by the bus's runtime. `BusMetrics` looks it up here."""


def load_from_environment() -> None:
    """Set the providers that the environment names, which happens only when they are asked for."""
    if "OTEL_PYTHON_TRACER_PROVIDER" in os.environ:
        from opentelemetry.trace import get_tracer_provider

        get_tracer_provider()
    if "OTEL_PYTHON_METER_PROVIDER" in os.environ:
        from opentelemetry.metrics import get_meter_provider

        get_meter_provider()


def unless_proxy(provider: Any) -> Any:
    """The provider, or None if it is the proxy that stands in until a global one is set."""
    is_proxy = type(provider).__name__ in ("ProxyTracerProvider", "_ProxyMeterProvider")
    return None if is_proxy else provider


def providers() -> tuple[Any, Any]:
    """The tracer provider and the meter provider, each None until it is set."""
    try:
        return (
            modules[_TRACE]._TRACER_PROVIDER if _TRACE in modules else None,
            modules[_METRICS]._METER_PROVIDER if _METRICS in modules else None,
        )
    except AttributeError:  # Another thread is in the middle of importing it.
        return None, None


def producers_by_reader(provider: object) -> list[list[object]]:
    """The `metric_producers` of each of a meter provider's readers, if it is the SDK's."""
    readers = getattr(getattr(provider, "_measurement_consumer", None), "_reader_storages", ())
    return [list(getattr(reader, "_metric_producers", ())) for reader in list(readers)]


def parts_of(composite: object) -> list[object]:
    """The propagators in a `CompositePropagator`."""
    return list(getattr(composite, "_propagators", [composite]))
