"""What is logged about failures, and about slips that would otherwise be silent."""

import asyncio
import contextvars
import functools
import inspect
import logging
import threading

import pytest

from eventbus import Batch, Bus, ConfigError, Queue, Reject, Retry, Router
from eventbus.aio import AsyncBus
from tests.applications import shop
from tests.applications.shop import LONG
from tests.support import wait_until

TWICE = Retry(attempts=2, delay=0)


def about(record):
    return record.levelname, record.event_id, record.topic, record.subscription, record.attempt


async def fail_async(event):
    shop.fail(event)


@pytest.mark.parametrize(
    ("handler", "options"), [(shop.fail, {}), (fail_async, {}), (shop.fail, {"processes": True})]
)
def test_a_retry_is_a_warning_and_giving_up_is_one_error(caplog, handler, options):
    with Bus() as bus:
        bus.subscribe("a.*", handler, group="g", retry=Retry(attempts=3, delay=0), **options)
        bus.publish("a.b", id="one")
        bus.wait_idle(LONG)
    assert [about(record) for record in caplog.records] == [
        (level, "one", "a.b", "g", attempt)
        for attempt, level in enumerate(("WARNING", "WARNING", "ERROR"), 1)
    ]
    last = logging.Formatter().format(caplog.records[-1])
    assert "is a dead letter (failed)" in last and "in fail\n" in last


def reject(event):
    raise Reject("no")


@pytest.mark.parametrize(
    ("handler", "options", "levels"),
    [
        (reject, {"retry": TWICE}, ["ERROR"]),
        (shop.bill, {"retry": TWICE}, ["ERROR"]),
        (shop.fail, {"retry": Retry(on=KeyError)}, ["ERROR"]),
        (print, {"key": lambda event: 1 / 0}, ["ERROR"]),
        (
            lambda event: asyncio.sleep(LONG),
            {"timeout": 0.02, "retry": TWICE},
            ["WARNING", "ERROR"],
        ),
        (lambda event: event.ack() or 1 / 0, {"retry": TWICE}, ["ERROR"]),
    ],
)
def test_every_way_of_giving_up_is_one_error(caplog, handler, options, levels):
    with Bus() as bus:
        bus.subscribe("a", handler, **options)
        bus.publish("a", id="one")
        bus.wait_idle(LONG)
    assert [record.levelname for record in caplog.records] == levels
    assert {record.event_id for record in caplog.records} == {"one"}


def test_a_call_that_raises_after_its_timeout_is_no_second_error(caplog):
    release = threading.Event()
    with Bus() as bus:
        bus.subscribe("a", lambda event: release.wait(LONG) / 0, timeout=0.02)
        bus.publish("a")
        bus.wait_idle(LONG)
        release.set()
        wait_until(lambda: len(caplog.records) == 2, LONG)
    assert [record.levelname for record in caplog.records] == ["ERROR", "WARNING"]


def test_a_flood_is_summed_up_and_hides_no_other_failure(caplog, monkeypatch):
    monkeypatch.setattr("actors.subscription.failure_log.SUM_UP_AFTER", 3600)

    def handle(event):
        return {}["key"] if event.data == 900 else 1 / 0

    with Bus() as bus:
        bus.subscribe("a", handle)
        for number in range(1000):
            bus.publish("a", number)
    errors = [record.exc_info and record.exc_info[0] for record in caplog.records]
    assert errors == [*[ZeroDivisionError] * 10, KeyError, None]
    assert "989 more failures with ZeroDivisionError" in caplog.records[-1].getMessage()


def test_the_sum_comes_by_itself_and_then_failures_are_logged_again(caplog, monkeypatch):
    monkeypatch.setattr("actors.subscription.failure_log.SUM_UP_AFTER", 0.2)
    monkeypatch.setattr("actors.subscription.failure_log.MOST_ALIKE", 1)
    with Bus() as bus:
        bus.subscribe("a", lambda events: 1 / 0, batch=Batch(5, LONG))
        for lines in (2, 4):
            for _ in range(5):
                bus.publish("a")
            wait_until(lambda: len(caplog.records) == lines, LONG)  # noqa: B023
    assert ["4 more" in line for line in caplog.messages] == [False, True] * 2


