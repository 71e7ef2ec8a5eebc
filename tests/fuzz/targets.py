"""The project's own parsers. Each takes any bytes, and may raise only the error that it states."""

import contextlib
import itertools
import socket
import tempfile
from pathlib import Path

import msgspec

from actors import headers as reserved
from actors.messages import Delivered
from actors.model import NOWHERE, Delivery, Message
from actors.ports import Outage
from actors.subscription.unmatched import without_hand_back_headers
from eventbus import Broker, ConfigError, EncodeError, TooLarge, _topics
from eventbus._codecs import _cloudevents, _objects
from eventbus._headers import freeze
from eventbus._recurrence import SECOND, ScheduleSpec
from eventbus.bridges._file import load
from eventbus.transports.amqp import _codec, _frames
from eventbus.transports.amqp._connection import AmqpConnection, Listener, Login
from eventbus.transports.amqp1 import _codec as amqp1_codec
from eventbus.transports.backend import BackendEvent
from eventbus.transports.backend import _codec as backend_codec
from eventbus.transports.mqtt import _packets, _properties, _topology

TARGETS = {}
RESERVED = (
    *(reserved.ATTEMPT, reserved.KEY, reserved.DUE, reserved.HANDED_BACK, reserved.PRIORITY),
    *(reserved.DEAD_REASON, reserved.DEAD_ERROR, reserved.DEAD_TIME, reserved.DEAD_TRACEBACK),
)


def target(function):
    TARGETS[function.__name__] = function
    return function


@target
def topics(data):
    """A pattern and a topic, a line each. All that match or spell them must agree."""
    one, _, other = data.decode(errors="replace").partition("\n")
    _topics.spelled(_topics.from_slashed(other), False)  # Other clients' topics are not checked.
    try:
        pattern, topic = _topics.parse_pattern(one), _topics.parse_topic(other)
    except ConfigError:
        return
    assert _topics.from_slashed(_topics.slashed(topic)) == topic
    for slash in (False, True):
        assert _topics.dotted(_topics.spelled(topic, slash)) == topic
    trie = _topics.Trie()
    trie.add(pattern, "found")
    matches = _topics.matches(pattern, topic)
    assert matches == bool(trie.match(topic)) == _topics.covers(pattern, topic)
    if matches and not topic.startswith("$"):  # No wildcard of MQTT matches such a first word.
        filters = _topology.cover([pattern])
        assert any(_topology.overlap(one, _topics.slashed(topic)) for one in filters)


@target
def urls(data):
    with contextlib.suppress(ConfigError):
        repr(Broker(data.decode(errors="replace")))


@target
def amqp_frames(data):
    """What a broker sends. Neither the network's cuts nor reading in bulk make a difference."""
    cut = len(data) // 3
    heard = read_frames(data)
    assert read_frames(data[:cut], data[cut:]) == heard
    in_bulk = read_frames(data[:cut], data[cut:], bulk=True)
    if heard and "broke the protocol" in heard[-1]:  # The bulk reader checks less.
        heard, in_bulk = heard[:-1], in_bulk[: len(heard) - 1]
    assert in_bulk == heard


class _Inbox(Listener):
    def __init__(self, bulk):
        self.heard = []
        self._bulk = bulk
        self._decoder = _codec.AmqpDecoder()

    def on_bulk(self, data, at):
        count = sum(isinstance(one, Delivery) for one in self.heard)
        return self._decoder.many(NOWHERE, count, data, at, self.heard) if self._bulk else at

    def on_content(self, method, properties, body):
        if method.startswith(_frames.DELIVER):
            self.heard.append(self._decoder.one(NOWHERE, 0, method, properties, body))

    def on_confirm(self, method):
        self.heard.append(method)

    def on_closed(self, fault):
        self.heard.append(fault)


def read_frames(*pieces, bulk=False):
    """All that channel 2 hears, and then why the link ended, if it did."""
    ours, brokers = socket.socketpair()
    with ours, brokers:
        inbox = _Inbox(bulk)
        link = AmqpConnection(Login(ours, "The broker", 0, 4096, 8), inbox.heard.append)
        link.open(inbox)
        try:
            for piece in pieces:
                brokers.sendall(piece)
                link.exchange()
        except Outage as outage:
            inbox.heard.append(str(outage))
    return [
        repr(one._replace(tag=0, message=one.message._replace(expires=None)))
        if isinstance(one, Delivery)
        else repr(one)
        for one in inbox.heard
    ]


@target
def amqp_properties(data):
    """A publisher chooses the routing key and the properties; the broker frames them."""
    key, _, properties = data.partition(b"\n")
    key, body = key[:255], b"body"
    method = _frames.DELIVER + b"\1c" + (1).to_bytes(8) + b"\0\1x" + bytes([len(key)]) + key
    header = b"\0\x3c\0\0" + len(body).to_bytes(8) + properties
    frames = _frames.frame(1, 1, method) + _frames.frame(2, 1, header) + _frames.frame(3, 1, body)
    decoder, quickly = _codec.AmqpDecoder(), []
    slowly = decoder.one(NOWHERE, 1, method, properties, body)
    assert slowly.message.body == body
    decoder.many(NOWHERE, 0, frames, 0, quickly)
    for delivery in quickly:
        five = [msgspec.structs.astuple(one.message)[:5] for one in (delivery, slowly)]
        assert (five[0], delivery.cause) == (five[1], slowly.cause)
    _codec.dead_letter(*_codec.parse(key, properties, body), "group")


