"""The parsers and other pure parts: they undo their writers, and survive any bytes."""

import contextlib
from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paho.mqtt.client import topic_matches_sub
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from pyrsistent import pmap

from actors.messages import Acks
from actors.model import EMPTY, TOPIC, Binding, Message, Outgoing, QueueSpec
from eventbus._topics import UNFIT, matches, slashed
from eventbus.transports.mqtt import _packets, _properties, _topology
from eventbus.transports.mqtt._client_id_lock import read_lock
from eventbus.transports.mqtt._codec import MqttDecoder, MqttEncoder
from eventbus.transports.mqtt._consumer import ReceiveWindow
from eventbus.transports.mqtt._packets import MalformedPacket, Splitter, counted, frame
from eventbus.transports.mqtt._paho import Connack, ConnectOptions, PahoProtocol
from eventbus.transports.mqtt._publisher import SendWindow

seeded = settings(max_examples=100, deadline=None, derandomize=True, database=None)

texts = st.text(min_size=1, max_size=12).filter(lambda text: not UNFIT.search(text))
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=8)
    | st.binary(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3).map(tuple) | st.dictionaries(texts, inner, max_size=3).map(pmap)
    ),
    max_leaves=5,
)
hex_ids = st.uuids().map(lambda value: value.hex)
times = st.integers(0, 2**34).map(lambda quarters: quarters / 4)
usual_messages = st.tuples(
    st.just("a.b"), st.binary(max_size=20), st.none() | texts, hex_ids, times
).map(lambda fields: Message(*fields))
messages = usual_messages | st.builds(
    Message("", b"")._replace,
    topic=texts,
    body=st.binary(max_size=20),
    content_type=st.none() | texts,
    id=st.none() | texts | hex_ids,
    time=st.none() | times,
    headers=st.dictionaries(texts, values, max_size=4).map(pmap),
    correlation_id=st.none() | texts,
    reply_to=st.none() | texts,
    attempt=st.integers(0, 99),
    content_encoding=st.none() | texts,
    persist=st.just(True),
    expires=st.none(),
    retain=st.just(False),
)


def patterns(*words):
    return st.lists(st.sampled_from(words), min_size=1, max_size=4).map(".".join)


@st.composite
def damaged(draw, valid):
    data = bytearray(draw(valid))
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        data[at : at + draw(st.integers(0, 2))] = draw(st.binary(max_size=2))
    return bytes(data)


def publish_packet(topic, packet_id=0, rest=b""):
    head = counted(topic.encode()) + (packet_id.to_bytes(2) if packet_id else b"")
    return (0x32 if packet_id else 0x30), head + rest


@seeded
@given(
    st.lists(st.tuples(st.integers(0, 255), st.sampled_from([0, 1, 127, 128, 16384, 20001]))),
    st.data(),
)
def test_a_stream_splits_the_same_wherever_it_is_cut(shapes, data):
    packets = [
        (first if size <= _packets.LARGEST_OTHER else 0x30 | first & 15, bytes([first]) * size)
        for first, size in shapes
    ]
    stream = b"".join(frame(*packet) for packet in packets)
    starts = [len(b"".join(frame(*p) for p in packets[:n])) for n in range(len(packets) + 1)]
    near_a_start = st.builds(int.__add__, st.sampled_from(starts), st.integers(0, 4))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)) | near_a_start)))
    splitter, found = Splitter(limit=20_000), []
    for start, end in zip([0, *cuts], [*cuts, len(stream) + 4], strict=True):
        found += splitter.feed(stream[start:end])
    assert found == [
        (first | _packets.CLIPPED, body[:20_000]) if len(body) > 20_000 else (first, body)
        for first, body in packets
    ]


@seeded
@given(messages)
def test_properties_and_envelopes_give_back_the_message(message):
    block = _properties.write(message, "a.b")
    for again in (
        _properties.read("a.b", block + message.body, 0, True),
        _properties.unwrap(_properties.wrap(message), 0),
    ):
        assert again == message
        assert {k: type(v) for k, v in again.headers.items()} == {
            k: type(v) for k, v in message.headers.items()
        }
        assert bool(again.headers) or again.headers is EMPTY


