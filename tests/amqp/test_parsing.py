"""The byte-level code, against itself, against pika, and against arbitrary input."""

import datetime
import decimal
import struct
from collections import deque

import pika
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyrsistent import pmap

from actors.model import EMPTY, TOPIC, Message, Outgoing
from actors.promise import Promise
from eventbus.transports._amqp_common import Malformed
from eventbus.transports.amqp import _frames, _properties
from eventbus.transports.amqp._codec import AmqpDecoder, AmqpEncoder
from eventbus.transports.amqp._frames import short
from eventbus.transports.amqp._ladder import Ladder
from eventbus.transports.amqp._topology import RETRY_DELAYS_MS, retry_name, retry_names

quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)

texts = st.text(max_size=12)
scalars = (
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats(allow_nan=False)
    | texts
    | st.binary(max_size=12)
)
values = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=3).map(tuple) | st.dictionaries(texts, inner, max_size=3).map(pmap)
    ),
    max_leaves=6,
)
tables = st.dictionaries(texts, values, max_size=4)


def rarely(strategy, usual=None):
    return st.integers(0, 7).flatmap(lambda n: strategy if n == 7 else st.just(usual))


# Mostly alike, so that the cached paths are taken.
messages = st.builds(
    Message("", b"")._replace,
    topic=st.sampled_from(["a.b", "é"]),
    body=st.binary(max_size=60),
    content_type=rarely(st.none() | texts, "application/json"),
    id=st.sampled_from(["a" * 32, "b" * 32, "c" * 32, "é" * 16, "é" * 32, "short", None]),
    time=rarely(st.sampled_from([None, 0.0, 1.7e12, 1e17]), 1.7e9),
    headers=rarely(st.sampled_from([pmap({"a": 1}), pmap({"eventbus-topic": "x"})]), EMPTY),
    correlation_id=rarely(texts),
    reply_to=rarely(texts),
    persist=rarely(st.just(False), True),
    expires=st.none(),
    retain=st.just(False),
    attempt=rarely(st.just(2), 0),
    content_encoding=rarely(texts),
)


def nested(depth):
    value = b"V"
    for _ in range(depth):
        value = b"A" + struct.pack(">I", len(value)) + value
    return short("deep") + value


def spoiled(data, changes):
    data = bytearray(data)
    for at, byte in changes if data else ():
        data[at % len(data)] = byte
    return bytes(data)


damage = st.lists(st.tuples(st.integers(0, 999), st.integers(0, 255)), max_size=3)


@quick
@given(tables)
def test_a_table_comes_back_as_it_was(table):
    assert _frames.decode_table(_frames.encode_table(table)) == table


@quick
@given(tables, damage, st.integers(0, 200))
def test_a_damaged_table_is_malformed_or_can_be_sent_again(table, changes, length):
    try:
        found = _frames.decode_table(spoiled(_frames.encode_table(table), changes)[:length])
    except Malformed:
        return
    assert _frames.decode_table(_frames.encode_table(found)).keys() == found.keys()


@quick
@given(messages, tables, damage, st.integers(0, 300))
def test_damaged_properties_never_raise_and_cut_ones_say_so(message, headers, changes, length):
    whole = _properties.encode_properties(message, headers, 1.5)
    _properties.decode_properties(spoiled(whole, changes))
    assert (_properties.decode_properties(whole[:length]).problem is None) == (length >= len(whole))


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (nested(9), "nested more than 8"),
        (nested(10_000), "nested more than 8"),
        (_frames.encode_table({str(n): None for n in range(161)}) + b"unread", "limit is 160"),
        (_frames.encode_table({"a": bytes(100_000)}), "limit is 98304"),
        (b"\1aS\xff\xff\xff\xffx", "cut short"),
        (b"\1a?", "unknown type"),
        (b"\1\xffV", "not UTF-8"),
    ],
    ids=["deep", "very deep", "many", "large", "lying length", "type", "name"],
)
def test_a_table_past_a_limit_is_refused(data, words):
    with pytest.raises(Malformed, match=words):
        _frames.decode_table(data)


def test_the_limits_themselves_are_allowed():
    assert "deep" in _frames.decode_table(nested(8))
    assert (
        len(_frames.decode_table(_frames.encode_table({str(n): None for n in range(160)}))) == 160
    )


def test_properties_written_by_pika_are_read():
    headers = {
        "when": datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC),
        "price": decimal.Decimal("1.25"),
        "more": {"list": [1, -(2**40), None, b"\xff"]},
    }
    theirs = pika.BasicProperties(
        "text/plain", "gzip", headers, 2, 5, "c", "r", "1000", "i", 77, "t", "u", "a", "k"
    )
    plain = {
        "when": 1577836800,
        "price": 1.25,
        "more": pmap({"list": (1, -(2**40), None, b"\xff")}),
    }
    *usual, others = _properties.decode_properties(b"".join(theirs.encode()))
    assert usual == ["text/plain", "gzip", plain, 2, "c", "r", "1000", "i", 77, None]
    assert (others.priority, others.type, others.user_id, others.app_id) == (5, "t", "u", "a")


def test_pika_reads_our_properties():
    headers = {"n": 2**40, "more": {"list": [True, None, "é", b"\xff"]}}
    message = Message("t", b"", "text/plain", "i", 77.9, EMPTY, "c", "r", persist=False)
    theirs = pika.BasicProperties()
    theirs.decode(_properties.encode_properties(message, headers, 0.0101))
    assert theirs == pika.BasicProperties(
        "text/plain", None, headers, 1, None, "c", "r", "11", "i", 77
    )


