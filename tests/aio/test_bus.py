"""What only an `AsyncBus` has to get right."""

import asyncio
import contextvars
import gc
import logging
import signal
import subprocess
import sys
import threading
import time

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

from eventbus import (
    Bus,
    BusError,
    Closed,
    ConfigError,
    Full,
    Group,
    NotReady,
    RemoteError,
    StoreError,
    Telemetry,
    Unroutable,
    Unsent,
)
from eventbus.aio import AsyncBus
from tests.aio.helpers import TIMEOUT, in_loop, until
from tests.support import Mosquitto, free_port

who = contextvars.ContextVar("who", default=None)


@pytest.fixture
def absent():
    return f"mqtt://127.0.0.1:{free_port()}"


def test_it_has_every_name_of_bus():
    assert {name for name in dir(Bus) if not name.startswith("_")} <= set(dir(AsyncBus))


@in_loop
async def test_a_publish_keeps_its_timeout_for_the_parent_of_a_worker_process(monkeypatch):
    bus, timeouts = AsyncBus(), []
    monkeypatch.setattr(bus._publisher, "relay", lambda _, timeout: timeouts.append(timeout))
    await bus.publish("a", timeout=1.5)
    async with bus:
        assert timeouts == [1.5]


def test_a_bus_made_before_any_loop_runs_its_handlers_on_each_loop_that_starts_it():
    bus, seen = AsyncBus(), []

    @bus.on("a")
    async def handle(event):
        seen.append((asyncio.get_running_loop(), who.get()))

    async def main(name):
        who.set(name)
        async with bus:
            await (await bus.publish("a"))
        return asyncio.get_running_loop(), name

    with pytest.raises(BusError, match="running loop"):
        bus.start()
    assert [asyncio.run(main("first")), asyncio.run(main("second"))] == seen


@in_loop
async def test_a_plain_handler_runs_off_the_loop_with_the_subscribers_variables():
    seen = []
    async with AsyncBus() as bus:
        who.set("me")
        bus.subscribe("a", lambda _: seen.append((threading.current_thread(), who.get())))
        await bus.publish("a")
    assert seen[0][0] is not threading.current_thread() and seen[0][1] == "me"


@pytest.mark.parametrize("awaited", [True, False])
@pytest.mark.parametrize("stored", [True, False])
@in_loop
async def test_calls_that_take_effect_at_once_may_be_awaited_or_not(awaited, stored, tmp_path):
    async def maybe(result):
        return await result if awaited else result

    bus, seen = AsyncBus(store=tmp_path / "bus.db" if stored else None), []
    await maybe(bus.start())
    await maybe(bus.declare(Group("g", "a")))
    await bus.publish("a", 1)
    subscription = await maybe(bus.subscribe("a", lambda e: seen.append(e.data), group="g"))
    await bus.wait_idle(TIMEOUT)
    await maybe(subscription.unsubscribe())
    await bus.publish("a", 2)
    await asyncio.create_task(bus.start())
    await bus.stop()
    assert seen == [1]


@in_loop
async def test_a_publish_names_all_its_mistakes():
    with pytest.raises(ConfigError) as caught:
        await AsyncBus().publish("a.*", ttl=-1)
    assert len(caught.value.problems) == 2


@in_loop
async def test_an_unusable_store_fails_the_start(tmp_path):
    (tmp_path / "bus.db").write_text("not a database" * 100)
    with pytest.raises(StoreError):
        await AsyncBus(store=tmp_path / "bus.db").start()


@in_loop
async def test_a_start_that_gets_no_thread_can_be_tried_again(monkeypatch, tmp_path):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    bus = AsyncBus(store=tmp_path / "bus.db")
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        with pytest.raises(RuntimeError, match="new thread"):
            await bus.start()
    await bus.start()
    await bus.wait_ready(5)
    await bus.stop()


