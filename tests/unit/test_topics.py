import enum
import itertools
import random
import sys

import pika
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eventbus._errors import ConfigError
from eventbus._topics import (
    UNFIT,
    Trie,
    covers,
    dotted,
    from_slashed,
    is_slashed,
    matches,
    parse_pattern,
    parse_topic,
    slashed,
    spelled,
)

thorough = settings(max_examples=400, deadline=None)

CODES = ["2E", "2F", "2A", "2B", "23", "0A", "C2%85", "EF%BF%BF"]
PIECES = [*"a./*%é $", "25", "%25", "%C2", "%85", "%2e", *CODES, *(f"%{code}" for code in CODES)]
mqtt_topics = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)
routing_keys = st.lists(
    st.sampled_from([*PIECES, *"+#\n\0\x85\uffff\ufdd0\U0010fffe"]) | st.characters(codec="utf-8"),
    max_size=8,
).map("".join)
patterns = st.lists(st.sampled_from(["a", "b", "", "*", "#"]), max_size=5).map(".".join)
topics = st.lists(st.sampled_from(["a", "b", "", "*", "#"]), max_size=6).map(".".join)


@pytest.mark.parametrize(
    ("mqtt", "key"),
    [
        ("orders/created", "orders.created"),
        ("devices/10.0.0.1/up", "devices.10%2E0%2E0%2E1.up"),
        ("/home/door", ".home.door"),
        ("a%2Fb/c", "a/b.c"),
        ("a%2Eb/c", "a%252Eb.c"),
        ("a%252Fb/c", "a%2Fb.c"),
        ("100%/caf%C3%A9%20x", "100%.caf%C3%A9%20x"),
        ("phone/%2B49", "phone.+49"),
    ],
)
def test_both_spellings_name_the_same_topic(mqtt, key):
    assert parse_topic(mqtt) == dotted(mqtt) == from_slashed(mqtt) == key
    assert slashed(key) == mqtt


@thorough
@given(routing_keys)
def test_any_routing_key_becomes_a_valid_mqtt_topic_and_returns(key):
    topic = slashed(key)
    assert from_slashed(topic) == key
    assert topic.count("/") == key.count(".")
    assert not UNFIT.search(topic) and not {"+", "#"} & set(topic)


@thorough
@given(mqtt_topics)
def test_any_mqtt_topic_becomes_a_routing_key_and_returns(topic):
    assert slashed(from_slashed(topic)) == topic


@thorough
@given(routing_keys.filter(bool), st.booleans())
def test_the_topic_that_an_event_shows_can_be_published(key, slash):
    shown = spelled(key, slash)
    assert dotted(shown) == key
    if "*" not in shown:
        assert parse_topic(shown) == key
    else:
        assert "%2A" in key


@pytest.mark.parametrize(
    ("key", "slash", "shown"),
    [
        ("a.b", False, "a.b"),
        ("a.b", True, "a/b"),
        ("a.1%2E2", False, "a.1%2E2"),
        ("a.1%2E2", True, "a/1.2"),
        (".home.door", False, "/home/door"),
        ("1%2E2", True, "1%2E2"),
        ("a/b", False, "a%2Fb"),
        ("a.*", False, "a/%2A"),
        ("a.%2A", True, "a.%2A"),
        ("c++", True, "c++"),
        ("", False, ""),
    ],
)
def test_an_event_shows_its_patterns_spelling_if_that_can_name_the_topic(key, slash, shown):
    assert spelled(key, slash) == shown


@pytest.mark.parametrize(
    ("text", "key", "mqtt"),
    [
        ("a.*.#", "a.*.#", "a/+/#"),
        ("a/+/1.2/#", "a.*.1%2E2.#", "a/+/1.2/#"),
        ("+", "*", "+"),
        ("#", "#", "#"),
        ("/+", ".*", "/+"),
        ("c++.*", "c++.*", "c%2B%2B/+"),
    ],
)
def test_patterns_have_both_spellings(text, key, mqtt):
    assert parse_pattern(text) == dotted(text) == key
    assert slashed(key, pattern=True) == mqtt
    assert is_slashed(text) == (text == mqtt != "#")


@pytest.mark.parametrize(
    ("parse", "text", "complaint"),
    [
        (parse_topic, b"a", "topic must be a str .* not bytes"),
        (parse_pattern, None, "pattern must be a str"),
        (parse_topic, "", "empty"),
        (parse_topic, "é" * 128, "255 bytes"),
        (parse_topic, "a/" + "." * 85, "255 bytes"),
        pytest.param(parse_topic, "a" * 10**6, "255 bytes", id="huge"),
        (parse_topic, "a\nb", "control character"),
        (parse_pattern, "a.\ud800", "not text"),
        (parse_topic, "a.*", "wildcard"),
        (parse_topic, "a/+", "wildcard"),
        (parse_topic, "a.+", "wildcard"),
        (parse_topic, "a#", "wildcard"),
        (parse_pattern, "orders*", "whole word"),
        (parse_pattern, "a/b+", "whole word"),
        (parse_pattern, "a/b.#", "whole word"),
        (parse_pattern, "a/*", r"write '\+'"),
        (parse_pattern, "a.+", r"write '\*'"),
        (parse_pattern, "a/%23", "take for a wildcard"),
        (parse_pattern, "%2A", "take for a wildcard"),
        (parse_topic, "a..b", "empty word"),
        (parse_pattern, "a.", "empty word"),
    ],
)
def test_a_bad_topic_or_pattern_is_refused_with_the_reason(parse, text, complaint):
    with pytest.raises(ConfigError, match=complaint) as caught:
        parse(text)
    assert len(str(caught.value).encode()) < 300


