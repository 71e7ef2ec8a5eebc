"""What other clients write is read, or the dead letter says what would help."""

import dataclasses
import enum
import gzip
import json
import math
import pickle
from typing import Literal

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actors.model import Message
from eventbus import Codec
from eventbus._codecs._media import BYTES, CLOUDEVENTS, JSON
from eventbus._headers import freeze
from tests.unit.decoding import data, error, receive

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]
Presence = Literal["online", "offline"]


class State(enum.Enum):
    ONLINE = "online"


@dataclasses.dataclass
class Order:
    id: int
    weight: float = 0.0


class Model(pydantic.BaseModel):
    id: int
    weight: float = 0.0


class Zipped(Codec):
    content_type = "application/x-zipped"

    def encode(self, data):
        return gzip.compress(json.dumps(data).encode())

    def decode(self, body):
        return json.loads(gzip.decompress(body))


def message(body, content_type=None, encoding=None, **headers):
    return Message("t", body, content_type, content_encoding=encoding, headers=freeze(headers))


@settings(deadline=None)
@given(
    st.recursive(
        st.none() | st.integers() | st.floats() | st.text(st.characters()),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=5,
    ),
    st.sampled_from(ENCODINGS),
)
def test_json_is_read_as_the_standard_library_reads_it(value, encoding):
    body = json.dumps(value).encode(encoding)
    assert repr(data(message(body, JSON))) == repr(json.loads(body))


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("content_type", [JSON, f"{JSON}; charset=utf-8", None])
@pytest.mark.parametrize("kind", [None, Order, Model])
def test_a_bom_infinity_and_utf_16_reach_any_handler(encoding, content_type, kind):
    body = '{"id": 7, "weight": -Infinity}'.encode(encoding)
    expected = (kind or dict)(id=7, weight=-math.inf)
    assert data(message(body, content_type, tenant="a"), kind) == expected
    assert data(message(body, content_type), kind, "json") == expected


@pytest.mark.parametrize("start", [b"\xef\xbb\xbf", b"[NaN,"])
@pytest.mark.parametrize("rest", [b"[" * 10**6, b"9" * 10**6 + b"]"], ids=["deep", "digits"])
def test_loose_json_has_the_same_limits(start, rest):
    assert error(message(start + rest, JSON))


def test_loose_json_is_validated():
    assert "$.id" in error(message(b'\xef\xbb\xbf{"id": "seven"}', JSON), Order)


@pytest.mark.parametrize("body", [b"\x001", b"NaN", b"{\xff", b"\xff\xfe["])
def test_bytes_with_no_content_type_stay_bytes(body):
    assert data(message(body)) == body


@pytest.mark.parametrize(
    ("encoding", "codec"), [("ISO-8859-1", "latin-1"), (" windows-1252", "cp1252"), ("UTF-16",) * 2]
)
def test_a_content_encoding_may_be_a_charset(encoding, codec):
    event = receive(message("é".encode(codec), "text/plain", encoding))
    assert (event.data, event.content_type) == ("é", "text/plain")
    assert data(message('["é"]'.encode(codec), JSON, encoding)) == ["é"]
    assert data(message('["é"]'.encode(codec), None, encoding)) == ["é"]
    assert data(message("é".encode(codec), None, encoding), str) == "é"
    assert data(message("é".encode(), "text/plain; charset=utf-8", encoding)) == "é"
    assert data(message(b"\xe9", "image/png", encoding)) == b"\xe9"
    envelope = '{"specversion": "1.0", "id": "1", "source": "s", "type": "t", "data": "é"}'
    assert data(message(envelope.encode(codec), CLOUDEVENTS, encoding)) == "é"


@pytest.mark.parametrize(
    "claim", [{"encoding": "gzip"}, {"encoding": "zlib"}, {"compression": "application/x-gzip"}]
)
def test_a_compressed_body_goes_only_to_those_who_ask_for_it(claim):
    body = Zipped().encode({"id": 7})
    assert data(message(body, JSON, **claim), bytes) == body
    assert data(message(body, CLOUDEVENTS, **claim), bytes) == body
    assert data(message(body, JSON, **claim), codec="bytes") == body
    assert data(message(body, JSON, **claim), Order, Zipped()) == Order(7)
    assert data(message(body, Zipped.content_type, **claim), own=Zipped()) == {"id": 7}
    for kind, codec in ((None, None), (Order, None), (None, "json")):
        cause = error(message(body, JSON, **claim), kind, codec)
        assert "compressed" in cause and "Event[bytes]" in cause and "codec=" in cause


@pytest.mark.parametrize("encoding", [None, "gzip", "latin-1"])
def test_pickle_is_never_read(encoding):
    pickled = message(pickle.dumps(1), "application/x-python-serialize", encoding)
    assert "never decoded" in error(pickled, None, Zipped())


@pytest.mark.parametrize("content_type", [None, "text/plain", BYTES])
@pytest.mark.parametrize(
    ("body", "kind", "expected"),
    [
        (b"online", Presence, "online"),
        (b"\xef\xbb\xbfonline\r\n", Presence, "online"),
        (b'"online"', Presence, "online"),
        (b"online", State, State.ONLINE),
        (b"online", Presence | None, "online"),
        (b" online\n", str, " online\n"),
        (b"7", str, "7"),
        (b"1", Literal["0", "1"], "1"),
        (b"21.5\n", float, 21.5),
        (b'{"id": 7}', Order, Order(7)),
        (b'{"id": 7}', Model, Model(id=7)),
        (b'[{"id": 7}]', list[Model], [Model(id=7)]),
    ],
)
def test_the_annotation_guides_decoding(content_type, body, kind, expected):
    assert data(message(body, content_type), kind) == expected


def test_text_stays_text():
    assert data(message(b'{"id": 7}', "text/plain")) == '{"id": 7}'
    assert data(message(b'"a"', "text/plain"), str) == '"a"'
    assert data(message(b"a,b", "text/csv"), str) == "a,b"


@pytest.mark.parametrize(
    ("body", "content_type", "kind", "codec", "words"),
    [
        (b"online", JSON, Presence, None, ["not JSON", "codec="]),
        (b"away", None, Presence, None, ["'away'", "codec="]),
        (b'{"id": "seven"}', "text/plain", Order, None, ["$.id"]),
        (b'{"id": 7', None, Order, None, ["truncated", "not JSON"]),
        (b"<a/>", "application/xml", Order, None, ["application/xml", "codec="]),
        (b"\xe9", "text/plain", None, None, ["charset", "Event[bytes]"]),
        (b'"\xe9"', JSON, None, None, ["charset", "Event[bytes]"]),
        (b"a", "text/plain; charset=klingon", None, None, ["klingon", "codec='text'"]),
        (b"{}", JSON, None, "cloudevents", ["not a CloudEvent", "codec='json'"]),
    ],
)
def test_a_dead_letter_names_the_cause_and_what_helps(body, content_type, kind, codec, words):
    cause = error(message(body, content_type), kind, codec)
    assert all(word in cause for word in words), cause
