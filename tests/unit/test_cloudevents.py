import json
import math
from datetime import UTC, datetime

import pytest
from cloudevents.core.bindings import amqp, rabbitmq
from cloudevents.core.formats.json import JSONFormat
from cloudevents.core.v1.event import CloudEvent
from hypothesis import given, settings
from hypothesis import strategies as st

from actors.model import EMPTY, NOWHERE, Delivery, Message, Properties
from actors.subscription.dedup import identity_of
from eventbus._codecs import Reader, resolve
from eventbus._codecs._media import BYTES, CLOUDEVENTS, JSON
from eventbus._errors import BusError
from eventbus._headers import freeze
from tests.unit.decoding import error, receive
from tests.unit.test_headers import any_headers

wrap = resolve("cloudevents").wrap
reader = Reader(None)
TIME = datetime(2030, 1, 2, 3, 4, 5, 678901, UTC)
TRACE = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "tracestate": "vendor=1"}
REQUIRED = {"specversion": "1.0", "id": "1", "source": "/shop", "type": "com.example.order"}


def envelope(**members):
    return Message("orders", json.dumps(REQUIRED | members).encode(), CLOUDEVENTS)


@settings(deadline=None, max_examples=60)
@given(
    st.sampled_from([b'{"a": 1}', b"null", b" 1 ", b'"\xff"', b"", b'1,"id":"2"']) | st.binary(),
    st.sampled_from([JSON, BYTES, "text/plain", "a/b+json", "application/json; charset=utf-16"]),
    any_headers,
    st.none() | st.text(min_size=1),
)
def test_an_envelope_alone_restores_the_message(body, content_type, headers, text):
    message = Message("a.b", body, content_type, "7", TIME.timestamp(), freeze(headers), text, text)
    wrapped = wrap(message, "shop")
    assert wrapped == message._replace(body=wrapped.body, content_type=CLOUDEVENTS)
    assert JSONFormat().read(None, wrapped.body).get_id() == "7"
    assert reader.wraps(None, wrapped.body)
    restored = reader.unwrap(Message("a.b", wrapped.body))
    assert restored == message
    assert all(type(restored.headers[k]) is type(v) for k, v in message.headers.items())


@pytest.mark.parametrize("data", [{"id": 7}, "text", b"\xff\0"])
def test_the_official_package_reads_our_events(data):
    body, content_type = resolve("cloudevents").encode(data)
    headers = freeze({**TRACE, "tenant": "acme", "count": 3, "Not-An-Extension": 1.5})
    message = Message(
        "orders.created", body, content_type, "7", TIME.timestamp(), headers, "c", "r"
    )
    event = JSONFormat().read(None, wrap(message, "my shop").body)
    assert event.get_data() == data
    attributes = event.get_attributes()
    assert attributes.pop("eventbusheaders")
    assert attributes == {
        "specversion": "1.0",
        "id": "7",
        "source": "my%20shop",
        "type": "orders.created",
        "time": TIME,
        "datacontenttype": content_type,
        "correlationid": "c",
        "replyto": "r",
        "tenant": "acme",
        "count": 3,
        **TRACE,
    }


def test_a_reply_from_a_nameless_bus_is_a_valid_event():
    event = JSONFormat().read(None, wrap(Message("", b"1", JSON, "7"), None).body)
    assert (event.get_source(), event.get_type()) == ("eventbus", "eventbus.reply")


@pytest.mark.parametrize(
    ("content_type", "data"),
    [(None, {"id": 7}), (JSON, "é"), ("text/plain", "é"), (None, b"\xff"), (JSON, None)],
)
def test_we_read_the_official_packages_events(content_type, data):
    attributes = {**REQUIRED, **TRACE, "time": TIME, "subject": "7", "count": 3}
    attributes |= {"datacontenttype": content_type} if content_type else {}
    body = JSONFormat().write(CloudEvent(attributes, data))
    inner = reader.unwrap(Message("orders", body, CLOUDEVENTS))
    assert reader.decoder(inner.content_type)(inner.body) == data
    assert (inner.topic, inner.id, inner.time) == ("orders", "1", TIME.timestamp())
    assert inner.headers == {**TRACE, "subject": "7", "count": 3}


