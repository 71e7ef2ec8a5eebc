"""A small service that runs on either version of the library.

Tests use `Service` directly for the current code. As a script, with the released source on its
path, this file reads calls to a `Service` from the standard input, one JSON list to a line.
"""

import json
import sys
import traceback

import actors
import eventbus
from eventbus import (
    Address,
    Broker,
    Bus,
    Connector,
    Exchange,
    Forwarder,
    Group,
    Queue,
    Reject,
    Retry,
)

PATIENCE = 30
RETRY = Retry(attempts=2, delay=0.5)
"""The shortest delay for which a retry is parked on the broker or in the store."""


def address(text):
    """`queue:jobs` is a queue, `group:billing` a group of all orders, and the rest are topics."""
    kind, _, name = text.partition(":")
    if kind == "queue":
        return Queue(name)
    return Group(name, "orders.#") if kind == "group" else text


def describe(event):
    fields = ("id", "topic", "data", "attempt", "content_type", "correlation_id")
    return {name: getattr(event, name) for name in fields} | {"headers": dict(event.headers)}


def provisioned_bus(url, handler, **options):
    """The program for which the files data/topology-*.json were exported."""
    bus = Bus(Broker(url, **options), name="shop")
    bus.subscribe("orders.#", handler, group="billing", retry=RETRY)
    bus.subscribe("accounts.*", handler, group="ledger", key=lambda event: event.topic)
    bus.subscribe(Queue("jobs", limit=100), handler)
    bus.subscribe(Exchange("regions", "headers", match={"eu": True}), handler, group="europe")
    bus.subscribe("news.*", handler, limit=100, overflow="dead_letter")
    bus.subscribe("prices.quote", lambda event: event.data * 2, group="prices")
    bus.declare(Group("audit", "orders.#"))
    return bus


class Service:
    """A bus whose handler does what each event's data says. Arguments and results fit JSON."""

    def __init__(self):
        self._bus = None
        self._subscriptions = {}
        self._calls = []
        self._fixed = False

    def start(self, urls=(), store=None, east=None, ready=True, codec="json", **options):
        """`east` is the URL of a connector, and `options` are those of each `Broker`."""
        brokers = [Broker(url, **options) for url in urls] or None
        connectors = [Connector("east", east, [Address("all", "#")])] if east else []
        self._bus = Bus(brokers, name="shop", store=store, codec=codec, connectors=connectors)
        self._bus.start()
        if ready:
            self._bus.wait_ready(PATIENCE)

    def stop(self):
        if self._bus is not None:
            self._bus.stop(PATIENCE)
            self._bus = None

    def subscribe(self, source):
        def handle(event):
            self._calls.append(describe(event))
            if self._fixed:
                return
            if event.data == "reject":
                raise Reject("not wanted")
            if event.data == "fail and pause":  # So that the retry is left for somebody else.
                self._subscriptions[source].pause()
            if event.data in ("fail", "fail and pause"):
                raise RuntimeError("no good")

        self._subscriptions[source] = self._bus.subscribe(address(source), handle, retry=RETRY)
        self._subscriptions[source].wait_ready(PATIENCE)

    def unsubscribe(self, source):
        self._subscriptions.pop(source).unsubscribe()

    def fix(self):
        """Handle every event from now on, whatever its data says."""
        self._fixed = True

    def forward(self):
        """Forward the queue `outgoing` to the connector's queue `jobs`."""
        ship = Forwarder("ship", Queue("outgoing"), Queue("east/jobs"), "out")
        self._bus.configure(forwarders=[ship])

    def serve_quotes(self):
        self._bus.subscribe("prices.quote", lambda event: event.data * 2).wait_ready(PATIENCE)

    def request(self, topic, data):
        try:
            return self._bus.request(topic, data, timeout=PATIENCE)
        except eventbus.RemoteError as error:
            return f"RemoteError: {error}"

    def publish(self, target, data, **options):
        self._bus.publish(address(target), data, **options).wait(PATIENCE)

    def declare(self, source):
        self._bus.declare(address(source))

    def dead_letters(self, source):
        cause = ("group", "reason", "error", "attempts")
        return [
            describe(letter.event) | {name: getattr(letter, name) for name in cause}
            for letter in self._bus.dead_letters(address(source))
        ]

    def replay(self, source):
        return self._bus.replay(address(source))

    def delete(self, source):
        self._bus.delete(address(source))

    def calls(self):
        """The event of each call of the handler so far."""
        return list(self._calls)

    def status(self):
        return self._bus.status().as_dict()

    def topology(self, url, **options):
        return provisioned_bus(url, print, **options).topology()

    def source_files(self):
        return [eventbus.__file__, actors.__file__]


def main():
    service = Service()
    for line in sys.stdin:
        name, arguments, options = json.loads(line)
        try:
            answer = {"result": getattr(service, name)(*arguments, **options)}
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
