"""The gauges of depth, and the manual's alert rules."""

import contextlib
import re
import socket
import subprocess
import threading
from http.client import HTTPConnection

import pytest
import yaml

from eventbus import Bus, Store, Unsent, web
from eventbus.telemetry._depth import Depth, DepthReader
from tests.manual.samples import file_named
from tests.operating.test_depth import BILLING, fill, place
from tests.support import free_port, install, wait_until

__all__ = ["place"]


@pytest.mark.parametrize("place", ["memory+store", "sqlite", "quorum"], indirect=True)
def test_gauges_show_depth_and_delayed_events(otel, place):
    def gauges():
        metrics = otel.metrics()
        names = ("queue.waiting", "queue.retrying", "queue.dead", "delayed")
        points = (
            metrics[key].data.data_points for n in names if (key := f"eventbus.{n}") in metrics
        )
        return [(point.attributes["name"], point.value) for each in points for point in each]

    with otel.bus(**place) as bus:
        fill(bus)
        for _ in range(4):
            bus.publish("orders.created", delay=60).wait(30)
        expected = [("billing", 3), ("billing", 2), ("billing", 1), ("shop", 4)]
        wait_until(lambda: gauges() == expected, 30, gauges)
    assert gauges() == []


def test_gauges_show_delays_in_memory_and_the_use_of_the_store(otel, tmp_path):
    with pytest.raises(Unsent), otel.bus() as bus:
        bus.publish("a", delay=60)
        wait_until(lambda: otel.by_name("eventbus.delayed") == {"shop": 1})
    with otel.bus(store=Store(tmp_path / "events.db", max_bytes=1 << 24)) as bus:
        bus.declare(BILLING)
        bus.publish("orders.created", "x" * 100_000).wait(30)
        assert otel.by_name("eventbus.store.limit") == {"shop": 1 << 24}
        assert 90_000 < otel.by_name("eventbus.store.used")["shop"] < 200_000


def test_only_a_collection_asks_the_broker(otel, vhost4, proxy):
    link = proxy(vhost4.url)
    with otel.bus(link.url) as bus:
        bus.subscribe(BILLING, print)
        bus.wait_ready(30)
        bus.publish("orders.created").wait(30)
        bus.status()
        assert link.accepted == 2
        wait_until(lambda: otel.by_name("eventbus.queue.dead") == {"billing": 0})
        assert link.accepted > 2


def test_a_collection_does_not_wait_for_a_silent_broker(otel):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        bus = otel.bus(f"amqp://127.0.0.1:{silent.getsockname()[1]}")
        bus.subscribe(BILLING, print)
        bus.start()
        for _ in range(2):
            metrics = otel.metrics()
            assert "eventbus.connection.up" in metrics and "eventbus.queue.dead" not in metrics
        assert [thread.name for thread in threading.enumerate()].count("eventbus-depth") == 1
    bus.stop(1)


def test_a_slow_reading_is_shown_by_the_next_collection(monkeypatch):
    monkeypatch.setattr("eventbus.telemetry._depth._WAIT", 0.01)
    turns = threading.Semaphore(0)
    reader = DepthReader(lambda: Depth(delayed=int(turns.acquire(timeout=30))))
    reader.begin()
    assert reader.latest() == Depth()
    turns.release()
    wait_until(lambda: reader.latest().delayed == 1)
    reader.begin()
    assert reader.latest().delayed == 1
    turns.release()


def test_each_alert_of_the_manual_fires_on_metrics_that_are_served(tmp_path):
    rules, port = file_named("alerts.yml"), free_port()
    wanted = set(re.findall(r"eventbus_\w+", rules))

    def served():
        with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=30)) as client:
            client.request("GET", "/metrics")
            return set(re.findall(r"(?m)^(\w+){", client.getresponse().read().decode()))

    with Bus(store=tmp_path / "events.db") as bus, web.serve(bus, port):
        fill(bus)
        bus.subscribe("news", print)
        wait_until(lambda: wanted <= served(), 30, lambda: wanted - served())

    (tmp_path / "alerts.yml").write_text(rules)
    alerts = [rule["alert"] for rule in yaml.safe_load(rules)["groups"][0]["rules"]]
    tests = []
    for usual, up, firing in ((0, 1, []), (5000, 0, alerts)):
        values = dict.fromkeys(wanted, usual)
        values |= {"eventbus_connection_up": up, "eventbus_store_limit_bytes": 5000}
        series = [{"series": f'{n}{{name="a"}}', "values": f"{v}+0x20"} for n, v in values.items()]
        samples = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing]
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        check = {"expr": query, "eval_time": "15m", "exp_samples": samples}
        tests.append({"interval": "1m", "input_series": series, "promql_expr_test": [check]})
    (tmp_path / "test.yml").write_text(yaml.dump({"rule_files": ["alerts.yml"], "tests": tests}))
    command = [install.promtool(), "test", "rules", "test.yml"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
