"""URLs as people copy them from the settings of other clients."""

import dataclasses
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eventbus import Broker, ConfigError, Tls
from eventbus.transports._network import Dialer
from tests.unit.test_broker import shown


@pytest.mark.parametrize(
    ("pasted", "url", "options"),
    [
        ('"amqp://h/v"', "amqp://h/v", {}),
        ("\ufeff 'mqtt://h' \r\n", "mqtt://h", {}),
        ("\u201camqp1://h\u201d", "amqp1://h", {}),
        ("amqp://h//", "amqp://h/%2F", {}),
        ("pyamqp://u:p@h//", "amqp://u:p@h/%2F", {}),
        ("MQTT+SSL://h", "mqtts://h", {}),
        ("amqp://a:1//;amqp://b:2//", "amqp://a:1/%2F", {"failover": ["b:2"]}),
        ("amqp://a:1;amqp://b:2", "amqp://a:1", {"failover": ["b:2"]}),
        ('"pyamqp://a; pyamqp://b;\n amqps://c;"', "amqp://a", {"failover": ["b", "amqps://c"]}),
        ("mqtt://a,mqtt://b", "mqtt://a", {"failover": ["b"]}),
        ("amqp://u:p;q@a/v;amqp://x:y@b/w", "amqp://u:p%3Bq@a/v", {"failover": "x:y@b/w"}),
        (
            "amqp://a?heartbeat=3;amqp://b?heartbeat=3",
            "amqp://a",
            {"failover": "b", "heartbeat": 3},
        ),
        ("amqp://a?failover=amqp://b,amqp://c", "amqp://a", {"failover": "amqp://b;amqp://c"}),
        ("amqp://h/a;b,c", "amqp://h/a%3Bb%2Cc", {}),
        ("amqp://h?frame_max=8192", "amqp://h", {"max_frame_size": 8192}),
        ("amqp1://h?frame_max=8192", "amqp1://h", {"max_frame_size": 8192}),
        ("amqp://h?frame_max=0&channel_max=0&connection_timeout=0", "amqp://h", {}),
        ("amqps://h?verify=verify_peer&fail_if_no_peer_cert=true&depth=3", "amqps://h", {}),
        *(
            (
                f"{scheme}://h?cacertfile=/a&certfile=/b%20c&keyfile=/d&password=p"
                "&server_name_indication=n&customize_hostname_check=https",
                f"{scheme}://h",
                {"tls": Tls("/a", "/b c", "/d", key_password="p", server_name="n")},
            )
            for scheme in ("amqps", "amqp1s")
        ),
    ],
)
def test_a_pasted_url_means_what_its_own_client_takes_it_for(pasted, url, options):
    broker = Broker(pasted)
    assert broker == Broker(url, **options)
    assert dataclasses.replace(broker) == broker == pickle.loads(pickle.dumps(broker))


@pytest.mark.parametrize(
    ("url", "options", "complaint"),
    [
        ("tcp://h:1883", {}, "speaks: amqp://, mqtt://, amqp1://"),
        ("ssl://h:8883", {}, "speaks: amqps://, mqtts://, amqp1s://"),
        ("amqp+ssl://h", {}, "speaks: amqps://, amqp1s://"),
        ("amqp://a//;redis://b//", {}, "followed by a URL of an unknown scheme"),
        ("amqp://a;mqtt://b", {}, "Use one protocol"),
        ("amqp://a:1,b:2", {}, "failover="),
        ("amqp://a;amqp://b?heartbeat=1", {}, "Move them to the first URL"),
        ("amqp://a;amqp://b", {"failover": "c"}, "both in the URL and as an argument"),
        ("amqps://h?verify=verify_none", {}, "turn checking off.*cacertfile=PATH"),
        ("amqp1s://h?server_name_indication=disable", {}, "turn checking off"),
        ("amqps://h?ssl_cert_reqs=CERT_NONE", {}, "always checks.*cacertfile=PATH"),
        ("amqps://h?no_verify_ssl=1", {}, "always checks"),
        ("amqps://h?ssl_ca_certs=/a", {}, "as cacertfile="),
        ("amqps://h?verify=maybe", {}, "verify_peer"),
        ("amqps://h?keyfile=/a", {}, "no client_cert"),
        ("amqps://h?cacertfile=/a", {"tls": Tls("/b")}, "both in the URL and as an argument"),
        ("amqps://h?password=x", {}, r"Broker\(url, password="),
        ("amqp://h?cacertfile=/a", {}, "is for TLS"),
        ("amqp://h?socket_timeout=5", {}, "connection_timeout=, in milliseconds"),
        ("amqp://h?connection_attempts=3", {}, "Remove it"),
        ("amqp://h?connection_timeout=5s", {}, "whole number of milliseconds"),
        ("amqp://h?channel_max=65536", {}, "from 0 to 65535"),
        ("amqp://h?channel_max=1&channel_max=2", {}, "twice"),
        ("amqp://h?frame_max=8192&max_frame_size=9000", {}, "twice"),
        ("amqp://h?frame_max=4096", {}, "frame_max under 8192"),
        ("amqp://h?auth_mechanism=crdemo", {}, "plain, amqplain, external"),
        ("amqp://h?chanel_max=1", {}, "Did you mean 'channel_max'"),
        ("mqtt://h?token=1", {}, "unknown option 'token'"),
        ("ws://h?token=1&heartbeat=soon", {}, "heartbeat must be"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_the_fix(url, options, complaint):
    with pytest.raises(ConfigError, match=complaint) as caught:
        Broker(url, **options)
    assert len(caught.value.problems) == 1


@pytest.mark.parametrize("scheme", ["amqp", "amqp1"])
def test_connection_timeout_counts_milliseconds(scheme):
    assert Dialer(Broker(f"{scheme}://h?connection_timeout=30000")).timeout == 30


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("ws://h?token=1", "ws://h?token=2"),
        ("ws://h;ws://b?token=1", "ws://h;ws://b?token=2"),
        ("amqp://h?channel_max=9", "amqp://h"),
        ("amqp://h?connection_timeout=900", "amqp://h"),
        ("amqp://h?auth_mechanism=external", "amqp://h"),
    ],
)
def test_a_change_in_the_query_makes_a_different_broker(one, other):
    assert Broker(one) != Broker(other)


@pytest.mark.parametrize(
    "url",
    [
        "wss://h/mqtt?token=hunter&hunter&password=hunter",
        "wss://h?hunter=1;wss://b?token=hunter",
        "wss://h:0?hunter=1&heartbeat=x",
        "wsss://h?hunter",
        "amqps://h?certfile=/a&password=hunter",
        "amqps://h?certfile=/a&password=hunter&password=hunter",
        "amqp://u:hunter@a;amqp://u:hunter@b",
    ],
)
def test_no_secret_in_a_query_or_a_later_url_shows(url):
    assert "hunter" not in shown(url)


@settings(max_examples=500, deadline=None)
@given(st.lists(st.sampled_from([*";,/?'", "://", "hunter"]), max_size=5).map("".join))
def test_no_part_of_a_password_is_taken_for_a_second_url(password):
    assert "hunter" not in shown(f"amqp://u:{password}@a;amqp://u:{password}@b")
