"""Histograms that the bus counts itself, and hands to the SDK finished."""

import random
import threading

import pytest
from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import Histogram, MeterProvider, export
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from prometheus_client import CollectorRegistry, generate_latest

from eventbus import Batch, Bus, ConfigError, Event, Retry, Telemetry
from eventbus.telemetry import metric_producer
from eventbus.telemetry._histograms import _BUCKETS, Series
from eventbus.web._prometheus import Metrics
from tests.telemetry.helpers import TIMEOUT, fail_once, ignore

needs_producers = pytest.mark.skipif(
    not hasattr(export, "MetricProducer"), reason="This SDK's readers take no producers."
)
PROCESS = "messaging.process.duration"


@pytest.fixture
def sdk_calls(monkeypatch):
    calls, record = [], Histogram.record

    def counting(self, amount, *arguments, **options):
        calls.append(amount)
        record(self, amount, *arguments, **options)

    monkeypatch.setattr(Histogram, "record", counting)
    return calls


def producing():
    return InMemoryMetricReader(metric_producers=[metric_producer()])


def provider_of(*readers):
    return MeterProvider(readers, shutdown_on_exit=False)


def work(provider):
    """Eighteen calls: successes, failures, a batch, coroutines, and undecodable events."""

    def typed(event: Event[str]):
        pass

    async def coroutine(event):
        pass

    with Bus(name="shop", telemetry=Telemetry(meter_provider=provider)) as bus:
        bus.subscribe("a.plain", ignore)
        bus.subscribe("a.retry", fail_once, retry=Retry(delay=0))
        bus.subscribe("a.async", coroutine)
        bus.subscribe("a.typed", typed)
        bus.subscribe("a.batch", ignore, batch=Batch(1))
        for name in ("plain", "retry", "async", "typed", "batch"):
            for n in range(3):
                bus.publish(f"a.{name}", n)
        bus.publish("nobody", 0, mandatory=True)
        bus.wait_idle(TIMEOUT)


def points(reader):
    """All that describes each point, with its count. A point that is there twice shows twice."""
    found = []
    for scope in reader.get_metrics_data().resource_metrics[0].scope_metrics:
        for metric in scope.metrics:
            for point in metric.data.data_points:
                count = point.count if hasattr(point, "count") else point.value
                described = metric.name, metric.unit, metric.description, scope.scope.name
                labels, bounds = point.attributes.items(), getattr(point, "explicit_bounds", ())
                found.append((*described, sorted(labels), tuple(bounds), count))
    return sorted(found)


def calls(reader):
    return sum(point[-1] for point in points(reader) if point[0] == PROCESS)


@needs_producers
def test_a_producer_gives_the_same_points_as_the_sdk_and_never_calls_it(sdk_calls):
    assert isinstance(metric_producer(), export.MetricProducer)
    cheap, plain = producing(), InMemoryMetricReader()
    work(provider_of(cheap))
    assert not sdk_calls
    work(provider_of(plain))
    assert sdk_calls
    assert calls(cheap) == 18
    assert points(cheap) == points(plain)


@needs_producers
def test_otlp_carries_the_counters_beside_a_producer_s_histograms():
    def exported(reader):
        work(provider_of(reader))
        scopes = encode_metrics(reader.get_metrics_data()).resource_metrics[0].scope_metrics
        return {(one.scope.SerializeToString(), m.name) for one in scopes for m in one.metrics}

    cheap = exported(producing())
    assert {PROCESS, "messaging.client.sent.messages"} <= {name for _, name in cheap}
    assert cheap == exported(InMemoryMetricReader())


@needs_producers
def test_each_reader_gets_the_running_total_of_all_the_buses_of_its_provider(sdk_calls):
    first, second = producing(), producing()
    provider = provider_of(first)
    provider.add_metric_reader(second)
    for total in (18, 36):
        work(provider)
        assert calls(first) == calls(second) == total
    assert not sdk_calls


@needs_producers
def test_a_reader_with_no_producer_loses_nothing_and_the_other_counts_nothing_twice(caplog):
    cheap, plain = producing(), InMemoryMetricReader()
    work(provider_of(cheap, plain))
    assert calls(cheap) == calls(plain) == 18
    assert "Give one to each reader" in caplog.text


def test_an_sdk_without_producers_is_named_as_the_cause(monkeypatch):
    monkeypatch.delattr(export, "MetricProducer", raising=False)
    with pytest.raises(ConfigError, match="upgrade opentelemetry-sdk"):
        metric_producer()


@needs_producers
def test_listen_serves_the_same_series_as_the_sdk_would_and_never_calls_it(sdk_calls):
    def series(page):
        lines = page.decode().splitlines()
        timed = [line for line in lines if "_bucket{" in line or "_sum{" in line]
        return sorted(line.rpartition(" ")[0] if line in timed else line for line in lines)

    metrics, registry = Metrics(), CollectorRegistry()
    work(metrics.provider)
    assert not sdk_calls
    work(provider_of(PrometheusMetricReader(registry=registry)))
    assert b"messaging_process_duration_seconds_bucket" in metrics.page()
    ours, theirs = series(metrics.page()), series(generate_latest(registry))
    assert [one for one in ours if "messaging" in one] == [
        one for one in theirs if "messaging" in one
    ]


def test_durations_fall_into_the_buckets_that_the_sdk_chooses():
    chance, reader, series = random.Random(1), InMemoryMetricReader(), Series({})
    meter = provider_of(reader).get_meter("test")
    histogram = meter.create_histogram("test", explicit_bucket_boundaries_advisory=_BUCKETS)
    for seconds in (0.0, *_BUCKETS, *(10 ** chance.uniform(-4, 2) for _ in range(1000))):
        times = chance.randint(1, 3)
        series.add(seconds, times)
        for _ in range(times):
            histogram.record(seconds)
    [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    [expected], point = scope.metrics[0].data.data_points, series.point()
    assert point.bucket_counts == tuple(expected.bucket_counts)
    assert (point.count, point.min, point.max) == (expected.count, expected.min, expected.max)
    assert point.sum == pytest.approx(expected.sum)


def test_no_duration_is_lost_while_threads_add_and_another_reads():
    series, seen = Series({}), [0]

    def add():
        for _ in range(50_000):
            series.add(0.5)

    threads = [threading.Thread(target=add) for _ in range(4)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        point = series.point()
        assert point.sum == point.count / 2
        seen.append(point.count)
    assert seen == sorted(seen)
    assert series.count() == series.point().count == 200_000