def test_a_broken_property_spoils_only_itself():
    whole = _properties.encode_properties(Message("t", b"", "text/plain", "ID"), {"a": 1}, None)
    found = _properties.decode_properties(whole.replace(b"ID", b"\xff\xfe"))
    assert (found.content_type, found.headers, found.message_id) == ("text/plain", {"a": 1}, None)
    assert "message_id" in found.problem


@quick
@given(st.lists(messages, max_size=12))
def test_publishes_are_framed_alike_with_and_without_the_cache(batch):
    def framed(encoder, outgoing, cache):
        key = outgoing.message.topic
        return b"".join(encoder.one(outgoing, "events", key, mandatory=False, cache=cache))

    entries = list(enumerate(Outgoing(TOPIC, message, Promise()) for message in batch))
    encoder, backlog, frames = AmqpEncoder(3, 8192), deque(entries), b""
    while backlog:
        frames += encoder.many(backlog, [])
        if backlog:
            frames += framed(encoder, backlog.popleft()[1], cache=True)
    assert frames == b"".join(framed(AmqpEncoder(3, 8192), one, cache=False) for _, one in entries)


def read_alike(batch, data):
    stream, ends, expected = b"", [0], []
    for tag, (message, changes, redelivered) in enumerate(batch, 1):
        body = message.body or b"x"
        properties = spoiled(
            _properties.encode_properties(message, dict(message.headers), None), changes
        )
        method = _frames.DELIVER + short("1") + struct.pack(">Q?", tag, redelivered)
        method += short("events") + short(message.topic)
        stream += _frames.frame(_frames.METHOD, 3, method)
        stream += _frames.frame(
            _frames.HEADER, 3, struct.pack(">HHQ", 60, 0, len(body)) + properties
        )
        stream += _frames.frame(_frames.BODY, 3, body)
        ends.append(len(stream))
        expected.append(AmqpDecoder().one(None, tag, method, properties, body))
    length = data.draw(st.just(len(stream)) | st.integers(0, len(stream)))
    found = []

    stop = AmqpDecoder().many(None, 0, stream[:length], 0, found)

    assert stop == max(end for end in ends if end <= length)
    assert repr(found) == repr(expected[: ends.index(stop)])


@quick
@given(st.lists(st.tuples(messages, rarely(damage, ()), st.booleans()), max_size=12), st.data())
def test_deliveries_are_read_alike_in_bulk_and_singly_wherever_a_read_ends(batch, data):
    read_alike(batch, data)


@pytest.mark.parametrize(
    ("change", "changes", "redelivered"),
    [
        ({"topic": "a.c"}, (), False),
        ({"content_type": "text/other"}, (), False),
        ({"time": 1.8e9}, (), False),
        ({"persist": False}, (), False),
        ({"id": "é" * 16}, (), False),
        ({}, [(-20, 255)], False),
        ({}, (), True),
    ],
)
@settings(quick, max_examples=15)
@given(st.data())
def test_a_run_of_like_deliveries_ends_at_any_difference(change, changes, redelivered, data):
    run = [Message("a.b", b"x" * n, "text/plain", f"{n:032}", 1.7e9) for n in range(1, 8)]
    batch = [(message, (), False) for message in run]
    read_alike([*batch, (run[0]._replace(**change), changes, redelivered), *batch], data)


@quick
@given(st.floats(0, 1e9))
def test_every_delay_has_a_queue_that_delete_knows(step):
    assert retry_name("g", step) in retry_names("g")


def test_retry_queues_keep_their_names():
    names = [retry_name("g", step) for step in (0, 1, 1.2, 2, 300)]
    assert names == [f"g.retry.{n}ms" for n in (125, 1000, 1500, 2000, 384000)]
    assert list(RETRY_DELAYS_MS) == sorted(set(RETRY_DELAYS_MS))


def test_like_events_from_a_ladder_all_name_their_own_exchange():
    message = Message("a.b", b"x", "text/plain", "a" * 32, 1.7e9)
    properties = _properties.encode_properties(message, {"eventbus-due": 1.7e9}, None)
    frames = b"".join(delivered(tag, Ladder("events").top, properties) for tag in range(1, 6))
    found = []
    AmqpDecoder().many(None, 0, frames, 0, found)
    assert [one.exchange for one in found] == ["events"] * 5


@pytest.mark.parametrize("before", [0, 1, 6], ids=["first", "second", "in a run"])
def test_the_bulk_reader_stops_at_a_tag_that_is_out_of_turn(before):
    message = Message("a.b", b"x", "text/plain", "a" * 32, 1.7e9)
    properties = _properties.encode_properties(message, {}, None)
    frames = [delivered(tag, "events", properties) for tag in (*range(1, before + 1), 99, 100)]
    found = []
    stop = AmqpDecoder().many(None, 0, b"".join(frames), 0, found)
    assert (len(found), stop) == (before, sum(map(len, frames[:before])))


def delivered(tag, exchange, properties):
    method = _frames.DELIVER + short("1") + struct.pack(">Q?", tag, False)
    frames = _frames.frame(_frames.METHOD, 3, method + short(exchange) + short("a.b"))
    frames += _frames.frame(_frames.HEADER, 3, struct.pack(">HHQ", 60, 0, 1) + properties)
    return frames + _frames.frame(_frames.BODY, 3, b"x")
