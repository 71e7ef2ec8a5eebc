"""The `eventbus` command, the bridge file, and the entry points for pytest."""

import json
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from eventbus import Bus
from eventbus.testing import TestBus
from tests.released.helpers import (
    DATA,
    PATIENCE,
    Like,
    assert_includes,
    environment,
    reject,
    run_python,
)

BROKER, JSON = "-b --broker VALUE", "--json"
TIMEOUT, LISTEN = "--timeout VALUE = 10", "--listen VALUE"
STOP_TIMEOUT = "--stop-timeout VALUE = 25"
OF_A_GROUP = [BROKER, JSON, "--queue", "--store VALUE"]

# Each command's arguments, and its options: their spellings, any value, and any default.
COMMANDS = {
    "": ("ARG [ARG]...", [BROKER, JSON, "--version", "-h --help"]),
    "publish": (
        "ARG [ARG]",
        [
            *(BROKER, JSON, TIMEOUT, "-f --file VALUE", "-H --header VALUE", "--queue"),
            *("--codec VALUE = json", "--mandatory", "--retain", "--ttl VALUE"),
        ],
    ),
    "tail": ("ARG...", [BROKER, JSON, TIMEOUT, "-n --count VALUE"]),
    "dead": ("ARG [ARG]...", [BROKER, JSON]),
    "dead list": ("ARG", [*OF_A_GROUP, "--limit VALUE = 100"]),
    "dead replay": ("ARG [ARG]...", OF_A_GROUP),
    "dead discard": ("ARG [ARG]...", [*OF_A_GROUP, "--all"]),
    "run": ("ARG", [LISTEN, STOP_TIMEOUT]),
    "topology": ("ARG", [JSON]),
    "status": ("ARG", [JSON, "-w --watch", "--interval VALUE = 1"]),
    "bridge": ("ARG", [LISTEN, STOP_TIMEOUT]),
    "check": ("ARG", [JSON]),
}


@pytest.fixture
def help_of(monkeypatch, capsys):
    (script,) = set(metadata.entry_points(group="console_scripts", name="eventbus"))

    def help_of(command):
        monkeypatch.setattr(sys, "argv", ["eventbus", *command.split(), "--help"])
        with pytest.raises(SystemExit) as ended:
            script.load()()
        assert ended.value.code == 0
        return capsys.readouterr().out

    return help_of


def options_in(text):
    """For each spelling of an option in a help page: whether it takes a value, and its default."""
    found = {}
    for entry in re.split(r"\n  (?=-)", text.partition("\nOptions:")[2])[1:]:
        spellings, value = re.match(r"((?:-[\w-]+(?:, | / )?)+)( \S)?", entry).groups()
        default = re.search(r"\[default:\s+([^;\]]+)", entry)
        for spelling in re.findall(r"-[\w-]+", spellings):
            found[spelling] = (value is not None, default and default[1])
    return found


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_keeps_its_arguments_and_options(help_of, command):
    arguments, options = COMMANDS[command]
    text = help_of(command)

    usage = text.partition("[OPTIONS]")[2].partition("\n\n")[0]
    shown, released = re.sub("[A-Z][A-Z:_|]*", "ARG", usage).split(), arguments.split()
    for now, before in zip(shown[: len(released)], released, strict=True):
        assert now in (before, before.replace("ARG", "[ARG]"))
    assert [now for now in shown[len(released) :] if not now.startswith("[")] == []

    expected = {}
    for option in options:
        words, _, default = option.partition(" = ")
        for spelling in words.removesuffix(" VALUE").split():
            expected[spelling] = (words.endswith(" VALUE"), default or None)
    assert_includes(options_in(text), expected)


def test_publish_keeps_its_codecs(help_of):
    choices = re.search(r"--codec \[(\S+)\]", help_of("publish"))[1]
    assert {"json", "msgpack", "cloudevents", "text"} <= set(choices.split("|"))


def test_the_installed_command_publishes_to_the_broker_in_the_environment(mqtt_url):
    command = [Path(sys.executable).with_name("eventbus"), "--json", "publish", "orders.created"]
    with Bus(mqtt_url) as bus, bus.stream("orders.#") as orders:
        orders.wait_ready(PATIENCE)
        output = subprocess.check_output(
            [*command, '{"id": 7}', "-H", "shop=north"], env=environment(EVENTBUS_BROKER=mqtt_url)
        )
        event = orders.get(PATIENCE)
    assert (event.data, event.headers["shop"]) == ({"id": 7}, "north")
    assert_includes(json.loads(output), {"id": event.id, "published": 1, "failed": 0})


