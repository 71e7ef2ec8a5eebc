"""The counts behind `max_crashes`, as RabbitMQ keeps them."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from actors.model import QueueSpec
from actors.ports import Outage, Refusal
from eventbus import Broker, Bus, Group
from eventbus.transports.amqp._transport import AmqpTransport
from tests.amqp.helpers import as_user

G = QueueSpec("group", "g")
A, B = "a" * 32, "b" * 32


@pytest.fixture
def crash_log():
    logs = []

    def crash_log(url, **options):
        logs.append(AmqpTransport(Broker(url, **options), None).crash_log())
        return logs[-1]

    yield crash_log
    for log in logs:
        log.close()


def test_the_last_write_wins_and_reading_removes_the_rest(vhost, crash_log):
    log = crash_log(vhost.url, queue_type="quorum")
    assert log.read(G) == {}
    assert not vhost.queues()
    for counts in [{A: 1}] * 500 + [{A: 2, B: 1}, {A: 3}, {A: 0}]:
        log.write(G, counts)
    assert [crash_log(vhost.url).read(G), log.read(G)] == [{B: 1}] * 2
    queue = vhost.queues()["g.crashes"]
    assert (queue["messages"], queue["arguments"]) == (2, {"x-queue-type": "classic"})
    log.write(G, {B: 0})
    assert log.read(G) == {}
    assert vhost.queues()["g.crashes"]["messages"] == 0
    Bus(vhost.url).delete(Group("g", "a"))
    assert not vhost.queues()
    log.write(G, {A: 1})
    assert log.read(G) == {A: 1}


def test_members_that_read_at_once_each_see_everything(vhost, crash_log):
    logs, counts = [crash_log(vhost.url) for _ in range(4)], {f"{n:032x}": 1 for n in range(20)}
    for event in counts:
        logs[0].write(G, {event: 1})
    with ThreadPoolExecutor(4) as pool:
        views = pool.map(lambda log: [log.read(G) for _ in range(5)], logs)
        assert list(views) == [[counts] * 5] * 4


def test_a_lost_connection_is_replaced_and_a_silent_one_is_an_outage(vhost4, proxy, crash_log):
    link = proxy(vhost4.url)
    log = crash_log(link.url)
    log.write(G, {A: 1})
    vhost4.close_connections()
    assert log.read(G) == {A: 1}
    link.silence("down")
    with pytest.raises(Outage, match="did not answer within 3 s"):
        log.write(G, {A: 2})


def test_an_alarm_is_an_outage(vhost4, crash_log):
    log = crash_log(vhost4.url)
    vhost4.broker.memory_alarm()
    with pytest.raises(Outage, match="alarm"):
        log.write(G, {A: 1})
    vhost4.broker.memory_alarm(False)
    log.write(G, {B: 1})
    assert log.read(G)[B] == 1


@pytest.mark.parametrize("mode", ["declare", "verify", "assume"])
def test_without_the_queue_or_the_rights_it_names_the_fix(vhost, crash_log, mode):
    vhost.broker.add_user("narrow", "pw")
    vhost.grant("narrow", configure="^g$", read="^g$" if mode == "declare" else ".*")
    log = crash_log(as_user(vhost, "narrow", "pw"), topology=mode)
    for use in (lambda: log.read(G), lambda: log.write(G, {A: 1})):
        with pytest.raises(Refusal, match=r"'g\.crashes'.*bus\.topology\(\)"):
            use()


def test_the_definitions_provide_it(vhost4, crash_log):
    vhost4.broker.add_user("narrow", "pw")
    url = as_user(vhost4, "narrow", "pw")
    bus = Bus(url)
    bus.subscribe("a", print, group="g")
    vhost4.broker.import_definitions(bus.topology(delays=False))
    log = crash_log(url, topology="assume")
    log.write(G, {A: 1})
    assert log.read(G) == {A: 1}


def test_somebody_else_s_queue_of_that_name_keeps_its_messages(vhost4, peer, crash_log):
    other = peer(vhost4.url)
    other.queue_declare("g.crashes", durable=True)
    other.basic_publish("", "g.crashes", b"{}")
    with pytest.raises(Refusal, match="holds other messages"):
        crash_log(vhost4.url).read(G)
    assert vhost4.queues()["g.crashes"]["messages"] == 1
