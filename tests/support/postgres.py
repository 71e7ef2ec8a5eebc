"""A private PostgreSQL, its databases, and a PgBouncer to put in front of it."""

import contextlib
import os
import pwd
import secrets
import signal
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import psutil

from tests.support import install
from tests.support.certificates import Certificates
from tests.support.process import Process
from tests.support.server import Server
from tests.support.waiting import wait_until

if TYPE_CHECKING:
    import psycopg

Settings = Mapping[str, object]

_ENVIRONMENT = {"PATH": os.defpath, "LC_ALL": "C"}  # Without the developer's PGDATA or PGPORT.


class Postgres(Server):
    """A PostgreSQL whose superuser is `user`. Every client needs a password.

    It is Debian's build, unless EVENTBUS_TEST_POSTGRES_BIN names the folder of another's programs.
    Under root it runs as nobody, who must be able to read that folder. With `tls` its one port
    offers TLS too. `settings` go into postgresql.conf, and override ours.
    """

    user = "tests"

    def __init__(
        self,
        *,
        tls: Certificates | None = None,
        require_client_cert: bool = False,
        settings: Settings | None = None,
    ) -> None:
        self.programs = install.postgres()
        super().__init__()
        self.password = secrets.token_hex(8)
        self.tls = tls
        self._data = self.folder / "data"
        rule = "hostssl" if require_client_cert else "host"
        option = "clientcert=verify-ca" if require_client_cert else ""
        self._settings: dict[str, object] = {
            "listen_addresses": self.host,
            "port": self.port,
            "unix_socket_directories": "",
            "hba_file": self._write("hba.conf", f"{rule} all all all scram-sha-256 {option}"),
            "fsync": "on",
            "synchronous_commit": "on",
            "max_connections": 200,
            # In the data folder, as a crash would leave files in /dev/shm for good.
            "dynamic_shared_memory_type": "mmap",
            # One call, where recovery would otherwise sync a thousand files one by one.
            "recovery_init_sync_method": "syncfs",
            "log_line_prefix": "%m [%p] %q%d ",
        }
        if tls:
            # Copies, as the server insists on a key that it owns and that nobody else can read.
            self._settings |= {
                "ssl": "on",
                "ssl_ca_file": self._write("ca.pem", tls.ca_cert.read_text()),
                "ssl_cert_file": self._write("server.pem", tls.server_cert.read_text()),
                "ssl_key_file": self._write("server.key", tls.server_key.read_text()),
            }
            (self.folder / "server.key").chmod(0o600)
        self.configure(settings or {})

    @property
    def url(self) -> str:
        """The URL of the database `postgres`."""
        return Database(self, "postgres").url

    @property
    def version(self) -> int:
        """The major version, known from the first start."""
        return int((self._data / "PG_VERSION").read_text())

    def configure(self, settings: Settings) -> None:
        """Change settings of postgresql.conf, from the next start."""
        self._settings |= settings
        quoted = {name: str(value).replace("'", "''") for name, value in self._settings.items()}
        self._write("postgresql.conf", *(f"{name} = '{value}'" for name, value in quoted.items()))

    def database(self) -> "Database":
        """Make an empty database."""
        database = Database(self, f"test_{secrets.token_hex(6)}")
        self.query(f"CREATE DATABASE {database.name}")
        return database

    def query(self, sql: str, params: Any = None) -> list[tuple[Any, ...]]:
        """Run a statement in the database `postgres`, as `Database.query` does."""
        return Database(self, "postgres").query(sql, params)

    def stop(self) -> None:
        """Shut down in "fast" mode, as an operator would. SIGTERM would wait for the clients."""
        if self.running:
            self._process.signal(signal.SIGINT)
            self._process.wait(30)
        self.kill()

    def kill(self) -> None:
        """Crash, by SIGKILL to the postmaster and all its backends. The next start recovers."""
        backends = []
        if self.running:
            # Each backend has a process group of its own. A stopped postmaster forks no more of
            # them, and cannot answer the first one's death by shutting the others down.
            postmaster = psutil.Process(self.pid)
            postmaster.suspend()
            wait_until(lambda: postmaster.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE))
            backends = postmaster.children(recursive=True)
            for backend in backends:
                with contextlib.suppress(psutil.NoSuchProcess):
                    backend.kill()
        super().kill()
        wait_until(lambda: all(map(_is_dead, backends)), 30, "a backend outlived SIGKILL")
        self._release_shared_memory()
        (self._data / "postmaster.pid").unlink(missing_ok=True)

    def _launch(self) -> Process:
        if not self._data.exists():
            self._initialise()
        config = f"--config-file={self.folder}/postgresql.conf"
        command = [self.programs / "postgres", "-D", self._data, config]
        return _launch_unprivileged(command, self.folder, self._log_file)

    def _initialise(self) -> None:
        command = [
            self.programs / "initdb",
            f"--pgdata={self._data}",
            f"--username={self.user}",
            f"--pwfile={self._write('password', self.password)}",
            "--auth=scram-sha-256",
            "--encoding=UTF8",
            "--locale=C",
            "--no-sync",
            "--no-instructions",
        ]
        with _launch_unprivileged(command, self.folder, self._log_file) as initdb:
            if initdb.wait(100):
                raise RuntimeError(self._failure("could not make its data folder"))

    def _is_ready(self) -> bool:
        # It listens during recovery too, but only to refuse clients.
        if self._pid_file()[7:8] != ["ready"]:
            return False
        self._release_shared_memory()
        return True

    def _pid_file(self) -> list[str]:
        try:
            return list(map(str.strip, (self._data / "postmaster.pid").read_text().splitlines()))
        except FileNotFoundError:
            return []

    def _release_shared_memory(self) -> None:
        """Have the kernel remove the server's System V segment when its last process ends."""
        if key_and_id := "".join(self._pid_file()[6:7]).split():
            subprocess.run(["ipcrm", "-m", key_and_id[1]], capture_output=True, check=False)


