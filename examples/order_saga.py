"""An order in three steps, which are undone if a later one fails or takes too long: a saga.

    placed -> reserved -> charged -> shipped
                  |          |
      the card is refused    the deadline passes
                  +-> aborted <-+

    python examples/order_saga.py shop.db work &
    python examples/order_saga.py shop.db order 7 950 3600   # Its id, cents and seconds to ship.
    python examples/order_saga.py shop.db ship 7
    python examples/order_saga.py shop.db order 8 500000 3600   # The card is refused.
    python examples/order_saga.py shop.db order 9 950 5   # Nobody ships it, so it is refunded.
    python examples/order_saga.py shop.db show

Each step commits its data, its next event and its timer together, so a crash leaves none half done.
"""

import sqlite3
import sys
from contextlib import closing, contextmanager
from functools import partial
from urllib.parse import quote

from eventbus import Bus, Queue, Reject, Retry, current_bus

RESERVE, CHARGE, ABORT = Queue("reserve"), Queue("charge"), Queue("abort")
CARD_LIMIT = 100_000
TABLES = (
    "orders (id PRIMARY KEY, state)",
    "reservations (id PRIMARY KEY)",
    "payments (id, cents)",
)


@contextmanager
def begin(path):
    with closing(sqlite3.connect(path, timeout=30)) as connection, connection:
        connection.execute("BEGIN IMMEDIATE")
        yield connection


def open_shop(path):
    with begin(path) as connection:
        for table in TABLES:
            connection.execute(f"CREATE TABLE IF NOT EXISTS {table}")
    bus = Bus(f"sqlite:///{quote(path)}")
    bus.migrate()
    return bus


def move(connection, id, old, new):
    """Whether the order was in the old state. A step that comes after an abort does nothing."""
    update = "UPDATE orders SET state = ? WHERE id = ? AND state = ?"
    return connection.execute(update, (new, id, old)).rowcount == 1


def reserve(event):
    if move(event.transaction, event.data["id"], "placed", "reserved"):
        event.transaction.execute("INSERT INTO reservations VALUES (:id)", event.data)
        current_bus().publish(CHARGE, event.data)


def charge(event):
    order = event.data
    if move(event.transaction, order["id"], "reserved", "charged"):
        # A real bank is outside the transaction: give it the order's id as an idempotency key.
        if order["cents"] > CARD_LIMIT:
            raise Reject("the card is refused")
        event.transaction.execute("INSERT INTO payments VALUES (:id, :cents)", order)
        current_bus().publish(ABORT, order, id=f"deadline-{order['id']}", delay=order["seconds"])


def give_up(letter):
    """A step has failed for good. This is in no transaction, and may be called twice."""
    current_bus().publish(ABORT, letter.event.data)


def abort(event):
    """Undo the steps that were done."""
    connection, order = event.transaction, event.data
    if move(connection, order["id"], "charged", "aborted"):
        connection.execute("INSERT INTO payments VALUES (:id, -:cents)", order)
    elif not any(move(connection, order["id"], old, "aborted") for old in ("placed", "reserved")):
        return  # It is aborted already, or was shipped just as its deadline passed.
    connection.execute("DELETE FROM reservations WHERE id = :id", order)


if __name__ == "__main__":
    match sys.argv[1:]:
        case [path, "work"]:
            bus = open_shop(path)
            step = partial(bus.subscribe, transaction=partial(begin, path), retry=Retry())
            step(RESERVE, reserve, on_dead=give_up)
            step(CHARGE, charge, on_dead=give_up)
            step(ABORT, abort)
            bus.run()
        case [path, "order", id, cents, seconds]:
            bus, order = open_shop(path), {"id": id, "cents": int(cents), "seconds": float(seconds)}
            with begin(path) as connection:
                connection.execute("INSERT INTO orders VALUES (:id, 'placed')", order)
                bus.publish(RESERVE, order, transaction=connection)
        case [path, "ship", id]:
            bus = open_shop(path)
            with begin(path) as connection:
                if not move(connection, id, "charged", "shipped"):
                    sys.exit(f"order {id} is not waiting to be shipped")
                bus.cancel(f"deadline-{id}", transaction=connection)
        case [path, "show"]:
            with closing(sqlite3.connect(path)) as connection:
                for row in connection.execute("SELECT * FROM orders ORDER BY id"):
                    print(*row)
        case _:
            sys.exit(__doc__)
