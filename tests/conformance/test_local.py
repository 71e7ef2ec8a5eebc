"""The conformance suite in this process."""

import pytest

from eventbus.testing.conformance import Conformance


class TestInProcess(Conformance):
    @pytest.fixture
    def broker(self):
        return None


class TestInProcessWithStore(TestInProcess):
    @pytest.fixture
    def store(self, tmp_path):
        return tmp_path / "events.db"
