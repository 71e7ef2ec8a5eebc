import asyncio
import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from urllib.parse import quote

import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from actors.health import Readiness
from eventbus import Bus, ConfigError, Group, Reject, web
from eventbus.testing import AsyncTestBus
from tests.support import free_port, wait_until
from tests.web.helpers import LONG, TOKEN, Billing, client

GUARDED = [
    ("GET", "/dead/billing"),
    ("GET", "/dead/unknown"),
    ("POST", "/dead/billing/replay"),
    ("POST", "/dead/billing/discard"),
]


def ids(response):
    return [letter["id"] for letter in response.json()["dead_letters"]]


def test_the_health_routes_answer_with_a_slash_and_to_head(bus, http):
    bus.wait_ready(LONG)
    assert [http.get(path).text for path in ("/ready/", "/live?x=1")] == ["ready\n", "live\n"]
    assert (http.head("/ready").status_code, http.head("/ready").content) == (200, b"")
    assert http.get("/status").json().items() >= bus.status().as_dict().items()
    assert http.get("/other").status_code == http.get("/static/%2E%2E/_app.py").status_code == 404
    assert http.post("/ready").status_code == 405
    bus.stop()
    assert (http.get("/ready").status_code, http.get("/ready").text) == (503, "stopped\n")


def test_metrics_are_read_from_the_bus_and_leave_its_telemetry_off(bus, billing, http):
    lines = http.get("/metrics").text.splitlines()
    (dead,) = (line for line in lines if line.startswith("eventbus_dead_letters_total{"))
    assert 'name="billing"' in dead and dead.endswith(" 3.0")
    assert bus._publisher.observer() is None


def test_queues_need_no_token_and_are_never_stale(bus, server):
    bus.declare(Group("later", "a.#"))
    with client(server.url) as http:
        for waiting in (1, 2):
            bus.publish("a.b")
            queues = http.get("/queues").json()["queues"]
            assert [(one["name"], one["waiting"]) for one in queues] == [("later", waiting)]
    assert queues[0].keys() == bus.inspect("later").as_dict().keys()


def test_a_letter_has_its_event_its_cause_and_both_times(bus, billing, http):
    letter, first = http.get("/dead/billing").json()["dead_letters"][0], bus.dead_letters("billing")
    assert (letter["id"], letter["data"], letter["reason"]) == ("a1", {"n": 1}, "failed")
    assert (letter["time"], letter["dead_at"]) == (first[0].event.time, first[0].time)
    assert "in charge" in letter["traceback"]


def test_a_query_filters_the_letters(billing, http):
    since = datetime.now(UTC).isoformat()
    billing.give_up(late={})
    for query, expected in [
        ({"limit": 1}, ["a1"]),
        ({"reason": "rejected"}, ["b1"]),
        ({"error": "customer-a"}, ["a1", "a2"]),
        ({"error": "2"}, ["a2"]),
        ({"error": "null"}, []),
        ({"since": since}, ["late"]),
    ]:
        assert ids(http.get("/dead/billing", params=query)) == expected


@pytest.mark.parametrize("action", ["replay", "discard"])
@pytest.mark.parametrize(
    ("body", "moved"),
    [
        ({"ids": ["a2", "gone"]}, ["a2"]),
        ({"ids": []}, []),
        ({"reason": "failed"}, ["a1", "a2"]),
        ({"ids": ["a1", "b1"], "error": "card"}, ["b1"]),
        ({"all": True}, ["a1", "a2", "b1"]),
    ],
)
def test_a_post_moves_what_it_chooses(bus, billing, http, action, body, moved):
    billing.fixed = True
    assert http.post(f"/dead/billing/{action}", json=body).json() == {"count": len(moved)}
    bus.wait_idle(LONG)
    assert billing.handled == (moved if action == "replay" else [])
    assert sorted(billing.dead() + moved) == ["a1", "a2", "b1"]


def test_bad_input_is_named_and_moves_nothing(billing, http):
    for body, named in [
        (b"", "Send JSON"),
        (b"\xff", "Send JSON"),
        (b"[]", "Expected `object`"),
        (b"{}", "chooses no"),
        (b'{"all": false, "ids": null}', "chooses no"),
        (b'{"all": "yes"}', "$.all"),
        (b'{"all": true, "ids": ["a1"]}', "cannot go with"),
        (b'{"all": true, "reasons": "failed"}', "`reasons`"),
        (b'{"error": ""}', "$.error"),
        (b'{"ids": "a1"}', "$.ids"),
        (b'{"reason": "faild"}', "Did you mean 'failed'"),
        (b'{"since": "yesterday"}', "ISO 8601"),
    ]:
        answer = http.post("/dead/billing/discard", content=body)
        assert answer.status_code == 400 and named in answer.json()["error"], body
    assert http.post("/dead/billing/discard?reason=failed", json={"all": True}).status_code == 400
    assert http.post("/dead/billing/discard", content=b" " * (4 * 2**20 + 1)).status_code == 413
    assert http.post("/dead/billing/purge", json={"all": True}).status_code == 404
    for query in ("limit=0", "limit=x", f"limit={10**30}", "since=x", "reason=x", "resaon=failed"):
        assert http.get(f"/dead/billing?{query}").status_code == 400, query
    assert len(billing.dead()) == 3


