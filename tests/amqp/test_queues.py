"""The broker's part in retries, limits and dead letters."""

import threading

import pika
import pytest

from eventbus import Broker, Bus, BusError, Group, Queue, Retry
from tests.amqp.helpers import Inbox, dead_letters, fail, fetch, listen
from tests.support import wait_until

both_types = pytest.mark.parametrize("queue_type", ["classic", "quorum"])


def test_queues_keep_their_stored_arguments(vhost4, start):
    for kind in ("classic", "quorum"):
        bus = start(Broker(vhost4.url, queue_type=kind))
        listen(bus, "a", group=kind, retry=Retry(2, delay=4))
        listen(bus, Queue(f"{kind}-limited", limit=5, max_bytes=99))

    def to(queue):
        return {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue}

    classic, quorum = {"x-queue-type": "classic"}, {"x-queue-type": "quorum"}
    limits = {"x-max-length": 5, "x-max-length-bytes": 99}
    safely = {"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}
    assert {name: row["arguments"] for name, row in vhost4.queues().items()} == {
        "classic": classic,
        "classic.dead": classic,
        "classic.retry.4000ms": classic | to("classic"),
        "classic-limited": classic | limits | to("classic-limited.dead"),
        "classic-limited.dead": classic,
        "quorum": quorum | to("quorum.dead") | safely,
        "quorum.dead": quorum | {"x-delivery-limit": 2**31 - 1},
        "quorum.retry.4000ms": quorum | to("quorum") | safely,
        "quorum-limited": quorum | limits | to("quorum-limited.dead"),
        "quorum-limited.dead": quorum | {"x-delivery-limit": 2**31 - 1},
    }


@both_types
def test_a_parked_retry_comes_back_as_it_was(vhost, start, queue_type):
    bus, seen = start(Broker(vhost.url, queue_type=queue_type)), Inbox()

    def handle(event):
        seen(event)
        fail(event)

    bus.subscribe("a.*", handle, group="g", retry=Retry(2, delay=0.5)).wait_ready(10)
    vhost.delete_queue("g.retry.500ms")
    vhost.delete_queue("g.dead")
    bus.publish("a.b", 1, id="i", headers={"h": 1})
    wait_until(lambda: "g.retry.500ms" in vhost.queues())
    # The bus may reopen its channel over the missing queue, and the letter then comes twice.
    letter = dead_letters(bus, "g", 1)[0]
    found = [(event.attempt, event.topic, event.id, dict(event.headers)) for event in seen]
    assert found == [(attempt, "a.b", "i", {"h": 1}) for attempt in (1, 2)]
    assert (letter.reason, letter.attempts, letter.event.topic) == ("failed", 2, "a.b")


def test_a_ttl_runs_on_while_a_retry_is_parked(vhost4, start):
    bus, seen = start(vhost4.url), Inbox()
    bus.subscribe("a", lambda event: (seen(event), fail(event)), group="g", retry=Retry(2, delay=1))
    bus.wait_ready(10)
    bus.publish("a", "short", ttl=0.9)
    bus.publish("a", "long", ttl=60)
    bus.wait_idle(10)
    assert [(e.data, dict(e.headers)) for e in seen if e.attempt == 2] == [("long", {})]


def test_deleted_companions_swallow_no_copy(vhost4, start):
    bus = start(vhost4.url)
    bus.subscribe("a", fail, group="g", retry=Retry(2, delay=0.5))
    bus.publish("a", 1)
    dead_letters(bus, "g", 1)
    vhost4.delete_queue("g.retry.500ms")
    vhost4.delete_queue("g.dead")
    bus.publish("a", 2)
    assert [letter.event.data for letter in dead_letters(bus, "g", 1)] == [2]


@both_types
def test_overflow_is_a_dead_letter_but_expiry_is_not(vhost, start, queue_type):
    bus = start(Broker(vhost.url, queue_type=queue_type))
    bus.declare(Group("g", "a.*", limit=2))
    bus.wait_ready(10)

    def expire():
        held = vhost.queues()["g.dead"]["messages"]
        bus.publish("a.late", ttl=0.3).wait(10)
        wait_until(lambda: vhost.queues()["g.dead"]["messages"] == held + 1)

    expire()
    assert list(bus.dead_letters("g")) == []
    wait_until(lambda: vhost.queues()["g.dead"]["messages"] == 0)
    expire()
    taken = listen(bus, "!!GLOBAL_DLQ")
    for n in range(5):
        bus.publish(f"a.{n}", n, headers={"h": n})
    assert [event.topic for event in taken.wait(3)] == ["a.0", "a.1", "a.2"]
    assert taken[0].headers["eventbus-dead-reason"] == "overflow"
    assert [name for name in taken[0].headers if not name.startswith("eventbus-dead")] == ["h"]
    wait_until(lambda: vhost.queues()["g.dead"]["messages"] == 0)
    assert bus.status().ready


def test_a_quorum_queue_s_delivery_limit_ends_in_a_dead_letter(vhost, start, peer):
    bus, other = start(Broker(vhost.url, queue_type="quorum")), peer(vhost.url)
    # RabbitMQ 4 has a limit of 20 unasked, and 3 has none.
    queue = Queue("jobs", arguments={"x-delivery-limit": 2} if vhost.broker.version == 3 else None)
    bus.publish(queue, "poison").wait(10)

    def bounce():
        if method := other.basic_get("jobs")[0]:
            other.basic_reject(method.delivery_tag)
        return other.queue_declare("jobs.dead", passive=True).method.message_count

    wait_until(bounce)
    for _ in range(25):  # Listing is a delivery too.
        (letter,) = bus.dead_letters("jobs")
    assert (letter.reason, letter.event.data, letter.event.topic) == ("failed", "poison", "jobs")


@both_types
def test_listing_leaves_dead_letters_in_order(vhost, start, queue_type):
    bus = start(Broker(vhost.url, queue_type=queue_type))
    bus.subscribe("a", fail, group="g")
    for n in range(80):
        bus.publish("a", n, id=str(n))
    dead_letters(bus, "g", 80)

    def listed(limit):
        return [letter.event.data for letter in bus.dead_letters("g", limit)]

    for limit in (70, 7, 100, 3):
        assert listed(limit) == list(range(80))[:limit]
    assert bus.discard("g", ids=["1", "60"]) == 2
    assert listed(100) == [n for n in range(80) if n not in (1, 60)]


def test_a_replay_without_a_queue_keeps_the_dead_letters(vhost4, start, peer):
    bus, other = start(vhost4.url), peer(vhost4.url)
    assert (list(bus.dead_letters("g")), bus.replay("g"), bus.discard("g")) == ([], 0, 0)
    other.queue_declare("g.dead", durable=True)
    other.basic_publish("", "g.dead", b"1", pika.BasicProperties(headers={"x-death": "junk"}))
    with pytest.raises(BusError, match="'g' does not exist"):
        bus.replay("g")
    assert [letter.event.data for letter in bus.dead_letters("g")] == [1]


def test_delete_removes_retry_queues_that_it_was_never_told_of(vhost, start):
    first = start(vhost.url)
    listen(first, "a", group="g", retry=Retry(5, delay=0.7, factor=9, max_delay=5000))
    first.stop()
    assert len(vhost.queues()) > 3
    start(vhost.url).delete(Group("g", "a"))
    assert not vhost.queues()


def test_somebody_else_s_queue_keeps_its_dead_letter_exchange(vhost4, start, peer):
    bus, other = start(vhost4.url), peer(vhost4.url)
    other.queue_declare("morgue", durable=True)
    theirs = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "morgue"}
    other.queue_declare("theirs", durable=True, arguments=theirs)
    bus.subscribe(Queue("theirs", declare=False), fail, retry=Retry(2, delay=0.01))
    other.basic_publish("", "theirs", b"1")
    assert fetch(other, "morgue")[2] == b"1"
    assert vhost4.queues().keys() == {"morgue", "theirs"}


