"""The whole suite."""

from eventbus.testing.conformance._addresses import AddressTests
from eventbus.testing.conformance._dead_letters import DeadLetterTests
from eventbus.testing.conformance._life import LifecycleTests
from eventbus.testing.conformance._limits import LimitTests
from eventbus.testing.conformance._pools import PoolTests
from eventbus.testing.conformance._publishing import PublishTests
from eventbus.testing.conformance._refusals import RefusalTests
from eventbus.testing.conformance._retries import RetryTests
from eventbus.testing.conformance._settlement import SettlementTests
from eventbus.testing.conformance._topics import TopicTests


class Conformance(
    TopicTests,
    AddressTests,
    PublishTests,
    SettlementTests,
    RetryTests,
    DeadLetterTests,
    LimitTests,
    PoolTests,
    LifecycleTests,
    RefusalTests,
):
    """Subclass this as `TestSomething`, with a `broker` fixture and the transport's `features`.

    The `store` fixture, `make_bus` and `provision` can be overridden too; its other fixtures and
    its tests may change in any release. Every name that a test uses on the broker starts with
    `conformance-`, is unique, and is deleted afterwards.
    """