@seeded
@given(messages.filter(lambda message: "\\ufeff" not in ascii(message)))
def test_paho_reads_the_properties_that_we_write(message):
    block = _properties.write(message, message.topic)
    theirs, size = Properties(PacketTypes.PUBLISH).unpack(block)
    user = dict(getattr(theirs, "UserProperty", ()))
    assert size == len(block)
    assert getattr(theirs, "ContentType", None) == message.content_type
    assert user.get("eventbus-id") == message.id
    for name, value in message.headers.items():
        assert not UNFIT.search(user[name])
        if isinstance(value, str) and not UNFIT.search(value):
            assert user[name] == value


@seeded
@given(
    st.sampled_from(["a.b", "a.10%2E0"]),
    st.sampled_from([0, 1, 50, 128, 20_000]).map(lambda size: b"%" * size),
    st.none() | st.just("x/%b%") | texts,
    st.floats(1e9, 9e9, exclude_max=True),
    st.booleans(),
    st.booleans(),
)
def test_a_usual_event_is_the_same_packet_by_either_way(topic, body, kind, time, retain, v5):
    connack = Connack(0, "", False, 0, 20, _packets.LARGEST_PACKET, 1, True, True)
    encoder = MqttEncoder("here", connack, None, v5=v5)
    usual = Outgoing(TOPIC, Message(topic, body, kind, "f" * 32, time, retain=retain), None)
    other = usual._replace(message=usual.message._replace(expires=1e18))
    waiting = deque([(1, usual), (2, other), (3, usual)])
    packets, owners = encoder.encode_usual(waiting, iter([300]), 3, 10**6)
    assert (packets, owners) == ([encoder.encode(usual, 300)], [(300, (1, usual))])
    assert [number for number, _ in waiting] == [2, 3]


def test_a_packet_id_is_not_given_again_while_it_is_unanswered():
    window = SendWindow(2)
    window.add([b"a", b"b", b"c"], [(next(window.ids), (number, None)) for number in (1, 2, 3)])
    assert (window.release(), window.release(), window.room) == (b"ab", b"", -1)
    del window.unanswered[1]
    window.abandon()
    assert (window.release(), window.unanswered) == (b"", {2: (0, None)})
    assert [next(window.ids) for _ in range(65_534)][-3:] == [65_535, 1, 3]


def test_the_stored_envelope_of_version_1_is_still_read():
    stored = (
        b"EVB\x01\x4d\x03\x00\x0atext/plain&\x00\x01n\x00\x017&\x00\x0eeventbus-topic\x00\x03a.b"
        b'&\x00\x0eeventbus-types\x00\x0c{"n":"json"}body'
    )
    stored = stored[:4] + bytes([len(stored) - 9]) + stored[5:]
    message = Message("a.b", b"body", "text/plain", headers=pmap({"n": 7}))
    assert _properties.unwrap(stored, 0) == message
    with pytest.raises(MalformedPacket, match="newer version"):
        _properties.unwrap(b"EVB\x02" + stored[4:], 0)


@seeded
@given(st.binary(max_size=40))
def test_any_correlation_data_goes_back_as_it_came(data):
    block = b"\x09" + counted(data)
    block = bytes([len(block)]) + block
    assert _properties.write(_properties.read("t", block, 0, True), "t") == block


@settings(seeded, max_examples=300)
@given(st.binary(max_size=60) | damaged(messages.map(lambda m: _properties.write(m, "") + m.body)))
def test_damaged_bytes_give_a_value_or_are_called_malformed(data):
    decoder = MqttDecoder(QueueSpec("group", "g", (Binding("#"),)), v5=True, max_size=100)
    for topic in (b"a", b"$eventbus/g/home/in/wrapped"):
        for body in (data, b"\0EVB\x01" + data):
            message, cause = decoder.decode(0x32, body, topic, 0)
            assert isinstance(message.body, bytes) and isinstance(message.topic, str)
            assert cause is None or cause.reason == "undecodable"
    assert read_lock((0x30, data), v5=True)[1] is None
    for parse in (
        lambda: Splitter(30).feed(data),
        lambda: _packets.read_publish(0x32, data),
        lambda: _packets.read_puback(data),
    ):
        with contextlib.suppress(MalformedPacket):
            parse()


