"""When the fence of keyed subscriptions gives up waiting for a lost connection."""

from types import SimpleNamespace

from eventbus.transports.amqp import _topology
from eventbus.transports.amqp._frames import CloseReason


def test_only_time_spent_locked_out_counts_towards_giving_up(monkeypatch):
    now = 0.0
    monkeypatch.setattr(_topology, "time", SimpleNamespace(monotonic=lambda: now))
    fence = _topology.ConsumerLock("bus.", heartbeat=10)
    held = fence.call()
    fence.passed()
    # Another subscription is refused for a reason of its own, and tries again much later.
    fence.call()
    assert not fence.blocks(CloseReason(406, "PRECONDITION_FAILED - inequivalent arg"))
    now = 100.0
    assert fence.call() == held
    assert fence.blocks(CloseReason(405, f"RESOURCE_LOCKED - {held.method!r}"))
    now = 110.0
    assert fence.call() == held
    now = 200.0
    assert fence.call() != held
