import ast
import dataclasses
import pickle
import subprocess
import sys
import traceback
from pathlib import Path
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actors.ports import Refusal
from eventbus._broker import SCHEMES, Broker, Scheme, Will, register
from eventbus._credentials import Secret, Tls
from eventbus._errors import ConfigError
from eventbus.testing import Features
from eventbus.transports import transport_for

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("url", "endpoint"),
    [
        ("amqp://h", ("h", 5672, "", False, "amqp://h:5672")),
        (" AMQPS://u:p@H/%2F\n", ("h", 5671, "/", True, "amqps://h:5671/%2F")),
        ("amqp://[::1]:1/a%20b", ("::1", 1, "a b", False, "amqp://[::1]:1/a%20b")),
        ("mqtt://h/", ("h", 1883, "", False, "mqtt://h:1883")),
        ("mqtts://my_host", ("my_host", 8883, "", True, "mqtts://my_host:8883")),
        ("ws://h/a/b", ("h", 80, "a/b", False, "ws://h:80/a/b")),
        ("wss://h", ("h", 443, "", True, "wss://h:443")),
        ("amqp1://h", ("h", 5672, "", False, "amqp1://h:5672")),
        ("amqp1s://h", ("h", 5671, "", True, "amqp1s://h:5671")),
    ],
)
def test_a_url_gives_its_endpoint(url, endpoint):
    broker = Broker(url)
    assert broker._endpoints == (endpoint,)
    assert broker._label == endpoint[-1]


def test_options_in_the_query_mean_the_same_as_arguments():
    short = Broker("amqp://u:p@h?heartbeat=2&queue_type=quorum&failover=b,c:1")
    full = Broker(
        "amqp://h:5672/",
        username="u",
        password="p",
        heartbeat=2.0,
        queue_type="quorum",
        failover=["amqp://b", "c:1"],
    )
    assert short == full
    assert hash(short) == hash(full)
    assert (short.heartbeat, short.queue_type) == (2, "quorum")


@pytest.mark.parametrize(
    "change",
    [
        {"url": "mqtts://other"},
        {"password": "other"},
        {"password": Secret.env("OTHER")},
        {"failover": "mqtts://u:other@b"},
        {"tls": Tls("ca.pem")},
        {"will": Will("gone", {"a": 2})},
        {"mqtt_version": "3.1.1"},
    ],
)
def test_any_change_makes_a_different_broker(change):
    broker = Broker(
        "mqtts://h", password="p", failover="mqtts://u:p@b", will=Will("gone", {"a": 1})
    )
    assert dataclasses.replace(broker) == broker
    assert dataclasses.replace(broker, **change) != broker


def test_a_broker_is_frozen_and_picklable():
    broker = Broker(
        "mqtts://u@h?heartbeat=3",
        password=Secret.env("X"),
        tls=Tls(Secret.file("ca.pem")),
        will=Will("a/b", {"up": False}),
    )
    assert {pickle.loads(pickle.dumps(broker))} == {broker}
    with pytest.raises(AttributeError):
        broker.heartbeat = 1


def test_failover_hosts_take_what_they_leave_out():
    broker = Broker("amqp://u:p@a/v", failover=["b:1", "amqps://x:y@c/w"])
    assert [e.label for e in broker._endpoints[1:]] == ["amqp://b:1/v", "amqps://c:5671/w"]
    assert list(map(broker._credentials, broker._endpoints)) == [("u", "p"), ("u", "p"), ("x", "y")]


def test_credentials_are_read_anew_and_a_missing_one_is_a_refusal(monkeypatch):
    broker = Broker("amqp://u@h", password=Secret.env("BUS_TEST_PASSWORD"))
    with pytest.raises(Refusal, match=r"No password.*BUS_TEST_PASSWORD"):
        broker._credentials(broker._endpoints[0])
    for password in ("old", "new"):
        monkeypatch.setenv("BUS_TEST_PASSWORD", password)
        assert broker._credentials(broker._endpoints[0]) == ("u", password)


@given(st.text(st.characters(codec="utf-8"), min_size=1))
def test_any_percent_encoded_password_is_read(password):
    broker = Broker(f"amqp://u:{quote(password, safe='')}@h")
    assert broker._credentials(broker._endpoints[0]) == ("u", password)


