"""An event that kills the process becomes a dead letter, and its neighbours do not."""

import json
import threading

import pytest

from actors import log
from eventbus import Broker, Bus, ConfigError, Group, NotReady, Queue
from tests.core.helpers import LONG, program
from tests.support import wait_until

WORKER = """
import json
from eventbus import Batch, Broker, Retry
settings, options, calls = map(json.loads, sys.argv[1:])
store = settings.pop("store", None)
bus = Bus(Broker(**settings) if settings else None, name="worker", store=store)
file = os.open(calls, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

def handle(given):
    for event in given if isinstance(given, list) else [given]:
        os.write(file, f"{event.data}\\n".encode())
        time.sleep(0.05)
        if event.data == "poison":
            time.sleep(2 * options.get("timeout", 0))
            os.kill(os.getpid(), signal.SIGKILL)

if options.pop("keyed", False):
    options["key"] = lambda event: 1
if "batch" in options:
    options["batch"] = Batch(options["batch"])
if "timeout" in options:
    options["retry"] = Retry()
bus.subscribe("a", handle, group="g", **options)
with bus:
    bus.wait_ready(30)
    if not os.path.getsize(calls):
        for data in (0, 1, "poison", 3, 4, 5):
            bus.publish("a", data)
    while not (letters := bus.dead_letters("g")) or b"5" not in open(calls, "rb").read():
        time.sleep(0.02)
    bus.wait_idle(30)
    print(json.dumps([(letter.event.data, letter.reason) for letter in bus.dead_letters("g")]))
"""

TWO_QUEUES = """
import threading
from eventbus import Queue
new, both = not os.path.exists(sys.argv[1]), threading.Barrier(3)
with Bus(store=sys.argv[1]) as bus:
    for name in "ab":
        bus.subscribe(Queue(name), lambda _: (both.wait(), threading.Event().wait()))
        if new:
            bus.publish(Queue(name)).wait()
    both.wait()
    os.kill(os.getpid(), signal.SIGKILL)
"""


def run_until_it_survives(tmp_path, settings, **options):
    """Returns how often the worker died, its dead letters and its calls."""
    calls = tmp_path / "calls"
    for deaths in range(10):
        with program(WORKER, *map(json.dumps, (settings, options, str(calls)))) as child:
            out, err = child.communicate(timeout=2 * LONG)
        if child.returncode == 0:
            return deaths, json.loads(out), calls.read_text().split()
        assert child.returncode == -9, err
    pytest.fail("It dies for ever.")


@pytest.fixture
def settings(request, tmp_path):
    store = {"store": str(tmp_path / "store")}
    if request.param == "store":
        return store
    if request.param.startswith("mqtt"):
        url = request.getfixturevalue("mosquitto").url
        return {"url": url, "mqtt_version": request.param[4:], **store}
    return {"url": request.getfixturevalue("vhost4").url, "queue_type": request.param}


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ("store", {"workers": 4}),
        ("store", {"max_crashes": 1, "workers": 4}),
        ("store", {"max_crashes": 2, "batch": 10}),
        ("store", {"max_crashes": 2, "keyed": True, "timeout": 0.5}),
        ("classic", {"max_crashes": 2, "workers": 4}),
        ("quorum", {"max_crashes": 2, "workers": 4}),
        ("mqtt5", {"max_crashes": 2, "workers": 4}),
        ("mqtt3.1.1", {"max_crashes": 2}),
    ],
    indirect=["settings"],
    ids=str,
)
def test_only_the_event_that_kills_the_process_is_a_dead_letter(tmp_path, settings, options):
    deaths, letters, calls = run_until_it_survives(tmp_path, settings, **options)
    assert letters == [["poison", "crashed"]]
    assert deaths == 1 + options.get("max_crashes", 5)  # A first delivery is not counted.
    assert {"0", "1", "3", "4", "5"} < set(calls)


@pytest.mark.parametrize("settings", ["store", "classic"], indirect=True)
def test_counting_keeps_the_order(tmp_path, settings):
    _, _, calls = run_until_it_survives(tmp_path, settings, max_crashes=2, keyed=True, workers=4)
    assert list(dict.fromkeys(calls)) == ["0", "1", "poison", "3", "4", "5"]
    assert calls[-4:] == ["poison", "3", "4", "5"]


def test_with_none_it_dies_for_ever(tmp_path):
    with pytest.raises(pytest.fail.Exception, match="for ever"):
        run_until_it_survives(tmp_path, {"store": str(tmp_path / "store")}, max_crashes=None)


