"""The same program gets the same events in this process and on RabbitMQ."""

import gc
import random
import sys
import threading
import weakref
from functools import partial

import pytest

from eventbus import Bus, Exchange, Refused
from tests.support import wait_until

VALUES = [False, 0, 2, "1", b"1", "", None, [1], [True], ["1"], [b"1"], {"k": 1}, {"k": True}]
NAMES = ["p", "q", "x-r"]


def routed(url, addresses, events):
    """For each address, the numbers of the events that reached it."""
    seen = [[] for _ in addresses]
    bus = Bus(url)
    for address, numbers in zip(addresses, seen, strict=True):
        bus.subscribe(address, lambda event, numbers=numbers: numbers.append(event.data))
    with bus:
        bus.wait_ready(30)
        for number, (address, headers) in enumerate(events):
            bus.publish(address, number, headers=headers)
        bus.flush(30)
        bus.wait_idle(30)
    return seen


def assert_alike(url, addresses, events):
    here, there = routed(None, addresses, events), routed(url, addresses, events)
    assert 0 < sum(map(len, here)) < len(addresses) * len(events)
    for address, mine, theirs in zip(addresses, here, there, strict=True):
        assert mine == theirs, (address, [events[number] for number in set(mine) ^ set(theirs)])


def words(chance, choices):
    return ".".join(chance.choices(choices, k=chance.randint(1, 5)))


def pattern(chance):
    while (text := words(chance, ["a", "b", "ab", "*", "#"])).count("#") > 2:
        pass
    return text


def test_generated_patterns_match_the_same_topics(amqp_url):
    chance = random.Random(1)
    addresses = [pattern(chance) for _ in range(60)]
    addresses += [[pattern(chance), pattern(chance)] for _ in range(10)]
    addresses += ["/a", "+/a", "/#", "a/+", "a//b", "a/+/b", "a.b/+", "+/+"]
    topics = [words(chance, ["a", "b", "ab"]) for _ in range(120)]
    topics += ["/a", "a/", "a//b", "//", "a.b/a", "a/b"]
    assert_alike(amqp_url, addresses, [(topic, None) for topic in topics])


def test_named_exchanges_route_keys_alike(amqp_url):
    chance = random.Random(2)
    keys = ["", "a", "b", "a.b", "a.b.a", "a..b", ".a"]
    addresses = [Exchange(kind, kind, key) for kind in ("direct", "topic") for key in keys]
    addresses += [Exchange("topic", "topic", key) for key in ("*", "#", "*.#", "*.*")]
    addresses += [Exchange("topic", "topic", pattern(chance)) for _ in range(15)]
    addresses += [Exchange("fanout", "fanout"), Exchange("other", "fanout")]
    events = [(Exchange(kind, kind, key), None) for kind in ("direct", "topic") for key in keys]
    assert_alike(amqp_url, addresses, [*events, (Exchange("fanout", "fanout"), None)])


def test_generated_header_matches_pass_the_same_events(rabbit, amqp_url):
    chance = random.Random(3)
    # Only RabbitMQ 3 takes 1.0 for 1.
    values = [1, True, 1.0 if rabbit.version > 3 else 1.5, *VALUES]

    def table(least):
        names = chance.sample(NAMES, chance.randint(least, 3))
        return {name: chance.choice(values[:4] if least else values) for name in names}

    matches = [{"p": value} for value in values] + [{"x-match": "all"}, {"x-match": "any"}]
    matches += [table(1) | {"x-match": chance.choice(["all", "any"])} for _ in range(40)]
    tables = [{"p": value} for value in values] + [table(n % 2) for n in range(120)]
    addresses = [Exchange("h", "headers", match=match) for match in matches]
    assert_alike(amqp_url, addresses, [(Exchange("h", "headers"), it) for it in tables])


def test_an_exchange_keeps_its_first_type():
    with Bus() as bus:
        bus.publish(Exchange("x", "fanout")).wait(10)
        with pytest.raises(Refused, match="is a fanout exchange"):
            bus.publish(Exchange("x", "direct", "k")).wait(10)
        bus.subscribe(Exchange("x", "topic", "#"), print)
        wait_until(lambda: "is a fanout exchange" in str(bus.status()), message=bus.status)


def test_no_subscription_sees_an_event_before_the_one_that_caused_it():
    """The publisher stalls between its two queues, as it does when it loses its time slice."""

    def stall(frame, kind, called):
        if kind == "c_return" and "offer" in frame.f_code.co_name and called.__name__ == "append":
            appends.append(called)
        elif kind == "c_call" and appends and called.__name__ == "append" and not stalls:
            stalls.append(answered.wait(0.3))

    def handle(seen, event):
        seen.append(event.data)
        if event.data == "cause" and not answered.is_set():
            bus.publish("t", "effect")
            answered.set()

    answered, appends, stalls, first, second = threading.Event(), [], [], [], []
    with Bus() as bus:
        bus.subscribe("t", partial(handle, first))
        bus.subscribe("#", partial(handle, second))
        bus.publish("t", "known")
        bus.wait_idle(30)
        sys.setprofile(stall)
        try:
            bus.publish("t", "cause")
        finally:
            sys.setprofile(None)
        bus.wait_idle(30)
    assert stalls
    assert first[:3] == second[:3] == ["known", "cause", "effect"]


def test_an_object_by_reference_that_keeps_its_own_event_is_collected():
    class Job:
        event = None

    job = Job()
    alive = weakref.ref(job)
    with Bus() as bus:
        bus.subscribe("t", lambda event: setattr(event.data, "event", event))
        bus.publish("t", job, codec="reference")
        bus.wait_idle(30)
    assert job.event is not None
    del job, bus
    gc.collect()
    assert alive() is None
