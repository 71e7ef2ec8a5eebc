"""The application's log handlers never run on an actor."""

import logging
import subprocess
import sys
import textwrap
import threading

import pytest

from actors import log as actor_log
from actors.supervision import Actor
from tests.core.helpers import LONG, ROOT, end, output
from tests.support import wait_until


class Blocking(logging.Handler):
    def __init__(self):
        super().__init__()
        self.release_records = threading.Event()
        self.lines = []

    def handle(self, record):
        self.lines.append((record.getMessage(), threading.current_thread().name))
        self.release_records.wait(LONG)


@pytest.fixture
def handler():
    handler = Blocking()
    logging.getLogger().addHandler(handler)
    yield handler
    handler.release_records.set()
    actor_log.flush(LONG)
    logging.getLogger().removeHandler(handler)


def test_a_blocked_log_handler_does_not_hold_up_a_restart(handler, make_bus):
    bus, got = make_bus(), []
    bus.subscribe("t", lambda event: got.append(event.data))
    bus.start()
    for number in range(2):
        bus.wait_ready(LONG)
        end("SubscriptionActor")
        bus.publish("t", number)
        wait_until(lambda: number in got, LONG / 3)  # noqa: B023
    assert handler.lines == [("SubscriptionActor failed", "eventbus-log")]
    handler.release_records.set()
    bus.stop()
    assert handler.lines.count(("SubscriptionActor failed", "eventbus-log")) == 2


def test_a_handler_s_failure_is_logged_on_the_log_thread(handler, make_bus):
    handler.release_records.set()
    with make_bus() as bus:
        bus.subscribe("t", lambda event: 1 / 0, retry=None)
        bus.publish("t", 1)
    threads = [thread for line, thread in handler.lines if "failed on event" in line]
    assert threads == ["eventbus-log"]


def test_records_past_the_limit_are_dropped_and_counted(handler, monkeypatch):
    class Talker(Actor):
        def on_receive(self, message):
            for number in message:
                logging.getLogger("eventbus").warning("%d", number)

    monkeypatch.setattr(actor_log, "MOST_WAITING", 3)
    ref = Talker().spawn()
    ref.ask([0], timeout=LONG)
    wait_until(lambda: handler.lines, LONG)
    ref.ask(range(1, 6), timeout=LONG)
    ref.stop()
    handler.release_records.set()
    actor_log.flush(LONG)
    assert [line for line, _ in handler.lines] == [
        *"0123",
        "2 records were dropped while a log handler blocked",
    ]


def test_a_filter_that_was_added_before_the_import_sees_each_record_once():
    text = """
        import logging
        seen = []
        logging.getLogger("eventbus").addFilter(lambda record: seen.append(record.getMessage()))
        from eventbus import Bus, Reject

        def reject(event):
            raise Reject("no")

        with Bus() as bus:
            bus.subscribe("t", reject)
            bus.publish("t", 1)
        print(sum("is a dead letter" in line for line in seen))
    """
    command = [sys.executable, "-c", textwrap.dedent(text)]
    assert subprocess.check_output(command, cwd=ROOT, timeout=LONG).split() == [b"1"]


def test_a_handler_that_raises_with_stderr_closed_costs_only_its_own_record():
    lines = output("""
        import logging

        class Failing(logging.Handler):
            def emit(self, record):
                print(record.levelname)
                raise OSError

        def reject(event):
            raise eventbus.Reject("no")

        logging.getLogger().addHandler(Failing())
        sys.stderr.close()
        with Bus() as bus:
            bus.subscribe("t", reject)
            for number in range(3):
                bus.publish("t", number)
    """)
    assert lines == ["ERROR"] * 3
