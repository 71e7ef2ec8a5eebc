"""The tables of version 1, as that release left them. Never change or remake these dumps.

Each holds, for a bus named shop:

    billing   orders 1 and 2 waiting, order 3 waiting for its second attempt, order 4 dead,
              and in its inbox order 5, which has come again
    outbox    order 6

Order n has the id order-n and the data {"id": n}.
"""

import contextlib
from pathlib import Path

import pytest

from tests.sql.helpers import LONG, Heard, publish_all
from tests.support import wait_until

DATA = Path(__file__).parent / "data"


@pytest.fixture
def old(db):
    db.run_script((DATA / f"{'postgresql' if db.pg else 'sqlite'}-1.sql").read_text("utf-8"))
    return db


def test_the_events_of_version_1_are_delivered(old, start):
    @contextlib.contextmanager
    def begin():
        with contextlib.closing(old.connect()) as connection:
            connection.execute("BEGIN" if old.pg else "BEGIN IMMEDIATE")
            yield connection
            connection.execute("COMMIT")

    bus = start(old.url, name="shop")
    (letter,) = bus.dead_letters("billing")
    assert (letter.event.id, letter.reason) == ("order-4", "rejected")
    publish_all(bus, [{"id": 7}])  # Its bindings and its sequence are as they were.
    heard = Heard(bus, group="billing", transaction=begin)
    assert sorted(data["id"] for data in heard.data(4)) == [1, 2, 3, 7]
    events = {event.id: event for event in heard}
    assert events["order-1"].headers == {"text": "é", "n": 1}
    assert events["order-2"].headers == {"bytes": b"\0\xff", "list": (1.5, None)}
    assert (events["order-2"].correlation_id, events["order-2"].priority) == ("c", 3)
    assert events["order-3"].attempt == 2
    assert bus.replay("billing") == 1
    assert heard.data(5)[4] == {"id": 4}
    wait_until(lambda: bus.status().subscriptions["billing"].counters["duplicates"] == 1, LONG)


def test_the_outbox_of_version_1_is_passed_on(old, mqtt_url, start):
    heard = Heard(start(mqtt_url))
    start(mqtt_url, name="shop", database=old.url)
    assert heard.data(1) == [{"id": 6}]
    assert heard[0].id == "order-6"
