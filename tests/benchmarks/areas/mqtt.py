"""On Mosquitto: events at QoS 1 into, and out of, a persistent session."""

import json
from functools import partial
from urllib.parse import urlsplit

from tests.benchmarks.comparison import Comparison, Contender, Target
from tests.benchmarks.workload import EVENT, PATIENCE, PATTERN, TOPIC, Meter, Tally, encode

GROUP = "benchmark"
PEER = "paho, threaded, on 3.1.1"


def _bus(setting, version):
    from eventbus import Broker, Bus

    return Bus(Broker(setting.url, mqtt_version=version))


def bus_publish(setting, version):
    from eventbus import Group

    with _bus(setting, version) as bus:
        bus.declare(Group(GROUP, PATTERN))
        bus.wait_ready(PATIENCE)
        meter = Meter()
        for _ in range(setting.events):
            receipt = bus.publish(TOPIC, EVENT)
        bus.flush(PATIENCE)
        receipt.wait(0)
        return meter.read(setting.events)


# A consumer is timed from its first event until it has closed, so that every ack counts.


def bus_consume(setting, version):
    bus_publish(setting, version)
    meter = Meter()
    tally = Tally(setting.events, meter.restart)
    with _bus(setting, version) as bus:
        bus.subscribe(PATTERN, tally.handler, group=GROUP)
        tally.wait()
    return meter.read(setting.events)


def _paho(setting, session="", window=20, **callbacks):
    from paho.mqtt.client import CallbackAPIVersion, Client

    client = Client(CallbackAPIVersion.VERSION2, session, clean_session=not session)
    client.max_inflight_messages = window
    for name, callback in callbacks.items():
        setattr(client, name, callback)
    address = urlsplit(setting.url)
    client.connect(address.hostname, address.port)
    client.loop_start()
    return client


def _close(client):
    client.disconnect()
    client.loop_stop()


def paho_publish(setting, window=20):
    subscribed, confirmed = Tally(1), Tally(setting.events)
    collector = _paho(setting, GROUP, on_subscribe=lambda *_: subscribed.tick(EVENT))
    collector.subscribe(PATTERN.replace(".", "/"), qos=1)
    subscribed.wait()
    _close(collector)
    client = _paho(setting, window=window, on_publish=lambda *_: confirmed.tick(EVENT))
    topic, meter = TOPIC.replace(".", "/"), Meter()
    for _ in range(setting.events):
        client.publish(topic, encode(EVENT), qos=1)
    confirmed.wait()
    figures = meter.read(setting.events)
    _close(client)
    return figures


def paho_consume(setting):
    paho_publish(setting, window=0)
    meter = Meter()
    tally = Tally(setting.events, meter.restart)
    client = _paho(setting, GROUP, on_message=lambda *told: tally.tick(json.loads(told[2].payload)))
    tally.wait()
    _close(client)
    return meter.read(setting.events)


def _comparisons(name, version):
    yield Comparison(
        f"publish-{name}",
        f"confirmed publish at QoS 1 on MQTT {version}",
        Contender("eventbus", partial(bus_publish, version=version), 40_000),
        targets=(Target(3), Target(4)),
        peers=(Contender(PEER, paho_publish, 10_000),),
        beside=(Contender("paho, with no window", partial(paho_publish, window=0), 10_000),),
        broker="mosquitto",
    )
    yield Comparison(
        f"consume-{name}",
        f"consume, decode and ack a backlog at QoS 1 on MQTT {version}",
        Contender("eventbus", partial(bus_consume, version=version), 20_000),
        targets=(Target(2), Target(3)),
        peers=(Contender(PEER, paho_consume, 20_000),),
        broker="mosquitto",
    )


COMPARISONS = [*_comparisons("5", "5"), *_comparisons("311", "3.1.1")]