def test_headers_added_on_the_way_are_kept_and_types_are_restored():
    wrapped = wrap(Message("a", b"1", JSON, "7", headers=freeze({"count": 3})), "shop")
    arrived = wrapped._replace(headers=freeze({"count": "3", "added": "x"}))
    assert reader.unwrap(arrived).headers == {"count": 3, "added": "x"}


def test_null_attributes_and_a_bad_time_are_left_out():
    inner = reader.unwrap(envelope(time="yesterday", subject=None, datacontenttype=None))
    assert inner.time is None
    assert inner.headers is EMPTY


@pytest.mark.parametrize(
    ("forced", "content_type", "body", "wraps"),
    [
        (None, "Application/CloudEvents+JSON; charset=utf-8", b"", True),
        (None, None, envelope().body, True),
        (None, JSON, envelope().body, False),
        (None, None, b'{"specversion": "1.0"}', False),
        (None, None, b'"specversion" \xff', False),
        ("json", CLOUDEVENTS, envelope().body, False),
        ("cloudevents", JSON, b"{}", True),
        ("cloudevents", None, b"{}", True),
    ],
)
def test_envelopes_are_recognised(forced, content_type, body, wraps):
    assert Reader(forced and resolve(forced)).wraps(content_type, body) is wraps


def test_the_data_in_a_forced_envelope_is_decoded_by_its_own_type():
    forced = Reader(resolve("cloudevents"))
    inner = forced.unwrap(envelope(data_base64="/w=="))
    assert forced.decoder(inner.content_type)(inner.body) == b"\xff"


@pytest.mark.parametrize(
    ("members", "complaint"),
    [
        ({"id": None, "source": ""}, "has no id, source"),
        ({"id": 7}, "'id' is not a string"),
        ({"specversion": "0.3"}, "not 1.0"),
        ({"data_base64": "!"}, "base64"),
        ({"eventbusheaders": "kQE="}, "Expected `object`"),
        ({"eventbus-topic": "other"}, "bus's own"),
        ({"big": "x" * 70_000}, "limit"),
        ({f"x{n}": n for n in range(200)}, "limit"),
    ],
)
def test_a_bad_envelope_is_undecodable(members, complaint):
    with pytest.raises((ValueError, BusError), match=complaint):
        reader.unwrap(envelope(**members))


def own(id="7", **fields):
    return Message("orders", b"1", JSON, id, TIME.timestamp(), **fields)


def binary(prefix, content_type=JSON, id=None, **attributes):
    headers = {prefix + name: value for name, value in (REQUIRED | attributes).items()}
    return Message("orders", b'{"id": 7}', content_type, id, headers=freeze(headers))


def test_subject_and_dataschema_are_sent_as_attributes():
    headers = {"subject": "order 7", "dataschema": "https://example.com/order.json"}
    body = wrap(own(headers=freeze(headers)), "shop").body
    event = JSONFormat().read(None, body)
    assert (event.get_subject(), event.get_dataschema()) == tuple(headers.values())
    assert b"eventbusheaders" not in body
    assert reader.unwrap(Message("orders", body)).headers == headers


@pytest.mark.parametrize("headers", [{"subject": ""}, {"subject": 7}, {"dataschema": "no uri"}])
def test_a_header_that_would_be_an_invalid_attribute_is_packed(headers):
    body = wrap(own(headers=freeze(headers)), "shop").body
    assert headers.keys().isdisjoint(json.loads(body))
    assert reader.unwrap(Message("orders", body)).headers == headers