def test_the_longest_topic_is_accepted():
    assert parse_topic("a" * 255) == "a" * 255


def test_an_enums_member_gives_plain_text():
    name = parse_topic(enum.Enum("Topic", {"CREATED": "orders.created"}, type=str).CREATED)
    assert type(name) is str and name == "orders.created"


@thorough
@given(st.lists(patterns, max_size=8), st.lists(patterns, max_size=4), topics)
def test_a_trie_finds_what_matches(added, removed, topic):
    trie = Trie()
    for pattern in added:
        trie.add(pattern, pattern)
    for pattern in removed:
        trie.remove(pattern, pattern)
    assert trie.match(topic) == {p for p in set(added) - set(removed) if matches(p, topic)}
    for pattern in added:
        trie.remove(pattern, pattern)
    assert not trie


def test_removing_one_value_keeps_the_others_of_its_pattern():
    trie = Trie()
    trie.add("a.*", 1)
    trie.add("a.*", 2)
    trie.match("a.b").clear()
    trie.remove("a.*", 1)
    assert trie.match("a.b") == {2}


def test_unrelated_patterns_cost_nothing():
    def calls(unrelated):
        trie, made = Trie(), []
        trie.add("orders.*", "wanted")
        for number in range(unrelated):
            trie.add(f"other{number}.#", number)
            trie.add(f"orders.other{number}", number)
        sys.setprofile(lambda *event: made.append(None))
        found = trie.match("orders.created")
        sys.setprofile(None)
        assert found == {"wanted"}
        return len(made)

    assert calls(10_000) < 2 * calls(10)


@pytest.mark.timeout(20)
def test_many_wildcards_take_no_exponential_time():
    pattern, topic = "#.a." * 60 + "b", "a." * 126 + "c"
    trie = Trie()
    trie.add(pattern, 1)
    assert not trie.match(topic)
    assert not matches(pattern, topic)
    assert not covers("#.a." + "*." * 100 + "b", "#.a." * 60 + "c")


def sequences(words, longest):
    sizes = range(1, longest + 1)
    return [".".join(some) for size in sizes for some in itertools.product(words, repeat=size)]


def test_covers_is_exact_for_all_short_patterns():
    keys = ["", *sequences("abc", 5)]
    matched = {p: {key for key in keys if matches(p, key)} for p in sequences("ab*#", 3)}
    for outer, inner in itertools.product(matched, repeat=2):
        assert covers(outer, inner) == (matched[inner] <= matched[outer]), (outer, inner)


def test_routing_is_the_same_as_rabbitmqs(amqp_url):
    chance = random.Random(7)

    def generate(words, count):
        drawn = (chance.choices(words, k=chance.randint(3, 6)) for _ in range(count))
        return {*sequences(words, 2), *map(".".join, drawn)}

    # Later versions of RabbitMQ refuse more than two `#` in a binding.
    wanted = sorted(p for p in generate(["a", "b", "", "*", "#"], 60) if p.count("#") <= 2)
    keys = sorted(generate(["a", "b", ""], 80) | {"*", "#", "a.*", "#.b", "A", "a/b"})
    trie, routed = Trie(), {key: set() for key in keys}

    def receive(channel, method, properties, body):
        if body:
            unfinished.remove(method.consumer_tag)
        else:
            routed[method.routing_key].add(wanted[int(method.consumer_tag)])

    with pika.BlockingConnection(pika.URLParameters(amqp_url)) as connection:
        channel = connection.channel()
        for number, pattern in enumerate(wanted):
            trie.add(pattern, pattern)
            channel.queue_declare(f"q{number}", exclusive=True)
            channel.queue_bind(f"q{number}", "amq.topic", routing_key=pattern)
            channel.basic_consume(f"q{number}", receive, auto_ack=True, consumer_tag=str(number))
        for key in keys:
            channel.basic_publish("amq.topic", key, b"")
        unfinished = {str(number) for number in range(len(wanted))}
        for number in unfinished:
            channel.basic_publish("", f"q{number}", b"end")
        while unfinished:
            connection.process_data_events(1)

    assert {key: trie.match(key) for key in keys} == routed
    assert {key: {p for p in wanted if matches(p, key)} for key in keys} == routed
