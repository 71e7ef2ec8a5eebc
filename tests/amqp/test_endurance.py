"""Many events, many faults and many subscriptions."""

import gc
import logging
import sysconfig
import threading

import psutil
import pytest

from actors.ports import Outage
from actors.supervision import Backoff
from eventbus import Bus, Group
from tests.amqp.helpers import Inbox, listen
from tests.support import wait_until

pytestmark = pytest.mark.slow


@pytest.mark.timeout(300)
@pytest.mark.usefixtures("prompt_reconnects")
def test_no_event_is_lost_through_fifty_cuts_and_three_restarts(rabbit4, proxy, start):
    vhost, seen = rabbit4.vhost(), set()
    link = proxy(vhost.url)
    bus = start(link.url)
    bus.subscribe("a", lambda event: seen.add(event.data), group="g").wait_ready(10)
    for fault in range(50):
        before = len(seen)
        for n in range(fault * 2000, (fault + 1) * 2000):
            bus.publish("a", n, timeout=60)
        wait_until(lambda: len(seen) > before, 60, bus.status)  # noqa: B023
        link.cut()
        if fault in (10, 25, 40):
            rabbit4.restart(kill=fault != 25)
    bus.flush(60)
    wait_until(lambda: len(seen) == 100_000, 60, lambda: f"{len(seen)} events\n{bus.status()}")
    bus.stop()
    vhost.delete()


@pytest.mark.timeout(300)
@pytest.mark.usefixtures("prompt_reconnects")
def test_a_thousand_reconnects_leave_nothing_behind(vhost4, proxy, start, caplog, monkeypatch):
    monkeypatch.setattr(Outage, "backoff", Backoff(first=0.001, most=0.01))  # Only to save time.
    caplog.set_level(logging.CRITICAL, "eventbus")
    link = proxy(vhost4.url)
    bus = start(link.url)
    inboxes = [listen(bus, "a"), listen(bus, "a", group="g")]

    def reconnect(times):
        for _ in range(times):
            accepted = link.accepted
            link.cut()
            wait_until(lambda: link.accepted >= accepted + 2 and bus.status().ready, 20)  # noqa: B023
        gc.collect()
        return psutil.Process().num_fds(), threading.active_count(), len(gc.get_objects())

    files, threads, objects = reconnect(5)
    after = reconnect(1000)
    assert after[0] <= files + 2 and after[1] <= threads + 6 and after[2] < objects + 2000
    wait_until(lambda: (len(vhost4.queues()), len(vhost4.connections())) == (3, 2))
    bus.publish("a", 1)
    assert [inbox.wait(1).data for inbox in inboxes] == [[1], [1]]


def test_a_thousand_subscriptions_open_recover_and_go(vhost4, proxy, start):
    link, inbox = proxy(vhost4.url), Inbox()
    bus = Bus(link.url)
    bus.declare(Group("g", "none"))
    # Free-threaded Python takes many times as long to start a thread.
    count = 200 if sysconfig.get_config_var("Py_GIL_DISABLED") else 1000
    for n in range(count):
        bus.subscribe(f"a.{n}", inbox)
    start(bus, timeout=60)
    link.cut()
    wait_until(
        lambda: link.accepted == 4 and bus.status().ready,
        60,
        lambda: (link.accepted, bus.status().message),
    )
    for n in range(count):
        bus.publish(f"a.{n}", n)
    assert sorted(inbox.wait(count, 60).data) == list(range(count))
    bus.stop()
    wait_until(lambda: vhost4.queues().keys() == {"g", "g.dead"}, 30)
