import contextlib
import io
import json
import os
import subprocess
import sys

import pytest

from eventbus import Bus, ConfigError, Queue
from eventbus.cli import _publish
from tests.cli.conftest import COMMAND
from tests.support import free_port, wait_until

LINES = '{"city": "Köln"}\n\n[1,\t"a\u2028b"]\n'


def test_one_event_goes_out_as_typed(cli, heard):
    text = '{"price": 0.10000000000000000001}'
    result = cli("--json", "publish", "a.b", text, "-H", "by=a=b")
    (event,) = wait_until(lambda: heard)
    assert (event.body.decode(), event.headers) == (text, {"by": "a=b"})
    assert (result.returncode, json.loads(result.stdout)["id"]) == (0, event.id)


def test_every_line_gets_the_key(cli, heard):
    assert cli("publish", "a", "--key", "007", input="1\n2\n").returncode == 0
    wait_until(lambda: [event.key for event in heard] == ["007", "007"])


def test_words_are_a_string_and_broken_json_is_refused(cli, heard):
    broken = cli("publish", "a", "{id: 7}")
    assert broken.returncode == 2 and "not JSON" in broken.stderr
    cli("publish", "a", "007", "--codec", "msgpack")
    assert [event.data for event in wait_until(lambda: heard)] == ["007"]


def test_a_bad_line_is_reported_by_its_number_and_the_rest_are_sent(cli, heard):
    result = cli("publish", "a", "--json", input='1\n\n{"n": \n4\n')
    assert (result.returncode, json.loads(result.stdout)) == (1, {"published": 2, "failed": 1})
    assert result.stderr.startswith("Line 3: It is not JSON")
    wait_until(lambda: [event.data for event in heard] == [1, 4])


def test_a_file_shows_a_bar_on_a_terminal(bus, tmp_path):
    (tmp_path / "many").write_text("".join(f"{n}\n" for n in range(6000)))
    screen, terminal = os.openpty()
    command, shown = [*COMMAND, "publish", "b", "-f", tmp_path / "many"], b""
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=environment) as run:
        os.close(terminal)
        with contextlib.suppress(OSError):
            while chunk := os.read(screen, 65536):
                shown += chunk
        os.close(screen)
        assert run.stdout.read() == b"Published 6,000\n"
    assert b"100%" in shown


def test_failures_show_in_the_exit_code(cli, bus):
    unheard = cli("publish", "b", "--mandatory", input="1\n")
    assert (unheard.returncode, unheard.stdout) == (1, "Published 0, and 1 failed\n")
    url = f"mqtt://ada:hunter2@127.0.0.1:{free_port()}"
    away = cli("--broker", url, "publish", "a", "1", "--timeout", "0.5")
    assert away.returncode == 1 and "Not ready" in away.stderr and "hunter2" not in away.stderr
    assert cli("publish", "a.*", "1").returncode == 2


def test_a_queue_keeps_its_own_limits(cli, vhost4):
    with Bus(vhost4.url) as bus:
        bus.declare(Queue("jobs", limit=5))
        assert cli("publish", "-b", vhost4.url, "--queue", "jobs", "7").returncode == 0
        assert cli("publish", "-b", vhost4.url, "--queue", "jbos", "7").returncode == 1
        bus.subscribe(Queue("jobs", limit=5), (jobs := []).append)
        assert wait_until(lambda: jobs)[0].data == 7


def test_a_mistyped_queue_is_not_made_on_mqtt(cli, bus):
    bus.declare(Queue("jobs"))
    bus.wait_ready(30)
    for arguments in (["7"], []):
        wrong = cli("publish", "--queue", "jbos", *arguments, input="7\n")
        assert wrong.returncode == 1 and "no queue 'jbos'" in wrong.stderr
    assert cli("publish", "--queue", "jobs", "7").returncode == 0
    bus.subscribe(Queue("jobs"), (jobs := []).append)
    assert wait_until(lambda: jobs)[0].data == 7


def test_no_broker_is_an_error_that_names_the_fix(cli):
    result = cli("publish", "a", "1")
    assert result.returncode == 2 and "EVENTBUS_BROKER" in result.stderr


def test_without_the_extra_the_command_says_what_to_install():
    program = "import sys; sys.modules['click'] = None; from eventbus.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, check=False)
    assert result.returncode == 1 and b"eventbus-actors[cli]" in result.stderr


def read(raw):
    lines = _publish.read(io.BufferedReader(io.BytesIO(raw)))
    return [(number, _publish.parse(text)) for number, text in lines]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_lines_are_read_however_they_were_saved(encoding, ending):
    raw = LINES.replace("\n", ending).encode(encoding)
    assert read(raw) == [(1, {"city": "Köln"}), (3, [1, "a\u2028b"])]


@pytest.mark.parametrize(
    ("raw", "error", "words"),
    [
        ('"Köln"'.encode("cp1252"), _publish.Unreadable, "not UTF-8"),
        (b'{"price": NaN}', _publish.Unreadable, "at 'NaN}'"),
        (b"[" * 100_000, _publish.Unreadable, "deep"),
        (b"[\n  1,\n  2\n]\n", ConfigError, "jq -c"),
    ],
    ids=["cp1252", "nan", "deep", "document"],
)
def test_what_cannot_be_read_is_named(raw, error, words):
    with pytest.raises(error, match=words):
        read(raw)
