"""A root log handler that publishes on the bus that logs."""

import logging
import threading

import pytest

from actors import log as actor_log
from actors.supervision import Actor
from eventbus import Full, Unsent, _runtime
from tests.core.helpers import LONG, in_background
from tests.support import free_port, wait_until


class Publishing(logging.Handler):
    """It holds its own lock while it publishes, and lets errors out, as simple ones do."""

    def __init__(self, bus):
        super().__init__()
        self.bus, self.threads, self.lines = bus, set(), []

    def emit(self, record):
        self.threads.add(threading.current_thread().name)
        self.lines.append(record.getMessage())
        self.bus.publish("logs", record.getMessage())


@pytest.fixture
def log_to():
    root, handlers = logging.getLogger(), []
    level = root.level

    def install(bus, level=logging.INFO):
        handlers.append(Publishing(bus))
        root.addHandler(handlers[-1])
        root.setLevel(level)
        return handlers[-1]

    yield install
    root.setLevel(level)
    for handler in handlers:
        root.removeHandler(handler)
    actor_log.flush(LONG)


@pytest.mark.parametrize("url", ["mqtt", "amqp"], indirect=True)
def test_the_bus_reconnects_though_the_backlog_is_full_of_records(make_bus, url, proxy, log_to):
    link, got = proxy(url), set()
    reader, bus = make_bus(url), make_bus(link.url + "?heartbeat=1", max_pending=5)
    reader.subscribe("logs", lambda event: got.add(event.data))
    for one in (reader, bus):
        one.start()
        one.wait_ready(LONG)
    handler = log_to(bus, logging.DEBUG)
    link.silence(new_links=False)
    lines = [f"line {number}" for number in range(50)]
    logged = in_background(lambda: [logging.getLogger("app").info(line) for line in lines])
    assert len(logged()) == len(lines)
    wait_until(lambda: got >= set(lines), LONG, bus.status)
    assert not handler.threads & {"BusSupervisor", "Connection", "Channel", "PublisherActor"}


@pytest.mark.parametrize(
    "name", ["amqp", "kombu.connection", "paho.mqtt.client", "pykka", "opentelemetry.sdk.trace"]
)
def test_what_a_library_logs_on_an_actor_is_handled_elsewhere(make_bus, log_to, name):
    class Library(Actor):
        def on_receive(self, message):
            logger.warning(message)

    logger, bus = logging.getLogger(name), make_bus()
    bus.start()
    handler, ref = log_to(bus), Library().spawn()
    ref.ask("from a library", timeout=LONG)
    ref.stop()
    actor_log.flush(LONG)
    assert handler.threads == {"eventbus-log"}


def test_stop_raises_unsent_though_the_log_thread_waits_for_room(make_bus, log_to):
    bus = make_bus(f"mqtt://127.0.0.1:{free_port()}", max_pending=1)
    bus.publish("t")
    handler = log_to(bus)
    bus.start()
    wait_until(lambda: "eventbus-log" in handler.threads, LONG)
    with pytest.raises(Unsent):
        bus.stop(0.1)
    wait_until(lambda: any("neither confirmed" in line for line in handler.lines), LONG)


def test_a_subscriber_that_logs_is_not_locked_out_by_its_own_full_queue(
    make_bus, log_to, monkeypatch
):
    monkeypatch.setattr(_runtime.backpressure, "HANDLER_TIMEOUT", 0.05)
    monkeypatch.setattr(_runtime.backpressure, "RESERVE", 2)
    bus, app, got = make_bus(), logging.getLogger("app"), []

    def handle(event):
        if not got:
            wait_until(lambda: len(handler.lines) > 1, LONG)
            with handler.lock:  # As logging a line would.
                pass
        got.append(event.data)

    def flood():
        with handler.lock:
            for number in range(20):
                app.info("%d", number)

    bus.subscribe("logs", handle, limit=1, prefetch=1)
    bus.start()
    handler = log_to(bus)
    assert isinstance(in_background(flood)(), Full)
    bus.wait_idle(LONG)
    assert got == handler.lines[:-1]
