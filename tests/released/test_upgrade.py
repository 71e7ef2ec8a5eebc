"""The released code leaves events behind, and the current code takes over."""

import pytest

from eventbus import Bus, Group, Queue
from tests.released.helpers import PATIENCE, Like, assert_includes
from tests.released.service import describe
from tests.support import Mosquitto, wait_until

SOURCES = {"group:billing": "orders.created", "queue:jobs": "queue:jobs"}
"""Each source, and the address that reaches it."""
HEADERS = {"shop": "north", "count": 3, "rush": True}
PROPERTIES = {"headers": HEADERS, "correlation_id": "cart"}
HIDDEN = {"eventbus-topic", "eventbus-attempt", "eventbus-dead-reason", "x-death"}
"""Some of the headers that copies carry, and that handlers do not see."""


def name_of(source):
    return source.partition(":")[2]


def counted(service, source, counter):
    return service.status()["subscriptions"][name_of(source)]["counters"][counter]


def calls_with(service, id):
    return [call for call in service.calls() if call["id"] == id]


def leave_work(released):
    """Leave two dead letters, a retry and two waiting events in each source, and stop."""
    for source, target in SOURCES.items():
        released.subscribe(source)
        released.publish(target, "reject", id=f"{source} rejected", **PROPERTIES)
        released.publish(target, "fail", id=f"{source} failed", **PROPERTIES)
    for source, target in SOURCES.items():
        wait_until(lambda source=source: len(released.dead_letters(source)) == 2, PATIENCE)
        released.publish(target, "fail and pause", id=f"{source} retry", **PROPERTIES)
        wait_until(lambda source=source: counted(released, source, "retried") == 2, PATIENCE)
        released.unsubscribe(source)
        for number in (1, 2):
            released.publish(target, {"n": number}, id=f"{source} {number}", **PROPERTIES)
    released.stop()


def take_over(current, retry_attempt):
    """Check that all of `leave_work` arrives whole, and that nothing else does."""
    current.fix()
    for source in SOURCES:
        current.subscribe(source)
    for source, target in SOURCES.items():
        same = {"topic": target.removeprefix("queue:"), "content_type": "application/json"}
        same |= PROPERTIES

        rejected, failed = current.dead_letters(source)
        letter = same | {"group": name_of(source)}
        cause = {"reason": "rejected", "error": Like(".*not wanted.*"), "attempts": 1}
        assert_includes(rejected, letter | cause | {"id": f"{source} rejected", "data": "reject"})
        cause = {"reason": "failed", "error": Like("RuntimeError: no good.*"), "attempts": 2}
        assert_includes(failed, letter | cause | {"id": f"{source} failed", "data": "fail"})
        assert current.replay(source) == 2

        expected = {
            f"{source} 1": {"data": {"n": 1}, "attempt": 1},
            f"{source} 2": {"data": {"n": 2}, "attempt": 1},
            f"{source} retry": {"data": "fail and pause", "attempt": retry_attempt},
            f"{source} rejected": {"data": "reject", "attempt": 1},
            f"{source} failed": {"data": "fail", "attempt": 1},
        }
        for id, fields in expected.items():
            (call,) = wait_until(lambda id=id: calls_with(current, id), PATIENCE, current.calls)
            assert_includes(call, same | fields)
            assert HIDDEN.isdisjoint(call["headers"])
        ids = [call["id"] for call in current.calls()]
        assert ids.index(f"{source} 1") < ids.index(f"{source} 2")
        assert current.dead_letters(source) == []
    assert len(current.calls()) == 10


def test_a_store_without_a_broker(tmp_path, released, current):
    store = str(tmp_path / "events.db")
    released.start(store=store)
    leave_work(released)
    current.start(store=store)
    take_over(current, retry_attempt=2)


def test_a_stored_group_goes_on_collecting_in_a_run_that_never_names_it(tmp_path, released):
    store = str(tmp_path / "events.db")
    released.start(store=store)
    released.declare("group:billing")
    released.stop()
    with Bus(store=store) as bus:
        bus.publish("orders.created", 7, mandatory=True).wait(PATIENCE)
    with Bus(store=store) as bus, bus.stream(Group("billing", "orders.#")) as orders:
        assert orders.get(PATIENCE).data == 7


