"""A web service that publishes orders and handles them, with a readiness route.

Run it with: EVENTBUS_BROKER=amqp://localhost uvicorn fastapi_service:app
"""

import os
from contextlib import asynccontextmanager

from fastapi import FastAPI, HTTPException
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from eventbus import BusError, Closed, Event, Refused
from eventbus.aio import AsyncBus


class Order(BaseModel):
    id: int
    total: float


TIMEOUT = 5  # Seconds.

# With no URL, a bus would keep its events in this process. So the variable has no default.
if not (broker := os.environ.get("EVENTBUS_BROKER")):
    raise RuntimeError("Set EVENTBUS_BROKER to the broker's URL, such as amqp://localhost.")

bus = AsyncBus(broker, name="shop")
invoices: dict[int, float] = {}


@bus.on("orders.created", group="billing", workers=20)
async def bill(event: Event[Order]) -> None:
    invoices[event.data.id] = event.data.total


@asynccontextmanager
async def lifespan(app: FastAPI):
    async with bus:  # The service starts even while the broker is away.
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/orders", status_code=202)
async def create(order: Order):
    try:
        receipt = await bus.publish("orders.created", order, timeout=TIMEOUT)
    except BusError as error:
        raise HTTPException(503, "The order was not accepted. Try again.") from error
    try:
        await receipt.wait(TIMEOUT)
    except Refused as error:
        raise HTTPException(503, "The broker refused the order. Try again.") from error
    except (TimeoutError, Closed):
        # The event may have gone out, or still go, so a client that retried an error would order
        # twice. It is lost if this process ends before the broker is back: `store=` prevents that.
        return {"event": receipt.id, "confirmed": False}
    return {"event": receipt.id, "confirmed": True}


@app.get("/invoices")
async def list_invoices():
    return invoices


@app.get("/ready")
async def ready():
    is_ready = bus.status().ready
    return JSONResponse({"ready": is_ready}, 200 if is_ready else 503)
