import threading

import pytest

from eventbus import (
    Broker,
    ConfigError,
    Exchange,
    Full,
    Group,
    Queue,
    Refused,
    Retry,
    TooLarge,
    Unroutable,
)
from tests.amqp1.helpers import JOBS, TIMEOUT, Inbox, listen, reconnects, says
from tests.support import wait_until


def test_the_first_publish_after_start_reaches_a_new_subscription(site, start):
    for number in range(10):
        bus = start(site.url, ready=False)
        bus.subscribe("orders.#", inbox := Inbox())
        bus.publish("orders.created", number)
        assert inbox.wait() == [number]
        bus.stop()


def test_unconfirmed_events_are_sent_again_in_order_with_their_ids(site, start, proxy):
    link = proxy(site.url)
    bus = start(link.url)
    link.cut_after(20_000, "up")
    ids = [bus.publish(JOBS, number).id for number in range(400)]
    bus.flush(TIMEOUT)
    inbox = listen(start(site.url), JOBS)
    inbox.wait(400)
    wait_until(lambda: 399 in inbox.wait(), TIMEOUT)
    assert list(dict.fromkeys(event.id for event in inbox)) == ids
    assert reconnects(bus) == 1


def test_an_alarm_shows_as_blocked_while_consumers_drain(site, start):
    bus = start(site.url, max_pending=20)
    bus.publish(JOBS, "before").wait(TIMEOUT)
    site.vhost.broker.memory_alarm()
    with pytest.raises(Full):
        for _ in range(2000):
            bus.publish("void", timeout=0.5)
    says(bus, "blocked")
    bus.subscribe(JOBS, inbox := Inbox())
    assert inbox.wait() == ["before"]
    site.vhost.broker.memory_alarm(False)
    bus.flush(TIMEOUT)
    bus.wait_ready(TIMEOUT)


def test_an_event_over_either_size_limit_fails_alone(site, start):
    with pytest.raises(TooLarge, match="max_size"):
        start(Broker(site.url, max_size=10)).publish(JOBS, b"x" * 11)
    bus = start(Broker(site.url, max_size=2**25))
    before, large, after = (bus.publish(JOBS, body) for body in (b"a", b"x" * 2**24, b"b"))
    with pytest.raises((TooLarge, Refused), match="the broker takes 16777216"):
        large.wait(TIMEOUT)
    before.wait(TIMEOUT)
    after.wait(TIMEOUT)
    assert site.waiting() == 2


def test_an_event_that_ends_the_session_fails_alone(site, start):
    site.vhost.broker.add_user(name := site.vhost.name, "word")
    site.vhost.grant(name, write="^amq.default$")
    bus = start(site.url.replace("guest:guest", f"{name}:word"))
    before, denied, after = (bus.publish(address) for address in (JOBS, "orders", JOBS))
    with pytest.raises(Refused, match="access to exchange 'events'"):
        denied.wait(TIMEOUT)
    before.wait(TIMEOUT)
    after.wait(TIMEOUT)


def test_only_an_event_that_nobody_had_to_receive_may_be_released(site, start):
    bus = start(site.url)
    site.provision("full", **{"x-max-length": 0, "x-overflow": "reject-publish"})
    bus.publish("void").wait(TIMEOUT)
    with pytest.raises(Unroutable, match="void"):
        bus.publish("void", mandatory=True).wait(TIMEOUT)
    with pytest.raises(Unroutable, match="create the queue 'absent'"):
        bus.publish(Queue("absent")).wait(TIMEOUT)
    with pytest.raises(Refused, match=r"rejected|refused"):
        bus.publish(Queue("full")).wait(TIMEOUT)
    with pytest.raises(Refused, match=r"no exchange 'absent'.*create it"):
        bus.publish(Exchange("absent", "fanout")).wait(TIMEOUT)
    bus.publish(JOBS).wait(TIMEOUT)
    assert list(site.vhost.queues().keys() - {"jobs", "full"}) == []


def test_what_is_missing_is_named_with_what_to_provision(site, start):
    bus = start(site.url)
    bus.subscribe("orders.#", print, group="billing")
    bus.subscribe(Exchange("absent", "fanout"), print)
    bus.declare(Queue("spare"), JOBS)
    says(bus, "create the queue 'billing' on the broker, and bind it to the exchange 'events' with")
    says(bus, "create the queue 'spare'")
    says(bus, "no exchange 'absent'")
    wait_until(lambda: list(site.vhost.queues()) == ["jobs"], TIMEOUT)


def test_verify_holds_events_back_until_the_exchange_exists(site, start):
    bus = start(Broker(site.url, exchange="later", topology="verify"), ready=False)
    receipt = bus.publish("orders")
    says(bus, "no exchange 'later'")
    assert not receipt.done
    site.channel.exchange_declare("later", "topic")
    receipt.wait(TIMEOUT)


