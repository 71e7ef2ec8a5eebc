"""Issues an invoice for each order."""

from eventbus import DeadLetter, Reject, Retry, Router, current_bus
from shop.db import db
from shop.events import InvoiceIssued, OrderPlaced

CREDIT_LIMIT = 100_000


def hold(letter: DeadLetter):
    """Mark an order that billing gave up. Its dead letter stays, and can be replayed."""
    if letter.reason != "undecodable":
        order_id = letter.event.data["order_id"]  # A dead letter has plain data, not the class.
        db.execute("UPDATE orders SET status = 'held' WHERE id = ?", order_id)


router = Router(group="billing", workers=4, retry=Retry(), on_dead=hold)


@router.on(OrderPlaced)
def bill(order: OrderPlaced):
    if order.cents > CREDIT_LIMIT:
        raise Reject("The order is over the credit limit.")
    text = f"Please pay {order.cents / 100:.2f} for order {order.order_id}."
    # An event can come twice, so each step is safe to repeat.
    db.execute("INSERT OR IGNORE INTO invoices VALUES (?, ?)", order.order_id, text)
    db.execute("UPDATE orders SET status = 'billed' WHERE id = ?", order.order_id)
    # Also if the invoice was there: the call that wrote it may have died before this line.
    current_bus().publish(InvoiceIssued(order.order_id, order.email, text))
