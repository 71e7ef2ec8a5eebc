"""The web application."""

from flask import Flask, abort, request

from eventbus import BusError
from shop.bus import bus
from shop.db import db
from shop.events import OrderPlaced

app = Flask(__name__)


@app.put("/orders/<int:order_id>")
def place_order(order_id):
    """The client chooses the id, so it can repeat a request and still have one order."""
    match request.get_json():
        case {"email": str(email), "cents": int(cents)} if cents > 0:
            db.execute(
                "INSERT OR IGNORE INTO orders VALUES (?, ?, ?, 'placed')", order_id, email, cents
            )
        case _:
            abort(400, "Give an email, and cents above 0.")
    order = show_order(order_id)
    if (order["email"], order["cents"]) != (email, cents):
        abort(409, "Another order has this id.")
    try:
        bus.publish(OrderPlaced(order_id, email, cents), timeout=5).wait(5)
    except (BusError, TimeoutError):
        # The event may still go out. A second one does no harm, as the handlers are idempotent.
        abort(503, "The order is not confirmed. Send the same request again.")
    return order, 202


@app.get("/orders/<int:order_id>")
def show_order(order_id):
    rows = db.execute("SELECT * FROM orders WHERE id = ?", order_id)
    return dict(rows[0]) if rows else abort(404)


@app.get("/ready")
def ready():
    is_ready = bus.status().ready
    return {"ready": is_ready}, 200 if is_ready else 503
