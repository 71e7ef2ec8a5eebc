"""When the gathering of a quorum queue's returned events ends."""

from unittest.mock import Mock

from actors.model import NOWHERE, Delivery, Message
from eventbus.transports.amqp._sorting import SortingConsumer


def test_deliveries_that_lag_behind_an_empty_count_are_sorted_too():
    consumer = SortingConsumer(Mock(), handle := Mock(), Mock(), Mock())
    consumer._window, consumer._gathered = Mock(size=1), []

    def deliver(tag, returns):
        consumer._returns[tag] = returns
        consumer._deliver([Delivery(NOWHERE, tag, Message("a", b""))])

    def look(times):
        for _ in range(times):
            consumer._watch_gathering(len(consumer._gathered or ()), ready=0, consumers=1)

    deliver(1, returns=1)
    look(5)
    deliver(2, returns=2)
    look(30)
    assert [[one.tag for one in call.args[0]] for call in handle.deliver.call_args_list] == [[2, 1]]
