"""`queues`, `unbind` and the filters of `dead`: on a broker, in a store and in a process."""

import contextlib
import json
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from click.testing import CliRunner

from eventbus import Bus, Group, Reject, web
from eventbus.cli import _common
from eventbus.cli._app import app
from tests.support import free_port, wait_until

TOKEN = "s3cret-token"
GROUP = "bill ing?#é%2F"


@pytest.fixture
def run(monkeypatch):
    """Run a command in this process, which is much quicker than in another."""
    monkeypatch.setattr(_common, "log_to_stderr", lambda level: None)
    monkeypatch.setenv("EVENTBUS_TOKEN", TOKEN)
    return lambda *words: CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def rows(result):
    assert result.exit_code == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def fail(event):
    if event.data == "rejected":
        raise Reject("no stock")
    raise TimeoutError(f"{event.data} & \x1b[2J")


def leave_letters(bus):
    """Leave four dead letters, and return a time between the first and the others."""

    def leave(*ids):
        for id in ids:
            bus.publish("a", id, id=id)
        wait_until(lambda: ids[-1] in [one.event.id for one in bus.dead_letters(GROUP)], 30)

    with bus.subscribe("a", fail, group=GROUP) as subscription:
        subscription.wait_ready(30)
        leave("early")
        between = datetime.now(UTC)
        leave("rejected", "late", "later")
    return between


@contextlib.contextmanager
def served(bus, token=TOKEN):
    with web.serve(bus, f"127.0.0.1:{(port := free_port())}", token):
        yield f"127.0.0.1:{port}"


@pytest.fixture(params=["database", "store", "process"])
def place(request, tmp_path):
    """The options that name a place with those letters, and that time."""
    if request.param == "database":
        with Bus(url := f"sqlite:///{tmp_path}/db") as bus:
            yield ["--broker", url], leave_letters(bus)
        return
    with Bus(store=tmp_path / "store") as bus:
        between = leave_letters(bus)
        if request.param == "process":
            with served(bus) as url:
                yield ["--url", url], between
            return
    yield ["--store", tmp_path / "store"], between


def test_filters_choose_what_is_listed_replayed_and_discarded(run, place):
    where, between = place

    def listed(*filters):
        return [one["id"] for one in rows(run("dead", "list", GROUP, *where, *filters, "--json"))]

    assert listed("--reason", "rejected") == ["rejected"]
    assert listed("--error", "late & ") == ["late"]
    assert listed("--since", between.isoformat(), "--reason", "failed") == ["late", "later"]
    assert listed("--since", "1h", "--limit", "2") == ["early", "rejected"]
    assert "that match" in run("dead", "list", GROUP, *where, "--since", "2999-01-01").stderr
    assert run("dead", "discard", GROUP, *where, "--reason", "rejected").stdout == "Discarded 1\n"
    partly = run("dead", "replay", GROUP, "early", "late", *where, "--since", between.isoformat())
    assert (partly.exit_code, partly.stdout) == (1, "Replayed 1\n")
    assert listed() == ["early", "later"]
    assert rows(run("dead", "discard", GROUP, *where, "--all", "--json")) == [{"discarded": 2}]


def test_a_mistyped_sqlite_file_is_named_and_not_created(run, tmp_path):
    result = run("dead", "list", GROUP, "--broker", f"sqlite:///{tmp_path}/typo.db")
    assert result.exit_code == 2 and "no file" in result.stderr and "typo.db" in result.stderr
    assert not (tmp_path / "typo.db").exists()


def test_a_letter_shows_its_time_and_its_traceback(run, place):
    where, between = place
    first, *_, last = rows(run("dead", "list", GROUP, *where, "--json"))
    assert first["time"] < first["dead_at"] <= between.timestamp() <= last["time"]
    assert "in fail" in first["traceback"] and "in fail" in last["traceback"]
    text = run("dead", "list", GROUP, *where, "--reason", "failed").stdout
    assert (text.count("given up at 2"), text.count("in fail")) == (3, 1)
    assert text.replace("\n", "").isprintable()


def test_an_unknown_group_is_reported_and_is_no_failure(run, place):
    where, _ = place
    for words in (["dead", "list"], ["dead", "replay"], ["dead", "discard", "--all"], ["queues"]):
        done = run(*words, "biling", *where)
        assert (done.exit_code, "'biling' is unknown" in done.stderr) == (0, True)
    assert run("dead", "replay", "biling", "an-id", *where).exit_code == 1
    run("dead", "discard", GROUP, "--all", *where)
    assert run("dead", "list", GROUP, *where).stderr == f"{GROUP!r} has no dead letters.\n"


def test_queues_lists_what_waits(run, place):
    where, _ = place
    run("dead", "replay", GROUP, "early", *where)
    (info,) = rows(run("queues", *where, "--json"))
    assert (info["name"], info["waiting"], info["dead"], info["patterns"]) == (GROUP, 1, 3, ["a"])
    headings, line = run("queues", GROUP, *where).stdout.splitlines()
    assert " ".join(headings.split()) == "NAME WAITING RETRYING DEAD CONSUMERS OLDEST PATTERNS"
    assert line.removeprefix(GROUP).split()[:3] == ["1", "0", "3"]
    assert line.index("3") == headings.index("DEAD") + 3


