import pytest

from tests.amqp.conftest import peer, start
from tests.amqp1.helpers import Site

__all__ = ["peer", "start"]


@pytest.fixture
def site(vhost4, peer):
    """A virtual host on RabbitMQ 4 with the bus's exchange and the queue "jobs"."""
    site = Site(vhost4, peer(vhost4.url))
    site.channel.exchange_declare("events", "topic", durable=True)
    site.provision("jobs")
    return site