def test_declare_finds_a_queue_and_takes_nothing(site, start):
    site.channel.queue_declare("fleeting", durable=True, auto_delete=True)
    bus = start(site.url)
    bus.declare(Queue("fleeting"))
    bus.wait_ready(TIMEOUT)
    bus.publish(Queue("fleeting")).wait(TIMEOUT)
    assert site.waiting("fleeting") == 1


def test_what_cannot_be_promised_is_refused_at_the_call(proton_broker, start):
    bus = start(proton_broker.url)
    for call in (
        lambda: bus.publish("state", retain=True),
        lambda: bus.publish(Queue("jobs", limit=5)),
        lambda: bus.subscribe(Queue("jobs", arguments={"x-queue-type": "quorum"}), print),
        lambda: bus.subscribe("orders", print, limit=5),
        lambda: bus.declare(Group("billing", "orders", max_bytes=5)),
        lambda: bus.delete(JOBS),
        lambda: bus.dead_letters(JOBS),
    ):
        with pytest.raises(ConfigError):
            call()


def test_names_and_topics_with_odd_characters_arrive_as_they_were(site, start):
    site.provision(name := "jobs 100%/ü")
    bus = start(site.url)
    jobs, devices = listen(bus, Queue(name)), listen(bus, "devices/#")
    bus.publish(Queue(name), 1)
    bus.publish("devices/10.0.0.1/a b?%2F", 2)
    assert (jobs.wait(), devices.wait()) == ([1], [2])
    assert (jobs[0].topic, devices[0].topic) == (name, "devices/10.0.0.1/a b?%2F")


def test_a_last_failure_is_rejected_to_the_queues_own_dead_letters(site, start):
    site.provision("work", **{"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "jobs"})
    bus, attempts = start(site.url), []
    bus.subscribe(Queue("work"), lambda e: attempts.append(e.attempt) / 0, retry=Retry(2, 0.01))
    bus.publish(Queue("work"), b"body")
    _, properties, body = site.fetch()
    assert (attempts, body) == ([1, 2], b"body")
    assert properties.headers["x-death"][0]["reason"] == "rejected"


def test_with_a_store_dead_letters_are_kept_and_replayed(site, start, tmp_path):
    bus, seen = start(site.url, store=tmp_path / "bus.db"), []
    bus.subscribe(JOBS, lambda event: (seen.append(event.data), 1 / (len(seen) - 1)))
    bus.publish(JOBS, 7)
    (letter,) = wait_until(lambda: bus.dead_letters(JOBS), TIMEOUT)
    assert (letter.event.data, bus.replay(JOBS)) == (7, 1)
    wait_until(lambda: seen == [7, 7], TIMEOUT)


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_credit_bounds_what_is_taken_and_a_pause_calls_it_in(site, start, kind):
    site.provision("work", **{"x-queue-type": kind})
    bus, work, gate, seen = start(site.url), Queue("work"), threading.Event(), []
    subscription = bus.subscribe(work, lambda e: (gate.wait(), seen.append(e.data)), prefetch=3)
    subscription.wait_ready(TIMEOUT)
    subscription.pause()
    bus.wait_idle(TIMEOUT)
    for number in range(10):
        bus.publish(work, number)
    bus.wait_idle(TIMEOUT)
    assert site.waiting("work") == 10
    subscription.resume()
    try:
        wait_until(lambda: site.waiting("work") == 7, TIMEOUT)
    finally:
        gate.set()
    bus.wait_idle(TIMEOUT)
    assert seen == list(range(10))


def test_other_brokers_get_addresses_as_they_are(proton_broker, start):
    bus = start(proton_broker.url)
    several, group = listen(bus, ["a.b", "c"]), listen(bus, "orders", group="billing")
    bus.declare(JOBS)
    for number in range(100):
        bus.publish(Queue(f"jobs-{number}"), number)
    for topic in ("a.b", "c", "orders"):
        bus.publish(topic, topic)
    bus.flush(TIMEOUT)
    assert (sorted(several.wait(2)), group.wait()) == (["a.b", "c"], ["orders"])
    assert all(event.topic == event.data for event in several + group)
    assert [listen(bus, Queue(f"jobs-{n}")).wait() for n in (0, 99)] == [[0], [99]]
    assert bus.status().ready


def test_other_brokers_have_no_exchanges(proton_broker, start):
    bus = start(proton_broker.url)
    with pytest.raises(Refused, match="only RabbitMQ has exchanges"):
        bus.publish(Exchange("logs", "fanout")).wait(TIMEOUT)
    bus.subscribe(Exchange("logs", "fanout"), print)
    says(bus, "only RabbitMQ has exchanges")


def test_requests_are_answered_on_another_broker_before_and_after_a_cut(
    proton_broker, start, proxy
):
    start(proton_broker.url).subscribe(JOBS, lambda event: event.data * 2)
    link = proxy(proton_broker.url)
    bus = start(link.url)
    assert bus.request(JOBS, 2, timeout=TIMEOUT) == 4
    link.cut()
    wait_until(
        lambda: reconnects(bus) == 2,
        TIMEOUT,
    )
    assert bus.request(JOBS, 3, timeout=TIMEOUT) == 6
