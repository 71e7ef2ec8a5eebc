"""The conformance suite on RabbitMQ. Each class has a virtual host, and must leave it empty."""

import pytest

from eventbus.testing.conformance import Conformance
from tests.support import wait_until
from tests.support.cutting import CutByProxy


def _clean_vhost(rabbit):
    if not rabbit.running:
        rabbit.start()
    with rabbit.vhost() as vhost:
        yield vhost
        wait_until(lambda: not vhost.queues(), message=vhost.queues)


class TestRabbit3(CutByProxy, Conformance):
    @pytest.fixture(scope="class")
    @classmethod
    def host(cls, _rabbit3):
        yield from _clean_vhost(_rabbit3)

    @pytest.fixture
    def broker(self, host, cuttable):
        return cuttable(host.url)


class TestRabbit4(TestRabbit3):
    @pytest.fixture(scope="class")
    @classmethod
    def host(cls, _rabbit4):
        yield from _clean_vhost(_rabbit4)


class TestRabbit4Quorum(TestRabbit4):
    @pytest.fixture
    def broker(self, host):
        return f"{host.url}?queue_type=quorum"

    @pytest.fixture(autouse=True)
    def _remember_host(self, host):
        self._host = host

    def cut_connections(self, broker):
        """Here the broker closes them, as at an operator's command."""
        self._host.close_connections()
