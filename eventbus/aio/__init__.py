"""The bus for asyncio programs."""

from eventbus.aio._bus import AsyncBus
from eventbus.aio._handles import AsyncReceipt, AsyncStream, AsyncSubscription

__all__ = ["AsyncBus", "AsyncReceipt", "AsyncStream", "AsyncSubscription"]