@in_loop
async def test_a_publish_that_is_cancelled_or_late_while_it_waits_for_room_sends_nothing():
    seen = []
    async with AsyncBus() as bus:
        subscription = bus.subscribe("a", lambda e: seen.append(e.data), limit=2)
        subscription.pause()
        accepted = []
        with pytest.raises(Full):
            for n in range(100):
                await bus.publish("a", n, timeout=0.2)
                accepted.append(n)
        data = ["as it was"]
        waiting = [asyncio.create_task(bus.publish("a", one)) for one in ("never", data, "last")]
        await asyncio.wait(waiting, timeout=0.02)
        data[0] = "changed"
        waiting[0].cancel()
        subscription.resume()
        await asyncio.gather(*waiting[1:])
    assert seen == [*accepted, ["as it was"], "last"]


@in_loop
async def test_waits_for_an_absent_broker_time_out_and_cancel_cleanly(absent):
    bus = AsyncBus(absent, max_pending=1)
    await bus.start()
    receipt = await bus.publish("a", 1)
    with pytest.raises(NotReady, match=r"after 0\.7 s"):
        await bus.wait_ready(0.7)
    for wait in (receipt.wait, bus.flush, bus.wait_idle):
        with pytest.raises(TimeoutError, match=r"after 0\.05 s"):
            await wait(0.05)
    for wait in (receipt.wait, bus.flush, bus.wait_idle, bus.wait_ready):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(wait(), 0.02)
    await until(lambda: all(one.name != "eventbus-wait" for one in threading.enumerate()))
    blocked = asyncio.create_task(bus.publish("a", 2))
    await asyncio.sleep(0)
    with pytest.raises(Unsent) as caught:
        await bus.stop(0.1)
    assert [event.data for event in caught.value.events] == [1]
    for ended in (receipt, blocked):
        with pytest.raises(Closed):
            await ended


@in_loop
async def test_a_cancelled_stop_goes_on_stopping():
    bus, release, began = AsyncBus(), asyncio.Event(), asyncio.Event()

    @bus.on("a")
    async def handle(event):
        began.set()
        await release.wait()

    await bus.start()
    await bus.publish("a")
    await began.wait()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(bus.stop(), 0.05)
    release.set()
    await until(lambda: bus._runtime.state == "stopped")


@in_loop
async def test_a_handler_may_request_unsubscribe_and_stop():
    bus, seen = AsyncBus(), []

    @bus.on("double")
    async def double(event):
        return event.data * 2

    async def handle(event):
        seen.append(await bus.request("double", event.data))
        await subscription.unsubscribe()
        await bus.stop()

    subscription = bus.subscribe("a", handle)
    await bus.start()
    await bus.publish("a", 4)
    await until(lambda: bus._runtime.state == "stopped")
    assert seen == [8]


@in_loop
async def test_requests_answer_fail_time_out_and_leave_nothing_behind():
    async with AsyncBus() as bus:
        release = asyncio.Event()

        @bus.on("invert", workers=10)
        async def invert(event):
            if event.data is None:
                await release.wait()
            return 1 / event.data

        assert await asyncio.gather(*(bus.request("invert", n) for n in (1, 2))) == [1, 0.5]
        with pytest.raises(RemoteError, match="ZeroDivisionError"):
            await bus.request("invert", 0)
        with pytest.raises(Unroutable):
            await bus.request("nobody")
        with pytest.raises(TimeoutError, match="no answer"):
            await bus.request("invert", timeout=0.05)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(bus.request("invert"), 0.05)
        assert not bus._bus._requester.waiting
        release.set()


@in_loop
async def test_a_handlers_span_is_current_across_its_awaits():
    provider, seen = TracerProvider(), []
    async with AsyncBus(telemetry=Telemetry(tracer_provider=provider, parent=True)) as bus:

        @bus.on("a", workers=5)
        async def handle(event):
            await asyncio.sleep(0)
            seen.append((event.data, trace.get_current_span().get_span_context().trace_id))

        for _ in range(20):
            with provider.get_tracer("test").start_as_current_span("ask") as span:
                await bus.publish("a", str(span.get_span_context().trace_id))
    assert len(seen) == 20 and all(sent == str(found) for sent, found in seen)


