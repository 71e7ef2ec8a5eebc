import subprocess
import sys
import threading
from dataclasses import dataclass

import pytest

from eventbus import BusError, Closed, Event, Queue, Reject, RemoteError, Retry
from eventbus.testing import TestBus


@dataclass
class Order:
    id: int


def fail(event):
    raise ValueError(f"attempt {event.attempt}")


def test_publishes_are_recorded_in_order_as_subscribers_would_read_them():
    with TestBus() as bus:
        bus.subscribe("orders/+", lambda event: bus.publish(Queue("mail"), b"\xff"))
        order = Order(7)
        receipt = bus.publish("orders/new", order, headers={"by": "ada"})
        order.id = 8
    with pytest.raises(Closed):
        bus.publish("late")
    assert [(e.topic, e.data) for e in bus.published] == [
        ("orders/new", {"id": 7}),
        ("mail", b"\xff"),
    ]
    assert (bus.published[0].id, bus.published[0].headers) == (receipt.id, {"by": "ada"})


@pytest.mark.parametrize("group", [None, "billing"])
def test_retries_do_not_wait_and_the_last_error_is_raised_once(group):
    with TestBus() as bus:
        bus.on("a", retry=Retry(attempts=3, delay=200), group=group)(fail)
        bus.publish("a")
        with pytest.raises(ValueError, match="attempt 3"):
            bus.wait_idle()
        bus.wait_idle()


def test_stop_raises_what_wait_idle_has_not():
    with pytest.raises(ValueError, match="2 events failed"), TestBus() as bus:
        bus.subscribe("a", fail)
        bus.publish("a")
        bus.publish("a")


def test_an_async_handlers_error_is_raised():
    async def fail_later(event):
        fail(event)

    with pytest.raises(ValueError, match="attempt 1"), TestBus() as bus:
        bus.subscribe("a", fail_later)
        bus.publish("a")


def test_a_cured_rejected_or_answered_failure_is_not_raised():
    def reject(event):
        raise Reject("no")

    with TestBus() as bus:
        bus.subscribe("cured", lambda event: event.attempt > 1 or fail(event), retry=Retry())
        bus.subscribe("rejected", reject)
        bus.subscribe("asked", fail)
        bus.publish("cured")
        bus.publish("rejected")
        with pytest.raises(RemoteError):
            bus.request("asked")
        bus.wait_idle()
        assert [letter.error for letter in bus.dead_letters("rejected")] == ["no"]


def test_a_wrong_type_is_raised():
    def typed(event: Event[Order]): ...

    with pytest.raises(BusError, match=r"undecodable.*\$\.id"), TestBus() as bus:
        bus.subscribe("a", typed)
        bus.publish("a", {"id": "seven"})


def test_a_timeout_is_raised():
    release = threading.Event()
    with TestBus() as bus:
        bus.subscribe("a", lambda _: release.wait(30), timeout=0.05)
        bus.publish("a")
        with pytest.raises(TimeoutError, match="its timeout"):
            bus.wait_idle()
        release.set()


def test_the_kit_does_not_need_pytest():
    program = "import sys; sys.modules['pytest'] = None; from eventbus.testing import TestBus"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_fixture_serves_a_users_tests(tmp_path, monkeypatch):
    (tmp_path / "test_mine.py").write_text("""
from eventbus.testing import TestBus

def test_passes(event_bus):
    event_bus.publish("a", 1)
    assert event_bus.published[0].data == 1

def test_hides_an_error(event_bus):
    event_bus.subscribe("a", lambda event: 1 / 0)
    event_bus.publish("a")
""")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    command = [sys.executable, "-m", "pytest", "-Werror", "-p", "eventbus"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "2 passed, 1 error" in output.stdout
    assert "ZeroDivisionError" in output.stdout
