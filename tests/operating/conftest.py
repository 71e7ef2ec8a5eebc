from tests.amqp.conftest import peer, start
from tests.telemetry.conftest import otel

__all__ = ["otel", "peer", "start"]
