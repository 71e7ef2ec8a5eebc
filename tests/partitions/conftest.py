import pytest

from tests.cli.conftest import _environment, spawn  # noqa: F401
from tests.core.conftest import make_bus  # noqa: F401
from tests.sql.conftest import db, on_postgres, on_sqlite, program, start  # noqa: F401


@pytest.fixture(params=["classic", "quorum"])
def queue_type(request):
    return request.param
