"""The names that dashboards, alerts and probes use: status, metrics, spans, routes and loggers."""

import json
import logging
import sys
import urllib.error
import urllib.request

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client.parser import text_string_to_metric_families

from actors.supervision import Actor
from eventbus import Address, Bus, Connector, Forwarder, Queue, Retry, Telemetry
from tests.released.helpers import PATIENCE, Like, assert_includes, environment, fail, ignore
from tests.support import Process, free_port, wait_until

TEXT = Like("(?s).+")


def part(**counters):
    return {"ready": True, "message": TEXT, "counters": counters}


def bridged(url, **options):
    east = Connector("east", url, [Address("all", "#")])
    ship = Forwarder("ship", Queue("outgoing"), Queue("east/jobs"), "out")
    return Bus(url, name="shop", connectors=[east], forwarders=[ship], **options)


def eventually(check):
    """Wait until `check` raises no AssertionError. If it always does, the last one is raised."""

    def passes():
        try:
            check()
        except AssertionError:
            return False
        return True

    wait_until(passes, PATIENCE, check)


def test_status_keys_and_counters(mqtt_url):
    with bridged(mqtt_url) as bus:
        bus.subscribe("orders.#", fail, group="billing", retry=Retry(2, delay=0), workers=3)
        bus.subscribe("orders.*", ignore)
        bus.subscribe(Queue("work"), ignore)
        bus.wait_ready(PATIENCE)
        bus.publish("orders.created")
        bus.publish("east/news.today")
        settled = {"received": 1, "in_flight": 0, "restarts": 0}
        sent = {"published": 1, "confirmed": 1, "failed": 0, "pending": 0, "reconnects": 0}
        expected = {
            "ready": True,
            "live": True,
            "message": "ready",
            "pending": 0,
            "subscriptions": {
                "billing": part(failed=2, retried=1, dead=1, acked=0, workers=3),
                "orders.*": part(**settled, acked=1, failed=0, retried=0, dead=0, workers=1),
                "work": part(received=0),
            },
            "connections": {"broker/out": part(failed=0, pending=0), "east/out": part(**sent)},
            "connectors": {"east": part(**sent)},
            "forwarders": {"ship": part(forwarded=0, failed=0, looped=0, retried=0, in_flight=0)},
        }
        eventually(
            lambda: assert_includes(json.loads(json.dumps(bus.status().as_dict())), expected)
        )


def test_the_names_of_connections_in_status(vhost4, mqtt_url):
    with Bus([vhost4.url, mqtt_url]) as bus:
        bus.subscribe("orders.#", ignore, group="billing")
        bus.wait_ready(PATIENCE)
        connections = bus.status().as_dict()["connections"]
    sending = part(reconnects=0, published=0, confirmed=0, failed=0, pending=0)
    assert_includes(
        connections,
        {"broker/out": sending, "broker/in": part(reconnects=0), "broker2/out": sending},
    )


def test_state_changes_are_events(mosquitto):
    events = []
    bus = bridged(mosquitto.url)
    bus.subscribe("$bus.#", events.append)
    bus.subscribe("orders.#", ignore, group="billing")

    def wait_for(*expected):
        def missing():
            heard = {(one.topic, one.data["name"], one.data["ready"]) for one in list(events)}
            return set(expected) - heard

        wait_until(lambda: not missing(), PATIENCE, lambda: (missing(), events))

    parts = {
        "connection": "broker/out",
        "subscription": "billing",
        "connector": "east",
        "forwarder": "ship",
    }
    with bus:
        wait_for(*((f"$bus.{kind}.up", name, True) for kind, name in parts.items()))
        wait_for(("$bus.ready", None, True))
        events.clear()
        mosquitto.kill()
        wait_for(*((f"$bus.{kind}.down", name, False) for kind, name in parts.items()))
        wait_for(("$bus.unready", None, False))
    assert [event.data["message"] for event in events] == [TEXT] * len(events)


MESSAGING = {"messaging.system", "messaging.operation.name", "messaging.destination.template"}
MESSAGING |= {"server.address", "server.port"}
METRICS = {
    "messaging.client.sent.messages": ("counter", "{message}", MESSAGING),
    "messaging.client.consumed.messages": ("counter", "{message}", MESSAGING),
    "messaging.client.operation.duration": (
        "histogram",
        "s",
        MESSAGING | {"messaging.operation.type"},
    ),
    "messaging.process.duration": ("histogram", "s", MESSAGING | {"error.type"}),
    "eventbus.connection.up": ("gauge", "", {"name"}),
    "eventbus.connection.reconnects": ("counter", "{reconnect}", {"name"}),
    "eventbus.publishes.pending": ("up-down counter", "{message}", {"name"}),
    "eventbus.deliveries.in_flight": ("up-down counter", "{message}", {"name"}),
    "eventbus.retries": ("counter", "{message}", {"name"}),
    "eventbus.dead_letters": ("counter", "{message}", {"name"}),
    "eventbus.actor.restarts": ("counter", "{restart}", {"name"}),
    "eventbus.connector.ready": ("gauge", "", {"name"}),
    "eventbus.forwarder.ready": ("gauge", "", {"name"}),
    "eventbus.forwarder.forwarded": ("counter", "{message}", {"name"}),
    "eventbus.forwarder.failed": ("counter", "{message}", {"name"}),
}


