"""Issues an invoice for each order, in child processes, which can be stopped at a timeout."""

import django
from django.db import transaction
from django.template.loader import render_to_string

from eventbus import DeadLetter, Reject, Retry, Router, current_bus
from shop.connections import fresh_connections
from shop.events import InvoiceIssued, OrderPlaced
from shop.models import Invoice, Order

CREDIT_LIMIT = 100_000


@fresh_connections()  # Middleware goes around handlers, and not around on_dead.
def hold(letter: DeadLetter):
    """Mark an order that billing gave up. Its dead letter stays, and can be replayed."""
    if letter.reason != "undecodable":
        order_id = letter.event.data["order_id"]  # A dead letter has plain data, not the class.
        Order.objects.filter(id=order_id).update(status="held")


router = Router(
    group="billing",
    processes=True,
    workers=2,
    # A child is a new interpreter. It must set Django up before it imports this module's models.
    initializer=django.setup,
    # The calls take turns on SQLite. On PostgreSQL they would run at the same time.
    transaction=transaction.atomic,
    timeout=20,
    retry=Retry(),
    on_dead=hold,
)


@router.on(OrderPlaced)
def bill(order: OrderPlaced):
    if order.cents > CREDIT_LIMIT:
        raise Reject("The order is over the credit limit.")
    text = render_to_string("invoice.txt", {"order_id": order.order_id, "total": order.cents / 100})
    # These three commit together, and once, however often the event is delivered.
    Invoice.objects.create(order_id=order.order_id, text=text)
    Order.objects.filter(id=order.order_id).update(status="billed")
    current_bus().publish(InvoiceIssued(order.order_id, order.email, text))
