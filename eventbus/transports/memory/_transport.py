"""The entry point of the in-process transport, which ties its broker to the bus's ports."""

from actors.model import Outgoing, QueueSpec, TransportFeatures
from actors.ports import AdminOperation, AdminResult, ConnectionDriver, DriverListener
from eventbus._errors import ConfigError
from eventbus.transports.memory._admin import MemoryAdmin
from eventbus.transports.memory._connection import MemoryDriver
from eventbus.transports.memory._publisher import MemoryProducer
from eventbus.transports.memory._topology import MemoryBroker


class MemoryTransport:
    """The `Transport` of a bus with no broker. It outlasts a stop, and publishes by `producer`."""

    features = TransportFeatures(system="eventbus", in_process=True, partitions=True)
    carries_properties = True

    def __init__(self) -> None:
        self._broker = MemoryBroker()
        self._admin = MemoryAdmin(self._broker)
        self.producer = MemoryProducer(self._broker)

    def connection_name(self, spec: QueueSpec) -> str:
        return ""

    def driver(self, listener: DriverListener, spec: QueueSpec | None) -> ConnectionDriver:
        return MemoryDriver(self._broker, listener)

    def lacks(self, spec: QueueSpec) -> bool:
        return False

    def crash_log(self) -> None:
        return None

    def perform(self, operation: AdminOperation) -> AdminResult:
        return self._admin.perform(operation)

    def queue_problems(self, spec: QueueSpec) -> list[str]:
        return []

    def check(self, outgoing: Outgoing) -> None:
        if outgoing.message.retain:
            raise ConfigError(
                "retain=True needs an MQTT broker: the in-process bus keeps no last event for a "
                "topic. Leave it out, or declare a Group to collect events for later."
            )

    def reply_address(self, token: str) -> str:
        return f"eventbus.replies.{token}"
