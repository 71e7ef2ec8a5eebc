"""What is refused before anything connects. No bus here is started."""

import pytest

from eventbus import Address, Bus, ConfigError, Connector, Forwarder, Group, Queue
from tests.bridges.conftest import east

URL = "mqtt://127.0.0.1:1"
RANGES = [Address("orders", pattern="orders.*"), Address("jobs", prefix="jobs")]
EAST = Connector("east", URL, RANGES)
JOBS = Queue("jobs")


@pytest.mark.parametrize(
    "address", ["east/orders.new", "east/orders/+", "east/jobs-2.#", Queue("east/jobs/high")]
)
def test_an_address_inside_a_pattern_or_a_prefix_is_allowed(address):
    assert Bus(connectors=[EAST]).subscribe(address, print).name


@pytest.mark.parametrize(
    "address", ["east/orders.#", "east/orders2.new", "east/#", "east/*.new", Queue("east/job")]
)
def test_an_address_outside_is_refused(address):
    with pytest.raises(ConfigError, match="outside the addresses of the connector 'east'"):
        Bus(connectors=[EAST]).subscribe(address, print)


def test_a_publish_outside_is_refused():
    with pytest.raises(ConfigError, match=r"pattern 'orders\.\*', prefix 'jobs'"):
        Bus(connectors=[EAST]).publish("east/orders.new.eu", 1)


def test_every_problem_is_listed_by_its_place():
    ranges = [Address("a"), Address("a", "x", "y"), Address("c", "x*"), Address("d", prefix="x.#")]
    with pytest.raises(ConfigError) as caught:
        Bus(
            connectors=[
                EAST,
                Connector("east", "http://u:hunter2@h", []),
                Connector("a/b", URL, ranges),
            ],
            forwarders=[
                Forwarder("f", "orders.#", "eas/orders.new", "up"),
                Forwarder("f", Group("g", "x"), "east/secret", "in"),
                Forwarder("g", Queue("east/jobs"), "east/a..b", "out"),
                Forwarder("h", Group("g", "x"), "east/orders.*", "out"),
                "ship",
            ],
        )
    expected = [
        ("connectors[1] (east)", "used twice"),
        ("connectors[1] (east)", "http"),
        ("connectors[1] (east)", "addresses must list"),
        ("connectors[2]", "letters, digits"),
        ("connectors[2].addresses[0] (a)", "neither"),
        ("connectors[2].addresses[1] (a)", "used twice"),
        ("connectors[2].addresses[1] (a)", "both"),
        ("connectors[2].addresses[2] (c)", "inside the word"),
        ("connectors[2].addresses[3] (d)", "no wildcard"),
        ("forwarders[0] (f)", "direction cannot be 'up'"),
        ("forwarders[0] (f)", "a Queue or a Group"),
        ("forwarders[0] (f)", "Did you mean 'east'"),
        ("forwarders[1] (f)", "used twice"),
        ("forwarders[1] (f)", "must be 'out'"),
        ("forwarders[1] (f)", "outside the addresses"),
        ("forwarders[2] (g)", "on the bus itself"),
        ("forwarders[2] (g)", "empty word"),
        ("forwarders[3] (h)", "keeps its topic"),
        ("forwarders[4]", "must be Forwarder"),
    ]
    problems = caught.value.problems
    assert len(problems) == len(expected), problems
    for problem, (place, words) in zip(problems, expected, strict=True):
        assert problem.startswith(f"{place}: ")
        assert words in problem
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("out", "back"),
    [
        (Queue("east/a"), Queue("east/a")),
        (Queue("east/a"), Queue("twin/a")),
        ("east/a.*", "east/#.b"),
    ],
)
def test_a_cycle_is_printed(out, back):
    forwarders = [Forwarder("go", JOBS, out, "out"), Forwarder("back", JOBS, back, "in")]
    with pytest.raises(ConfigError, match=r"cycle: go \(from jobs\) -> back \(from .*\) -> go"):
        Bus(connectors=[east(URL), east(URL, "twin")], forwarders=forwarders)


def test_a_connector_to_the_buss_own_broker_can_make_a_cycle():
    echo = Forwarder("echo", Group("g", "a.#"), "east/a.#", "out")
    with pytest.raises(ConfigError, match="cycle"):
        Bus(URL, connectors=[east(URL)], forwarders=[echo])


def test_both_directions_are_no_cycle_when_their_addresses_are_apart():
    forwarders = [
        Forwarder("go", JOBS, "east/a.*", "out"),
        Forwarder("back", JOBS, "east/b.#", "in"),
    ]
    bus = Bus(connectors=[east(URL)], forwarders=forwarders)
    assert set(bus.status().forwarders) == {"go", "back"}
