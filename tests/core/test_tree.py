"""The tree follows the Plan, however quickly that changes."""

import threading
from queue import SimpleQueue
from time import monotonic
from unittest import mock

import pytest

from actors.connection import Connection
from actors.health import HealthRegistry
from actors.messages import Close, Ended, Open
from actors.model import TOPIC, Message, Outgoing, QueueSpec
from actors.plan import BrokerClient, ConsumerSpec, Plan, SubscriptionSpec
from actors.ports import ChannelHandle, Inventory, Outage, Wait
from actors.promise import Promise, wait
from actors.publisher.buffer import PublishBuffer
from actors.runtime import Runtime, wait_for_all
from eventbus import Broker
from eventbus.transports import adapter_for
from tests.core.helpers import LONG, in_background
from tests.support import free_port


def link_to(url, buffer=None):
    buffer = buffer or PublishBuffer("east", 100, None)
    return BrokerClient("east", adapter_for(Broker(url), "tree"), buffer, buffer)


def declaration(key):
    queue = QueueSpec("queue", "jobs", consume=False)
    return SubscriptionSpec(key, (ConsumerSpec(f"{key}/east", "east", queue),), None)


@pytest.fixture
def runtime():
    runtime = Runtime(Plan(), None, lambda _: None, lambda _: None)
    yield runtime
    runtime.end(1)


def test_parts_that_go_and_come_back_before_the_supervisor_looks_are_kept(runtime, mqtt_url):
    changes = []
    for _ in range(3):
        runtime.set_broker(link_to(mqtt_url))
        runtime.listen(declaration("$1"))
        changes += [runtime.unlisten("$1"), runtime.remove_broker("east")]
    runtime.set_broker(link_to(mqtt_url))
    changes.append(runtime.listen(declaration("$1")))
    runtime.start()
    deadline = monotonic() + LONG
    assert wait_for_all(changes, deadline) is True
    assert runtime.wait_until(lambda: not runtime.health.unready, deadline)
    assert {"east/outbox", "east/out", "$1/east"} <= runtime.health.components.keys()


def test_a_link_with_a_new_transport_keeps_what_is_pending(runtime, mqtt_url):
    runtime.start()
    runtime.set_broker(away := link_to(f"mqtt://127.0.0.1:{free_port()}"))
    runtime.listen(declaration("$1"))
    away.producer.put(Outgoing(TOPIC, Message("t", b""), promise := Promise()))
    for _ in range(3):
        runtime.set_broker(link_to(mqtt_url, away.buffer))
    assert wait(promise, LONG) is True
    assert runtime.wait_until(lambda: not runtime.health.unready, monotonic() + LONG)


@pytest.mark.parametrize("stage", ["closing", "not yet opened"])
def test_a_connection_that_ends_tells_a_handle_at_any_stage(stage):
    told, broker = SimpleQueue(), mock.Mock()
    handle, driver = ChannelHandle("east", None, 0, told.put), broker.transport.driver.return_value
    driver.fileno.return_value, driver.turn.return_value = None, Wait(None)
    (driver.close if stage == "closing" else driver.connect).side_effect = cut = Outage("cut")
    connection = Connection("east/in", broker, None, HealthRegistry(lambda _: None))
    connection.ref.tell(Open(handle))
    connection.ref.tell(Close(handle))
    connection.spawn()
    assert told.get(timeout=LONG) == Ended(cut)


def test_a_claim_on_the_store_is_handed_over_once_however_threads_interleave():
    claiming, go = threading.Event(), threading.Event()

    def claim(size):
        if size == 2:
            claiming.set()
            go.wait(LONG)
        return size

    buffer = PublishBuffer("east", 100, None)
    buffer.open(mock.Mock(inventory=Inventory({}, {}), claim=claim))
    first, second = (Outgoing(TOPIC, Message("t", b), Promise(), spool=True) for b in (b"1", b"22"))
    buffer.put(first)
    put = in_background(buffer.put, second)
    claiming.wait(LONG)
    taken = buffer.take_claim()
    go.set()
    assert put() and taken + buffer.take_claim() == 3
