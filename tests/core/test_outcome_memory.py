"""What a subscription remembers of its events' outcomes, in case they are redelivered."""

from actors.model import Delivery, Message
from actors.subscription.redelivery import EarlierOutcome, OutcomeMemory
from tests.core.test_tracker import new_handle


def delivery(name):
    return Delivery(new_handle(), 1, Message("t", b"", "", name), True)


def test_an_outcome_is_dropped_ten_minutes_after_it_was_due():
    memory, retry = OutcomeMemory(), EarlierOutcome(1, due=1000.0)
    memory.note(delivery("old"), EarlierOutcome(1), 0.0)
    memory.note(delivery("retry"), retry, 0.0)
    memory.note(delivery("new"), EarlierOutcome(1), 601.0)
    assert len(memory._known) == 2
    assert memory.recall(delivery("retry"), 1600.0) == retry
    assert memory.recall(delivery("retry"), 1601.0) is None