def collect(reader):
    """The metrics of the scope `eventbus`, by name."""
    data = reader.get_metrics_data()
    scopes = [s for r in (data.resource_metrics if data else ()) for s in r.scope_metrics]
    return {m.name: m for one in scopes if one.scope.name == "eventbus" for m in one.metrics}


def instrument(metric):
    kind = type(metric.data).__name__.lower()
    if kind == "sum":
        return "counter" if metric.data.is_monotonic else "up-down counter"
    return kind


def labels(metric):
    return [dict(point.attributes) for point in metric.data.data_points]


@pytest.fixture
def reader():
    return InMemoryMetricReader()


@pytest.fixture
def metered(reader):
    return Telemetry(meter_provider=MeterProvider([reader], shutdown_on_exit=False))


def test_metric_names_units_and_labels(vhost4, reader, metered):
    def check():
        metrics = collect(reader)
        found = {
            name: (instrument(one), one.unit, METRICS[name][2] & set().union(*labels(one)))
            for name, one in metrics.items()
            if name in METRICS
        }
        assert found == METRICS
        assert "Connection" in [one["name"] for one in labels(metrics["eventbus.actor.restarts"])]
        assert "broker/out" in [one["name"] for one in labels(metrics["eventbus.connection.up"])]

    with bridged(vhost4.url, telemetry=metered) as bus:
        bus.subscribe("orders.#", fail, group="billing")
        bus.publish("orders.created").wait(PATIENCE)
        bus.wait_ready(PATIENCE)
        vhost4.close_connections()
        eventually(check)
        bus.wait_ready(PATIENCE)


def test_what_is_dropped_is_counted_by_its_reason(reader, metered):
    bus = Bus(telemetry=metered)
    subscription = bus.subscribe("news", ignore, group="latest", limit=1, overflow="drop_oldest")
    with bus:
        subscription.pause()

        def dropped():
            bus.publish("news")
            status = bus.status()
            parts = [*status.connections.values(), *status.subscriptions.values()]
            return any(one.counters.get("dropped_overflow") for one in parts)

        wait_until(dropped, PATIENCE, bus.status)
        metric = collect(reader)["eventbus.dropped"]
        subscription.resume()
    assert (instrument(metric), metric.unit) == ("counter", "{message}")
    assert (TEXT, "overflow") in [(one["name"], one["reason"]) for one in labels(metric)]


SERVER = {"messaging.system": "rabbitmq", "server.address": "127.0.0.1"}
SPANS = {
    "links": {
        "events publish": (
            "PRODUCER",
            {
                "messaging.operation": "send",
                "messaging.destination": "events",
                "messaging.destination_kind": "topic",
                "messaging.message_id": "one",
                "messaging.conversation_id": "cart",
                "messaging.rabbitmq.exchange_name": "events",
                "messaging.rabbitmq.routing_key": "orders.created",
            },
        ),
        "billing deliver": (
            "CONSUMER",
            {
                "messaging.operation": "deliver",
                "messaging.destination": "billing",
                "messaging.destination_kind": "queue",
                "eventbus.attempt": 1,
                "eventbus.redelivered": False,
            },
        ),
        "billing settle": (
            "CLIENT",
            {"messaging.operation": "settle", "eventbus.settle.type": "ack"},
        ),
        "mail settle": (
            "CLIENT",
            {
                "eventbus.settle.type": "reject",
                "eventbus.settle.requeue": False,
                "error.type": TEXT,
            },
        ),
    },
    "semconv": {
        "publish events": (
            "PRODUCER",
            {
                "messaging.system.name": "rabbitmq",
                "messaging.operation.name": "publish",
                "messaging.operation.type": "send",
                "messaging.destination.template": "events",
                "messaging.destination.name": "events:orders.created",
                "messaging.message.id": "one",
                "messaging.message.conversation_id": "cart",
                "messaging.rabbitmq.destination.routing_key": "orders.created",
                "rabbitmq.destination.routing_key": "orders.created",
            },
        ),
        "process billing": (
            "CONSUMER",
            {
                "messaging.operation.name": "process",
                "messaging.operation.type": "process",
                "messaging.destination.template": "billing",
                "messaging.destination.name": "events:orders.created:billing",
                "messaging.message.id": "one",
                "messaging.rabbitmq.message.delivery_tag": 1,
                "eventbus.attempt": 1,
            },
        ),
        "ack billing": (
            "CLIENT",
            {"messaging.operation.name": "ack", "messaging.operation.type": "settle"},
        ),
        "reject mail": ("CLIENT", {"eventbus.settle.type": "reject"}),
    },
}


