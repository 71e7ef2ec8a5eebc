"""The promises that every transport keeps, as a pytest suite.

Subclass `Conformance` in a test file, or run `pytest --pyargs eventbus.testing.conformance`
against the broker in `EVENTBUS_BROKER`.
"""

# ruff: noqa: E402

import pkgutil

import pytest

# pytest explains a failed assert only in the modules that it hears of before they are imported.
pytest.register_assert_rewrite(*(f"{__name__}.{m.name}" for m in pkgutil.iter_modules(__path__)))

from eventbus.testing.conformance._faults import FaultTests
from eventbus.testing.conformance._features import Features
from eventbus.testing.conformance._operating import OperatingTests
from eventbus.testing.conformance._partitions import PartitionTests
from eventbus.testing.conformance._routing import RoutingTests
from eventbus.testing.conformance._running import RunningTests
from eventbus.testing.conformance._settlement import SettlementTests

__all__ = ["Conformance", "Features"]


class Conformance(
    FaultTests, PartitionTests, RoutingTests, SettlementTests, RunningTests, OperatingTests
):
    """Subclass this as `TestSomething`, with a `broker` fixture and the transport's `features`.

    The `store` fixture, `make_bus`, `provision` and `cut_connections` can be overridden too; its
    other fixtures and its tests may change in any release. Every name that a test uses on the
    broker starts with `conformance-`, is unique, and is deleted afterwards.
    """
