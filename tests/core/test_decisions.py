"""Properties of the small state machines: the backlog, acks, pace and policy."""

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from actors.channel import AckFolder
from actors.model import NOWHERE, TOPIC, Delivery, Message, Outgoing, Row, ToReply
from actors.plan import Policy
from actors.promise import Promise
from actors.publisher.backlog import WINDOW, Backlog
from actors.store import QueueStatistics
from actors.subscription.flow_control import FlowControl, Held, largest_window
from actors.supervision import Backoff

quick = settings(deadline=None, suppress_health_check=list(HealthCheck))


def event(n, *, persist=True, spool=False):
    return Outgoing(TOPIC, Message("t", b"", id=str(n), persist=persist), Promise(), spool=spool)


@quick
@given(
    steps=st.lists(
        st.sampled_from(["keep", "keep", "fling", "commit", "fetch", "send", "answer", "cut"]),
        min_size=10,
        max_size=60,
    ),
    stored=st.booleans(),
    cache=st.integers(1, 4),
)
def test_the_backlog_confirms_each_event_once_and_in_order(steps, stored, cache):
    backlog, stored_queue = Backlog(QueueStatistics(), cache), {}
    accepted, committing, flying, confirmed, lost, flung = [], [], [], [], [], []

    def step(name):
        if name in ("keep", "fling"):
            one = event(len(accepted) + 1, persist=name == "keep", spool=stored and name == "keep")
            accepted.extend(backlog.accept([one], commit=stored))
            committing.extend([(accepted[-1], one)] * stored)
        elif name == "commit" and committing:
            seq, one = committing.pop(0)
            if one.spool:
                stored_queue[seq] = Row(seq, one.message, TOPIC)
            backlog.committed(saved=True, keep_mandatory=False)
        elif name == "fetch" and (gap := backlog.gap()):
            backlog.fetched(
                gap, [r for s, r in stored_queue.items() if gap.after < s <= gap.through][:2]
            )
        elif name == "send":
            flying.extend(seqs := backlog.sendable())
            flung.extend(seq for seq in seqs if not backlog.entries[seq].message.persist)
        elif name == "answer" and flying:
            [entry], rows = backlog.finish([flying.pop(0)])
            confirmed.append(int(entry.message.id))
            for seq in rows:
                del stored_queue[seq]
        elif name == "cut":
            culprit, gone = backlog.rewind(blame=False)
            assert not culprit and set(gone) <= set(flung)
            backlog.finish(gone)
            lost.extend(gone)
            flying.clear()
        unanswered = set(accepted) - {*confirmed, *lost}
        assert len(backlog.entries) + backlog.spilled == len(unanswered)
        assert backlog.oldest() <= min(unanswered, default=backlog.next_seq)

    for name in steps + ["commit", "fetch", "send", "answer"] * (2 * len(steps)):
        step(name)
    assert confirmed == [seq for seq in accepted if seq not in lost]
    assert len(flung) == len(set(flung))
    assert not stored_queue and backlog.oldest() == backlog.next_seq


@quick
@given(count=st.integers(1, 20), poison=st.sets(st.integers(1, 20)))
def test_the_backlog_blames_only_the_events_that_end_the_channel(count, poison):
    backlog, blamed, confirmed = Backlog(QueueStatistics(), 10), [], []
    backlog.accept([event(n) for n in range(count)], commit=False)
    while seqs := backlog.sendable():
        if poison.isdisjoint(seqs):
            confirmed += seqs
        else:
            seqs, _ = backlog.rewind(blame=True)
            blamed += seqs
        backlog.finish(seqs)
    assert blamed == [seq for seq in range(1, count + 1) if seq in poison]
    assert confirmed == [seq for seq in range(1, count + 1) if seq not in poison]


def test_a_hold_stops_later_events_and_neither_earlier_ones_nor_copies():
    backlog = Backlog(QueueStatistics(), 10)
    backlog.accept([event(1)], commit=False)
    backlog.hold("feed", first=True)
    backlog.accept([event(n) for n in range(2 * WINDOW)], commit=False)
    backlog.accept([event(0)._replace(target=ToReply("r"))], commit=False)
    assert backlog.sendable() == [-1, 1]
    backlog.release("feed", for_good=False)
    assert backlog.sendable() == list(range(2, WINDOW))


