"""A `KeyboardInterrupt` that comes out of `publish`, and is caught, leaves the bus working."""

import contextlib
import gc
import itertools
import sys
import threading

import pytest

from eventbus import Full, Queue, Store
from tests.core.helpers import LONG, in_background, output
from tests.support import wait_until


def interrupted(call, step):
    """Raise at one of the places where Python acts on a signal. False if there are fewer."""
    steps = itertools.count()

    def profile(frame, event, _):
        if event in ("call", "c_return") and frame is not here and next(steps) == step:
            raise KeyboardInterrupt

    here = sys._getframe()
    gc.disable()  # A finalizer would swallow the exception.
    try:
        sys.setprofile(profile)
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        gc.enable()
    return False


def check_each_step(bus, publish, got):
    for step in itertools.count():
        bus.wait_idle(LONG)
        more = interrupted(lambda: publish("interrupted"), step)
        # From another thread, as this one could take a lock again that it has leaked.
        assert in_background(lambda: publish(step).wait(LONG / 3))() is None, step  # noqa: B023
        wait_until(lambda: step in got, LONG / 3, f"Stuck after step {step}")  # noqa: B023
        if not more:
            return step
    return None


@pytest.mark.parametrize("queues", [1, 2])
@pytest.mark.parametrize(
    ("url", "stored"),
    [("local", False), ("local", True), ("mqtt", False), ("mqtt", True)],
    indirect=["url"],
)
def test_an_interrupt_at_any_step_of_a_publish(make_bus, url, stored, queues, tmp_path):
    store = Store(tmp_path / "store") if stored else None
    bus, got = make_bus(url, store=store, name="b"), []
    for number in range(queues):
        bus.subscribe("t", lambda event: got.append(event.data), group=f"g{number}")
    with bus:
        bus.wait_ready(LONG)
        bus.publish("t")
        steps = check_each_step(bus, lambda data: bus.publish("t", data), got)
        bus.wait_idle(LONG)
        wait_until(lambda: len([n for n in got if type(n) is int]) == (steps + 1) * queues, LONG)
        assert bus.status().pending == 0
        if stored:
            wait_until(lambda: not bus._runtime.store.claimed, LONG)
    if stored and not url:
        got.clear()
        with bus:
            bus.wait_idle(LONG)
        assert got == []


def test_an_interrupt_at_any_step_of_the_first_publish_to_a_stored_queue(make_bus, tmp_path):
    with make_bus(store=tmp_path / "store") as bus:
        for step in itertools.count():
            queue = Queue(f"q{step}")
            more = interrupted(lambda: bus.publish(queue, "interrupted"), step)  # noqa: B023
            assert in_background(lambda: bus.publish(queue, step).wait(LONG))() is None  # noqa: B023
            if not more:
                break
    got = []
    with make_bus(store=tmp_path / "store") as bus:
        for number in range(step + 1):
            bus.subscribe(Queue(f"q{number}"), lambda event: got.append(event.data))
        bus.wait_idle(LONG)
    assert sorted(data for data in got if data != "interrupted") == list(range(step + 1))


@pytest.mark.parametrize("url", ["local", "mqtt"], indirect=True)
def test_an_interrupt_at_any_step_of_a_wait_for_room(make_bus, url, proxy):
    link, go, got = url and proxy(url), threading.Event(), []
    bus = make_bus(link and link.url, max_pending=1)
    bounds = {} if url else {"limit": 1, "prefetch": 1}
    bus.subscribe("t", lambda event: go.wait(LONG) and got.append(event.data), **bounds)
    bus.start()
    bus.wait_ready(LONG)
    if link:
        link.silence()

    def publish():
        with contextlib.suppress(Full):
            return bus.publish("t", timeout=0.005)

    wait_until(lambda: publish() is None, LONG)
    for step in itertools.count():
        if not interrupted(publish, step):
            break
    go.set()
    if link:
        link.resume()
    assert in_background(lambda: bus.publish("t", "last", timeout=LONG).wait(LONG))() is None
    wait_until(lambda: "last" in got, LONG)


@pytest.mark.parametrize(
    ("url", "stored"), [("local", ""), ("local", "store"), ("mqtt", "store")], indirect=["url"]
)
def test_hundreds_of_real_signals_lose_no_accepted_event(url, stored, tmp_path):
    text = """
        import faulthandler, gc, itertools, random
        faulthandler.dump_traceback_later(60, exit=True)
        gc.disable()  # Python swallows a KeyboardInterrupt that lands in a `__del__`.
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        bus, got, accepted = Bus(sys.argv[1] or None, store=sys.argv[2] or None), set(), set()
        limit = None if sys.argv[1] else 50
        bus.subscribe("t", lambda event: got.add(event.data), group="g", limit=limit)
        numbers = itertools.count()

        def publish_until_interrupted():
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-4))
            for number in itertools.islice(numbers, 20):
                bus.publish("t", number)
                accepted.add(number)
            while True:
                time.sleep(0.001)

        with bus:
            bus.wait_ready(30)
            for _ in range(300):
                try:
                    publish_until_interrupted()
                except KeyboardInterrupt:
                    pass
                if random.random() < 0.3:
                    bus.flush(20)
            while not accepted <= got:
                time.sleep(0.01)
            bus.wait_idle(20)
            print(bus.status().ready, bus.status().pending)
    """
    assert output(text, url or "", stored and tmp_path / stored) == ["True 0"]