@pytest.mark.parametrize(
    "properties",
    [
        Properties(),
        Properties(priority=0),
        Properties(type="orders"),
        Properties(9, "OrderPlaced", "shop", native=b"\xff"),
    ],
)
@pytest.mark.parametrize(("id", "topic"), [("7", "orders"), ("a" * 32, "east.orders")])
def test_an_envelope_alone_carries_the_properties(properties, id, topic):
    body = wrap(own(id, properties=properties), "my shop").body
    assert JSONFormat().read(None, body).get_type() == (properties.type or "orders")
    event = receive(Message(topic, body))
    assert (event.priority, event.type, event.headers) == (properties.priority, properties.type, {})
    assert reader.unwrap(Message(topic, body)).properties == properties


@pytest.mark.parametrize("type", ["com.example.order", "orders"])
def test_a_foreign_event_has_its_type_even_if_that_is_the_topic(type):
    assert receive(envelope(type=type)).type == type


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_envelope_is_read_as_the_standard_library_reads_json(encoding):
    body = envelope(data=[math.inf, "é"], tenant="acme").body.decode().encode(encoding)
    event = receive(Message("orders", body, CLOUDEVENTS))
    assert (event.id, event.data, event.headers) == ("1", [math.inf, "é"], {"tenant": "acme"})


@pytest.mark.parametrize("codec", [None, "cloudevents"])
@pytest.mark.parametrize("content_type", [JSON, None])
@pytest.mark.parametrize("prefix", ["cloudEvents_", "cloudEvents:", "ce-", ""])
@pytest.mark.parametrize("time", ["2030-01-01T00:00:00Z", 1893456000, 1893456000_000])
def test_binary_mode_is_read(codec, content_type, prefix, time):
    message = binary(prefix, content_type, time=time, subject="7", tenant="acme")
    event = receive(message, codec=codec)
    assert (event.data, event.id, event.time) == ({"id": 7}, "1", 1893456000)
    assert event.type == "com.example.order"
    assert event.headers == {**message.headers, "subject": "7", "tenant": "acme"}


@pytest.mark.parametrize(
    ("binding", "place"), [(amqp, "application_properties"), (rabbitmq, "headers")]
)
def test_we_read_the_official_packages_binary_mode(binding, place):
    attributes = {**REQUIRED, "time": TIME, "datacontenttype": JSON, "subject": "7"}
    sent = binding.to_binary(CloudEvent(attributes, {"id": 7}), JSONFormat())
    event = receive(Message("orders", b'{"id": 7}', JSON, headers=freeze(getattr(sent, place))))
    assert (event.id, event.type, event.headers["subject"]) == ("1", REQUIRED["type"], "7")
    assert event.time == pytest.approx(TIME.timestamp(), abs=0.001)


def test_an_event_that_passes_binary_headers_on_keeps_its_own_id():
    assert receive(binary("ce-", id="own")).id == "own"
    assert receive(binary("ce-", id="own"), codec="cloudevents").id == "1"


def test_it_keeps_its_own_type_and_time_too():
    passed_on = binary("ce-", time="2020-01-01T00:00:00Z")
    event = receive(passed_on._replace(id="own", time=5.0, properties=Properties(type="Sent")))
    assert (event.type, event.time) == ("Sent", 5.0)


def test_an_envelope_with_no_time_as_a_will_has_gets_no_type():
    will = wrap(Message("gone", b"1", JSON, "0" * 32), "shop")
    assert receive(will).type is None


def test_headers_that_are_not_a_whole_cloudevent_are_only_headers():
    message = binary("", source=None)
    assert (receive(message).id, receive(message).type) == (None, None)
    assert "CloudEvent" in error(message, codec="cloudevents")


def test_copies_are_told_by_source_and_id_in_either_mode():
    def identities(source):
        wrapped = envelope(data={"source": "same"}, source=source)
        deliveries = [
            Delivery(NOWHERE, 1, wrapped, unwrapped=reader.unwrap(wrapped)),
            Delivery(NOWHERE, 1, wrapped._replace(id="1")),
            Delivery(NOWHERE, 1, binary("cloudEvents_", source=source)),
            Delivery(NOWHERE, 1, binary("", source=source)),
        ]
        return set(map(identity_of, deliveries))

    assert len(identities("/a")) == 1
    assert identities("/a").isdisjoint(identities("/b"))
