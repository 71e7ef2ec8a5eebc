"""Every Python sample in the README and the docs runs as it stands, on a private broker."""

import re
import subprocess
import sys

import pytest

from tests.manual.samples import each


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
    if "import uwsgi" in text:
        pytest.skip("It runs only inside uWSGI, as it does in tests/hosts.")
    if "metric_producer" in text:
        pytest.importorskip("opentelemetry.sdk.version", minversion="1.46")
    assert not re.search(r"://(localhost:|127\.)|(s|ws)://localhost", text), "Not a private broker."
    if "amqp://localhost" in text or "amqp1://localhost" in text:
        url = request.getfixturevalue("vhost4").url
        text = text.replace("amqp://localhost", url)
        text = text.replace("amqp1://localhost", url.replace("amqp:", "amqp1:"))
    if "mqtt://localhost" in text:
        text = text.replace("mqtt://localhost", request.getfixturevalue("mqtt_url"))
    if re.search(r"postgres[\w+]*://", text):
        address = request.getfixturevalue("pg").url.partition("://")[2]
        text = re.sub(r"(postgres[\w+]*://)localhost/shop\b", rf"\g<1>{address}", text)
        assert set(re.findall(r"postgres[\w+]*://([^\"?]*)", text)) == {address}, "Not private."
    runner = []
    if re.search(r"(?m)^((async )?def test_|class Test)", text):
        runner = ["-m", "pytest", "-q", "-p", "no:eventbus", "-p", "eventbus.testing._plugin"]
    done = run(text, tmp_path, *runner)

    # A handler's error is logged and not raised, so an exit code alone would hide it.
    logged = re.findall(r"Traceback .*\n(?: .*\n)+(?:\w+\.)*(\w+)", done.stderr)
    planned = re.findall(r"raise (\w+)", text) + ["ZeroDivisionError"] * ("Divider" in text)
    assert set(logged) <= set(planned), done.stderr
