"""What campaigns have found, each in its smallest form."""

import subprocess
import sys

SIGNALLED_ELSEWHERE = """
import signal, threading, time
from eventbus import Bus

def signal_this_thread(event):
    time.sleep(0.3)  # Nothing tells when the main thread has blocked.
    signal.pthread_kill(threading.get_ident(), signal.SIGTERM)

bus = Bus()
bus.subscribe("go", signal_this_thread)
bus.publish("go")
bus.run()
"""


def test_run_stops_when_the_kernel_gives_its_signal_to_another_thread():
    subprocess.run([sys.executable, "-c", SIGNALLED_ELSEWHERE], timeout=15, check=True)
