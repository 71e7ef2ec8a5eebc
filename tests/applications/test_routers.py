"""Routers, their groups, and `current_bus`."""

import asyncio
import os
import threading

import pytest

from eventbus import (
    Address,
    Batch,
    Bus,
    BusError,
    ConfigError,
    Connector,
    Queue,
    Retry,
    Router,
    current_bus,
)
from eventbus.aio import AsyncBus
from tests.applications import shop
from tests.applications.shop import LONG, Cancelled, Created, Invoiced
from tests.core.helpers import output
from tests.support import wait_until

everywhere = pytest.mark.parametrize("url", ["local", "amqp", "mqtt"], indirect=True)


def layer(name, log):
    def middleware(event, call_next):
        log.append(name)
        return call_next(event)

    return middleware


@everywhere
def test_a_group_is_one_subscription_in_order_across_its_topics(make_bus, url):
    router, got = Router(group="billing"), []

    @router.on(Created)
    def created(order: Created):
        got.append(order)

    @router.on(Cancelled)
    async def cancelled(order: Cancelled):
        await asyncio.sleep(0)
        got.append(order)

    @router.on("orders.*")
    def audit(event):
        got.append((event.subscription, event.data["id"]))

    bus = make_bus(url)
    assert [one.name for one in bus.include(router)] == ["billing"]
    bus.start()
    sent = [(Created if number % 3 else Cancelled)(number) for number in range(60)]
    for one in sent:
        bus.publish(one)
    wait_until(lambda: len(got) >= 120, LONG)
    assert got == [call for one in sent for call in (one, ("billing", one.id))]
    assert list(bus.status().subscriptions) == ["billing"]


def test_an_event_fails_if_one_handler_does_and_all_run_again():
    router, calls = Router(group="g", retry=Retry(attempts=2, delay=0)), []
    router.subscribe("a", lambda event: calls.append(("first", event.attempt)))
    router.subscribe("a", lambda event: 1 / 0)
    router.subscribe("a", lambda event: calls.append(("last", event.attempt)))
    with Bus() as bus:
        bus.include(router)
        bus.publish("a")
        bus.wait_idle(LONG)
        assert [letter.attempts for letter in bus.dead_letters("g")] == [2]
    assert calls == [("first", 1), ("first", 2)]


def test_each_handler_has_its_own_data_and_none_runs_if_one_cannot_decode():
    router, got = Router(group="g"), []
    router.subscribe("orders.*", lambda event: got.append(event.data.pop("id")))
    router.subscribe("orders/+", lambda event: got.append((event.topic, event.data)))
    router.subscribe(Created, lambda event: None)
    with Bus() as bus:
        bus.include(router)
        bus.publish("orders.created", {"id": 1})
        bus.publish("orders.created", {"id": "two"})
        bus.wait_idle(LONG)
        assert [letter.reason for letter in bus.dead_letters("g")] == ["undecodable"]
    assert got == [1, ("orders/created", {"id": 1})]


def test_what_middleware_does_to_the_data_holds_for_every_handler():
    def redact(event, call_next):
        event.data["card"] = "***"
        return call_next(event)

    router, got = Router(group="g", middleware=[redact]), []
    for _ in range(3):
        router.subscribe("a", lambda event: got.append(event.data.pop("card")))
    with Bus() as bus:
        bus.include(router)
        bus.publish("a", {"card": "4111"})
    assert got == ["***"] * 3


def test_a_router_that_is_included_twice_gets_a_warning(caplog):
    bus, router = Bus(), Router()
    router.subscribe("a", print)
    bus.include(router)[0].unsubscribe()
    bus.include(router)
    assert not caplog.text
    bus.include(router)
    assert "each event twice" in caplog.text


def test_a_request_to_a_group_gets_the_first_answer():
    router = Router(group="g")
    for answer in (None, "second", "third"):
        router.subscribe("ask", lambda event, answer=answer: answer)
    with Bus() as bus:
        bus.include(router)
        assert bus.request("ask", timeout=LONG) == "second"


def test_a_batch_is_cut_where_its_handlers_change():
    router, got = Router(group="g", batch=Batch(size=5, wait=LONG)), []

    @router.on(Created)
    def created(orders: list[Created]):
        got.append([order.id for order in orders])

    router.subscribe(Cancelled, lambda events: got.append([event.topic for event in events]))
    with Bus() as bus:
        bus.include(router)
        for one in (Created(1), Created(2), Cancelled(3), Created(4), Created(5)):
            bus.publish(one)
        bus.wait_idle(LONG)
    assert got == [[1, 2], ["orders.cancelled"], [4, 5]]


def test_middleware_runs_from_the_bus_inwards():
    log = []
    outer = Router(group="g", middleware=[layer("group", log)])
    inner = Router(middleware=iter([layer("inner", log)]))

    @inner.on(Created, middleware=[layer("own", log)])
    def handle(order: Created):
        log.append(order)

    outer.subscribe(Created, lambda event: log.append("other"))
    outer.include(inner)
    with Bus(middleware=[layer("bus", log)]) as bus:
        assert len(bus.include(outer)) == 1
        bus.publish(Created(1))
    assert log == ["bus", "group", "other", "inner", "own", Created(1)]


