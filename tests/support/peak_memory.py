"""The most memory that a slow consumer of a queue takes, in a process of its own."""

import subprocess
import sys

_PROGRAM = """
import sys, threading, time
from eventbus import Bus, Queue

def handle(event):
    time.sleep(0.02)
    calls.append(1)
    if len(calls) == int(sys.argv[2]):
        done.set()

calls, done = [], threading.Event()
with Bus(sys.argv[1]) as bus:
    bus.subscribe(Queue("jobs"), handle)
    assert done.wait(60), bus.status()
with open("/proc/self/status") as status:
    print(next(line.split()[1] for line in status if line.startswith("VmHWM")))
"""


def peak_megabytes(url: str, calls: int) -> float:
    """Handle so many events of the queue "jobs", slowly. Linux only."""
    command = [sys.executable, "-c", _PROGRAM, url, str(calls)]
    return int(subprocess.run(command, check=True, timeout=90, stdout=subprocess.PIPE).stdout) / 1e3
