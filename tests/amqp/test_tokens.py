"""OAuth 2 tokens that expire while the bus is connected, with RabbitMQ's own plugin."""

import base64
import hmac
import json
import time

import pytest

from eventbus import Broker, Bus, Exchange, Queue, Refused, Secret
from tests.amqp.helpers import Inbox, listen, says
from tests.support import RabbitMQ, wait_until

pytestmark = pytest.mark.slow

KEY = b"a key that signs the tokens of these tests alone"


def encoded(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


ADVANCED = """[
  {rabbit, [{auth_backends, [rabbit_auth_backend_oauth2, rabbit_auth_backend_internal]}]},
  {rabbitmq_auth_backend_oauth2, [
    {resource_server_id, <<"mq">>},
    {key_config, [{signing_keys, #{<<"k">> => {map,
      #{<<"kty">> => <<"oct">>, <<"alg">> => <<"HS256">>, <<"k">> => <<"KEY">>}}}}]}]}
].""".replace("KEY", encoded(KEY))


@pytest.fixture(scope="module")
def server():
    with RabbitMQ(4, plugins=["auth_backend_oauth2"], advanced=ADVANCED) as broker:
        yield broker


class Token:
    """A file that holds a token, which allows all but writing to amq.fanout."""

    def __init__(self, path):
        self.path, self.expires = path, 0

    def issue(self, seconds):
        self.expires = int(time.time()) + seconds
        writes = [f"mq.write:*/{name}/*" for name in ("event*", "amq.default", "g*")]
        scope = ["mq.configure:*/*", "mq.read:*/*/*", *writes]
        claims = {"sub": "app", "aud": ["mq"], "exp": self.expires, "scope": scope}
        text = ".".join(
            encoded(json.dumps(p).encode()) for p in ({"alg": "HS256", "kid": "k"}, claims)
        )
        fresh = self.path.with_suffix(".new")
        fresh.write_text(f"{text}.{encoded(hmac.digest(KEY, text.encode(), 'sha256'))}")
        fresh.replace(self.path)


@pytest.fixture
def token(tmp_path):
    return Token(tmp_path / "token")


@pytest.fixture
def inbox():
    return Inbox()


@pytest.fixture
def bus(server, token, inbox, start):
    """A bus whose token expires within three seconds."""
    with server.vhost() as vhost:
        token.issue(3)
        url = vhost.url.replace("guest:guest@", "")
        bus = Bus(Broker(url, username="app", password=Secret.file(token.path)))
        bus.subscribe("a", inbox, group="g")
        start(bus, ready=False)
        wait_until(lambda: bus.status().ready or token.issue(3), 30, bus.status)
        yield bus
        bus.stop()


def test_a_renewed_token_is_used_on_both_connections(bus, token, inbox):
    expires = token.expires
    token.issue(600)
    wait_until(lambda: time.time() > expires + 1)
    for receipt in [bus.publish("a", n) for n in range(20)]:
        receipt.wait(15)
    wait_until(lambda: 19 in inbox.data)
    # The consumer logs in again too, and an event whose ack was on its way then comes twice.
    assert list(dict.fromkeys(inbox.data)) == list(range(20))
    jobs = listen(bus, Queue("g2"))
    bus.publish(Queue("g2"), 1).wait(15)
    assert jobs.wait(1).data == [1]
    with pytest.raises(Refused, match="ACCESS_REFUSED"):
        bus.publish(Exchange("amq.fanout", "fanout")).wait(15)


def test_events_wait_for_a_token_that_is_renewed_late(bus, token):
    wait_until(lambda: time.time() > token.expires + 1)
    receipt = bus.publish(Queue("g3"), 1)
    says(bus, "refused the login")
    assert not receipt.done
    token.issue(600)
    receipt.wait(30)
