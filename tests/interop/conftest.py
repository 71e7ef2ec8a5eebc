from tests.amqp.conftest import peer, start
from tests.amqp1.conftest import site

__all__ = ["peer", "site", "start"]