@pytest.mark.parametrize(
    ("url", "options", "complaint"),
    [
        (None, {}, "must be a str"),
        ("localhost:5672", {}, "no scheme"),
        ("ampq://h", {}, "Did you mean 'amqp'"),
        ("amqp://", {}, "no valid host"),
        ("amqp://a,b", {}, "failover="),
        ("amqp://a..b", {}, "no valid host"),
        ("amqp://h:65536", {}, "no valid port"),
        ("amqp://h?hartbeat=2", {}, "Did you mean 'heartbeat'"),
        ("amqp://h?heartbeat=soon", {}, "heartbeat must be a whole number"),
        ("amqp://h?heartbeat=1&heartbeat=2", {}, "twice"),
        ("amqp://h?heartbeat=1", {"heartbeat": 2}, "both in the URL and as an argument"),
        ("amqp://h", {"heartbeat": -1}, "heartbeat must"),
        ("amqp://h", {"heartbeat": True}, "heartbeat must"),
        ("amqp://h", {"max_size": None}, "max_size must"),
        ("amqp://h", {"max_frame_size": 4096}, "under 8192"),
        ("amqp://h", {"topology": "verfy"}, "Did you mean 'verify'"),
        ("amqp://h", {"exchange": ""}, "exchange must"),
        ("amqp://h", {"password": b"x"}, "a str or a Secret"),
        ("amqp://h", {"tls": Tls()}, "Use amqps://"),
        ("amqps://h", {"tls": Tls(), "failover": ["amqp://b"]}, "not encrypted"),
        ("amqps://h", {"tls": True}, "must be a Tls"),
        ("amqp://h", {"failover": ["b", "mqtt://c"]}, r"failover\[1\] is mqtt://"),
        ("amqp://h", {"failover": ["amqp://b?heartbeat=1"]}, "has options"),
        ("amqp://h", {"failover": 7}, "failover must be a list"),
        ("amqp://h", {"will": Will("a")}, "will has no meaning for amqp://"),
        ("amqp://h", {"client_id": "a"}, "client_id has no meaning"),
        ("amqp1://h", {"queue_type": "quorum"}, "queue_type has no meaning"),
        ("mqtt://h", {"exchange": "x"}, "exchange has no meaning"),
        ("mqtt://h/path", {}, "takes no path"),
    ],
)
def test_a_bad_broker_is_refused_with_the_fix(url, options, complaint):
    with pytest.raises(ConfigError, match=complaint) as caught:
        Broker(url, **options)
    assert len(caught.value.problems) == 1


def test_every_problem_is_listed_at_once():
    with pytest.raises(ConfigError) as caught:
        Broker("amqp://h:x?nope=1", topology="none", tls=Tls(), failover=["b:0"])
    assert len(caught.value.problems) == 5


SHAPES = ["amqp://u:{}@h", "u:{}@h", "ampq://u:{}@h", "amqp:/u:{}@h", "amqp://u:{}@h:x/v?y=1"]


def shown(*arguments, **options):
    try:
        broker = Broker(*arguments, **options)
    except ConfigError as error:
        return "".join(traceback.format_exception(error))
    return f"{broker} {broker!r} {broker._endpoints}"


@settings(max_examples=300, deadline=None)
@given(
    st.sampled_from(SHAPES),
    st.lists(st.sampled_from([*"/?#@:[]&=%\n 1", "://", "hunter"]), max_size=5).map("".join),
)
def test_no_part_of_a_password_shows_however_it_breaks_the_url(shape, password):
    url = shape.format(password)
    assert "hunter" not in shown(url) + shown("amqp://h", failover=[url])


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("amqp://u:hunter", {}),
        ("amqp://hunter@h", {}),
        ("amqp://h?password=hunter", {}),
        ("amqp://h?pasword=hunter", {}),
        (b"amqp://u:hunter@h", {}),
        ("amqp://h", {"password": "hunter"}),
        ("amqp://h", {"password": b"hunter"}),
        ("amqp://u:hunter1@h", {"password": "hunter2"}),
    ],
)
def test_a_misplaced_password_does_not_show(url, options):
    assert "hunter" not in shown(url, **options)


