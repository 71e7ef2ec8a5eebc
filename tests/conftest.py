"""Fixtures for private brokers. Each broker starts when a test first asks for it.

A shared broker lasts for the session, one to each pytest-xdist worker. A test may kill it, restart
it or raise its alarm: the next test finds it running and clear.
"""

import contextlib
import os
import signal

import pytest

from tests.support import (
    Certificates,
    MissingBroker,
    Mosquitto,
    PgBouncer,
    Postgres,
    ProtonBroker,
    Proxy,
    RabbitMQ,
)


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c():
    """A shell's background job ignores SIGINT, and so would the programs that tests interrupt."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    with _skip_if_missing():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with _skip_if_missing():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Escape lone surrogates in captured output, since xdist ends the whole run over one."""
    report = yield
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    return report


@contextlib.contextmanager
def _skip_if_missing():
    try:
        yield
    except MissingBroker as error:
        if os.environ.get("CI", "").lower() in ("true", "1"):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """The authority behind the shared brokers' TLS listeners."""
    return Certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="session")
def _rabbit3(certificates):
    with RabbitMQ(3, tls=certificates) as broker:
        yield broker


@pytest.fixture(scope="session")
def _rabbit4(certificates):
    with RabbitMQ(4, tls=certificates, plugins=["mqtt", "shovel"]) as broker:
        yield broker


def _lend(broker):
    if not broker.running:
        broker.start()
    yield broker
    if broker.running and broker.alarm_raised:
        broker.memory_alarm(False)


@pytest.fixture
def rabbit3(_rabbit3):
    """The shared RabbitMQ 3, with a TLS listener."""
    yield from _lend(_rabbit3)


@pytest.fixture
def rabbit4(_rabbit4):
    """The shared RabbitMQ 4, with a TLS listener and the MQTT and Shovel plugins."""
    yield from _lend(_rabbit4)


@pytest.fixture(params=["rabbit3", "rabbit4"])
def rabbit(request):
    """Each shared RabbitMQ in turn."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def vhost(rabbit):
    """A fresh virtual host on each RabbitMQ in turn."""
    with rabbit.vhost() as fresh:
        yield fresh


@pytest.fixture
def vhost3(rabbit3):
    with rabbit3.vhost() as fresh:
        yield fresh


@pytest.fixture
def vhost4(rabbit4):
    """A fresh virtual host on RabbitMQ 4 alone, for tests in which the version plays no part."""
    with rabbit4.vhost() as fresh:
        yield fresh


@pytest.fixture
def amqp_url(vhost):
    return vhost.url


@pytest.fixture
def mosquitto(launch):
    """A Mosquitto with default limits for this test alone, as it starts in milliseconds."""
    return launch(Mosquitto())


@pytest.fixture
def mqtt_url(mosquitto):
    return mosquitto.url


@pytest.fixture
def proton_broker(launch):
    return launch(ProtonBroker())


@pytest.fixture(scope="session")
def _postgres(certificates):
    with Postgres(tls=certificates) as server:
        yield server


@pytest.fixture
def postgres(_postgres):
    """The shared PostgreSQL, which offers TLS."""
    return _postgres.start()


@pytest.fixture
def pg(postgres):
    """A fresh database on the shared PostgreSQL."""
    with postgres.database() as fresh:
        yield fresh


@pytest.fixture
def pgbouncer(postgres, launch):
    """A PgBouncer in transaction mode for this test alone: `pgbouncer.url_for(pg)`."""
    return launch(PgBouncer(postgres))


@pytest.fixture
def launch():
    """Start a broker for this test alone: `launch(Mosquitto(persistence=True))`."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def proxy(launch):
    """Make proxies that close with the test: `link = proxy(amqp_url)`, then `Bus(link.url)`."""
    return lambda target: launch(Proxy(target))


@pytest.fixture
def prompt_reconnects(monkeypatch):
    """For a test that cuts links in quick succession: the backoff does not grow from cut to cut."""
    monkeypatch.setattr("actors.supervision._supervisor._LASTED", 0)