def test_a_stored_dead_letter_reaches_the_global_queue(tmp_path, released, current):
    store = str(tmp_path / "events.db")
    released.start(store=store)
    released.subscribe("group:billing")
    released.publish("orders.created", "reject", **PROPERTIES)
    wait_until(lambda: released.dead_letters("group:billing"), PATIENCE)
    released.stop()

    current.start(store=store)
    current.fix()
    current.declare("group:billing")
    current.subscribe("!!GLOBAL_DLQ")
    (call,) = wait_until(current.calls, PATIENCE)
    cause = {
        "eventbus-dead-group": "billing",
        "eventbus-dead-reason": "rejected",
        "eventbus-dead-error": Like(".*not wanted.*"),
        "eventbus-dead-attempts": 1,
    }
    assert_includes(call, {"topic": "orders.created", "headers": HEADERS | cause})


@pytest.mark.parametrize("queue_type", ["classic", "quorum"])
def test_rabbitmq_queues(vhost4, released, current, queue_type):
    released.start([vhost4.url], queue_type=queue_type)
    leave_work(released)
    left = set(vhost4.queues())
    assert {"billing.retry.500ms", "jobs.retry.500ms"} <= left
    current.start([vhost4.url], queue_type=queue_type)
    take_over(current, retry_attempt=2)

    for source in SOURCES:
        current.unsubscribe(source)
        current.delete(source)
    assert left.isdisjoint(vhost4.queues())


@pytest.mark.parametrize(("version", "codec"), [("5", "json"), ("3.1.1", "cloudevents")])
def test_mqtt_sessions(mqtt_url, released, current, version, codec):
    released.start([mqtt_url], mqtt_version=version, codec=codec)
    leave_work(released)
    current.start([mqtt_url], mqtt_version=version, codec=codec)
    take_over(current, retry_attempt=1)  # It waited in memory, unacked, so its count starts again.


def test_mqtt_retries_and_dead_letters_in_a_store(tmp_path, mqtt_url, released, current):
    store = str(tmp_path / "events.db")
    released.start([mqtt_url], store=store)
    leave_work(released)
    current.start([mqtt_url], store=store)
    take_over(current, retry_attempt=2)


def test_a_stored_outbox_drains_to_each_broker_and_connector(
    tmp_path, absent_broker, vhost4, launch, released, current
):
    store = str(tmp_path / "events.db")
    away = [f"{absent_broker}/first", f"{absent_broker}/second"]
    released.start(away, store=store, east=f"{absent_broker}/east", ready=False)
    for number in (1, 2):
        released.publish("orders.created", number, **PROPERTIES)
    released.publish("queue:jobs", 3, **PROPERTIES)
    released.publish("east/orders.created", 4, **PROPERTIES)
    released.stop()

    second, east = launch(vhost4.broker.vhost()), launch(vhost4.broker.vhost())
    for vhost in (vhost4, second, east):
        with Bus(vhost.url) as bus:
            bus.declare(Group("billing", "orders.#"))
    current.start([vhost4.url, second.url], store=store, east=east.url)

    for vhost, source, expected in [
        (vhost4, Group("billing", "orders.#"), [1, 2]),
        (vhost4, Queue("jobs"), [3]),
        (second, Group("billing", "orders.#"), [1, 2]),
        (second, Queue("jobs"), [3]),
        (east, Group("billing", "orders.#"), [4]),
    ]:
        with Bus(vhost.url) as bus, bus.stream(source) as stream:
            events = [stream.get(PATIENCE) for _ in expected]
        assert [event.data for event in events] == expected
        for event in events:
            assert_includes(describe(event), PROPERTIES)


def test_a_refused_event_in_the_store_can_be_replayed(tmp_path, launch, released, current):
    store = str(tmp_path / "events.db")
    released.start([launch(Mosquitto(acl="topic readwrite news/#")).url], store=store)
    released.publish("orders.created", 7, id="refused", **PROPERTIES)
    wait_until(lambda: released.dead_letters("$outbox"), PATIENCE)
    released.stop()

    current.start([launch(Mosquitto()).url], store=store)
    current.subscribe("orders.#")
    event = {"id": "refused", "topic": "orders.created", "data": 7, **PROPERTIES}
    (letter,) = current.dead_letters("$outbox")
    assert_includes(letter, event | {"group": "$outbox", "reason": "refused"})
    assert current.replay("$outbox") == 1
    (call,) = wait_until(current.calls, PATIENCE)
    assert_includes(call, event)
