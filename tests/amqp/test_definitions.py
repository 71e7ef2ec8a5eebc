"""What `topology()` remembers of a bus's publishes. It needs no broker."""

import re

from eventbus import Bus, Exchange, Queue

URL = "amqp://127.0.0.1:1"


def topics_written(bus):
    return {row["exchange"]: row["write"] for row in bus.topology()["topic_permissions"]}


def test_a_later_subscription_forgets_no_publish():
    bus = Bus(URL)
    bus.publish(Exchange("audit", "topic", key="login"))
    bus.publish("orders.new")
    bus.publish(Queue("jobs"))
    bus.subscribe("a", print, group="g")
    assert topics_written(bus) == {"events": r"^(orders\.new)$", "audit": "^(login)$"}
    definitions = bus.topology(delays=False)
    assert {row["name"] for row in definitions["exchanges"]} == {"events", "audit"}
    assert "jobs" in {row["name"] for row in definitions["queues"]}
    assert re.search(definitions["permissions"][0]["write"], "audit")


def test_countless_topics_are_granted_as_all():
    bus = Bus(URL)
    bus.publish(Exchange("audit", "topic", key="login"))
    for n in range(5000):
        bus.publish(f"orders.{n}")
    assert topics_written(bus) == {"events": ".*", "audit": "^(login)$"}
