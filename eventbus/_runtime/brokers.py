"""The brokers of one bus, and which of them an address means."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from actors.model import Outgoing, QueueSpec
from actors.ports import BrokerClient, Transport
from actors.promise import Failure, Promise
from actors.publisher.buffer import PublishBuffer
from eventbus._broker import Broker
from eventbus._codecs import Codec, resolve
from eventbus._errors import ConfigError
from eventbus.transports import transport_for
from eventbus.transports.memory import MemoryTransport

LOCAL = "$local"
SYSTEM = "$bus"


def brokers_of(broker: object) -> tuple[Broker, ...]:
    """Check the first argument of `Bus`, and return its brokers. Raises `ConfigError`."""
    if broker is None:
        return ()
    if hasattr(broker, "render_as_string"):  # SQLAlchemy's URL, which is a tuple.
        raise ConfigError(
            "broker must be a URL as text. For SQLAlchemy's, give "
            "url.render_as_string(hide_password=False)."
        )
    given = list(broker) if isinstance(broker, list | tuple) else [broker]
    problems: list[str] = []
    brokers = []
    for item in given:
        try:
            if not isinstance(item, str | Broker):
                raise ConfigError(
                    f"broker must be None, a URL, a Broker or a list, not {type(item).__name__}."
                )
            brokers.append(item if isinstance(item, Broker) else Broker(item))
        except ConfigError as error:
            problems += error.problems
    if not given:
        problems.append("The list of brokers is empty. For a bus in this process, pass None.")
    if any(brokers.count(one) > 1 for one in brokers):
        problems.append("One broker is listed twice. Remove one, or use failover= for a cluster.")
    if problems:
        raise ConfigError(*problems)
    return tuple(brokers)


class ConnectorClient(NamedTuple):
    """The client of a connector's broker, with the connector's rule for addresses."""

    broker: BrokerClient
    check: Callable[[str], None]
    """Raises `ConfigError` for a topic, pattern or name that may not be used there."""


class BrokerRegistry:
    """The clients of a bus's brokers and connectors, and of its two in-process brokers.

    `local` is the bus itself if it has no broker. Otherwise it keeps, in the store, the retries and
    dead letters that a broker cannot. `system` carries the topics `$bus.#`.
    """

    def __init__(
        self,
        brokers: Sequence[Broker],
        name: str | None,
        max_pending: int,
        dead_letter: Callable[[str, Outgoing, Failure], Promise],
        *,
        stored: bool,
        codec: str | Codec = "json",
    ) -> None:
        self._name = name
        self._codec = resolve(codec)
        self._max_pending = max_pending
        self._dead_letter = dead_letter
        self.stored = stored
        self.settings: dict[str, Broker] = {}
        """The settings of each broker that is not in this process."""
        self.connectors: Mapping[str, ConnectorClient] = {}
        """The connectors by name. The map is replaced, never changed, so readers need no lock."""
        self.local = _in_process(LOCAL)
        self.system = _in_process(SYSTEM)
        # The queues in a store carry these names, so they depend on position and not on the URL.
        names = ["$broker", *(f"$broker{n}" for n in range(2, len(brokers) + 1))]
        self.main = tuple(map(self.to_broker, names, brokers)) or (self.local,)

    def to_broker(self, name: str, broker: Broker) -> BrokerClient:
        """Register a remote broker, and make its client."""
        transport = self._transport(broker)
        buffer = PublishBuffer(name, self._max_pending, self._dead_letter)
        self.settings[name] = broker
        return BrokerClient(name, transport, buffer)

    def moved(self, client: BrokerClient, broker: Broker) -> BrokerClient:
        """Give a client a transport for new settings. Its producer stays, with what is pending."""
        client = client._replace(transport=self._transport(broker))
        self.settings[client.name] = broker
        return client

    def _transport(self, broker: Broker) -> Transport:
        return transport_for(broker._with_codec(self._codec, self._name), self._name)

    def labels(self) -> tuple[str, ...]:
        """The URLs of the bus's own brokers, without secrets."""
        return tuple(self.settings[one.name]._label for one in self.main if not one.in_process)

    def locate(self, address: str) -> tuple[tuple[BrokerClient, ...], str]:
        """The brokers that a topic, pattern or name is for, and the address less its connector."""
        first, slash, rest = address.partition("/")
        remote = self.connectors.get(first) if slash else None
        if remote is None:
            return self.main, address
        remote.check(rest)
        return (remote.broker,), rest

    def retry_queue(self, broker: BrokerClient, queue: QueueSpec) -> tuple[BrokerClient, QueueSpec]:
        """The broker and the queue that keep a queue's retries and dead letters."""
        if not (self.stored and broker.transport.features.prefers_store):
            return broker, queue
        # The prefix keeps a connector's queues apart from the bus's own.
        name = queue.name if broker in self.main else f"{broker.name}/{queue.name}"
        return self.local, queue._replace(name=name)


def is_system(dotted: str) -> bool:
    """Whether a topic or pattern is under `$bus`, where the bus announces its own state."""
    return dotted.partition(".")[0] == SYSTEM


def _in_process(name: str) -> BrokerClient:
    transport = MemoryTransport()
    return BrokerClient(name, transport, transport.producer)
