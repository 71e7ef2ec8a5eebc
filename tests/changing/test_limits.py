"""A group's limit changes, and its backlog stays."""

import pytest

from eventbus import Bus, ConfigError, Group, Queue
from eventbus.bridges._file import build, load, reload
from tests.changing.helpers import OLD, TIMEOUT, Member, ignore, letters, on, send
from tests.support import wait_until


def leave_a_backlog(bus, count, **options):
    Member(bus, OLD, **options).subscription.unsubscribe()
    send(bus, "orders.made", range(count))


def refusal(bus):
    return wait_until(lambda: "refused" in (said := bus.status().message) and said, TIMEOUT)


@pytest.mark.parametrize(
    ("url", "overflow"),
    [
        ("classic3", "dead_letter"),
        ("classic", "drop_oldest"),
        ("quorum", "dead_letter"),
        ("sqlite", "dead_letter"),
    ],
    indirect=["url"],
)
def test_a_producer_that_declares_a_group_leaves_the_limit_to_its_consumer(start, overflow):
    leave_a_backlog(start(), 0, limit=3, overflow=overflow)
    producer = start()
    producer.declare(Group("billing", [OLD, "refunds.#"]))
    producer.wait_ready(TIMEOUT)
    send(producer, "refunds.made", range(10))

    member = Member(start(), [OLD, "refunds.#"], limit=3, overflow=overflow)
    wait_until(lambda: 9 in [event.data for event in member], TIMEOUT)
    assert [event.data for event in member] == [7, 8, 9]
    assert producer.status().ready


@on("classic")
def test_a_declaration_that_asks_for_another_limit_or_type_is_still_refused(start):
    leave_a_backlog(start(), 0, limit=3)
    (limited := start()).declare(Group("billing", OLD, limit=4))
    (typed := start("queue_type=quorum")).declare(Group("billing", OLD))
    assert "x-max-length" in refusal(limited)
    assert "x-queue-type" in refusal(typed)


@on("classic3", "quorum")
def test_on_rabbitmq_a_new_group_takes_over_and_the_old_queue_is_drained(start):
    leave_a_backlog(admin := start(), 5, limit=10)
    (hasty := start()).subscribe(OLD, ignore, group="billing", limit=20)
    assert "use a new name and drain" in refusal(hasty)
    assert "would lose every event" in refusal(hasty)
    hasty.stop(TIMEOUT)

    admin.declare(Group("billing-2", OLD, limit=20))
    admin.unbind("billing", OLD)
    send(admin, "orders.made", range(5, 25))
    member = Member(bus := start(), OLD, group="billing-2", limit=20)
    bus.subscribe(Queue("billing"), member.append, limit=10)

    assert member.wait(25) == list(range(25))
    assert {event.topic for event in member} == {"orders.made"}
    bus.wait_idle(TIMEOUT)
    left = admin.inspect("billing")
    assert (left.waiting, left.retrying, left.dead, len(member)) == (0, 0, 0, 25)


@on("mqtt", "sqlite")
def test_a_group_is_renamed_and_deleted_with_no_loss(start):
    leave_a_backlog(first := start(), 5)
    first.stop(TIMEOUT)
    (admin := start()).declare(Group("billing-2", OLD))
    admin.wait_ready(TIMEOUT)
    admin.unbind("billing", OLD)
    send(admin, "orders.made", range(5, 10))

    member = Member(bus := start(), OLD, group="billing-2")
    with bus.subscribe(Queue("billing"), member.append):
        member.wait(10)
        bus.wait_idle(TIMEOUT)
    assert member.wait(10) == list(range(10))
    bus.delete(Group("billing", OLD))
    with pytest.raises(LookupError):
        start().inspect("billing")


@on("classic")
def test_on_rabbitmq_a_limit_that_a_policy_sets_can_change_at_any_time(start, vhost4):
    def set_limit(limit):
        dead = {"dead-letter-exchange": "", "dead-letter-routing-key": "billing.dead"}
        vhost4.set_policy("^billing$", {"max-length": limit, **dead})

    set_limit(5)
    leave_a_backlog(bus := start(), 5)
    set_limit(8)
    send(bus, "orders.made", range(5, 9))
    assert [(one.reason, one.event.data) for one in letters(bus, 1)] == [("overflow", 0)]
    assert Member(bus, OLD).wait(8) == list(range(1, 9))


@on("postgres", "sqlite")
def test_a_database_takes_the_new_limit_and_keeps_what_is_over_it_as_dead_letters(start):
    leave_a_backlog(bus := start(), 5, limit=5)
    (raised := start()).declare(Group("billing", OLD, limit=8))
    send(bus, "orders.made", range(5, 8))
    assert bus.dead_letters("billing") == []
    raised.stop(TIMEOUT)

    start().declare(Group("billing", OLD, limit=6))
    send(bus, "orders.made", [8])
    assert [letter.event.data for letter in letters(bus, 3)] == [0, 1, 2]
    member = Member(start(), OLD, limit=6)
    member.wait(6)
    assert bus.replay("billing") == 3
    assert member.wait(9) == list(range(9))


@pytest.mark.parametrize("limit", [2, 10, None])
def test_a_store_keeps_its_backlog_under_a_new_limit(tmp_path, limit):
    with Bus(store=tmp_path / "events.db") as bus:
        leave_a_backlog(bus, 5, limit=5)
    bus, handled = Bus(store=tmp_path / "events.db"), []
    bus.subscribe(OLD, lambda event: handled.append(event.data), group="billing", limit=limit)
    with bus:
        bus.wait_idle(TIMEOUT)
    assert handled == list(range(5))


def test_a_reload_says_that_a_restart_raises_a_limit_in_a_database(tmp_path):
    def read(limit):
        (file := tmp_path / "bus.toml").write_text(
            f'broker = "sqlite:///{tmp_path}/events.db"\n'
            f'groups = [{{ name = "g", pattern = "a", limit = {limit} }}]'
        )
        return load(file)

    with pytest.raises(ConfigError, match="'g' has changed, which needs a restart"):
        reload(build(Bus, read(2)), read(2), read(3))
