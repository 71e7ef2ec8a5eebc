"""A consumer's unsettled entries behave as a dictionary by tag would."""

from hypothesis import given
from hypothesis import strategies as st

from eventbus.transports.memory._consumer import MemoryConsumer

TAGS = st.integers(0, 30)
STEPS = st.one_of(
    st.tuples(st.just("add"), st.integers(0, 8)),
    st.tuples(st.just("pop"), st.lists(TAGS, max_size=4)),
    st.tuples(st.just("through"), TAGS),
)


@given(st.lists(STEPS, max_size=30))
def test_each_entry_comes_out_once_and_by_its_own_tag(steps):
    unsettled, model, last = MemoryConsumer(None, window=0), {}, 0
    for verb, given_ in steps:
        if verb == "add":
            tags = range(last + 1, last + 1 + given_)
            assert unsettled.add([-tag for tag in tags], list(map(str, tags))) == last + 1
            model.update({tag: (-tag, str(tag)) for tag in tags})
            last += given_
        elif verb == "pop":
            assert unsettled.pop(given_) == [model.pop(tag) for tag in given_ if tag in model]
        else:
            expected = [model.pop(tag) for tag in sorted(model) if tag <= given_]
            assert list(unsettled.pop_through(given_)) == expected
        assert -unsettled.room == len(model)
