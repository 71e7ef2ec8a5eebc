"""A broker that has RabbitMQ's reply codes, but not its wording."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from actors.ports import Refusal
from eventbus import Broker, Bus, Exchange, NotReady, Queue, Refused
from tests.amqp.helpers import Inbox, as_user, listen, says
from tests.amqp.stand_in import OtherWording
from tests.amqp.test_crash_log import A, B, G, crash_log
from tests.support import wait_until

__all__ = ["crash_log"]


@pytest.fixture
def url(vhost4, launch):
    return launch(OtherWording(vhost4.url)).url


@pytest.fixture
def app_url(vhost4, launch):
    """The URL of a user who has no permissions yet."""
    vhost4.broker.add_user("app", "pw")
    return launch(OtherWording(as_user(vhost4, "app", "pw"))).url


@pytest.fixture
def other(vhost4, peer):
    return peer(vhost4.url)


def test_a_plain_publisher_takes_a_queue_as_it_is(url, other, start):
    other.queue_declare("jobs", durable=True, arguments={"x-max-length": 5})
    bus = start(url)
    bus.publish(Queue("jobs")).wait(10)
    with pytest.raises(Refused, match="Error 406"):
        bus.publish(Queue("jobs", limit=6)).wait(10)
    bus.subscribe(Queue("jobs"), print)
    says(bus, "ask for what it has")


def test_a_quorum_queue_is_found(url, other, start):
    other.queue_declare("jobs", durable=True, arguments={"x-queue-type": "quorum"})
    other.basic_publish("", "jobs", b"1")
    assert listen(start(url), Queue("jobs")).wait(1).data == [1]


@pytest.mark.parametrize("durable", [True, False])
def test_an_exchange_must_match_in_type_alone(url, other, start, durable):
    other.exchange_declare("logs", "fanout", durable=durable)
    bus = start(url)
    inbox = listen(bus, Exchange("logs", "fanout"))
    with pytest.raises(Refused, match="Error 406"):
        bus.publish(Exchange("logs", "direct"), 1).wait(10)
    bus.publish(Exchange("logs", "fanout"), 2)
    assert inbox.wait(1).data == [2]


@pytest.mark.parametrize("declare", [True, False])
def test_a_stream_is_named(url, other, start, declare):
    other.queue_declare("log", durable=True, arguments={"x-queue-type": "stream"})
    bus = start(url)
    bus.subscribe(Queue("log", declare=declare), print)
    says(bus, "cannot consume streams")


def test_a_missing_queue_has_no_dead_letters(url):
    bus = Bus(url)
    assert (bus.dead_letters("g"), bus.replay("g"), bus.discard("g")) == ([], 0, 0)


def test_dead_letters_that_are_out_of_reach_are_an_error(vhost4, other):
    other.queue_declare("g.dead", durable=True)
    queue = f'rabbit_misc:r(<<"{vhost4.name}">>, queue, <<"g.dead">>)'
    set_state = f"rabbit_amqqueue:update({queue}, fun(Q) -> amqqueue:set_state(Q, {{}}) end), ok"
    vhost4.broker.eval(set_state.format("crashed"))
    with pytest.raises(NotReady, match="NOT_FOUND"):
        Bus(vhost4.url).dead_letters("g")
    vhost4.broker.eval(set_state.format("live"))


def test_forbidden_publishes_fail_alone(vhost4, app_url, start):
    vhost4.grant("app", write="^(events|g)$")
    bus, forbidden = start(app_url), Exchange("amq.fanout", "fanout")
    inbox = listen(bus, "#", group="g")
    pairs = [(bus.publish("ok", n), bus.publish(forbidden)) for n in range(30)]
    for allowed, refused in pairs:
        allowed.wait(20)
        with pytest.raises(Refused, match="Error 403"):
            refused.wait(20)
    bus.wait_idle(10)
    assert list(dict.fromkeys(inbox.data)) == list(range(30))
    assert max(map(inbox.data.count, range(30))) <= 2


def test_an_event_that_is_too_large_fails_alone(url, start):
    bus = start(Broker(url, max_size=2**25))
    before, large, after = (bus.publish("a", data) for data in (1, bytes(2**24 + 1), 2))
    with pytest.raises(Refused, match="Error 406"):
        large.wait(30)
    before.wait(15)
    after.wait(15)


def test_a_deleted_exchange_is_declared_again(vhost4, url, start):
    bus = start(url)
    vhost4.delete_exchange("events")
    bus.publish("a").wait(15)
    assert "events" in vhost4.exchanges()


def test_a_keyed_subscription_waits_for_its_lost_connection(url, proxy, start):
    link = proxy(url)
    bus = start(link.url)
    listen(bus, "a", group="g", key=lambda event: 0)
    link.cut(keep_server_side=True)
    says(bus, "To keep keys in order")
    link.cut()
    bus.wait_ready(20)


def test_a_keyed_group_goes_without_a_lock_that_it_may_not_declare(vhost4, app_url, start):
    vhost4.grant("app", configure=r"^(events|g|g\.dead)$")
    bus, inbox = start(app_url), Inbox()
    bus.subscribe(["a", "b"], inbox, group="g", key=lambda event: 0).wait_ready(10)
    bus.publish("b", 1)
    assert inbox.wait(1).data == [1]


def test_a_crash_log_in_use_is_waited_for(vhost4, url, other, crash_log):
    # pika cancels before it requeues, so the write that it holds may be missed.
    crash_log(url).write(G, {B: 0})
    crash_log(url).write(G, {A: 1})
    other.basic_qos(prefetch_count=1)
    other.basic_consume("g.crashes", print, exclusive=True)
    with ThreadPoolExecutor(1) as pool:
        seen = vhost4.broker.log().count("exclusive use")
        counts = pool.submit(crash_log(url).read, G)
        wait_until(lambda: vhost4.broker.log().count("exclusive use") > seen)
        other.close()
        assert counts.result(10) == {A: 1}


def test_a_forbidden_crash_log_names_the_fix(vhost4, app_url, other, crash_log):
    other.queue_declare("g.crashes", durable=True)
    vhost4.grant("app", read="^$")
    with pytest.raises(Refusal, match=r"Error 403.*bus\.topology\(\)"):
        crash_log(app_url).read(G)


def test_requests_work_on_a_machine_that_has_been_up_for_a_year(url, start, monkeypatch):
    real = time.monotonic_ns
    monkeypatch.setattr(time, "monotonic_ns", lambda: real() + 365 * 86_400 * 10**9)
    bus = start(url)
    bus.subscribe("double", lambda event: event.data * 2).wait_ready(10)
    assert bus.request("double", 21, timeout=10) == 42