class Database:
    """One test's share of a server, and an operator's view of it. Leaving `with` drops it."""

    def __init__(self, server: Postgres, name: str) -> None:
        self.server = server
        self.name = name

    @property
    def url(self) -> str:
        return self._url(self.server.host, self.server.port)

    @property
    def tls_url(self) -> str:
        """The URL with the host name that the certificate has. It sets no `sslmode`."""
        assert self.server.tls, "Pass tls= for TLS."
        return self._url("localhost", self.server.port)

    def connect(self, **options: Any) -> "psycopg.Connection[Any]":
        """A new connection, which the caller closes. `options` are those of `psycopg.connect`."""
        import psycopg  # Tests of other brokers run without it.

        defaults: dict[str, Any] = {"connect_timeout": 30}
        if tls := self.server.tls:
            tls.client_key.chmod(0o600)  # Or libpq refuses it.
            defaults |= {"sslcert": str(tls.client_cert), "sslkey": str(tls.client_key)}
        return psycopg.connect(self.url, **defaults | options)

    def query(self, sql: str, params: Any = None) -> list[tuple[Any, ...]]:
        """Run a statement in autocommit on a connection of its own, and return its rows, if any."""
        with self.connect(autocommit=True) as connection:
            cursor = connection.execute(sql, params)
            return cursor.fetchall() if cursor.description else []

    def backends(self) -> list[int]:
        """The process ids of the clients' sessions in this database."""
        rows = self.server.query(
            "SELECT pid FROM pg_stat_activity "
            "WHERE datname = %s AND backend_type = 'client backend' AND pid <> pg_backend_pid()",
            [self.name],
        )
        return [pid for (pid,) in rows]

    def terminate_backends(self) -> int:
        """End every session as an operator does, wait until they are gone, and say how many."""
        pids = self.backends()
        self.server.query("SELECT pg_terminate_backend(pid) FROM unnest(%s::int[]) pid", [pids])
        wait_until(lambda: set(pids).isdisjoint(self.backends()), 30, "a session did not end")
        return len(pids)

    def drop(self) -> None:
        self.server.query(f"DROP DATABASE IF EXISTS {self.name} WITH (FORCE)")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self.server.running:
            self.drop()

    def _url(self, host: str, port: int) -> str:
        return f"postgresql://{self.server.user}:{self.server.password}@{host}:{port}/{self.name}"


class PgBouncer(Server):
    """A PgBouncer for every database of `postgres`. `settings` override ours in pgbouncer.ini."""

    def __init__(
        self, postgres: Postgres, *, mode: str = "transaction", settings: Settings | None = None
    ) -> None:
        self._program = install.pgbouncer()
        super().__init__()
        self.postgres = postgres
        settings = {
            "listen_addr": self.host,
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "scram-sha-256",
            "auth_file": self._write("users", f'"{postgres.user}" "{postgres.password}"'),
            "admin_users": postgres.user,
            "pool_mode": mode,
            "max_client_conn": 200,
            "server_login_retry": 1,  # By default it shuns a server that was down for 15 s.
            **(settings or {}),
        }
        self._config = self._write(
            "pgbouncer.ini",
            "[databases]",
            f"* = host={postgres.host} port={postgres.port}",
            "[pgbouncer]",
            *(f"{name} = {value}" for name, value in settings.items()),
        )

    def url_for(self, database: Database) -> str:
        """The URL of `database` by way of the pooler."""
        return database._url(self.host, self.port)

    def _launch(self) -> Process:
        return _launch_unprivileged([self._program, self._config], self.folder, self._log_file)


def _launch_unprivileged(command: list[str | Path], folder: Path, log: Path) -> Process:
    """Start a program that refuses to run as root. Under root, nobody gets it and the folder."""
    if os.geteuid() == 0:
        nobody = pwd.getpwnam("nobody")
        for path in (folder, *folder.iterdir()):
            os.chown(path, nobody.pw_uid, nobody.pw_gid)
        identity = f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}", "--clear-groups"
        command = ["setpriv", *identity, *command]
    return Process(command, log=log, env=_ENVIRONMENT, cwd=folder)


def _is_dead(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