@seeded
@given(st.sampled_from([0x20, 0x50, 0x90, 0xB0, 0xE0, 0xF0]), st.binary(max_size=12), st.booleans())
def test_paho_raises_nothing_else_over_a_damaged_packet(first, body, v5):
    engine = PahoProtocol(bytearray(), ConnectOptions("x"), v5=v5)
    engine.connect(10, (None, None))
    with contextlib.suppress(MalformedPacket):
        engine.feed(frame(first, body))


@pytest.mark.parametrize(
    ("kind", "text"),
    [("json", "[" * 60_000), ("json", "[" * 9 + "]" * 9), ("msgpack", "kZGR" * 16_000), ("x", "1")],
    ids=["endless", "nine deep", "endless msgpack", "unknown"],
)
def test_a_header_that_is_not_of_its_type_stays_text(kind, text):
    pairs = [("h", text), (_properties.TYPES, f'{{"h": "{kind}"}}')]
    assert _properties.from_pairs(pairs) == {"h": text}


@seeded
@given(
    st.lists(patterns("a", "b", "*", "#"), min_size=1, max_size=4),
    st.lists(patterns("a", "b", "c"), min_size=10, max_size=20),
)
def test_filters_pass_every_matching_topic_exactly_once(wanted, topics):
    filters = _topology.cover(wanted)
    for topic in topics:
        passes = [text for text in filters if topic_matches_sub(text, slashed(topic))]
        assert passes == [text for text in filters if _topology.overlap(text, slashed(topic))]
        assert len(passes) <= 1
        assert passes or not any(matches(pattern, topic) for pattern in wanted)


def test_filters_are_no_wider_than_they_must_be():
    assert _topology.cover(["a.*", "b.#.c", "$SYS.#"]) == ["$SYS/#", "a/+", "b/#"]
    assert _topology.cover(["a.*.c", "a.b.*", "d"]) == ["a/+/+", "d"]


@seeded
@given(st.text(), st.text())
def test_different_names_give_different_plain_words(one, other):
    assert (_topology.word(one) == _topology.word(other)) == (one == other)
    assert not set(_topology.word(one)) & set("/.+#*$: ") and len(_topology.word(one)) <= 64


@seeded
@given(st.lists(st.tuples(st.booleans(), st.booleans()), max_size=25), st.integers(1, 4), st.data())
def test_acks_keep_their_order_and_never_pass_an_open_event(arrivals, window, data):
    queue = QueueSpec("group", "g", (Binding("a.#.z"),))
    receiver = ReceiveWindow(
        MqttDecoder(queue, v5=False, max_size=100), retained=True, replayed=False
    )
    receiver.size = window
    receiver.hold(
        [
            publish_packet("a/z" if wanted else "a/b", number * qos, bytes([number]))
            for number, (wanted, qos) in enumerate(arrivals, 1)
        ]
    )
    unsettled, seen, sent = {}, [], b""
    while True:
        for delivery in receiver.release(None):
            unsettled[delivery.tag] = delivery.message.body[0]
            seen.append(delivery.message.body[0])
        sent += receiver.due_acks()
        assert len(unsettled) <= window
        assert len(unsettled) == window or not receiver.held
        if not unsettled:
            break
        assert all(number < min(unsettled.values()) for number in sent[3::4])
        tag = data.draw(st.sampled_from(sorted(unsettled)))
        first = tag == min(unsettled)
        del unsettled[tag]
        receiver.settle(Acks((), (), tag, ()) if first else Acks((), (), 0, (tag,)))
    assert seen == [number for number, (wanted, _) in enumerate(arrivals, 1) if wanted]
    assert list(sent[3::4]) == [number for number, (_, qos) in enumerate(arrivals, 1) if qos]
