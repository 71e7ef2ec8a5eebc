"""What a gateway's operator is told, and raising a limit by a reload."""

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from actors import log
from eventbus import Bus, ConfigError, Full, Queue, Store, Telemetry
from eventbus.bridges._file import build, load, reload
from tests.bridges.conftest import TIMEOUT, collect, counters, data, points
from tests.support import free_port, wait_until

GATEWAY = """
{top}
connectors = [
    {{ name = "field", url = "{field}", addresses = [{{ name = "a", pattern = "#" }}] }},
    {{ name = "east", url = "{east}", addresses = [{{ name = "a", pattern = "#" }}] }},
]
queues = [{{ name = "readings"{limits} }}]
forwarders = [
    {{ name = "collect", local = "readings", remote = "field/a", direction = "in"{inward} }},
    {{ name = "upload", local = "readings", remote = "east/#", direction = "out"{outward} }},
]
"""


@pytest.fixture
def gateway(tmp_path):
    """Read the file of a gateway, with the last call's values for those that are left out."""
    values = {"field": "mqtt://127.0.0.1:1", "east": "mqtt://127.0.0.1:2"}
    values |= dict.fromkeys(("top", "limits", "inward", "outward"), "")

    def read(**changes):
        values.update(changes)
        (tmp_path / "gateway.toml").write_text(GATEWAY.format(**values))
        return load(tmp_path / "gateway.toml")

    return read


@pytest.fixture
def reader():
    return InMemoryMetricReader()


@pytest.fixture
def metered(reader):
    return Telemetry(meter_provider=MeterProvider([reader], shutdown_on_exit=False))


@pytest.fixture
def logged(caplog, monkeypatch):
    """Counts the warnings that hold some text. None is repeated, however slow the test is."""
    monkeypatch.setattr(log, "_WARN_EVERY", 3600)

    def count(text):
        log.flush(TIMEOUT)
        return sum(text in one.getMessage() for one in caplog.records)

    return count


@pytest.mark.parametrize("stored", [False, True])
def test_overflow_is_counted_and_logged_once_for_each_queue(
    stored, metered, reader, logged, tmp_path
):
    with Bus(store=tmp_path / "db" if stored else None, telemetry=metered) as bus:
        for name in "ab" * 50:
            bus.publish(Queue(name, limit=10))
        expected = [({"name": "local/in"}, 80)]
        wait_until(lambda: points(reader, "overflowed") == expected, TIMEOUT, bus.status)
        assert bus.status().connections["local/in"].counters["overflowed"] == 80
    assert logged("'a' was over its limit of 10") == logged("'b' was over its limit of 10") == 1


def test_the_warning_comes_again_while_the_overflow_lasts(logged, monkeypatch):
    monkeypatch.setattr(log, "_WARN_EVERY", 0)
    with Bus() as bus:
        for _ in range(4):
            bus.publish(Queue("a", limit=1))
    assert logged("overflows") == 3


def test_a_transient_subscriptions_overflow_is_logged_once_and_summed_up(logged):
    with Bus() as bus:
        subscription = bus.subscribe("a", print, limit=1, overflow="dead_letter")
        subscription.pause()
        subscription.wait_ready(TIMEOUT)
        for _ in range(100):
            bus.publish("a")
        subscription.resume()
        wait_until(lambda: len(bus.dead_letters("a")) > 10, TIMEOUT, bus.status)
    assert logged("over its limit") == logged("more failures with 'overflow'") == 1


@pytest.mark.parametrize("outbox", [False, True])
def test_a_full_store_is_counted_and_logged_once(outbox, metered, reader, logged, tmp_path):
    broker = f"mqtt://127.0.0.1:{free_port()}" if outbox else None
    with Bus(broker, store=Store(tmp_path / "db", 1 << 20), telemetry=metered) as bus:
        assert points(reader, "store.full") == []
        for _ in range(3):
            with pytest.raises(Full):
                for _ in range(100):
                    bus.publish(Queue("a"), bytes(100_000), timeout=0.1).wait(TIMEOUT)
        assert bus.status().connections["local/in"].counters["store_full"] == 1
        assert points(reader, "store.full") == [({"name": "local/in"}, 1)]
    assert logged("The store is full") == 1


@pytest.mark.parametrize("top", ["", 'store = "edge.db"'])
@pytest.mark.parametrize("raised", [", limit = 100", ""])
def test_a_reload_raises_a_limit_and_keeps_the_backlog(
    raised, top, gateway, mosquitto, remote, proxy
):
    link = proxy(remote.url)
    link.refuse()
    old = gateway(top=top, field=mosquitto.url, east=link.url, limits=", limit = 20")
    with build(Bus, old) as bus, Bus(mosquitto.url) as sensor, Bus(remote.url) as centre:
        got = collect(centre, "a")
        wait_until(lambda: bus.status().forwarders["collect"].ready, TIMEOUT)
        for n in range(20):
            sensor.publish("a", n)
        wait_until(lambda: counters(bus, "collect")["forwarded"] == 20, TIMEOUT)
        reload(bus, old, gateway(limits=raised))
        for n in range(20, 100):
            sensor.publish("a", n)
        wait_until(lambda: counters(bus, "collect")["forwarded"] >= 80, TIMEOUT, bus.status)
        assert bus.dead_letters("readings") == []
        link.accept()
        wait_until(lambda: len(got) >= 100, TIMEOUT, bus.status)
    assert data(got) == list(range(100))


def test_a_group_with_no_forwarder_gets_its_new_limit(tmp_path):
    def read(limit):
        file = tmp_path / "bus.toml"
        file.write_text(f'groups = [{{ name = "g", pattern = "a", limit = {limit} }}]')
        return load(file)

    with build(Bus, read(2)) as bus:
        reload(bus, read(2), read(3))
        reload(bus, read(3), read(5))
        with pytest.raises(ConfigError, match="needs a restart"):
            reload(bus, read(5), read(4))
        for n in range(6):
            bus.publish("a", n)
        assert [one.event.data for one in bus.dead_letters("g")] == [0]


def test_a_reload_says_that_rabbitmq_cannot_raise_a_limit(gateway):
    old = gateway(top='broker = "amqp://127.0.0.1:3"', limits=", limit = 20")
    with pytest.raises(ConfigError, match=r"'readings' cannot be raised.*new name.*policy"):
        reload(build(Bus, old), old, gateway(limits=", limit = 21"))


def test_a_reload_changes_a_forwarders_options(gateway, mosquitto, remote):
    old = gateway(field=mosquitto.url, east=remote.url, outward=', unroutable = "Wait "')
    with build(Bus, old) as bus, Bus(mosquitto.url) as sensor, Bus(remote.url) as centre:
        got = collect(centre, "site.#")
        bus.wait_ready(TIMEOUT)
        sensor.publish("a", 1)
        wait_until(lambda: bus.status().connectors["east"].counters["failed"], TIMEOUT)
        inward = ', strip_prefix = "a", add_prefix = "b", stamp = true'
        reload(bus, old, gateway(inward=inward, outward=', add_prefix = "site"'))
        sensor.publish("a", 2)
        wait_until(lambda: len(got) >= 2, TIMEOUT, bus.status)
    assert [(one.topic, one.data) for one in got] == [("site.a", 1), ("site.b", 2)]
