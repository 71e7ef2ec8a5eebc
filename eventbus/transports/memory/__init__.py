"""The in-process transport: a small broker whose queues are in memory, or in the store."""

from eventbus.transports.memory._transport import MemoryTransport

__all__ = ["MemoryTransport"]
