"""A program with many groups, which obeys lines on its standard input.

It imports the bus and nothing of the benchmarks, so that its memory and CPU are the bus's alone.
"""

import queue
import sys
import time

from eventbus import Bus


def main(url: str, groups: int, timeout: float) -> None:
    topics = {f"orders.{number}" for number in range(groups)}
    heard = queue.SimpleQueue()

    def reach_every_group():
        bus.wait_ready(timeout)
        for topic in topics:
            bus.publish(topic, {"note": "x" * 239})
        silent = set(topics)
        while silent:
            silent.discard(heard.get(timeout=timeout))
        bus.wait_idle(timeout)

    def outlive_a_cut():
        deadline = time.monotonic() + timeout
        while bus.status().ready:
            assert time.monotonic() < deadline, "The bus never noticed the cut."
            time.sleep(0.005)
        bus.wait_ready(timeout)

    with Bus(url) as bus:
        for topic in topics:
            bus.subscribe(topic, lambda event: heard.put(event.topic), group=topic)
        for line in sys.stdin:
            {"reach": reach_every_group, "recover": outlive_a_cut}[line.strip()]()
            print("done", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]))
