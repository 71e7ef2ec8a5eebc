"""Handing back works beside released members, and with what the release had provisioned."""

import pytest

from eventbus import Bus
from tests.changing.helpers import TIMEOUT, Member, on, send
from tests.released.conftest import released, released_source
from tests.released.test_permissions import exported
from tests.support import VirtualHost, wait_until

__all__ = ["released", "released_source"]


@on("classic")
def test_a_released_member_takes_what_a_current_one_hands_back(start, url, released):
    member = Member(start(), "refunds.#")
    released.start([url])
    released.subscribe("group:billing")
    send(member.bus, "orders.made", range(10))

    wait_until(lambda: len(released.calls()) >= 10, TIMEOUT, released.calls)
    calls = sorted((call["data"], call["topic"], call["attempt"]) for call in released.calls())
    assert calls == [(number, "orders.made", 1) for number in range(10)]
    member.reach("requeued", 1)
    assert member.count("dead") == 0


@pytest.mark.parametrize("queue_type", ["classic", "quorum"])
def test_the_released_definitions_and_permissions_suffice(rabbit4, launch, queue_type):
    rabbit4.add_user("shop", "secret")
    vhost = launch(VirtualHost(rabbit4, "shop"))
    rabbit4.import_definitions(exported(queue_type))
    before = vhost.queues().keys()
    url = f"{vhost.url.replace('guest:guest', 'shop:secret')}?topology=assume"

    with Bus(f"{url}&queue_type={queue_type}", name="shop") as bus, Bus(url, name="shop") as other:
        old, new = Member(bus, "orders.paid"), Member(other, "orders.#")
        send(bus, "orders.created", range(10))
        assert new.wait(10) == list(range(10))
        old.reach("requeued", 1)
        assert old.count("dead") == 0

        new.subscription.unsubscribe()
        send(bus, "orders.created", ["alone"])
        old.reach("dead", 1)
        assert bus.status().ready
        assert vhost.queues().keys() == before
