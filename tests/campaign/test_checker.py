"""The checker, on histories that are made up. An entry's time is its place in the history."""

import pytest

from tests.campaign import history, order, usage
from tests.campaign.checker import EMPTY_TICKS, Checker

SOURCE = "publisher.1"


def judged(*entries):
    checker = Checker()
    for time, (kind, *fields) in enumerate(entries):
        if kind == "called":
            fields[-1] += time
        checker.take(SOURCE if kind == "safe" else "keyed.1", [kind, time, *fields])
    checker.conclude()
    return checker


def verdict(*entries):
    return set(judged(*entries).violations)


def call(n, outcome="handled", *, again=False, took=0.1, stream="keyed"):
    return "called", stream, SOURCE, n, outcome, again, 1, -took


def sent(connection, *numbers):
    return "sent", connection, [(SOURCE, n) for n in numbers]


def test_a_safe_event_must_be_handled_or_dead_lettered():
    safe = "safe", {"keyed": [0, 1]}
    assert verdict(safe, call(0), call(1, "rejected")) == {"lost"}
    assert not verdict(call(0), safe, ("dead", "keyed", SOURCE, 1, "failed"))


def test_events_may_repeat_and_keys_may_pass_each_other():
    assert not verdict(call(1), call(0), call(8), call(0), call(8), call(9))


@pytest.mark.parametrize(
    "entries",
    [
        pytest.param([sent(1, 0, 8), call(8), call(0)], id="by the subscription"),
        pytest.param([sent(1, 8, 0), call(8), call(0)], id="by the publisher"),
        pytest.param([sent(1, 0, 8), call(0, "failed"), call(8), call(0)], id="in a retry"),
        pytest.param([sent(1, 0, 8), call(8), call(0, "rejected")], id="before a reject"),
        pytest.param(
            [sent(1, 0, 8), call(8), ("closed", 1), sent(2, 0), call(0, again=True)],
            id="before a cut",
        ),
        pytest.param(
            [sent(1, 0, 8), ("closed", 1), sent(2, 0, 8), call(8), call(0, again=True)],
            id="after a cut",
        ),
        pytest.param(
            [sent(1, 0, 8), sent(1, 8, 0), call(8), call(0, again=True)], id="by giving back"
        ),
        pytest.param(
            [sent(1, 1), sent(2, 8, 0), call(8), call(0)], id="while another event is held"
        ),
        pytest.param([call(8, stream="mqtt"), call(0, again=True, stream="mqtt")], id="on MQTT"),
    ],
)
def test_an_event_must_not_be_overtaken(entries):
    assert verdict(("fault", "cut", "keyed"), *entries) == {"order"}


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ([sent(1, 0), sent(2, 8), call(8), ("closed", 1), sent(2, 0), call(0)], order.HELD),
        ([sent(1, 0, 8), ("closed", 1), sent(2, 8, 0), call(8), call(0)], order.REQUEUED),
        ([sent(2, 8, 0), call(8), call(0), call(0, again=True)], order.REQUEUED),
    ],
)
def test_an_event_may_be_overtaken_if_a_lost_connection_had_it(entries, cause):
    checker = judged(*entries)
    assert (checker.violations, checker.order.excused) == ({}, {cause: 1})


@pytest.mark.parametrize(("closer", "found"), [("keyed", {"order"}), (None, set())])
def test_a_clean_stop_excuses_nothing_unless_its_link_was_cut(closer, found):
    stop = ("stopping", "keyed.1"), ("closed", 1, closer)
    assert verdict(sent(1, 0, 8), *stop, sent(2, 8, 0), call(8), call(0, again=True)) == found


@pytest.mark.parametrize(("again", "found"), [((16, 0, 8), set()), ((16, 8, 0), {"order"})])
def test_after_a_clean_stop_only_what_follows_a_lost_connections_events_was_on_it(again, found):
    def on(connection, *numbers):
        return "sent", connection, [(SOURCE, n) for n in numbers], "quorum"

    calls = [(kind, "quorum", *rest) for kind, _, *rest in (call(n, again=True) for n in again)]
    stop = ("stopping", "quorum.1"), ("closed", 1, "quorum")
    assert verdict(on(1, 0, 8, 16), *stop, on(2, 0), ("closed", 2), on(3, *again), *calls) == found


def test_an_event_that_kills_its_process_must_end_as_crashed_and_no_other_may():
    def dead(n, reason):
        return "dead", "keyed", SOURCE, n, reason

    fatal = "fatal", "keyed", SOURCE, 0
    assert not verdict(fatal, fatal, dead(0, "crashed"), dead(0, "crashed"))
    assert verdict(fatal) == {"crash loop"}
    assert verdict(fatal, dead(0, "failed")) == {"crash loop"}
    assert verdict(fatal, ("spared", "keyed", SOURCE, 0, 8), call(0)) == {"crash loop"}
    assert verdict(fatal, dead(0, "crashed"), dead(1, "crashed")) == {"blamed"}


def test_calls_of_one_key_must_not_overlap():
    assert verdict(call(0), call(8, took=1.5)) == {"overlap"}
    assert verdict(call(0), call(0, took=1.5)) == {"overlap"}
    assert not verdict(call(0), call(1, took=1.5))


def test_a_call_may_end_but_not_begin_after_its_unsubscribe():
    assert verdict(("unsubscribed", 1), call(0)) == {"late call"}
    assert not verdict(("unsubscribed", 1), call(0, took=1.5))


@pytest.mark.parametrize(
    ("confirmed", "heard"),
    [(("beacon", "rabbit"), ("heard",)), (("safe", {"keyed": [0]}), call(0))],
    ids=["transient", "group"],
)
def test_a_bus_may_receive_nothing_only_if_it_says_so_or_nothing_is_sent(confirmed, heard):
    ready, unready = ("status", True, True, "ready"), ("status", False, True, "cut off")
    ticks = EMPTY_TICKS + 1
    assert verdict(*[confirmed, ready] * ticks, heard) == {"false readiness"}
    assert not verdict(*[confirmed, ready, heard] * ticks)
    assert not verdict(*[confirmed, unready] * ticks, *[ready] * ticks, heard)


@pytest.mark.parametrize(
    ("what", "growth"),
    [("resident", 15), ("heap", 4), ("objects", 2500), ("threads", 8), ("sockets", 2)],
)
def test_slow_growth_is_a_leak_and_a_passing_backlog_is_not(what, growth):
    def life(extra):
        usual = usage.Usage(40, 7, 150_000, 20, 6)
        for n in range(usage.SHORTEST_LIFE):
            yield "status", True, True, "ready"
            yield "usage", *usual._replace(**{what: getattr(usual, what) + extra(n)})

    assert verdict(*life(lambda n: growth * n // usage.SHORTEST_LIFE)) == {"leak"}
    assert not verdict(*life(lambda n: 10 * growth * (1100 < n < 1160)))


def test_kept_histories_are_read_again_in_order_of_time(tmp_path):
    for n, life in enumerate("abab"):
        history.record(tmp_path / f"{life}.history", "entry", n)
    with (tmp_path / "a.history").open("ab") as file:
        file.write(b'["torn by a ki')
    replayed = [(life, entry[2]) for life, entry in history.replay(tmp_path)]
    assert replayed == [("a", 0), ("b", 1), ("a", 2), ("b", 3)]