@pytest.mark.parametrize("overflow", ["drop_oldest", "dead_letter"])
def test_a_transient_limit_hits_the_oldest_even_while_paused(vhost, start, overflow):
    bus, inbox = start(vhost.url), Inbox()
    subscription = bus.subscribe("a", inbox, limit=3, overflow=overflow)
    subscription.wait_ready(10)
    subscription.pause()
    spills = overflow == "dead_letter"
    wait_until(lambda: len(vhost.consumers()) == spills)
    for n in range(10):
        bus.publish("a", n)
    bus.flush(10)
    letters = dead_letters(bus, subscription.name, 7 * spills)
    assert [(one.reason, one.event.topic, one.event.data) for one in letters] == [
        ("overflow", "a", n) for n in range(7 * spills)
    ]
    subscription.resume()
    assert inbox.wait(3).data == [7, 8, 9]
    subscription.unsubscribe()
    wait_until(lambda: not vhost.queues())


def test_unsubscribing_holds_after_a_reconnect(vhost4, proxy, start):
    link = proxy(vhost4.url)
    bus = start(link.url)
    listen(bus, "other", group="stays")
    gone = [bus.subscribe("a", Inbox(), group=group) for group in (None, "g")]
    for subscription in gone:
        subscription.wait_ready(10)
        subscription.unsubscribe()
    wait_until(lambda: vhost4.queues().keys() == {"g", "g.dead", "stays", "stays.dead"})
    link.cut()
    bus.publish("a").wait(10)
    wait_until(lambda: link.accepted == 4 and bus.status().ready)
    assert [row["queue_name"] for row in vhost4.consumers()] == ["stays"]
    assert vhost4.queues()["g"]["messages"] == 1


