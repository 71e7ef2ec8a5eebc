"""No bus here with a broker is ever started, so nothing connects to its URL."""

import json
import subprocess
import sys
from collections.abc import Awaitable
from dataclasses import dataclass

import pytest

from eventbus import (
    Address,
    Batch,
    Broker,
    Bus,
    Connector,
    Event,
    Exchange,
    Forwarder,
    Group,
    Queue,
    Router,
    topic,
)
from eventbus.aio import AsyncBus
from eventbus.testing import TestBus, override

AMQP, MQTT = "amqp://rabbit.invalid/shop", "mqtt://mosquitto.invalid"


@topic("orders.created")
@dataclass
class Created:
    id: int


@topic("orders.paid")
@dataclass
class Paid:
    cents: int


def bill(order: Created):
    """Send the invoice.

    It is due in a month.
    """


def quote(event: Event[Created]) -> Paid: ...


def follow(document, reference):
    for step in reference["$ref"].split("/")[1:]:
        document = document[step]
    return document


def summary(document):
    """The action, address and messages of each operation."""
    return [
        (
            one["action"],
            follow(document, one["channel"])["address"],
            *(message["$ref"].rpartition("/")[2] for message in one.get("messages", ())),
        )
        for one in document["operations"].values()
    ]


def servers(document, channel):
    return [one["$ref"].rpartition("/")[2] for one in document["channels"][channel]["servers"]]


def test_the_parser_refuses_a_wrong_document(parser, checked):
    (bus := Bus()).subscribe("a.*", print)
    document = checked(bus)
    assert list(document["channels"]["a.word"]["parameters"]) == ["word2"]
    document["channels"]["a.word"]["address"] = "a.#"
    assert parser.problems(document)


def test_a_bus_with_nothing_has_a_document(checked):
    document = checked(Bus(name="idle"))
    assert (document["info"]["title"], document["channels"]) == ("idle", {})


@pytest.mark.parametrize("kind", [Bus, AsyncBus, TestBus])
def test_each_handler_of_a_router_is_an_operation(checked, kind):
    router, bus = Router(group="billing"), kind()
    router.subscribe(Created, bill)
    router.subscribe([Paid, "refunds.*"], lambda event: None)
    router.schedule(Paid(1), name="fee", cron="0 3 * * *", tz="Europe/Berlin")
    bus.include(router)
    document = checked(bus)
    assert summary(document) == [
        ("receive", "orders.created", "Created"),
        ("receive", "orders.paid", "Paid"),
        ("receive", "refunds.{word2}"),
        ("send", "orders.paid", "Paid"),
    ]
    first, *_, tick = document["operations"].values()
    assert (first["title"], first["x-eventbus-group"]) == ("bill", "billing")
    assert first["description"] == "Send the invoice.\n\nIt is due in a month."
    assert tick["x-eventbus-schedule"] == {"name": "fee", "ticks": "cron 0 3 * * * Europe/Berlin"}


def test_a_partitioned_group_is_one_operation(checked):
    (bus := Bus(AMQP)).subscribe(Created, bill, group="billing", partitions=4)
    (operation,) = checked(bus)["operations"].values()
    assert (operation["x-eventbus-group"], operation["x-eventbus-partitions"]) == ("billing", 4)


def test_the_document_follows_subscriptions_and_not_traffic(checked):
    bus = Bus()
    bus.subscribe(Created, bill, weak=True)
    before = checked(bus)
    with override(bus):
        assert bus.asyncapi() == before
    with bus:
        bus.publish("users.7", 1)
        bus.request(Created(1))
        with bus.stream(Paid):
            tick = bus.schedule("tick", name="tick", every=3600)
            assert summary(checked(bus))[1:] == [
                ("receive", "orders.paid", "Paid"),
                ("send", "tick"),
            ]
            tick.cancel()
        assert bus.asyncapi() == before


def test_what_no_other_program_can_reach_is_left_out(checked, tmp_path):
    bus = Bus(MQTT, store=tmp_path / "store", database=f"sqlite:///{tmp_path}/db")
    bus.subscribe("jobs", print, group="workers")
    bus.subscribe("$bus.#", print)
    bus.subscribe("!!GLOBAL_DLQ", print)
    bus.subscribe("hook", print, inline=True)
    document = checked(bus)
    assert summary(document) == [("receive", "jobs")]
    assert list(document["servers"]) == ["broker"]
    assert list(tmp_path.iterdir()) == []


def test_each_protocol_has_its_own_spelling(checked):
    bus = Bus([AMQP, MQTT, "amqp://other.invalid/shop"])
    bus.subscribe("sensors/+/v1.2/#", print)
    bus.subscribe(Queue("mail"), bill)
    document = checked(bus)
    assert [line[1] for line in summary(document)] == [
        "sensors.{word2}.v1%2E2.{words4}",
        "sensors/{word2}/v1.2/{words4}",
        "mail",
        "eventbus-queue/mail",
    ]
    pattern = next(iter(document["channels"].values()))
    assert pattern["x-eventbus-pattern"] == "sensors.*.v1%2E2.#"
    exchange = {"name": "events", "type": "topic", "vhost": "shop"}
    assert pattern["bindings"]["amqp"]["exchange"] == exchange
    assert document["channels"]["mail"]["bindings"]["amqp"]["is"] == "queue"
    assert servers(document, "mail") == ["broker", "broker3"]
    assert servers(document, "mail_2") == ["broker2"]


