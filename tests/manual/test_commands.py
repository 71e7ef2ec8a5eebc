"""Every line of the manual's shell samples.

Those of the product and of Mosquitto are run. Those that install things, or that run for many
minutes, have their arguments checked. A line of any other kind fails.
"""

import argparse
import configparser
import os
import re
import runpy
import shlex
import signal
import subprocess
import sys

import pytest

from eventbus import Bus, Queue, Reject
from tests.benchmarks import __main__ as benchmarks
from tests.manual.conftest import Terminal
from tests.manual.samples import ROOT, SAMPLES, each
from tests.support import install, wait_until

KINDS = {
    "eventbus": r"(jq .*\| )?eventbus (?!migrate)",
    "migrate": r"eventbus migrate ",
    "mosquitto": r"mosquitto_[ps]ub ",
    "pip": r"(\S*/)?pip install ",
    "tool": r"(\S*/)?python -m tests\.",
    "example": r"(\S*/)?python examples/",
    "script": r"(\w+=\S+ )*(tests|\.ci)/run\b",
    "pytest": r"(\w+=\S+ )*pytest .*--pyargs ",
    # These only prepare the lines after them, as the `terminal` fixture does.
    "preparation": r"export EVENTBUS_BROKER=amqp://localhost$|python3 -m venv \S+$",
}
LINES = list(
    dict.fromkeys(
        command
        for sample in SAMPLES
        if sample.language == "sh"
        for line in sample.text.replace("\\\n", " ").splitlines()
        for command in re.sub(r"(^|\s+)# .*", "", line).strip().split(" && ")
        if command
    )
)


def each_line(kind):
    chosen = [line for line in LINES if re.match(KINDS[kind], line)]
    return pytest.mark.parametrize("line", chosen)


@each("sh")
def test_a_sample_is_valid_shell(text):
    subprocess.run(["sh", "-n"], input=text, text=True, check=True)


def test_every_line_is_of_a_kind_that_is_tested():
    assert [line for line in LINES if not re.match("|".join(KINDS.values()), line)] == []


@each_line("eventbus")
def test_an_eventbus_command_works(line, terminal):
    if "jq " in line:
        install.jq()
    command = re.search(r"eventbus (\w+)", line)[1]
    if command in ("check", "bridge"):
        terminal.write_bridge_file(next(s.text for s in SAMPLES if "[[forwarders]]" in s.text))
    if "make_bus" in line:
        with (terminal.folder / "shop/worker.py").open("a") as program:
            program.write("def make_bus():\n    return bus\n")
    if command == "status":
        terminal.wait_for("/ready", terminal.start("eventbus run billing:bus --listen 9464")[1])
    with Bus(terminal.vhost.url) as bus:
        if "--queue" in line:
            bus.declare(Queue("jobs"))
        bus.wait_ready(30)
        if command in ("dead", "unbind"):
            line = line.replace("ID...", _leave_a_dead_letter(bus))
        if command not in ("tail", "run", "bridge") and "--watch" not in line:
            terminal.run(line)
            return

        process, output = terminal.start(line)

        def tail_has_heard():
            for topic in ("orders.created", "sensors/kitchen/temp"):
                bus.publish(topic, "from the test")
            return "from the test" in output()

        if command == "tail":
            wait_until(tail_has_heard, 60, output)
        elif command == "status":
            wait_until(lambda: "shipping" in output(), 60, output)
        else:
            terminal.wait_for("/ready", output)
        if "--count" not in line:
            process.signal(signal.SIGINT)
        assert process.wait(60) == 0, output()


@each_line("migrate")
def test_a_migrate_command_makes_or_prints_the_tables(line, pg, tmp_path, certificates):
    with Terminal(tmp_path, pg, certificates) as terminal:
        terminal.run(line.replace("postgresql://localhost/shop", '"$EVENTBUS_BROKER"'))
    if "--sql" in line:
        pg.query((tmp_path / line.rpartition("> ")[2]).read_text())
    assert pg.query("SELECT count(*) FROM eventbus.version") == [(1,)]


def _leave_a_dead_letter(bus):
    def refuse(event):
        raise Reject("Not today.")

    bus.subscribe("orders.*", refuse, group="billing").wait_ready(30)
    bus.publish("orders.created", {"id": 7})
    return wait_until(lambda: bus.dead_letters("billing"), 30)[0].event.id


@each_line("mosquitto")
def test_a_mosquitto_command_works(line, mosquitto):
    program, *arguments = shlex.split(line)
    address = ["-h", mosquitto.host, "-p", str(mosquitto.port)]
    subprocess.run([install.mosquitto(program), *arguments, *address], check=True, timeout=30)


@each_line("pip")
def test_pip_is_asked_for_this_project_and_its_extras(line):
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    for wanted in (word for word in shlex.split(line)[2:] if word != "-e"):
        name, *extras = re.findall(r"[^][,]+", wanted)
        assert name in (".", config["metadata"]["name"], "pytest")
        assert set(extras) <= set(config["options.extras_require"])


@each_line("tool")
def test_a_tool_accepts_its_arguments(line, monkeypatch):
    _, _, module, *arguments = shlex.split(line.partition(" > ")[0])
    monkeypatch.setattr(sys, "argv", [module, *arguments])
    monkeypatch.chdir(ROOT)
    if module == "tests.benchmarks":
        assert benchmarks.parse(benchmarks.discover()).names
        return

    class Accepted(Exception):
        pass

    def parse_and_go_no_further(*given, parse=argparse.ArgumentParser.parse_args):
        raise Accepted(parse(*given))

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_go_no_further)
    with pytest.raises(Accepted):
        runpy.run_module(module, run_name="__main__")


@each_line("example")
def test_an_example_runs(line):
    assert "://" not in line, "Not a private broker."
    subprocess.run([sys.executable, *shlex.split(line)[1:]], cwd=ROOT, check=True, timeout=60)


@each_line("script")
def test_a_script_can_be_run_and_knows_its_variables(line):
    script = ROOT / re.search(r"\S+/run\b", line)[0]
    assert os.access(script, os.X_OK)
    subprocess.run(["sh", "-n", script], check=True)
    setup = (ROOT / "tests/support/setup-venv").read_text()
    assert [name for name in re.findall(r"\b([A-Z]+)=", line) if f"${{{name}" not in setup] == []


@each_line("pytest")
def test_pytest_finds_the_suite_and_passes_a_part_of_it(line, terminal):
    line = line.replace("pytest", f"{shlex.quote(sys.executable)} -m pytest", 1)
    assert " passed" in terminal.run(f"env {line} -k keep_their_order")
