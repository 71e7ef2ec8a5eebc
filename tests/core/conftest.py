import contextlib

import pytest

from eventbus import Bus, Unsent


@pytest.fixture
def make_bus():
    """Make buses that are stopped when the test ends."""
    buses = []

    def make(*arguments, **options):
        buses.append(Bus(*arguments, **options))
        return buses[-1]

    yield make
    for bus in buses:
        with contextlib.suppress(Unsent):
            bus.stop(1)


@pytest.fixture
def url(request):
    """For `parametrize(..., indirect=True)`: "local", "mqtt" or "amqp"."""
    if request.param == "local":
        return None
    return request.getfixturevalue("mosquitto" if request.param == "mqtt" else "vhost4").url