def test_a_quorum_queue_keeps_its_order_while_the_window_changes(vhost4):
    seen, broker = [], Broker(vhost4.url, queue_type="quorum")
    with Bus(broker) as bus, Bus(broker) as publisher:
        # With one key, calls are in the order of delivery, and the window follows the workers.
        pool = bus.subscribe(
            "n", lambda e: seen.append(e.data), group="g", key=lambda e: 0, rate=900
        )
        bus.wait_ready(30)
        for n in range(1000):
            receipt = publisher.publish("n", n)
            if n % 10 == 9:
                pool.resize(60 if n % 20 == 9 else 1)
            if n % 30 == 5:
                receipt.wait(30)
        wait_until(lambda: len(seen) >= 1000, 60)
    assert seen == list(range(1000))


def test_a_quorum_queue_takes_nothing_back_over_short_pauses(vhost, monkeypatch):
    monkeypatch.setattr("eventbus.transports.amqp._window._GRACE", 60)
    broker, inbox = Broker(vhost.url, queue_type="quorum"), Inbox()
    with Bus(broker) as bus, Bus(broker) as publisher:
        pool = bus.subscribe("n", inbox, group="g", prefetch=1000)
        bus.wait_ready(30)
        tags = {row["consumer_tag"] for row in vhost.consumers()}
        for n in range(0, 600, 20):
            pool.pause()
            receipts = [publisher.publish("n", m) for m in range(n, n + 20)]
            receipts[0].wait(30)
            pool.resume()
        assert inbox.wait(600).data == list(range(600))
        assert not any(event.redelivered for event in inbox)
        assert {row["consumer_tag"] for row in vhost.consumers()} == tags


def test_a_paused_quorum_subscription_leaves_events_to_others_and_resumes(vhost4, start):
    bus, inbox = start(Broker(vhost4.url, queue_type="quorum")), Inbox()
    pool = bus.subscribe("n", inbox, group="g")
    pool.wait_ready(30)
    pool.pause()
    wait_until(lambda: not vhost4.consumers())
    bus.publish("n", 1)
    wait_until(lambda: vhost4.queues()["g"]["messages_ready"] == 1)
    pool.resume()
    assert inbox.wait(1).data == [1]


def test_a_quorum_subscription_that_ends_gives_each_event_back_once(vhost4, start, peer):
    bus, called, done = start(Broker(vhost4.url, queue_type="quorum")), Inbox(), threading.Event()
    pool = bus.subscribe("n", lambda e: (called(e), done.wait(30)), group="g", prefetch=50)
    pool.wait_ready(30)
    for n in range(5):
        bus.publish("n", n)
    called.wait(1)
    wait_until(lambda: vhost4.queues()["g"]["messages_unacknowledged"] == 5)
    leaving = threading.Thread(target=pool.unsubscribe)
    leaving.start()
    wait_until(lambda: not vhost4.consumers())
    done.set()
    leaving.join()
    other = peer(vhost4.url)
    assert [fetch(other, "g")[1].headers["x-delivery-count"] for _ in range(4)] == [1] * 4
