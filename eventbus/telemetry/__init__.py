"""Traces and metrics, through the OpenTelemetry API and the application's providers."""

from eventbus.telemetry._settings import Telemetry

__all__ = ["Telemetry"]