@in_loop
async def test_cancelled_reads_of_a_stream_lose_nothing():
    seen = []
    async with AsyncBus() as bus, bus.stream("a") as stream:
        for n in range(200):
            await bus.publish("a", n)
        while len(seen) < 200:
            read = asyncio.create_task(stream.get())
            await asyncio.sleep(0)
            read.cancel()
            await asyncio.wait([read])
            if not read.cancelled():
                seen.append(read.result().data)
        with pytest.raises(TimeoutError):
            await stream.get(0.01)
    assert seen == list(range(200))


@in_loop
async def test_a_stream_returns_what_a_failed_block_held_and_ends_with_the_bus():
    async def read():
        return [event.data async for event in bus.stream("a", group="g")]

    async with AsyncBus() as bus:
        with pytest.raises(KeyError):
            async with bus.stream("a", group="g") as stream:
                for n in range(4):
                    await bus.publish("a", n)
                async for event in stream:
                    if event.data == 1:
                        raise KeyError
        reader = asyncio.create_task(read())
        await asyncio.sleep(0)
    assert sorted(await reader) == [1, 2, 3]


async def complaints_under_load(url, caplog, count=10_000, stall=0):
    """What asyncio's debug mode says, at its default threshold of 0.1 s."""
    bus, seen = AsyncBus(url, max_pending=500), []

    @bus.on("a", group="g", workers=4)
    async def handle(event):
        seen.append(event.data)
        if stall:
            time.sleep(stall)

    asyncio.get_running_loop().set_debug(True)
    await asyncio.sleep(0)
    caplog.clear()
    gc.freeze()  # A full collection of all that pytest holds can take that long by itself.
    try:
        with caplog.at_level(logging.WARNING, "asyncio"):
            async with bus:
                await bus.wait_ready(TIMEOUT)
                for n in range(count):
                    await bus.publish("a", n)
                await bus.flush(TIMEOUT)
                await until(lambda: len(seen) >= count)
            await asyncio.sleep(0)
    finally:
        gc.unfreeze()
    return [record.getMessage() for record in caplog.records if record.name == "asyncio"]


@pytest.mark.parametrize("where", ["in-process", "mqtt", "amqp"])
def test_debug_mode_finds_no_blocked_loop_under_load(where, request, launch, caplog):
    url = request.getfixturevalue("vhost4").url if where == "amqp" else None
    if where == "mqtt":
        url = launch(Mosquitto(config=["max_queued_messages 0"])).url
    # A busy machine can take the processor away in one run. A call that blocks does so in all.
    for _ in range(4):
        if not (complaints := asyncio.run(complaints_under_load(url, caplog))):
            break
    assert complaints == []


def test_debug_mode_would_find_a_blocked_loop(caplog):
    assert asyncio.run(complaints_under_load(None, caplog, count=1, stall=0.11))


@in_loop
async def test_a_publisher_that_never_has_to_wait_lets_other_tasks_run():
    async with AsyncBus() as bus:
        other, deadline = asyncio.create_task(asyncio.sleep(0)), time.monotonic() + TIMEOUT
        while not other.done():
            assert time.monotonic() < deadline
            await bus.publish("nobody")


PROGRAM = """
import asyncio
from eventbus.aio import AsyncBus
bus = AsyncBus()

@bus.on("a")
async def handle(event):
    print("began", flush=True)
    await asyncio.sleep({pause})
    print("ended", flush=True)

async def main():
    await bus.publish("a")
    {rest}

asyncio.run(main())
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_run_lets_handlers_finish_after_a_signal(number):
    command = [sys.executable, "-c", PROGRAM.format(pause=0.2, rest="await bus.run()")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout.readline() == "began\n"
        child.send_signal(number)
        assert child.communicate(timeout=TIMEOUT)[0] == "ended\n"
    assert child.returncode == 0


def test_a_program_whose_loop_ends_without_a_stop_exits_quietly():
    program = PROGRAM.format(pause=1000, rest="bus.start(); await asyncio.sleep(0.3)")
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, capture_output=True, timeout=TIMEOUT, check=False)
    assert (done.returncode, done.stderr) == (0, b"")
