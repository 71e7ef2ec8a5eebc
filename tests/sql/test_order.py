"""Numbers are drawn in one order and committed in another."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from eventbus.transports import BackendEvent, BackendQueue, Claim
from eventbus.transports.sql._floors import Floors

QUEUES = ("a", "b")


def test_a_late_commit_is_neither_skipped_nor_overtaken(pg, backend, monkeypatch):
    monkeypatch.setattr("eventbus.transports.sql._floors._MOST_BEHIND", 0)
    monkeypatch.setattr("eventbus.transports.sql._floors._LEAST_BETWEEN", 0)
    monkeypatch.setattr("eventbus.transports.sql._floors._DROP_EVERY", 600)
    member = backend(pg.url)
    member.declare([BackendQueue("q", ("#",))])

    def pass_through(*topics):
        member.send([BackendEvent(topic, b"") for topic in topics])
        claims = member.fetch({"q": 100})
        member.settle(claims, ())
        return [claim.event.topic for claim in claims]

    for _ in range(3):
        assert pass_through("early") == ["early"]
    assert member._floors.of("q") > 0
    with pg.connect() as late:
        late.execute("SELECT eventbus.publish('late')")
        for _ in range(5):
            assert pass_through("meanwhile") == ["meanwhile"]
    assert pass_through("after") == ["late", "after"]


class FloorsModel(RuleBasedStateMachine):
    """Writers may act between any two steps of the reader, also inside its look at the writers."""

    def __init__(self):
        super().__init__()
        self.floors, self.drawn, self.transactions = Floors(), 0, 0
        self.open, self.waiting, self.returned, self.held = {}, set(), set(), set()
        self.highest = None

    @rule(slot=st.integers(0, 2), queue=st.sampled_from(QUEUES))
    def write(self, slot, queue):
        self.drawn += 1
        self.transactions += 1
        self.open.setdefault(slot, (str(self.transactions), set()))[1].add((self.drawn, queue))

    @rule(slot=st.integers(0, 2), commits=st.sampled_from([True, True, False]))
    def end(self, slot, commits):
        _, rows = self.open.pop(slot, (None, set()))
        self.waiting |= rows if commits else set()

    @precondition(lambda self: self.highest is None)
    @rule()
    def read_the_sequence(self):
        self.highest = self.drawn

    @precondition(lambda self: self.highest is not None)
    @rule()
    def read_the_locks(self):
        self.floors.note_writers(self.highest, [name for name, _ in self.open.values()])
        self.highest = None

    @rule()
    def give_back(self):
        self.returned, self.held = self.returned | self.held, set()

    @precondition(lambda self: self.highest is None)
    @rule(wanted=st.dictionaries(st.sampled_from(QUEUES), st.integers(1, 3), min_size=1))
    def claim(self, wanted):
        rows = []
        for queue, room in wanted.items():
            candidates = [*sorted(self.returned), *sorted(self.waiting)]
            rows += [row for row in candidates if row[1] == queue][:room]
        event = BackendEvent("", b"")
        claims = [Claim(queue, n, event, (n, queue) in self.returned) for n, queue in sorted(rows)]
        self.floors.note_claims(wanted, claims, 0)
        self.waiting -= {*rows}
        self.returned -= {*rows}
        self.held |= {*rows}
        unclaimed = self.waiting.union(*(rows for _, rows in self.open.values()))
        assert all(number > self.floors.of(queue) for number, queue in unclaimed)


TestNoRowIsEverBelowItsFloor = FloorsModel.TestCase
TestNoRowIsEverBelowItsFloor.settings = settings(
    max_examples=60, stateful_step_count=50, deadline=None
)
