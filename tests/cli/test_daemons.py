import json
import signal

import pytest
from prometheus_client.parser import text_string_to_metric_families

from eventbus import Bus, ConfigError, Queue
from eventbus.bridges._file import parse_listen
from eventbus.cli._inspect import draw_report
from tests.support import Mosquitto, free_port, wait_until

PROGRAM = """
import os, pathlib, time
from eventbus import Bus
from eventbus.aio import AsyncBus

bus = {kind}(os.environ["EVENTBUS_BROKER"], name="shop")
print("imported")

@bus.on("work", group="workers")
def work(event):
    print("working on", event.data, flush=True)
    while event.data == "slow" and not pathlib.Path("go").exists():
        time.sleep(0.01)
    print("finished", event.data, flush=True)
"""
BRIDGE = """
name = "edge"
broker = "{local}"
listen = "127.0.0.1:{port}"

[[connectors]]
name = "east"
url = "{remote}"
addresses = [{{ name = "all", prefix = "jobs" }}]

[[queues]]
name = "jobs"

[[forwarders]]
name = "ship"
local = "jobs"
remote = {{ queue = "east/{target}" }}
direction = "out"
"""


def samples(daemon):
    families = text_string_to_metric_families(daemon.get("/metrics")[1])
    return [sample for family in families for sample in family.samples]


@pytest.mark.parametrize("kind", ["Bus", "AsyncBus"])
def test_run_serves_its_routes_and_drains_on_sigterm(spawn, bus, tmp_path, kind, monkeypatch):
    monkeypatch.setenv("EVENTBUS_TOKEN", "sesame\n" if kind == "Bus" else "")
    (tmp_path / "shop.py").write_text(PROGRAM.format(kind=kind))
    daemon = spawn("run", "shop:bus", "--listen", "0")
    daemon.wait_ready()
    assert daemon.url.startswith("http://127.0.0.1:")
    bus.publish("work", "quick")
    wait_until(
        lambda: [s.value for s in samples(daemon) if "consumed" in s.name] == [1],
        message=lambda: daemon.get("/metrics"),
    )
    assert daemon.get("/other")[0] == 404
    assert "<title>eventbus</title>" in daemon.get("/")[1]
    assert daemon.get("/dead/workers")[0] == (401 if kind == "Bus" else 403)
    bus.publish("work", "slow")
    daemon.says("working on slow")
    daemon.process.send_signal(signal.SIGTERM)
    wait_until(lambda: daemon.get("/ready") == (503, "stopping\n"))
    assert daemon.get("/live")[0] == 200
    (tmp_path / "go").touch()
    assert daemon.process.wait(30) == 0
    assert "finished slow" in daemon.out and "sesame" not in daemon.err


def test_status_draws_the_tree_and_its_rates(spawn, cli, bus, mosquitto, tmp_path):
    (tmp_path / "shop.py").write_text(PROGRAM.format(kind="Bus"))
    daemon = spawn("run", "shop", "--listen", "0")
    daemon.wait_ready()
    once = cli("status", daemon.url)
    assert once.returncode == 0 and "─ Subscription 'workers': running" in once.stdout
    watch = spawn("status", daemon.url.removeprefix("http://"), "--watch", "--interval", "0.1")
    watch.says("Bus: ready")
    bus.publish("work", 1).wait(30)
    watch.says("acked/s")
    mosquitto.kill()
    watch.says("Bus: not ready")
    down = cli("status", daemon.url, "--json")
    assert (down.returncode, json.loads(down.stdout)["ready"]) == (1, False)
    daemon.process.kill()
    watch.says("does not answer")


def test_a_rate_is_the_gain_over_the_time_between_looks():
    def look(state, acked):
        node = {"text": f"S: {state}", "counters": {"acked": acked}, "children": []}
        return {"message": "ready", "pending": 0, "tree": [node]}

    assert "(acked 90, acked/s 40)" in draw_report(look("running", 90), look("paused", 10), 2)
    assert "/s" not in draw_report(look("running", 1), look("running", 10), 2)


