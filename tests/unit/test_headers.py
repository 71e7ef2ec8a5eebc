import enum
import http

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyrsistent import pmap, pvector

from actors import headers as reserved_headers
from actors.model import EMPTY
from eventbus._errors import ConfigError, EncodeError, TooLarge
from eventbus._headers import check_text, freeze

Colour = enum.Enum("Colour", {"RED": "red"}, type=str)
names = st.text(st.characters(categories=["L", "N", "P", "Zs"]), min_size=1, max_size=8)
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=8)
    | st.binary(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
    max_leaves=5,
)
any_headers = st.dictionaries(names | st.sampled_from(["id", "data", "tenant"]), values, max_size=4)


def nested(depth):
    return [nested(depth - 1)] if depth else 1


@pytest.mark.parametrize("nothing", [None, {}, pmap(), pmap({"a": 1}).remove("a")])
def test_no_headers_are_the_shared_empty_map(nothing):
    assert freeze(nothing) is EMPTY


def test_later_changes_reach_nobody():
    headers = {"list": [1, {"raw": bytearray(b"a")}], "vector": pvector([2])}
    frozen = freeze(headers)
    headers["list"][1]["raw"][0] = 0
    headers["list"].clear()
    assert frozen == {"list": (1, pmap({"raw": b"a"})), "vector": (2,)}


@settings(deadline=None)
@given(any_headers)
def test_frozen_headers_are_hashable_and_can_be_sent_again(headers):
    assert {freeze(freeze(headers))} == {freeze(headers)}


def test_members_of_enums_become_plain_values():
    frozen = freeze({Colour.RED: Colour.RED, "status": http.HTTPStatus.OK})
    assert {(type(k), type(v), v) for k, v in frozen.items()} == {
        (str, str, "red"),
        (str, int, 200),
    }


@pytest.mark.parametrize(
    ("headers", "error", "complaint"),
    [
        ([("a", 1)], EncodeError, "must be a mapping"),
        ({1: 1}, EncodeError, "header name 1"),
        ({"": 1}, EncodeError, "not empty"),
        ({"a\n": 1}, EncodeError, "control"),
        ({"h": {2: 1}}, EncodeError, "key 2 in the header 'h'"),
        ({reserved_headers.TOPIC: "a"}, EncodeError, "bus's own"),
        ({reserved_headers.ATTEMPT: 1}, EncodeError, "bus's own"),
        ({"h": [{1}]}, EncodeError, "'h' holds a value of type set"),
        ({"h": 2**63}, EncodeError, "'h' holds an int over 64 bits"),
        ({"h": float("nan")}, EncodeError, "'h' holds nan"),
        ({"h": "\ud800"}, EncodeError, "'h' holds a surrogate"),
        ({"h": nested(9)}, EncodeError, "'h' is nested over 8"),
        ({"é" * 128: 1}, TooLarge, "255 bytes"),
        ({str(n): n for n in range(129)}, TooLarge, "129 headers"),
        ({"a": "x" * 40_000, "h": "é" * 20_000}, TooLarge, "'h' takes the headers over"),
        ({"h": range(10**12)}, TooLarge, "64 KiB"),
    ],
)
def test_a_bad_header_is_named(headers, error, complaint):
    with pytest.raises(error, match=complaint):
        freeze(headers)


def test_headers_at_every_limit_are_accepted():
    headers = {str(n): "x" * 490 for n in range(126)} | {"n" * 255: 2**63 - 1, "deep": nested(8)}
    assert len(freeze(headers)) == 128


def test_a_header_that_holds_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(EncodeError, match="holds itself"):
        freeze({"h": loop})


@pytest.mark.parametrize("value", [7, b"a", "", "é" * 128, "a\0", "\x85", "\ud800"])
def test_bad_text_names_its_field(value):
    with pytest.raises(ConfigError, match=r"^correlation_id"):
        check_text("correlation_id", value)


@pytest.mark.parametrize("value", ["a" * 255, "né\u00a07"])
def test_good_text_is_kept(value):
    assert check_text("id", value) == value
