import dataclasses

import pika
import pytest

from eventbus import Exchange, Group
from eventbus._topics import dotted
from eventbus.testing.conformance import Conformance, Features
from tests.amqp1.helpers import as_amqp1, listen
from tests.support.cutting import CutByProxy


@pytest.fixture(scope="module")
def shared_vhost(_rabbit4):
    with _rabbit4.start().vhost() as vhost:
        yield vhost


class TestRabbitMQ(CutByProxy, Conformance):
    features = dataclasses.replace(
        Features.of("amqp1://localhost"),
        topics=True,
        wildcards=True,
        groups=True,
    )

    @pytest.fixture
    def broker(self, shared_vhost, cuttable):
        with pika.BlockingConnection(pika.URLParameters(f"{shared_vhost.url}?heartbeat=0")) as pipe:
            self.channel = pipe.channel()
            self.channel.exchange_declare("events", "topic", durable=True)
            yield as_amqp1(cuttable(shared_vhost.url))

    def provision(self, address):
        self.channel.queue_declare(address.name, durable=True)
        if isinstance(address, Group):
            patterns = [address.pattern] if isinstance(address.pattern, str) else address.pattern
            for pattern in patterns:
                self.channel.queue_bind(address.name, "events", dotted(pattern))

    def test_a_fanout_exchange_reaches_transient_queues_and_groups(self, rig, bus):
        """The suite's own leaves it to the bus to bind the group."""
        name = rig.queue().name
        self.channel.queue_bind(name, "amq.fanout")
        fanout = Exchange("amq.fanout", "fanout")
        inboxes = listen(bus, fanout), listen(bus, fanout, group=name)
        bus.publish(Exchange("amq.fanout", "fanout", "any.key"), rig.word)
        assert [inbox.wait() for inbox in inboxes] == [[rig.word]] * 2