def test_the_json_and_the_exit_codes_of_dead(tmp_path):
    store = tmp_path / "events.db"
    with Bus(store=store) as bus:
        bus.subscribe("orders.#", reject, group="billing")
        bus.publish("orders.created", {"id": 7}, id="one", headers={"shop": "north"})
        bus.wait_idle(PATIENCE)

    listed = run_python("-m", "eventbus", "dead", "list", "billing", "--store", store, "--json")
    assert listed.returncode == 0, listed.stderr
    letter = json.loads(listed.stdout)
    assert isinstance(letter["time"], float)
    assert_includes(
        letter,
        {
            "topic": "orders.created",
            "data": {"id": 7},
            "id": "one",
            "content_type": "application/json",
            "correlation_id": None,
            "reply_to": None,
            "retained": False,
            "headers": {"shop": "north"},
            "group": "billing",
            "reason": "rejected",
            "error": Like(".*not wanted.*"),
            "attempts": 1,
        },
    )

    ids = ["one", "unknown"]
    done = run_python(
        "-m", "eventbus", "dead", "replay", "billing", *ids, "--store", store, "--json"
    )
    assert done.returncode == 1, done.stderr
    assert_includes(json.loads(done.stdout), {"replayed": 1})


def test_the_json_and_the_exit_code_of_check(tmp_path):
    (tmp_path / "bad.toml").write_text('confirm = "some"')
    done = run_python("-m", "eventbus", "check", tmp_path / "bad.toml", "--json")
    assert done.returncode == 2, done.stderr
    assert_includes(json.loads(done.stdout), {"valid": False, "problems": [Like(".*confirm.*")]})


def test_the_bridge_file_keeps_its_keys(tmp_path, certificates, monkeypatch):
    for file in (DATA / "bridge.toml", certificates.ca_cert, certificates.client_cert):
        shutil.copy(file, tmp_path)
    (tmp_path / "password").write_text("secret")
    monkeypatch.setenv("EDGE_KEY", certificates.client_key.read_text())
    monkeypatch.setenv("EDGE_PASSWORD", "secret")
    monkeypatch.setenv("EAST_USER", "edge")

    bus = Bus.from_file(tmp_path / "bridge.toml")
    assert set(bus.status().connectors) == {"east"}
    assert set(bus.status().forwarders) == {"ship", "tell", "watch"}
    definitions = bus.topology()
    queues = {row["name"]: row["arguments"] for row in definitions["queues"]}
    jobs = {"x-max-length": 10_000, "x-max-length-bytes": 1 << 20, "x-message-ttl": 60_000}
    audit = {"x-queue-type": "quorum", "x-max-length": 100, "x-max-length-bytes": 4096}
    assert_includes(queues, {"jobs": jobs, "audit": audit})
    assert "prices" not in queues
    bindings = {(row["source"], row["routing_key"]) for row in definitions["bindings"]}
    assert {("plant", "orders.created"), ("plant", "orders.paid")} <= bindings
    assert_includes(definitions["permissions"][0], {"user": "edge", "vhost": "edge"})


def test_the_bridge_file_keeps_its_short_forms(tmp_path):
    text = 'broker = "amqp://localhost/edge"\nstore = "edge.db"\nlisten = 9464\n'
    (tmp_path / "bridge.toml").write_text(text + 'groups = [{ name = "audit", pattern = "#" }]')
    definitions = Bus.from_file(tmp_path / "bridge.toml").topology()
    assert "audit" in [row["name"] for row in definitions["queues"]]


def test_the_pytest_fixture_is_a_started_test_bus(event_bus):
    assert isinstance(event_bus, TestBus)
    event_bus.publish("orders.created", 7).wait(PATIENCE)
    assert [event.data for event in event_bus.published] == [7]


USERS_CONFTEST = """
def pytest_collection_modifyitems(items):
    '''The suite's tests may change in any release, so take the first few of each class.'''
    kept = {}
    for item in items:
        kept.setdefault(item.cls, []).append(item)
    items[:] = [item for some in kept.values() for item in some[:3]]
"""
USERS_TESTS = """
import pytest
from eventbus import Bus
from eventbus.testing import Conformance, Features

made = []

class TestOurSetup(Conformance):
    features = Features(in_process=True)

    @pytest.fixture
    def broker(self):
        return None

    @pytest.fixture
    def store(self, tmp_path):
        return tmp_path / "ours.db"

    def make_bus(self, broker, **options):
        made.append(options)
        return Bus(broker, **options)

def test_the_hooks_were_used(event_bus):
    assert any("ours.db" in str(options.get("store")) for options in made)
"""


def test_the_conformance_suite_runs_as_the_manual_shows(tmp_path, mosquitto):
    (tmp_path / "conftest.py").write_text(USERS_CONFTEST)
    (tmp_path / "test_ours.py").write_text(USERS_TESTS)
    done = run_python(
        *("-m", "pytest", "-p", "eventbus", "-p", "no:cacheprovider", "-v", "test_ours.py"),
        *("--pyargs", "eventbus.testing.conformance"),
        cwd=tmp_path,
        EVENTBUS_BROKER=mosquitto.url,
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search("TestOurSetup::.* PASSED", done.stdout), done.stdout
    assert "New client connected" in mosquitto.log()
