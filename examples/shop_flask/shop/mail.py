"""Writes to the customer."""

import os
import smtplib
from email.message import EmailMessage

from eventbus import Breaker, Reject, Retry, Router
from shop.db import db
from shop.events import InvoiceIssued, OrderPlaced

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
    if not db.execute("SELECT 1 FROM mails WHERE subject = ?", subject):
        send(to, subject, text)
        db.execute("INSERT OR IGNORE INTO mails VALUES (?)", subject)


def send(to, subject, text):
    message = EmailMessage()
    message["From"], message["To"], message["Subject"] = "shop@example.com", to, subject
    message.set_content(text)
    host, port = os.environ.get("SMTP_HOST", "localhost"), int(os.environ.get("SMTP_PORT", "1025"))
    try:
        with smtplib.SMTP(host, port, timeout=10) as server:
            server.send_message(message)
    except smtplib.SMTPRecipientsRefused as error:  # An OSError too, but no outage.
        raise Reject(f"The mail server refuses {to}.") from error
