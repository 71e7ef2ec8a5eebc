import pytest

from eventbus import Bus, ConfigError, Group
from tests.operating.test_depth import BILLING, place
from tests.support import wait_until

__all__ = ["place"]


@pytest.mark.parametrize(
    "place", ["memory", "memory+store", "sqlite", "classic", "mqtt"], indirect=True
)
def test_a_pattern_stays_unbound_through_a_restart(place):
    bus, topics = Bus(**place), []
    with bus:
        bus.declare(BILLING)
        bus.unbind(BILLING, "refunds/+")
        with pytest.raises(LookupError, match="no group or queue named 'biling'"):
            bus.unbind("biling", "refunds.*")
    with bus:
        bus.wait_ready(30)
        for topic in ("refunds.made", "orders.created"):
            bus.publish(topic).wait(30)
        with bus.stream(Group("billing", "orders.#")) as events:
            topics.append(next(events).topic)
        assert (topics, bus.dead_letters("billing")) == (["orders.created"], [])


def test_a_store_forgets_the_pattern(tmp_path):
    with Bus(store=tmp_path / "events.db") as bus:
        bus.declare(BILLING)
    with Bus(store=tmp_path / "events.db") as bus:
        bus.unbind("billing", "refunds.*")
    with Bus(store=tmp_path / "events.db") as bus:
        assert bus.inspect("billing").patterns == ("orders.#",)


def test_a_member_unbinds_only_a_pattern_that_it_lacks():
    with Bus() as bus:
        bus.subscribe(BILLING, print).unsubscribe()
        bus.subscribe("orders.#", print, group="billing")
        with pytest.raises(ConfigError, match="would bind it again"):
            bus.unbind("billing", "orders.#")
        bus.unbind("billing", "refunds.*")
        assert bus.inspect("billing").patterns == ("orders.#",)


@pytest.mark.parametrize("pattern", [None, ["a"], "a..b", "$bus.#"])
def test_a_wrong_pattern_is_refused(pattern):
    with Bus() as bus, pytest.raises(ConfigError):
        bus.unbind("billing", pattern)


def test_mqtt_says_why_it_cannot(mqtt_url):
    with Bus(mqtt_url) as member, Bus(mqtt_url) as operator:
        member.subscribe(["a.*.c", "a.b.*", "d"], print, group="billing").wait_ready(30)
        wait_until(lambda: operator.inspect("billing").patterns == ("a.*.*", "d"))
        with pytest.raises(ConfigError, match=r"by the filter 'a/\+/\+'"):
            operator.unbind("billing", "a.b.*")
        with pytest.raises(ConfigError, match="Stop its members"):
            operator.unbind("billing", "d")
        assert member.status().ready
