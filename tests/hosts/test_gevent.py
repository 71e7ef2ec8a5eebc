"""A bus in a process that gevent patches."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.core.helpers import LONG, output

pytestmark = pytest.mark.skipif(not find_spec("gevent"), reason="gevent is not installed")

PROGRAM = """
import sys, threading
from gevent import monkey

def patch(moment):
    if __name__ == "__main__" and sys.argv[1] == moment:
        monkey.patch_all()

patch("first")
from opentelemetry.sdk.trace import TracerProvider
from eventbus import Bus, Telemetry

def plain(event):
    return event.data + 1

async def coroutine(event):
    return event.data + 2

if __name__ == "__main__":
    telemetry = Telemetry(tracer_provider=TracerProvider())
    bus = Bus(sys.argv[2] or None, store=sys.argv[3], name="b", telemetry=telemetry)
    bus.subscribe("plain", plain, group="plain", timeout=20)
    bus.subscribe("coroutine", coroutine)
    bus.subscribe("process", plain, processes=True)
    stream = bus.stream("stream")
    patch("last")
    with bus:
        bus.wait_ready(20)
        print(*[bus.request(topic, 1, 20) for topic in ("plain", "coroutine", "process")])
        bus.publish("stream", 4).wait(20)
        with stream:
            print(stream.get(20).data)
        bus.wait_idle(20)
    print(sum(thread.is_alive() for thread in threading.enumerate()))
"""


@pytest.mark.parametrize(
    ("moment", "url"),
    [("first", "mqtt"), ("last", "mqtt"), ("last", "local")],
    indirect=["url"],
)
def test_every_kind_of_handler_runs_if_gevent_patches_before_the_start(moment, url, tmp_path):
    (script := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, script, moment, url or "", tmp_path / "store"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=2 * LONG, check=False)
    assert done.stdout.split() == ["2", "3", "2", "4", "1"], done.stderr
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr


def test_patching_after_the_start_is_reported():
    (line,) = output("""
        from gevent import monkey
        bus = Bus()
        bus.start()
        bus.wait_ready(30)
        monkey.patch_all()
        status = bus.status()
        print(status.ready, status.live, status.message)
        os._exit(0)
    """)
    assert line.startswith("False False gevent patched") and "before start()" in line
