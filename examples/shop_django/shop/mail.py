"""Writes to the customer."""

from smtplib import SMTPRecipientsRefused

from django.core.mail import send_mail

from eventbus import Breaker, Reject, Retry, Router
from shop.events import InvoiceIssued, OrderPlaced
from shop.models import SentMail

# While the mail server is away, the breaker keeps the events from using up their attempts.
router = Router(group="mail", retry=Retry(), breaker=Breaker(failures=3, pause=5, on=OSError))


@router.on(OrderPlaced)
def confirm(order: OrderPlaced):
    send_once(order.email, f"Order {order.order_id}", "Thank you for your order.")


@router.on(InvoiceIssued)
def send_invoice(invoice: InvoiceIssued):
    send_once(invoice.email, f"Invoice {invoice.order_id}", invoice.text)


def send_once(to, subject, text):
    # Mail cannot join a transaction. A crash between sending and recording repeats one, and so
    # do two copies of an event that reach two processes at once.
    if SentMail.objects.filter(subject=subject).exists():
        return
    try:
        send_mail(subject, text, "shop@example.com", [to])
    except SMTPRecipientsRefused as error:  # An OSError too, but no outage.
        raise Reject(f"The mail server refuses {to}.") from error
    SentMail.objects.get_or_create(subject=subject)
