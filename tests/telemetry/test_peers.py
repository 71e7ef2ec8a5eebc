"""Other propagators, exchanges that the bus did not bind, and groups that share a filter."""

import pika
import pytest
from opentelemetry import baggage, propagate
from opentelemetry.propagators.aws import AwsXRayPropagator
from opentelemetry.propagators.textmap import TextMapPropagator, default_getter, default_setter

from eventbus import Broker, Bus, Exchange, Queue, Retry
from tests.support import wait_until
from tests.telemetry.helpers import TIMEOUT, fail_once, ident, ignore

GROUP = "messaging.consumer.group.name"
EXCHANGE = "messaging.rabbitmq.exchange_name"


@pytest.fixture
def use():
    before = propagate.get_global_textmap()
    yield propagate.set_global_textmap
    propagate.set_global_textmap(before)


@pytest.mark.parametrize("protocol", ["local", "5", "3.1.1", "amqp", "amqp1"])
def test_x_ray_gives_one_trace(otel, use, request, protocol):
    use(AwsXRayPropagator())
    broker = None
    if protocol.startswith("amqp"):
        url = request.getfixturevalue("vhost4").url
        with Bus(url) as bus:  # AMQP 1.0 declares no exchange.
            bus.publish("declared").wait(TIMEOUT)
        broker = url.replace("amqp:", f"{protocol}:")
    elif protocol != "local":
        broker = Broker(request.getfixturevalue("mqtt_url"), mqtt_version=protocol)
    codec = "cloudevents" if protocol == "3.1.1" else "json"
    with otel.bus(broker, codec=codec, settings={"parent": True}) as bus:
        bus.subscribe("a", ignore)
        bus.publish("a", 1)
        [publish], [deliver] = otel.publishes(1), otel.delivers(1)
    assert deliver.context.trace_id == publish.context.trace_id
    assert deliver.parent.span_id == ident(publish)


def test_a_context_replaces_the_one_in_the_headers_in_any_case(otel, use):
    use(AwsXRayPropagator())
    events = []
    with otel.bus() as bus:
        bus.subscribe("a", events.append)
        bus.publish("a", 1, headers={"x-amzn-trace-id": "old"})
    assert list(events[0].headers) == ["X-Amzn-Trace-Id"]


@pytest.mark.parametrize("name", ["x-amzn-trace-id", "X-AMZN-TRACE-ID"])
def test_another_client_may_spell_the_header_otherwise(otel, use, mqtt_url, name):
    use(AwsXRayPropagator())
    header = "Root=1-5759e988-bd862e3fe1be46a994272793;Parent=53995c3f42cd8ad8;Sampled=1"
    with otel.bus(mqtt_url, settings={"parent": True}) as bus, Bus(mqtt_url) as untraced:
        bus.subscribe("a", ignore).wait_ready(TIMEOUT)
        untraced.publish("a", 1, headers={name: header})
        [deliver] = otel.delivers(1)
    assert deliver.context.trace_id == 0x5759E988BD862E3FE1BE46A994272793


class Prefixed(TextMapPropagator):
    """Sends each item of baggage as a header, and finds them by their prefix, as Jaeger's does."""

    fields = frozenset()

    def __init__(self, prefix):
        self.prefix = prefix

    def inject(self, carrier, context=None, setter=default_setter):
        setter.set(carrier, f"{self.prefix}UserId", "7")

    def extract(self, carrier, context=None, getter=default_getter):
        for name in getter.keys(carrier):
            if name.startswith(self.prefix):
                item = name.removeprefix(self.prefix), getter.get(carrier, name)[0]
                context = baggage.set_baggage(*item, context)
        return context


@pytest.mark.parametrize("prefix", ["ctx-", "X-Ctx-"])
def test_a_propagator_finds_the_names_that_it_wrote(otel, use, prefix):
    use(Prefixed(prefix))
    seen = []
    with otel.bus() as bus:
        bus.subscribe("a", lambda event: seen.append(dict(baggage.get_all())))
        bus.publish("a", 1)
    assert seen == [{"UserId": "7"}]


@pytest.mark.parametrize("convention", ["links", "semconv"])
def test_a_span_names_the_exchange_that_its_event_came_through(otel, vhost4, convention):
    with otel.bus(vhost4.url, settings={"convention": convention}) as bus:
        bus.subscribe(Queue("jobs"), ignore)
        bus.subscribe("k", ignore, group="billing")
        bus.wait_ready(TIMEOUT)
        with pika.BlockingConnection(pika.URLParameters(vhost4.url)) as connection:
            for queue in ("jobs", "billing"):
                connection.channel().queue_bind(queue, "amq.direct", "k")
        for address in (Exchange("amq.direct", "direct", "k"), "k", Queue("jobs")):
            bus.publish(address, 1)
        delivers, settles = otel.delivers(4), otel.settles(4)
    if convention == "links":
        found = [(one.name, one.links[0].attributes.get(EXCHANGE, "")) for one in delivers]
        assert sorted(found) == [
            ("billing deliver", "amq.direct"),
            ("billing deliver", "events"),
            ("jobs deliver", ""),
            ("jobs deliver", "amq.direct"),
        ]
    for spans in (delivers, settles) if convention == "semconv" else ():
        names = sorted(span.attributes["messaging.destination.name"] for span in spans)
        assert names == ["amq.direct:k:billing", "amq.direct:k:jobs", "events:k:billing", "jobs"]


def test_a_parked_retry_names_the_exchange_of_its_group(otel, vhost4):
    with otel.bus(vhost4.url) as bus:
        bus.subscribe("k", fail_once, group="billing", retry=Retry(delay=0.5))
        bus.publish("k", 1)
        delivers = otel.delivers(2)
    assert [span.links[0].attributes[EXCHANGE] for span in delivers] == ["events"] * 2


@pytest.mark.parametrize("remote", [True, False])
@pytest.mark.parametrize("convention", ["links", "semconv"])
def test_groups_on_one_filter_are_told_apart(otel, mqtt_url, remote, convention):
    with otel.bus(mqtt_url if remote else None, settings={"convention": convention}) as bus:
        for group in ("billing", "email", None):
            bus.subscribe("orders.#", ignore, group=group)
        bus.publish("orders.created", 1)
        spans = otel.delivers(3), otel.settles(3)
        wait_until(lambda: len(otel.points("messaging.client.operation.duration")) == 4, TIMEOUT)
    points = map(otel.points, ["messaging.client.consumed.messages", "messaging.process.duration"])
    for found in (*spans, *points):
        assert sorted(one.attributes.get(GROUP, "") for one in found) == ["", "billing", "email"]
