"""The promises that every transport keeps, as a pytest suite.

Subclass `Conformance` in a test file, or run `pytest --pyargs eventbus.testing.conformance`
against the broker in `EVENTBUS_BROKER`.
"""

import pkgutil

import pytest

# pytest explains a failed assert only in the modules that it hears of before they are imported.
pytest.register_assert_rewrite(*(f"{__name__}.{m.name}" for m in pkgutil.iter_modules(__path__)))

from eventbus.testing.conformance._features import Features  # noqa: E402
from eventbus.testing.conformance._suite import Conformance  # noqa: E402

__all__ = ["Conformance", "Features"]
