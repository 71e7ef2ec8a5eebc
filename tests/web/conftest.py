import contextlib

import pytest

from eventbus import Bus, web
from tests.web.helpers import TOKEN, Billing, client


@pytest.fixture
def bus():
    bus = Bus(name="shop")
    bus.start()
    yield bus
    bus.stop(1)


@pytest.fixture
def billing(bus):
    billing = Billing(bus)
    billing.give_up(a1={"n": 1}, a2={"n": 2}, b1={"reject": "No such card."})
    return billing


@pytest.fixture
def serve():
    """Start servers that end with the test."""
    with contextlib.ExitStack() as stack:
        yield lambda bus, listen=0, token=TOKEN: stack.enter_context(web.serve(bus, listen, token))


@pytest.fixture
def server(bus, serve):
    return serve(bus)


@pytest.fixture
def http(server):
    """A client that has the token."""
    with client(server.url, TOKEN) as http:
        yield http
