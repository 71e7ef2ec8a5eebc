"""The tree follows the Plan, however quickly that changes."""

import threading
from queue import SimpleQueue
from unittest import mock

import pytest

from actors.connection import Connection
from actors.health import HealthRegistry
from actors.messages import Close, Ended, Open, RemoveSubscriptions
from actors.model import TOPIC, Message, Outgoing, QueueSpec
from actors.plan import ConsumerSpec, SubscriptionSpec
from actors.ports import BrokerClient, Outage, Wait
from actors.promise import Deadline, Promise, wait, wait_for_all, when_resolved
from actors.publisher.buffer import PublishBuffer
from actors.store import Inventory
from eventbus import Broker
from eventbus.transports import transport_for
from tests.core.helpers import LONG, actors, in_background
from tests.support import free_port
from tests.support.handles import handle_for


def client_of(url, buffer=None):
    transport = transport_for(Broker(url), "tree")
    return BrokerClient("east", transport, buffer or PublishBuffer("east", 100, None))


def declaration(key):
    queue = QueueSpec("queue", "jobs", consume=False)
    return SubscriptionSpec(key, "declaration", (ConsumerSpec(f"{key}/east", "east", queue),))


@pytest.fixture
def runtime(make_bus):
    bus = make_bus()
    bus.start()
    return bus._runtime


def test_parts_that_go_and_come_back_before_the_supervisor_looks_are_kept(runtime, mqtt_url):
    changes, held, go = [], Promise(), threading.Event()
    when_resolved(held, lambda: go.wait(LONG))  # The supervisor is held up in this callback.
    actors("BusSupervisor")[-1].tell(RemoveSubscriptions((), held))
    for _ in range(3):
        runtime.set_broker(client_of(mqtt_url))
        runtime.set_subscription(declaration("$1"))
        changes.append(runtime.remove_subscription("$1"))
        runtime.remove_broker("east", 0)
    runtime.set_broker(client_of(mqtt_url))
    changes.append(runtime.set_subscription(declaration("$1")))
    go.set()
    assert wait_for_all(changes, LONG) is True
    assert runtime.health.wait_until(lambda: not runtime.health.unready, Deadline(LONG))
    assert {"east/outbox", "east/out", "$1/east"} <= runtime.health.components.keys()


def test_a_broker_with_a_new_transport_keeps_what_is_pending(runtime, mqtt_url):
    runtime.set_broker(away := client_of(f"mqtt://127.0.0.1:{free_port()}"))
    runtime.set_subscription(declaration("$1"))
    away.producer.put(Outgoing(TOPIC, Message("t", b""), promise := Promise()))
    for _ in range(3):
        runtime.set_broker(client_of(mqtt_url, away.producer))
    assert wait(promise, LONG) is True
    assert runtime.health.wait_until(lambda: not runtime.health.unready, Deadline(LONG))


@pytest.mark.parametrize("stage", ["closing", "not yet opened"])
def test_a_connection_that_ends_tells_a_handle_at_any_stage(stage):
    told, broker = SimpleQueue(), mock.Mock()
    handle, driver = handle_for(None, 0, told.put), broker.transport.driver.return_value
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
    buffer.open(mock.Mock(inventory=Inventory({}, {}), claim=claim, claimed=0))
    first, second = (Outgoing(TOPIC, Message("t", b), Promise(), spool=True) for b in (b"1", b"22"))
    buffer.put(first)
    put = in_background(buffer.put, second)
    claiming.wait(LONG)
    taken = buffer.take_claim()
    go.set()
    assert put() and taken + buffer.take_claim() == 3
