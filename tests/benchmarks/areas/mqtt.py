"""On Mosquitto: events at QoS 1 into, and out of, a persistent session."""

import json
from functools import partial
from urllib.parse import urlsplit

from tests.benchmarks import faststream_client
from tests.benchmarks.comparison import Comparison, Contender, Target
from tests.benchmarks.workload import EVENT, PATTERN, TIMEOUT, TOPIC, Meter, Tally, encode

GROUP = "benchmark"
PEER = "paho, threaded, on 3.1.1"
MQTT_TOPIC, MQTT_PATTERN = TOPIC.replace(".", "/"), PATTERN.replace(".", "/")
SEND_WINDOW = 20  # Mosquitto's default, which a client of version 5 must keep to.
RECEIVE_WINDOW = 1_000  # What the bus asks for, on version 5.


def _bus(setting, version):
    from eventbus import Broker, Bus

    return Bus(Broker(setting.url, mqtt_version=version))


def bus_publish(setting, version):
    from eventbus import Group

    with _bus(setting, version) as bus:
        bus.declare(Group(GROUP, PATTERN))
        bus.wait_ready(TIMEOUT)
        meter = Meter()
        for _ in range(setting.events):
            receipt = bus.publish(TOPIC, EVENT)
        bus.flush(TIMEOUT)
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


def _paho(setting, session="", window=SEND_WINDOW, v5=False, **callbacks):
    from paho.mqtt.client import CallbackAPIVersion, Client, MQTTv5
    from paho.mqtt.packettypes import PacketTypes
    from paho.mqtt.properties import Properties

    if v5:
        client = Client(CallbackAPIVersion.VERSION2, session, protocol=MQTTv5)
        asked = Properties(PacketTypes.CONNECT)
        asked.ReceiveMaximum, asked.SessionExpiryInterval = RECEIVE_WINDOW, 3600
        options = {"clean_start": False, "properties": asked}
    else:
        client = Client(CallbackAPIVersion.VERSION2, session, clean_session=not session)
        options = {}
    client.max_inflight_messages = window
    for name, callback in callbacks.items():
        setattr(client, name, callback)
    address = urlsplit(setting.url)
    client.connect(address.hostname, address.port, **options)
    client.loop_start()
    return client


def _close(client):
    client.disconnect()
    client.loop_stop()


def _leave_a_session(setting):
    subscribed = Tally(1)
    collector = _paho(setting, GROUP, on_subscribe=lambda *_: subscribed.tick(EVENT))
    collector.subscribe(MQTT_PATTERN, qos=1)
    subscribed.wait()
    _close(collector)


def paho_publish(setting, window=SEND_WINDOW):
    _leave_a_session(setting)
    connected, confirmed = Tally(1), Tally(setting.events)
    client = _paho(
        setting,
        window=window,
        on_connect=lambda *_: connected.tick(EVENT),
        on_publish=lambda *_: confirmed.tick(EVENT),
    )
    connected.wait()
    meter = Meter()
    for _ in range(setting.events):
        client.publish(MQTT_TOPIC, encode(EVENT), qos=1)
    confirmed.wait()
    figures = meter.read(setting.events)
    _close(client)
    return figures


def paho_consume(setting, v5=False):
    paho_publish(setting, window=0)
    meter = Meter()
    tally = Tally(setting.events, meter.restart)
    client = _paho(
        setting, GROUP, v5=v5, on_message=lambda *told: tally.tick(json.loads(told[2].payload))
    )
    tally.wait()
    _close(client)
    return meter.read(setting.events)


def faststream_publish(setting):
    _leave_a_session(setting)
    return faststream_client.mqtt_publish(setting, MQTT_TOPIC, SEND_WINDOW)


def faststream_consume(setting):
    fill = partial(paho_publish, setting, window=0)
    return faststream_client.mqtt_consume(setting, MQTT_PATTERN, fill)


def _publishing(name, version, goal, *beside):
    return Comparison(
        name,
        f"confirmed publish at QoS 1 on MQTT {version}",
        Contender("eventbus", partial(bus_publish, version=version), 50_000),
        targets=(Target(goal),),
        peers=(Contender(PEER, paho_publish, 8_000),),
        beside=(
            Contender("paho, with no window", partial(paho_publish, window=0), 8_000),
            *beside,
        ),
        broker="mosquitto",
    )


def _consuming(name, version, goal, *beside):
    return Comparison(
        name,
        f"consume, decode and ack a backlog at QoS 1 on MQTT {version}",
        Contender("eventbus", partial(bus_consume, version=version), 50_000),
        targets=(Target(goal),),
        peers=(Contender(PEER, paho_consume, 12_000),),
        beside=beside,
        broker="mosquitto",
    )


COMPARISONS = [
    _publishing("publish-5", "5", 4, Contender("FastStream, window 20", faststream_publish, 5_000)),
    _consuming(
        "consume-5",
        "5",
        3,
        Contender("paho on 5, window 1,000", partial(paho_consume, v5=True), 12_000),
        Contender("FastStream, with no window", faststream_consume, 5_000),
    ),
    _publishing("publish-311", "3.1.1", 3),
    _consuming("consume-311", "3.1.1", 2),
]
