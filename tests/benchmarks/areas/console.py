"""What an open console costs the bus that it shows."""

import contextlib
import subprocess
import sys
from functools import partial

from tests.benchmarks.comparison import Comparison, Contender, Target
from tests.benchmarks.workload import EVENT, PATTERN, PREFETCH, TIMEOUT, TOPIC, Meter, Tally

# It asks what pages ask, as often. A browser runs on the operator's machine, so none is started.
PAGES = """
import sys, time, urllib.request
url, pages = sys.argv[1], int(sys.argv[2])
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
while True:
    opener.open(url + "/overview").read()
    print(flush=True)
    time.sleep(2 / pages)
"""


@contextlib.contextmanager
def _console(bus, pages):
    from eventbus import web

    with web.serve(bus, 0) as server:
        command = [sys.executable, "-c", PAGES, server.url, str(pages)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as client:
            try:
                assert client.stdout.readline(), "The console did not answer."
                yield
                assert client.poll() is None, "The console stopped answering."
            finally:
                client.kill()


def bus_through(setting, pages, idle=0):
    from eventbus import Bus

    tally = Tally(setting.events)
    with Bus(setting.url) as bus:
        bus.subscribe(PATTERN, tally.handler, group="benchmark", prefetch=PREFETCH)
        for number in range(min(idle, setting.events)):
            bus.subscribe(f"idle.{number}", print, group=f"idle-{number}")
        bus.wait_ready(TIMEOUT)
        with _console(bus, pages) if pages else contextlib.nullcontext():
            meter = Meter()
            for _ in range(setting.events):
                bus.publish(TOPIC, EVENT)
            tally.wait()
            return meter.read(setting.events)


def _comparison(name, title, events, broker=None, idle=0):
    def contender(label, pages):
        return Contender(label, partial(bus_through, pages=pages, idle=idle), events)

    return Comparison(
        name,
        title,
        contender("eventbus, console open", 1),
        targets=(Target(0.95),),
        peers=(contender("eventbus, no console", 0),),
        beside=(contender("with 20 pages open", 20),),
        broker=broker,
    )


COMPARISONS = [
    _comparison("local", "in-process, publish to handler, with the console open", 600_000),
    _comparison("many", "the same beside 1,000 idle groups", 600_000, idle=1000),
    _comparison("rabbitmq", "publish to handler on RabbitMQ, console open", 100_000, "rabbitmq"),
]
