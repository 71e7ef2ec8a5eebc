import pytest

from eventbus import Bus


@pytest.fixture(params=["in-process", "mqtt", "amqp"])
def bus(request):
    fixture = {"mqtt": "mosquitto", "amqp": "vhost4"}.get(request.param)
    url = fixture and request.getfixturevalue(fixture).url
    with Bus(url) as started:
        yield started
