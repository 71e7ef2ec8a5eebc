"""The manual's configuration files, each given to the program that reads it where there is one."""

import configparser
import re
import shlex
import shutil
import subprocess

import pytest
import yaml

from eventbus import Bus
from tests.manual.samples import each
from tests.support import Mosquitto, wait_until


@each("toml")
def test_a_bridge_file_passes_its_check(text, terminal):
    terminal.write_bridge_file(text)
    terminal.run("eventbus check bridge.toml")


@each("conf")
def test_mosquitto_works_with_these_settings(text, launch, tmp_path):
    config = text.replace("/var/lib/mosquitto", str(tmp_path)).splitlines()
    assert not any(line.startswith(("listener", "port", "connection")) for line in config)
    with Bus(launch(Mosquitto(config=config)).url) as bus:
        bus.wait_ready(30)


@each("yaml")
def test_a_pod_s_command_answers_its_probes(text, terminal):
    (container,) = yaml.safe_load(text)["containers"]
    _, output = terminal.start(shlex.join(container["command"]))
    for probe in ("readinessProbe", "livenessProbe"):
        asked = container[probe]["httpGet"]
        assert container["command"][-1].endswith(f":{asked['port']}")
        terminal.wait_for(asked["path"], output)


@each("ini")
def test_a_service_s_command_runs_until_sigterm(text, terminal):
    unit = configparser.ConfigParser(interpolation=None, strict=False)
    unit.read_string(text)
    process, output = terminal.start(unit["Service"]["ExecStart"].rpartition("/bin/")[2])
    wait_until(terminal.vhost.consumers, 60, output)
    process.stop()
    assert process.wait() == 0, output()


@each("ini")
@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_has_no_complaint_about_a_service(text, tmp_path):
    (unit := tmp_path / "sample.service").write_text(re.sub(r"/\S*/eventbus", "/bin/true", text))
    done = subprocess.run(
        ["systemd-analyze", "verify", unit], capture_output=True, text=True, check=False
    )
    assert unit.name not in done.stdout + done.stderr