def test_waiting_for_the_suspect_of_another_subscription_is_a_stall(make_bus, tmp_path):
    store, release = tmp_path / "store", threading.Event()
    for _ in range(2):
        with program(TWO_QUEUES, str(store)) as child:
            assert child.wait(LONG) == -9
    bus = make_bus(store=store)
    for name in "ab":
        bus.subscribe(Queue(name), lambda _: release.wait(LONG))
    bus.start()

    def parts():
        return bus.status().subscriptions.values()

    wait_until(lambda: any("must run alone" in part.message for part in parts()), LONG)
    release.set()
    bus.wait_idle(LONG)
    assert [(part.ready, part.counters["acked"]) for part in parts()] == [(True, 1)] * 2


def test_a_replayed_event_starts_with_no_count(tmp_path):
    store, calls = tmp_path / "store", []
    run_until_it_survives(tmp_path, {"store": str(store)}, max_crashes=1)
    with Bus(store=store) as bus:
        assert bus.replay("g") == 1
    with Bus(store=store) as bus:
        bus.subscribe("a", calls.append, group="g", max_crashes=1)
        bus.wait_idle(LONG)
    assert [(event.data, event.redelivered) for event in calls] == [("poison", True)]


def test_cut_links_and_nacks_are_no_crashes(make_bus, proxy, vhost4):
    link, calls = proxy(vhost4.url), []
    bus = make_bus(link.url)

    def handle(event):
        calls.append(event)
        if len(calls) % 3 == 0:
            link.cut()
        if len(calls) < 10:
            event.nack()

    bus.subscribe("a", handle, group="g", max_crashes=1)
    bus.start()
    bus.publish("a").wait(LONG)
    wait_until(lambda: bus.status().subscriptions["g"].counters["acked"], 2 * LONG, bus.status)
    assert bus.dead_letters("g") == []


@pytest.mark.parametrize(
    ("url", "address"),
    [("mqtt://127.0.0.1:1", Group("g", "a")), ("amqp://127.0.0.1:1", Queue("g", declare=False))],
)
def test_a_number_is_refused_where_no_count_can_be_kept(url, address, tmp_path):
    for most in (5, None):
        Bus(url, name="n").subscribe(address, print, max_crashes=most)
    Bus(url, name="n", store=tmp_path / "store").subscribe(address, print, max_crashes=2)
    with pytest.raises(ConfigError, match="store="):
        Bus(url, name="n").subscribe(address, print, max_crashes=2)


def test_a_subscription_that_cannot_read_its_counts_says_so(make_bus, proxy, vhost4):
    link = proxy(vhost4.url)
    bus = make_bus(link.url)
    bus.subscribe("other", print)
    bus.start()
    bus.wait_ready(LONG)
    link.refuse()
    bus.subscribe("jobs", print, group="g", max_crashes=3)
    wait_until(lambda: "cannot read its counts" in bus.status().message, LONG, bus.status)
    link.accept()
    bus.wait_ready(LONG)


def test_a_number_is_refused_by_a_topology_with_no_place_for_it(make_bus, vhost4):
    with Bus(vhost4.url) as owner:
        owner.declare(Group("g", "a"))
    bus = make_bus(Broker(vhost4.url, topology="assume"))
    bus.start()
    bus.subscribe("a", print, group="g").wait_ready(LONG)
    strict = bus.subscribe("a", print, group="g", max_crashes=2)
    wait_until(lambda: "max_crashes" in bus.status().message, LONG, bus.status)
    with pytest.raises(NotReady, match=r"g\.crashes"):
        strict.wait_ready(0)


def test_the_default_warns_once_and_goes_on_with_no_place_for_it(make_bus, vhost4, caplog):
    with Bus(vhost4.url) as owner:
        owner.declare(Group("g", "a"))
        owner.publish("a").wait(LONG)
    bus, calls = make_bus(Broker(vhost4.url, topology="assume")), []

    def handle(event):
        calls.append(event.redelivered)
        if len(calls) < 3:
            event.nack()

    bus.subscribe("a", handle, group="g")
    bus.start()
    wait_until(lambda: bus.status().subscriptions["g"].counters["acked"], LONG, bus.status)
    assert calls == [False, True, True]
    assert bus.status().ready
    bus.stop()
    log.flush(LONG)
    (warning,) = [one for one in caplog.records if "Crashes are not counted" in one.message]
    assert warning.levelname == "WARNING" and "g.crashes" in warning.message


@pytest.mark.parametrize("value", [0, -1, 1.5, "5", True])
def test_a_bad_number_is_refused(value):
    with pytest.raises(ConfigError, match="max_crashes"):
        Bus().subscribe("a", print, max_crashes=value)
