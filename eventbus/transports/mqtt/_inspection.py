"""Tells what the client id locks say of groups and queues. MQTT has no way to count events."""

from collections.abc import Sequence

from actors.model import QueueSpec
from actors.ports import QueueInfo
from eventbus._topics import from_slashed
from eventbus.transports.mqtt._client_id_lock import ClientIdLock, LockReader
from eventbus.transports.mqtt._connection import MqttContext
from eventbus.transports.mqtt._topology import PrivateTopics, unshared

_FILTERS_AT_ONCE = 8
"""Some brokers take no more filters than this in one SUBSCRIBE."""


def inspect(context: MqttContext, specs: Sequence[QueueSpec]) -> list[QueueInfo]:
    """Describe these groups and queues from their locks, without connecting to their sessions."""
    private = context.state.private
    with LockReader(context) as reader:
        # RabbitMQ shares nothing, and finds no retained message by a wildcard.
        filters = [
            private.all_locks(spec.name)
            if reader.connack.shares
            else private.primary(spec.name).lock
            for spec in specs
        ]
        for start in range(0, len(filters), _FILTERS_AT_ONCE):
            reader.watch(*filters[start : start + _FILTERS_AT_ONCE])
            if not reader.reliable:
                return [QueueInfo(spec.name) for spec in specs]
        reader.await_locks(private.primary(spec.name) for spec in specs)
    by_name: dict[str, list[ClientIdLock]] = {}
    for topic, lock in reader.locks.items():
        start_of_topic, _, who = topic.rpartition("/")
        if who == "home" or ":" in who:
            by_name.setdefault(f"{start_of_topic}/+", []).append(lock)
    found = []
    for spec in specs:
        if locks := by_name.get(private.all_locks(spec.name)):
            texts = (text for lock in locks for text in lock.filters)
            patterns = tuple(filter(None, (pattern_of(private, text) for text in texts)))
            consumers = sum(lock.is_held() for lock in locks)
            found.append(QueueInfo(spec.name, consumers=consumers, patterns=patterns))
    return found


def pattern_of(private: PrivateTopics, text: str) -> str | None:
    """The dotted pattern that a session's filter stands for. None for the bus's own topics."""
    if private.split(plain := unshared(text)):
        return None
    return ".".join(
        {"+": "*", "#": "#"}.get(word) or from_slashed(word) for word in plain.split("/")
    )
