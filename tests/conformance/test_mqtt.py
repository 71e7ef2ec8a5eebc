"""The conformance suite on Mosquitto, with its default limits, on aedes and on RabbitMQ."""

import dataclasses

import pytest

from eventbus import Bus
from eventbus.testing.conformance import Conformance, Features
from tests.support import Aedes, Mosquitto
from tests.support.cutting import CutByProxy


@pytest.fixture(scope="module")
def server():
    with Mosquitto() as mosquitto:
        yield mosquitto


class TestMqtt5(CutByProxy, Conformance):
    @pytest.fixture
    def broker(self, server, cuttable):
        return cuttable(server.url)


class TestMqtt311(CutByProxy, Conformance):
    @pytest.fixture
    def broker(self, server, cuttable):
        return f"{cuttable(server.url)}?mqtt_version=3.1.1"


class TestMqtt5WithStore(TestMqtt5):
    @pytest.fixture
    def store(self, tmp_path):
        return tmp_path / "events.db"


@pytest.mark.slow
class TestInsideAnAcl(Conformance):
    topic_prefix = "plant/tests"

    @pytest.fixture(scope="class")
    @classmethod
    def broker(cls):
        with Mosquitto(acl="topic readwrite plant/tests/#") as mosquitto:
            yield f"{mosquitto.url}?private_prefix=plant/tests/bus"


@pytest.mark.slow
class TestAedes(Conformance):
    @pytest.fixture(scope="class")
    @classmethod
    def broker(cls):
        with Aedes() as aedes:
            yield aedes.url

    @pytest.fixture(autouse=True)
    def _repeated_wait(self, monkeypatch):
        """aedes confirms an event before it routes it, so one wait can end too early."""

        def wait_idle(bus, timeout=None, once=Bus.wait_idle):
            for _ in range(3):
                once(bus, timeout)

        monkeypatch.setattr(Bus, "wait_idle", wait_idle)


class TestRabbitMqtt(CutByProxy, Conformance):
    features = dataclasses.replace(
        Features.of("mqtt://localhost"), sharing=False, dots_in_words=False, ttl_step=0.5
    )

    @pytest.fixture
    def broker(self, rabbit4, cuttable):
        return cuttable(rabbit4.mqtt_url)
