"""Every Python sample in the README and the docs runs as it stands, on a private broker."""

import re
import subprocess
import sys

from tests.manual.samples import SAMPLES, each

FORKING_SERVER = """
import os
from service import bus, heard

if worker := os.fork():
    raise SystemExit(os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]))
post_fork(None, None)
bus.publish("a", 1)
worker_exit(None, None)
print([event.data for event in heard], bus.status().ready)
"""


def run(code, folder, *runner):
    (script := folder / "sample.py").write_text(code)
    done = subprocess.run(
        [sys.executable, *runner, script],
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=100,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@each("python")
def test_a_sample_runs(text, request, tmp_path):
    assert not re.search(r"://(localhost:|127\.)|(s|ws)://localhost", text), "Not a private broker."
    if "amqp://localhost" in text or "amqp1://localhost" in text:
        url = request.getfixturevalue("vhost4").url
        text = text.replace("amqp://localhost", url)
        text = text.replace("amqp1://localhost", url.replace("amqp:", "amqp1:"))
    if "mqtt://localhost" in text:
        text = text.replace("mqtt://localhost", request.getfixturevalue("mqtt_url"))
    runner = []
    if re.search(r"(?m)^((async )?def test_|class Test)", text):
        runner = ["-m", "pytest", "-q", "-p", "no:eventbus", "-p", "eventbus.testing._plugin"]
    done = run(text, tmp_path, *runner)

    # A handler's error is logged and not raised, so an exit code alone would hide it.
    logged = re.findall(r"Traceback .*\n(?: .*\n)+(?:\w+\.)*(\w+)", done.stderr)
    planned = re.findall(r"raise (\w+)", text) + ["ZeroDivisionError"] * ("Divider" in text)
    assert set(logged) <= set(planned), done.stderr


def test_the_hooks_for_gunicorn_start_and_stop_a_bus_in_a_forked_worker(tmp_path):
    (hooks,) = (sample.text for sample in SAMPLES if "def post_fork" in sample.text)
    (tmp_path / "service.py").write_text(
        "from eventbus import Bus\nbus, heard = Bus(), []\nbus.subscribe('a', heard.append)\n"
    )
    assert run(hooks + FORKING_SERVER, tmp_path).stdout == "[1] False\n"
