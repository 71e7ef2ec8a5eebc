"""A released member and a current member work side by side, as in a rolling deploy."""

import itertools

import pytest

from tests.released.helpers import PATIENCE, Like, assert_includes
from tests.support import Mosquitto, wait_until

BILLING = "group:billing"
PROPERTIES = {"headers": {"shop": "north", "count": 3}, "correlation_id": "cart"}

ACL = """\
topic readwrite orders/#
topic readwrite prices/#
topic readwrite $eventbus/#
topic readwrite eventbus-queue/#
"""


@pytest.fixture(params=["rabbitmq", "mosquitto"])
def url(request, launch):
    if request.param == "rabbitmq":
        return request.getfixturevalue("vhost4").url
    return launch(Mosquitto(acl=ACL)).url


@pytest.fixture(params=["released first", "current first"])
def members(request, url, released, current):
    """Both versions, started, in the order in which they join."""
    pair = (released, current) if request.param == "released first" else (current, released)
    for number, member in enumerate(pair):
        options = {"client_id": f"worker-{number}"} if url.startswith("mqtt") else {}
        member.start([url], **options)
    return pair


def calls_with(id, *members):
    return [call for member in members for call in member.calls() if call["id"] == id]


def test_members_share_events_dead_letters_and_requests(members):
    first, second = members
    first.subscribe(BILLING)

    first.publish("orders.created", "reject", id="rejected", **PROPERTIES)
    (letter,) = wait_until(lambda: second.dead_letters(BILLING), PATIENCE)
    event = {"id": "rejected", "topic": "orders.created", "data": "reject", **PROPERTIES}
    cause = {"group": "billing", "reason": "rejected", "error": Like(".*not wanted.*")}
    assert_includes(letter, event | cause | {"attempts": 1})
    first.fix()
    assert second.replay(BILLING) == 1
    wait_until(lambda: len(first.calls()) == 2, PATIENCE, first.calls)
    assert_includes(first.calls()[1], event | {"attempt": 1})

    second.subscribe(BILLING)
    numbers = range(20)
    for number, publisher in zip(numbers, itertools.cycle(members)):
        publisher.publish("orders.created", number, id="shared")
    wait_until(lambda: len(calls_with("shared", *members)) >= len(numbers), PATIENCE)
    assert sorted(call["data"] for call in calls_with("shared", *members)) == list(numbers)
    assert calls_with("shared", first) and calls_with("shared", second)

    first.serve_quotes()
    assert second.request("prices.quote", 21) == 42
    assert second.request("prices.quote", None) == Like("RemoteError: .*TypeError.*")

    for member in members:  # Neither has taken the other's session or queue away.
        status = member.status()
        assert status["ready"], status
        assert {part["counters"]["reconnects"] for part in status["connections"].values()} == {0}


@pytest.mark.parametrize("url", ["rabbitmq"], indirect=True)
def test_a_retry_keeps_its_count_from_one_member_to_the_other(members):
    """On MQTT a retry never leaves its member."""
    first, second = members
    first.subscribe(BILLING)
    first.publish("orders.created", "fail and pause", id="retried", **PROPERTIES)
    wait_until(lambda: first.status()["subscriptions"]["billing"]["counters"]["retried"], PATIENCE)
    first.unsubscribe(BILLING)
    second.subscribe(BILLING)

    (letter,) = wait_until(lambda: first.dead_letters(BILLING), PATIENCE)
    event = {"id": "retried", "topic": "orders.created", **PROPERTIES}
    assert_includes(letter, event | {"reason": "failed", "attempts": 2})
    for attempt, member in enumerate(members, 1):
        (call,) = member.calls()
        assert_includes(call, event | {"attempt": attempt})


def test_a_forwarder_has_the_same_name_in_paths(vhost4, channel, released, current):
    """Otherwise it would not recognise an event that has passed its twin of the other version."""
    channel.queue_declare("jobs", durable=True)
    paths = []
    for member in (released, current):
        member.start(east=vhost4.url)
        member.forward()
        member.publish("queue:outgoing", 7)
        properties = wait_until(lambda: channel.basic_get("jobs", auto_ack=True)[1], PATIENCE)
        paths.append(properties.headers["eventbus-path"])
    assert paths[0] == paths[1]