def test_an_unknown_group_is_told_from_an_empty_one(bus, http):
    Billing(bus)
    assert ids(http.get("/dead/billing")) == ids(http.get("/dead/$outbox")) == []
    for answer in (http.get("/dead/biling"), http.post("/dead/biling/replay", json={"all": True})):
        assert answer.status_code == 404 and "'biling'" in answer.json()["error"]


@pytest.mark.parametrize("group", ["eu/billing/replay", "100% ü?#"])
def test_any_name_can_be_in_the_path(bus, http, group):
    Billing(bus, group).give_up(a1={})
    path = f"/dead/{quote(group, safe='')}"
    assert ids(http.get(path)) == ["a1"]
    assert http.post(f"{path}/discard", json={"all": True}).json() == {"count": 1}


def test_a_transient_subscription_has_letters_too_and_any_error_can_be_sent(bus, http):
    def refuse(event):
        raise Reject("bad byte \udcff")

    name = bus.subscribe("a", refuse).name
    bus.publish("a", b"\xff", codec="bytes")
    wait_until(lambda: bus.dead_letters(name), LONG)
    (letter,) = http.get(f"/dead/{quote(name)}").json()["dead_letters"]
    assert letter["data_base64"] == "/w==" and letter["error"].startswith("bad byte")
    assert http.get("/overview").json()["dead_in_memory"] == [[name, 1]]


def test_the_overview_tells_a_stall_and_its_cause_from_the_name(bus, http):
    key = bus.subscribe("a", print, group="eu: running")._control.key
    bus.wait_ready(LONG)
    bus._runtime.health.set(key, Readiness.STALLED, "No worker: none can be started.")
    actor = http.get("/overview").json()["tree"][-1]
    assert (actor["label"], actor["state"]) == ("Subscription 'eu: running'", "stalled")
    assert actor["message"] == "No worker: none can be started."


def test_an_absent_broker_is_a_503(serve):
    with Bus(f"amqp://user:hunter2@127.0.0.1:{free_port()}") as bus:
        with client(serve(bus).url, TOKEN) as http:
            for answer in (http.get("/queues"), http.get("/dead/billing")):
                assert answer.status_code == 503 and "cannot be reached" in answer.json()["error"]
            overview = http.get("/overview")
        assert "cannot be reached" in overview.json()["queues"]["error"]
        assert "hunter2" not in overview.text


def test_clients_of_one_group_on_rabbitmq_do_not_hide_letters_from_each_other(vhost4, serve):
    with Bus(vhost4.url) as bus, client(serve(bus).url, TOKEN) as http:
        Billing(bus).give_up(**{f"e{n}": {} for n in range(30)})
        with ThreadPoolExecutor(6) as pool:
            assert set(pool.map(lambda _: len(ids(http.get("/dead/billing"))), range(6))) == {30}


@pytest.mark.parametrize(("token", "code"), [(TOKEN, 401), (None, 403), ("", 403)])
def test_letters_are_closed_without_the_token(bus, billing, serve, caplog, token, code):
    caplog.set_level(logging.DEBUG, "uvicorn")
    caplog.set_level(logging.DEBUG, "eventbus")
    wrong = [b"", b"Bearer", b"Bearer None", b"Bearer \xfc", f"Basic {TOKEN}", f"Bearer {TOKEN}x"]
    with client(serve(bus, token=token).url) as http:
        for method, path in GUARDED:
            for header in wrong:
                headers = {"Authorization": header} if header else {}
                answer = http.request(method, path, headers=headers, json={"all": True})
                assert (answer.status_code, list(answer.json())) == (code, ["error"])
        assert http.get(f"/dead/billing?token={TOKEN}").status_code == code
        public = "".join(http.get(path).text for path in ("/", "/overview", "/status", "/queues"))
    assert len(billing.dead()) == 3
    assert TOKEN not in caplog.text + public and "No such card" not in public


def test_bad_arguments_are_refused_and_the_token_is_not_shown(bus):
    for token in ("sésame", "a\nb", b"sesame", " "):
        with pytest.raises(ConfigError, match="printable ASCII") as caught:
            web.app(bus, token)
        assert "same" not in str(caught.value)
    with pytest.raises(ConfigError, match="Bus or an AsyncBus, not str"):
        web.app("amqp://localhost")
    with pytest.raises(ConfigError, match="HOST:PORT"):
        web.serve(bus, "localhost")


def test_the_application_of_an_async_bus_can_be_mounted():
    async def main():
        async with AsyncTestBus() as bus:
            bus.subscribe("a", lambda event: event.reject("no"), group="billing")
            await bus.publish("a", 1, id="a1")
            await bus.wait_idle()
            host = httpx.ASGITransport(Starlette(routes=[Mount("/ops", web.app(bus, TOKEN))]))
            async with httpx.AsyncClient(transport=host, base_url="http://host/ops") as http:
                assert (await http.get("/queues")).json()["queues"][0]["dead"] == 1
                assert (await http.get("/dead/billing")).status_code == 401
                http.headers["Authorization"] = f"bearer {TOKEN}"
                assert ids(await http.get("/dead/billing")) == ["a1"]

    asyncio.run(main())


def test_only_serving_needs_the_extra():
    program = """
import sys
sys.modules["starlette"] = sys.modules["uvicorn"] = None
import eventbus, eventbus.web._json, eventbus.cli._app
eventbus.web.app(eventbus.Bus())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=False)
    assert b"ConfigError: eventbus.web needs starlette" in done.stderr and b"[cli]" in done.stderr
