"""Brokers that give an address no credit, or that throttle."""

import pytest

from eventbus import Refused
from eventbus.transports import _throttle
from tests.amqp1.helpers import TIMEOUT, reconnects, says
from tests.amqp1.stand_in import StandIn
from tests.support import wait_until

BUSY = "com.microsoft:server-busy"


@pytest.mark.parametrize("stored", [False, True])
def test_an_address_without_credit_is_reported_and_holds_up_no_other(
    launch, start, tmp_path, stored
):
    broker = launch(StandIn(starved=["idle"]))
    bus = start(broker.url, store=tmp_path / "bus.db" if stored else None)
    for number in range(1500):  # More than may be in flight.
        bus.publish("idle", number)
        if number % 100 == 0:
            bus.publish("busy", number)
    bus.publish("busy", 1500)
    wait_until(lambda: broker.accepted["busy"] == list(range(0, 1501, 100)), 10, bus.status)
    says(bus, "no credit for 'idle'")
    assert not bus.status().ready
    broker.starved.clear()
    bus.publish("idle", 1500)
    bus.flush(TIMEOUT)
    assert broker.accepted["idle"] == list(range(1501))
    bus.wait_ready(TIMEOUT)
    assert reconnects(bus) == 0


def test_events_that_wait_for_credit_keep_their_order_through_a_cut(launch, start, proxy):
    broker = launch(StandIn(starved=["idle"]))
    link = proxy(broker.url)
    bus = start(link.url)
    for number in range(20):
        bus.publish("idle", number)
        if number % 10 == 9:
            bus.publish("busy", number).wait(TIMEOUT)
            link.cut()
    broker.starved.clear()
    bus.flush(TIMEOUT)
    assert broker.accepted["idle"] == list(range(20))


def test_throttled_events_are_sent_again_in_order(launch, start):
    broker = launch(StandIn())
    broker.rejection = BUSY
    bus = start(broker.url)
    receipts = [bus.publish("a", number) for number in range(300)]
    says(bus, "is throttling")
    broker.rejection = None
    for receipt in receipts:
        receipt.wait(TIMEOUT)
    assert broker.accepted["a"] == list(range(300))
    bus.wait_ready(TIMEOUT)


def test_throttling_without_end_is_a_refusal(launch, start, monkeypatch):
    monkeypatch.setattr(_throttle, "GIVE_UP_AFTER", 0.2)
    broker = launch(StandIn())
    broker.rejection = BUSY
    with pytest.raises(Refused, match=BUSY):
        start(broker.url).publish("a", 1).wait(TIMEOUT)
