"""The TOML file: what it may say, how it may be saved, and reloading it."""

import re
from pathlib import Path

import pytest

from eventbus import Broker, Bus, ConfigError, Group, Queue, Secret, Store, Tls
from eventbus.bridges._file import build, load, reload
from tests.bridges.conftest import TIMEOUT, collect, data
from tests.support import wait_until

FULL = """\
name = "edge"  # Zürich
broker = { url = "amqp://localhost", heartbeat = 5, failover = ["spare"] }
store = { path = 'data\\edge.db', max_bytes = 1000000 }
listen = "127.0.0.1:9464"

[[connectors]]
name = "east"
url = "amqps://east.example.com"
username = "edge"
password = { env = "UNSET_EAST_PASSWORD" }
tls = { ca_cert = { file = "ca.pem" }, client_cert = "me.pem" }
addresses = [{ name = "orders", pattern = "orders.#" }, { name = "jobs", prefix = "jobs" }]

[[queues]]
name = "jobs"
limit = 10000

[[groups]]
name = "audit"
pattern = "orders.#"

[[forwarders]]
name = "ship"
local = "jobs"
remote = { queue = "east/jobs" }
direction = "out"
"""


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "bridge.toml").write_bytes(text.encode(encoding))
        return load(tmp_path / "bridge.toml")

    return read


def test_every_field_is_read_and_paths_are_relative_to_the_file(read, tmp_path):
    settings = read(FULL)
    assert settings.broker == (Broker("amqp://localhost", heartbeat=5, failover=["spare"]),)
    assert settings.store == Store(str(tmp_path / "data" / "edge.db"), 1_000_000)
    assert settings.listen == ("127.0.0.1", 9464)
    broker = settings.connectors[0].broker
    assert broker.tls == Tls(Secret.file(tmp_path / "ca.pem"), tmp_path / "me.pem")
    assert broker.password == Secret.env("UNSET_EAST_PASSWORD")
    assert settings.groups == (Group("audit", "orders.#"),)
    (ship,) = settings.forwarders
    assert (ship.local, ship.remote) == (Queue("jobs", limit=10_000), Queue("east/jobs"))
    assert list(Bus.from_file(tmp_path / "bridge.toml").status().forwarders) == ["ship"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "cp1252"])
def test_a_file_saved_on_windows_means_the_same(read, encoding):
    typed = (
        FULL.replace("name =", "Name =").replace("[[queues", "[[QUEUES").replace('"out"', '"Out"')
    )
    assert read(typed.replace("\n", "\r\n"), encoding) == read(FULL)


def test_a_value_in_an_unknown_encoding_is_not_guessed(read):
    with pytest.raises(ConfigError, match="Save the file as UTF-8"):
        read('name = "Zürich"', "cp1252")


@pytest.mark.parametrize(
    ("given", "meant"), [("9464", ("127.0.0.1", 9464)), ('"[::1]:80"', ("::1", 80))]
)
def test_listen_takes_a_port_or_an_ipv6_address(read, given, meant):
    assert read(f"listen = {given}").listen == meant


def test_every_problem_is_listed_once_and_no_secret_is(read):
    text = FULL
    for right, wrong in {
        'listen = "127.0.0.1:9464"': 'listen = "x"',
        'username = "edge"': 'pasword = "hunter2"\nusername = ["hunter2"]\nheartbeat = -1',
        "amqps://east": "amqps://me:hunter2@east",
        "limit = 10000": "limit = 0",
        '"east/jobs"': '"east/work"',
        'name = "audit"\n': "",
    }.items():
        text = text.replace(right, wrong)
    with pytest.raises(ConfigError) as caught:
        read(text)
    assert [problem.partition(": ")[0] for problem in caught.value.problems] == [
        "listen",
        "connectors[0] (east)",
        "connectors[0] (east).username",
        "connectors[0] (east)",
        "connectors[0] (east)",
        "queues[0] (jobs)",
        "groups[0]",
        "forwarders[0] (ship)",
    ]
    assert "Did you mean 'password'?" in str(caught.value)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('store = "C:\\data\\edge.db"', "single quotes"),
        ("name = \u201cedge\u201d", "curly quotes"),
        ('password = "hunter2', "not valid TOML"),
        ("", "has no settings"),
        ('[connectors]\nname = "east"', r"written \[\[connectors\]\]"),
        (FULL.replace('local = "jobs"', 'local = "job"'), "Did you mean 'jobs'"),
        ('broker = "mqtt://localhost"\nqueues = [{ name = "q", limit = 1 }]', r"queues\[0\].*MQTT"),
    ],
    ids=range(7),
)
def test_an_error_names_the_fix(read, text, words):
    with pytest.raises(ConfigError, match=words) as caught:
        read(text)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "value", ["1", "true", "[]", "[[1]]", "{}", "{ a = 1 }", "1979-05-27", '""']
)
def test_a_value_of_any_kind_in_any_place_is_at_worst_a_config_error(read, value):
    refused = 0
    spots = list(re.finditer(r"""(?<== )("[^"]*"|'[^']*'|\d+|\{[^{}\n]*\}|\[.*\])""", FULL))
    spots += re.finditer(r'(?<== )"[^"]*"', FULL)
    for spot in spots:
        try:
            read(FULL[: spot.start()] + value + FULL[spot.end() :])
        except ConfigError:
            refused += 1
    assert refused > len(spots) * 0.7


def test_a_reload_declares_and_configures_or_changes_nothing(read, remote):
    addresses = '[{ name = "a", pattern = "#" }]'
    first = f"""
        connectors = [{{ name = "east", url = "{remote.url}", addresses = {addresses} }}]
        queues = [{{ name = "jobs" }}]
    """
    second = f"""{first}
        groups = [{{ name = "all", pattern = "a.#" }}, {{ name = "kept", pattern = "a.#" }}]
        forwarders = [{{ name = "tell", local = "all", remote = "east/a.#", direction = "out" }}]
    """
    old = read(first)
    with build(Bus, old) as bus, Bus(remote.url) as other:
        got = collect(other, "a.#")
        for bad in (f'name = "new"\n{second}', second.replace('"jobs"', '"jobs", limit = 1')):
            with pytest.raises(ConfigError, match="needs a restart"):
                reload(bus, old, read(bad))
        assert not bus.status().forwarders
        reload(bus, old, read(second))
        bus.publish("a.b", 1)
        reload(bus, read(second), read(second))
        kept = collect(bus, "a.#", group="kept")
        wait_until(lambda: data(got) == data(kept) == [1], TIMEOUT)
        reload(bus, read(second), old)
        assert not bus.status().forwarders


def test_the_files_in_the_manual_are_valid(read):
    page = (Path(__file__).parents[2] / "docs" / "bridges.md").read_text()
    samples = re.findall(r"(?ms)^```toml\n(.*?)^```", page)
    assert samples
    assert all(read(sample).connectors for sample in samples)
