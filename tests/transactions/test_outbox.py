"""`database=` beside another broker."""

import time

import pytest

from eventbus import Address, Broker, ConfigError, Connector, Exchange, Queue
from tests.support import wait_until
from tests.transactions.handlers import LONG, listen, started


def commit(shop, bus, address, items, **options):
    with shop.begin() as transaction:
        for item in items:
            bus.publish(address, item, transaction=transaction, **options)


def waiting(shop):
    return shop.query("SELECT count(*) FROM {t}deliveries WHERE queue LIKE 'queue:%'")[0][0]


@pytest.mark.parametrize("url", ["local", "amqp", "mqtt"], indirect=True)
def test_what_commits_is_passed_on_in_order_by_a_bus_that_starts_later(make_bus, shop, url):
    writer = make_bus(url, name="shop", database=shop.url)
    writer.migrate()
    commit(shop, writer, "a", range(900))
    commit(shop, make_bus(url, name="other", database=shop.url), "a", ["not ours"])
    bus = make_bus(url, name="shop", database=shop.url)
    got = listen(bus, "a")
    bus.start()
    wait_until(lambda: len(got) >= 900, LONG, bus.status)
    bus.wait_idle(LONG)
    assert (got, waiting(shop)) == ([*range(900)], 1)


def test_a_stop_first_passes_on_what_has_just_committed(make_bus, shop):
    bus = make_bus(database=shop.url)
    got = listen(bus, "a")
    with bus:
        commit(shop, bus, "a", range(3))
    assert (got, waiting(shop)) == ([0, 1, 2], 0)


def test_an_event_keeps_its_destination_and_properties(make_bus, shop, vhost4, mqtt_url):
    east = Connector("east", Broker(mqtt_url, mqtt_version="3.1.1"), [Address("all", "#")])
    bus, got = make_bus(vhost4.url, name="shop", database=shop.url, connectors=[east]), []
    addresses = Queue("jobs", limit=5), Exchange("amq.direct", "direct", "key"), "east/a"
    for address in addresses:
        bus.subscribe(address, got.append)
    started(bus)
    options = {"id": "x", "headers": {"n": 1.5}, "priority": 3, "mandatory": True}
    for number, address in enumerate(addresses):
        commit(shop, bus, address, [number], **options if number < 2 else {})
    wait_until(lambda: len(got) == 3, LONG, bus.status)
    got.sort(key=lambda event: event.data)
    assert [(e.id, dict(e.headers), e.priority) for e in got[:2]] == [("x", {"n": 1.5}, 3)] * 2


def test_a_sql_broker_passes_on_what_is_for_its_connectors(make_bus, shop, mqtt_url):
    bus, remote = started(make_bus(shop.url)), make_bus(mqtt_url)
    got = listen(remote, "a")
    started(remote)
    bus.configure(connectors=[Connector("east", mqtt_url, [Address("all", "#")])])
    commit(shop, bus, "east/a", [1])
    wait_until(lambda: got == [1], LONG, bus.status)


def test_a_refused_event_is_a_dead_letter_and_holds_up_no_other(make_bus, shop, vhost4):
    bus = make_bus(vhost4.url, name="shop", database=shop.url)
    got = listen(bus, "a")
    started(bus)
    with shop.begin() as transaction:
        bus.publish("a", 1, transaction=transaction)
        bus.publish("void", 2, transaction=transaction, mandatory=True)
        bus.publish("a", "stale", transaction=transaction, ttl=0.001)
        bus.publish("a", 3, transaction=transaction)
        time.sleep(0.01)
    bus.wait_idle(LONG)
    assert got == [1, 3]
    assert [(one.event.data, one.reason) for one in bus.dead_letters("$outbox")] == [(2, "refused")]
    late = []
    bus.subscribe("void", late.append).wait_ready(LONG)
    assert bus.replay("$outbox") == 1
    (event,) = wait_until(lambda: late, LONG)
    assert (event.data, event.attempt, dict(event.headers)) == (2, 1, {})


def test_one_replica_at_a_time_passes_it_on_and_another_takes_over(make_bus, shop, vhost4):
    consumer = make_bus(vhost4.url)
    got = listen(consumer, "a", group="g")
    started(consumer)
    replicas = [started(make_bus(vhost4.url, name="shop", database=shop.url)) for _ in range(3)]

    def sent():
        return [one.status().connections["broker/out"].counters["confirmed"] for one in replicas]

    for start in range(0, 300, 10):
        commit(shop, replicas[start % 3], "a", range(start, start + 10))
    wait_until(lambda: len(got) == 300 and sum(sent()) == 300, LONG)
    assert sorted(sent()) == [0, 0, 300]
    replicas.pop(sent().index(300)).stop()
    commit(shop, replicas[0], "a", range(300, 310))
    wait_until(lambda: got == [*range(310)], LONG)


def test_deleting_an_outbox_leaves_it_to_the_same_bus(make_bus, shop):
    started(make_bus(name="shop", database=shop.url))
    owner = "SELECT member FROM {t}queues WHERE name = 'queue:$outbox.shop' AND member IS NOT NULL"
    before = wait_until(lambda: shop.query(owner), LONG)
    operator = started(make_bus(shop.url))
    operator.delete(Queue("$outbox.shop"))
    assert shop.query(owner) == before


def test_events_wait_in_the_database_while_the_broker_is_away(make_bus, shop, vhost4, proxy):
    link = proxy(vhost4.url)
    bus = make_bus(link.url, name="shop", database=shop.url)
    got = listen(bus, "a", group="g")
    started(bus)
    link.refuse()
    link.cut()
    commit(shop, bus, "a", range(50))
    wait_until(lambda: bus.status().pending, LONG)
    bus.stop(3600)  # It neither waits for the broker, nor raises Unsent.
    assert waiting(shop) == 50
    link.accept()
    bus.start()
    wait_until(lambda: got == [*range(50)], LONG)


def test_a_row_with_no_readable_destination_is_the_only_dead_letter(make_bus, sqlite_shop):
    bus = make_bus(database=sqlite_shop.url)
    got = listen(bus)
    bus.migrate()
    with sqlite_shop.begin() as connection:
        for number in range(3):
            bus.publish("a", number, transaction=connection)
        with pytest.raises(ConfigError, match="the bus's own"):
            bus.publish("a", headers={"eventbus-outbox": "x"}, transaction=connection)
        spoiled = '{"headers": {"eventbus-outbox": "x"}}'
        connection.execute("UPDATE eventbus_deliveries SET properties = ? WHERE seq = 2", [spoiled])
    started(bus).wait_idle(LONG)
    assert got == [0, 2]
    assert [letter.event.data for letter in bus.dead_letters("$outbox")] == [1]
