"""The pytest plugin. Every pytest run loads it, so it imports nothing until a test asks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from eventbus.testing._bus import TestBus


@pytest.fixture
def event_bus() -> Iterator[TestBus]:
    """A started `TestBus`. A handler's error that the test has not seen is raised at teardown."""
    from eventbus.testing._bus import TestBus

    with TestBus() as bus:
        yield bus
