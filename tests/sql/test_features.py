"""What stands on top of a transport works on a database too."""

import json
from queue import SimpleQueue

import pytest

from eventbus import (
    Address,
    Bus,
    Connector,
    ControlPlaneManager,
    Forwarder,
    Group,
    Queue,
    RemoteError,
    Unroutable,
)
from tests.sql.helpers import LONG, Heard, publish_all
from tests.support import wait_until
from tests.telemetry.helpers import ident, linked


def test_requests_are_answered_and_leave_nothing_behind(db, start):
    server, client = start(db.url), start(db.url)
    server.subscribe("halve", lambda event: event.data / 2, group="maths").wait_ready(LONG)
    assert [client.request("halve", n, timeout=LONG) for n in (2, 4)] == [1, 2]
    with pytest.raises(RemoteError, match="TypeError"):
        client.request("halve", "text", timeout=LONG)
    with pytest.raises(Unroutable):
        client.request("nobody", timeout=LONG)
    client.stop()
    assert db.query("SELECT name FROM {t}queues") == [("queue:maths",)]


def test_a_trace_crosses_the_database(db, otel):
    with otel.bus(db.url) as bus:
        Heard(bus, group="billing")
        publish_all(bus, [1])
        (sent,), (delivered,) = otel.publishes(1), otel.delivers(1)
    assert ident(sent) in linked(delivered)
    assert sent.attributes["messaging.system"] == db.url.partition(":")[0]
    shown = str([dict(span.attributes) for span in otel.spans])
    assert not db.pg or db.pg.server.password not in shown


def test_a_database_is_a_connector_in_both_directions(db, start):
    remote = start(db.url)
    heard = Heard(remote, Queue("jobs"))
    bus = start(
        connectors=[Connector("east", db.url, [Address("all", pattern="#")])],
        forwarders=[
            Forwarder("ship", Queue("outgoing"), Queue("east/jobs"), "out"),
            Forwarder("watch", Queue("incoming"), "east/orders.#", "in"),
        ],
    )
    forwarded, by_prefix = Heard(bus, Queue("incoming")), Heard(bus, "east/orders.#")
    publish_all(bus, range(50), Queue("outgoing"))
    publish_all(remote, range(50))
    assert heard.data(50) == forwarded.data(50) == by_prefix.data(50) == [*range(50)]


def test_a_bridge_file_joins_the_two_databases(on_postgres, on_sqlite, start, tmp_path):
    (tmp_path / "bridge.toml").write_text(f"""
        name = "gateway"
        broker = "{on_sqlite.url}"

        [[connectors]]
        name = "central"
        url = "{on_postgres.url}?schema=central"
        addresses = [{{ name = "orders", pattern = "orders.#" }}]

        [[queues]]
        name = "outgoing"

        [[forwarders]]
        name = "upload"
        local = "outgoing"
        remote = "central/orders.#"
        direction = "out"
    """)
    heard = Heard(start(f"{on_postgres.url}?schema=central"))
    with Bus.from_file(tmp_path / "bridge.toml"):
        local = start(on_sqlite.url)
        local.declare(Group("outgoing", "orders.#"))
        publish_all(local, range(3))
        assert heard.data(3) == [0, 1, 2]


def test_an_ordered_control_plane_keeps_order_while_its_channels_change(db):
    heard, plane = SimpleQueue(), ControlPlaneManager(db.url, ordered=True)
    plane.add_subscription_channel("pump/*/status", heard.put)
    plane.connect(LONG)
    try:
        plane.add_subscription_channel("pump/*/result", heard.put)
        for n in range(40):
            plane.publish_message(("pump/7/status", "pump/7/result")[n % 2], bytes([n]))
        assert [heard.get(timeout=LONG)[0] for _ in range(40)] == [*range(40)]
        plane.remove_subscription_channel("pump/*/status")
        assert db.query("SELECT pattern FROM {t}bindings") == [("pump.*.result",)]
    finally:
        plane.disconnect()


def test_the_commands_publish_tail_and_replay(db, start, cli, spawn, monkeypatch):
    monkeypatch.setenv("EVENTBUS_BROKER", db.url)
    bus = start(db.url)
    heard = Heard(bus, group="billing", settle="manual")
    tail = spawn("tail", "orders.#", "--json", "--count", "1")
    wait_until(lambda: db.count("bindings") == 2, LONG, lambda: tail.err)
    assert cli("publish", "orders.new", '{"id": 7}').returncode == 0
    assert tail.process.wait(LONG) == 0
    assert json.loads(tail.out)["data"] == heard.data(1)[0] == {"id": 7}
    heard[0].reject("no stock")
    wait_until(lambda: bus.dead_letters("billing"), LONG)
    assert "no stock" in cli("dead", "list", "billing").stdout
    assert cli("dead", "replay", "billing").returncode == 0
    assert heard.data(2) == [{"id": 7}] * 2
