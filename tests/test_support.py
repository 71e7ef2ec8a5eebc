"""The test equipment itself: if it lies, so do the tests that use it."""

import os
import resource
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pika
import psutil
import psycopg
import pytest

from tests.support import Mosquitto, Postgres, Process, RabbitCluster, install, wait_until, waiting
from tests.support.lowest import lowest
from tests.support.ports import is_listening


def test_a_wait_does_not_count_the_time_for_which_its_process_was_frozen(monkeypatch):
    now, pauses = [0.0], iter([60.0, 0.5, 0.5, 0.5])

    def sleep(_):
        now[0] += next(pauses)

    monkeypatch.setattr(waiting, "time", SimpleNamespace(monotonic=lambda: now[0], sleep=sleep))
    with pytest.raises(AssertionError, match="Gave up after 1 s"):
        wait_until(lambda: False, 1)
    assert now == [61.0]


@pytest.fixture
def wire(proxy, launch):
    """A proxy, and a function that returns both ends of a new link through it."""
    listener = launch(socket.create_server(("127.0.0.1", 0)))
    link = proxy(listener.getsockname()[1])

    def connect():
        before = link.accepted
        client = launch(socket.create_connection((link.host, link.port), timeout=5))
        server = launch(listener.accept()[0])
        server.settimeout(5)
        wait_until(lambda: link.accepted > before)
        return client, server

    return link, connect


def read_to_end(end):
    return b"".join(iter(lambda: end.recv(1 << 20), b""))


def assert_quiet(end):
    end.settimeout(0.05)
    with pytest.raises(TimeoutError):
        end.recv(1)
    end.settimeout(5)


