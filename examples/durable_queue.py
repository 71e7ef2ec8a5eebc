"""A durable job queue with no server: jobs, retries and dead letters are kept in one file.

Run it with no arguments to see a job outlive its bus, in a temporary folder. Or keep the file:

    python examples/durable_queue.py jobs.db add ada@example.com nobody
    python examples/durable_queue.py jobs.db work
"""

import sys
import tempfile
from pathlib import Path

from eventbus import Bus, Queue, Reject, Retry

MAIL = Queue("mail")


def add(store, addresses):
    with Bus(store=store) as bus:
        receipts = [bus.publish(MAIL, {"to": address}) for address in addresses]
        for receipt in receipts:
            receipt.wait(10)  # From here on, the job survives even kill -9.
    print(f"queued {len(receipts)} jobs")


def send(event):
    address = event.data["to"]
    if "@" not in address:
        raise Reject(f"{address!r} is not an address")
    if address.endswith(".org") and event.attempt == 1:
        raise ConnectionError("the mail server is busy")
    print(f"sent to {address} at attempt {event.attempt}")


def work(store):
    bus = Bus(store=store)
    bus.subscribe(MAIL, send, retry=Retry(attempts=3, delay=0.2))
    with bus:
        bus.wait_idle(60)  # A daemon would call bus.run() instead.
        for letter in bus.dead_letters("mail"):
            print(f"gave up on {letter.event.data['to']}: {letter.error}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case [store, "add", *addresses]:
            add(store, addresses)
        case [store, "work"]:
            work(store)
        case []:
            with tempfile.TemporaryDirectory() as folder:
                add(Path(folder, "jobs.db"), ["ada@example.com", "grace@example.org", "nobody"])
                work(Path(folder, "jobs.db"))
        case _:
            sys.exit(__doc__)
