"""Two RabbitMQ nodes, and a switch by which a measurement starts a Shovel on the first."""

import contextlib
import os
import shlex
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tests.benchmarks.pika_client import QUEUE
from tests.support import RabbitMQ, VirtualHost


class Ends(NamedTuple):
    """What a measurement reads from `Setting.url`."""

    source: str
    target: str
    switch: str

    @classmethod
    def of(cls, text: str) -> "Ends":
        return cls(*shlex.split(text))

    def start_shovel(self) -> None:
        Path(self.switch).write_text("start")


class Pair(NamedTuple):
    source: RabbitMQ
    target: RabbitMQ

    @contextlib.contextmanager
    def fresh(self) -> Iterator[str]:
        with self.source.vhost() as source, self.target.vhost() as target:
            switch = self.source.folder / f"{source.name}.pipe"
            os.mkfifo(switch)
            # Holding both ends means that neither side's open waits for the other.
            with open(switch, "r+b", buffering=0) as pipe:
                operator = threading.Thread(
                    target=lambda: pipe.read(5) == b"start" and _shovel(source, target)
                )
                operator.start()
                try:
                    yield shlex.join((source.url, target.url, str(switch)))
                finally:
                    pipe.write(b"leave")
                    operator.join()


def _shovel(source: VirtualHost, target: VirtualHost) -> None:
    """With its defaults: a prefetch of 1,000, and the direct connection to its own node."""
    settings = {
        "src-uri": f"amqp:///{source.name}",
        "src-queue": QUEUE,
        "dest-uri": target.url,
        "dest-queue": QUEUE,
        "ack-mode": "on-confirm",
    }
    terms = ", ".join(f'{{<<"{key}">>, <<"{value}">>}}' for key, value in settings.items())
    source.broker.eval(
        f'ok = rabbit_runtime_parameters:set(<<"{source.name}">>, <<"shovel">>, <<"bench">>, '
        f"[{terms}], none)"
    )
