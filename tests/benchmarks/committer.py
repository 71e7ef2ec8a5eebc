"""For each line of its input, commits one event on PostgreSQL and prints when the commit began."""

import contextlib
import random
import sys
import time

import psycopg

from eventbus import Bus
from tests.benchmarks.workload import EVENT, TIMEOUT, TOPIC

MOST_WORK = 0.01  # Between the publish and the commit, so that the bus cannot foresee it.


def main(url: str, start: str = "") -> None:
    bus = Bus(url)
    with bus if start else contextlib.nullcontext(), psycopg.connect(url) as connection:
        if start:
            bus.wait_ready(TIMEOUT)
        for _ in sys.stdin:
            bus.publish(TOPIC, EVENT, transaction=connection)
            time.sleep(random.uniform(0, MOST_WORK))
            began = time.monotonic()
            connection.commit()
            print(began, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
