"""Topics, names, headers and bodies are data, and come back as they were."""

import contextlib
import os
import sqlite3

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from eventbus import Group, Queue, Retry, TooLarge
from eventbus._topics import matches
from eventbus.transports import BackendEvent, BackendQueue
from tests.sql.helpers import LONG, Heard, publish_all
from tests.support import wait_until

ODD = ["a", "A", "ab", "", "é", "e\u0301", "😀", "%", "_", "%2E", "'", '"', "\\", "a b", "\u2028"]
ODD += [
    "a+",
    "[a]",
    "(a|b)",
    "a?",
    "^",
    "$",
    "{t}",
    ":id",
    "%(id)s",
    "\\d",
    "a{2}",
    "-",
    "1",
    "1e3",
]
TEXT = 'it\'s "odd"; -- \\u0000 \\ %s %(x)s :name {t} $1 ? 😀'
HEADERS = [
    {TEXT: TEXT, "nul": "a\0b\n", "empty": "", "yes": True, "no": False, "none": None},
    {"most": 2**63 - 1, "least": -(2**63), "digits": "007", "n" * 255: "x" * 60_000},
    {"whole": 1.0, "tiny": 5e-324, "huge": 1.7e308, "minus": -0.0, "bytes": b"\0\xff"},
    {"list": (1, "1", 1.0, None, b"", ()), "deep": {"a": {"b": {"c": (True, {"d": b"e"})}}}},
    {f"h{n}": n for n in range(128)},
]


def keys(words):
    return st.lists(words, min_size=1, max_size=4).map(".".join).filter(bool)


@st.composite
def routing(draw):
    letters = st.characters(exclude_categories=["Cc", "Cs"], exclude_characters=".*#")
    word = st.sampled_from(ODD) | st.text(letters, max_size=2)
    few = st.sampled_from(draw(st.lists(word, min_size=1, max_size=3)))
    patterns = draw(st.sets(keys(few | st.sampled_from("*#")), min_size=1, max_size=8))
    return patterns, draw(st.sets(keys(few), min_size=1, max_size=8))


def test_routing_is_that_of_every_other_transport(db, backend):
    member = backend(db.url)

    @settings(max_examples=80, deadline=None, suppress_health_check=[HealthCheck.too_slow])
    @given(routing())
    @example(({"#." * 127 + "a", "*." * 127 + "*", "#.a." * 63 + "b"}, {"a." * 127 + "a", "a"}))
    @example(({"*", "#", "*.#", "#.#", "*.*"}, {"", "."}))
    def check(case):
        patterns, topics = case
        member.run("DELETE FROM {t}bindings")
        member.declare([BackendQueue(pattern, (pattern,)) for pattern in patterns])
        expected = [(t, p) for t in topics for p in patterns if matches(p, t)]
        assert sorted(member._route(topics)) == sorted(expected)

    check()


@pytest.mark.parametrize("in_transaction", [False, True])
def test_every_value_survives_a_retry_a_dead_letter_and_a_replay(db, start, in_transaction):
    bus, seen, topic = start(db.url), [], f"orders.{TEXT}"

    @bus.on(topic, group=TEXT, retry=Retry(attempts=2, delay=0.01))
    def fail(event):
        seen.append(event)
        raise RuntimeError(TEXT)

    bus.wait_ready(LONG)
    fields = {"correlation_id": TEXT, "type": TEXT, "priority": 0, "content_type": f"x/{TEXT}"}
    bodies = [b"", b"\0", bytes(range(256)), b"\\x00", b"007"]
    ids = ["007", "1e3", "null", TEXT, "é" * 127]
    with contextlib.closing(db.connect()) as connection:
        extra = {"transaction": connection} if in_transaction else {}
        connection.execute("BEGIN")
        for id, body, headers in zip(ids, bodies, HEADERS, strict=True):
            bus.publish(topic, body, id=id, headers=headers, **fields, **extra)
        connection.execute("COMMIT")
    wait_until(lambda: len(bus.dead_letters(TEXT)) == 5, LONG, bus.status)
    assert bus.replay(TEXT) == 5
    wait_until(lambda: len(seen) == 20, LONG, bus.status)
    times = {event.id: event.time for event in reversed(seen)}  # A retry may overtake an event.
    for event in seen:
        at = ids.index(event.id)
        assert (event.topic, event.body, event.time) == (topic, bodies[at], times[event.id])
        assert {name: getattr(event, name) for name in fields} == fields
        assert event.headers == HEADERS[at]
        assert all(repr(event.headers[k]) == repr(v) for k, v in HEADERS[at].items() if k != "deep")


def test_the_largest_body_arrives_whole_and_a_larger_is_refused(db, start):
    bus, body = start(db.url), os.urandom(16 << 20)
    heard = Heard(bus, group="billing")
    publish_all(bus, [body, b"", b"small"])
    assert heard.data(3) == [body, b"", b"small"]
    with pytest.raises(TooLarge):
        bus.publish("orders.new", body + b"!")


def test_a_backlog_that_is_too_large_for_one_sqlite_value_is_fetched(
    on_sqlite, backend, monkeypatch
):
    monkeypatch.setattr("eventbus.transports.sql._sqlite._MOST_BYTES", 20_000)
    member, bodies = backend(on_sqlite.url), [os.urandom(n * 1000) for n in range(30)]
    member.send([BackendEvent("a", body, queue="q") for body in bodies])
    member._connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 100_000)  # In place of 1 GB.
    fetched = []
    while claims := member.fetch({"q": 100}):
        fetched += [claim.event.body for claim in claims]
    assert fetched == bodies


def test_names_that_differ_only_in_case_are_two_queues(db, start):
    bus = start(db.url)
    lower, upper = Heard(bus, Queue("jobs")), Heard(bus, Queue("JOBS"))
    bus.publish(Queue("JOBS"), 1)
    bus.publish(Queue("jobs"), 2)
    assert (upper.data(1), lower.data(1)) == ([1], [2])


def test_a_row_with_unreadable_properties_is_a_dead_letter(db, start):
    bus = start(db.url)
    bus.declare(Group("billing", "orders.#"))
    publish_all(bus, [1])
    db.query("UPDATE {t}deliveries SET properties = 'nonsense'")
    publish_all(bus, [2])
    assert Heard(bus, group="billing").data(1) == [2]
    (letter,) = wait_until(lambda: bus.dead_letters("billing"), LONG)
    assert letter.reason == "undecodable"
