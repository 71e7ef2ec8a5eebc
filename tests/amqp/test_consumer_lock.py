"""When the lock of keyed subscriptions gives up waiting for a lost connection."""

from eventbus.transports.amqp import _topology
from eventbus.transports.amqp._frames import CloseReason


def test_only_time_spent_locked_out_counts_towards_giving_up(monkeypatch):
    now = 0.0
    monkeypatch.setattr(_topology, "monotonic", lambda: now)
    lock = _topology.ConsumerLock("bus.", heartbeat=10)
    held = lock.call()
    lock.acquired()
    # Another subscription is refused for a reason of its own, and tries again much later.
    lock.call()
    assert not lock.blocks(CloseReason(406, "PRECONDITION_FAILED - inequivalent arg"))
    now = 100.0
    assert lock.call() == held
    assert lock.blocks(CloseReason(405, "Exclusive queue", held.method))
    now = 110.0
    assert lock.call() == held
    now = 200.0
    assert lock.call() != held
