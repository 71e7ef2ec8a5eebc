"""Traces and metrics, through the OpenTelemetry API and the application's providers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, cast

from eventbus import _lazy
from eventbus import _validation as checks
from eventbus._errors import ConfigError, raise_problems


@dataclass(frozen=True)
class Telemetry:
    """Where a bus's spans and metrics go, and how its spans are shaped."""

    tracer_provider: _lazy.TracerProvider | None = None
    """None stands for the global one, whenever that is set."""
    meter_provider: _lazy.MeterProvider | None = None
    """None stands for the global one, whenever that is set."""
    convention: Literal["links", "semconv"] = "links"
    parent: bool = False
    """Whether a deliver span is a child of its publish span, as well as linked to it."""
    settle_timeout: float = 60
    """A delivery that is unsettled after this many seconds gets no settle span."""

    def __post_init__(self) -> None:
        problems = checks.choice("convention", self.convention, ("links", "semconv"))
        problems += checks.number("settle_timeout", self.settle_timeout)
        if not isinstance(self.parent, bool):
            problems.append(f"parent must be True or False, and is {self.parent!r}.")
        for kind, provider in (("tracer", self.tracer_provider), ("meter", self.meter_provider)):
            if provider is not None and not hasattr(provider, f"get_{kind}"):
                problems.append(
                    f"{kind}_provider must be an OpenTelemetry {kind.title()}Provider, "
                    f"not {type(provider).__name__}."
                )
        raise_problems(problems)


def metric_producer() -> _lazy.MetricProducer:
    """A source of the bus's duration histograms, for a reader's `metric_producers`.

    The buses that use that reader's `MeterProvider` then count durations in their own buckets,
    and make no call of the SDK for an event. Each reader of the provider needs one.
    """
    from eventbus.telemetry._histograms import DurationProducer

    try:
        from opentelemetry.sdk.metrics.export import MetricProducer
    except ImportError:
        raise ConfigError(
            "metric_producer() needs an OpenTelemetry SDK whose readers take metric_producers. "
            "Run: pip install --upgrade opentelemetry-sdk"
        ) from None
    MetricProducer.register(DurationProducer)
    return cast("MetricProducer", DurationProducer())
