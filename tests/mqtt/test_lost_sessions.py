"""A broker that forgets a group's session, or says that it will, is not met with silence."""

import subprocess

from eventbus import Group
from tests.mqtt.helpers import listen, restarts, send
from tests.support import Mosquitto, wait_until


def counted(bus, counter):
    return sum(part.counters.get(counter, 0) for part in bus.status().connections.values())


def warnings(caplog, text):
    return [record for record in caplog.records if text in record.getMessage()]


def test_a_session_that_a_restart_has_lost_is_reported(connect, mosquitto, version, caplog):
    bus = connect(mosquitto.url, version)
    seen = listen(bus, "a", group="g")
    bus.declare(Group("idle", "a"))
    bus.wait_ready(20)
    mosquitto.restart()
    wait_until(lambda: counted(bus, "sessions_lost") == 2, 20, bus.status)
    wait_until(lambda: warnings(caplog, "no longer has the session 'eventbus:g'"))
    bus.wait_ready(20)
    send(bus, "a", [1])
    assert seen.wait(1) == [1]


def test_a_session_that_ended_while_no_bus_ran_is_reported(connect, mosquitto, version):
    first = connect(mosquitto.url, version)
    listen(first, "a", group="g")
    first.stop()
    address = ["-h", mosquitto.host, "-p", str(mosquitto.port)]
    subprocess.run(["mosquitto_sub", *address, "-i", "eventbus:g", "-t", "a", "-E"], check=True)
    listen(bus := connect(mosquitto.url, version), "a", group="g")
    assert counted(bus, "sessions_lost") == 1


def test_a_session_that_is_new_kept_or_deleted_on_purpose_is_not_lost(connect, launch, version):
    broker = launch(Mosquitto(persistence=True))
    bus = connect(broker.url, version)
    listen(bus, "a", group="g").subscription.unsubscribe()
    bus.delete(Group("g", "a"))
    listen(bus, "a", group="g")
    broker.restart()
    wait_until(lambda: restarts(bus) >= 2 and bus.status().ready, 20, bus.status)
    assert bus.dead_letters("g") == []
    assert counted(bus, "sessions_lost") == counted(bus, "session_expiry_lowered") == 0


def test_a_lowered_session_expiry_is_reported_once(connect, rabbit4, name, caplog):
    bus = connect(rabbit4.mqtt_url)
    for group in (name, f"{name}2"):
        listen(bus, name, group=group)
    assert (counted(bus, "session_expiry_lowered"), counted(bus, "sessions_lost")) == (1, 0)
    assert len(wait_until(lambda: warnings(caplog, "keeps a session for only 86400 s"))) == 1
