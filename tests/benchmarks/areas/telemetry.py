"""What telemetry costs: with no SDK, with metrics, and with all or 1% of the spans sampled."""

import json
import statistics
import timeit
from functools import partial

from tests.benchmarks.areas import local, rabbitmq
from tests.benchmarks.comparison import Comparison, Contender, Target
from tests.benchmarks.pika_client import QUEUE
from tests.benchmarks.workload import EVENT, PATTERN, PREFETCH, TIMEOUT, TOPIC, Meter, Tally


class Tracing:
    """The SDK with its batch processor, and an exporter that only counts."""

    def __init__(self, setting, share):
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import (
            BatchSpanProcessor,
            SpanExporter,
            SpanExportResult,
        )
        from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio

        self.batches = batches = []

        class Counting(SpanExporter):
            def export(self, spans):
                batches.append(len(spans))
                return SpanExportResult.SUCCESS

        self.provider = TracerProvider(ParentBasedTraceIdRatio(share))
        processor = BatchSpanProcessor(Counting(), max_queue_size=max(3 * setting.events, 2048))
        self.provider.add_span_processor(processor)

    def exported(self):
        self.provider.force_flush()
        return sum(self.batches)


def _telemetry(tracing):
    from eventbus import Telemetry

    return Telemetry(tracing.provider)


def _through(setting, bus):
    tally = Tally(setting.events)
    with bus:
        bus.subscribe(PATTERN, tally.handler)
        bus.wait_ready(TIMEOUT)
        meter = Meter()
        for _ in range(setting.events):
            bus.publish(TOPIC, EVENT)
        tally.wait()
    return meter.read(setting.events)


def bus_without_sdk(setting, api=False):
    from eventbus import Bus

    if api:
        import opentelemetry.metrics
        import opentelemetry.trace  # noqa: F401
    return _through(setting, Bus())


def bus_uninstalled(setting):
    import eventbus._bus

    eventbus._bus.install = lambda *_: None
    return bus_without_sdk(setting)


def bus_sampled(setting, share):
    from eventbus import Bus

    return _through(setting, Bus(telemetry=_telemetry(Tracing(setting, share))))


def bus_metered(setting):
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader

    from eventbus import Bus, Telemetry

    provider = MeterProvider([InMemoryMetricReader()])
    return _through(setting, Bus(telemetry=Telemetry(meter_provider=provider)))


def _backlog(setting):
    """Events that carry a sampled context, as they do where producers trace."""
    from eventbus import Bus, Group

    with Bus(setting.url) as bus:
        bus.declare(Group(QUEUE, PATTERN))
        for n in range(1, setting.events + 1):
            bus.publish(TOPIC, EVENT, headers={"traceparent": f"00-{n:032x}-{n:016x}-01"})
        bus.flush(TIMEOUT)
    meter = Meter()
    return meter, Tally(setting.events, meter.restart)


# A consumer is timed from its first event until it has closed and its spans are exported.


def bus_consume(setting, share):
    from eventbus import Bus

    tracing = Tracing(setting, share)
    meter, tally = _backlog(setting)
    with Bus(setting.url, telemetry=_telemetry(tracing)) as bus:
        bus.subscribe(PATTERN, tally.handler, group=QUEUE, prefetch=PREFETCH)
        tally.wait()
    spans = tracing.exported()
    assert share < 1 or spans == 2 * setting.events, f"Only {spans} spans were exported."
    return meter.read(setting.events)


def _consume(setting, telemetry=None, counted=None):
    from eventbus import Bus

    meter, tally = _backlog(setting)
    with Bus(setting.url, telemetry=telemetry) as bus:
        bus.subscribe(PATTERN, tally.handler, group=QUEUE, prefetch=PREFETCH)
        tally.wait()
    figures = meter.read(setting.events)
    assert counted is None or counted() == setting.events, f"{counted()} calls were counted."
    return figures


def _metrics(produced=True):
    """A reader, and the `Telemetry` whose metrics it collects."""
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader

    from eventbus.telemetry import Telemetry, metric_producer

    reader = InMemoryMetricReader(metric_producers=[metric_producer()] if produced else [])
    return reader, Telemetry(meter_provider=MeterProvider([reader]))


def _counts(reader, histogram="process.duration"):
    """How many durations each series of the histogram holds."""
    scopes = reader.get_metrics_data().resource_metrics[0].scope_metrics
    [found] = [m for one in scopes for m in one.metrics if m.name.endswith(histogram)]
    return [point.count for point in found.data.data_points]


def consume_metered(setting, produced=True):
    reader, telemetry = _metrics(produced)
    return _consume(setting, telemetry, lambda: sum(_counts(reader)))


def with_producer(measure, histogram, setting):
    reader, telemetry = _metrics()
    figures = measure(setting, telemetry=telemetry)
    counted = sum(_counts(reader, histogram))
    assert counted == setting.events, f"{counted} durations were counted."
    return figures


