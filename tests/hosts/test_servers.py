"""Real gunicorn and uWSGI servers with two workers, set up as the manual says."""

import http.client
import json
import os
import re
import shutil
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.core.helpers import LONG, ROOT
from tests.manual.samples import SAMPLES
from tests.support import Process, free_port, wait_until

(GUNICORN_HOOKS,) = (one.text for one in SAMPLES if one.text.startswith("# gunicorn.conf.py"))
(UWSGI_MODULE,) = (one.text for one in SAMPLES if one.text.startswith("# wsgi.py"))
UWSGI_OPTIONS = re.search("`uwsgi (.*?)`", (ROOT / "docs/deploying.md").read_text())[1].split()
UWSGI = Path(sysconfig.get_path("scripts"), "uwsgi")

needs_gunicorn = pytest.mark.skipif(not find_spec("gunicorn"), reason="gunicorn is not installed")
needs_gevent = pytest.mark.skipif(not find_spec("gevent"), reason="gevent is not installed")
needs_uwsgi = pytest.mark.skipif(not UWSGI.exists(), reason="uWSGI is not installed")


class Servers:
    def __init__(self, folder, broker, launch):
        self.folder, self.broker, self.launch = folder, broker, launch
        self.port, self.log = free_port(), folder / "log"
        shutil.copy(Path(__file__).with_name("service.py"), folder)

    def gunicorn(self, hooks, *options):
        (self.folder / "gunicorn.conf.py").write_text(hooks)
        address = f"--bind=127.0.0.1:{self.port}"
        self.start(sys.executable, "-m", "gunicorn", address, "-w2", *options, "service")

    def uwsgi(self, module, *options):
        (self.folder / "wsgi.py").write_text(module)
        address = f"--http-socket=127.0.0.1:{self.port}"
        self.start(UWSGI, address, "-L", "-p2", "-H", sys.prefix, *UWSGI_OPTIONS, *options)

    def start(self, *command):
        home = str(self.folder)
        env = {**os.environ, "BROKER": self.broker, "PYTHONPATH": str(ROOT)}
        env |= {"HOME": home, "XDG_RUNTIME_DIR": home}
        self.process = self.launch(Process(command, log=self.log, env=env, cwd=self.folder))

    def get(self, path):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=LONG)
        try:
            connection.request("GET", path)
            return json.load(connection.getresponse())
        except ConnectionRefusedError:
            assert self.process.running, self.log.read_text()
            return None
        finally:
            connection.close()

    def ask_both_workers(self, path, wanted=lambda answer: True):
        """The first wanted answer of each."""
        answers = {}

        def both_answered():
            for answer in pool.map(self.get, [path] * 4):
                if answer and wanted(answer):
                    answers.setdefault(answer["pid"], answer)
            return len(answers) == 2

        with ThreadPoolExecutor(4) as pool:
            wait_until(both_answered, LONG, self.log.read_text)
        return answers


@pytest.fixture
def servers(tmp_path, mqtt_url, launch):
    return Servers(tmp_path, mqtt_url, launch)


def check_the_service(servers, make_bus):
    heard = {"answered": set(), "stopping": set()}
    bus = make_bus(servers.broker)
    bus.subscribe(list(heard), lambda event: heard[event.topic].add(event.data))
    bus.start()
    bus.wait_ready(LONG)
    workers = servers.ask_both_workers("/", lambda answer: answer["ready"])
    sent = {str(number): servers.get(f"/publish?{number}") for number in range(10)}
    assert len({answer["id"] for answer in sent.values()}) == len(sent)
    wait_until(lambda: heard["answered"] == set(sent), LONG, servers.log.read_text)
    servers.process.stop()
    wait_until(lambda: heard["stopping"] == set(workers), LONG, servers.log.read_text)
    errors = re.findall(r"(?m)^\w*(?:Error|Exception|LoopExit)\b.*", servers.log.read_text())
    assert set(errors) <= {"AssertionError: Only a retry is answered."}, servers.log.read_text()


@pytest.fixture
def amqp_servers(tmp_path, vhost4, launch):
    return Servers(tmp_path, vhost4.url, launch)


@needs_gunicorn
@pytest.mark.parametrize("preload", [[], ["--preload"]], ids=["plain", "preload"])
@pytest.mark.parametrize(
    ("worker", "hook"),
    [
        ("sync", "post_worker_init(worker)"),
        pytest.param("gevent", "post_worker_init(worker)", marks=needs_gevent),
        pytest.param("gevent", "post_fork(server, worker)", marks=needs_gevent),
    ],
)
def test_gunicorn_workers_publish_handle_and_stop(amqp_servers, make_bus, worker, hook, preload):
    hooks = GUNICORN_HOOKS.replace("post_worker_init(worker)", hook)
    amqp_servers.gunicorn(hooks, "-k", worker, *preload)
    check_the_service(amqp_servers, make_bus)


@needs_uwsgi
@pytest.mark.parametrize("lazy", [[], ["--lazy-apps"]], ids=["preload", "lazy"])
def test_uwsgi_workers_publish_handle_and_stop(amqp_servers, make_bus, lazy):
    amqp_servers.uwsgi(UWSGI_MODULE, *lazy)
    check_the_service(amqp_servers, make_bus)


@needs_uwsgi
@pytest.mark.parametrize("start", ["postfork(bus.start)", "pass"], ids=["started", "unstarted"])
def test_uwsgi_workers_give_ids_of_their_own(servers, start):
    servers.uwsgi(UWSGI_MODULE.replace("postfork(bus.start)", start))
    first, second = servers.ask_both_workers("/id").values()
    assert first["id"][:20] != second["id"][:20]


@needs_uwsgi
def test_a_bus_that_was_started_before_uwsgi_forked_is_closed_in_the_workers(servers):
    servers.uwsgi(UWSGI_MODULE.replace("postfork(bus.start)", "bus.start()"))
    for answer in servers.ask_both_workers("/id").values():
        assert answer["error"].startswith("Closed: This bus was started before the process forked")
        assert not answer["ready"]
    assert "Start it with uwsgidecorators.postfork" in servers.log.read_text()
