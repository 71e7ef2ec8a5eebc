"""`emit` and inline subscriptions; `once` and `weak`, inline and on a queue."""

import asyncio
import gc
import threading

import pytest
from opentelemetry import trace

from eventbus import Batch, Bus, ConfigError, Queue, Retry, current_bus
from eventbus.aio import AsyncBus
from tests.applications import shop
from tests.applications.shop import LONG, Created, Invoiced
from tests.support import wait_until


def test_emit_calls_now_in_order_with_the_object_itself_and_no_thread():
    bus, data, threads = Bus("amqp://127.0.0.1:1"), object(), threading.enumerate()
    bus.subscribe("a.*", lambda event: (event.topic, event.subscription, event.data), inline=True)
    bus.subscribe("other", lambda event: "other", inline=True)
    bus.subscribe(["a/b", "#"], lambda event: (event.topic, current_bus()), inline=True)
    bus.subscribe("a.*", lambda event: event.subscription, inline=True)
    assert bus.emit("a.b", data) == [("a.b", "a.*", data), ("a/b", bus), "a.*~2"]
    assert set(threading.enumerate()) <= set(threads)
    assert Bus().emit("a.b") == []


def test_an_instance_is_emitted_as_it_is():
    bus, order = Bus(), Created(1)

    @bus.on(Created, inline=True)
    def typed(order: Created):
        return order

    bus.subscribe("orders.#", lambda event: event.data, inline=True)
    for _ in range(2):
        assert [one is order for one in bus.emit(order)] == [True, True]


def test_inline_subscriptions_hear_only_emit_and_others_only_publish():
    got = []
    with Bus() as bus:
        bus.subscribe("a", lambda event: got.append(("inline", event.data)), inline=True)
        bus.subscribe("a", lambda event: got.append(("queued", event.data)))
        bus.emit("a", 1)
        bus.publish("a", 2)
    bus.emit("a", 3)
    assert got == [("inline", 1), ("queued", 2), ("inline", 3)]


def test_the_rest_run_when_some_raise_but_not_after_ctrl_c():
    bus, got = Bus(), []

    def interrupt(event):
        raise KeyboardInterrupt

    for handler in (lambda event: 1 / 0, got.append, lambda event: {}["key"]):
        bus.subscribe("a", handler, inline=True)
    with pytest.raises(ExceptionGroup, match="2 of 3 inline handlers failed on 'a'") as raised:
        bus.emit("a")
    assert [type(error) for error in raised.value.exceptions] == [ZeroDivisionError, KeyError]
    for handler in (interrupt, got.append):
        bus.subscribe("b", handler, inline=True)
    with pytest.raises(KeyboardInterrupt):
        bus.emit("b")
    assert len(got) == 1


def test_changes_during_an_emit():
    bus = Bus()

    def change(event):
        later.unsubscribe()
        bus.subscribe("a", lambda event: "new", inline=True)
        return "first"

    bus.subscribe("a", change, inline=True, once=True)
    later = bus.subscribe("a", lambda event: "later", inline=True)
    assert [bus.emit("a"), bus.emit("a")] == [["first"], ["new"]]


def test_an_inline_handle_pauses_and_is_always_ready():
    bus = Bus()
    with bus.subscribe("a", lambda event: 1, inline=True) as subscription:
        subscription.wait_ready(0)
        subscription.pause()
        assert bus.emit("a") == []
        subscription.resume()
        assert bus.emit("a") == [1]
        with pytest.raises(ConfigError, match="has no pool"):
            subscription.resize(2)
    assert bus.emit("a") == []


def test_middleware_applies_and_current_bus_is_the_innermost():
    def tag(name):
        return lambda event, call_next: [name, event.topic, call_next(event)]

    def typed(order: Created):
        return order.id

    inner, got = Bus(middleware=[tag("bus")]), []
    inner.subscribe(Created, typed, inline=True, middleware=[tag("own")])
    assert inner.emit(Created(7)) == [["bus", "orders.created", ["own", "orders.created", 7]]]

    async def queued(event):
        got.extend([current_bus(), *plain.emit("which"), current_bus()])

    plain = Bus()
    plain.subscribe("which", lambda event: current_bus(), inline=True)
    with Bus() as outer:
        plain.subscribe("wire", lambda event: outer.subscribe("a", queued), inline=True)
        plain.emit("wire")
        outer.publish("a")
    assert got == [outer, plain, outer]


def test_each_call_has_a_span_under_the_callers(otel):
    bus = otel.bus()
    bus.subscribe("a", lambda event: trace.get_current_span(), inline=True)
    bus.subscribe("a.#", lambda event: 1 / 0, inline=True, once=True)
    with otel.tracer.start_as_current_span("caller") as caller:
        with pytest.raises(ExceptionGroup):
            bus.emit("a")
        (seen,) = bus.emit("a")
        assert trace.get_current_span() is caller
    spans = otel.delivers(3)
    assert [span.name for span in spans] == ["a deliver", "a.# deliver", "a deliver"]
    assert {span.parent.span_id for span in spans} == {caller.get_span_context().span_id}
    assert [span.attributes.get("error.type") for span in spans] == [
        None,
        "ZeroDivisionError",
        None,
    ]
    assert seen.get_span_context() == spans[-1].context