@pytest.mark.parametrize("broker", ["mosquitto", "vhost4"])
def test_a_broker_that_cannot_list_its_groups_is_given_their_names(run, request, broker):
    with Bus(url := request.getfixturevalue(broker).url) as bus:
        bus.declare(Group("billing", "a"))
        bus.wait_ready(30)
    assert "name them" in run("-b", url, "queues").stderr
    assert "unknown" in run("-b", url, "dead", "list", "biling").stderr
    done = run("-b", url, "queues", "billing", "biling", "--json")
    assert [info["name"] for info in rows(done)] == ["billing"]
    assert "'biling' is unknown" in done.stderr and "--broker" not in done.stderr


def test_unbind_leaves_the_other_patterns_and_the_backlog(run, vhost4):
    with Bus(vhost4.url) as bus:
        bus.declare(Group("billing", ["orders.#", "refunds.#"]))
        bus.publish("refunds.made", 1).wait(30)
    assert run("unbind", "billing", "refunds.#", "-b", vhost4.url).exit_code == 0
    with Bus(vhost4.url) as bus:
        for topic in ("refunds.made", "orders.made"):
            bus.publish(topic, 2).wait(30)
    assert rows(run("queues", "billing", "-b", vhost4.url, "--json"))[0]["waiting"] == 2
    unknown = run("unbind", "biling", "refunds.#", "-b", vhost4.url)
    assert (unknown.exit_code, "'biling'" in unknown.stderr) == (1, True)
    assert run("unbind", "billing", "re#", "-b", vhost4.url).exit_code == 2


def test_a_locked_store_points_to_the_routes(run, tmp_path):
    with Bus(store=tmp_path / "store"):
        done = run("dead", "list", "billing", "--store", tmp_path / "store")
    assert (done.exit_code, "--url" in done.stderr) == (1, True)


@pytest.mark.parametrize(
    "words",
    [
        ["--since", "yesterday"],
        ["--since", "99999999999d"],
        ["--error", ""],
        ["--reason", "faild"],
        ["--all", "--broker", "amqp://rabbit.invalid"],
        ["--all", "an-id"],
        [],
    ],
)
def test_a_wrong_option_discards_nothing(run, words):
    with Bus() as bus, served(bus) as url:
        leave_letters(bus)
        assert run("dead", "discard", GROUP, "--url", url, *words).exit_code == 2
        assert len(bus.dead_letters(GROUP)) == 4


@pytest.mark.parametrize(
    ("ours", "theirs", "code"),
    [("", TOKEN, 2), ("s3cret\nline", TOKEN, 2), ("s3cret-guess", TOKEN, 1), (TOKEN, None, 1)],
)
def test_only_dead_needs_the_token_and_no_error_shows_it(run, monkeypatch, ours, theirs, code):
    monkeypatch.setenv("EVENTBUS_TOKEN", ours)
    with Bus() as bus, served(bus, theirs) as url:
        bus.declare(Group("billing", "a"))
        done = run("dead", "list", "billing", "--url", url)
        assert rows(run("queues", f"http://{url}", "--json"))[0]["name"] == "billing"
    assert done.exit_code == code
    assert "EVENTBUS_TOKEN" in done.stderr and "s3cret" not in done.output


@pytest.fixture
def other_server():
    """A server that is no bus. It answers with the code in the first word of the path."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            asked.append((self.path, self.headers.get("Authorization")))
            if code := int(self.path.split("/")[1]):
                self.send_response(code)
                self.send_header("Location", "/200/elsewhere")
                self.end_headers()
                self.wfile.write(b'{"detail": "Something else"}')

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


@pytest.mark.parametrize("verb", ["list", "replay"])
@pytest.mark.parametrize(
    ("code", "said"),
    [
        (302, "redirects"),
        (307, "redirects"),
        (404, "status 404"),
        (200, "but not"),
        (0, "not answer"),
    ],
)
def test_another_servers_answer_is_a_failure(run, other_server, verb, code, said):
    url, asked = other_server
    done = run("dead", verb, "billing", "--url", f"{url}/{code}/")
    assert (done.exit_code, said in done.stderr, done.stdout) == (1, True, "")
    assert ("may have done" in done.stderr) == ((verb, code) == ("replay", 0))
    ((path, authorization),) = asked
    assert path.startswith(f"/{code}/dead/billing") and authorization == f"Bearer {TOKEN}"


def test_queues_and_status_send_no_token(run, other_server):
    url, asked = other_server
    assert (
        run("queues", "--url", f"{url}/302").exit_code == run("status", f"{url}/200").exit_code == 1
    )
    assert [authorization for _, authorization in asked] == [None] * 3
