"""What differs between the SQL of the two databases, for one schema."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import msgspec

from eventbus._broker import Broker
from eventbus._url import parameter
from eventbus.transports.sql import DEFAULT_SCHEMA, _schema

COLUMNS = "topic, body, id, content_type, time, properties"
"""The columns of an event that are kept as they are, in the order of `BackendEvent`'s fields."""
# An event with a key has its hash at the start of its properties. Any other goes to any partition.
_POSTGRESQL_PARTITION = """CASE WHEN partitions IS NULL THEN '' ELSE chr(9) || (coalesce(
    CAST(substring(properties FROM '^."hash".([0-9]+)') AS integer), CAST(random() * 1e6 AS integer)
) & (partitions - 1)) END"""
_SQLITE_PARTITION = """CASE WHEN partitions IS NULL THEN '' ELSE char(9) || (iif(
    properties GLOB '?"hash"*', CAST(substr(properties, 9) AS INTEGER), random()
) & (partitions - 1)) END"""


class Dialect(NamedTuple):
    """Fills in statements, in which parameters are written `:name` and lists are JSON."""

    vendor: str
    schema: str
    """The schema's name, checked to be a plain word. No other input is put into a statement."""
    table: str
    now: str
    each: str
    """A query for the members of a JSON array, where `@` stands for the array."""
    partition: str
    """What to add to a queue's name, given its `partitions` and an event's `properties`."""
    migrations: Sequence[str]

    @lru_cache(maxsize=1024)  # noqa: B019 (dialects are few, and hold no resource)
    def sql(self, template: str) -> str:
        """Fill in `{t}`, `{schema}`, `{now}`, `{partition}` and `{each :name}`."""
        text = re.sub(r"\{each (:\w+)}", lambda found: self.each.replace("@", found[1]), template)
        text = text.replace("{now}", self.now).replace("{t}", self.table)
        text = text.replace("{partition}", self.partition)
        return text.replace("{schema}", f'"{self.schema}"')

    def script(self, installed: int = 0) -> str:
        """The statements that bring the tables from a version to the newest."""
        return "\n".join(map(self.sql, self.migrations[installed:])).strip()


def dialect_of(broker: Broker) -> Dialect:
    """The dialect for a broker's scheme and `?schema=`."""
    schema = dict(map(parameter, broker._queries[0].split("&"))).get("schema", DEFAULT_SCHEMA)
    if broker._scheme == "sqlite":
        now, each = "((julianday('now') - 2440587.5) * 86400)", "SELECT value FROM json_each(@)"
        return Dialect("sqlite", schema, f"{schema}_", now, each, _SQLITE_PARTITION, _schema.SQLITE)
    now = "date_part('epoch', statement_timestamp())"
    each = "SELECT json_array_elements_text(CAST(@ AS json)) AS value"
    return Dialect(
        "postgresql", schema, f'"{schema}".', now, each, _POSTGRESQL_PARTITION, _schema.POSTGRESQL
    )


@lru_cache(maxsize=1024)
def pyformat(sql: str) -> str:
    """A statement with `%(name)s` in place of `:name`, as psycopg and Django take it."""
    return re.sub(r"(?<![:\w]):(\w+)", r"%(\1)s", sql)


def as_json(value: object) -> str:
    """Encode a list as JSON, to pass it as one parameter."""
    return msgspec.json.encode(value).decode()
