"""Members that die, are suspended or are cut off."""

import contextlib
import signal
import threading

import pika
import pytest

from eventbus import Broker, Bus, Group, Queue
from tests.partitions.helpers import LONG, held, holds, send
from tests.support import wait_until

GROUP = Group("g", "orders", partitions=1)


def take_and_die(url, count):
    """As an owner does that dies with so many events."""
    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        channel = connection.channel()
        channel.basic_qos(prefetch_count=count)
        deliveries = channel.consume("g.partition.0of1")
        taken = [int(next(deliveries)[2]) for _ in range(count)]
        channel._impl.close()  # pika's own `close` would reject them one by one.
        with contextlib.suppress(pika.exceptions.ChannelClosed):
            while not channel.is_closed:
                connection.process_data_events(0.01)
    return taken


def test_events_that_several_dead_owners_have_returned_come_in_order(vhost, queue_type, start):
    bus, seen = start(f"{vhost.url}?queue_type={queue_type}"), []
    bus.declare(GROUP)
    send(bus, range(300), key="a")
    for count in (200, 30, 50):
        take_and_die(vhost.url, count)
        wait_until(lambda: vhost.queues()["g.partition.0of1"]["messages_ready"] == 300, LONG)
    if queue_type == "quorum":  # A plain client now gets them in another order.
        assert take_and_die(vhost.url, 5) == list(range(80, 85))
    bus.subscribe(GROUP, lambda event: seen.append(event.data))
    wait_until(lambda: len(seen) == 300, LONG, bus.status)
    assert seen == list(range(300))


@pytest.fixture(params=["vhost4", "pg"])
def server(request):
    return request.getfixturevalue(request.param)


def test_a_member_that_is_cut_off_starts_no_call_once_another_may(server, proxy, start):
    link, calls, gate = proxy(server.url), [], threading.Event()

    def handle(name, event):
        calls.append((name, event.data))
        if name == "old":
            gate.wait(LONG)

    old = start(Broker(link.url, heartbeat=1))
    old.subscribe(GROUP, lambda event: handle("old", event), workers=2)
    holds(old, 1)
    new = start(Broker(server.url, heartbeat=1))
    new.subscribe(GROUP, lambda event: handle("new", event)).wait_ready(LONG)
    send(new, range(5), key="a")
    wait_until(lambda: old.status().subscriptions["g"].counters["in_flight"] == 5, LONG)
    link.silence()
    if hasattr(server, "close_connections"):  # The broker knows at once, and the member does not.
        server.close_connections()
    wait_until(lambda: ("new", 0) in calls, LONG, new.status)
    gate.set()
    wait_until(lambda: len(calls) >= 6 and not old.status().ready, LONG, old.status)
    assert calls == [("old", 0), *(("new", number) for number in range(5))]
    link.cut()
    link.resume()
    wait_until(lambda: old.status().ready, LONG, old.status)
    assert (held(old), held(new)) == ((), (0,))


OWNER = """
    import psycopg

    def book(event):
        event.transaction.execute("INSERT INTO booked VALUES ('old')")
        print("in its call")
        os.kill(os.getpid(), signal.SIGSTOP)

    bus = Bus(sys.argv[1] + "?heartbeat=1")
    begin = lambda: psycopg.connect(sys.argv[1])
    bus.subscribe("orders", book, group="g", partitions=1, transaction=begin)
    bus.run()
"""


def test_a_former_owner_cannot_commit(on_postgres, start, program):
    db = on_postgres
    db.query("CREATE TABLE booked (owner text)")
    bus = start(f"{db.url}?heartbeat=1")
    bus.declare(GROUP)
    send(bus, [1], key="a")
    old = program("    import signal" + OWNER, db.url)
    old.says("in its call")

    def book(event):
        event.transaction.execute("INSERT INTO booked VALUES ('new')")

    bus.subscribe(GROUP, book, transaction=db.pg.connect)
    holds(bus, 1)
    old.process.send_signal(signal.SIGCONT)
    assert wait_until(lambda: db.query("SELECT * FROM booked"), LONG, bus.status) == [("new",)]


def test_a_member_whose_lease_is_removed_rolls_back_and_joins_again(db, start):
    db.query("CREATE TABLE booked (call integer)")
    bus, calls = start(db.url), []

    @contextlib.contextmanager
    def begin():
        if not calls:
            db.query("DELETE FROM {t}leases")
        with contextlib.closing(db.connect()) as connection:
            connection.execute("BEGIN" if db.pg else "BEGIN IMMEDIATE")
            yield connection
            connection.execute("COMMIT")

    def book(event):
        calls.append(event)
        event.transaction.execute(f"INSERT INTO booked VALUES ({len(calls)})")

    bus.subscribe(GROUP, book, transaction=begin)
    send(bus, [1], key="a")
    ((call,),) = wait_until(lambda: db.query("SELECT * FROM booked"), LONG, bus.status)
    assert call > 1


