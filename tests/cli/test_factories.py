import json
import signal

import pytest

from tests.support import free_port, wait_until

PROGRAM = """
import asyncio, functools, logging, os
from eventbus import Bus
from eventbus.aio import AsyncBus

log = logging.getLogger("shop")

def make_bus(kind=Bus, *args, **options):
    log.info("making the bus")
    print("printed")
    bus = kind(os.environ["EVENTBUS_BROKER"], name="shop")
    bus.subscribe("work", lambda event: None, group="workers")
    return bus

make_async_bus = functools.partial(make_bus, AsyncBus)

async def await_bus():
    return make_bus()

async def await_async_bus():
    bus, loop, jobs = make_bus(AsyncBus), asyncio.get_running_loop(), asyncio.Queue()

    async def report():
        print("same loop:", await jobs.get() is loop, flush=True)

    @bus.on("loop")
    async def check(event, task=asyncio.create_task(report())):
        await jobs.put(asyncio.get_running_loop())

    return bus

def with_own_log():
    logging.basicConfig(level=logging.INFO, format="own %(message)s")
    return make_bus()

@functools.wraps(lambda settings: None)
def decorated():
    return make_bus()
"""
MISTAKES = """
from eventbus import Bus

port = 80
def make_bus(url, *, name, store=None): ...
def forgets(): Bus()
async def gives_two(): return Bus(), Bus()
def fails(): raise TypeError("a slip")
async def times_out(): raise TimeoutError("a slip")
def misconfigures(): return Bus("a slip")
"""


@pytest.fixture(autouse=True)
def _programs(tmp_path):
    (tmp_path / "shop.py").write_text(PROGRAM)
    (tmp_path / "wrong.py").write_text(MISTAKES)
    (tmp_path / "plain.py").write_text("from eventbus import Bus\nbus = Bus()")


@pytest.mark.parametrize("name", ["make_bus()", "make_async_bus", "await_bus", "await_async_bus"])
def test_a_bus_from_a_factory_runs_with_its_log_and_metrics(spawn, bus, name):
    daemon = spawn("run", f"shop:{name}", "--listen", "0")
    daemon.wait_ready()
    assert daemon.err.count("INFO making the bus") == 1
    bus.publish("work", 1)
    wait_until(lambda: "consumed" in daemon.get("/metrics")[1], 30, lambda: daemon.get("/metrics"))
    daemon.process.send_signal(signal.SIGTERM)
    assert daemon.process.wait(30) == 0


def test_an_async_factory_shares_its_loop_and_tasks_with_the_handlers(spawn, bus):
    daemon = spawn("run", "shop:await_async_bus", "--listen", "0")
    daemon.wait_ready()
    bus.publish("loop")
    daemon.says("same loop: True")


def test_a_factory_may_set_up_the_log_itself(spawn, bus):
    daemon = spawn("run", "shop:with_own_log", "--listen", "0")
    daemon.says("own Serving")
    assert daemon.err.count("making the bus") == daemon.err.count("own making the bus") == 1


@pytest.mark.parametrize("name", ["make_bus", "await_async_bus()", "decorated"])
def test_topology_takes_a_factory(cli, monkeypatch, name):
    monkeypatch.setenv("EVENTBUS_BROKER", f"amqp://127.0.0.1:{free_port()}")
    definitions = json.loads(cli("topology", f"shop:{name}").stdout)
    assert "workers" in [queue["name"] for queue in definitions["queues"]]


@pytest.mark.parametrize(
    ("target", "cause", "fix"),
    [
        ("wrong:make_bus", "needs arguments (url, name)", "Give them defaults"),
        ("wrong:make_bus('a')", "is given no arguments", "Write a function"),
        ("wrong:forgets", "returned None", "return bus"),
        ("wrong:gives_two", "returned an object of type tuple", "return bus"),
        ("wrong:port", "is an object of type int", "name a function that returns one"),
        ("wrong:mkae_bus", "no Bus, AsyncBus or factory named", "Did you mean 'make_bus'?"),
        ("plain:bus()", "is a bus, not a factory", "Leave out the parentheses"),
    ],
)
def test_a_wrong_target_is_a_usage_error_that_names_cause_and_fix(cli, target, cause, fix):
    done = cli("run", target)
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert cause in done.stderr and fix in done.stderr


@pytest.mark.parametrize(("name", "code"), [("fails", 1), ("times_out", 1), ("misconfigures", 2)])
def test_a_factory_that_raises_shows_its_traceback(cli, name, code):
    done = cli("run", f"wrong:{name}")
    assert done.returncode == code
    assert "Traceback" in done.stderr and f"in {name}\n" in done.stderr
