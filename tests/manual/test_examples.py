import signal
import subprocess
import sys
from pathlib import Path

import pytest

from eventbus import Bus
from tests.support import Process, wait_until

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("broker", [None, "vhost4", "mosquitto"])
def test_the_quickstart_prints_the_same_on_every_transport(broker, request):
    url = [request.getfixturevalue(broker).url] if broker else []
    output = subprocess.check_output([sys.executable, EXAMPLES / "quickstart.py", *url], text=True)
    assert output == "orders.created {'id': 7}\n"


def test_the_daemon_bills_through_a_cut_link_and_ends_on_sigterm(vhost4, proxy, tmp_path):
    link, log, invoices = proxy(vhost4.url), tmp_path / "log", set()
    command = [sys.executable, EXAMPLES / "daemon.py", link.url]
    with Process(command, log=log) as daemon, Bus(vhost4.url) as shop:
        shop.subscribe("invoices.issued", lambda event: invoices.add(event.data["order"]))
        wait_until(lambda: "bus: ready" in log.read_text(), 30, log.read_text)
        link.cut()
        for number, total in enumerate([20, 0, 5]):
            shop.publish("orders.created", {"id": number, "total": total})
        wait_until(lambda: invoices == {0, 2} and shop.dead_letters("billing"), 30, log.read_text)
        assert shop.dead_letters("billing")[0].event.data["id"] == 1
        daemon.signal(signal.SIGTERM)
        assert daemon.wait(30) == 0
