"""The suite on the broker in `EVENTBUS_BROKER`, or in this process if that is not set."""

import os

import pytest

from eventbus.testing.conformance import Conformance


class TestBroker(Conformance):
    topic_prefix = os.environ.get("EVENTBUS_TOPIC_PREFIX", "")

    @pytest.fixture
    def broker(self) -> str | None:
        return os.environ.get("EVENTBUS_BROKER") or None