def test_options_are_defaults_and_an_inner_group_stays_apart():
    outer, inner = Router(workers=3, retry=Retry()), Router(group="inner", workers=2)
    outer.subscribe("a", print)
    outer.subscribe("b", print, workers=5)
    outer.subscribe("c", lambda event: "inline", inline=True)
    inner.subscribe("d", print)
    outer.include(inner)
    bus = Bus()
    assert [one.name for one in bus.include(outer)] == ["a", "b", "c", "inner"]
    workers = {name: one.counters["workers"] for name, one in bus.status().subscriptions.items()}
    assert workers == {"a": 3, "b": 5, "inner": 2}
    assert bus.emit("c") == ["inline"]


def test_a_router_serves_several_buses_and_current_bus_tells_which():
    router, got = Router(group="g"), []
    router.subscribe("a", lambda event: got.append((event.data, current_bus())))
    with Bus() as one, Bus() as two:
        for number, bus in enumerate((one, two)):
            bus.include(router)
            bus.publish("a", number)
            bus.wait_idle(LONG)
    assert got == [(0, one), (1, two)]
    with pytest.raises(BusError, match="works in a handler"):
        current_bus()


def test_a_group_of_coroutines_runs_on_the_loop_of_its_async_bus():
    router, got = Router(group="g"), []

    async def around(event, call_next):
        return await call_next(event)

    @router.on(Created, middleware=[around])
    async def bill(order: Created):
        got.append((threading.current_thread(), current_bus()))
        current_bus().publish(Invoiced(order.id))

    @router.on(Invoiced)
    async def send(invoice: Invoiced):
        got.append(invoice)

    async def main():
        async with AsyncBus() as bus:
            (subscription,) = bus.include(router)
            await subscription.wait_ready(LONG)
            await bus.publish(Created(1))
        assert got == [(threading.current_thread(), bus.blocking), Invoiced(1)]
        assert isinstance(bus.blocking, Bus)

    asyncio.run(main())


@everywhere
def test_a_group_runs_in_worker_processes_which_publish_through_the_parent(make_bus, url):
    bus, got = make_bus(url, codec="msgpack"), []
    bus.include(shop.pooled())
    bus.subscribe(Invoiced, got.append)
    bus.start()
    bus.publish(Created(7))
    wait_until(lambda: len(got) == 2, LONG, bus.status)
    by_bill, by_note = (event.data.by for event in got)
    assert by_bill.startswith("bill") and by_bill != f"bill {os.getpid()}"
    assert by_note == "note billing orders/created"
    assert {event.content_type for event in got} == {"application/msgpack"}


def test_in_a_worker_process_current_bus_reaches_connectors_and_only_publishes(make_bus, mqtt_url):
    east = Connector("east", mqtt_url, [Address("orders", "orders/#")])
    bus, remote, got = make_bus(connectors=[east]), make_bus(mqtt_url), []
    remote.subscribe("orders/#", got.append)
    bus.subscribe("a", shop.forward, processes=True)
    bus.subscribe("b", shop.ask_for_more, processes=True)
    for one in (remote, bus):
        one.start()
        one.wait_ready(LONG)
    bus.publish("a", 1)
    assert wait_until(lambda: got, LONG)[0].topic == "orders/seen"
    assert ["can only publish" in text for text in bus.request("b")] == [True, True]


def test_an_include_that_is_refused_subscribes_nothing():
    router = Router()
    router.subscribe("a", print)
    router.subscribe("b", lambda: None)
    bus = Bus()
    with pytest.raises(ConfigError, match="cannot be called with just the event"):
        bus.include(router)
    assert not bus.status().subscriptions


def nested(outer, inner):
    inner.subscribe("a", print)
    outer.include(inner)
    return outer


def circle():
    one = Router()
    one.include(nested(Router(), one))


def across_connectors():
    router = Router(group="g")
    router.subscribe("a", print)
    router.subscribe("east/a", print)
    Bus(connectors=[Connector("east", "mqtt://127.0.0.1:1", [Address("a", "a")])]).include(router)


@pytest.mark.parametrize(
    ("slip", "words"),
    [
        (lambda: Router(worker=2), "Did you mean 'workers'"),
        (lambda: Router(workers=0), "workers must be"),
        (lambda: Router().on("a", retyr=None), "Did you mean 'retry'"),
        (lambda: Router().on(print), "needs an address"),
        (lambda: Router().subscribe("a..b", print), "empty word"),
        (lambda: Router().subscribe("a", None), "must be a function"),
        (lambda: Router(group="g").subscribe("a", print, workers=2), "no options but middleware"),
        (lambda: Router(group="g").subscribe(Queue("q"), print), "must be patterns or classes"),
        (lambda: Bus().include(nested(Router(group="g"), Router(workers=2))), "no options but"),
        (lambda: Bus().include(shop), "include takes a Router"),
        (circle, "include each other"),
        (across_connectors, "different connectors"),
    ],
)
def test_a_slip_names_its_cause(slip, words):
    with pytest.raises(ConfigError, match=words):
        slip()


def test_a_handler_that_is_added_too_late_gets_a_warning(caplog):
    Bus().include(router := Router())
    router.subscribe("a", print)
    assert "a bus has included already" in caplog.text


def test_a_program_that_uses_none_of_this_imports_none_of_it():
    lines = output("""
        with Bus() as bus:
            bus.subscribe("a", lambda event: None)
            bus.publish("a")
        for name in ("_router", "_emit", "_lifespan", "group", "on_dead", "breaker", "asyncio"):
            print(*[module for module in sys.modules if module.rpartition(".")[2] == name], end="")
        print("Router" in dir(eventbus))
    """)
    assert lines == ["True"]
