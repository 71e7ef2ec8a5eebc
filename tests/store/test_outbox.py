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