def test_a_killed_member_s_partitions_go_to_the_others_in_order(db, start, program):
    source = """
        bus = Bus(sys.argv[1])
        hang = lambda event: (print("has", event.data), threading.Event().wait())
        bus.subscribe("orders", hang, group="g", partitions=1)
        bus.run()
    """
    url, seen = f"{db.url}?heartbeat=1" if db.pg else db.url, []
    bus = start(url)
    bus.declare(GROUP)
    send(bus, range(50), key="a")
    old = program(source, url)
    old.says("has 0")
    bus.subscribe(GROUP, lambda event: seen.append(event.data)).wait_ready(LONG)
    old.process.kill()
    wait_until(lambda: len(seen) == 50, LONG, bus.status)
    assert seen == list(range(50))


def test_members_go_on_consuming_during_an_alarm(rabbit4, vhost4, start):
    bus, gate, seen = start(vhost4.url), threading.Event(), []
    group = Group("g", "orders", partitions=2)
    bus.subscribe(group, lambda event: seen.append(gate.wait(LONG)), prefetch=1)
    holds(bus, 2)
    send(bus, range(20), key="a")
    rabbit4.memory_alarm()
    other = start(vhost4.url)
    other.subscribe(group, seen.append, prefetch=1)
    wait_until(lambda: "alarm" in other.status().message, LONG, other.status)
    gate.set()
    wait_until(lambda: len(seen) == 20, LONG, bus.status)
    rabbit4.memory_alarm(False)
    holds(bus, 1)
    holds(other, 1)


@pytest.mark.parametrize("what", ["g.partition.1of2", "g.members", "g", "g.partitions.2"])
def test_what_is_deleted_of_a_group_is_declared_again(vhost4, start, what):
    bus, seen = start(vhost4.url), set()
    bus.subscribe("orders", lambda event: seen.add(event.key), group="g", partitions=2)
    holds(bus, 2)
    vhost4.delete_exchange(what) if "partitions" in what else vhost4.delete_queue(what)

    def works():
        return what in {*vhost4.queues(), *vhost4.exchanges()} and len(vhost4.bindings()) >= bound

    bound = 4
    wait_until(works, LONG, bus.status)
    wait_until(lambda: [bus.publish("orders", key=k) for k in "be"] and len(seen) == 2, LONG)
    holds(bus, 2)


def test_deleting_a_group_by_its_name_leaves_nothing(vhost4, start):
    before = set(vhost4.exchanges())
    with Bus(vhost4.url) as bus:
        bus.declare(Group("g", "orders", partitions=4))
    start(vhost4.url).delete(Group("g", "orders"))
    assert not vhost4.queues()
    assert {name for name in set(vhost4.exchanges()) - before if name.startswith("g")} == set()


@pytest.mark.parametrize("mode", ["assume", "verify"])
def test_members_work_with_the_definitions_and_permissions_of_topology(rabbit, vhost, start, mode):
    user = f"member-{vhost.name}"
    rabbit.add_user(user, "secret")
    url = f"amqp://{user}:secret@{vhost.url.partition('@')[2]}?topology={mode}"
    seen, buses = [], [Bus(url, name="shop"), Bus(url, name="shop")]
    for bus in buses:
        bus.subscribe("orders", seen.append, group="g", partitions=4)
    rabbit.import_definitions(buses[0].topology(delays=False))
    with buses[0], buses[1]:
        for bus in buses:
            holds(bus, 2)
        for key in range(40):
            buses[0].publish("orders", key=key)
        wait_until(lambda: len(seen) == 40, LONG, buses[0].status)
        assert len({event._delivery.origin.queue.partition for event in seen}) == 4


@pytest.mark.parametrize("replaced", [True, False])
def test_an_event_of_a_new_pattern_waits_in_its_place_for_a_new_owner(on_sqlite, start, replaced):
    old, new, seen = start(on_sqlite.url), start(on_sqlite.url), []
    options = {"group": "g", "partitions": 1}
    leaving = old.subscribe("orders", seen.append, **options)
    holds(old, 1)
    joining = new.subscribe(["orders", "refunds"], seen.append, **options)
    wait_until(lambda: len(old.status().subscriptions["g"].partitions.members) == 2, LONG)
    new.publish("refunds", "refund", key="a")
    send(new, ["behind it"], key="a")
    send(new, ["other key"], key="b")
    wait_until(lambda: seen, LONG, old.status)
    (leaving if replaced else joining).unsubscribe()
    wait_until(lambda: seen[-1].data == "behind it", LONG, old.status)
    assert [(e.data, e.attempt) for e in seen[1:-1]] == [("refund", 1)] * replaced
    assert [letter.reason for letter in old.dead_letters("g")] == ["unmatched"] * (not replaced)


@pytest.mark.parametrize("count", [None, 2])
def test_the_manual_s_steps_change_the_count_and_lose_nothing(server, start, count):
    bus, old, new = start(server.url), [], []
    with Bus(server.url) as earlier:
        earlier.declare(Group("old", "orders", partitions=count))
        send(earlier, ["before"], key="a")
    bus.subscribe(Queue("old"), lambda event: old.append(event.data), partitions=count)
    bus.declare(group := Group("new", "orders", partitions=4))
    bus.unbind("old", "orders")
    send(bus, ["after"], key="a")
    bus.subscribe(group, lambda event: new.append(event.data))
    wait_until(lambda: old and new, LONG, bus.status)
    bus.wait_idle(LONG)
    assert (old, new) == (["before"], ["after"])
