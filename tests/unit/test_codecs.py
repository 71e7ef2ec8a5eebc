import dataclasses
import datetime
import json
import pickle
import subprocess
import sys
from typing import Any, TypedDict

import msgspec
import pydantic
import pyrsistent
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eventbus._codecs import Codec, Reader, resolve
from eventbus._codecs._media import BYTES, JSON, MSGPACK, REFERENCE
from eventbus._codecs._objects import deep_json, deep_msgpack
from eventbus._errors import ConfigError, EncodeError

structured = pytest.mark.parametrize("codec", ["json", "msgpack"])
json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text('[]{}"\\é\n'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@dataclasses.dataclass
class Data:
    id: int


class Struct(msgspec.Struct):
    id: int


class Typed(TypedDict):
    id: int


class Model(pydantic.BaseModel):
    id: int


class Record(pyrsistent.PRecord):
    id = pyrsistent.field(int)


class Class(pyrsistent.PClass):
    id = pyrsistent.field(int)


class Strict(pydantic.BaseModel, strict=True):
    due_on: datetime.date = pydantic.Field(alias="dueOn")


class Csv(Codec):
    content_type = "text/CSV; header=absent"

    def encode(self, data):
        return ",".join(data).encode()

    def decode(self, body):
        return body.decode().split(",")


def read(body, content_type, forced=None, type_=None, known=()):
    return Reader(forced and resolve(forced), known, type_).decoder(content_type)(body)


def carry(codec, data, type_=None):
    return read(*resolve(codec).encode(data), type_=type_)


@structured
@settings(deadline=None)
@given(json_values)
def test_json_values_come_back_the_same(codec, data):
    assert carry(codec, data) == data
    assert resolve(codec).encode(data) == (resolve(codec).fast(data), resolve(codec).content_type)


@structured
@pytest.mark.parametrize("kind", [Data, Struct, Typed, Model, Record, Class])
def test_models_travel_as_plain_data_and_come_back_typed(codec, kind):
    assert carry(codec, [kind(id=7)]) == [{"id": 7}]
    assert carry(codec, kind(id=7), kind) == kind(id=7)
    assert type(carry(codec, [{"id": 7}], list[kind])[0]) is type(kind(id=7))


@pytest.mark.parametrize("codec", ["json", "msgpack", "reference"])
@pytest.mark.parametrize("kind", [Data, Struct, Typed, Model, Record, Class, Model | None])
def test_a_mismatch_names_the_field(codec, kind):
    with pytest.raises(Exception, match=r"\bid\b"):
        carry(codec, {"id": "seven"}, kind)


@structured
def test_pyrsistent_collections_travel_as_plain_data(codec):
    data = {"a": [1, {"b": {2}}], "c": pyrsistent.l(3), "d": pyrsistent.dq(4), "e": pyrsistent.b(5)}
    plain = {"a": [1, {"b": [2]}], "c": [3], "d": [4], "e": [5]}
    assert carry(codec, pyrsistent.freeze(data)) == plain
    assert isinstance(carry(codec, {"a": [1]}, pyrsistent.PMap), pyrsistent.PMap)


@structured
def test_strict_models_aliases_and_unions_of_models_work(codec):
    value = Strict(dueOn=datetime.date(2030, 1, 2))
    assert carry(codec, value) == {"dueOn": "2030-01-02"}
    assert carry(codec, value, Strict) == value
    assert carry(codec, [value], list[Strict]) == [value]
    assert carry(codec, value, Model | Strict) == value


@pytest.mark.parametrize("codec", ["json", "msgpack", "text", "bytes", "cloudevents", Csv()])
@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_bytes_go_as_they_are(codec, kind):
    body, content_type = resolve(codec).encode(kind(b"\xff{"))
    assert (type(body), body, content_type) == (bytes, b"\xff{", BYTES)


def test_a_reference_is_the_object_itself():
    for data in (object(), bytearray(b"a")):
        assert carry("reference", data) is data
    order = Data(7)
    assert carry("reference", order, Data) is order
    assert carry("reference", {"id": 7}, Data) == order
    assert read(order, REFERENCE, forced="json") is order


@pytest.mark.parametrize(
    ("codec", "data", "complaint"),
    [
        ("json", {"a": [1, Data(object())]}, r"data\['a'\]\[1\]\.id as json: the type object"),
        ("msgpack", Struct(2**70), r"data\.id as msgpack"),
        ("json", {"a": "\ud800"}, r"data\['a'\]"),
        ("json", {"a": {(1, 2): 3}}, r"data\['a'\].*keys"),
        ("json", Data, "not supported"),
        ("text", 7, "not int"),
        ("text", "\ud800", "surrogate"),
        ("bytes", "a", "not str"),
        (Csv(), 7, "Csv cannot encode data of type int"),
    ],
)
def test_data_that_cannot_be_encoded_is_named(codec, data, complaint):
    with pytest.raises(EncodeError, match=complaint):
        resolve(codec).encode(data)


@structured
def test_cycles_and_deep_nesting_cannot_be_encoded(codec):
    loop, deep = [], []
    loop.append(pyrsistent.m(a=loop))
    for _ in range(1_000_000):  # From Python 3.14 only the size of the stack limits it.
        deep = [deep]
    for data in (loop, deep):
        with pytest.raises(EncodeError, match="holds itself, or is nested too deep"):
            resolve(codec).encode(data)


@pytest.mark.parametrize(
    ("content_type", "body", "data"),
    [
        ("Application/JSON ; charset=UTF-8", b"[1]", [1]),
        ("application/vnd.api+json", b"[1]", [1]),
        ("application/json; charset=utf-16", '["é"]'.encode("utf-16"), ["é"]),
        ("text/plain", "é".encode(), "é"),
        ('TEXT/plain; charset="ISO-8859-1"', b"\xe9", "é"),
        ("application/x-msgpack", b"\x91\x01", [1]),
        (None, b"[1]", [1]),
        ("", b"[1]", [1]),
        (None, b"on", b"on"),
        (None, b"", b""),
        pytest.param(None, b"[" * 10**5, b"[" * 10**5, id="deep"),
        ("image/png", b"[1]", b"[1]"),
        (REFERENCE, b"[1]", b"[1]"),
    ],
)
def test_the_content_type_decides(content_type, body, data):
    assert read(body, content_type) == data


@pytest.mark.parametrize(
    ("content_type", "body", "kind", "data"),
    [
        (None, b'{"id":7}', Data, Data(7)),
        (None, b"on", str, "on"),
        (None, b'"on"', str, "on"),
        (JSON, b"[1]", bytes, b"[1]"),
        (JSON, b"[1]", Any, [1]),
        ("text/plain", b"on", str, "on"),
    ],
)
def test_a_type_shapes_any_body(content_type, body, kind, data):
    assert read(body, content_type, type_=kind) == data


@pytest.mark.parametrize(
    ("content_type", "body", "kind"),
    [
        (JSON, b"{", None),
        ("text/plain", b"\xff", None),
        ("text/plain; charset=punycode", b"a-", None),
        ("text/plain; charset=zlib", b"a", None),
        (MSGPACK, b"\xc1", None),
        (None, b"on", Data),
        (BYTES, b"{}", Data),
        (REFERENCE, b"{}", Data),
    ],
)
def test_a_body_that_is_not_what_it_claims_is_undecodable(content_type, body, kind):
    with pytest.raises((ValueError, LookupError)):
        read(body, content_type, type_=kind)


@pytest.mark.parametrize("forced", [None, "json", "bytes"])
@pytest.mark.parametrize("name", ["x-python-serialize", "python-pickle", "X-Pickle; v=5"])
def test_pickle_is_never_decoded(forced, name):
    with pytest.raises(ValueError, match="never decoded"):
        read(pickle.dumps([1]), f"application/{name}", forced)


@pytest.mark.parametrize(
    ("forced", "data"), [("json", [1]), ("text", "[1]"), ("bytes", b"[1]"), (Csv(), ["[1]"])]
)
@pytest.mark.parametrize("claim", [None, MSGPACK, "text/plain; charset=unknown"])
def test_a_forced_codec_decodes_whatever_the_event_claims(forced, data, claim):
    assert read(b"[1]", claim, forced) == data


def test_json_is_decoded_by_msgspec_directly():
    for kind in (None, Data):
        assert isinstance(Reader(None, (), kind).decoder(JSON).__self__, msgspec.json.Decoder)


def test_a_custom_codec_is_chosen_by_its_content_type():
    csv = resolve(Csv())
    assert csv.encode(["a", "b"]) == (b"a,b", Csv.content_type)
    assert read(b"a,b", "text/csv", known=[resolve("json"), csv]) == ["a", "b"]
    assert read(b"a,b", "text/csv", known=[csv], type_=tuple[str, str]) == ("a", "b")
    assert read(b"a,b", "text/csv") == b"a,b"


def test_a_custom_codec_must_give_bytes():
    codec = Csv()
    codec.encode = str
    with pytest.raises(EncodeError, match="must return bytes, not str"):
        resolve(codec).encode(1)


@pytest.mark.parametrize(
    ("codec", "complaint"),
    [
        ("jsno", "Did you mean 'json'"),
        (Csv, r"Csv\(\)"),
        (json, "no encode, decode, content_type"),
        (type("Bad", (Csv,), {"content_type": None})(), "Bad.content_type must be a str"),
        (type("Bad", (Csv,), {"content_type": "application/x-pickle"})(), "never decodes"),
    ],
)
def test_a_bad_codec_is_refused_with_the_fix(codec, complaint):
    with pytest.raises(ConfigError, match=complaint):
        resolve(codec)


def test_a_type_that_cannot_be_decoded_is_refused_at_once():
    with pytest.raises(ConfigError, match="cannot be decoded as"):
        Reader(None, (), Data | Typed)


HOSTILE = r"""
import resource, sys, threading
from eventbus._codecs import Reader
from eventbus._codecs._media import CLOUDEVENTS, JSON, MSGPACK
from actors.model import Message

def main():
    reader, size, survived = Reader(None), 4 << 20, []
    envelope = b'{"specversion":"1.0","id":"1","source":"s","type":"t","data":'
    for decode, body in [
        (reader.decoder(JSON), b"[" * size),
        (reader.decoder(JSON), b'{"a":' * size),
        (reader.decoder(JSON), b"9" * size),
        (reader.decoder(MSGPACK), b"\x91" * size),
        (reader.decoder(MSGPACK), b"\x81" * size),
        (reader.decoder(MSGPACK), b"\xdd\xff\xff\xff\xff"),
        (reader.decoder(MSGPACK), b"\xdf\xff\xff\xff\xff"),
        (reader.decoder(MSGPACK), b"\xc6\xff\xff\xff\xff"),
        (reader.decoder(MSGPACK), b"\xdd\x00\x30\x00\x00" * 900 + b"\xc1" * size),
        (reader.unwrap, Message("t", envelope + b"[" * size, CLOUDEVENTS)),
    ]:
        try:
            survived.append(decode(body))
        except (ValueError, RecursionError):
            pass
    print(len(survived))

sys.setrecursionlimit(int(sys.argv[1]))
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
if sys.platform == "linux":
    with open("/proc/self/statm") as sizes:  # Free-threaded Python reserves 1 GiB at its start.
        most = int(sizes.read().split()[0]) * resource.getpagesize() + (1 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
threading.Thread(target=main).start()
"""


@pytest.mark.parametrize("recursion_limit", ["1000", "5000", "10000000"])
def test_hostile_bodies_fail_within_a_cap_on_time_and_memory(recursion_limit):
    command = [sys.executable, "-c", HOSTILE, recursion_limit]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, "0\n", "")


@settings(deadline=None, max_examples=50)
@given(json_values)
def test_the_depth_checks_see_nesting_and_nothing_else(data):
    text = msgspec.json.encode(data)
    assert not deep_json(b"[" + b",".join([text] * 1100) + b"]")
    assert deep_json((b"[" + text + b",") * 1100)
    others = [
        b"\x91" * 3,
        b"\x91" * 300,
        "a" * 40,
        1.5,
        -200,
        70_000,
        msgspec.msgpack.Ext(1, b"abc"),
    ]
    packed = msgspec.msgpack.encode([data, *others, msgspec.msgpack.Ext(1, b"\x91" * 4)])
    assert not deep_msgpack(b"\xdc\x04\x4c" + packed * 1100)
    assert deep_msgpack((b"\x92" + packed) * 1100)
