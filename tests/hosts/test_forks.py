"""Forks that Python is not told of, and processes that end without its exit hooks."""

import sys

import pytest

from tests.core.helpers import LONG, output

SPAWN = """
        import ctypes, mmap, queue
        def in_child(call):
            if (pid := ctypes.PyDLL(None).fork()) == 0:
                signal.alarm(30)
                try:
                    print(call())
                except eventbus.BusError as error:
                    print(type(error).__name__)
                os._exit(0)
            if status := os.waitpid(pid, 0)[1]:
                print("The child ended with", os.waitstatus_to_exitcode(status))
"""
WITHOUT_LINUX = """
        from actors.supervision import _fork
        sys.platform, platform = "darwin", sys.platform
        flag = _fork._make_flag()
        sys.platform, old = platform, _fork.same_process
        for module in list(sys.modules.values()):
            if vars(module).get("same_process") is old:
                module.same_process = flag
"""
FREE_THREADED = "free-threading" in sys.version


@pytest.mark.skipif(FREE_THREADED, reason="The interpreter itself does not survive such a fork")
@pytest.mark.parametrize("setup", ["", WITHOUT_LINUX], ids=["linux", "elsewhere"])
def test_the_first_call_after_a_fork_in_c_notices_it(setup, tmp_path):
    text = """
        started, fresh, got = Bus(store=sys.argv[1]), Bus(), queue.SimpleQueue()
        sub = started.subscribe("t", print)
        fresh.subscribe("t", got.put)

        def use_fresh():
            with fresh:
                return fresh.publish("t").id == got.get(timeout=30).id

        # First, since Python itself may hang or crash if it starts a thread after such a fork
        # from a parent that has had threads.
        in_child(use_fresh)
        started.start()
        started.wait_ready(30)
        started.wait_idle(30)
        # No thread may be asking for the interpreter's lock at the fork.
        sys.setswitchinterval(100)
        for call in (
            lambda: started.publish("t"), lambda: started.request("t"), started.start,
            started.flush, started.wait_ready, sub.pause, lambda: started.subscribe("u", print),
            lambda: started.status().ready, started.stop,
            lambda: fresh.publish("t").id, lambda: fresh.publish("t").id,
        ):
            in_child(call)
        started.publish("t2").wait(30)
    """
    *lines, first, second = output(SPAWN + setup + text, tmp_path / "store")
    assert lines == ["True"] + ["Closed"] * 7 + ["False", "None"]
    assert first != second


def test_a_multiprocessing_child_that_ends_without_stop_flushes_first(make_bus, mqtt_url):
    text = """
        import multiprocessing
        bus = Bus(sys.argv[1])
        def work():
            bus.start()
            bus.publish("t", "bye")
        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        child.join()
    """
    with make_bus(mqtt_url) as bus, bus.stream("t") as events:
        bus.wait_ready(LONG)
        output(text, mqtt_url)
        assert events.get(LONG).data == "bye"
