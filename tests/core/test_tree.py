"""The tree follows the Plan, however quickly that changes."""

import threading
from queue import SimpleQueue
from time import monotonic
from unittest import mock

import pytest

from actors.board import Board
from actors.connection import Connection
from actors.gate import Gate
from actors.messages import Close, Ended, Open
from actors.plan import Feed, Link, Listening, Plan
from actors.ports import Flow, Inventory, Outage, Wait
from actors.runtime import Runtime, wait_for_all
from actors.ticket import Ticket, wait
from actors.values import TOPIC, Message, Outgoing, Source
from eventbus import Broker
from eventbus.transports import adapter_for
from tests.core.helpers import LONG, in_background
from tests.support import free_port


def link_to(url, gate=None):
    gate = gate or Gate("east", 100, None)
    return Link("east", adapter_for(Broker(url), "tree"), gate, gate)


def declaration(key):
    source = Source("queue", "jobs", consume=False)
    return Listening(key, (Feed(f"{key}/east", "east", source),), None)


@pytest.fixture
def runtime():
    runtime = Runtime(Plan(), None, lambda _: None, lambda _: None)
    yield runtime
    runtime.end(1)


def test_parts_that_go_and_come_back_before_the_supervisor_looks_are_kept(runtime, mqtt_url):
    changes = []
    for _ in range(3):
        runtime.set_link(link_to(mqtt_url))
        runtime.listen(declaration("$1"))
        changes += [runtime.unlisten("$1"), runtime.remove_link("east")]
    runtime.set_link(link_to(mqtt_url))
    changes.append(runtime.listen(declaration("$1")))
    runtime.start()
    deadline = monotonic() + LONG
    assert wait_for_all(changes, deadline) is True
    assert runtime.wait_until(lambda: not runtime.board.unready, deadline)
    assert {"east/outbox", "east/out", "$1/east"} <= runtime.board.parts.keys()


def test_a_link_with_a_new_transport_keeps_what_is_pending(runtime, mqtt_url):
    runtime.start()
    runtime.set_link(away := link_to(f"mqtt://127.0.0.1:{free_port()}"))
    runtime.listen(declaration("$1"))
    away.inlet.put(Outgoing(TOPIC, Message("t", b""), ticket := Ticket()))
    for _ in range(3):
        runtime.set_link(link_to(mqtt_url, away.gate))
    assert wait(ticket, LONG) is True
    assert runtime.wait_until(lambda: not runtime.board.unready, monotonic() + LONG)


@pytest.mark.parametrize("stage", ["closing", "not yet opened"])
def test_a_connection_that_ends_tells_a_flow_at_any_stage(stage):
    told, link = SimpleQueue(), mock.Mock()
    flow, wire = Flow("east", None, 0, told.put), link.transport.wire.return_value
    wire.fileno.return_value, wire.turn.return_value = None, Wait(None)
    (wire.close if stage == "closing" else wire.connect).side_effect = cut = Outage("cut")
    connection = Connection("east/in", link, None, Board(lambda _: None))
    connection.ref.tell(Open(flow))
    connection.ref.tell(Close(flow))
    connection.spawn()
    assert told.get(timeout=LONG) == Ended(cut)


def test_a_claim_on_the_store_is_handed_over_once_however_threads_interleave():
    claiming, go = threading.Event(), threading.Event()

    def claim(size):
        if size == 2:
            claiming.set()
            go.wait(LONG)
        return size

    gate = Gate("east", 100, None)
    gate.open(mock.Mock(inventory=Inventory({}, {}), claim=claim))
    first, second = (Outgoing(TOPIC, Message("t", b), Ticket(), spool=True) for b in (b"1", b"22"))
    gate.put(first)
    put = in_background(gate.put, second)
    claiming.wait(LONG)
    taken = gate.take_claim()
    go.set()
    assert put() and taken + gate.take_claim() == 3
