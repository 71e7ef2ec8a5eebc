"""Finding the brokers' programs, and installing them where that is possible."""

import contextlib
import fcntl
import functools
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "eventbus-tests"
APT_INSTALL = Path(__file__).with_name("apt-install")
AEDES = "1.2.0"
POSTGRES_BIN = "EVENTBUS_TEST_POSTGRES_BIN"


class MissingBroker(Exception):
    """A broker is absent and could not be installed. The message says how to get it."""


def rabbitmq(version: int) -> Path:
    """The real `rabbitmq-server` script; Debian's wrapper on PATH insists on the system's node."""
    if version == 3:
        return _from_debian(
            "rabbitmq-server", lambda: _file("/usr/lib/rabbitmq/bin/rabbitmq-server")
        )
    if version != 4:
        raise ValueError(f"The tests know RabbitMQ 3 and 4, not {version!r}.")
    prefix = CACHE / "rabbitmq4"
    tool = next(filter(shutil.which, ("micromamba", "mamba", "conda")), "micromamba")
    command = (tool, "create", "-y", "-p", str(prefix), "--override-channels", "-c", "conda-forge")
    return _require(
        lambda: _file(prefix / "lib/rabbitmq/sbin/rabbitmq-server"),
        (*command, "rabbitmq-server=4"),
        f"RabbitMQ 4 is missing. Install micromamba, then: {' '.join(command)} rabbitmq-server=4",
    )


def mosquitto(program: str = "mosquitto") -> Path:
    """`mosquitto`, `mosquitto_passwd`, `mosquitto_pub` or `mosquitto_sub`."""
    package = "mosquitto-clients" if program.endswith(("_pub", "_sub")) else "mosquitto"
    path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/usr/local/sbin"])
    return _from_debian(package, lambda: _file(shutil.which(program, path=path)))


def nats() -> Path:
    path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])
    return _from_debian("nats-server", lambda: _file(shutil.which("nats-server", path=path)))


def aedes() -> Path:
    """The folder whose `node_modules` has aedes. It is outside the repository."""
    prefix = CACHE / f"aedes-{AEDES}"
    command = ("npm", "install", "--no-save", "--ignore-scripts", "--prefix", str(prefix))
    _require(
        lambda: _file(prefix / "node_modules/.package-lock.json"),  # npm writes this one last.
        (*command, f"aedes@{AEDES}"),
        f"aedes is missing. Install Node.js 20 or later, then: {' '.join(command)} aedes@{AEDES}",
    )
    return prefix


def proton_broker() -> Path:
    return _from_debian(
        "libqpid-proton11-dev-examples",
        lambda: _file("/usr/share/proton/examples/python/broker.py"),
    )


def postgres() -> Path:
    """The folder of `postgres`, `initdb` and `psql`: the one in the environment, or Debian's."""
    if folder := os.environ.get(POSTGRES_BIN):
        if not _file(Path(folder, "initdb")):
            # Not a MissingBroker: a run that asked for this build must not pass by skipping.
            raise ValueError(f"{POSTGRES_BIN} must name a folder with initdb, not {folder!r}.")
        return Path(folder).absolute()

    def oldest() -> Path | None:
        return min(Path("/usr/lib/postgresql").glob("[1-9][0-9]/bin/initdb"), default=None)

    return _from_debian("postgresql", oldest).parent


def pgbouncer() -> Path:
    path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])
    return _from_debian("pgbouncer", lambda: _file(shutil.which("pgbouncer", path=path)))


def jq() -> Path:
    """The manual's shell samples use it."""
    return _from_debian("jq", lambda: _file(shutil.which("jq")))


def chromium() -> Path:
    """The console's tests and its screenshot use it."""
    return _from_debian("chromium", lambda: _file(shutil.which("chromium")))


def promtool() -> Path:
    """It checks the manual's alert rules."""
    return _from_debian("prometheus", lambda: _file(shutil.which("promtool")))


def _file(path: str | Path | None) -> Path | None:
    return Path(path) if path and Path(path).is_file() else None


def _from_debian(package: str, find: Callable[[], Path | None]) -> Path:
    advice = f"{package} is missing. On Debian or Ubuntu: sudo apt-get install {package}"
    return _require(find, (str(APT_INSTALL), package), advice)


def _require(find: Callable[[], Path | None], command: tuple[str, ...], advice: str) -> Path:
    # Look under the lock too: a parallel run may be half way through the installation.
    with _lock():
        if found := find():
            return found
        complaint = _install_once(command)
        if found := find():
            return found
    raise MissingBroker(f"{advice}\nInstalling it failed: {complaint}")


def asyncapi_parser() -> Path:
    """The folder whose `node_modules` has `@asyncapi/parser`."""
    version = "3.6.6"
    prefix = CACHE / f"asyncapi-parser-{version}"
    command = ("npm", "install", "--no-save", "--ignore-scripts", "--prefix", str(prefix))
    command += (f"@asyncapi/parser@{version}",)
    _require(
        lambda: _file(prefix / "node_modules/.package-lock.json"),
        command,
        f"@asyncapi/parser is missing. Install Node.js 20 or later, then: {' '.join(command)}",
    )
    return prefix


@functools.cache
def _install_once(command: tuple[str, ...]) -> str:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
        )
    except OSError as error:
        return str(error)
    return done.stderr.strip()[-500:]


@contextlib.contextmanager
def _lock() -> Iterator[None]:
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "install.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def main() -> None:
    """Install every broker ahead of the tests, whose time limits a download could overrun."""
    for find in (
        lambda: rabbitmq(3),
        lambda: rabbitmq(4),
        mosquitto,
        lambda: mosquitto("mosquitto_pub"),
        nats,
        aedes,
        proton_broker,
        postgres,
        pgbouncer,
        jq,
        promtool,
        chromium,
        asyncapi_parser,
    ):
        try:
            find()
        except MissingBroker as error:
            print(error)
