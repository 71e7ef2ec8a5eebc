"""The hooks that a subclass may override, and the fixtures that the tests are given."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

from eventbus import Bus
from eventbus.testing.conformance._features import Features
from eventbus.testing.conformance._rig import Lane, Rig

if TYPE_CHECKING:
    from collections.abc import Iterator
    from pathlib import Path

    from eventbus import Broker, Group, Queue


class ConformanceBase:
    """A subclass gives a `broker` fixture: None, a URL or a `Broker`."""

    features: Features | None = None
    """What the transport can do. None stands for `Features.of(broker)`."""

    def make_bus(self, broker: str | Broker | None, **options: Any) -> Bus:
        """A bus that is not started, or anything with the same blocking methods."""
        return Bus(broker, **options)

    def provision(self, address: Queue | Group) -> None:
        """Make a queue or a group before a test uses it, where the bus cannot declare it."""

    @pytest.fixture
    def store(self) -> Path | None:
        """Override this to give the bus a store."""
        return None

    @pytest.fixture
    def rig(self, broker: str | Broker | None, store: Path | None) -> Iterator[Rig]:
        features = self.features or Features.of(broker, store=store is not None)
        rig = Rig(features, partial(self.make_bus, broker), store, self.provision)
        yield rig
        rig.close()

    @pytest.fixture
    def bus(self, rig: Rig) -> Bus:
        return rig.bus()

    @pytest.fixture
    def lane(self, rig: Rig, bus: Bus) -> Lane:
        return rig.lane(bus)

    @pytest.fixture
    def dedicated(self, rig: Rig, bus: Bus) -> Lane:
        return rig.lane(bus, "dedicated")

    @pytest.fixture(params=["transient", "dedicated"])
    def either(self, request: pytest.FixtureRequest, rig: Rig, bus: Bus) -> Lane:
        return rig.lane(bus, request.param)

    @pytest.fixture(params=["group", "queue"])
    def durable(self, request: pytest.FixtureRequest, rig: Rig, bus: Bus) -> Lane:
        return rig.lane(bus, request.param)
