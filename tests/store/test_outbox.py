"""What a broker refuses after the store has called it safe."""

import pytest

from eventbus import Bus, Refused
from tests.support import wait_until

TOPIC = "devices/a%2Fb/up"


def test_a_late_refusal_is_a_dead_letter_until_a_replay_gets_through(mqtt_url, proxy, tmp_path):
    link, store, got = proxy(mqtt_url), tmp_path / "events.db", []
    link.refuse()
    with Bus(link.url, store=store) as bus:
        bus.publish(TOPIC, 1, mandatory=True, headers={"by": "me"}).wait(30)
        link.accept()
        (letter,) = wait_until(lambda: bus.dead_letters("$outbox"), 30)
        assert (letter.event.topic, letter.event.data, letter.reason) == (TOPIC, 1, "refused")
        with pytest.raises(Refused, match="sent 0 and left 1 dead letter:"):
            bus.replay("$outbox")
    with Bus(mqtt_url, store=store) as bus:
        bus.subscribe("devices/#", got.append).wait_ready(30)
        assert bus.replay("$outbox") == 1
        assert bus.dead_letters("$outbox") == []
        bus.wait_idle(30)
    assert [(event.topic, event.headers, event.attempt) for event in got] == [
        (TOPIC, {"by": "me"}, 1)
    ]


def test_a_replay_keeps_the_letter_for_a_broker_that_the_bus_has_no_more(mqtt_url, proxy, tmp_path):
    links, store = [proxy(mqtt_url), proxy(mqtt_url)], tmp_path / "events.db"
    for link in links:
        link.refuse()
    with Bus([link.url for link in links], store=store) as bus:
        bus.publish(TOPIC, 1, mandatory=True).wait(30)
        for link in links:
            link.accept()
        wait_until(lambda: len(bus.dead_letters("$outbox")) == 2, 30)
    with Bus(mqtt_url, store=store) as bus:
        bus.subscribe("devices/#", lambda _: None).wait_ready(30)
        with pytest.raises(Refused, match=r"sent 1 and left 2 dead letters: .* no longer has"):
            bus.replay("$outbox")
        assert len(bus.dead_letters("$outbox")) == 2
