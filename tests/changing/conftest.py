import contextlib

import pytest

from eventbus import Bus
from tests.amqp.conftest import peer
from tests.changing.helpers import TIMEOUT

__all__ = ["peer"]


@pytest.fixture
def url(request, tmp_path):
    """The broker that the test names. On "assume" and "amqp1" an operator has made `billing`."""
    kind = request.param
    if kind == "sqlite":
        return f"sqlite:///{tmp_path}/events.db"
    if kind == "postgres":
        return request.getfixturevalue("pg").url
    if kind == "mqtt":
        return request.getfixturevalue("mqtt_url")
    url = request.getfixturevalue("vhost3" if kind.endswith("3") else "vhost4").url
    if kind in ("assume", "amqp1"):
        channel = request.getfixturevalue("peer")(url)
        channel.exchange_declare("events", "topic", durable=True)
        # The broker would soon drop an event that was handed back by requeueing it. A lower limit
        # could also be used up by changes of the window, before the queue's type is known.
        arguments = {"x-queue-type": "quorum", "x-delivery-limit": 4}
        for name in ("billing", "billing.dead"):
            channel.queue_declare(name, durable=True, arguments=arguments)
        for pattern in ("orders.#", "refunds.#"):
            channel.queue_bind("billing", "events", pattern)
        return f"{url}?topology=assume" if kind == "assume" else url.replace("amqp", "amqp1", 1)
    return f"{url}?queue_type=quorum" if kind.startswith("quorum") else url


@pytest.fixture
def start(url):
    """Start buses on the test's broker, which stop before it goes."""
    with contextlib.ExitStack() as stack:

        def start(query="", **options):
            joint = "&" if "?" in url else "?"
            bus = stack.enter_context(Bus(url + (query and joint + query), **options))
            bus.wait_ready(TIMEOUT)
            return bus

        yield start