@quick
@given(data=st.data(), count=st.integers(1, 25), ordered=st.booleans())
def test_the_broker_is_told_of_each_tag_what_was_decided(data, count, ordered):
    tags, arrived, decided, told = AckFolder(ordered=ordered), 0, {}, {}
    verbs = st.sampled_from(["ack", "reject"] + ["requeue"] * (not ordered))
    while len(decided) < count:
        arrived = data.draw(st.integers(min(arrived + 1, count), count))
        undecided = [tag for tag in range(1, arrived + 1) if tag not in decided]
        batch = data.draw(st.dictionaries(st.sampled_from(undecided), verbs, min_size=1))
        decided |= batch
        acks = tags.settle(
            *([tag for tag in batch if batch[tag] == v] for v in ("ack", "requeue", "reject"))
        )
        # RabbitMQ closes the channel over a tag that it does not have open.
        named = [*acks.requeues, *acks.rejects, *acks.singles, acks.through]
        assert told.keys().isdisjoint(named) and len(named) == len(set(named))
        told |= dict.fromkeys(acks.requeues, "requeue") | dict.fromkeys(acks.rejects, "reject")
        told |= {tag: "ack" for tag in range(1, acks.through + 1) if tag not in told}
        if ordered:
            first_open = min(set(range(1, count + 2)) - decided.keys())
            assert sorted(told) == list(range(1, first_open))
        else:
            told |= dict.fromkeys(acks.singles, "ack")
            assert told == decided


policies = st.builds(
    Policy,
    keyed=st.booleans(),
    batch=st.none() | st.integers(1, 500),
    rate=st.none() | st.floats(0.1, 1e5),
    prefetch=st.none() | st.integers(1, 5000),
    limit=st.none() | st.integers(1, 20_000),
    backoff=st.just(Backoff()),
)


@quick
@given(
    policy=policies,
    workers=st.integers(1, 64),
    calls=st.lists(st.tuples(st.floats(0, 100), st.integers(0, 5000)), min_size=1, max_size=8),
    ready=st.integers(1, 5000),
)
def test_the_window_feeds_every_worker_and_stays_in_bounds(policy, workers, calls, ready):
    flow_control = FlowControl(policy)
    flow_control.measure([Delivery(NOWHERE, 1, Message("a", b"small"))])
    for busy, resting in calls:
        flow_control.observe(1, busy)
        window = flow_control.window(workers, Held(resting))
        assert window >= (policy.prefetch or workers * (policy.batch or 1))
        assert window <= largest_window(policy._replace(limit=None) if resting else policy, workers)
        assert 1 <= flow_control.slice(ready, workers) <= min(ready, policy.batch or ready)


@quick
@given(policy=policies, workers=st.integers(1, 8), size=st.integers(50_000, 2_000_000))
def test_the_window_is_bounded_in_bytes_however_much_waits(policy, workers, size):
    policy = policy._replace(prefetch=None, manual=False)
    flow_control, one_call_each = FlowControl(policy), workers * (policy.batch or 1)
    assert flow_control.window(workers, Held()) <= max(32, one_call_each)
    flow_control.measure([Delivery(NOWHERE, 1, Message("a", bytes(size)))])
    flow_control.observe(1, 1e-6)
    window = 1
    for _ in range(100):  # All that comes waits behind a key, or for a retry.
        held = Held(0, window, window * size, True) if policy.keyed else Held(window)
        window = flow_control.window(workers, held)
        assert window * size <= max(64 << 20, 4 * one_call_each * size)


@quick
@given(rate=st.floats(0.5, 5000), gaps=st.lists(st.floats(0, 0.01), min_size=2, max_size=100))
def test_calls_never_outrun_the_rate(rate, gaps):
    flow_control, now, calls = FlowControl(Policy(rate=rate)), 100.0, 0
    for gap in gaps:
        now += gap
        calls += flow_control.throttle(now) == 0
    assert 1 <= calls <= 1 + (sum(gaps) + 0.0021) * rate


@quick
@given(
    backoff=st.builds(
        Backoff, first=st.floats(0, 60), most=st.floats(0.001, 600), factor=st.floats(1, 10)
    ),
    attempt=st.integers(1, 900),
    chance=st.floats(0, 1),
    keyed=st.booleans(),
)
def test_a_retry_waits_about_its_step_on_a_step_that_was_declared(backoff, attempt, chance, keyed):
    policy = Policy(keyed=keyed, attempts=attempt + 1, backoff=backoff)
    step, delay = policy.step(attempt), policy.delay(attempt, chance)
    assert step / 1.21 <= delay <= min(step * 1.21, backoff.most * 1.0001) + 1e-300
    assert delay >= min(backoff.first, backoff.most)
    assert policy.parks(step) == (step in policy.parked_steps())
    assert not (keyed and policy.parks(step))


def test_large_bodies_that_wait_for_their_address_make_room_for_others():
    backlog, large = Backlog(QueueStatistics(), 100), Message("t", bytes(1 << 20))
    backlog.accept([event(n)._replace(message=large) for n in range(60)], commit=False)
    sent = []
    while seqs := backlog.sendable():
        assert len(seqs) == 8
        backlog.exempt_from_window(seqs)
        sent += seqs
    assert sent == list(range(1, 41))


def test_an_origin_with_other_capabilities_is_the_same_channel():
    changed = NOWHERE._replace(capabilities=NOWHERE.capabilities._replace(requeue=True))
    assert (changed == NOWHERE, changed != NOWHERE) == (True, False)
