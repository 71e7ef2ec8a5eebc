"""What the fault campaign has found in partitioned groups, and in RabbitMQ."""

from unittest.mock import Mock

import pika
import pytest

from actors.model import GroupMember, QueueSpec
from eventbus.transports.amqp import _frames
from eventbus.transports.amqp._roster import Announcement, Roster
from eventbus.transports.amqp._topology import Layout
from eventbus.transports.amqp._window import Window
from tests.support import RabbitCluster, wait_until


def roster_with(*others):
    roster = Roster(GroupMember("me"), 4)
    for name in others:
        roster.hear(Announcement(name), 0)
    return roster


def names(roster):
    return {member.name for member in roster.members}


def test_a_hand_over_is_forgotten_once_the_new_owner_holds_the_partition():
    roster = roster_with("other")
    roster.released(1, 100.0)
    assert roster.was_handed_over(1, 100.1)
    roster.hear(Announcement("other", frozenset({1})), 100.1)
    assert not roster.was_handed_over(1, 101.0)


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


def test_a_quorum_partition_gets_its_next_consumer_before_it_loses_the_last():
    channel, sent = Mock(closing=False), []
    channel.call = lambda calls, done: (sent.extend(calls), done([]))
    spec = QueueSpec("group", "g", partitions=1, partition=0)
    window = Window(Mock(), channel, Mock(), spec, Layout("g"), Mock())
    window.resize(2)
    window.delivered(2)
    window.resize(10)
    consume, cancel = _frames.CONSUME, _frames.cancel("11").method[:4]
    methods = [call.method[:4] for call in sent]
    assert [one for one in methods if one in (consume, cancel)] == [consume, consume, cancel]
    assert window.granted == 8


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_what_a_cluster_keeps_for_the_clients_of_a_lost_node(launch):
    """A plain client holds events 0 and 1 by a cancelled consumer, and 2 and 3 by another."""
    cluster = launch(RabbitCluster())
    urls = cluster.urls(cluster.nodes[0].vhost())
    survivor, lost = (
        pika.BlockingConnection(pika.URLParameters(f"{url}?heartbeat=0")).channel()
        for url in (urls[0], urls[2])
    )

    def consume(channel, queue, count):
        got = []
        channel.basic_qos(prefetch_count=count)
        tag = channel.basic_consume(queue, lambda *delivery: got.append(int(delivery[3])))
        wait_until(lambda: channel.connection.process_data_events() or len(got) == count, 60)
        return tag, got

    def counts(queue):
        found = survivor.queue_declare(queue, passive=True).method
        return found.message_count, found.consumer_count

    lost.queue_declare("lock", exclusive=True)
    for queue, single in (("shared", False), ("single", True)):
        arguments = {"x-queue-type": "quorum", "x-single-active-consumer": single}
        survivor.queue_declare(queue, durable=True, arguments=arguments)
        for number in range(6):
            survivor.basic_publish("", queue, str(number))
        lost.basic_cancel(consume(lost, queue, 2)[0])
        consume(lost, queue, 2)
    cluster.nodes[2].kill()

    wait_until(lambda: (counts("shared"), counts("single")) == ((4, 2), (6, 0)), 60)
    assert consume(survivor, "shared", 4)[1] == [2, 3, 4, 5]
    assert consume(survivor, "single", 6)[1] == [0, 1, 2, 3, 4, 5]
    with pytest.raises(pika.exceptions.ChannelClosedByBroker) as refusal:
        survivor.queue_declare("lock", exclusive=True)
    assert refusal.value.reply_code == 405
    survivor.connection.close()
