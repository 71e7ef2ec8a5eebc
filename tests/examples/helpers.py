"""What the shops need around them: a mail server, and a way to run their programs."""

import contextlib
import email
import os
import shutil
import socketserver
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

import httpx

from tests.support import Process, free_port, wait_until

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
TIMEOUT = 30
ORDER = {"email": "ada@example.com", "cents": 950}


class MailServer(socketserver.ThreadingTCPServer):
    """Enough of SMTP for smtplib. It knows no nobody@, and turns clients away while `down`."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", free_port()), _MailSession)
        self.down = False
        self.answering = threading.Event()
        """Clear it to keep senders waiting once their mail has arrived."""
        self.answering.set()
        self.mails = []
        """The subject and the text of each."""
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    @property
    def subjects(self):
        return sorted(subject for subject, _ in self.mails)

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _MailSession(socketserver.StreamRequestHandler):
    def handle(self):
        if self.server.down:
            self.wfile.write(b"421 Come back later\r\n")
            return
        self.wfile.write(b"220 Hello\r\n")
        for line in self.rfile:
            command = line.lower()
            if command.startswith(b"quit"):
                self.wfile.write(b"221 Bye\r\n")
                return
            if command.startswith(b"data"):
                self.wfile.write(b"354 Go on\r\n")
                mail = email.message_from_bytes(b"".join(iter(self.rfile.readline, b".\r\n")))
                self.server.mails.append((mail["Subject"], mail.get_payload().strip()))
                self.server.answering.wait(TIMEOUT)
            self.wfile.write(b"550 Unknown\r\n" if b"<nobody@" in command else b"250 OK\r\n")


class Program:
    """An example, to run in a test's folder with these arguments first."""

    def __init__(self, folder, name, *arguments, **variables):
        self._command, self._folder = [sys.executable, EXAMPLES / name, *arguments], folder
        self._env = os.environ | {"PYTHONPATH": str(ROOT)} | variables

    def run(self, *arguments, status=0):
        options = {"env": self._env, "cwd": self._folder, "capture_output": True, "text": True}
        done = subprocess.run([*self._command, *arguments], check=False, **options)
        assert done.returncode == status, done.stderr
        return done.stdout

    def start(self, *arguments):
        log = self._folder / "log"
        return Process([*self._command, *arguments], log=log, env=self._env, cwd=self._folder)

    def work(self):
        return self.start("work")

    def log(self):
        return (self._folder / "log").read_text()


class Shop:
    """A copy of an example, so that its programs write nothing into the checkout."""

    def __init__(self, example, tmp_path, launch, broker):
        self.folder = shutil.copytree(
            EXAMPLES / example, tmp_path / example, ignore=shutil.ignore_patterns("shop.db*")
        )
        self.database = self.folder / "shop.db"
        self.mail = launch(MailServer())
        self.env = os.environ | {
            "EVENTBUS_BROKER": broker,
            "SHOP_DATABASE": str(self.database),
            "SMTP_HOST": "127.0.0.1",
            "SMTP_PORT": str(self.mail.server_address[1]),
            "PYTHONPATH": str(ROOT),
            "HOME": str(tmp_path),
            "XDG_RUNTIME_DIR": str(tmp_path),
        }
        self._launch, self._log, self._port = launch, tmp_path / "log", free_port()
        self._log.touch()
        url = f"http://127.0.0.1:{self._port}"
        self.http = launch(httpx.Client(base_url=url, timeout=TIMEOUT, trust_env=False))

    def run(self, *arguments):
        """Run Python to its end, which must be a good one."""
        command = [sys.executable, *arguments]
        done = subprocess.run(
            command, env=self.env, cwd=self.folder, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(self, *arguments):
        command = [sys.executable, *arguments]
        return self._launch(Process(command, log=self._log, env=self.env, cwd=self.folder))

    def serve(self):
        server = self.start("-m", "gunicorn", f"--bind=127.0.0.1:{self._port}")
        self.wait_until(lambda: "Listening at" in self.log())
        return server

    def put(self, number, **fields):
        return self.http.put(f"/orders/{number}", json=ORDER | fields).status_code

    def status(self, number):
        return self.http.get(f"/orders/{number}").json()["status"]

    def execute(self, statement, *values):
        with contextlib.closing(sqlite3.connect(self.database)) as connection, connection:
            return connection.execute(statement, values).fetchall()

    def log(self):
        return self._log.read_text()

    def wait_until(self, condition):
        __tracebackhide__ = True
        return wait_until(condition, TIMEOUT, self.log)


def check_orders(shop, bus, mail_table, *, repeats=True):
    """What both shops do alike. `bus` is another client of their broker.

    A shop that `repeats` publishes an order again when its request comes again.
    """
    issued = []
    bus.subscribe("invoices.issued", lambda event: issued.append(event.data["order_id"]))
    bus.wait_ready(TIMEOUT)
    assert shop.put(1) == 202
    shop.wait_until(lambda: len(shop.execute(f"SELECT * FROM {mail_table}")) == 2)
    assert ("Invoice 1", "Please pay 9.50 for order 1.") in shop.mail.mails
    assert shop.status(1) == "billed"
    assert (shop.put(1, cents=5), shop.put(2, cents=0)) == (409, 400)

    assert shop.put(2, cents=500_000) == 202
    shop.wait_until(lambda: shop.status(2) == "held")
    (letter,) = shop.wait_until(lambda: bus.dead_letters("billing"))
    assert (letter.reason, letter.event.data["order_id"]) == ("rejected", 2)

    assert shop.put(1) == 202
    shop.wait_until(lambda: issued == [1] * (1 + repeats))
    assert shop.put(3, email="nobody@example.com") == 202
    shop.wait_until(lambda: [one.reason for one in bus.dead_letters("mail")] == ["rejected"] * 2)
    shop.wait_until(lambda: shop.mail.subjects == ["Invoice 1", "Order 1", "Order 2"])
    shop.wait_until(lambda: issued == [1] * (1 + repeats) + [3])
