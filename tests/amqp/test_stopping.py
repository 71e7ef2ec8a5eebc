"""A stop does not wait for the broker to delete transient queues."""

import logging

import pytest

from eventbus import Bus
from tests.support import wait_until


@pytest.mark.slow
@pytest.mark.parametrize(("count", "silent"), [(1000, False), (50, True)])
def test_many_transient_subscriptions_stop_without_a_warning(
    vhost4, proxy, start, caplog, count, silent
):
    link = proxy(vhost4.url)
    bus = Bus(link.url)
    for n in range(count):
        bus.subscribe(f"a.{n}", print)
    start(bus, patience=90)
    if silent:
        link.silence()
    bus.stop(10 if silent else 1)
    assert [one.getMessage() for one in caplog.records if one.levelno >= logging.WARNING] == []
    link.cut()
    wait_until(lambda: not vhost4.queues(), 60)
