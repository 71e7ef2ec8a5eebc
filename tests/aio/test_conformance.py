"""The conformance suite, through `AsyncBus`."""

import pytest

from eventbus.testing.conformance import Conformance
from tests.aio.blocking import BlockingBus, Loop
from tests.support import Mosquitto, wait_until
from tests.support.cutting import CutByProxy


@pytest.fixture(scope="module")
def server():
    with Mosquitto() as mosquitto:
        yield mosquitto


class ThroughAsyncBus(CutByProxy, Conformance):
    loop = None

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def _loop(cls):
        cls.loop = Loop()
        yield
        cls.loop.close()

    def make_bus(self, broker, **options):
        # The consumer that the suite kills runs in a process without fixtures.
        return BlockingBus(self.loop or Loop(), broker, **options)


class TestInProcess(ThroughAsyncBus):
    @pytest.fixture
    def broker(self):
        return None


@pytest.mark.slow
class TestMosquitto(ThroughAsyncBus):
    @pytest.fixture
    def broker(self, server, cuttable):
        return cuttable(server.url)


@pytest.mark.slow
class TestRabbit4(ThroughAsyncBus):
    @pytest.fixture(scope="class")
    @classmethod
    def host(cls, _rabbit4):
        if not _rabbit4.running:
            _rabbit4.start()
        with _rabbit4.vhost() as vhost:
            yield vhost
            wait_until(lambda: not vhost.queues(), message=vhost.queues)

    @pytest.fixture
    def broker(self, host, cuttable):
        return cuttable(host.url)
