"""A web service that publishes orders and handles them, with a readiness route.

Run it with: EVENTBUS_BROKER=amqp://localhost uvicorn fastapi_service:app
"""

import os
from contextlib import asynccontextmanager

from fastapi import FastAPI, HTTPException
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from eventbus import BusError, Event
from eventbus.aio import AsyncBus


class Order(BaseModel):
    id: int
    total: float


bus = AsyncBus(os.environ.get("EVENTBUS_BROKER"), name="shop")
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
        receipt = await bus.publish("orders.created", order, timeout=5)
        await receipt.wait(5)
    except (BusError, TimeoutError) as error:
        raise HTTPException(503, "The order is not confirmed. Try again.") from error
    return {"event": receipt.id}


@app.get("/invoices")
async def list_invoices():
    return invoices


@app.get("/ready")
async def ready():
    is_ready = bus.status().ready
    return JSONResponse({"ready": is_ready}, 200 if is_ready else 503)
