"""The context manager around each run of a bus."""

import asyncio
import contextlib
import signal
import threading

import pytest

from eventbus import Bus, Closed, ConfigError, NotReady, StoreError
from eventbus.aio import AsyncBus
from tests.applications.shop import LONG
from tests.core.helpers import program
from tests.support import wait_until


def plain(log):
    @contextlib.contextmanager
    def lifespan(bus):
        log.append(("enter", bus))
        yield
        log.append("leave")

    return lifespan


def asynchronous(log):
    @contextlib.asynccontextmanager
    async def lifespan(bus):
        await asyncio.sleep(0.01)
        log.append(("enter", bus))
        task = asyncio.current_task()
        yield
        await asyncio.sleep(0.01)
        log.append("leave" if task is asyncio.current_task() else "in another task")

    return lifespan


either = pytest.mark.parametrize("kind", [plain, asynchronous])


@either
def test_it_surrounds_every_call_in_each_run(kind):
    log = []
    bus = Bus(lifespan=kind(log))
    bus.subscribe("a", lambda event: threading.Event().wait(0.02) or log.append("call"))
    bus.publish("a")
    with bus:
        bus.start()
    bus.stop()
    with bus:
        bus.publish("a")
    assert log == [("enter", bus), "call", "leave"] * 2


@either
def test_an_async_bus_gives_itself(kind):
    log = []

    async def handle(event):
        log.append("call")

    async def main():
        bus = AsyncBus(lifespan=kind(log))
        bus.subscribe("a", handle)
        bus.start()
        await bus.publish("a")
        await bus.stop()
        assert log == [("enter", bus), "call", "leave"]

    asyncio.run(main())


def test_coroutine_handlers_share_the_loop_of_an_async_lifespan():
    loops = []

    @contextlib.asynccontextmanager
    async def lifespan(bus):
        loops.append(asyncio.get_running_loop())
        yield

    async def handle(event):
        loops.append(asyncio.get_running_loop())

    with Bus(lifespan=lifespan) as bus:
        bus.subscribe("a", handle)
        bus.publish("a")
    assert len(loops) == 2 and loops[0] is loops[1] and loops[0].is_closed()


def test_it_can_subscribe_and_publish_at_both_ends(make_bus, vhost4):
    watcher, got, heard = make_bus(vhost4.url), [], []
    watcher.subscribe("service.*", lambda event: got.append(event.topic))
    watcher.start()
    watcher.wait_ready(LONG)

    @contextlib.asynccontextmanager
    async def lifespan(bus):
        subscription = bus.subscribe("service.up", heard.append)
        await bus.publish("service.up")
        yield
        await subscription.unsubscribe()
        await (await bus.publish("service.down"))

    async def main():
        bus = AsyncBus(vhost4.url, lifespan=lifespan)
        for run in (1, 2):
            async with bus:
                await asyncio.to_thread(wait_until, lambda: len(heard) == run, LONG)  # noqa: B023

    asyncio.run(main())
    wait_until(lambda: len(got) == 4, LONG)
    assert got == ["service.up", "service.down"] * 2


@either
def test_if_entering_fails_so_does_start_and_nothing_is_lost(kind):
    log, failures = [], [OSError("no database")]

    def lifespan(bus):
        manager = kind(log)(bus)
        if failures:
            raise failures.pop()
        return manager

    bus, threads = Bus(lifespan=lifespan), set(threading.enumerate())
    bus.subscribe("a", lambda event: log.append("call"))
    bus.publish("a")
    with pytest.raises(OSError, match="no database"):
        bus.start()
    assert (log, bus.status().ready) == ([], False)
    assert set(threading.enumerate()) <= threads
    with bus:
        pass
    assert log[1:] == ["call", "leave"]


def test_an_async_lifespan_that_fails_fails_the_start_of_either_bus():
    @contextlib.asynccontextmanager
    async def lifespan(bus):
        raise OSError("no database")
        yield

    async def main():
        async with AsyncBus(lifespan=lifespan):
            pytest.fail("It has started.")

    for start in (Bus(lifespan=lifespan).start, lambda: asyncio.run(main())):
        with pytest.raises(OSError, match="no database"):
            start()


