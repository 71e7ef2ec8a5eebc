"""Queues, topics and groups under the rules of Artemis."""

import pytest

from eventbus import Group, Queue, Refused
from tests.amqp1.artemis import Artemis
from tests.amqp1.helpers import JOBS, TIMEOUT, listen, says
from tests.support import wait_until


@pytest.fixture
def artemis(launch):
    return launch(Artemis())


def test_a_queue_keeps_what_is_sent_before_anybody_listens(artemis, start):
    start(artemis.url).publish(JOBS, 1).wait(TIMEOUT)
    assert listen(start(artemis.url), JOBS).wait() == [1]


@pytest.mark.parametrize("address", [JOBS, Group("billing", "orders")], ids=["queue", "group"])
@pytest.mark.parametrize("ending", ["unsubscribe", "stop", "declare"])
def test_events_wait_while_nobody_listens(artemis, start, address, ending):
    first = start(artemis.url)
    if ending == "declare":
        first.declare(address)
        first.wait_ready(TIMEOUT)
    elif ending == "unsubscribe":
        listen(first, address).subscription.unsubscribe()
    else:
        listen(first, address)
    first.stop()
    bus = start(artemis.url)
    bus.publish(JOBS if address is JOBS else "orders", 1).wait(TIMEOUT)
    assert listen(bus, address).wait() == [1]


def test_each_group_and_transient_subscription_gets_an_event_once(artemis, start):
    bus = start(artemis.url)
    groups = (None, None, "audit", "a|b", "a|b")
    *others, one, two = (listen(bus, ["orders", "refunds"], group=name) for name in groups)
    for n in range(10):
        bus.publish("orders" if n % 2 else "refunds", n)
    assert [sorted(inbox.wait(10)) for inbox in others] == [list(range(10))] * 3
    wait_until(lambda: len(one) + len(two) >= 10)
    assert sorted(event.data for event in one + two) == list(range(10))
    names = {name for name in artemis.queues["orders"] if isinstance(name, str)}
    assert names == {"audit:orders:global", "a%7Cb:orders:global"}


def test_an_anycast_address_serves_as_a_topic_too(launch, start):
    bus = start(launch(Artemis(anycast={"orders": True})).url)
    bus.publish("orders", 1).wait(TIMEOUT)
    assert listen(bus, "orders", group="billing").wait() == [1]


def test_a_multicast_address_is_no_queue_and_swallows_nothing(artemis, start):
    bus = start(artemis.url)
    bus.publish("news").wait(TIMEOUT)
    with pytest.raises(Refused, match="not configured for queues"):
        bus.publish(Queue("news")).wait(TIMEOUT)
    bus.subscribe(Queue("news"), print)
    says(bus, "needs an anycast address")
    bus.publish("news").wait(TIMEOUT)
