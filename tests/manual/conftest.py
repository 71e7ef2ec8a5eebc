import contextlib
import os
import re
import shlex
import sys
import urllib.request

import pytest

from tests.manual.samples import ROOT
from tests.support import Process, free_port, wait_until

PROGRAM = """
import os
from eventbus import Bus

bus = Bus(os.environ["EVENTBUS_BROKER"], name="shop")
bus.subscribe("orders.*", print, group="shipping")
"""


class Terminal(contextlib.ExitStack):
    """A shell in a folder with what the manual's commands name. Its addresses are all private."""

    def __init__(self, folder, vhost, certificates):
        super().__init__()
        self.folder, self.vhost, self.port = folder, vhost, free_port()
        self._started = 0
        self._environment = os.environ | {
            "EVENTBUS_BROKER": vhost.url,
            "EAST_PASSWORD": "guest",
            "PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
        }
        files = {
            "bin/eventbus": f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m eventbus "$@"\n',
            "shop/worker.py": PROGRAM,
            "billing.py": PROGRAM,
            "orders.jsonl": '{"id": 7}\n{"id": 8}\n',
            "orders.json": '[{"id": 7}, {"id": 8}]',
            "ca.pem": certificates.ca_cert.read_text(),
        }
        for name, text in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)
        self.program = folder / "bin/eventbus"
        self.program.chmod(0o755)

    def write_bridge_file(self, text):
        east = self.enter_context(self.vhost.broker.vhost())
        text = re.sub(r"amqps://[\w.]+", east.tls_url, text)
        text = text.replace('username = "edge"', 'username = "guest"')
        text = self._private(text.replace("guest:guest@localhost", "localhost"))
        hosts = set(re.findall(r"://(?:.*@)?([\w.]+:?)", text))
        assert hosts <= {"localhost:", "127.0.0.1:"}, "Not a private broker."
        (self.folder / "bridge.toml").write_text(text)

    def start(self, line):
        """Return the process, and a function that reads all that it has written."""
        assert "://" not in line.replace("amqp://localhost", ""), "Not a private broker."
        self._started += 1
        log = self.folder / f"{self._started}.log"
        script = self._private(line if "|" in line else f"exec {line}")
        process = Process(
            ["bash", "-o", "pipefail", "-c", script],
            log=log,
            env=self._environment,
            cwd=self.folder,
        )
        return self.enter_context(process), log.read_text

    def run(self, line):
        process, output = self.start(line)
        assert process.wait(60) == 0, output()
        return output()

    def wait_for(self, route, output):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def is_good():
            with (
                contextlib.suppress(OSError),
                opener.open(f"http://127.0.0.1:{self.port}{route}", timeout=30) as answer,
            ):
                return answer.status == 200

        wait_until(is_good, 60, output)

    def _private(self, text):
        text = re.sub(r"\b9464\b", str(self.port), text).replace("0.0.0.0", "127.0.0.1")
        return text.replace("amqp://localhost", self.vhost.url)


@pytest.fixture
def terminal(tmp_path, vhost4, certificates):
    with Terminal(tmp_path, vhost4, certificates) as terminal:
        yield terminal