@either
def test_it_is_left_if_the_rest_of_the_start_fails(kind, tmp_path):
    (path := tmp_path / "events.db").write_text("not a store " * 100)
    bus = Bus(store=path, lifespan=kind(log := []))
    with pytest.raises(StoreError):
        bus.start()
    assert log == [("enter", bus), "leave"]


def test_it_is_left_only_after_a_call_that_overran_the_stop_is_cancelled():
    log = []

    async def hang(event):
        log.append("call")
        try:
            await asyncio.sleep(LONG)
        finally:
            log.append("cancelled")

    bus = Bus(lifespan=asynchronous(log))
    bus.subscribe("a", hang)
    bus.start()
    bus.publish("a")
    wait_until(lambda: "call" in log, LONG)
    bus.stop(0.1)
    assert log[1:] == ["call", "cancelled", "leave"]


def test_it_waits_for_a_plain_call_that_has_timed_out():
    log, release = [], threading.Event()
    with Bus(lifespan=plain(log)) as bus:
        bus.subscribe("a", lambda event: release.wait(LONG) and log.append("call"), timeout=0.02)
        bus.publish("a")
        bus.wait_idle(LONG)
        threading.Timer(0.3, release.set).start()
    assert log[1:] == ["call", "leave"]


def test_one_that_ends_while_the_bus_runs_fails_the_bus():
    async def crash(bus):
        await asyncio.to_thread(wait_until, lambda: bus.status().ready, LONG)
        raise OSError

    @contextlib.asynccontextmanager
    async def lifespan(bus):
        with pytest.raises(NotReady, match="cannot wait for the bus"):
            bus.flush()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(crash(bus))
            yield

    with Bus(lifespan=lifespan) as bus:
        wait_until(lambda: not bus.status().live, LONG)
        assert "its lifespan has ended" in bus.status().message


def test_one_that_ends_before_the_actors_start_fails_the_bus(caplog):
    async def crash():
        raise OSError

    @contextlib.asynccontextmanager
    async def lifespan(bus):
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(crash())
            yield

    bus = Bus(lifespan=lifespan)
    enter = bus._runtime.lifespan.enter
    bus._runtime.lifespan.enter = lambda: (enter(), bus._runtime.lifespan._task.ended.result(LONG))
    with bus:
        wait_until(lambda: not bus.status().live, LONG)
        assert "its lifespan has ended" in bus.status().message


def test_a_failure_on_leaving_is_logged_and_the_bus_stops(caplog):
    @contextlib.contextmanager
    def lifespan(bus):
        yield
        raise OSError("cannot close")

    with Bus(lifespan=lifespan) as bus:
        pass
    assert bus.status().message == "stopped"
    assert [record.exc_info[0] for record in caplog.records] == [OSError]


def test_a_stop_or_a_cancellation_while_it_is_entered_ends_the_start():
    log = []

    def stops(bus):
        bus.stop()
        return plain(log)(bus)

    with pytest.raises(Closed, match="stopped while"):
        Bus(lifespan=stops).start()
    assert log[-1] == "leave"

    @contextlib.asynccontextmanager
    async def hangs(bus):
        await asyncio.sleep(10 * LONG)
        yield

    async def main():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.2), AsyncBus(lifespan=hangs):
                pass

    asyncio.run(main())


def test_a_second_ctrl_c_ends_a_run_whose_lifespan_hangs():
    text = """
        def lifespan(bus):
            print("entering")
            while signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
                time.sleep(0.01)
            print("signalled")
            time.sleep(300)

        Bus(lifespan=lifespan).run()
    """
    with program(text) as child:
        for line in ("entering\n", "signalled\n"):
            assert child.stdout.readline() == line
            child.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in child.communicate(timeout=LONG)[1]


def test_what_is_no_context_manager_is_refused():
    def undecorated(bus):
        yield

    with pytest.raises(ConfigError, match=r"decorate it with contextlib\.contextmanager"):
        Bus(lifespan=undecorated).start()
    with pytest.raises(ConfigError, match="Do not call it yourself"):
        Bus(lifespan=plain([])(None))
    with pytest.raises(ConfigError, match="starts its own bus"):
        Bus(lifespan=lambda bus: bus).start()
