"""From Python 3.14, an annotation may name what does not exist at run time, with no quotes."""

import sys

import pytest

from eventbus import Bus, ConfigError

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="needs Python 3.14")


def handler_with(parameters):
    names = {"__name__": __name__}
    exec(f"def handle({parameters}) -> Absent: return type(event.data).__name__", names)
    return names["handle"]


@pytest.mark.parametrize(
    ("parameters", "decoded"),
    [("event: Event[float], db: Session = None", "float"), ("event: Unknown", "int")],
)
def test_names_that_only_a_type_checker_sees_do_no_harm(parameters, decoded):
    with Bus() as bus:
        bus.subscribe("a", handler_with(parameters))
        assert bus.request("a", 1) == decoded


def test_a_missing_data_type_is_named():
    with pytest.raises(ConfigError, match=r"Event\[Order\], which cannot be resolved"):
        Bus().subscribe("a", handler_with("event: Event[Order]"))
