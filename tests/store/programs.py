"""Programs that need a process of their own: `python -m tests.store.programs NAME ARGUMENT...`."""

import contextlib
import itertools
import json
import logging
import os
import random
import resource
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import psutil

from eventbus import Bus, Group, Retry, StoreError

WORK = Group("work", "jobs.#")
PADDING = "x" * 240


def bus_for(url, store):
    return Bus(url or None, store=store or None)


def publish_for_ever(bus, life, record):
    with bus:
        bus.declare(WORK)
        for number in itertools.count(step=5):
            names = [f"{life}-{number + offset}" for offset in range(5)]
            for name, receipt in [(name, bus.publish("jobs.new", name)) for name in names]:
                receipt.wait(30)
                record(name)
            time.sleep(0.001)


def consume_for_ever(bus, life, record):
    def handle(event):
        time.sleep(0.0005)
        if event.data.endswith("7") and event.attempt == 1:
            raise ValueError("try again")
        record(event.data)

    bus.subscribe(WORK.pattern, handle, group=WORK.name, retry=Retry(attempts=9, delay=1.5))
    with bus:
        threading.Event().wait()


def kill_100_times(role, url, store, log):
    """Each life is a fork, which spares it the imports. It appends to `log` what it achieves."""
    logging.disable()
    bus_for(url, store)
    fd = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    chance = random.Random()
    for life in range(100):
        size = os.fstat(fd).st_size
        if (pid := os.fork()) == 0:
            try:
                signal.alarm(60)
                live = publish_for_ever if role == "publisher" else consume_for_ever
                live(bus_for(url, store), life, lambda name: os.write(fd, f"{name}\n".encode()))
            finally:
                traceback.print_exc()
                os._exit(1)
        # One life in four is cut short while it starts; the others once they are at work.
        deadline = time.monotonic() + 20
        while life % 4 and os.fstat(fd).st_size == size and time.monotonic() < deadline:
            time.sleep(0.001)
        time.sleep(chance.uniform(0, 0.025))
        os.kill(pid, signal.SIGKILL)
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL, f"life {life} ended by itself"
        assert time.monotonic() < deadline, f"life {life} achieved nothing"


def spool_and_drain(url, store, count):
    """Publish, wait for a line on stdin, and drain. Prints how many MB each stage has added."""
    process, count, seen = psutil.Process(), int(count), itertools.count()
    done, disorder = threading.Event(), []

    def handle(event):
        if event.data[0] != (expected := next(seen)):
            disorder.append((expected, event.data[0]))
        if expected == count - 1:
            done.set()

    def growth():
        return (process.memory_info().rss - before) / 1e6

    with Bus(url or None, store=store, max_pending=1000) as bus:
        bus.declare(WORK)
        before, peak = process.memory_info().rss, 0
        for number in range(count):
            receipt = bus.publish("jobs.new", [number, PADDING * 8], timeout=30)
        receipt.wait(30)
        print(json.dumps({"growth": growth(), "pending": bus.status().pending}), flush=True)
        sys.stdin.readline()
        bus.subscribe(WORK.pattern, handle, group=WORK.name)
        while not done.wait(0.05):
            peak = max(peak, growth())
        bus.flush(30)
        bus.wait_idle(30)
    print(json.dumps({"growth": peak, "disorder": disorder[:5], "handled": next(seen)}))


def fill_the_disk(folder, mounted, url):
    """Publish until the disk is full, make room, and publish on. Prints what became of it."""
    logging.disable()
    store, ballast = Path(folder, "events.db"), Path(folder, "ballast")
    if mounted:
        ballast.write_bytes(bytes(1 << 20))
    else:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, resource.RLIM_INFINITY))
    safe, errors, handled = [], [], []

    def publish(numbers):
        for number, receipt in [(n, bus.publish("jobs.new", [n, PADDING])) for n in numbers]:
            try:
                receipt.wait(30)
                safe.append(number)
            except StoreError as error:
                errors.append(str(error))

    with Bus(url or None, store=store) as bus:
        bus.declare(WORK)
        for first in range(0, 50_000, 100):
            publish(range(first, first + 100))
            if len(errors) > 300:
                break
        ready = bus.status().ready
        if mounted:
            ballast.unlink()
        else:
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        publish([-1])
    print(json.dumps({"safe": safe, "errors": sorted(set(errors)), "ready": ready}), flush=True)
    sys.stdin.readline()
    bus = Bus(url or None, store=store)
    bus.subscribe(WORK.pattern, lambda event: handled.append(event.data[0]), group=WORK.name)
    with bus:
        bus.flush(30)
        bus.wait_idle(30)
    print(json.dumps(handled))


def drain_a_full_disk(folder):
    """Fill the disk and drain the queue, twice, with no help. Prints how many went in and out."""
    logging.disable()
    counts = []
    for restart in (False, True):
        bus, safe, handled = Bus(store=Path(folder, "events.db")), 0, []
        with bus:
            bus.declare(WORK)
            with contextlib.suppress(StoreError):
                while True:
                    bus.publish("jobs.new", PADDING * 20).wait(30)
                    safe += 1
            if restart:
                bus.stop()
                bus.start()
            with contextlib.suppress(OSError), Path(folder, "ballast").open("wb") as ballast:
                while not restart:
                    ballast.write(bytes(4096))
            bus.subscribe(WORK.pattern, handled.append, group=WORK.name, prefetch=1)
            bus.wait_idle(30)
        Path(folder, "ballast").unlink()
        counts.append([safe, len(handled)])
    print(json.dumps(counts))


def hold(store):
    with Bus(store=store):
        print(json.dumps(os.getpid()), flush=True)
        sys.stdin.readline()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
