import signal
import subprocess
import sys
from pathlib import Path

import pytest

from eventbus import Bus
from tests.bridges.conftest import TIMEOUT, collect, data
from tests.support import Process, wait_until

EXAMPLES = Path(__file__).parents[2] / "examples" / "bridges"


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("forward_out", "job pack\norders.created 7\n"),
        ("forward_in", "prices.tea 3.5\n"),
        ("by_prefix", "orders.created {'id': 7}\n'payroll.run' is outside the addresses"),
    ],
    ids=["out", "in", "prefix"],
)
def test_an_example_prints_what_crossed(name, output, remote):
    command = [sys.executable, EXAMPLES / f"{name}.py", remote.url]
    assert subprocess.check_output(command, text=True, timeout=TIMEOUT).startswith(output)


def test_the_example_of_expose_prints_what_crossed(remote, mqtt_url):
    command = [sys.executable, EXAMPLES / "expose.py", mqtt_url, remote.url]
    output = subprocess.check_output(command, text=True, timeout=TIMEOUT)
    assert output == "orders.new {'id': 7}\neast.orders.shipped {'id': 7}\n"


def test_the_gateway_keeps_readings_through_an_outage_and_a_kill(remote, vhost4, proxy, tmp_path):
    link, log = proxy(vhost4.url), tmp_path / "log"
    command = [sys.executable, EXAMPLES / "edge_gateway.py", remote.url, link.url, tmp_path / "db"]
    with Bus(vhost4.url) as centre, Bus(remote.url) as sensor:
        got = collect(centre, "sensors.#")
        link.refuse()
        with Process(command, log=log) as gateway:
            wait_until(lambda: "collect: running" in log.read_text(), TIMEOUT, log.read_text)
            for n in range(500):
                sensor.publish("sensors/10.0.0.1/temp", n)
            sensor.flush(TIMEOUT)
            gateway.kill()
        link.accept()
        link.cut_after(20_000, "up")
        with Process(command, log=log) as gateway:
            wait_until(lambda: len(set(data(got))) == 500, TIMEOUT, log.read_text)
            gateway.signal(signal.SIGTERM)
            assert gateway.wait(TIMEOUT) == 0
    assert got[0].topic == "sensors.10%2E0%2E0%2E1.temp"


def test_the_gateways_file_is_valid():
    bus = Bus.from_file(EXAMPLES / "edge_gateway.toml")
    assert set(bus.status().forwarders) == {"collect", "upload"}
