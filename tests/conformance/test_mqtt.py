"""The conformance suite on Mosquitto, with its default limits, and on RabbitMQ's MQTT plugin."""

import dataclasses

import pytest

from eventbus.testing.conformance import Conformance, Features
from tests.support import Mosquitto


@pytest.fixture(scope="module")
def server():
    with Mosquitto() as mosquitto:
        yield mosquitto


class TestMqtt5(Conformance):
    @pytest.fixture
    def broker(self, server):
        return server.url


class TestMqtt311(Conformance):
    @pytest.fixture
    def broker(self, server):
        return f"{server.url}?mqtt_version=3.1.1"


class TestMqtt5WithStore(TestMqtt5):
    @pytest.fixture
    def store(self, tmp_path):
        return tmp_path / "events.db"


class TestRabbitMqtt(Conformance):
    features = dataclasses.replace(
        Features.of("mqtt://localhost"), sharing=False, dots_in_words=False, ttl_step=0.5
    )

    @pytest.fixture
    def broker(self, rabbit4):
        return rabbit4.mqtt_url
