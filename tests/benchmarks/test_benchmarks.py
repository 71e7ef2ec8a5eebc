"""The benchmarks still run, and judge rightly. Nothing here looks at a measured speed."""

import json
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE
from xml.etree import ElementTree

import pytest

from tests.benchmarks import chart, report, workload
from tests.benchmarks.comparison import HEADLINE, UNITS, Setting, discover
from tests.benchmarks.results import Result, judge, save
from tests.support import wait_until

ROOT = Path(__file__).parents[2]
COMPARISONS = discover()
# These wait for seconds, need brokers of their own, or patch the bus.
LEFT_OUT = (
    "bridges.",
    "partitions.kill",
    "pools.processes",
    "rabbitmq.idle",
    "scale.import",
    "store.spool",
    "telemetry.off",
    "tenfold.children",
    "tenfold.expose",
)
OF_THE_BENCH_EXTRA = {
    "blinker": "blinker",
    "aio-pika": "aio_pika",
    "FastStream": "faststream",
    "PgQueuer": "pgqueuer",
    "Procrastinate": "procrastinate",
}
WITH_PEERS = (*HEADLINE, "sql.drain", "sql.snapshot", "sql.writers")
CONTENDERS = [
    pytest.param(comparison, contender, id=f"{name}-{contender.label}")
    for name, comparison in COMPARISONS.items()
    if not name.startswith(LEFT_OUT)
    for contender in (comparison.contenders if name in WITH_PEERS else [comparison.product])
]


def command(*arguments):
    line = [sys.executable, "-m", "tests.benchmarks", *map(str, arguments)]
    return subprocess.run(line, cwd=ROOT, capture_output=True, text=True, check=False)


def judged(name, figure, *values):
    """A result from made-up figures: a list of rounds for each contender in turn."""
    comparison = COMPARISONS[name]
    rounds = {
        contender.label: [dict.fromkeys(figure.split(), value) for value in each]
        for contender, each in zip(comparison.contenders, values, strict=False)
    }
    return Result(comparison.title, "a machine", rounds, list(judge(comparison, rounds)), {})


@pytest.mark.parametrize(("comparison", "contender"), CONTENDERS)
def test_a_contender_does_its_work(comparison, contender, request, tmp_path, monkeypatch):
    for label, module in OF_THE_BENCH_EXTRA.items():
        if contender.label.startswith(label):
            pytest.importorskip(module, reason=f"{label} comes with the extra `bench`")
    if "AMQP 1.0" in comparison.title:
        pytest.importorskip("proton")
    if "metric_producer" in contender.label + comparison.title:
        pytest.importorskip("opentelemetry.sdk.version", minversion="1.46")
    monkeypatch.setattr("tests.benchmarks.areas.scale.IDLE_SECONDS", 0.01)
    for name, value in {"IDLE_SECONDS": 0.01, "SETTLE_SECONDS": 0, "HISTORY": 20}.items():
        monkeypatch.setattr(f"tests.benchmarks.areas.sql.{name}", value)
    monkeypatch.setattr("tests.benchmarks.areas.time.DELAYS", (0.05, 0.2))
    monkeypatch.setattr("tests.benchmarks.areas.tenfold.TICK_SECONDS", 0.2)
    fixtures = {"rabbitmq": "vhost4", "mosquitto": "mosquitto", "postgres": "pg"}
    fixture = fixtures.get(comparison.broker)
    events = 2 if comparison.name.startswith("latency") else 20  # Each of those has a long rest.
    place = fixture and request.getfixturevalue(fixture)
    figures = contender.measure(Setting(events, tmp_path, place and place.url))
    assert {target.figure for target in comparison.targets} <= figures.keys() <= UNITS.keys()
    if comparison.leaves is not None:
        expected = comparison.leaves * events
        wait_until(lambda: sum(q["messages"] for q in place.queues().values()) == expected)


def test_saved_parts_join_into_tables_and_a_chart(mosquitto, tmp_path):
    one, two, picture = tmp_path / "1.json", tmp_path / "2.json", tmp_path / "chart.svg"
    for name, part in (("local.json", one), ("mqtt.consume-311", two)):
        done = command(name, "--rounds", 1, "--scale", 0.001, "--json", part)
        assert done.returncode == 0, done.stdout + done.stderr
    (ours,) = json.loads(two.read_text())["results"]["mqtt.consume-311"]["rounds"]["eventbus"]
    assert ours["broker"] > 0

    three = tmp_path / "3.json"  # Made up, as each charted comparison needs the extra `bench`.
    save({"mqtt.consume-5": judged("mqtt.consume-5", "rate", [50], [10])}, three)
    tables = command("--load", one, two, three, "--markdown", "--chart", picture).stdout
    assert "| pykka tell, no encoding |" in tables
    assert f"| {ours['rate']:,.0f} | {ours['cpu']:,.1f} | {ours['broker']:,.1f} |" in tables
    drawn = set(ElementTree.parse(picture).getroot().itertext())
    assert {"MQTT 5 consume", "goal 3\u00d7"} <= drawn
    assert "In-process, JSON" not in drawn  # It has no goal.

    refused = command("--load", picture)
    assert refused.returncode == 2
    assert "chart.svg is not a file that --json wrote" in refused.stderr


def test_the_goal_is_judged_against_the_faster_peer_and_never_against_one_beside():
    result = judged("rabbitmq.consume", "rate", [50, 60, 80], [10] * 3, [25, 30, 20], [99] * 3)
    assert [(v.against, v.min, v.median, v.max, v.met) for v in result.verdicts[:2]] == [
        ("pika", 5, 6, 8, None),
        ("kombu", 2, 2, 4, False),
    ]
    assert result.verdicts[2].goal is None
    row = "| | kombu | 25 | 2.00 (2.00 to 4.00) | at least 3: **missed** |"
    assert row in report.markdown({"rabbitmq.consume": result})


def test_no_goal_is_met_when_a_peer_failed():
    result = judged("rabbitmq.consume", "rate", [50], [10])
    assert [verdict.met for verdict in result.verdicts] == [None]


def test_the_chart_shows_a_longer_round_trip_as_slower():
    result = judged("rabbitmq.round-trip", "median p99", [100, 200, 400], [100] * 3)
    rows = chart.rows({"rabbitmq.round-trip": result})
    assert [row[2:] for row in rows] == [(0.25, 0.5, 1, 1, False)] * 2


def test_the_clock_of_another_process_is_its_own_cpu_clock():
    code = "import time; sum(range(10**7)); print(time.process_time(), flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=PIPE, stdout=PIPE) as child:
        own = float(child.stdout.readline())
        seen = workload.cpu_time(child.pid)
        child.communicate(b"\n")
    assert seen == pytest.approx(own, abs=0.02)
