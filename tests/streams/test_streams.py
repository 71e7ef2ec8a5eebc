"""`bus.stream`."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

from eventbus import Bus, Closed, ConfigError, Group, Reject, Retry, Telemetry
from tests.support import wait_until

TIMEOUT = 20


def fill(bus, count):
    bus.declare(Group("g", "a"))
    bus.wait_ready(TIMEOUT)
    for n in range(count):
        bus.publish("a", n)
    bus.flush(TIMEOUT)


def rest(bus):
    with bus.stream("a", group="g") as stream:
        bus.publish("a", "end")
        return list(iter(lambda: stream.get(TIMEOUT).data, "end"))


def counters(bus, stream):
    return bus.status().subscriptions[stream.name].counters


def test_a_stream_hears_what_is_published_once_it_is_made(bus):
    stream = bus.stream("a")
    for n in range(500):
        bus.publish("a", n)
    with stream:
        assert [event.data for event in itertools.islice(stream, 500)] == list(range(500))
        with pytest.raises(TimeoutError, match="No event"):
            stream.get(0)
    assert list(stream) == []
    with pytest.raises(Closed):
        stream.get()


def test_leaving_the_block_acks_the_last_event_and_returns_the_rest(bus):
    fill(bus, 30)
    with bus.stream("a", group="g") as stream:
        for event in stream:
            if event.data == 9:
                break
    assert rest(bus) == list(range(10, 30))


def test_an_exception_returns_the_event_in_hand_too(bus):
    fill(bus, 30)
    with pytest.raises(KeyError), bus.stream("a", group="g") as stream:
        for event in stream:
            if event.data == 9:
                raise KeyError
    assert rest(bus) == list(range(9, 30))


def test_leaving_a_loop_with_no_block_unsubscribes_without_an_ack(bus):
    fill(bus, 5)
    for event in bus.stream("a", group="g"):
        if event.data == 2:
            break
    wait_until(lambda: not bus.status().subscriptions)
    bus.wait_idle(TIMEOUT)
    assert sorted(rest(bus)) == [2, 3, 4]


def test_an_event_is_acked_when_the_next_is_asked_for_and_little_is_fetched_ahead():
    with Bus() as bus:
        fill(bus, 5000)
        with bus.stream("a", group="g") as stream:
            for _ in range(4):
                stream.get(TIMEOUT)
            wait_until(lambda: counters(bus, stream)["acked"] == 3)
            assert counters(bus, stream)["received"] < 20


@pytest.mark.parametrize(
    ("error", "retry", "reason"),
    [(Reject("no"), None, "rejected"), (KeyError(), Retry(attempts=1), "failed")],
)
def test_reject_or_a_last_attempt_makes_a_dead_letter(error, retry, reason):
    with Bus() as bus:
        fill(bus, 2)
        with pytest.raises(type(error)), bus.stream("a", group="g", retry=retry) as stream:
            next(stream)
            raise error
        assert [(one.event.data, one.reason) for one in bus.dead_letters("g")] == [(0, reason)]


def test_under_manual_settlement_only_what_was_acked_is_gone():
    with Bus() as bus:
        fill(bus, 3)
        with bus.stream("a", group="g", settle="manual") as stream:
            [stream.get(TIMEOUT) for _ in range(3)][1].ack()
        assert sorted(rest(bus)) == [0, 2]


def test_an_undecodable_event_is_a_dead_letter_and_the_stream_goes_on():
    with Bus() as bus, bus.stream("a") as stream:
        bus.publish("a", b"{", content_type="application/json")
        bus.publish("a", 1)
        assert stream.get(TIMEOUT).data == 1
        assert wait_until(lambda: bus.dead_letters(stream.name))[0].reason == "undecodable"


def test_a_reader_gets_what_was_published_before_a_stop_and_then_its_loop_ends():
    reading = threading.Event()

    def read():
        return [(reading.set(), event.data)[1] for event in stream]

    with ThreadPoolExecutor(1) as pool, Bus() as bus:
        stream = bus.stream("a")
        reader = pool.submit(read)
        bus.publish("a", 0)
        assert reading.wait(TIMEOUT)
        for n in range(1, 300):
            bus.publish("a", n)
    assert reader.result() == list(range(300))


@pytest.mark.parametrize("reader", ["nobody", "this thread", "another thread"])
def test_stop_does_not_wait_for_a_reader_who_is_not_reading(reader):
    with Bus() as bus:
        stream = bus.stream("a")
        bus.publish("a", 1)
        bus.publish("a", 2)
        if reader == "this thread":
            next(stream)
        elif reader == "another thread":
            with ThreadPoolExecutor(1) as pool:
                pool.submit(next, stream)
        began = time.monotonic()
    assert time.monotonic() - began < 10
    assert list(stream) == []
    with bus:
        assert not bus.status().subscriptions


def test_a_traced_stream_may_be_closed_on_another_thread(caplog):
    with Bus(telemetry=Telemetry(tracer_provider=TracerProvider())) as bus:
        fill(bus, 2)
        stream = bus.stream("a", group="g")
        stream.get(TIMEOUT)
        assert not trace.get_current_span().is_recording()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(stream.close).result()
        assert rest(bus) == [1]
    assert not caplog.records


def test_options_that_a_stream_cannot_honour_are_all_named():
    with pytest.raises(ConfigError) as caught:
        Bus().stream("a", workers=2, grop="g", prefetch=0)
    assert len(caught.value.problems) == 3
    assert "'group'" in str(caught.value)
