"""OpenTelemetry's global providers, and all else that is read through its private names.

The public getters need an import, and take microseconds while no provider is set. This is asked
at every publish. For the rest there is no public way to ask.
"""

import os
from sys import modules
from typing import Any
from weakref import WeakKeyDictionary, WeakMethod

_TRACE, _METRICS = "opentelemetry.trace", "opentelemetry.metrics._internal"

depth_methods: WeakKeyDictionary[object, WeakMethod[Any]] = WeakKeyDictionary()
"""By its runtime, the method that reads each bus's queues, for whatever makes its metrics."""


def load_from_environment() -> None:
    """Set the providers that the environment names, which happens only when they are asked for."""
    if "OTEL_PYTHON_TRACER_PROVIDER" in os.environ:
        from opentelemetry.trace import get_tracer_provider

        get_tracer_provider()
    if "OTEL_PYTHON_METER_PROVIDER" in os.environ:
        from opentelemetry.metrics import get_meter_provider

        get_meter_provider()


def unless_proxy(provider: Any) -> Any:
    """None for what the public getters return while there is no global provider yet."""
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