@target
def amqp_tables(data):
    """What can be read can be sent on, as a retry or a dead letter must be."""
    try:
        table = _frames.decode_table(data)
    except _frames.Malformed:
        return
    with contextlib.suppress(ValueError):  # Only a timestamp can be too large for an integer.
        data = _frames.encode_table(table)
    assert _frames.decode_table(data).keys() == table.keys()


@target
def amqp1(data):
    amqp1_codec.decode_management_answer(data)
    for rabbit in (False, True):
        message, _, cause, _ = amqp1_codec.decode(data, "/queues/a.*", rabbit=rabbit)
        assert cause is None or cause.reason == "undecodable"
        amqp1_codec.encode_message(message, "to", "", rabbit=rabbit)
    with contextlib.suppress(amqp1_codec.Malformed):
        amqp1_codec.ValueReader(data).value()


@target
def mqtt_packets(data):
    """What a broker sends. Where the network cuts it makes no difference."""
    try:
        packets = _packets.Splitter(200).feed(data)
    except _packets.MalformedPacket:
        return
    splitter = _packets.Splitter(200)
    pieces = (data[at : at + 7] for at in range(0, len(data), 7))
    assert [packet for piece in pieces for packet in splitter.feed(piece)] == packets
    for first, body in packets:
        with contextlib.suppress(_packets.MalformedPacket):
            _packets.read_puback(body)
        with contextlib.suppress(_packets.MalformedPacket):
            _packets.block_at(body, _packets.read_publish(first, body)[2])


@target
def mqtt_properties(data):
    """A property block and a body, bare or in an envelope."""
    try:
        wrapped = data.startswith(b"EVB")
        message = _properties.unwrap(data, 0) if wrapped else _properties.read("t", data, 0, True)
    except _packets.MalformedPacket:
        return
    assert data.endswith(message.body)
    with contextlib.suppress(EncodeError, TooLarge):
        assert _properties.unwrap(_properties.wrap(message), 0).body == message.body


@target
def headers(data):
    """A caller's headers, given as MessagePack. Those that pass come through every protocol."""
    try:
        given = msgspec.msgpack.decode(data)
    except (ValueError, RecursionError):
        return
    try:
        frozen = freeze(given)
    except (EncodeError, TooLarge):
        return
    assert _frames.decode_table(_frames.encode_table(frozen)) == frozen
    assert amqp1_codec.ValueReader(amqp1_codec.encode(frozen)).value() == frozen
    if _properties.TYPES not in frozen:
        assert _properties.from_pairs(_properties.to_pairs(frozen)) == frozen
    wrapped = _cloudevents.wrap(Message("t", b"", id="1", headers=frozen), None)
    assert _cloudevents.unwrap(Message("t", wrapped.body)).headers == frozen


@target
def cloudevents(data):
    """Also the scanners that bound the nesting of any body."""
    for scan in (_objects.deep_json, _objects.deep_msgpack):
        scan(data + b"\x90" * 1001)
    looks_wrapped = _cloudevents.looks_wrapped(data)
    try:
        message = _cloudevents.unwrap(Message("t", data))
    except (ValueError, RecursionError, EncodeError, TooLarge):
        return
    assert looks_wrapped or b'"specversion"' not in data
    again = _cloudevents.unwrap(_cloudevents.wrap(message._replace(time=None), "source"))
    assert (again.id, again.body, again.headers) == (message.id, message.body, message.headers)


@target
def backend_properties(data):
    """The JSON beside an event in a database, which other programs may write."""
    event = BackendEvent("t", b"", properties=data.decode(errors="replace"))
    message, cause = backend_codec.decode(event)
    if cause is None:
        again, cause = backend_codec.decode(written := backend_codec.encode(message))
        assert cause is None and again.properties == message.properties
        assert again.headers.keys() == message.headers.keys()
        key = message.properties.key
        assert backend_codec.hash_of(written) == (None if key is None else reserved.key_hash(key))


@target
def reserved_headers(data):
    """The bus's own headers, given as MessagePack, with any values that other clients may set."""
    try:
        values = msgspec.msgpack.decode(data, type=list)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return
    given = {name: one for name, one in zip(RESERVED, values, strict=False) if one is not None}
    message = reserved.from_wire(Message("t", b""), given)
    for read in (reserved.reason_of, reserved.error_of, reserved.time_of, reserved.traceback_of):
        read(message)
    (delivery,) = without_hand_back_headers(Delivered((Delivery(NOWHERE, 1, message),))).deliveries
    again = reserved.from_wire(Message("t", b""), reserved.wire_headers(delivery.message, "t"))
    assert (again.attempt, again.properties.key) == (message.attempt, message.properties.key)


@target
def schedules(data):
    """A cron expression and a time zone, a line each."""
    cron, _, zone = data.decode(errors="replace").partition("\n")
    try:
        recurrence = ScheduleSpec.of("t", None, "n", cron, None, zone or "UTC", "all").recurrence
    except ConfigError:
        return
    ticks = list(itertools.islice(recurrence.ticks(1_800_000_000 * SECOND), 3))
    assert ticks == sorted(set(ticks))


@target
def configuration(data):
    with contextlib.suppress(ConfigError):
        read_configuration(data)


def read_configuration(data):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "bridge.toml")).write_bytes(data)
        return load(path)
