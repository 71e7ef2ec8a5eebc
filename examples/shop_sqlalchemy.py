"""Orders and invoices on PostgreSQL with SQLAlchemy, whose events commit with their rows.

    pip install 'eventbus-actors[postgres]' sqlalchemy
    export DATABASE_URL=postgresql+psycopg://localhost/shop
    python examples/shop_sqlalchemy.py setup
    python examples/shop_sqlalchemy.py order 7 950
    python examples/shop_sqlalchemy.py work

The database is the broker. Set EVENTBUS_BROKER=amqp://localhost, and the same code runs on
RabbitMQ, with an outbox in the database.
"""

import os
import sys
from dataclasses import dataclass

from sqlalchemy import ForeignKey, create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, sessionmaker

from eventbus import Bus, Event, Retry, topic

URL = os.environ["DATABASE_URL"]
engine = create_engine(URL, pool_pre_ping=True)
Session = sessionmaker(engine)
bus = Bus(os.environ.get("EVENTBUS_BROKER", URL), name="shop", database=URL)


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    cents: Mapped[int]


class Invoice(Base):
    __tablename__ = "invoices"
    number: Mapped[int] = mapped_column(primary_key=True)
    order_id: Mapped[int] = mapped_column(ForeignKey("orders.id"))


@topic("orders.placed")
@dataclass
class OrderPlaced:
    order_id: int


@topic("invoices.issued")
@dataclass
class InvoiceIssued:
    order_id: int


@bus.on(OrderPlaced, group="billing", transaction=Session.begin, workers=4, retry=Retry())
def bill(event: Event[OrderPlaced]):
    """It needs no check for an earlier invoice: the bus drops an event that it has committed."""
    event.transaction.add(Invoice(order_id=event.data.order_id))
    bus.publish(InvoiceIssued(event.data.order_id))


@bus.on(InvoiceIssued, group="mail", retry=Retry())
def send(invoice: InvoiceIssued):
    """Mail cannot join a transaction, so after a crash it may be sent twice."""
    print(f"mailed the invoice for order {invoice.order_id}", flush=True)


def place(order_id, cents):
    """The bus is not started here. If the order's id is taken, its event is rolled back too."""
    with Session.begin() as session:
        bus.publish(OrderPlaced(order_id), transaction=session)
        session.add(Order(id=order_id, cents=cents))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["setup"]:
            Base.metadata.create_all(engine)
            bus.migrate()
        case ["order", order_id, cents]:
            place(int(order_id), int(cents))
        case ["work"]:
            bus.run()
        case _:
            sys.exit(__doc__)