def test_a_record_has_the_context_of_its_call_and_suits_a_record_factory(caplog):
    tenant, seen, usual = contextvars.ContextVar("tenant"), [], logging.getLogRecordFactory()

    def factory(*given, **named):
        record = usual(*given, **named)
        record.event_id, record.tenant = "-", tenant.get(None)
        return record

    def handle(event):
        tenant.set("north")
        raise ValueError

    caplog.handler.addFilter(lambda record: seen.append(tenant.get(None)) or True)
    logging.setLogRecordFactory(factory)
    try:
        with Bus() as bus:
            bus.subscribe("a", handle)
            bus.publish("a", id="one")
    finally:
        logging.setLogRecordFactory(usual)
        caplog.handler.filters.clear()
    assert [(one.event_id, one.tenant) for one in caplog.records] == [("one", "north")]
    assert seen == ["north"]


@pytest.mark.parametrize(
    "slip",
    [
        lambda: Bus().subscribe("a", print, wokers=2),
        lambda: AsyncBus().subscribe("a", print, wokers=2),
        lambda: Bus().publish("a", header={}),
        lambda: asyncio.run(AsyncBus().publish("a", header={})),
    ],
)
def test_a_mistyped_option_suggests_the_nearest_and_is_still_a_type_error(slip):
    with pytest.raises(ConfigError, match=r"Did you mean '(workers|headers)'") as raised:
        slip()
    assert isinstance(raised.value, TypeError)


class Worker:
    def handle(self, event): ...


def test_different_functions_in_one_group_get_a_warning(caplog):
    bus, router = Bus(), Router(group="routed")
    router.subscribe("a", shop.fail)
    for number in range(2):
        bus.subscribe("a", Worker().handle, group="methods")
        bus.subscribe("a", lambda event: None, group="closures")
        bus.subscribe("a", functools.partial(print, number), group="partials")
        bus.subscribe(Queue("jobs"), (shop.fail, reject)[number])
        bus.include(router)
    assert not caplog.records
    bus.subscribe("a", reject, group="methods")
    wait_until(lambda: caplog.records)
    assert "'methods' and 'methods~3' have different handlers" in caplog.text


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_publish_that_a_plain_handler_never_awaits_gets_a_warning(caplog):
    async def main():
        got, loop = [], asyncio.get_running_loop()

        def slips(event):
            bus.publish("out", "lost")

        async with AsyncBus() as bus:
            bus.subscribe("out", lambda event: got.append(event.data))
            bus.subscribe("a", lambda event: bus.publish("out", "returned"))
            bus.subscribe("a", lambda event: bus.blocking.publish("out", "blocking"))
            bus.subscribe(
                "a", lambda _: asyncio.run_coroutine_threadsafe(bus.publish("out", "loop"), loop)
            )
            await bus.publish("a")
            await asyncio.to_thread(wait_until, lambda: len(got) == 3, LONG)
            assert not caplog.records
            bus.subscribe("b", slips)
            await bus.publish("b")
        assert sorted(got) == ["blocking", "loop", "returned"]
        assert inspect.iscoroutinefunction(bus.publish)

    asyncio.run(main())
    (line,) = caplog.messages
    assert "by the handler of 'b' and never awaited" in line and "bus.blocking.publish" in line


def test_python_still_warns_of_a_coroutine_that_is_never_awaited():
    with pytest.warns(RuntimeWarning, match="never awaited"):
        AsyncBus().publish("a")


@pytest.mark.parametrize("use", [AsyncBus.status, lambda bus: asyncio.run(bus.publish("a"))])
def test_an_async_bus_whose_loop_has_closed_warns_once_and_goes_on(caplog, use):
    bus, got = AsyncBus(), []
    bus.subscribe("a", got.append)

    async def start():
        await bus.start()

    asyncio.run(start())
    for _ in range(2):
        use(bus)
    wait_until(lambda: caplog.records)
    asyncio.run(bus.publish("a"))
    asyncio.run(bus.stop())
    assert got
    assert ["was started has closed" in line for line in caplog.messages] == [True]


def test_the_blocking_bus_can_start_after_the_loop_of_an_earlier_run_has_closed():
    bus, got = AsyncBus(), []

    @bus.on("a")
    async def handle(event):
        got.append(event.data)

    async def main():
        async with bus:
            await bus.publish("a", 1)

    asyncio.run(main())
    with bus.blocking:
        bus.blocking.publish("a", 2)
    assert got == [1, 2]
