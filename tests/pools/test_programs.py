"""Whole programs with worker processes."""

import os
import signal
from pathlib import Path

import pytest

from tests.support import wait_until

ROOT = Path(__file__).parents[2]


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_the_example_daemon_works_and_stops_on_sigterm(run):
    daemon = run(ROOT / "examples/worker_pool.py")
    assert {daemon.stdout.readline().split()[-1] for _ in range(3)} == {"ada", "brian", "grace"}
    daemon.terminate()
    assert daemon.wait(30) == 0


def test_a_script_without_a_main_guard_is_told_the_fix(run):
    script = run("""
@bus.on("job", processes=True, group="g")
def handle(event): pass
with bus:
    print("started")
    bus.publish("job")
    bus.wait_idle(60)
    print(bus.dead_letters("g")[0].error)
""")
    output = script.communicate(timeout=60)[0]
    assert output.count("started") == 1
    assert "starts it under `if __name__ == '__main__':`" in output


def test_a_child_that_holds_the_gil_dies_with_its_parent(run):
    script = run("""
@bus.on("job", processes=True)
def handle(event):
    print(os.getpid(), flush=True)
    sum(range(10**10))
if __name__ == "__main__":
    bus.publish("job")
    bus.run()
""")
    child = int(script.stdout.readline())
    script.kill()
    try:
        wait_until(lambda: not running(child), 10)
    finally:
        if running(child):
            os.kill(child, signal.SIGKILL)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_every_process_lets_the_running_call_finish(run, tmp_path, number):
    script = run("""
@bus.on("job", processes=True)
def handle(event):
    print(os.getpid(), flush=True)
    while not os.path.exists("go"):
        time.sleep(0.01)
    print("finished attempt", event.attempt)
if __name__ == "__main__":
    bus.publish("job")
    bus.run()
""")
    child = int(script.stdout.readline())
    os.killpg(script.pid, number)
    os.kill(child, number)
    (tmp_path / "go").touch()
    assert script.communicate(timeout=60)[0] == "finished attempt 1\n"
    assert script.returncode == 0
    assert not running(child)


def test_an_async_bus_publishes_from_a_child_and_awaits_the_receipt(run):
    script = run("""
import asyncio
from dataclasses import dataclass
from eventbus import Event
from eventbus.aio import AsyncBus
bus = AsyncBus()
@dataclass
class Job:
    n: int
@bus.on("job", processes=True)
async def handle(event: Event[Job]):
    await (await bus.publish("note", event.data.n))
    return Job(event.data.n + 1)
async def main():
    bus.subscribe("note", lambda event: print("note", event.data))
    async with bus:
        answer = await bus.request("job", Job(1), reply_type=Job)
    print(answer)
if __name__ == "__main__":
    asyncio.run(main())
""")
    assert script.communicate(timeout=60)[0] == "note 1\nJob(n=2)\n"


def test_a_slow_start_does_not_count_towards_the_timeout(run):
    script = run("""
@bus.on("job", processes=True, timeout=1.5, group="g")
def handle(event):
    print("attempt", event.attempt)
if __name__ == "__main__":
    with bus:
        bus.publish("job")
else:
    time.sleep(2)
""")
    assert script.communicate(timeout=60)[0] == "attempt 1\n"


@pytest.mark.parametrize("holder", ["sys.modules[__name__]", "settings"])
def test_a_child_publishes_on_the_bus_that_the_parent_has_put_in_a_global(run, tmp_path, holder):
    (tmp_path / "settings.py").write_text("")
    program = run(f"""
import settings
holder = {holder}
holder.audit = Bus()

def handle(event):
    holder.audit.publish("seen", event.data)

if __name__ == "__main__":
    holder.audit = audit = Bus(name="replaced")
    audit.subscribe("seen", lambda event: print("audit", event.data))
    bus.subscribe("seen", lambda event: print("own", event.data))
    bus.subscribe("job", handle, processes=True)
    with audit, bus:
        bus.publish("job", 7)
""")
    assert program.communicate(timeout=60)[0] == "audit 7\n"
