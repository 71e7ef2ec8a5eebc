"""Tests of real faults: a connection that is lost, and a consumer that dies."""

import contextlib
import inspect
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import sleep

import pytest

from eventbus import Broker, Bus, ConfigError, NotReady
from eventbus.testing.conformance import _consumer
from eventbus.testing.conformance._fixtures import TIMEOUT, ConformanceBase, EventPipe, Rig, until

Fault = Callable[[], None]


def _reconnects(bus: Bus) -> int:
    return sum(part.counters.get("reconnects", 0) for part in bus.status().connections.values())


def _heartbeat(broker: str | Broker | None) -> int:
    """The broker's heartbeat, or the default if only the subclass's `make_bus` can read it."""
    with contextlib.suppress(ConfigError):
        broker = Broker(broker) if isinstance(broker, str) else broker
    return broker.heartbeat if isinstance(broker, Broker) else Broker.heartbeat


@contextlib.contextmanager
def _other_process(
    suite: ConformanceBase, broker: str | Broker | None, pipe: EventPipe, count: int, folder: Path
) -> Iterator[None]:
    """Have a child process take `count` events and settle none. Leaving `with` kills it."""
    try:
        pickled = pickle.dumps(broker)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        pytest.skip(f"The broker cannot be passed to another process: {error}")
    cls, log, taken = type(suite), folder / "consumer.log", folder / "taken"
    plain_bus = getattr(suite.make_bus, "__func__", None) is ConformanceBase.make_bus
    job = {
        "suite": (cls.__module__, inspect.getfile(cls), cls.__qualname__),
        "plain_bus": plain_bus,
        "broker": pickled,
        "name": pipe.rig.word,
        "source": pipe.source,
        "taken": taken,
    }
    taken.mkdir()
    with (
        log.open("wb") as output,
        subprocess.Popen(
            [sys.executable, "-P", _consumer.__file__],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        ) as child,
    ):
        try:
            assert child.stdin
            pickle.dump(job, child.stdin)
            child.stdin.flush()
            with contextlib.suppress(AssertionError):
                until(lambda: len(os.listdir(taken)) >= count or child.poll() is not None)
            if (got := len(os.listdir(taken))) < count:
                said = log.read_text(errors="replace").strip()
                # A subclass's `make_bus` may rest on fixtures, which the child does not have.
                if child.poll() == _consumer.NO_BUS or not (plain_bus or got):
                    cause = said.rpartition("\n")[2] or "it received nothing"
                    pytest.skip(f"make_bus gives no working bus in another process: {cause}")
                pytest.fail(f"Another process took {got} of {count} events. {said}")
            yield
        finally:
            child.kill()


class FaultTests(ConformanceBase):
    """Lost connections and dead consumers."""

    @pytest.fixture
    def lose_connections(self, rig: Rig, broker: str | Broker | None) -> Fault:
        """Calls `cut_connections`. A test that asks for this is skipped if there is none."""
        rig.need("remote")
        if getattr(self.cut_connections, "__func__", None) is ConformanceBase.cut_connections:
            self.cut_connections(broker)
        return lambda: self.cut_connections(broker)

    def test_after_a_lost_connection_the_bus_is_ready_and_receives_by_itself(
        self, lose_connections: Fault, pipe: EventPipe
    ) -> None:
        inbox = pipe.deliver(["before"])
        pipe.bus.wait_idle(TIMEOUT)
        earlier = _reconnects(pipe.bus)
        lose_connections()
        until(
            lambda: _reconnects(pipe.bus) > earlier,
            lambda: f"Nothing reconnected. Did cut_connections cut? {pipe.bus.status()}",
        )

        def heard() -> bool:
            # A transient subscription misses what is published before it is back.
            pipe.send(["after"])
            return "after" in inbox.data

        pipe.until(heard)
        pipe.until(lambda: pipe.bus.status().ready)
        pipe.send(["last"])
        pipe.until(lambda: "last" in inbox.data)

    def test_publishing_goes_on_through_a_lost_connection_and_loses_nothing(
        self, lose_connections: Fault, dedicated: EventPipe
    ) -> None:
        dedicated.declare(holding=range(20))
        receipts = [dedicated.publish(n) for n in range(20, 100)]
        with ThreadPoolExecutor(1) as pool:
            cut = pool.submit(lose_connections)
            for n in range(100, 200):
                receipts.append(dedicated.publish(n))
                if not cut.done():
                    sleep(0.002)  # So that some are on their way when a slow hook takes effect.
            cut.result()
        dedicated.send([200])
        for receipt in receipts:
            receipt.wait(TIMEOUT)
        inbox = dedicated.listen()
        dedicated.until(lambda: set(inbox.data) == set(range(201)))

    def test_unsettled_events_come_again_after_a_lost_connection(
        self, lose_connections: Fault, dedicated: EventPipe, broker: str | Broker | None
    ) -> None:
        inbox = dedicated.deliver(range(3), settle="manual")
        dedicated.bus.wait_idle(TIMEOUT)  # A call that still runs is not repeated.
        lose_connections()
        timeout = TIMEOUT + 3 * _heartbeat(broker)
        until(lambda: set(inbox.data[3:]) == {0, 1, 2}, dedicated.bus.status, timeout)
        for event in inbox.events[3:]:
            event.ack()
        dedicated.reach("acked", 3)
        assert dedicated.rest() == []

    @pytest.mark.parametrize("joins", ["before", "after"])
    def test_another_member_gets_what_a_killed_consumer_had_not_settled(
        self, rig: Rig, broker: str | Broker | None, tmp_path: Path, joins: str
    ) -> None:
        rig.need("remote", *(["sharing"] if joins == "before" else []))
        pipe = rig.pipe(rig.bus, "dedicated")
        pipe.declare(holding=range(3))
        rig.bus.stop(TIMEOUT)  # The child would share its `client_id`, if the broker has one.
        successor = pipe.on(rig.new_bus())
        inbox = successor.listen()
        with _other_process(self, broker, pipe, 3, tmp_path):
            if joins == "before":
                successor.bus.start()
                # On MQTT it is not ready for as long as the other one holds the session.
                with contextlib.suppress(NotReady):
                    successor.bus.wait_ready(0.3)
                assert inbox.data == []
        if joins == "after":
            successor.bus.start()
        timeout = TIMEOUT + 3 * _heartbeat(broker)
        until(lambda: set(inbox.data) == {0, 1, 2}, successor.bus.status, timeout)
