import pytest

from tests.supervision.stage import Stage


@pytest.fixture
def stage():
    stage = Stage()
    yield stage
    stage.close()
