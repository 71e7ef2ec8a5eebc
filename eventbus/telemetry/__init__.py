"""Traces and metrics, through the OpenTelemetry API and the application's providers."""

from eventbus.telemetry._settings import Telemetry
from eventbus.telemetry._switch import install as install

__all__ = ["Telemetry"]
