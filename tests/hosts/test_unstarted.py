"""Publishing on a bus that is not started."""

import asyncio

import pytest

from eventbus import NotReady, _event
from eventbus.aio import AsyncBus
from tests.core.helpers import LONG, in_background, program
from tests.support import wait_until


@pytest.mark.parametrize(
    ("ending", "warned"), [("", True), ("bus.start()", False), ("bus.start(); bus.stop()", False)]
)
def test_a_program_that_never_starts_its_bus_is_warned_at_exit(ending, warned):
    text = f"""
        import gc
        def main():
            bus = Bus()
            bus.publish("t")
            bus.publish("t")
            {ending}
        main()
        gc.collect()
    """
    with program(text) as child:
        _, err = child.communicate(timeout=LONG)
    assert child.returncode == 0
    assert err.count("never started") == err.count("2 events") == warned == bool(err)


def test_waits_say_that_the_bus_is_not_started(make_bus, monkeypatch):
    monkeypatch.setattr(_event, "START_GRACE", 0.01)
    bus = make_bus()
    receipt = bus.publish("t")
    for wait in (receipt.wait, bus.stream("t").get):
        with pytest.raises(TimeoutError, match="not started"):
            wait(0.02)
    error = in_background(receipt.wait)()
    assert isinstance(error, NotReady) and "not started" in str(error)
    bus.start()
    receipt.wait(LONG)


def test_an_async_receipt_says_so_too(monkeypatch):
    async def main():
        receipt = await (bus := AsyncBus()).publish("t")
        with pytest.raises(TimeoutError, match="not started"):
            await receipt.wait(0.02)
        with pytest.raises(NotReady, match="not started"):
            await asyncio.wait_for(receipt.wait(), LONG)
        async with bus:
            await receipt

    monkeypatch.setattr(_event, "START_GRACE", 0.01)
    asyncio.run(main())


def test_a_wait_goes_on_if_another_thread_starts_the_bus(make_bus, mqtt_url, proxy, monkeypatch):
    monkeypatch.setattr(_event, "START_GRACE", 1.0)
    (link := proxy(mqtt_url)).delay(0.3)  # So the confirm comes after the grace.
    receipt = (bus := make_bus(link.url)).publish("t")
    waited = in_background(receipt.wait)
    wait_until(lambda: receipt._callbacks, LONG)
    bus.start()
    assert waited() is None
