"""What the fault campaign has found in partitioned groups, and in RabbitMQ."""

from actors.model import GroupMember
from eventbus.transports.amqp._roster import Announcement, Roster


def roster_with(*others):
    roster = Roster(GroupMember("me"), 4)
    for name in others:
        roster.hear(Announcement(name), 0)
    return roster


def names(roster):
    return {member.name for member in roster.members}


def test_a_silent_member_is_forgotten_though_the_broker_counts_too_many():
    roster = roster_with("alive", "lost")
    for now in range(6):
        roster.hear(Announcement("alive"), now)
        assert roster.counted(4, now).asks
    assert names(roster) == {"me", "alive"}


def test_a_silent_member_is_forgotten_only_while_a_partition_has_no_consumer():
    roster = roster_with("lost")
    for now in range(6):
        roster.counted(2, now)
    assert names(roster) == {"me", "lost"}
    roster.unconsumed = 3
    for now in range(6, 12):
        roster.counted(2, now)
    assert names(roster) == {"me"}


def test_a_lock_is_given_up_for_lost_only_while_its_partition_has_no_consumer():
    roster = roster_with()
    for now in range(20):
        roster.counted(2, now)  # The broker goes on counting the lock's owner.
        roster.refused(0, now, consumed=True)
    assert roster.generation == 0
    for now in range(20, 27):
        roster.counted(2, now)
        roster.refused(0, now, consumed=False)
    assert roster.generation == 1
