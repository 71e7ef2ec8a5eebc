"""The whole suite."""

from eventbus.testing.conformance._addresses import Addresses
from eventbus.testing.conformance._dead_letters import DeadLetters
from eventbus.testing.conformance._life import Life
from eventbus.testing.conformance._limits import Limits
from eventbus.testing.conformance._pools import Pools
from eventbus.testing.conformance._publishing import Publishing
from eventbus.testing.conformance._refusals import Refusals
from eventbus.testing.conformance._retries import Retries
from eventbus.testing.conformance._settlement import Settlement
from eventbus.testing.conformance._topics import Topics


class Conformance(
    Topics, Addresses, Publishing, Settlement, Retries, DeadLetters, Limits, Pools, Life, Refusals
):
    """Subclass this as `TestSomething`, with a `broker` fixture and the transport's `features`.

    The `store` fixture, `make_bus` and `provision` can be overridden too; its other fixtures and
    its tests may change in any release. Every name that a test uses on the broker starts with
    `conformance-`, is unique, and is deleted afterwards.
    """
