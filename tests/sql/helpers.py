import contextlib
import subprocess

from tests.support import wait_until

LONG = 30


class Place:
    """An operator's view of a database. In statements, `{t}` stands before the bus's tables."""

    def __init__(self, url, connect, pg=None):
        self.url, self.connect, self.pg = url, connect, pg

    def query(self, sql, *parameters, schema="eventbus"):
        prefix = f'"{schema}".' if self.pg else f"{schema}_"
        with contextlib.closing(self.connect()) as connection:
            cursor = connection.execute(sql.replace("{t}", prefix), *parameters)
            return cursor.fetchall() if cursor.description else []

    def count(self, rows, **options):
        return self.query(f"SELECT count(*) FROM {{t}}{rows}", **options)[0][0]

    def run_script(self, script):
        """Run statements as an operator would, and stop at the first error."""
        if self.pg:
            psql = [self.pg.server.programs / "psql", "-Xq1", "-v", "ON_ERROR_STOP=1", "-f", "-"]
            subprocess.run([*psql, self.url], input=script, text=True, check=True)
        else:
            with contextlib.closing(self.connect()) as connection:
                connection.executescript(script)


class Heard(list):
    """The events of a new subscription."""

    def __init__(self, bus, address="orders.#", **options):
        self._bus = bus
        self.subscription = bus.subscribe(address, self.append, **options)
        self.subscription.wait_ready(LONG)

    def data(self, count):
        wait_until(lambda: len(self) >= count, LONG, lambda: f"{len(self)}\n{self._bus.status()}")
        return [event.data for event in self]


def publish_all(bus, values, topic="orders.new"):
    for receipt in [bus.publish(topic, value) for value in values]:
        receipt.wait(LONG)


def says(bus, words):
    """Wait until a bus is not ready, for a reason with these words."""
    wait_until(lambda: not (now := bus.status()).ready and words in now.message, LONG, bus.status)
