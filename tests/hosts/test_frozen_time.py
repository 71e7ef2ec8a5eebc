"""Under freezegun the bus keeps real time, and the application sees the frozen one."""

import pytest

from tests.core.helpers import output

USE = """
        import logging, queue
        logging.disable()
        got = queue.SimpleQueue()

        def handle(event):
            assert event.attempt == 2
            got.put((time.time(), event.time))

        async def coroutine(event):
            import asyncio
            await asyncio.sleep(0.01)
            got.put("slept")

        def gives_up(wait):
            try:
                wait(0.05)
            except TimeoutError:
                print("timeout")

        def use(bus):
            bus.subscribe("t", handle, retry=eventbus.Retry(delay=0.05))
            bus.subscribe("batch", lambda many: got.put(len(many)), batch=eventbus.Batch(9, 0.05))
            bus.subscribe("coroutine", coroutine)
            for topic in ("t", "batch", "coroutine"):
                bus.publish(topic)
                print(got.get(timeout=20))
            with bus.stream("quiet") as events:
                gives_up(events.get)
            bus.wait_idle(20)
            print(sum(part.counters["reconnects"] for part in bus.status().connections.values()))
"""
EXPECTED = ["(86400.0, 86400.0)", "1", "slept", "timeout", "0"]
DAY_TWO = "freeze_time('1970-01-02')"


@pytest.mark.parametrize("url", ["local", "mqtt", "amqp"], indirect=True)
def test_time_is_frozen_while_a_bus_runs(url):
    text = f"""
        with Bus(sys.argv[1] or None) as bus:
            bus.wait_ready(20)
            from freezegun import freeze_time
            with {DAY_TWO}:
                use(bus)
    """
    assert output(USE + text, url or "") == EXPECTED


def test_a_bus_is_made_while_time_is_frozen_and_notices_a_silent_broker(mqtt_url):
    text = f"""
        from freezegun import freeze_time
        from tests.support import Proxy
        with Proxy(sys.argv[1]) as link, {DAY_TWO}, Bus(link.url + "?heartbeat=1") as bus:
            use(bus)
            bus.subscribe("$bus.connection.down", got.put)
            link.silence(new_links=False)
            print("silent" in got.get(timeout=20).data["message"])
            link.cut()
    """
    assert output(USE + text, mqtt_url) == [*EXPECTED, "True"]


def test_the_waits_of_an_async_bus_end_though_its_loop_stands_still():
    text = f"""
        import asyncio
        from eventbus.aio import AsyncBus
        from freezegun import freeze_time

        async def main():
            async with AsyncBus() as bus, bus.stream("t", limit=1, prefetch=1) as events:
                try:
                    await events.get(0.05)
                except TimeoutError:
                    print("timeout")
                try:
                    while True:
                        await bus.publish("t", timeout=0.05)
                except eventbus.Full:
                    print("full")

        signal.alarm(30)
        with {DAY_TWO}:
            asyncio.run(main())
    """
    assert output(text) == ["timeout", "full"]
