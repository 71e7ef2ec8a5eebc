from tests.core.conftest import make_bus, url  # noqa: F401
from tests.telemetry.conftest import otel  # noqa: F401
