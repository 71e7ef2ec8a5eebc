import json
import signal

import pytest

from eventbus import Bus, Queue, Reject
from tests.support import wait_until

STEERING = "\x1b[2J\x9b\x7f\u202e\n"


def test_tail_takes_nothing_and_escapes_control_characters(spawn, bus):
    bus.subscribe("a.#", (taken := []).append, group="billing").wait_ready(30)
    plain, exact = spawn("tail", "a.#", "-n", "3"), spawn("tail", "a.#", "-n", "3", "--json")
    plain.says("Listening")
    exact.says("Listening")
    bus.publish("a.b", {"text": STEERING}, headers={"h": STEERING})
    bus.publish("a.c", b"{oops", content_type="application/json")
    bus.publish("a.d", b"\xff")
    assert (plain.process.wait(30), exact.process.wait(30)) == (0, 0)
    assert (plain.out + exact.out).replace("\n", "").isprintable()
    assert [line.split()[1] for line in plain.out.splitlines()] == ["a.b", "a.c", "a.d"]
    first, second, third = map(json.loads, exact.out.splitlines())
    assert (first["data"], first["headers"]) == ({"text": STEERING}, {"h": STEERING})
    assert (second["data"], third["data_base64"]) == ("{oops", "/w==")
    wait_until(lambda: [event.topic for event in taken] == ["a.b", "a.d"])


def test_tail_answers_no_request_and_ends_cleanly_on_a_signal(spawn, bus):
    tail = spawn("tail", "sensors/+")
    tail.says("Listening")
    with pytest.raises(TimeoutError):
        bus.request("sensors/door", "open?", timeout=1.5)
    bus.publish("sensors/door", 1)
    tail.says("sensors/door  1")
    tail.process.send_signal(signal.SIGTERM)
    assert tail.process.wait(30) == 0


@pytest.mark.parametrize("broker", ["mosquitto", "vhost4"])
def test_dead_letters_are_listed_replayed_and_discarded(cli, request, monkeypatch, broker):
    monkeypatch.setenv("EVENTBUS_BROKER", url := request.getfixturevalue(broker).url)
    cured = []

    def handle(event):
        if not cured:
            raise Reject("no stock" + STEERING)
        cured.append(event.id)

    with Bus(url, name="shop") as bus:
        bus.subscribe("a", handle, group="billing")
        for name in "xyz":
            bus.publish("a", name, id=name)
        wait_until(lambda: len(bus.dead_letters("billing")) == 3, 30)
        listed = cli("dead", "list", "billing", "--limit", "2")
        assert listed.stdout.startswith('x  a  "x"\n  rejected at attempt 1: no stock')
        assert "\x1b" not in listed.stdout and "--limit" in listed.stderr
        cured.append("now")
        partly = cli("dead", "replay", "billing", "y", "unknown")
        assert (partly.returncode, partly.stdout) == (1, "Replayed 1\n")
        assert "for 1 id." in partly.stderr
        wait_until(lambda: cured == ["now", "y"])
        assert cli("dead", "discard", "billing").returncode == 2
        assert cli("dead", "discard", "billing", "--all", "--json").stdout == '{"discarded":2}\n'
        assert not bus.dead_letters("billing")


def test_dead_letters_in_a_store_need_no_broker(cli, tmp_path):
    with Bus(store=tmp_path / "jobs.db") as bus:
        bus.subscribe(Queue("mail"), lambda event: event.reject("why"))
        bus.publish(Queue("mail"), 1)
    letter = json.loads(cli("dead", "list", "mail", "--store", "jobs.db", "--json").stdout)
    assert (letter["data"], letter["error"]) == (1, "why")
    assert cli("dead", "replay", "mail", "--store", "jobs.db").stdout == "Replayed 1\n"
    with Bus(store=tmp_path / "jobs.db") as bus:
        bus.subscribe(Queue("mail"), (mail := []).append)
    assert [event.data for event in mail] == [1]