def test_topology_prints_nothing_but_the_definitions(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("EVENTBUS_BROKER", f"amqp://127.0.0.1:{free_port()}")
    (tmp_path / "shop.py").write_text(PROGRAM.format(kind="AsyncBus"))
    definitions = json.loads(cli("topology", "shop:bus").stdout)
    assert "workers" in [queue["name"] for queue in definitions["queues"]]
    wrong = cli("topology", "shop:app")
    assert wrong.returncode == 2 and "It has: bus" in wrong.stderr


def test_a_bridge_reloads_keeps_going_on_a_bad_file_and_drains(
    spawn, bus, mqtt_url, launch, tmp_path
):
    remote, file, arrived = launch(Mosquitto()).url, tmp_path / "bridge.toml", []
    places = {"local": mqtt_url, "remote": remote, "port": free_port()}

    def ship(data, queue):
        bus.publish(Queue("jobs"), data)
        wait_until(lambda: (queue, data) in arrived, 30, lambda: (arrived, daemon.err))

    with Bus(remote) as east:
        for name in ("jobs1", "jobs2"):
            east.subscribe(Queue(name), lambda event, name=name: arrived.append((name, event.data)))
        east.wait_ready(30)
        file.write_text(BRIDGE.format(**places, target="jobs1"))
        daemon = spawn("bridge", "bridge.toml")
        daemon.wait_ready()
        ship(1, "jobs1")
        assert json.loads(daemon.get("/status")[1])["forwarders"]["ship"]["ready"]
        assert any("ship" in sample.labels.values() for sample in samples(daemon))

        file.write_text(BRIDGE.format(**places, target="forbidden"))
        daemon.process.send_signal(signal.SIGHUP)
        daemon.says("was not reloaded")
        ship(2, "jobs1")

        file.write_text(BRIDGE.format(**places, target="jobs2"))
        daemon.process.send_signal(signal.SIGHUP)
        daemon.says("Reloaded")
        ship(3, "jobs2")

        daemon.process.send_signal(signal.SIGTERM)
        assert daemon.process.wait(30) == 0


def test_check_lists_the_problems_and_connects_to_nothing(cli, tmp_path):
    away = f"mqtt://127.0.0.1:{free_port()}"
    text = BRIDGE.format(
        local=away, remote=f"mqtt://127.0.0.1:{free_port()}", port=9464, target="jobs"
    )
    (tmp_path / "good.toml").write_text(text)
    (tmp_path / "bad.toml").write_text(text.replace("direction", "directoin"))
    good = cli("check", "good.toml")
    assert (good.stderr, good.stdout) == ("", "good.toml is valid.\n")
    assert "--broker means nothing" in cli("--broker", away, "check", "good.toml").stderr
    bad = cli("check", "bad.toml", "--json")
    assert bad.returncode == 2
    assert any("directoin" in problem for problem in json.loads(bad.stdout)["problems"])
    missing = cli("check", "missing.toml")
    assert missing.returncode == 2 and "Traceback" not in missing.stderr


def test_a_bad_listen_option_is_named(cli):
    result = cli("bridge", "bridge.toml", "--listen", "http://localhost:9464")
    assert result.returncode == 2 and "HOST:PORT" in result.stderr


def test_listening_is_on_loopback_unless_a_host_is_given():
    assert parse_listen("9464") == parse_listen(":9464") == ("127.0.0.1", 9464)
    assert parse_listen("[::1]:80") == ("::1", 80)
    with pytest.raises(ConfigError, match="HOST:PORT"):
        parse_listen("localhost")


def test_a_queue_that_forwards_from_memory_is_reported_and_is_no_error(cli, spawn, tmp_path):
    text = BRIDGE.format(local="", remote=f"mqtt://127.0.0.1:{free_port()}", port=0, target="jobs")
    (tmp_path / "memory.toml").write_text(text.replace('broker = ""', ""))
    (tmp_path / "stored.toml").write_text(text.replace('broker = ""', 'store = "edge.db"'))
    warning = "'jobs' is an in-process queue that forwards with no store"
    done = cli("check", "memory.toml")
    assert (done.returncode, done.stdout) == (0, "memory.toml is valid.\n")
    assert done.stderr.startswith(f"Warning: {warning}")
    report = json.loads(cli("check", "memory.toml", "--json").stdout)
    assert report["valid"] and [warning in one for one in report["warnings"]] == [True]
    assert cli("check", "stored.toml").stderr == ""
    spawn("bridge", "memory.toml").says(warning)