def spans_of(url, convention="links"):
    """The spans of one event that one group handles and another fails on, by name."""
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    with Bus(url, name="shop", telemetry=Telemetry(provider, convention=convention)) as bus:
        bus.subscribe("orders.#", ignore, group="billing")
        bus.subscribe("orders.*", fail, group="mail")
        bus.publish("orders.created", id="one", correlation_id="cart")

        def settled():
            return [span for span in exporter.get_finished_spans() if span.kind.name == "CLIENT"]

        wait_until(lambda: len(settled()) >= 2, PATIENCE)
    spans = exporter.get_finished_spans()
    return {span.name: span for span in spans if span.instrumentation_scope.name == "eventbus"}


@pytest.mark.parametrize("convention", SPANS)
def test_span_names_and_attributes_on_rabbitmq(vhost4, convention):
    spans = spans_of(vhost4.url, convention)
    server = SERVER | {"server.port": vhost4.broker.port}
    assert_includes(
        {name: {span.kind.name: dict(span.attributes)} for name, span in spans.items()},
        {name: {kind: server | own} for name, (kind, own) in SPANS[convention].items()},
    )


@pytest.mark.parametrize(
    ("system", "names"),
    [
        ("eventbus", ["shop publish", "orders.# deliver", "orders.# settle"]),
        ("mqtt", ["broker publish", "orders/# deliver", "orders/# settle"]),
    ],
)
def test_span_names_elsewhere(request, system, names):
    spans = spans_of(request.getfixturevalue("mqtt_url") if system == "mqtt" else None)
    found = {name: dict(span.attributes) for name, span in spans.items()}
    assert_includes(found, {name: {"messaging.system": system} for name in names})
    assert found[names[0]]["eventbus.topic"] == Like("orders[./]created")


PROGRAM = """
import os
from eventbus import Bus

bus = Bus(os.environ["BROKER"], name="shop")
bus.subscribe("orders.#", lambda event: bus.publish("invoices.sent"), group="billing")
"""
PROMETHEUS = {
    "messaging_client_sent_messages_total": {"messaging_system", "messaging_operation_name"},
    "messaging_client_consumed_messages_total": {"messaging_destination_template"},
    "messaging_client_operation_duration_seconds_bucket": {"messaging_operation_type", "le"},
    "messaging_process_duration_seconds_count": {"server_address", "server_port"},
    "eventbus_connection_up": {"name"},
    "eventbus_connection_reconnects_total": {"name"},
    "eventbus_publishes_pending": {"name"},
    "eventbus_deliveries_in_flight": {"name"},
    "eventbus_retries_total": {"name"},
    "eventbus_dead_letters_total": {"name"},
}


def get(port, route):
    """The status code, the content type and the text; or None while nothing listens."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        answer = opener.open(f"http://127.0.0.1:{port}{route}", timeout=PATIENCE)
    except urllib.error.HTTPError as error:
        answer = error
    except urllib.error.URLError:
        return None
    with answer:
        return answer.status, answer.headers.get_content_type(), answer.read().decode()


def test_the_routes_of_listen(tmp_path, mosquitto):
    (tmp_path / "shop.py").write_text(PROGRAM)
    port, log = free_port(), tmp_path / "log"
    command = [sys.executable, "-m", "eventbus", "run", "shop:bus", "--listen", str(port)]

    def check_metrics():
        code, kind, text = get(port, "/metrics")
        assert (code, kind) == (200, "text/plain")
        samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
        found = {
            s.name: PROMETHEUS[s.name] & set(s.labels) for s in samples if s.name in PROMETHEUS
        }
        assert found == PROMETHEUS

    with Process(command, log=log, env=environment(BROKER=mosquitto.url), cwd=tmp_path) as process:
        wait_until(lambda: get(port, "/ready") == (200, "text/plain", "ready\n"), 60, log.read_text)
        assert get(port, "/live") == (200, "text/plain", "live\n")
        with Bus(mosquitto.url) as bus:
            bus.publish("orders.created").wait(PATIENCE)
        eventually(check_metrics)
        code, kind, text = get(port, "/status")
        assert (code, kind) == (200, "application/json")
        expected = {"ready": True, "live": True, "subscriptions": {"billing": part(received=1)}}
        assert_includes(json.loads(text), expected)

        mosquitto.kill()
        wait_until(lambda: get(port, "/ready")[0] == 503, PATIENCE)
        assert get(port, "/live")[0] == 200
        process.stop()
        assert process.wait() == 0, log.read_text()


class Broken(Actor):
    def on_start(self):
        raise RuntimeError("no good")


def test_logger_names(caplog):
    def loggers():
        names = {one.name for one in caplog.records if one.levelno >= logging.WARNING}
        caplog.clear()
        return names

    with Bus() as bus:
        bus.subscribe("orders.#", fail)
        bus.publish("orders.created")
    assert "eventbus" in loggers()

    actor = Broken()
    actor.spawn()
    assert actor.join(PATIENCE)
    assert "actors" in loggers()
