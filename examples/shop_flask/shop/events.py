"""The events, which are all that billing and mail know of each other."""

from dataclasses import dataclass

from eventbus import topic


@topic("orders.placed")
@dataclass(frozen=True)
class OrderPlaced:
    order_id: int
    email: str
    cents: int


@topic("invoices.issued")
@dataclass(frozen=True)
class InvoiceIssued:
    order_id: int
    email: str
    text: str
