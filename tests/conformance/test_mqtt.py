"""The conformance suite on Mosquitto, with its default limits."""

import pytest

from eventbus.testing.conformance import Conformance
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
