"""The state machine of ownership, for members that act in any order on views of any age."""

from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from actors.model import GroupMember
from actors.partitions.ownership import Ownership, PartitionState, assignment

COUNTS = st.sampled_from([1, 2, 4, 8, 16])
PICK = st.integers(0, 100)


@st.composite
def groups(draw):
    count, size = draw(COUNTS), draw(st.integers(1, 6))
    owners = draw(st.lists(st.integers(-1, size - 1), min_size=count, max_size=count))
    return count, [
        GroupMember(f"m{n}", True, frozenset(p for p in range(count) if owners[p] == n))
        for n in range(size)
    ]


@given(groups())
def test_shares_are_even_and_cover_each_partition_once(group):
    count, members = group
    shares = assignment(count, members).values()
    assert sorted(partition for share in shares for partition in share) == list(range(count))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@given(groups())
def test_no_even_assignment_moves_fewer_partitions(group):
    count, members = group
    shares = assignment(count, members)
    least, larger = divmod(count, len(members))
    sizes = sorted((len(one.held) for one in members), reverse=True)
    most_kept = sum(min(size, least + (rank < larger)) for rank, size in enumerate(sizes))
    assert sum(len(one.held & shares[one.name]) for one in members) == most_kept


def test_members_that_all_pause_keep_what_they_have():
    members = [GroupMember("a", False, frozenset({0})), GroupMember("b", False)]
    assert assignment(2, members) == {"a": {0}, "b": set()}


class Group(RuleBasedStateMachine):
    """The broker has the locks. Each member has an `Ownership`, whose requests wait."""

    @initialize(count=COUNTS)
    def begin(self, count):
        self.count, self.joined, self.releases = count, 0, 0
        self.locks, self.members, self.active = {}, {}, {}
        self.requests, self.views = [], []

    def view(self):
        return [
            GroupMember(name, active, frozenset(p for p, by in self.locks.items() if by == name))
            for name, active in self.active.items()
        ]

    def move(self, name):
        acquire, release = self.members[name].moves()
        self.requests += [("acquire", name, p) for p in acquire]
        self.requests += [("release", name, p) for p in release]

    def pick(self, number):
        return sorted(self.members)[number % len(self.members)]

    @precondition(lambda self: len(self.members) < 6)
    @rule(initial=st.sampled_from("az"))
    def join(self, initial):
        self.joined += 1
        name = f"{initial}{self.joined}"
        self.members[name], self.active[name] = Ownership(self.count), True
        self.views.append(self.view())

    @precondition(lambda self: self.members)
    @rule(number=PICK)
    def die(self, number):
        name = self.pick(number)
        del self.members[name], self.active[name]
        self.locks = {p: by for p, by in self.locks.items() if by != name}
        self.requests = [request for request in self.requests if request[1] != name]
        self.views.append(self.view())

    @precondition(lambda self: self.members)
    @rule(number=PICK)
    def pause_or_resume(self, number):
        self.active[self.pick(number)] ^= True
        self.views.append(self.view())

    @precondition(lambda self: self.members)
    @rule(number=PICK, age=st.integers(0, 5))
    def hear(self, number, age):
        name = self.pick(number)
        self.members[name].observe(name, self.views[max(len(self.views) - 1 - age, 0)])
        self.move(name)

    @precondition(lambda self: self.requests)
    @rule(number=PICK)
    def answer(self, number):
        verb, name, partition = self.requests.pop(number % len(self.requests))
        member = self.members[name]
        if verb == "due":
            member.due(partition)
        elif verb == "acquire" and self.locks.setdefault(partition, name) == name:
            member.opened(partition)
        else:
            if verb == "release":
                assert self.locks.pop(partition) == name
                self.releases += 1
            self.end(name, partition)
        self.views.append(self.view())
        self.move(name)

    @precondition(lambda self: self.locks)
    @rule(number=PICK)
    def lose_a_channel(self, number):
        partition = sorted(self.locks)[number % len(self.locks)]
        name = self.locks.pop(partition)
        self.requests = [one for one in self.requests if one != ("release", name, partition)]
        self.end(name, partition)
        self.views.append(self.view())

    def end(self, name, partition):
        if self.members[name].ended(partition):
            self.requests.append(("due", name, partition))

    @rule(order=st.randoms(use_true_random=False), newcomer=st.sampled_from("az"))
    def a_join_to_a_group_at_rest_moves_only_the_newcomer_s_share(self, order, newcomer):
        self.settle(order)
        if any(self.active.values()) and len(self.members) < 6:
            self.releases = 0
            self.join(newcomer)
            self.settle(order)
            assert self.releases == self.count // sum(self.active.values())

    def settle(self, order=None):
        for _ in range(20 * self.count + 50):
            for number in range(len(self.members)):
                self.hear(number, 0)
            if not self.requests:
                return
            self.answer(order.randrange(100) if order else 0)
        raise AssertionError("The members do not come to rest.")

    @invariant()
    def a_member_works_only_on_partitions_whose_locks_it_has(self):
        for name, member in self.members.items():
            working = member.in_state(PartitionState.HELD) | member.in_state(
                PartitionState.RELEASING
            )
            assert working == {p for p, by in self.locks.items() if by == name}

    def teardown(self):
        if any(getattr(self, "active", {}).values()):
            self.settle()
            sizes = [len(one.held) for one in self.view() if one.active]
            assert (sum(sizes), max(sizes) - min(sizes) <= 1) == (self.count, True)


TestGroup = Group.TestCase
TestGroup.settings = settings(max_examples=100, deadline=None, phases=[Phase.generate])
