"""Topics and patterns."""

from __future__ import annotations

from eventbus import Bus
from eventbus.testing.conformance._base import ConformanceBase
from eventbus.testing.conformance._rig import PATIENCE, Inbox, Rig, until

_TOPICS = ("a", "a.b", "a.z", "a.b.z", "a.b.c.z", "b.z", "A.b")
_MATCHES = {
    "a.b": ["a.b"],
    "*": ["a"],
    "a.*": ["a.b", "a.z"],
    "*.z": ["a.z", "b.z"],
    "a.#": ["a", "a.b", "a.z", "a.b.z", "a.b.c.z"],
    "a.#.z": ["a.z", "a.b.z", "a.b.c.z"],
    "#.z": ["a.z", "a.b.z", "a.b.c.z", "b.z"],
    "#.b.#": ["a.b", "a.b.z", "a.b.c.z", "b.z", "A.b"],
    "*.*.#": ["a.b", "a.z", "a.b.z", "a.b.c.z", "b.z", "A.b"],
    "#": list(_TOPICS),
}


def _listen(bus: Bus, address: str | list[str]) -> Inbox:
    bus.subscribe(address, inbox := Inbox())
    return inbox


class TopicTests(ConformanceBase):
    def test_a_star_is_one_word_and_a_hash_is_any_number_anywhere(self, rig: Rig, bus: Bus) -> None:
        inboxes = {pattern: _listen(bus, rig.topic(pattern)) for pattern in _MATCHES}
        for topic in _TOPICS:
            bus.publish(rig.topic(topic), topic)
        for pattern, inbox in inboxes.items():
            inbox.wait(len(_MATCHES[pattern]))
        bus.wait_idle(PATIENCE)
        assert {pattern: inbox.data for pattern, inbox in inboxes.items()} == _MATCHES

    def test_every_transient_subscription_gets_its_own_copy(self, rig: Rig, bus: Bus) -> None:
        topic = rig.topic("orders")
        first, second = _listen(bus, topic), _listen(bus, topic)
        bus.publish(topic, {"items": []})
        first.first().data["items"].append("mine")
        assert second.wait() == [{"items": []}]

    def test_both_spellings_name_one_topic_shown_as_the_pattern_is(
        self, rig: Rig, bus: Bus
    ) -> None:
        dots, slashes = _listen(bus, rig.topic("*.temp")), _listen(bus, rig.topic("+/temp"))
        bus.publish(rig.topic("hall.temp"), 1)
        bus.publish(rig.topic("roof/temp"), 2)
        assert dots.wait(2) == slashes.wait(2) == [1, 2]
        assert [e.topic for e in dots.events] == [rig.topic("hall.temp"), rig.topic("roof.temp")]
        assert [e.topic for e in slashes.events] == [rig.topic("hall/temp"), rig.topic("roof/temp")]

    def test_odd_words_survive_both_spellings_and_the_way_back(self, rig: Rig, bus: Bus) -> None:
        words = ["", "küche 1", "50%2E", *["10.0.0.1"] * rig.features.dots_in_words]
        topics = [rig.topic(f"{word}/up") for word in words]
        slashes, dots = _listen(bus, rig.topic("+/up")), _listen(bus, rig.topic("*.up"))
        for topic in topics:
            bus.publish(topic)
        dots.wait(len(topics))
        for event in dots.events[:]:
            bus.publish(event.topic)
        slashes.wait(2 * len(topics))
        assert [event.topic for event in slashes.events] == topics * 2

    def test_the_first_word_may_be_empty(self, rig: Rig, bus: Bus) -> None:
        inbox = _listen(bus, "/" + rig.topic("home/+"))
        bus.publish(rig.topic("home/door"), "without")
        bus.publish("/" + rig.topic("home/door"), "with")
        assert (inbox.first().topic, inbox.data) == ("/" + rig.topic("home/door"), ["with"])

    def test_a_list_of_patterns_that_overlap_gives_each_event_once(
        self, rig: Rig, bus: Bus
    ) -> None:
        inbox = _listen(bus, [rig.topic("a.*"), rig.topic("*.b"), rig.topic("c")])
        for topic in ("a.b", "x.y", "a.x", "x.b", "c"):
            bus.publish(rig.topic(topic), topic)
        assert inbox.wait(4) == ["a.b", "a.x", "x.b", "c"]

    def test_changes_of_state_are_events_that_a_hash_does_not_match(self, rig: Rig) -> None:
        rig.need("topics", "wildcards")
        bus = rig.new_bus()
        changes, everything = _listen(bus, "$bus.#"), _listen(bus, "#")
        bus.start()
        bus.wait_ready(PATIENCE)
        later = bus.subscribe(rig.topic("orders"), print)
        wanted = ("$bus.subscription.up", later.name)
        until(lambda: wanted in [(e.topic, e.data["name"]) for e in changes.events[:]])
        bus.publish(rig.topic("end"), rig.word)
        until(lambda: rig.word in everything.data)
        assert not [event for event in everything.events if event.topic.startswith("$")]
