import pytest

from tests.telemetry.helpers import Collector


@pytest.fixture
def otel():
    collector = Collector()
    yield collector
    collector.metering.shutdown()
