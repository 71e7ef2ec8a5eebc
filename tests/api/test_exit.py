"""A program that ends without `stop` still delivers, also where no thread starts at exit."""

import subprocess
import sys

import pytest

PROGRAM = """
import atexit, sys, threading
from actors.supervision import _threads
from eventbus import Bus
from eventbus._runtime import lifecycle

def plain(event):
    print(event.data, flush=True)

async def coroutine(event):
    print(event.data, flush=True)

def refuse(thread):
    raise RuntimeError("can't create new thread at interpreter shutdown")

if __name__ == "__main__":
    kind = sys.argv[1]
    _threads._SPARES = 12  # With `refuse`, any Python acts as 3.12 does.
    bus = Bus()
    lifecycle._EXIT_FLUSH = 30
    bus.start()

    @atexit.register  # It runs before the bus's own.
    def last_words():
        threading.Thread.start = refuse
        bus.subscribe("t", coroutine if kind == "coroutine" else plain, processes=kind == "process")
        bus.publish("t", "bye")
"""


@pytest.mark.parametrize("kind", ["thread", "coroutine", "process"])
def test_the_last_event_is_handled_though_no_thread_can_start(tmp_path, kind):
    script = tmp_path / "program.py"
    script.write_text(PROGRAM)
    ended = subprocess.run(
        [sys.executable, script, kind], capture_output=True, text=True, timeout=60, check=False
    )
    assert (ended.stdout, ended.stderr, ended.returncode) == ("bye\n", "", 0)