def is_dead(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def channel(url):
    opened = pika.BlockingConnection(pika.URLParameters(url)).channel()
    opened.confirm_delivery()
    return opened


def test_proxy_carries_bulk_data_intact_and_then_the_close(wire):
    link, connect = wire
    client, server = connect()
    data = os.urandom(20_000_000)
    with ThreadPoolExecutor() as pool:
        received = pool.submit(read_to_end, server)
        client.sendall(data)
        client.close()
        assert received.result() == data
    wait_until(lambda: link.connections == 0)


def test_proxy_cuts_refuses_and_accepts_again(wire):
    link, connect = wire
    client, _ = connect()
    link.refuse()
    link.cut()
    with pytest.raises(ConnectionResetError):
        client.recv(1)
    with pytest.raises(ConnectionRefusedError):
        connect()
    link.accept()
    connect()
    assert (link.connections, link.accepted) == (1, 2)


def test_proxy_can_leave_the_server_with_a_dead_connection(wire):
    link, connect = wire
    client, server = connect()
    link.cut(keep_server_side=True)
    with pytest.raises(ConnectionResetError):
        client.recv(1)
    server.sendall(b"anyone?")
    assert_quiet(server)


def test_proxy_cuts_after_exactly_so_many_bytes(wire):
    link, connect = wire
    client, server = connect()
    link.cut_after(4, "up")
    client.sendall(b"0123456789")
    assert read_to_end(server) == b"0123"


def test_silence_holds_back_bytes_and_closes_until_resumed(wire):
    link, connect = wire
    client, server = connect()
    link.silence()
    client.sendall(b"held")
    client.close()
    assert_quiet(server)
    link.resume()
    assert read_to_end(server) == b"held"


def test_proxy_delays(wire):
    link, connect = wire
    client, server = connect()
    link.delay(0.1)
    began = time.monotonic()
    client.sendall(b"x")
    assert server.recv(1) == b"x"
    assert time.monotonic() - began >= 0.1


def test_proxy_works_with_high_file_numbers(wire, launch):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    for _ in range(1030):
        launch(open(os.devnull))  # noqa: SIM115
    client, server = wire[1]()
    client.sendall(b"x")
    assert server.recv(1) == b"x"


def test_broker_dies_with_a_killed_test_process(tmp_path):
    install.mosquitto()
    program = (
        "import signal, tests.support as s; b = s.Mosquitto().start(); "
        "print(b.pid, flush=True); signal.pause()"
    )
    log = tmp_path / "log"
    env = {**os.environ, "TMPDIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    with Process([sys.executable, "-c", program], log=log, env=env):
        wait_until(lambda: log.read_text().endswith("\n"), 30)
        broker = psutil.Process(int(log.read_text()))
    wait_until(lambda: is_dead(broker))


def test_virtual_host_shows_and_changes_what_the_broker_holds(vhost):
    client = channel(vhost.url)
    client.exchange_declare("x", "topic")
    client.queue_declare("q", durable=True, arguments={"x-max-length": 5})
    client.queue_bind("q", "x", "a.#")
    client.basic_publish("x", "a.b", b"1")
    queue = vhost.queues()["q"]
    assert (queue["messages"], queue["arguments"]["x-max-length"]) == (1, 5)
    assert vhost.exchanges()["x"]["type"] == "topic"
    assert [row["routing_key"] for row in vhost.bindings()] == ["a.#"]
    client.basic_consume("q", print)
    assert [row["queue_name"] for row in vhost.consumers()] == ["q"]
    assert [row["channels"] for row in vhost.connections()] == [1]

    vhost.delete_queue("q")
    vhost.delete_exchange("x")
    assert not vhost.queues()
    assert "x" not in vhost.exchanges()
    vhost.close_connections()
    with pytest.raises(pika.exceptions.ConnectionClosedByBroker):
        client.queue_declare("q", durable=True)


def test_users_and_definitions(vhost):
    vhost.broker.add_user(vhost.name, "sécret")
    vhost.grant(vhost.name, configure="^$")
    queue = {"name": "q", "vhost": vhost.name, "durable": True, "auto_delete": False}
    vhost.broker.import_definitions({"queues": [{**queue, "arguments": {}}]})
    assert list(vhost.queues()) == ["q"]
    client = channel(vhost.url.replace("guest:guest", f"{vhost.name}:s%C3%A9cret"))
    with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="ACCESS_REFUSED"):
        client.queue_declare("other", durable=True)
    client.connection.close()


def test_memory_alarm_and_tls_listener(rabbit, certificates):
    rabbit.memory_alarm()
    assert rabbit.alarmed
    rabbit.memory_alarm(False)
    with socket.create_connection((rabbit.host, rabbit.tls_port)) as plain:
        certificates.client_context().wrap_socket(plain, server_hostname="localhost").close()


@pytest.mark.slow
def test_killed_rabbitmq_comes_back_with_its_data(vhost):
    client = channel(vhost.url)
    client.queue_declare("q", durable=True, arguments={"x-queue-type": "quorum"})
    client.basic_publish("", "q", b"kept", pika.BasicProperties(delivery_mode=2))
    vhost.broker.kill()
    assert not is_listening(vhost.broker.port)
    vhost.broker.start()
    wait_until(lambda: vhost.queues()["q"]["messages"] == 1, 10, vhost.queues)
    assert vhost.name in vhost.broker.ctl("list_vhosts")


@pytest.mark.slow
def test_cluster_elects_a_new_leader(launch):
    cluster = launch(RabbitCluster())
    vhost = cluster.nodes[0].vhost()
    client = channel(cluster.urls(vhost)[1])
    client.queue_declare("q", durable=True, arguments={"x-queue-type": "quorum"})
    client.connection.close()
    leader = cluster.leader(vhost, "q")
    leader.kill()
    wait_until(lambda: cluster.leader(vhost, "q") not in (leader, None), 30)


def test_mosquitto_checks_passwords_and_keeps_retained_messages(launch, certificates):
    broker = launch(
        Mosquitto(
            persistence=True,
            users={"ann": "secret"},
            acl="user ann\ntopic a/#",
            tls=certificates,
            websockets=True,
        )
    )

    def run(program, *arguments):
        address = ["-h", "localhost", "-p", str(broker.tls_port), "--cafile", certificates.ca_cert]
        command = [install.mosquitto(program), *address, "-t", "a/b", "-q", "1", *arguments]
        return subprocess.run(command, capture_output=True, timeout=10, check=False)

    assert run("mosquitto_pub", "-m", "x").returncode != 0
    assert run("mosquitto_pub", "-u", "ann", "-P", "secret", "-r", "-m", "kept").returncode == 0
    broker.restart()
    assert run("mosquitto_sub", "-u", "ann", "-P", "secret", "-C", "1").stdout == b"kept\n"


def test_proton_broker_carries_a_message(proton_broker):
    from proton import Message
    from proton.utils import BlockingConnection

    connection = BlockingConnection(f"{proton_broker.host}:{proton_broker.port}", timeout=10)
    connection.create_sender("jobs").send(Message(body="hello"))
    assert connection.create_receiver("jobs").receive().body == "hello"
    connection.close()


def test_postgres_wants_a_password_commits_to_disk_and_offers_tls(pg, certificates):
    assert pg.query("SHOW fsync") == pg.query("SHOW synchronous_commit") == [("on",)]
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        pg.connect(password="wrong")
    with psycopg.connect(pg.tls_url, sslmode="verify-full", sslrootcert=certificates.ca_cert) as c:
        assert c.pgconn.ssl_in_use


def test_database_ends_its_own_sessions_and_is_dropped_while_in_use(postgres, pg, launch):
    bystander = launch(pg.connect(autocommit=True))
    with postgres.database() as other, other.connect(autocommit=True) as victim:
        assert other.terminate_backends() == 1
        with pytest.raises(psycopg.OperationalError, match="administrator command"):
            victim.execute("SELECT 1")
        assert other.terminate_backends() == 0
        launch(other.connect())
    bystander.execute("SELECT 1")
    assert not postgres.query("SELECT 1 FROM pg_database WHERE datname = %s", [other.name])


def test_killed_postgres_leaves_nothing_behind_and_recovers_its_commits(launch, certificates):
    postgres = launch(
        Postgres(tls=certificates, require_client_cert=True, settings={"work_mem": "5MB"})
    )
    pg = postgres.database()
    with pytest.raises(psycopg.OperationalError, match="no encryption"):
        pg.connect(sslmode="disable")
    pg.query("CREATE TABLE t AS SELECT 'kept' AS word")
    writer = pg.connect()
    writer.execute("INSERT INTO t VALUES ('uncommitted')")
    backend = psutil.Process(writer.info.backend_pid)
    shared = [Path(area.path) for area in backend.memory_maps() if area.path.startswith("/dev/shm")]
    assert all(path.is_relative_to(postgres.folder) for path in shared)
    segment = (postgres.folder / "data/postmaster.pid").read_text().splitlines()[6].split()[1]

    postgres.kill()
    writer.close()
    assert not postgres.running and not is_listening(postgres.port)
    wait_until(lambda: is_dead(backend))
    segments = Path("/proc/sysvipc/shm").read_text().splitlines()
    assert segment not in [line.split()[1] for line in segments]

    postgres.start()
    assert "automatic recovery in progress" in postgres.log()
    assert pg.query("SELECT word FROM t") == [("kept",)]
    with pg.connect(autocommit=True):
        postgres.restart()
    assert postgres.log().count("automatic recovery in progress") == 1
    assert pg.query("SHOW work_mem") == [("5MB",)]


def test_pgbouncer_lends_one_backend_to_two_clients_behind_a_proxy(pg, pgbouncer, proxy, launch):
    link = proxy(pgbouncer.url_for(pg))
    clients = [launch(psycopg.connect(link.url, autocommit=True)) for _ in range(2)]
    assert len({client.execute("SELECT pg_backend_pid()").fetchone() for client in clients}) == 1
    link.cut()
    with pytest.raises(psycopg.OperationalError):
        clients[0].execute("SELECT 1")


def test_a_folder_without_postgres_in_the_environment_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setenv(install.POSTGRES_BIN, str(tmp_path))
    with pytest.raises(ValueError, match="must name a folder with initdb"):
        Postgres()


SETUP_CFG = """
[options]
install_requires =
    a-b>=4.5,<4.6
[options.extras_require]
cli =
    c[d]>=0.67b1
all =
    %(cli)s
test =
    # Why it is held back.
    e==1.2
"""


def test_each_requirement_of_the_project_has_a_lowest_version(pytestconfig):
    pins = lowest((pytestconfig.rootpath / "setup.cfg").read_text())
    assert any(pin.startswith("pykka==") for pin in pins)


def test_lowest_pins_the_product_its_extras_and_the_tests():
    assert lowest(SETUP_CFG) == ["a-b==4.5", "c==0.67b1", "e==1.2"]
    with pytest.raises(ValueError, match="'f<2' in setup"):
        lowest(SETUP_CFG + "    f<2")