def test_exchanges_and_declared_queues_are_channels(checked):
    bus = Bus(AMQP)
    bus.subscribe(Exchange("logs", "topic", "app.*"), print)
    bus.subscribe(Exchange("stars", "direct", "*"), print)
    bus.subscribe(Exchange("docs", "headers", match={"format": "pdf"}), print)
    bus.subscribe(Exchange("dice", "x-random"), print)
    bus.schedule(Exchange("all", "fanout"), b"beat", name="beat", every=5)
    bus.declare(Queue("later"), Group("audit", Paid))
    document = checked(bus)
    assert [line[1] for line in summary(document)] == ["app.{word2}", "*", "", "", ""]
    channels = document["channels"]
    assert channels["docs"]["x-eventbus-exchange"]["match"] == {"format": "pdf"}
    assert channels["all"]["bindings"]["amqp"]["exchange"]["type"] == "fanout"
    assert (channels["later"]["address"], [*channels["orders.paid"]["messages"]]) == (
        "later",
        ["Paid"],
    )


def test_odd_names_stay_text_and_stay_apart(checked):
    bus, topics = Bus(name="<é>"), ["a b", "a_b", "a~b", "größe", "a.{id}.why?"]
    for text in topics:
        bus.subscribe(text, print)
    bus.subscribe(Queue("#1"), print)
    channels = checked(bus)["channels"].values()
    values = [{n: p["enum"][0] for n, p in one.get("parameters", {}).items()} for one in channels]
    filled = [one["address"].format(**own) for one, own in zip(channels, values, strict=True)]
    assert filled == [*topics, "#1"]


def test_a_return_annotation_is_the_reply(checked):
    def later(event) -> "Awaitable[Created | Paid]": ...
    def silent(event) -> None: ...
    def many(events) -> int: ...
    def unknown(event) -> "Missing": ...  # noqa: F821

    bus = Bus(AMQP)
    for handler in (quote, later, silent, unknown):
        bus.subscribe(handler.__name__, handler)
    bus.subscribe("many", many, batch=Batch())
    document = checked(bus)
    replies = {o["title"]: o["reply"] for o in document["operations"].values() if "reply" in o}
    payloads = [
        follow(document, follow(document, r["messages"][0]))["payload"] for r in replies.values()
    ]
    created, paid = ({"$ref": f"#/components/schemas/{name}"} for name in ("Created", "Paid"))
    assert payloads == [paid, {"anyOf": [created, paid]}]
    assert follow(document, replies["quote"]["channel"])["address"] is None


def test_mqtt_311_has_no_replies(checked):
    (bus := Bus(f"{MQTT}?mqtt_version=3.1.1")).subscribe("quote", quote)
    assert "reply" not in checked(bus)["operations"]["receive.quote"]


def test_a_forwarder_receives_on_one_server_and_sends_on_another(checked):
    addresses = [Address("all", prefix="eu"), Address("open", prefix="open", expose="in")]
    forwarders = [
        Forwarder("tell", Group("audit", "orders.*"), "east/eu.#", "out", add_prefix="eu"),
        Forwarder("watch", Queue("prices"), "east/eu.prices", "in"),
    ]
    bus = Bus(connectors=[Connector("east", AMQP, addresses)], forwarders=forwarders)
    bus.subscribe(["east/eu.news", "eu.news"], bill)
    document = checked(bus)
    found = [
        (*line[:2], *servers(document, one["channel"]["$ref"].rpartition("/")[2]))
        for line, one in zip(summary(document), document["operations"].values(), strict=True)
    ]
    assert found == [
        ("receive", "orders.{word2}", "local"),
        ("send", "eu.orders.{word3}", "east"),
        ("receive", "eu.prices", "east"),
        ("send", "prices", "local"),
        ("receive", "open.{words2}", "east"),
        ("send", "east.open.{words3}", "local"),
        ("receive", "eu.news", "east"),
        ("receive", "eu.news", "local"),
    ]
    assert document["operations"]["send.prices"]["x-eventbus-forwarder"] == "watch"


def test_servers_have_no_secrets(checked, tmp_path):
    brokers = [
        Broker("amqps://SECRET:SECRET@a.invalid/shop", failover=["SECRET:SECRET2@b.invalid"]),
        Broker("wss://c.invalid/mqtt?token=SECRET", username="SECRET", password="SECRET"),
        "amqp1://SECRET:SECRET@d.invalid",
    ]
    databases = ["postgresql://SECRET@e.invalid/shop?password=SECRET", f"sqlite:///{tmp_path}/db"]
    documents = [checked(Bus(one)) for one in (brokers, *databases)]
    assert "SECRET" not in json.dumps(documents) and tmp_path.name not in json.dumps(documents)
    assert [(s["protocol"], s["host"]) for d in documents for s in d["servers"].values()] == [
        ("amqps", "a.invalid:5671"),
        ("amqps", "b.invalid:5671"),
        ("mqtts", "c.invalid:443"),
        ("amqp1", "d.invalid:5672"),
        ("postgresql", "e.invalid"),
        ("sqlite", "localhost"),
    ]


def test_it_costs_no_import_until_used_and_never_needs_pydantic():
    program = """
import sys, eventbus
bus = eventbus.Bus()
bus.subscribe("a", print)
assert "eventbus._asyncapi" not in sys.modules
assert bus.asyncapi()["channels"] and "pydantic" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
