"""What a span that is not sampled still does, though its links are never made."""

import pytest
from opentelemetry import baggage, propagate, trace
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, Decision, Sampler, SamplingResult
from pyrsistent import pmap

from eventbus.telemetry import _propagation
from eventbus.telemetry._propagation import extract, publish_span_in
from tests.telemetry.helpers import TIMEOUT, Collector, ignore

TRACE = 0xABC
PARENT = {"traceparent": f"00-{TRACE:032x}-{7:016x}-01"}


@pytest.mark.parametrize("parent", [False, True])
@pytest.mark.parametrize("extra", [{}, {"baggage": "user=ann"}, {"Baggage": "user=ann"}])
def test_an_unsampled_call_has_a_context_of_its_own_and_the_baggage(parent, extra):
    seen, otel = [], Collector(sampler=ALWAYS_OFF)

    def handle(event):
        seen.append((event, trace.get_current_span().get_span_context(), baggage.get_all()))

    def publish_untraced(*_):
        return None

    with otel.bus(settings={"parent": parent}) as bus:
        bus._core.publisher.observer = publish_untraced  # So that the headers arrive as given.
        bus.subscribe("a", handle)
        bus.publish("a", 1, headers=PARENT | extra)
        bus.wait_idle(TIMEOUT)
    [(_, context, carried)] = seen
    assert context.is_valid
    assert not context.trace_flags.sampled
    assert (context.trace_id == TRACE) == parent
    assert dict(carried) == ({"user": "ann"} if extra else {})


@pytest.mark.parametrize("extra", [{}, {"tracestate": "a=b"}, {"TraceState": "a=b"}, {"other": 1}])
def test_a_traceparent_is_read_as_the_propagator_reads_it(extra):
    good = PARENT["traceparent"]
    unusual = [good.upper(), good.encode(), f" {good}", f"{good}\n", f"{good}-x", good[:-1], 7, ""]
    unusual += [f"{version}{good[2:]}" for version in ("01", "ff")]
    unusual += [f"{good[:-2]}{flags}" for flags in ("00", "03", "ff")]
    unusual += [f"00-{0:032x}-{7:016x}-01", f"00-{TRACE:032x}-{0:016x}-01"]
    for name in ("traceparent", "Traceparent"):
        for value in (good, *unusual):
            headers = pmap({name: value} | extra)
            expected = trace.get_current_span(extract(headers)).get_span_context()
            assert repr(publish_span_in(headers)) == repr(expected)


@pytest.mark.parametrize("convention", ["links", "semconv"])
def test_a_sampler_can_decide_by_the_link_to_the_publish_span(convention):
    class FollowingLinks(Sampler):
        def should_sample(self, _context, _id, _name, kind=None, attributes=None, links=(), *_):
            linked = len(links) == 1 and links[0].context.trace_flags.sampled
            wanted = linked or kind is trace.SpanKind.PRODUCER
            return SamplingResult(Decision.RECORD_AND_SAMPLE if wanted else Decision.DROP)

        def get_description(self):
            return "FollowingLinks"

    otel = Collector(sampler=FollowingLinks())
    with otel.bus(settings={"convention": convention}) as bus:
        bus.subscribe("a", ignore)
        bus.publish("a", 1)
        [published], [delivered] = otel.publishes(1), otel.delivers(1)
    assert delivered.links[0].context.span_id == published.context.span_id


def test_the_default_propagator_is_known_for_what_it_is():
    """Or every delivery would take the slow way, and no other test would show it."""
    assert _propagation._is_w3c(propagate.get_global_textmap())
