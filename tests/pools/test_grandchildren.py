"""The processes that a handler starts in a worker process behave as they do anywhere else."""

import os
import subprocess
import sys

import pytest

POOL = """
import multiprocessing, signal

def nap(seconds):
    time.sleep(seconds)

@bus.on("job", processes=True, timeout=40)
def handle(event):
    context = multiprocessing.get_context(event.data)
    with context.Pool(2) as pool:
        next(pool.imap_unordered(nap, [0, 600, 600]))
    for _ in range(20 if event.data == "fork" else 1):
        child = context.Process(target=nap, args=(600,))
        child.start()
        child.terminate()
        child.join()
    return child.exitcode

if __name__ == "__main__":
    with bus:
        print(bus.request("job", sys.argv[1], timeout=50))
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_handler_can_leave_a_pool_early_and_terminate_a_process(run, method):
    assert run(POOL, method).communicate(timeout=60)[0] == "-15\n"


def test_a_pool_finds_a_main_module_that_has_relative_imports(tmp_path, request):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/sums.py").write_text("ONE = 1")
    (tmp_path / "app/daemon.py").write_text("""
import multiprocessing
from eventbus import Bus
from .sums import ONE

def add(n):
    return n + ONE

def handle(event):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(add, (1,))

if __name__ == "__main__":
    with Bus() as bus:
        bus.subscribe("job", handle, processes=True, timeout=20)
        print(bus.request("job", timeout=40))
""")
    env = {**os.environ, "PYTHONPATH": str(request.config.rootpath)}
    command = [sys.executable, "-m", "app.daemon"]
    assert subprocess.check_output(command, cwd=tmp_path, env=env, timeout=60) == b"2\n"


def test_a_subprocess_and_a_fork_obey_signals_and_the_worker_still_ignores_them(run):
    program = run("""
import signal, subprocess
from eventbus import Closed

@bus.on("job", processes=True, timeout=20)
def handle(event):
    for number in (signal.SIGTERM, signal.SIGINT):
        child = subprocess.Popen(["sleep", "600"])
        child.send_signal(number)
        print(child.wait(), flush=True)
    if not (pid := os.fork()):
        try:
            bus.publish("from.a.fork")
        except Closed:
            signal.raise_signal(signal.SIGINT)
        finally:
            os._exit(7 if sys.exc_info()[0] is KeyboardInterrupt else 1)
    signal.raise_signal(signal.SIGTERM)
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

if __name__ == "__main__":
    with bus:
        bus.publish("job")
""")
    assert program.communicate(timeout=60)[0].split() == ["-15", "-2", "7"]
