"""The `tls` table of a bridge file, and what `eventbus check` says of its files."""

import json
import shutil
import subprocess
import sys

import pytest

from eventbus import ConfigError, Secret, Tls
from eventbus.bridges._file import load

FILE = """\
broker = "amqps://h?cacertfile=%s"

[[connectors]]
name = "east"
url = "wss://east.example.com"
addresses = [{ name = "all", pattern = "#" }]
tls = { %s }
"""


@pytest.fixture
def write(tmp_path):
    def write(tls):
        (tmp_path / "bridge.toml").write_text(FILE % (tmp_path / "ca.pem", tls))
        return tmp_path / "bridge.toml"

    return write


@pytest.mark.parametrize(
    ("written", "password"), [('"a/b"', "a/b"), ('{ env = "UNSET" }', Secret.env("UNSET"))]
)
def test_every_option_but_context_is_read(write, tmp_path, written, password):
    keys = f'client_cert = "me.pem", key_password = {written}, server_name = "n", ALPN = ["mqtt"]'
    expected = Tls(None, tmp_path / "me.pem", None, password, "n", ["mqtt"])
    assert load(write(keys)).connectors[0].broker.tls == expected


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ('context = "x"', "'context' is unknown"),
        ('ca_cert = "-----BEGIN X-----\\nhunter"', r"is PEM text.*env ="),
        ('client_cert = "a", key_password = ["hunter"]', "key_password: must be text"),
        ("server_name = { a = 1 }", "host name"),
        ("alpn = [[1]]", "protocol names"),
    ],
)
def test_a_bad_value_is_named_and_not_shown(write, keys, complaint):
    with pytest.raises(ConfigError, match=complaint) as caught:
        load(write(keys))
    assert "hunter" not in str(caught.value)


def test_check_warns_of_missing_files_and_still_passes(write, tmp_path, certificates):
    file = write('client_cert = { file = "client.pem" }, client_key = { env = "UNSET" }')

    def check(*options):
        command = [sys.executable, "-m", "eventbus", "check", file, *options]
        return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)

    result = json.loads(check("--json").stdout)
    assert result["valid"]
    own, east = result["warnings"]
    assert own.startswith("broker.tls: ") and f"{tmp_path / 'ca.pem'} cannot be read" in own
    assert east.startswith("connectors[0] (east).tls: ") and "client.pem" in east
    assert check().stderr == f"Warning: {own}\nWarning: {east}\n"
    for source in (certificates.ca_cert, certificates.client_cert):
        shutil.copy(source, tmp_path)
    assert check().stderr == ""
