"""Where aedes and NATS differ from Mosquitto."""

import pytest

from eventbus import Bus, NotReady
from tests.mqtt.helpers import listen, send
from tests.mqtt.test_dead_letters import listed, make_dead_letters
from tests.support import Aedes, Nats, other_mqtt

SLOW_STORE = """
const stored = broker.persistence.outgoingStream.bind(broker.persistence)
const { Readable } = await import('node:stream')
broker.persistence.outgoingStream = (client) => Readable.from((async function * (packets) {
  for await (const packet of packets) {
    if (client.id.endsWith(':dead')) await new Promise((done) => setTimeout(done, 150))
    yield packet
  }
})(stored(client)))
"""


@pytest.mark.parametrize(("count", "script"), [(900, ""), (2, SLOW_STORE)], ids=["many", "slow"])
def test_aedes_shows_every_dead_letter_though_later_events_overtake_them(
    connect, launch, monkeypatch, count, script
):
    monkeypatch.setattr(other_mqtt, "_AEDES", other_mqtt._AEDES + script)
    bus = connect(launch(Aedes()).url, "3.1.1")
    make_dead_letters(bus, "a", "a", range(count), "g")
    for _ in range(2):
        assert listed(bus, "g") == list(range(count))
    assert bus.replay("g") == count
    assert listen(bus, "a", group="g").wait(count) == list(range(count))
    assert listed(bus, "g") == []


def test_nats_says_why_it_cannot_list_and_both_cures_work(connect, launch, tmp_path):
    url = launch(Nats()).url
    bus = connect(url, "3.1.1")
    make_dead_letters(bus, "a", "a", range(3), "g")
    for call in (bus.dead_letters, bus.replay, bus.discard):
        with pytest.raises(NotReady, match=r"Give the bus a store.*GLOBAL_DLQ"):
            call("g")
    assert listen(bus, "!!GLOBAL_DLQ").wait(3) == [0, 1, 2]
    stored = connect(url, "3.1.1", store=tmp_path / "bus.db")
    make_dead_letters(stored, "b", "b", range(3), "h")
    assert listed(stored, "h") == listed(stored, "h") == [0, 1, 2]


def test_a_wildcard_gets_none_of_the_dollar_topics_that_nats_sends_it(launch):
    with Bus(launch(Nats()).url) as bus:
        everything, asked = listen(bus, "#"), listen(bus, "$mine.*")
        send(bus, "$mine.a", [1], persist=False)
        send(bus, "plain", [2], persist=False)
        assert (everything.wait(1), asked.wait(1)) == ([2], [1])
