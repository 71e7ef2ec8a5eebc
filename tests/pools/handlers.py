"""Handlers for child processes, which report by publishing on their copy of `bus`."""

import asyncio
import contextvars
import logging
import os
import signal
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

from eventbus import Bus, Event, Reject, Unroutable
from tests.support.waiting import wait_until

bus = Bus()
other = Bus()
layers = contextvars.ContextVar("layers", default=())


@dataclass
class Order:
    id: int


class Awkward(ConnectionError):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")
        self.lock = threading.Lock()


def report(event, **more):
    bus.publish("seen", {"data": event.data, "attempt": event.attempt, "pid": os.getpid(), **more})


def obey(event):
    match event.data, event.attempt:
        case "exit", 1:
            os._exit(3)
        case "kill", 1:
            os.kill(os.getpid(), signal.SIGKILL)
        case "hang", 1:
            threading.Event().wait()
        case "sys.exit", 1:
            sys.exit(1)
        case "awkward", 1:
            raise Awkward("this", "that")
        case "wrong", _:
            raise KeyError("wrong")
        case "reject", _:
            raise Reject("not for us")
        case "nack", _ if not event.redelivered:
            return event.nack()
        case "event.reject", _:
            return event.reject("by hand")
        case "unheard", _:
            bus.publish("nobody.listens", mandatory=True)
            return None
        case "caught", _:
            try:
                bus.publish("nobody.listens", mandatory=True).wait(30)
            except Unroutable:
                return report(event)
        case "other", _:
            other.publish("seen", "on the other bus", headers={"n": 1}).wait(30)
        case "thread", _:
            thread = threading.Thread(target=report, args=(event,))
            thread.start()
            return thread.join()
    return report(event)


def when_told(event):
    wait_until(Path(event.data).exists, 60)
    report(event)


def ack_later(event):
    if event.data == "ack" or event.redelivered:
        threading.Timer(0.05, event.ack).start()
    report(event)


def double(event: Event[Order]):
    return Order(event.data.id * 2)


def count(events):
    bus.publish("seen", [event.data for event in events])


def trace_id(event):
    from opentelemetry import trace

    bus.publish("seen", f"{trace.get_current_span().get_span_context().trace_id:032x}")


async def later(event):
    await asyncio.sleep(0)
    report(event, layers=layers.get())


def plain_layer(event, call_next):
    layers.set((*layers.get(), "plain"))
    return call_next(event)


async def async_layer(event, call_next):
    token = layers.set((*layers.get(), "async"))
    try:
        return await call_next(event)
    finally:
        layers.reset(token)


def log(event):
    logger = logging.getLogger("shop.orders")
    logger.debug("debug %s", event.data)
    logger.info("info %s", event.data, extra={"order": Order(7), "lock": threading.Lock()})
    logger.info("%d", "not a number")
    try:
        raise Awkward("this", "that")
    except Awkward:
        logger.exception({"structured": True})
    if event.data == "kill":
        os.kill(os.getpid(), signal.SIGKILL)


def fail_to_set_up():
    raise AttributeError("no settings")


IMPORTER = os.getpid()


def note(event):
    """Tells of its call in a file, since a publish would end its slice."""
    if event.data is None:
        return None
    folder, job = Path(event.data[0]), event.data[1]
    with open(folder / "calls", "a") as calls:
        print(job, event.attempt, *["in a fork"] * (os.getpid() != IMPORTER), file=calls)
    match job:
        case "wait":
            wait_until((folder / "go").exists, 60)
        case "fork":
            if fork := os.fork():  # The fork returns from the handler.
                os.waitpid(fork, 0)
        case "nack-all" if not event.redelivered:
            event.nack(multiple=True)
        case "exit" | "kill" | "hang" | "awkward" if event.attempt == 1:
            obey(Event(event.topic, job, event._delivery))
        case "publish":
            bus.publish("nobody.listens", mandatory=True)
        case "change":
            event.data[1] = "changed"
    return job
