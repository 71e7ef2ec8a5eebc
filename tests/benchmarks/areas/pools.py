"""Worker pools: threads, processes, and jobs through RabbitMQ."""

import sysconfig
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.benchmarks import pika_client
from tests.benchmarks.areas.rabbitmq import bus_consume
from tests.benchmarks.comparison import Comparison, Contender, Target
from tests.benchmarks.pika_client import QUEUE
from tests.benchmarks.workload import EVENT, PATTERN, PREFETCH, TIMEOUT, TOPIC, Meter, Tally

_HAS_GIL = not sysconfig.get_config_var("Py_GIL_DISABLED")


def sleep_10_ms(event):
    time.sleep(0.010)


def compute_5_ms(event):
    # By the thread's CPU clock, so that time spent waiting for a core is not taken for work.
    until = time.thread_time() + 0.005
    while time.thread_time() < until:
        sum(range(2_000))


def do_nothing(event):
    pass


def standard_pool(setting):
    with ProcessPoolExecutor(2) as pool:
        list(pool.map(do_nothing, [EVENT] * 2_000))
        meter = Meter(children=True)
        list(pool.map(do_nothing, [EVENT] * setting.events, chunksize=1))
        return meter.read(setting.events)


def bus_pool(setting, handler, warm_up, metrics=False, **options):
    from eventbus import Bus, Telemetry

    telemetry = None
    if metrics:  # With the provider that `--listen` makes.
        from eventbus.web._prometheus import Metrics

        telemetry = Telemetry(meter_provider=Metrics().provider)
    with Bus(telemetry=telemetry) as bus:
        subscription = bus.subscribe(PATTERN, handler, **options)

        def work(events):
            for _ in range(events):
                bus.publish(TOPIC, EVENT)
            bus.wait_idle(TIMEOUT)

        work(warm_up)  # Workers start when first needed.
        meter = Meter(children=True)
        work(setting.events)
        figures = meter.read(setting.events)
        assert not bus.dead_letters(subscription.name), "The handler failed."
        return figures


def bus_jobs(setting):
    from eventbus import Bus, Queue

    jobs, tally = Queue(QUEUE), Tally(setting.events)
    with Bus(setting.url) as bus:
        bus.subscribe(jobs, tally.handler)
        bus.wait_ready(TIMEOUT)
        meter = Meter()
        for _ in range(setting.events):
            bus.publish(jobs, EVENT)
        bus.flush(TIMEOUT)
        tally.wait()
        bus.wait_idle(TIMEOUT)
        return meter.read(setting.events)


def dramatiq_jobs(setting, backlog, tuned):
    import dramatiq
    from dramatiq.brokers.rabbitmq import RabbitmqBroker

    meter = Meter()
    tally = Tally(setting.events, meter.restart) if backlog else Tally(setting.events)
    broker = RabbitmqBroker(url=setting.url, confirm_delivery=True)
    job = dramatiq.actor(tally.tick, broker=broker, queue_name=QUEUE)
    broker.declare_queue(QUEUE, ensure=True)
    worker = dramatiq.Worker(broker)
    if tuned:
        worker = dramatiq.Worker(broker, worker_threads=1)
        worker.queue_prefetch = PREFETCH
    if backlog:
        pika_client.publish_pipelined(
            setting.url,
            setting.events,
            exchange="",
            key=QUEUE,
            body=lambda: job.message(EVENT).encode(),
        )
    worker.start()
    if not backlog:
        meter.restart()
        for _ in range(setting.events):
            job.send(EVENT)
    tally.wait()
    figures = meter.read(setting.events)  # Its stop waits out a poll, which is not work.
    worker.stop()
    broker.close()
    return figures


def celery_jobs(setting, backlog):
    """With confirms and late acks, no results, and the pool that is fastest for no-op jobs."""
    from celery import Celery
    from celery.contrib.testing.worker import start_worker

    meter = Meter()
    tally = Tally(setting.events, meter.restart) if backlog else Tally(setting.events)
    app = Celery(broker=setting.url)
    app.conf.update(
        broker_transport_options={"confirm_publish": True},
        task_acks_late=True,
        task_default_queue=QUEUE,
        task_ignore_result=True,
        worker_enable_remote_control=False,
        worker_prefetch_multiplier=PREFETCH,
    )

    @app.task
    def job(data):
        tally.tick(data)

    def send():
        for _ in range(setting.events):
            job.delay(EVENT)

    if backlog:
        send()
    with start_worker(app, pool="solo", perform_ping_check=False, shutdown_timeout=TIMEOUT):
        if not backlog:
            meter.restart()
            send()
        tally.wait()
        return meter.read(setting.events)


def _job_queues(backlog, events):
    measure = partial(dramatiq_jobs, backlog=backlog)
    return (
        Contender("dramatiq, defaults", partial(measure, tuned=False), events),
        Contender("dramatiq, 1 thread, prefetch 500", partial(measure, tuned=True), events),
        Contender("Celery, solo, prefetch 500", partial(celery_jobs, backlog=backlog), events // 2),
    )


_threads = partial(bus_pool, handler=sleep_10_ms, warm_up=64, workers=16)
_processes = partial(bus_pool, handler=compute_5_ms, warm_up=200, processes=True)
_small_jobs = partial(bus_pool, handler=do_nothing, warm_up=2_000, processes=True, workers=2)
_computing = partial(bus_pool, handler=compute_5_ms, warm_up=20)

COMPARISONS = [
    Comparison(
        "threads",
        "16 workers, handlers that sleep 10 ms",
        Contender("eventbus", _threads, 4_800),
        targets=(Target(0.9, ideal=1_600),),
    ),
    Comparison(
        "processes",
        "CPU-bound 5 ms handlers in child processes",
        Contender("2 processes", partial(_processes, workers=2), 1_000),
        targets=(Target(1.7),),
        peers=(Contender("1 process", partial(_processes, workers=1), 500),),
    ),
    Comparison(
        "small-jobs",
        "no-op jobs in two child processes",
        Contender("eventbus", _small_jobs, 100_000),
        targets=(Target(5),),
        peers=(Contender("ProcessPoolExecutor.map, one job a call", standard_pool, 20_000),),
        beside=(Contender("eventbus, with metrics", partial(_small_jobs, metrics=True), 50_000),),
    ),
    Comparison(
        "free-threads",
        "CPU-bound 5 ms handlers on threads, on free-threaded Python",
        Contender("2 threads", partial(_computing, workers=2), 1_000),
        # With the GIL, two threads cannot compute at once, so the ratio is only reported.
        targets=() if _HAS_GIL else (Target(1.7),),
        peers=(Contender("1 thread", partial(_computing, workers=1), 500),),
    ),
    Comparison(
        "jobs",
        "no-op jobs through RabbitMQ: sent, confirmed and handled by one process",
        Contender("eventbus", bus_jobs, 30_000),
        targets=(Target(3),),
        peers=_job_queues(backlog=False, events=2_000),
        broker="rabbitmq",
        leaves=0,
    ),
    Comparison(
        "backlog",
        "no-op jobs from a full RabbitMQ queue, one worker process",
        Contender("eventbus", partial(bus_consume, prefetch=None), 40_000),
        targets=(Target(3),),
        peers=_job_queues(backlog=True, events=8_000),
        broker="rabbitmq",
        leaves=0,
    ),
]