def test_a_will_is_encoded_like_an_event():
    will = Broker("mqtt://h", will=Will("status/edge", {"up": False}, retain=True))._will
    assert (will.topic, will.body, will.retain) == ("status.edge", b'{"up":false}', True)
    assert Broker("mqtt://h", will=Will("a", b"gone"))._will.body == b"gone"
    with pytest.raises(ConfigError) as caught:
        Will("a/#", object(), retain="yes")
    assert len(caught.value.problems) == 3


def test_describing_a_broker_loads_neither_ssl_nor_pydantic():
    code = (
        "import sys, eventbus as b; b.Broker('amqps://h', tls=b.Tls('ca.pem'));"
        "assert not {'ssl', 'pydantic'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


def test_errors_list_the_schemes_in_one_order():
    with pytest.raises(ConfigError, match=r"of: amqp, amqps, mqtt, mqtts, ws, wss, amqp1, amqp1s"):
        Broker("nope://h")
    with pytest.raises(ConfigError, match=r"only for amqp, amqps, amqp1, amqp1s\."):
        Broker("ws://h", exchange="x")


def test_registering_the_schemes_loads_none_of_their_transports():
    code = "import sys, eventbus; eventbus.Broker('amqp1://h'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60).split()
    folders = tuple(f"{scheme.create.__module__}." for scheme in SCHEMES.values())
    assert not [name for name in loaded if name.startswith(folders)]
    assert not {"kombu", "amqp", "paho", "proton"} & set(loaded)


@pytest.fixture
def pigeon():
    register(
        Scheme(
            name="pigeon",
            port=1,
            tls_name="pigeon+tls",
            tls_port=2,
            options=("client_id",),
            create=lambda broker, bus_name: (broker._label, bus_name),
            conformance=lambda broker, has_store: {"parking": has_store},
            problems=lambda broker, urls: ["Too far."] * (urls[0].host == "moon"),
        )
    )
    yield
    del SCHEMES["pigeon"], SCHEMES["pigeon+tls"]


def test_a_new_scheme_needs_nothing_but_its_registration(pigeon):
    broker = Broker("pigeon+tls://h", client_id="a")
    assert transport_for(broker, "shop") == ("pigeon+tls://h:2", "shop")
    assert Features.of(broker) == Features(parking=False)
    with pytest.raises(ConfigError, match=r"(?s)exchange has no.*Use pigeon\+tls://.*Too far"):
        Broker("pigeon://moon", exchange="x", tls=Tls())


def scheme_tests(source, names):
    """The lines that compare against one of these schemes, or keep a table by them."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Compare():
                operands = [node.left, *node.comparators]
            case ast.Call(func=ast.Attribute(attr="startswith" | "endswith")):
                operands = node.args
            case ast.MatchValue():
                operands = [node.value]
            case ast.Dict():
                operands = node.keys
            case ast.Tuple() | ast.List() | ast.Set():
                operands = node.elts
            case _:
                continue
        texts = [str(one.value) for one in operands if isinstance(one, ast.Constant)]
        if any(text.rstrip(":/") in names for text in texts):
            yield node.lineno


@pytest.mark.parametrize(
    "source",
    [
        "scheme == 'mqtt'",
        "'amqp' in scheme",
        "scheme in ('ws', 'wss')",
        "url.startswith('amqp1://')",
        "PORTS = {'amqps': 5671}",
        "match scheme:\n case 'mqtts': pass",
    ],
)
def test_the_search_for_schemes_finds_each_way_to_compare(source):
    assert list(scheme_tests(source, SCHEMES))


def test_only_its_own_transport_compares_against_a_scheme():
    found = []
    for path in (*ROOT.glob("eventbus/**/*.py"), *ROOT.glob("actors/**/*.py")):
        package = ".".join(path.relative_to(ROOT).parts[:3])
        foreign = {name for name, one in SCHEMES.items() if one.create.__module__ != package}
        if package.startswith("eventbus._transactions."):
            # There these words are the vendors of the application's own connections.
            foreign -= {name for name, one in SCHEMES.items() if one.has_transactions}
        found += [f"{path}:{line}" for line in scheme_tests(path.read_bytes(), foreign)]
    assert not found