def collect(setting):
    """The median of five collections. Each event goes to a group, and so a series, of its own."""
    from eventbus import Bus

    (reader, telemetry), tally = _metrics(), Tally(setting.events)
    with Bus(telemetry=telemetry) as bus:
        for number in range(setting.events):
            bus.subscribe(PATTERN, tally.handler, group=f"group-{number}")
        bus.wait_ready(TIMEOUT)
        bus.publish(TOPIC, EVENT)
        tally.wait()
        bus.wait_idle(TIMEOUT)
        seconds = timeit.repeat(
            reader.get_metrics_data, "import gc; gc.enable()", number=1, repeat=5
        )
        assert _counts(reader) == [1] * setting.events, "A series is missing or miscounted."
    return {"seconds": statistics.median(seconds)}


def consume_listening(setting):
    """With the provider that `--listen` makes."""
    from eventbus import Telemetry
    from eventbus.web._prometheus import Metrics

    metrics = Metrics()

    def counted():
        name, lines = b"messaging_process_duration_seconds_count", metrics.page().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))

    return _consume(setting, Telemetry(meter_provider=metrics.provider), counted)


def pika_consume(setting):
    import pika
    from opentelemetry.instrumentation.pika import PikaInstrumentor

    tracing = Tracing(setting, 1)
    meter, tally = _backlog(setting)
    PikaInstrumentor().instrument(tracer_provider=tracing.provider)

    def on_message(channel, delivery, properties, body):
        tally.tick(json.loads(body))
        channel.basic_ack(delivery.delivery_tag)
        if delivery.delivery_tag == setting.events:
            channel.stop_consuming()

    # The instrumentation covers the blocking connection only.
    with pika.BlockingConnection(pika.URLParameters(setting.url)) as connection:
        channel = connection.channel()
        channel.basic_qos(prefetch_count=PREFETCH)
        channel.basic_consume(QUEUE, on_message)
        channel.start_consuming()
    spans = tracing.exported()
    assert spans == setting.events, f"{spans} spans were exported."
    return meter.read(setting.events)


_json = partial(local.bus_publish, codec="json")
_json_metered = partial(with_producer, _json, "process.duration")
_publish_metered = partial(with_producer, rabbitmq.bus_publish, "operation.duration")

COMPARISONS = [
    Comparison(
        "off",
        "in-process, publish to handler, with no SDK",
        Contender("eventbus", bus_without_sdk, 200_000),
        targets=(Target(0.95),),
        peers=(Contender("eventbus, telemetry never installed", bus_uninstalled, 200_000),),
        beside=(
            Contender("with the API imported", partial(bus_without_sdk, api=True), 200_000),
            Contender("with metrics alone", bus_metered, 20_000),
            Contender("with 1% of spans sampled", partial(bus_sampled, share=0.01), 20_000),
            Contender("with every span sampled", partial(bus_sampled, share=1), 10_000),
        ),
    ),
    Comparison(
        "consume",
        "consume, decode and ack on RabbitMQ with every span sampled",
        Contender("eventbus", partial(bus_consume, share=1), 20_000),
        targets=(Target(1),),
        peers=(Contender("pika, officially instrumented", pika_consume, 20_000),),
        broker="rabbitmq",
        leaves=0,
    ),
    Comparison(
        "metrics",
        "consume, decode and ack on RabbitMQ with all metrics",
        Contender("eventbus, with metric_producer()", consume_metered, 100_000),
        targets=(Target(0.8),),
        peers=(Contender("eventbus, with no telemetry", _consume, 100_000),),
        beside=(
            Contender("as under --listen", consume_listening, 100_000),
            Contender("with no producer", partial(consume_metered, produced=False), 30_000),
        ),
        broker="rabbitmq",
        leaves=0,
    ),
    Comparison(
        "metrics-publish",
        "confirmed persistent publish to RabbitMQ with all metrics",
        Contender("eventbus, with metric_producer()", _publish_metered, 40_000),
        targets=(),
        peers=(Contender("pika, hand-pipelined, window 500", rabbitmq.pika_publish, 40_000),),
        broker="rabbitmq",
        leaves=1,
    ),
    Comparison(
        "metrics-json",
        "in-process, JSON, publish to handler, on one core, with all metrics",
        Contender(
            "eventbus, with metric_producer()", partial(local.on_one_core, _json_metered), 250_000
        ),
        targets=(),
        peers=(
            Contender("eventbus, with no telemetry", partial(local.on_one_core, _json), 250_000),
        ),
    ),
    Comparison(
        "sampled",
        "consume, decode and ack on RabbitMQ with 1% of traces sampled",
        Contender("eventbus, 1% sampled", partial(bus_consume, share=0.01), 100_000),
        targets=(Target(0.5),),
        peers=(Contender("eventbus, with no telemetry", _consume, 100_000),),
        broker="rabbitmq",
        leaves=0,
    ),
]
