"""The addresses that the bus uses over AMQP 1.0, as other clients see them."""

import pytest

from eventbus import Bus, Exchange, Queue
from tests.released.helpers import PATIENCE, Like, assert_includes

proton = pytest.importorskip("proton")
blocking = pytest.importorskip("proton.utils")

EVENT = {"id": "one", "correlation_id": "cart", "headers": {"shop": "north"}}


def test_addresses_on_rabbitmq(vhost4, channel):
    channel.exchange_declare("events", "topic", durable=True)
    channel.exchange_declare("logs", "direct", durable=True)
    for queue in ("jobs", "billing", "audit"):
        channel.queue_declare(queue, durable=True)
    channel.queue_bind("audit", "events", "orders.#")
    channel.queue_bind("audit", "logs", "error")

    with Bus(vhost4.url.replace("amqp", "amqp1", 1)) as bus:
        for address, queue, route in [
            ("orders/created", "audit", ("events", "orders.created")),
            (Exchange("logs", "direct", "error"), "audit", ("logs", "error")),
            (Queue("jobs"), "jobs", ("", "jobs")),
        ]:
            bus.publish(address, {"id": 7}, **EVENT).wait(PATIENCE)
            method, properties, body = channel.basic_get(queue, auto_ack=True)
            assert ((method.exchange, method.routing_key), body) == (route, b'{"id":7}')
            expected = {"message_id": "one", "correlation_id": "cart", "delivery_mode": 2}
            assert_includes(vars(properties), expected | {"headers": {"shop": "north"}})

        for address, options in [(Queue("jobs"), {}), ("#", {"group": "billing"})]:
            channel.basic_publish("", options.get("group", "jobs"), b"7")
            with bus.stream(address, **options) as stream:
                assert stream.get(PATIENCE).data == 7

        with bus.stream("news.*") as stream:
            stream.wait_ready(PATIENCE)
            (binding,) = [row for row in vhost4.bindings() if row["routing_key"] == "news.*"]
        expected = {"source_name": "events", "destination_name": Like(r"amq\.dyn-.+")}
        assert_includes(binding, expected)


def test_addresses_on_another_broker(proton_broker):
    client = blocking.BlockingConnection(
        f"{proton_broker.host}:{proton_broker.port}", timeout=PATIENCE
    )
    try:
        with Bus(proton_broker.url) as bus:
            for address, node in [("orders/created", "orders.created"), (Queue("jobs"), "jobs")]:
                bus.publish(address, {"id": 7}, **EVENT).wait(PATIENCE)
                message = client.create_receiver(node).receive(PATIENCE)
                assert (bytes(message.body), message.durable) == (b'{"id":7}', True)
                assert (message.id, message.correlation_id) == ("one", "cart")
                assert message.content_type == "application/json"
                assert_includes(message.properties, {"shop": "north"})

            for address, node in [("news/#", "news.#"), (Queue("work"), "work")]:
                with bus.stream(address) as stream:
                    client.create_sender(node).send(proton.Message(b"7", address="news.today"))
                    assert stream.get(PATIENCE).data == 7
    finally:
        client.close()
