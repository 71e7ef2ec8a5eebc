"""The encoder and the decoder, against Proton's own."""

import random
import time
import uuid

import proton
import pytest
from pyrsistent import pmap

from actors.model import EMPTY, NO_PROPERTIES, Message
from eventbus.transports._amqp_common import DELAY_BITS
from eventbus.transports.amqp1._codec import decode, encode_message

HEADERS = pmap({"a": (1, pmap({"b": b"\xff"}), ()), "f": 0.5, "x-opt-z": "é" * 300, "n": None})
FULL = Message("t", b"body", "a/b", "id", 1.5e9, HEADERS, "c", "r", True, None, False, 3, "gzip")


def encoded(message):
    return encode_message(message, "jobs", "jobs", rabbit=False)


def read(data, address="jobs"):
    message, _, cause, _ = decode(bytes(data), address, rabbit=False)
    assert cause is None
    return message


def test_a_message_survives_a_passage_through_proton():
    theirs = proton.Message()
    theirs.decode(encoded(FULL))
    assert read(theirs.encode()) == FULL


def test_a_bare_message_has_nothing_but_its_address():
    message = read(proton.Message().encode())
    assert message._replace(properties=NO_PROPERTIES) == Message("jobs", b"", persist=False)
    assert message.headers is EMPTY


def test_several_data_sections_are_one_body():
    assert read(b"\0\x53\x75\xa0\2ab" + b"\0\xa3\x10amqp:data:binary\xa0\1c").body == b"abc"


def test_a_body_that_is_neither_bytes_nor_text_stays_encoded():
    theirs = proton.Message()
    theirs.decode(read(proton.Message({"a": [1]}).encode()).body)
    assert theirs.body == {"a": [1]}


def test_every_simple_type_becomes_a_plain_value():
    id_ = uuid.uuid4()
    numbers = (proton.ubyte, proton.short, proton.uint, proton.ulong, proton.timestamp)
    given = {
        **{kind.__name__: kind(200) for kind in (*numbers, proton.float32)},
        "symbol": proton.symbol("s"),
        "char": proton.char("é"),
        "array": proton.Array(proton.UNDESCRIBED, proton.Data.INT, 1, 2),
        "described": proton.Described(proton.symbol("d"), "v"),
    }
    message = read(proton.Message(id=id_, correlation_id=b"\xff", properties=given).encode())
    plain = {"symbol": "s", "char": "é", "array": (1, 2), "described": "v"}
    assert message.headers == dict.fromkeys(given, 200) | plain
    assert (message.id, message.correlation_id) == (id_.urn, "ff")
    theirs = proton.Message()
    theirs.decode(encoded(message))
    assert theirs.id == id_


def test_a_wildcard_source_takes_the_topic_from_the_message():
    assert read(proton.Message(address="a.b").encode(), "a.#").topic == "a.b"
    assert read(proton.Message(subject="a.c").encode(), "a.*").topic == "a.c"
    assert read(proton.Message(subject="hello").encode(), "a.d").topic == "a.d"


def test_an_absolute_expiry_time_outranks_the_ttl():
    message = read(proton.Message(ttl=600, expiry_time=time.time() + 60).encode())
    assert message.expires == pytest.approx(time.monotonic() + 60, abs=30)


@pytest.mark.parametrize(
    "data",
    [b"text", b"\0" * 5000, encoded(FULL)[:-1], b"\0\x53\x75\x40" * 70_000],
    ids=["no section", "endless descriptors", "cut short", "endless sections"],
)
def test_what_is_no_message_has_a_cause_and_keeps_its_bytes(data):
    message, _, cause, _ = decode(data, "jobs", rabbit=False)
    assert (message.body, cause.reason) == (data, "undecodable")


def test_headers_of_four_billion_nulls_are_a_cause_and_the_body_is_kept():
    data = b"\0\x53\x74\xf0\0\0\0\5\xff\xff\xff\xff\x40" + b"\0\x53\x75\xa0\2ab"
    message, _, cause, _ = decode(data, "jobs", rabbit=False)
    assert (message.body, cause.reason) == (b"ab", "undecodable")


def nested(depth):
    return (nested(depth - 1),) if depth else None


@pytest.mark.parametrize(
    ("most", "more", "words"),
    [
        (dict.fromkeys(map(str, range(160))), dict.fromkeys(map(str, range(161))), "limit is 160"),
        ({"a": nested(8)}, {"a": nested(9)}, "more than 8 deep"),
        ({"a": bytes(130_000)}, {"a": bytes(132_000)}, "limit is 131072"),
    ],
    ids=["many", "deep", "large"],
)
def test_headers_past_a_limit_are_a_cause_and_the_body_is_kept(most, more, words):
    assert read(encoded(Message("jobs", b"ab", headers=pmap(most)))).headers == most
    message, _, cause, _ = decode(
        encoded(Message("t", b"ab", headers=pmap(more))), "t", rabbit=False
    )
    assert message.body == b"ab" and words in cause.error


def test_damaged_bytes_never_raise():
    chance, flawed = random.Random(1), 0
    for _ in range(3000):
        data = bytearray(encoded(FULL._replace(headers=HEADERS.set("x-opt-z", 1))))
        for _ in range(chance.randint(1, 3)):
            data[chance.randrange(len(data))] = chance.randrange(256)
        flawed += decode(bytes(data), "a.#", rabbit=chance.random() < 0.5)[2] is not None
    assert 0 < flawed < 3000


def test_the_headers_of_a_long_delay_do_not_count_towards_the_limit():
    own = dict.fromkeys(map(str, range(128)), 1)
    added = {"eventbus-key": "k", "eventbus-due": 1.7e9, **dict.fromkeys(DELAY_BITS, 1)}
    data = encode_message(Message("t", b"ab", headers=pmap(own | added)), "t", "t", rabbit=True)
    message, _, cause, _ = decode(data, "t", rabbit=True)
    assert cause is None and own.keys() <= set(message.headers)