def test_an_async_bus_awaits_coroutines_in_turn():
    log = []

    async def around(event, call_next):
        return f"<{await call_next(event)}>"

    async def slow(order: Created):
        await asyncio.sleep(0.01)
        log.append("slow")
        return current_bus() is bus.blocking

    async def fail(event):
        raise ValueError

    bus = AsyncBus(middleware=[around])
    bus.subscribe(Created, slow, inline=True)
    bus.subscribe(Created, lambda event: log.append("plain"), inline=True)
    assert asyncio.run(bus.emit(Created(1))) == ["<True>", "<None>"]
    assert log == ["slow", "plain"]
    bus.subscribe("b", fail, inline=True)
    with pytest.RaisesGroup(ValueError):
        asyncio.run(bus.emit("b"))
    with pytest.RaisesGroup(pytest.RaisesExc(ConfigError, match="await bus.emit")):
        bus.blocking.emit("b")


async def coroutine(event): ...


@pytest.mark.parametrize(
    ("slip", "words"),
    [
        (lambda bus: bus.subscribe("a", print, inline=True, group="g"), "Leave out group"),
        (lambda bus: bus.subscribe("a", print, inline=True, workers=2), "Leave out workers"),
        (lambda bus: bus.subscribe("a", print, inline=True, on_dead=print), "Leave out on_dead"),
        (lambda bus: bus.subscribe(Queue("q"), print, inline=True), "has no queue"),
        (lambda bus: bus.subscribe("$bus.#", print, inline=True), "Nothing emits"),
        (lambda bus: bus.subscribe("a", coroutine, inline=True), "Use an AsyncBus"),
        (
            lambda _: AsyncBus().subscribe("a", coroutine, inline=True, middleware=[print]),
            "plain middleware around an async def",
        ),
        (lambda bus: bus.emit(Queue("q")), "use publish"),
        (lambda bus: bus.emit("a.*"), "wildcard"),
        (lambda bus: bus.subscribe("a", print, once=True, group="g"), "transient and inline"),
        (lambda bus: bus.subscribe(Queue("q"), print, weak=True), "transient and inline"),
        (lambda bus: bus.subscribe("a", print, once=True, retry=Retry()), "no retry"),
        (lambda bus: bus.subscribe("a", shop.bill, weak=True, processes=True), "Leave out weak"),
        (lambda bus: bus.subscribe("a", [].append, weak=True), "cannot refer to the handler"),
        (lambda bus: bus.stream("a", once=True), "cannot have once="),
        (lambda bus: bus.observable("a", inline=True), "cannot have inline="),
    ],
)
def test_a_slip_names_its_cause(slip, words):
    with pytest.raises(ConfigError, match=words):
        slip(Bus())


def test_an_inline_once_is_called_once_from_many_threads_and_from_itself():
    bus, calls, barrier = Bus(), [], threading.Barrier(8)
    bus.subscribe("a", lambda event: calls.append(bus.emit("a")), inline=True, once=True)
    threads = [threading.Thread(target=lambda: (barrier.wait(), bus.emit("a"))) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert calls == [[]]


@pytest.mark.parametrize("kind", ["plain", "async", "batch", "failing"])
@pytest.mark.parametrize("url", ["local", "amqp"], indirect=True)
def test_a_queued_once_makes_one_call_whatever_its_workers(make_bus, url, kind):
    bus, calls = make_bus(url), []

    async def handle(event):
        calls.append(event)

    handlers = {"async": handle, "failing": lambda event: calls.append(event) or 1 / 0}
    batch = Batch(size=2) if kind == "batch" else None
    bus.subscribe("a", handlers.get(kind, calls.append), once=True, workers=8, batch=batch)
    for number in range(50):
        bus.publish("a", number)
    bus.start()
    wait_until(lambda: calls and not bus.status().subscriptions, LONG)
    bus.stop()
    assert len(calls) == 1


def test_a_once_in_a_worker_process_can_publish():
    got = []
    with Bus() as bus:
        bus.subscribe(Created, shop.bill, once=True, processes=True, workers=2)
        bus.subscribe(Invoiced, got.append)
        for number in range(5):
            bus.publish(Created(number))
        wait_until(lambda: got, LONG)
    assert len(got) == 1


class View:
    def __init__(self, got):
        self.got = got

    def show(self, order: Created):
        self.got.append(order.id)

    async def show_async(self, order: Created):
        self.got.append(order.id)


@pytest.mark.parametrize("method", ["show", "show_async"])
def test_a_weak_subscription_ends_with_its_object(method):
    got = []
    with Bus() as bus:
        view = View(got)
        bus.subscribe(Created, getattr(view, method), weak=True)
        bus.subscribe(Created, view.show, weak=True, inline=True)
        gc.collect()
        bus.publish(Created(1))
        bus.wait_idle(LONG)
        assert bus.emit(Created(2)) == [None]
        del view
        wait_until(lambda: not bus.status().subscriptions, LONG)
        assert bus.emit(Created(3)) == []
    assert got == [1, 2]
